"""Parameters that start late, and so have step counts of their own."""

import warnings

import jax.numpy as jnp
import pytest
from helpers import assert_close
from training import assert_equals_dense, skewed_ids, start

import optim_rules as rules
from optim_rules.dialects import pytorch

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize(
    "build",
    [
        pytorch.adam,
        pytorch.nadam,
        lambda: pytorch.adagrad(lr_decay=0.5),
        lambda: pytorch.sgd(0.1, 0.9, 0.5),
    ],
)
def test_a_late_parameter_starts_at_its_own_first_step(build):
    def late_update(tx, steps):
        state = tx.init(params)
        for _ in range(steps):
            state = tx.update({"early": params["early"], "late": None}, state)[1]
        return tx.update(params, state)[0]["late"], state

    params = {"early": jnp.ones(2), "late": jnp.ones(2)}
    expected = late_update(build(), 0)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got, state = late_update(rules.count_per_parameter(build()), 3)
    with pytest.raises(ValueError, match=r"'late' is None.*count_per_parameter"):
        late_update(build(), 3)
    assert_close(got, expected)
    slots = rules.export_slots(build(), state)
    assert slots["step"] == {"early": 3, "late": 0}
    given = {k: x if k == "step" else {"early": x["early"]} for k, x in slots.items()}
    assert_close(rules.import_slots(build(), params, given, 3), state)


@pytest.mark.slow
def test_counts_of_single_parameters_in_exact_mode(x64):
    assert_equals_dense(rules.count_per_parameter(pytorch.adamw(0.05)), start(), skewed_ids(30))


def test_a_rule_that_does_not_count_gives_no_warning():
    tx, params = pytorch.rmsprop(), {"w": jnp.ones(2)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tx.update({"w": None}, tx.init(params))[0] == {"w": None}
