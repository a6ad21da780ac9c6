"""Exact mode on stacked tables, whose rows go by field and id."""

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, assert_costs_rows, normal
from training import assert_equals_dense, skewed_ids

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4, 9, 2), (9, 4, 2)])
@pytest.mark.parametrize("tx", [rules.adamw(0.1), optax.lion(0.1)], ids=["closed", "replay"])
def test_a_stacked_table(tx, shape, x64):
    def stacked(params, ids):
        table = params["embed"]
        return jnp.sin(table[ids % 4, ids // 4 % 4].sum() + (table[ids[0] % 4] ** 2).mean())

    assert_equals_dense(tx, {"embed": normal(0, *shape)}, skewed_ids(12)[:, :2], stacked)


@pytest.mark.slow
def test_a_stacked_table_costs_its_rows_and_opens_a_stamp_a_field():
    tx, ids = sparse.exact(rules.sgd(0.1, 0.9), "t"), jnp.array([[1, 4, 4, 0], [7, 3, 3, 0]])

    def step(params, state, ids):
        read = sparse.catch_up(tx, state)
        grads = sparse.grad(lambda p: jnp.sin(p["t"][jnp.arange(4), ids]).sum(), "t", read=read)(
            params
        )
        return rules.apply_gradients(tx, grads, state, params)

    big, params = {"t": jax.ShapeDtypeStruct((4, 50_000, 8), "float32")}, {"t": normal(0, 4, 9, 2)}
    assert_costs_rows(step, big, jax.eval_shape(tx.init, big), ids, rows=50_000)
    released = tx.init(params)._replace(stamps={"t": jnp.zeros(4, "int32")})
    restored = flax.serialization.from_bytes(tx.init(params), flax.serialization.to_bytes(released))
    results = [
        step(*step(params, state, ids[:1]), ids[1:]) for state in (tx.init(params), restored)
    ]
    assert_close(*(sparse.current_params(tx, *run) for run in results))
