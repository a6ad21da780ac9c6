"""Where dense training makes absent rows NaN or infinite, or skips a step for it, so do we."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import normal
from jax import lax
from steps import ROWS, WIDTH, assert_same, batches, deferred, run

from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "x64", "by_row")
ONE_NAN = [(ids, np.nan if k == 3 else 1.0) for k, ids in enumerate(batches())]


def gradient(table, ids):
    return jax.grad(lambda t: jnp.sin(t.at[ids].get(mode="fill", fill_value=0)).sum())(table)


def pair():
    return normal(0, ROWS, WIDTH), normal(1, ROWS, WIDTH)


def test_a_batch_of_padding_is_skipped_as_not_finite():
    tx = optax.apply_if_finite(optax.sgd(0.1, 0.9), 5)

    def step(state, ids):
        updates, new = tx.update(gradient(state[0], ids) / (ids < ROWS).sum(), state[1])
        return (state[0] + updates, new), None

    inputs = batches()
    inputs[2] = ROWS
    _, (table, _) = assert_same(step, lambda: (pair()[0], tx.init(pair()[0])), inputs)
    assert np.isfinite(table).all()


def reads_after_a_test(state, grads, ids):
    trace = 0.9 * state[1] + grads
    return (state[0] - trace, trace), jnp.nan_to_num(state[0])[ids + 100]


def heals(state, grads, _):
    trace = jnp.nan_to_num(state[1])
    return (state[0] - trace, 0.9 * trace + grads), None


def skips_by_a_product(state, grads, _):
    is_finite, trace = jnp.isfinite(grads).all(), 0.9 * state[1] + grads
    return (state[0] - is_finite * trace, jnp.where(is_finite, trace, state[1])), None


@pytest.mark.slow
@pytest.mark.parametrize("rule", [reads_after_a_test, heals, skips_by_a_product])
def test_a_scale_that_is_nan_once(rule):
    def step(state, batch):
        ids, scale = batch
        return rule(state, scale * gradient(state[0], ids), ids)

    got = run(sparse.jit(step), pair(), ONE_NAN)
    assert deferred(got)
    chex.assert_trees_all_close(got, run(jax.jit(step), pair(), ONE_NAN), atol=1e-8)


@pytest.mark.slow
def test_a_column_that_is_divided_by_zero():
    step = sparse.jit(lambda x, ids: x - gradient(x, ids) / jnp.array([1.0, 0.0, 2.0, 3.0]))
    assert np.isnan(step(pair()[0], batches()[0])[-1]).tolist() == [False, True, False, False]


@pytest.mark.slow
def test_an_infinite_slot_never_fades():
    def step(state, ids):
        grads = gradient(state[0], ids)
        squares = 1e-50 * state[1] + grads**2
        return (state[0] - grads / jnp.sqrt(squares + 1), squares), None

    assert_same(step, lambda: (pair()[0], jnp.ones((ROWS, WIDTH)).at[100].set(np.inf)))


def by_microbatch(x, ids, count):
    def body(total, own):
        return total + gradient(x, own) / (own < 40 * count).sum(), None

    return lax.scan(body, jnp.zeros_like(x), ids.reshape(2, -1))[0]


DIVIDED = {
    "by a mask's sum": lambda x, ids, count: gradient(x, ids) / (ids < 40 * count).sum(),
    "by the count": lambda x, ids, count: gradient(x, ids) / count,
    "by its root": lambda x, ids, count: gradient(x, ids) * lax.rsqrt(count.astype(x.dtype)),
    "past an overflow": lambda x, ids, count: gradient(x, ids) * 2.0 ** (2000 * (count == 0)),
    "in a microbatch": by_microbatch,
}


@pytest.mark.quick("0-in a*")
@pytest.mark.parametrize("case", DIVIDED)
@pytest.mark.parametrize("count", [0, 1])
def test_a_gradient_divided_by_zero_spoils_the_absent_rows_too(case, count):
    def step(state, ids):
        x, trace, count = state
        trace = 0.9 * trace + DIVIDED[case](x, ids, count)
        return (x - 0.1 * trace, trace, count + 1), None

    if count:
        assert_same(step, lambda: (*pair(), jnp.int32(count)))
    else:
        state, _ = run(sparse.jit(step), (*pair(), jnp.int32(0)), batches(3))
        assert np.isnan(state[0][40:]).all()


def inside_a_shell(x):
    """It is NaN for a row whose elements are equal and not 0, and for no row of `pair`."""
    return jnp.sqrt(jnp.ptp(x, axis=1, keepdims=True) - 1e-6 * jnp.abs(x))


def scaled_step(x, ids, rate):
    return x - rate * gradient(x, ids) * inside_a_shell(x), None


def scaled_total(x, ids, rate):
    grads = gradient(x, ids)
    return x - grads, jnp.square(rate * grads / inside_a_shell(x)).sum()


def scaled_microbatches(x, ids, rate):
    def body(total, own):
        return total + rate * gradient(x, own) * inside_a_shell(x), None

    return x - lax.scan(body, jnp.zeros_like(x), ids.reshape(2, -1))[0], None


@pytest.mark.quick("scaled_step")
@pytest.mark.parametrize("rule", [scaled_step, scaled_total, scaled_microbatches])
def test_a_rule_that_is_defined_only_for_some_rows_makes_no_nan(rule):
    inputs = list(zip(batches(3), [0.0, 0.01, 0.02]))
    _, table = assert_same(lambda x, batch: rule(x, *batch), lambda: pair()[0], inputs)
    assert np.isfinite(table).all()


@pytest.mark.slow
def test_clipping_before_centered_rmsprop_makes_no_nan():
    rmsprop = optax.rmsprop(0.01, eps=1e-4, centered=True, bias_correction=True)
    tx = optax.chain(optax.clip_by_global_norm(0.1), rmsprop)

    def step(state, ids):
        updates, new = tx.update(gradient(state[0], ids), state[1])
        return (state[0] + updates, new), None

    inputs = batches(3)
    inputs[0] = ROWS  # A norm of 0 divides nothing, since it is not clipped.
    _, (table, _) = assert_same(step, lambda: (pair()[0], tx.init(pair()[0])), inputs)
    assert np.isfinite(table).all()
