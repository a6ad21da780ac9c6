"""Chains of primitives, and the optimizers that hold them."""

import equinox as eqx
import jax.numpy as jnp
import pytest

import optim_rules as rules
from optim_rules._step.factories import chain


def test_two_primitives_cannot_share_a_slot():
    with pytest.raises(ValueError, match=r"keep the slots \['trace'\]"):
        chain(rules.trace(0.5), rules.trace(0.9))


def test_an_optimizer_keeps_its_rule_when_it_is_rebuilt():
    tx, params = rules.sgd(1.0, 0.5), {"t": jnp.zeros(2)}
    for rebuilt in (tx._replace(init=tx.init), eqx.filter_jit(lambda tx: tx)(tx)):
        assert rules.count_per_parameter(rebuilt).init(params).slots.keys() == {"sgd"}
