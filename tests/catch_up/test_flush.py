"""A flush brings every row up to date, in place."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_costs_rows, normal
from training import assert_equals_dense, changing, skewed_ids, start

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import pytorch

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")


@pytest.mark.quick("xla-replay-shape1")
@pytest.mark.parametrize("shape", [(10**8, 1), (10**6, 64)])
@pytest.mark.parametrize("tx", [rules.adam(0.1), optax.lion(0.1)], ids=["closed", "replay"])
def test_a_flush_works_in_place(tx, shape, cpu_backend):
    trainer = sparse.Trainer(lambda p, row: p["t"][row].sum(), tx, "t")
    run = jax.eval_shape(trainer.init, {"t": jax.ShapeDtypeStruct(shape, "float32")})
    assert_costs_rows(lambda run, _: trainer.flush(run), run, (), rows=shape[0], scratch=64e6)


@pytest.mark.slow
def test_a_flush_in_overlapping_chunks(monkeypatch):
    monkeypatch.setattr("optim_rules._catch_up.flush._CHUNK_ROWS", 128)
    assert_equals_dense(rules.adamw(0.01), start(), skewed_ids(20), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [optax.adamw(changing(0.01), eps=1e-3, weight_decay=0.5), pytorch.sgd(0.1, 0.9, 0.5)],
    ids=["adamw", "momentum"],
)
def test_a_flush_of_one_element_a_row_in_several_windows(tx, monkeypatch, x64):
    monkeypatch.setattr("optim_rules._catch_up.flush._LONG", 512)
    params = {"embed": normal(0, 601, 1), "w": jnp.ones(3)}
    assert_equals_dense(tx, params, skewed_ids(70))
