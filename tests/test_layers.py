"""Imports point one way, and a name means one thing."""

import collections
import re
from pathlib import Path

import optim_rules as rules

LAYERS = """_jax _interrupts _alike _program _backends _rows _tree _state _rules _step
primitives optimizers dialects checkpoints _catch_up _engine _grad _jit _raw_ids _trainer
sparse __init__ demo check""".split()
PACKAGE = Path(rules.__file__).parent


def test_each_layer_imports_only_those_above_it():
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for imported in re.findall(r"^\s*from optim_rules\.(\w+)", file.read_text("utf-8"), re.M):
            assert LAYERS.index(imported) <= LAYERS.index(layer), f"{file} imports {imported}"


def test_only_the_back_ends_import_a_back_end():
    for file in PACKAGE.rglob("*.py"):
        inside = re.search(
            r"_backends(\.| import )(accelerator|cpu|xla|shards)", file.read_text("utf-8")
        )
        assert "_backends" in file.parts or not inside, file


def test_no_two_classes_or_modules_have_one_name():
    files = [file for file in PACKAGE.glob("_*/**/*.py") if file.stem != "__init__"]
    names = collections.Counter(file.name for file in files)
    for file in PACKAGE.rglob("*.py"):
        names.update(re.findall(r"^class (\w+)", file.read_text("utf-8"), re.M))
    assert [name for name, count in names.items() if count > 1] == []
