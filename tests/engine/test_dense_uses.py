"""Steps at the edge of what goes by row. Each is `jax.jit`'s, and a dense one says why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax import lax
from steps import ROWS, WIDTH, assert_same, batches

from optim_rules import sparse

pytestmark = [
    pytest.mark.usefixtures("standard_promotion", "x64", "by_row"),
    pytest.mark.filterwarnings("ignore:.*is trained densely"),
]


def gradient(table, ids):
    return jax.grad(lambda t: jnp.sin(t[ids]).sum())(table)


def momentum(state, grads):
    table, trace = state
    trace = 0.9 * trace + grads
    return table - 0.1 * trace, trace


def pair():
    return normal(0, ROWS, WIDTH), jnp.zeros((ROWS, WIDTH))


def summed_over_parts(turn):
    """A step whose gradient is what `turn(table, sum so far, ids)` makes of two microbatches."""

    def step(state, ids):
        def body(total, own):
            return turn(state[0], total, own), None

        grads, _ = lax.scan(body, jnp.zeros_like(state[0]), ids.reshape(2, -1))
        return momentum(state, grads), None

    return step


def decays_by_column(state, ids):
    return (state[0] * jnp.cos(ids[:WIDTH] / 99) - gradient(state[0], ids), state[1]), None


def sets_one_column(state, ids):
    table, trace = momentum(state, gradient(state[0], ids))
    return (table.at[ids[:1] + 1, 0].set(3.0), trace), None


def steps_in_two_loops(state, ids):
    def body(state, own):
        return momentum(state, gradient(state[0], own)), None

    for _ in range(2):
        state, _ = lax.scan(body, state, ids.reshape(2, -1))
    return state, None


def steps_the_table_alone_in_a_loop(state, ids):
    def body(table, own):
        return table - gradient(table, own), None

    table, _ = lax.scan(body, state[0], ids.reshape(2, -1))
    return (table, 0.5 * state[1] + 0.5 * table), None


def behind_a_barrier(state, ids):
    table, scale = lax.optimization_barrier((state[0], jnp.cos(ids[:WIDTH]).sum()))
    return momentum(state, scale * gradient(table, ids)), None


def pools_a_transposed_reshape(state, ids):
    def loss(table):
        rows = lax.reshape(table[ids.reshape(2, 4)], (4, 2, WIDTH), dimensions=(1, 0, 2))
        return jnp.sin(rows.sum(1) * np.arange(4)[:, None]).sum()

    return momentum(state, jax.grad(loss)(state[0])), None


DENSE = {
    "by an array from outside": decays_by_column,
    "only parts of its rows": sets_one_column,
    "other than one loop": steps_in_two_loops,
    "not by whole steps": steps_the_table_alone_in_a_loop,
    "all its rows changed": summed_over_parts(lambda t, x, ids: 0.5 * x + gradient(t, ids)),
    "in a loop that changes it": summed_over_parts(
        lambda t, x, ids: x + gradient(t, ids) * jnp.cos(x[ids].sum())
    ),
}
BY_ROW = {
    "a sum of three": summed_over_parts(
        lambda t, x, ids: x + 2 * gradient(t, ids) + gradient(t, ids + 1).clip(-1, 1)
    ),
    "a barrier": behind_a_barrier,
    "a transposed reshape": pools_a_transposed_reshape,
}


@pytest.mark.quick("only parts*")
@pytest.mark.parametrize("reason", DENSE)
def test_a_step_that_needs_every_row(reason):
    ours, state = assert_same(DENSE[reason], pair, by_row=False)
    assert reason in ours.explain(state, batches()[0])


@pytest.mark.quick("a sum of three")
@pytest.mark.parametrize("case", BY_ROW)
def test_a_step_that_only_looks_so(case):
    assert_same(BY_ROW[case], pair)


@pytest.mark.slow
def test_flags_that_are_set_by_row():
    def step(state, ids):
        table, seen = state
        seen = seen.at[ids].set(True)
        return (jnp.where(seen[:, None], 0.9 * table, table) - gradient(table, ids), seen), None

    assert_same(step, lambda: (pair()[0], jnp.zeros(ROWS, bool)), by_row=False)


@pytest.mark.slow
def test_a_stacked_table_that_is_read_by_whole_fields():
    def step(state, ids):
        grads = jax.grad(lambda t: jnp.sin(t[ids % 3, ids]).sum())(state[0])
        return momentum(state, grads), None

    def start():
        return normal(0, 3, ROWS, WIDTH), jnp.zeros((3, ROWS, WIDTH))

    def field(table, k):
        return table[k]

    _, state = assert_same(step, start)
    state, _ = sparse.jit(step)(state, batches()[0])
    assert_close(sparse.jit(field)(state[0], 1), jax.jit(field)(state[0], 1))
