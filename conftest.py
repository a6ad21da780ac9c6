"""Four virtual CPU devices, the quick and the slow cases, and the names that doctests use."""

import collections
import fnmatch
import gc
import itertools
import os

import jax
import pytest

# The tests are nearly all compilation, so they skip LLVM's optimizer. XLA's own passes still run,
# and test_end_to_end.py has no flags at all.
flags = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # These still have XLA's older code generator, which is quicker.
    flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", flags)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
if not hasattr(jax, "enable_x64"):  # JAX 0.7
    jax.enable_x64 = jax.experimental.enable_x64
gc.set_threshold(100_000)  # Tracing makes many objects and little garbage.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
_finished = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="run the slow cases too")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks as slow the cases that a test's `quick` mark does not name, and leaves them out."""
    cases = collections.defaultdict(dict)
    for item in items:
        if mark := item.get_closest_marker("quick"):
            cases[item.originalname, item.path, mark.args][item.callspec.id] = item
    names_cases = any("[" in argument for argument in config.args)
    for (test, _, patterns), by_id in cases.items():
        matches = {pattern: fnmatch.filter(by_id, pattern) for pattern in patterns}
        if not names_cases and (stale := [x for x in patterns if not matches[x]]):
            raise pytest.UsageError(f"{test} has no cases {stale}, only {list(by_id)}.")
        for name in by_id.keys() - set().union(*matches.values()):
            by_id[name].add_marker(pytest.mark.slow)
    if not (config.getoption("--sweep") or config.getoption("-k") or names_cases):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [x for x in items if not x.get_closest_marker("slow")]


def pytest_runtest_logfinish():
    """Frees compiled programs. Each takes memory maps, of which Linux gives a process 65,530."""
    if next(_finished) % 300 == 0:
        jax.clear_caches()
        gc.collect()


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


@pytest.fixture
def standard_dtypes():
    """JAX's usual promotion of dtypes, which stock Optax needs."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def standard_promotion(standard_dtypes):
    """That of ranks too, which models need."""
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def by_row(monkeypatch):
    """Steps go by row, even on a table so small that a dense step is faster."""
    monkeypatch.setattr("optim_rules._engine.costs.dense_is_faster", lambda *_: False)


@pytest.fixture
def short_rounds(monkeypatch):
    """Even a small batch may take several rounds of an exchange."""
    monkeypatch.setattr("optim_rules._backends.exchange._FEW", 1)


@pytest.fixture(params=["auto", "xla", "accelerator"], ids=["kernels", "xla", "accelerator"])
def backend(request, monkeypatch):
    """Runs a test on each path."""
    monkeypatch.setenv("OPTIM_RULES_BACKEND", request.param)


@pytest.fixture(params=["auto", "xla"], ids=["kernels", "xla"])
def cpu_backend(request, monkeypatch):
    """For a test of memory, which the CPU's compiler lays out otherwise than an accelerator's."""
    monkeypatch.setenv("OPTIM_RULES_BACKEND", request.param)
