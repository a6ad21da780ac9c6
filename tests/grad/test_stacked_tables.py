"""Tables of shape (field, id, width), against plain JAX on dense gradients."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, assert_costs_rows, densify, normal

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import caffe2

pytestmark = pytest.mark.usefixtures("standard_promotion")


IDS = jnp.array([[3, 1, 3, 8], [-1, 0, -1, 6], [-1, -1, -1, -1]])


def scored(pooled):
    return jnp.sin(pooled + jnp.arange(pooled.size).reshape(pooled.shape)).sum()


def sparsely(loss, tables="t"):
    return jax.jit(lambda *args: densify(sparse.value_and_grad(loss, tables)(*args)))


STACKED = {
    "two indices": lambda t, i: t[jnp.arange(4), i],
    "take_along_axis": lambda t, i: jnp.take_along_axis(t, i.T[..., None], axis=1),
    "vmap": lambda t, i: jax.vmap(lambda field, ids: field[ids], (0, 1))(t, i),
    "every field": lambda t, i: t[:, i[0]],
    "one field": lambda t, i: t[2, i],
    "one row": lambda t, i: t[i[0, 1], i[1, 3]],
    "columns": lambda t, i: t[jnp.arange(4), i, 1],
    "pooled": lambda t, i: t[jnp.arange(4), i].sum(0),
    "strays": lambda t, i: t.at[i, i + 5].get(mode="fill", fill_value=0.5) + t[i, i + 5],
}


@pytest.mark.quick("vmap")
@pytest.mark.parametrize("kind", STACKED)
def test_a_stacked_table_costs_the_rows_read(kind):
    def loss(p, ids):
        return scored(STACKED[kind](p["t"], ids))

    def step(params, state, ids):
        updates, state = tx.update(sparse.grad(loss, "t")(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    params, tx = {"t": normal(0, 4, 9, 2)}, rules.sgd(0.1, 0.9)
    expected = jax.jit(jax.value_and_grad(loss))(params, IDS)
    assert_close(sparsely(loss)(params, IDS), expected, atol=1e-5)
    moving = jax.tree.map(jnp.ones_like, tx.init(params))
    moved = jax.jit(step)(params, moving, IDS)[0]["t"] != params["t"]
    assert (moved.any(-1) == expected[1]["t"].any(-1)).all()
    big = {"t": jax.ShapeDtypeStruct((4, 50_000, 8), "float32")}
    assert_costs_rows(step, big, jax.eval_shape(tx.init, big), IDS, rows=50_000)


@pytest.mark.quick("kernels-many-tx[01]", "xla-few-tx1")
@pytest.mark.parametrize(
    "tx",
    [
        rules.adagrad(0.1),
        caffe2.rowwise_adagrad(0.1),
        rules.dialects.keras.adam(0.1),
        sparse.lazy(optax.adagrad(0.1)),
        sparse.lazy(optax.centralize()),
    ],
)
@pytest.mark.parametrize("ids", [IDS, IDS[:1, :1]], ids=["many", "few"])
def test_rules_on_a_stacked_table_equal_dense_training(tx, ids, backend):
    def step(params, gradient):
        grads = gradient(lambda p: scored(p["t"][ids % 4, ids]))(params)
        return rules.apply_gradients(tx, grads, tx.init(params), params)

    params = {"t": normal(0, 4, 9, 2)}
    got = jax.jit(
        lambda p: step(p, lambda f: lambda p: sparse.unpack(sparse.pack(sparse.grad(f, "t")(p))))
    )
    assert_close(got(params), jax.jit(lambda p: step(p, jax.grad))(params), atol=1e-5)


@pytest.mark.slow
def test_whole_fields_and_single_rows_of_one_table():
    losses = [lambda p: scored(p["t"][IDS[0] % 4]), lambda p: scored(p["t"][1, IDS])]
    params, both = {"t": normal(0, 4, 9, 2)}, lambda p: sum(loss(p) for loss in losses)
    expected = jax.grad(both)(params)
    assert_close(sparsely(both)(params)[1], expected, atol=1e-5)
    added = jax.jit(lambda p: densify(sparse.add(*(sparse.grad(f, "t")(p) for f in losses))))
    assert_close(added(params), expected, atol=1e-5)
