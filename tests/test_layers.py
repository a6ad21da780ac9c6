"""Imports point one way."""

import re
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import pytest

import optim_rules as rules
from optim_rules._engine.optimizer import chain

LAYERS = """_compat _program _backends _rows _tree _state _core _engine primitives _grad _transport
_lazy _exact optimizers dialects checkpoints _trainer sparse __init__ demo""".split()
PACKAGE = Path(rules.__file__).parent


def test_each_layer_imports_only_those_above_it():
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for imported in re.findall(r"^\s*from optim_rules\.(\w+)", file.read_text("utf-8"), re.M):
            assert LAYERS.index(imported) <= LAYERS.index(layer), f"{file} imports {imported}"


def test_two_primitives_cannot_share_a_slot():
    with pytest.raises(ValueError, match=r"keep the slots \['trace'\]"):
        chain(rules.trace(0.5), rules.trace(0.9))


def test_an_optimizer_keeps_its_rule_when_it_is_rebuilt():
    tx, params = rules.sgd(1.0, 0.5), {"t": jnp.zeros(2)}
    for rebuilt in (tx._replace(init=tx.init), eqx.filter_jit(lambda tx: tx)(tx)):
        assert rules.sparse.exact(rebuilt, "t").init(params).inner.slots.keys() == {"sgd"}
