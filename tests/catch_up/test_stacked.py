"""Exact mode on stacked tables, whose rows go by field and id."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_costs_rows, normal
from training import assert_equals_dense, skewed_ids

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4, 9, 2), (9, 4, 2)])
@pytest.mark.parametrize("tx", [rules.adamw(0.1), optax.lion(0.1)], ids=["closed", "replay"])
def test_a_stacked_table(tx, shape, x64):
    def stacked(params, ids):
        table = params["embed"]
        return jnp.sin(table[ids % 4, ids // 4 % 4].sum() + (table[ids[0] % 4] ** 2).mean())

    assert_equals_dense(tx, {"embed": normal(0, *shape)}, skewed_ids(12)[:, :2], stacked)


@pytest.mark.slow
def test_a_stacked_table_costs_its_rows():
    def loss(params, ids):
        return jnp.sin(params["t"][jnp.arange(4), ids]).sum()

    trainer, ids = sparse.Trainer(loss, rules.sgd(0.1, 0.9), "t"), jnp.array([[1, 4, 4, 0]])
    run = jax.eval_shape(trainer.init, {"t": jax.ShapeDtypeStruct((4, 50_000, 8), "float32")})
    assert_costs_rows(lambda run, _, ids: trainer.step(run, ids), run, (), ids, rows=50_000)
