"""Steps that look like a known pattern, and differ from it in one detail. Each is `jax.jit`'s."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax import lax
from steps import ROWS, WIDTH, assert_same, batches, run

from optim_rules import sparse

pytestmark = [
    pytest.mark.usefixtures("standard_promotion", "x64", "by_row"),
    pytest.mark.filterwarnings("ignore:.*is trained densely"),
]


def gradient(table, ids):
    return jax.grad(lambda t: jnp.sin(t[ids]).sum())(table)


def table(*row, dtype=np.float64):
    return normal(0, ROWS, *row or [WIDTH]).astype(dtype)


def scheduled(rate):
    """Momentum, at a rate that follows the count."""

    def step(state, ids):
        table, trace, count = state
        trace = 0.9 * trace + gradient(table, ids)
        return (table - rate(count) * trace, trace, count + 1), None

    return step


def counted(count=0):
    return table(), jnp.zeros((ROWS, WIDTH)), jnp.int32(count)


def test_a_function_applied_to_rows_is_no_set():
    assert_same(lambda x, ids: (x.at[ids].apply(jnp.tanh), None), table, by_row=False)


@pytest.mark.quick("middle")
@pytest.mark.parametrize("axis", [1, 2], ids=["middle", "last"])
def test_a_slot_that_is_broadcast_along_one_axis(axis):
    def step(state, ids):
        trace = 0.9 * state[1] + gradient(state[0], ids).sum(axis)
        return (state[0] - 0.1 * jnp.expand_dims(trace, axis), trace), None

    ours, state = assert_same(step, lambda: (table(4, 4), jnp.zeros((ROWS, 4))))
    assert ("closed form" in ours.explain(state, batches()[0])) == (axis == 2)


@pytest.mark.slow
def test_a_table_that_passes_through_16_bits():
    def step(x, ids):
        return (0.999 * x - gradient(x, ids)).astype("bfloat16").astype(x.dtype), None

    assert_same(step, table, batches(40), tolerance=1e-2)


@pytest.mark.slow
def test_integers_that_are_copied_between_slots():
    def step(state, ids):
        x, counts, before = state
        new = counts.at[ids].add(1)
        return (x - gradient(x, ids) * (new > before)[:, None], new, counts), None

    first = table(dtype=np.float32), jnp.full(ROWS, 2**24 + 1, "int32"), jnp.zeros(ROWS, "int32")
    (_, counts, before), _ = run(sparse.jit(step), first, batches())
    assert counts[-1] == before[-1] == 2**24 + 1


@pytest.mark.slow
def test_bits_of_a_row_that_meet_a_seed():
    def step(state, ids):
        x, seed = state
        seed = seed * np.uint32(1664525) + np.uint32(1013904223)
        is_odd = (lax.bitcast_convert_type(x, np.uint32) ^ seed) & 1 == 1
        return (jnp.where(is_odd, 0.5 * x, x).at[ids].add(1), seed), None

    assert_same(step, lambda: (table(dtype=np.float32), jnp.uint32(7)), by_row=False)


@pytest.mark.slow
def test_zeros_that_widen_a_sum():
    def step(x, ids):
        grads = gradient(x, ids)
        return x - grads, ((grads**2).sum(1, keepdims=True) + jnp.zeros(WIDTH)).sum()

    assert_same(step, table)


@pytest.mark.slow
def test_a_large_count_that_is_spread_over_the_columns():
    def step(state, ids):
        x, count = state
        is_turn = (count + jnp.arange(WIDTH, dtype="int32")) % WIDTH == 0
        return (jnp.where(is_turn, 0.5 * x, x).at[ids].add(1), count + 1), None

    assert_same(step, lambda: (table(dtype=np.float32), jnp.int32(2**24 + 1)), by_row=False)


@pytest.mark.slow
def test_a_product_of_integers_is_not_pooled_as_floats():
    def step(x, ids):
        return x - gradient(x, ids), (30 * x[ids + 1]).astype("int8") @ jnp.int8([3, 5, 7, 9])

    assert_same(step, table)


@pytest.mark.slow
def test_a_power_of_a_constant_in_16_bits():
    def step(x, ids):
        return x.at[ids].add(1), (2.0**x)[ids + 100]

    assert_same(step, lambda: jnp.full((ROWS, WIDTH), 20, "bfloat16"), tolerance=1e-2)


@pytest.mark.slow
def test_a_complex_number_among_the_scalars():
    def step(state, ids):
        x, turn = state
        return (0.9 * x * abs(1 + 0.01 * turn * x) - gradient(x, ids), turn * np.exp(0.3j)), None

    assert_same(step, lambda: (table(), jnp.complex128(1)), by_row=False)


@pytest.mark.slow
def test_a_decay_whose_count_would_wrap_around_at_the_end():
    def step(state, ids):
        x, count = state
        rate = jnp.where(count + 1 < 4_500_000, 0.1, 0.001)
        return (x - rate * (gradient(x, ids) + 0.1 * x), count + 1), None

    assert_same(step, lambda: (table(), jnp.int32(5_000_000)))


@pytest.mark.slow
def test_a_bias_correction_that_starts_again():
    def step(state, ids):
        x, mean, squares, count = state
        grads = gradient(x, ids)
        mean, squares = 0.5 * mean + 0.5 * grads, 0.8 * squares + 0.2 * grads**2
        root = jnp.sqrt(squares / (1 - 0.8 ** jnp.where(count < 1000, count + 1, count - 999)))
        return (x - 0.1 * mean / (root + 0.1), mean, squares, count + 1), None

    assert_same(step, lambda: (*counted()[:2], *counted(996)[1:]), tolerance=1e-7)


@pytest.mark.slow
def test_a_rule_that_divides_by_the_maximum_before_the_step():
    def step(state, ids):
        x, mean, squares, most = state
        grads = gradient(x, ids)
        mean, squares = 0.9 * mean + 0.1 * grads, 0.99 * squares + 0.01 * grads**2
        new = x - 0.1 * mean / (jnp.sqrt(most) + 1e-3)
        return (new, mean, squares, jnp.maximum(most, squares)), None

    assert_same(step, lambda: (table(), table(), 1 + table() ** 2, jnp.full((ROWS, WIDTH), 0.1)))


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_random_rate(impl):
    def rate(count):
        return 0.1 * jax.random.uniform(jax.random.fold_in(jax.random.key(0, impl=impl), count))

    assert_same(scheduled(rate), counted)


@pytest.mark.slow
def test_two_schedules_that_differ_only_in_an_option():
    def trained(jit):
        state = counted()
        for fill in (0.5, 0.01):
            rates = jnp.array([0.1, 0.2])
            step = scheduled(
                lambda k, x=rates, fill=fill: x.at[k].get(mode="fill", fill_value=fill)
            )
            state, _ = run(jit(step), state, batches())
        return state

    assert_close(trained(sparse.jit), trained(jax.jit), 1e-8, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_rate_in_a_mutable_array(shape):
    def trained(jit):
        rate = jax.new_ref(jnp.zeros(shape))
        step, state = jit(scheduled(lambda _: rate[...].sum())), counted()
        for k, ids in enumerate(batches(), 1):
            rate[...] = jnp.full(shape, 0.1 / k)
            state, _ = step(state, ids)
        return state

    assert_close(trained(sparse.jit), trained(jax.jit), 1e-8, 1e-8)
