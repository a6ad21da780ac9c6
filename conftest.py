"""Four virtual CPU devices, the choice of cases, and the names that doctests use."""

import collections
import gc
import os

import jax
import pytest

# The tests are nearly all compilation. This skips LLVM's optimizer; XLA's own passes still run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
if not hasattr(jax, "enable_x64"):  # JAX 0.7
    jax.enable_x64 = jax.experimental.enable_x64
gc.set_threshold(100_000)  # Tracing makes many objects and little garbage.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="run every case of every test")


def pytest_collection_modifyitems(config, items):
    """Without --sweep, a test with many cases runs about a third of them, always the same ones."""
    if config.getoption("--sweep") or config.getoption("-k"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    dropped = set()
    for name, group in cases.items():
        if name.endswith("::test_recording"):  # Each is the only check of its numbers.
            dropped.update(item for item in group if item.callspec.params["backend"] == "xla")
        elif len(group) > 3 and not group[0].get_closest_marker("frameworks"):
            dropped.update(item for i, item in enumerate(group) if i % 3)
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    import optax

    import optim_rules as rules

    doctest_namespace.update(jax=jax, jnp=jax.numpy, optax=optax, rules=rules)
    doctest_namespace.update(sparse=rules.sparse, dialects=rules.dialects)
    doctest_namespace.update(RowSparse=rules.sparse.RowSparse)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["auto", "xla"], ids=["kernels", "xla"])
def backend(request, monkeypatch):
    """Runs a test on both paths."""
    monkeypatch.setenv("OPTIM_RULES_BACKEND", request.param)
