"""Masks with a flag for each row."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from training import assert_equals_dense, skewed_ids, start, train

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")


FLAGS = np.array([False, False, True])


@pytest.mark.quick("*-mask0")
@pytest.mark.parametrize(
    "mask", [{"t": FLAGS, "w": 0}, lambda p: {"t": FLAGS[:, None], "w": np.False_}]
)
@pytest.mark.parametrize("mode", ["dense", "lazy", "exact", "chained"])
def test_a_mask_with_a_flag_for_each_row(mask, mode):
    def objective(p, row):
        return jax.lax.stop_gradient(p["t"][0]).sum() * p["t"][0].sum() * 0 + p["t"][row].sum()

    tx, params = (
        rules.adamw(0.1, weight_decay=1, mask=mask),
        {"t": jnp.ones((3, 2)), "w": jnp.ones(2)},
    )
    if mode == "dense":
        got = train(tx, params, jnp.array([2]), objective, None)[0]
    else:
        trainer = sparse.Trainer(
            objective, optax.chain(tx) if mode == "chained" else tx, "t", exact=mode != "lazy"
        )
        got = trainer.params(trainer.step(trainer.init(params), 2)[0])
    assert_close(got, {"t": np.array([[1, 1], [1, 1], [0.8, 0.8]]), "w": np.ones(2)}, 1e-4)


@pytest.mark.slow
def test_masked_rows_over_many_steps_and_through_slots(x64):
    tx = rules.adamw(0.05, weight_decay=0.5, mask={"embed": np.arange(300) % 3 > 0, "w": True})
    assert_equals_dense(tx, start(), skewed_ids(30))
    state = train(tx, start(), skewed_ids(3), tables=None)[1]
    assert_close(rules.import_slots(tx, start(), rules.export_slots(tx, state), 3), state)
    short = start() | {"embed": jnp.ones((9, 3))}
    with pytest.raises(ValueError, match=r"row_mask' has shape \(300,\).*\(9,\)"):
        tx.update(short, tx.init(short), short)
