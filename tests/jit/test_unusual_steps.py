"""Steps whose numbers, types or arguments are unusual, which must still be `jax.jit`'s."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from steps import ROWS, WIDTH, assert_same

from optim_rules import sparse

IDS = np.arange(8)


def descend(table, ids):
    return table - 0.1 * jax.grad(lambda t: jnp.sin(t[ids]).sum())(table)


def test_a_row_that_has_all_but_decayed_keeps_its_digits():
    def step(frequencies, ids):
        return (0.2 * frequencies).at[ids].add(0.05), jnp.log(frequencies[ids])

    ids = np.arange(20)[:, None]
    assert_same(step, lambda: jnp.ones(20_000, np.float32), ids, tolerance=1e-5)


@pytest.mark.parametrize("fill", [-np.inf, -1e300])
def test_an_absent_row_that_masks_stays_so(fill):
    def step(state, ids):
        table = descend(state[0], ids)
        return (table, optax.incremental_update(table, state[1], 0.1)), None

    assert_same(step, lambda: (jnp.ones((ROWS, WIDTH)).at[100].set(fill),) * 2)


@pytest.mark.filterwarnings("ignore:.*is trained densely")
def test_a_time_that_no_float_holds():
    def step(state, now):
        seen = state[1].at[IDS].set(now)
        table = descend(state[0], IDS)
        return (jnp.where((now - seen > 30)[:, None], 0.5 * table, table), seen), None

    times = 1_700_000_000 + np.arange(0, 80, 10, np.int32)
    first = jnp.ones((ROWS, WIDTH), np.float32), jnp.full(ROWS, times[0])
    assert_same(step, lambda: first, times, by_row=False)


def test_a_copy_outlives_the_donation_of_its_table():
    step = sparse.jit(lambda table: 0.5 * descend(table, IDS), donate_argnums=0)
    table = step(jnp.ones((ROWS, WIDTH)))
    best = sparse.jit(jnp.copy)(table)
    step(table)
    assert_close(best, 0.5 * descend(jnp.ones((ROWS, WIDTH)), IDS))


def test_a_table_keeps_its_weak_type():
    step = sparse.jit(lambda t: (0.99 * t.at[IDS].add(1.0), t[IDS] * jnp.ones(WIDTH, "bfloat16")))
    assert step(step(jnp.full((ROWS, WIDTH), 0.3))[0])[1].dtype == "bfloat16"


def test_it_moves_nothing_under_a_transfer_guard():
    arguments = jnp.ones((ROWS, WIDTH)), jnp.arange(8)
    with jax.transfer_guard("disallow"):
        table = sparse.jit(lambda *x: 0.5 * descend(*x))(*arguments)
    assert_close(table, 0.5 * descend(*arguments))


def test_a_set_of_static_names_and_an_argument_named_self():
    assert sparse.jit(lambda self, k: self * k, static_argnames={"k"})(self=1.0, k=2) == 2


@pytest.mark.parametrize("offsets", [None, np.array([0, 3])], ids=["even", "ragged"])
def test_a_lookup_that_a_sparse_gradient_inside_the_step_has_pooled_already(offsets):
    def pooled(rows):
        if offsets is None:
            return rows.reshape(2, 4, WIDTH).sum(1)
        return sparse.embedding_bag(rows, IDS, offsets=offsets)

    def step(table, ids):
        def loss(small):
            return jnp.sin(pooled(jnp.take(table, ids, axis=0) * small["t"][ids])).sum()

        small = {"t": jnp.arange(40.0 * WIDTH).reshape(40, WIDTH)}
        return 0.9 * descend(table, ids), sparse.value_and_grad(loss, "t")(small)[0]

    assert_same(step, lambda: jnp.ones((ROWS, WIDTH)))
