"""FTRL, RAdam, Lion and FBGEMM's rules, in every mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import OTHER_RULES, assert_close, make, normal
from training import assert_equals_dense, changing, keeps_history, skewed_ids, start

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import fbgemm, pytorch

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHER_RULES)
def test_other_rules_equal_dense_training(case, x64):
    name, kwargs = OTHER_RULES[case]
    tx = make(name, changing(0.05), **kwargs)
    assert_equals_dense(tx, start(), skewed_ids(60))
    assert keeps_history(tx) == (case not in ("ftrl", "keras.ftrl", "radam", "decouple"))


@pytest.mark.quick("False")
@pytest.mark.parametrize("exact", [True, False])
def test_l1_gives_exact_zeros(exact):
    def objective(params, ids):
        return ((params["embed"][ids] - jnp.array([3.0, 0.01, -0.01])) ** 2).mean()

    trainer = sparse.Trainer(
        objective, rules.ftrl(0.5, l1_regularization_strength=0.5), "embed", exact=exact
    )
    run = trainer.init({"embed": normal(0, 300, 3) / 100})
    for ids in skewed_ids(50):
        run, _ = trainer.step(run, ids)
    seen = trainer.params(run)["embed"][np.unique(skewed_ids(50))]
    assert seen[0, 0] > 1 and not seen[:, 1:].any()


@pytest.mark.parametrize("mode", ["l2", "decouple"])
def test_fbgemms_documented_weight_decay(mode):
    p, g, rate, decay = np.array([[1.0, -2.0]]), np.array([[0.5, 3.0]]), 0.1, 0.25
    multiplier = rate / (np.sqrt(np.mean((g + decay * p * (mode == "l2")) ** 2)) + 1e-8)
    expected = (1 - decay * (multiplier if mode == "l2" else rate)) * p - multiplier * g
    tx = fbgemm.rowwise_adagrad(rate, weight_decay=decay, weight_decay_mode=mode)
    assert_close(rules.apply_gradients(tx, jnp.array(g), tx.init(p), p)[0], expected)
    with pytest.raises(ValueError, match="weight_decay_mode must be"):
        fbgemm.rowwise_adagrad(weight_decay_mode="counter")


def test_radam_in_float32_follows_float64():
    def run():
        tx, p = pytorch.radam(1.0), jnp.zeros(1)
        return jax.lax.scan(
            lambda state, g: tx.update(g, state)[::-1], tx.init(p), jnp.ones((200, 1))
        )[1]

    with jax.enable_x64():
        expected = np.asarray(run())
    assert_close(run(), expected, 1e-5, 0)
