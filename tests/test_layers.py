"""Imports point one way."""

import re
from pathlib import Path

import optim_rules as rules

LAYERS = """_compat _program _backends _rows _tree _state _core _engine primitives _grad _transport
_lazy _exact optimizers dialects checkpoints _trainer sparse __init__ demo""".split()
PACKAGE = Path(rules.__file__).parent


def test_each_layer_imports_only_those_above_it():
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for imported in re.findall(r"^\s*from optim_rules\.(\w+)", file.read_text("utf-8"), re.M):
            assert LAYERS.index(imported) <= LAYERS.index(layer), f"{file} imports {imported}"
