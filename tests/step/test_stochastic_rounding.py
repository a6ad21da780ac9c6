"""`apply_updates` with a key rounds without bias."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal

import optim_rules as rules
from optim_rules import sparse
from optim_rules.sparse import RowSparse


@pytest.mark.quick("bfloat16-1.0-*")
@pytest.mark.parametrize("as_rows", [False, True])
@pytest.mark.parametrize(
    ("dtype", "start", "update"),
    [
        ("bfloat16", 1.0, -1e-3),
        ("bfloat16", -1.0, 1e-4),
        ("float16", 1.0, 1e-4),
        ("float16", 0, 1e-8),
    ],
)
def test_stochastic_rounding_is_unbiased(dtype, start, update, as_rows):
    def step(p, key):
        u = jnp.full(2000, update)
        u = RowSparse.from_rows(jnp.arange(2000), u, 2000) if as_rows else u
        return rules.apply_updates(p, [u, u], key=key), None

    params = [jnp.full(2000, start, dtype)] * 2
    (a, b), _ = jax.lax.scan(step, params, jax.random.split(jax.random.key(0), 100))
    assert np.asarray(a, float).mean() - start == pytest.approx(100 * update, rel=0.05)
    assert (a != b).any()
    assert (step(params, None)[0][0] == start).all()


def test_stochastic_rounding_keeps_exact_and_special_values():
    p = jnp.array([1, 0, np.inf, np.nan, 1], jnp.bfloat16)
    got = rules.apply_updates(p, jnp.array([0.5, 0, 1, 1, np.nan]), key=jax.random.key(0))
    np.testing.assert_array_equal(got.astype(float), [1.5, 0, np.inf, np.nan, np.nan])


@pytest.mark.slow
def test_a_bfloat16_table_reaches_the_loss_of_float32_only_with_a_key():
    target, tx = 1 + normal(0, 50, 8) / 4, rules.sgd(0.004)

    def final_loss(dtype, rounded):
        def loss(p, ids):
            return ((p["t"][ids].astype(float) - target[ids]) ** 2).sum() / 2

        def step(carry, key):
            ids_key, rounding_key = jax.random.split(key)
            ids = jax.random.randint(ids_key, (25,), 0, 50)
            updates, state = tx.update(sparse.grad(loss, "t")(carry[0], ids), carry[1])
            key = rounding_key if rounded else None
            return (rules.apply_updates(carry[0], updates, key=key), state), None

        p = {"t": jnp.ones((50, 8), dtype)}
        (p, _), _ = jax.lax.scan(step, (p, tx.init(p)), jax.random.split(jax.random.key(0), 400))
        return float(loss(p, jnp.arange(50)))

    reference = final_loss("float32", False)
    assert final_loss("bfloat16", True) == pytest.approx(reference, rel=0.1)
    assert final_loss("bfloat16", False) > 3 * reference
