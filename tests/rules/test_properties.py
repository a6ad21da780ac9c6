"""Seeded properties of every optimizer on sparse gradients."""

import inspect
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    FACTORIES,
    KINDS,
    LAZY,
    assert_close,
    assert_costs_rows,
    every_kind,
    every_optimizer,
    make,
    train,
    train_rows,
)

import optim_rules as rules
from optim_rules.sparse import RowSparse

ROWS, STEPS = 5, 4


def draw(name, salt):
    """An optimizer with random hyperparameters, a table of random rank, and gradients."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), salt])
    accepted = inspect.signature(FACTORIES[name]).parameters
    fractions = [
        "momentum",
        "decay",
        "rho",
        "alpha",
        "b1",
        "b2",
        "beta1",
        "beta_2",
        "eps",
        "epsilon",
    ]
    options = {key: rng.uniform(0.1, 0.9) for key in fractions if key in accepted}
    options |= {key: bool(rng.integers(2)) for key in ("nesterov", "use_nesterov", "maximize")}
    row = [(), (3,), (2, 2)][rng.integers(3)]
    table = jnp.asarray(rng.standard_normal((ROWS, *row)))
    return rng, make(name, **options), table, rng.standard_normal((STEPS, *table.shape))


@pytest.mark.quick(
    "adamw", "ftrl", "tf1.rmsprop", "keras.adam", "pytorch.sparse_adam", "paddle.sgd", "caffe2.adam"
)
@every_optimizer
def test_listing_every_row_in_any_order_with_splits_and_padding_is_dense(name, x64):
    rng, tx, table, dense = draw(name, 0)
    share = rng.random(dense.shape)
    ids = np.tile(np.r_[:ROWS, :ROWS, -1, ROWS], (STEPS, 1))
    values = np.concatenate([share * dense, (1 - share) * dense, np.nan * dense[:, :2]], axis=1)
    order = rng.permutation(ids.shape[1])
    # These dialects tell duplicates apart, unless they are summed first.
    summed = name.startswith(("caffe2", "keras."))
    got = train_rows(tx, table, ids[:, order], values[:, order], sum_duplicates=summed)
    assert_close(got, train(tx, table, dense), 1e-10, 1e-12)


@pytest.mark.quick("adamw", "caffe2.sgd")
@every_kind
def test_jit_equals_eager(name):
    rng, tx, table, dense = draw(name, 1)
    table, dense = table.reshape(ROWS, -1)[:, :1], dense.reshape(STEPS, ROWS, -1)[:2, :, :1]
    ids = rng.integers(-1, ROWS, (2, ROWS))
    params, state = table, tx.init(table)
    for i in range(2):
        rows = RowSparse.from_rows(ids[i], dense[i], ROWS)
        updates, state = tx.update(rows, state, params)
        params = rules.apply_updates(params, updates)
    assert_close((params, state), train_rows(tx, table, ids, dense))


@pytest.mark.quick("adamw", "caffe2.rowwise_adagrad")
@pytest.mark.parametrize("name", [name for name in KINDS if name in LAZY])
def test_unlisted_rows_keep_their_parameters_and_slots(name):
    _, tx, table, dense = draw(name, 2)
    ids = np.array([np.arange(ROWS), [0, 0, 1, -1, 1]])
    (before, old), (after, new) = (train_rows(tx, table, ids[:n], dense[:n]) for n in (1, 2))
    for a, b in zip(jax.tree.leaves((before, old.slots)), jax.tree.leaves((after, new.slots))):
        assert_close(a[2:], b[2:], 1e-6, 1e-7)
        assert (a[:2] != b[:2]).any()


@pytest.mark.quick("*-adamw", "*-caffe2.sgd", "*-caffe2.rowwise_adagrad")
@pytest.mark.parametrize("name", LAZY)
def test_a_donated_lazy_step_has_no_table_sized_scratch_or_copy(name, cpu_backend):
    tx, rows = make(name), 100_003

    def step(params, state, ids, values):
        summed = not name.startswith(("caffe2", "keras."))
        gradient = RowSparse.from_rows(ids, values, rows, sum_duplicates=summed)
        updates, state = tx.update(gradient, state, params)
        return rules.apply_updates(params, updates), state

    table = jax.ShapeDtypeStruct((rows, 8), jnp.float32)
    batch = jnp.zeros(64, int), jnp.zeros((64, 8))
    assert_costs_rows(step, table, jax.eval_shape(tx.init, table), *batch, rows=rows)


@pytest.mark.parametrize("name", ["sgd", "rmsprop", "adadelta", "adagrad", "adam", "adamw"])
def test_a_donated_dense_step_has_no_scratch(name):
    tx, table = make(name), jax.ShapeDtypeStruct((100_003, 8), jnp.float32)

    def step(params, state, gradient):
        updates, state = tx.update(gradient, state, params)
        return rules.apply_updates(params, updates), state

    assert_costs_rows(step, table, jax.eval_shape(tx.init, table), table, rows=100_003)


@pytest.mark.quick("adamw", "caffe2.sgd", "keras.adam", "keras.adagrad")
@every_optimizer
def test_dense_and_sparse_steps_lower_for_accelerators(name):
    tx, params = make(name), {"dense": jnp.zeros(3), "rows": jnp.zeros((9, 4))}

    def step(params, state, ids, values):
        rows = RowSparse.from_rows(ids, values, 9, sum_duplicates=False)
        updates, state = tx.update({"dense": params["dense"], "rows": rows}, state, params)
        return rules.apply_updates(params, updates), state

    export = jax.export.export(jax.jit(step), platforms=["tpu", "cuda"])
    module = export(params, tx.init(params), jnp.zeros(4, int), jnp.zeros((4, 4))).mlir_module()
    # JAX 0.12 ships a loop with each running sum, as the definition of that operation.
    functions = [x for x in module.split("func.func") if "@chlo.scan" not in x.partition("(")[0]]
    assert "stablehlo.sort" in module and not any("stablehlo.while" in x for x in functions)
