"""Four virtual CPU devices for the sharding tests, and the names that doctests use."""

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
