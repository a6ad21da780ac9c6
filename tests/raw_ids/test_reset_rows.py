"""`reset_rows`, alone and inside a step with an `IdMap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, normal
from steps import ROWS, WIDTH, assert_same, batches, deferred, loss, optax_step, params, run, start

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "x64", "by_row")


def by_size(tree):
    return jax.tree.map(lambda x: "large" if x.size > 1000 else "small", tree)


CHAINS = {
    "clipped adamw": optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.05, eps=1e-3)),
    "adagrad": optax.adagrad(0.1, 0.5),
    "rowwise": rules.dialects.fbgemm.rowwise_adagrad(0.1),
    "tf1": rules.dialects.tf1.rmsprop(0.1, momentum=0.5),
    "averaged": optax.chain(optax.sgd(0.1, 0.9), optax.ema(0.5, debias=False)),
    "by size": optax.partition({"large": optax.adagrad(0.1), "small": optax.sgd(0.1)}, by_size),
}


@pytest.mark.quick("adagrad", "rowwise", "tf1", "averaged", "by size")
@pytest.mark.parametrize("name", CHAINS)
def test_rows_and_slots_start_afresh_and_nothing_else_changes(name):
    tx, ids = CHAINS[name], np.array([[1, -1], [2, 30]])
    (weights, state), _ = jax.jit(optax_step(tx))(start(tx), np.arange(40))
    rows = normal(1, 2, 2, WIDTH)
    got = sparse.reset_rows(tx, weights, state, "embed", ids, rows)
    new = weights | {"embed": weights["embed"].at[ids[ids >= 0]].set(rows[ids >= 0])}

    def merged(old, fresh):
        return old.at[ids[ids >= 0]].set(fresh[ids[ids >= 0]]) if old.shape[:1] == (ROWS,) else old

    assert_close(got, (new, jax.tree.map(merged, state, tx.init(new))), 0, 0)


def with_a_map(tx, objective=loss):
    def step(state, keys):
        id_map, rows, fresh = state[0].admit(keys)
        initial = jnp.cos(keys[..., :1] + jnp.arange(WIDTH, dtype=float))
        reset = sparse.reset_rows(tx, *state[1], "embed", fresh, initial)
        new, log = optax_step(tx, objective)(reset, rows)
        return (id_map, new), log

    return step


def crowded():
    """A map of the table's length in which these ids take each other's rows."""
    full = sparse.IdMap(ROWS)
    for part in np.arange(1000, 31_000).reshape(3, -1):
        full, _, _ = jax.jit(sparse.IdMap.admit)(full, sparse.id_keys(part))
    return full


@pytest.mark.quick("clipped adamw")
@pytest.mark.parametrize("name", [x for x in CHAINS if x != "by size"])
def test_a_step_with_a_map_goes_by_row(name):
    tx, id_map, keys = CHAINS[name], crowded(), sparse.id_keys(batches() - 2)

    def bags(params, rows):
        return jnp.sin(sparse.embedding_bag(params["embed"], rows.reshape(2, -1))).sum()

    objective = bags if name == "rowwise" else loss
    step, state = assert_same(with_a_map(tx, objective), lambda: (id_map, start(tx)), keys)
    assert "replay" not in step.explain(state, keys[0])


@pytest.mark.slow
@pytest.mark.parametrize("donated", [(), 0])
def test_a_row_that_is_set_after_a_nan_has_reached_all_is_a_number_again(donated):
    tx = CHAINS["clipped adamw"]

    def step(state, scale):
        state, _ = optax_step(tx, lambda *x: scale * loss(*x))(state, jnp.arange(3))
        return sparse.reset_rows(tx, *state, "embed", jnp.array([7]), jnp.ones((1, WIDTH))), None

    scales = [1.0, np.nan, 1.0]
    state, _ = run(sparse.jit(step, donate_argnums=donated), start(tx), scales)
    assert deferred(state)
    jax.tree.map(np.testing.assert_array_equal, state, run(jax.jit(step), start(tx), scales)[0])
    assert np.isfinite(state[0]["embed"]).all(1).nonzero()[0].tolist() == [7]


@pytest.mark.slow
def test_such_a_step_holds_nothing_of_the_tables_size():
    tx = CHAINS["clipped adamw"]
    state = jax.eval_shape(
        lambda: (sparse.IdMap(10**7), start(tx, params(10) | {"embed": jnp.ones((10**7, WIDTH))}))
    )
    compiled = sparse.jit(with_a_map(tx)).lower(state, sparse.id_keys(np.arange(64))).compile()
    memory = compiled.memory_analysis()
    assert (
        memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 1e6
    )


def test_bad_input():
    tx, weights = optax.adam(0.1), params(9)
    for state, table, ids, message in [
        (tx.init(params(8)), "embed", [1], "for a table of 9 rows"),
        (optax.sgd(0.1, 0.9).init(weights), "embed", [1], "not this optimizer's"),
        ((*tx.init(weights), weights), "embed", [1], "not this optimizer's"),
        (tx.init(weights), "item", [1], "selects nothing"),
        (tx.init(weights), "embed", [12], "outside a table of 9 rows"),
        (tx.init(weights), "embed", [1.0], "integer"),
        (tx.init(weights), "embed", [1, 2], "rows has shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sparse.reset_rows(tx, weights, state, table, ids, jnp.ones((1, WIDTH)))
