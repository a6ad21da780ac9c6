"""Runs Optax's own tests, from its installed package, with our functions in place of its.

`python tests/optax_suite.py` fails if a test does, unless `MUST_DIFFER` gives the reason.
"""

import os
import re
import sys

import optax
import pytest

import optim_rules as rules

NAMES = [name for name in rules.__all__ if hasattr(optax, name) and name != "apply_updates"]
MODULES = ["optax._src.alias_test", "optax._src.transform_test"]
MODULES += ["optax.transforms._accumulation_test", "optax.transforms._adding_test"]
MUST_DIFFER = {
    "test_explicit_dtype(9|10|11)$": "slots of 16-bit parameters are float32",
    "underflow_raises": "epsilon is added in float32, where it does not underflow",
}


class Swap:
    def pytest_configure(self):
        theirs = {name: getattr(optax, name) for name in NAMES}
        for module in [m for key, m in sys.modules.items() if key.partition(".")[0] == "optax"]:
            for name, function in theirs.items():
                if vars(module).get(name) is function:
                    setattr(module, name, getattr(rules, name))

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if is_ours(item)]
        for item in items:
            for pattern, reason in MUST_DIFFER.items():
                if re.search(pattern, item.name):
                    item.add_marker(pytest.mark.xfail(reason=reason))


def is_ours(item):
    """Whether a test's name or its parameters mention one of our functions."""
    case = getattr(item.cls, "_test_params_reprs", {}).get(item.name, "")
    return re.search(rf"(?<![a-z])({'|'.join(NAMES)})(?![a-z])", item.name + case) is not None


if __name__ == "__main__":
    options = ["-q", "-c", os.devnull, "-p", "no:cacheprovider", "--noconftest", *sys.argv[1:]]
    sys.exit(pytest.main([*options, "--pyargs", *MODULES], plugins=[Swap()]))
