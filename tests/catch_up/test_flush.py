"""A flush brings every row up to date, in place."""

import jax
import optax
import pytest
from helpers import assert_costs_rows
from training import assert_equals_dense, skewed_ids, start

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.quick("kernels-closed-shape0", "xla-replay-shape1")
@pytest.mark.parametrize("shape", [(10**8, 1), (10**6, 64)])
@pytest.mark.parametrize("tx", [rules.adam(0.1), optax.lion(0.1)], ids=["closed", "replay"])
def test_a_flush_works_in_place(tx, shape, backend):
    exact, params = sparse.exact(tx, "t"), {"t": jax.ShapeDtypeStruct(shape, "float32")}
    flush = lambda params, state: sparse.flush(exact, params, state)  # noqa: E731
    assert_costs_rows(
        flush, params, jax.eval_shape(exact.init, params), rows=shape[0], scratch=64e6
    )


def test_a_flush_in_overlapping_chunks(monkeypatch):
    monkeypatch.setattr("optim_rules._catch_up.tables._CHUNK_ROWS", 128)
    assert_equals_dense(rules.adamw(0.01), start(), skewed_ids(20), tolerance=1e-4)
