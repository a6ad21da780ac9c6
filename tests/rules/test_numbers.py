"""Low precision, extreme values, odd trees, and hyperparameters as arrays."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    FACTORIES,
    KINDS,
    arguments,
    assert_close,
    every_kind,
    every_optimizer,
    make,
    normal,
    train,
    train_rows,
)

import optim_rules as rules
from optim_rules.dialects import keras_legacy, pytorch, tf_contrib
from optim_rules.sparse import RowSparse

NO_EPSILON = dict(eps=1e-60, epsilon=1e-60, initial_accumulator_value=1e-60)  # 0 in float32.


def finite(tree):
    return all(np.isfinite(np.asarray(x, complex)).all() for x in jax.tree.leaves(tree))


@pytest.mark.quick("caffe2.rowwise_adagrad", "pytorch.adam")
@every_kind
def test_any_tree_keeps_its_state_types_and_computes_in_float32(name):
    tx, g = make(name), np.array([0.0, 2.0**-12, 300.0])
    params = {
        "float32": np.ones(3, "float32"),
        "float16": jnp.ones(3, jnp.float16),
        "bfloat16": jnp.ones(3, jnp.bfloat16),
        "wide gradient": jnp.ones(3, jnp.bfloat16),
        "rows": jnp.ones(3, jnp.bfloat16),
        "complex": jnp.ones(3, jnp.complex64),
        "odd": (None, 1.0, jnp.zeros((0, 2))),
    }
    grads = {k: jnp.asarray(g, getattr(p, "dtype", float)) for k, p in params.items()}
    grads |= {"wide gradient": grads["float32"], "odd": (None, 0.5, jnp.zeros((0, 2)))}

    @jax.jit
    def step(grads, state):
        grads = grads | {"rows": RowSparse.from_rows(jnp.arange(3), grads["rows"], 3)}
        updates, state = tx.update(grads, state, params)
        return (
            rules.apply_updates(params, updates),
            updates["wide gradient"],
            updates["float32"],
            state,
        )

    state = tx.init(params)
    new, wide, reference, new_state = step(grads, state)
    assert jax.tree.map(jax.typeof, new_state) == jax.tree.map(jax.typeof, state)
    assert jax.tree.map(jnp.result_type, new) == jax.tree.map(jnp.result_type, params)
    assert finite(new)
    assert_close(wide, reference, atol=0)
    for slot in rules.export_slots(tx, new_state).values():
        for key in ("float16", "bfloat16", "rows"):
            assert slot[key].dtype == jnp.float32
            assert_close(slot[key], slot["float32"], atol=0)
    pointers = [
        x.unsafe_buffer_pointer() for x in jax.tree.leaves((state, grads["float32"])) if x.size
    ]
    assert len(set(pointers)) == len(pointers)


def test_narrow_slots_on_request():
    params, grads = jnp.zeros(3), normal(0, 5, 3)
    for name, option in (("adam", "mu_dtype"), ("sgd", "accumulator_dtype")):
        tx = make(name, **{option: jnp.bfloat16})
        got, state = train(tx, params, grads)
        assert jnp.bfloat16 in [x.dtype for x in jax.tree.leaves(state)]
        assert_close(got, train(make(name), params, grads)[0], atol=3e-3)
        assert_close(train_rows(tx, params, [range(3)] * 5, grads)[0], got)


@pytest.mark.parametrize(
    "wrap", [lambda tx: optax.MultiSteps(tx, 2), lambda tx: optax.apply_if_finite(tx, 3)]
)
def test_bfloat16_under_wrappers_with_a_cond(wrap):
    with jax.numpy_dtype_promotion("standard"):
        params, _ = train(
            wrap(rules.adam(0.25)), jnp.ones(2, "bfloat16"), jnp.ones((2, 2), "bfloat16")
        )
    assert params.tolist() in ([0.75] * 2, [0.5] * 2)


def test_float32_stays_float32_with_x64_on(x64):
    tx = rules.adamw(lambda count: jnp.float64(0.1), b1=jnp.float64(0.9))
    result = train_rows(tx, jnp.ones(3, "float32"), [[1]], jnp.ones((1, 1), "float32"))
    assert {str(x.dtype) for x in jax.tree.leaves(result)} == {"float32", "int32"}


@every_optimizer
def test_finite_gradients_never_give_nan(name):
    """Constant, zero, tiny and huge gradients for long, with no epsilon, at the counter's limit."""
    tx = make(name, **NO_EPSILON, decay=0.5, rho=0.5, alpha=0.5)
    gradient = jnp.array([10.0, 0.0, 1e-30, 1e-20, 1e30, 1.0])
    gradients = jnp.tile(gradient[None], (400, 1)).at[1:, -1].set(0)
    params = jnp.zeros(6)
    state = tx.init(params)._replace(count=jnp.int32(2**31 - 200))
    params, state = train(tx, params, gradients, state=state)
    assert finite(params) and not any(np.isnan(x).any() for x in jax.tree.leaves(state.slots))
    assert params[1] == 0 and state.count == 2**31 - 1


def test_centered_variance_that_rounds_below_zero():
    assert finite(train(rules.rmsprop(0.1, 0.5, centered=True), jnp.zeros(()), jnp.full(100, 10.0)))


def test_contrib_rmsprop_does_not_move_in_2000_zero_steps():
    table, _ = train_rows(tf_contrib.rmsprop(0.1), jnp.ones(2), [[1]] * 2000, jnp.zeros((2000, 1)))
    assert table.tolist() == [1, 1]


def test_a_huge_gradient_takes_a_normal_step_and_an_infinite_one_shows():
    params, _ = train(rules.adam(0.5), jnp.zeros(3), jnp.array([[3e38, -1e30, np.inf]]))
    np.testing.assert_allclose(params, [-0.5, 0.5, np.nan], 1e-4)


@pytest.mark.quick("adam", "adadelta")
@every_kind
def test_gradients_through_an_update_are_finite_at_zero(name):
    def outer(gradients, rate):
        return train(make(name, rate), jnp.ones(2), gradients)[0].sum()

    assert finite(jax.jit(jax.grad(outer, (0, 1)))(jnp.array([[0.0, 1.0]] * 2), 0.1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adam", "adadelta", "rmsprop"])
def test_gradients_through_a_sparse_update_equal_those_through_optax(name, x64):
    def ours(g):
        return train_rows(make(name), jnp.ones(3), [range(3)] * 2, g)[0].sum()

    def theirs(g):
        return train(getattr(optax, name)(**arguments(name)), jnp.ones(3), g)[0].sum()

    with jax.numpy_dtype_promotion("standard"):
        assert_close(
            jax.grad(ours)(normal(0, 2, 3)), jax.grad(theirs)(normal(0, 2, 3)), 1e-7, 1e-10
        )


def through_rows_and_dense(tx):
    params = {"dense": normal(0, 3), "rows": normal(1, 4, 2)}
    grads = normal(2, 3, 3), jnp.array([[0, 1, 1], [2, 2, 3], [0, 3, -1]]), normal(3, 3, 3, 2)

    def build(g):
        return {"dense": g[0], "rows": RowSparse.from_rows(*g[1:], 4, sum_duplicates=False)}

    return train(tx, params, grads, build)[0]


@pytest.mark.quick("adamw", "tf1.rmsprop", "keras.sgd", "pytorch.adam", "paddle.sgd", "caffe2.sgd")
@every_optimizer
def test_hyperparameters_can_be_injected(name):
    kwargs = arguments(name) | ({"nesterov": 1} if name == "caffe2.sgd" else {})
    factory = FACTORIES[name]
    sparse_too = name in KINDS
    run = (
        through_rows_and_dense
        if sparse_too
        else lambda tx: train(tx, jnp.ones(2), normal(0, 3, 2))[0]
    )
    expected = run(factory(**kwargs))
    assert_close(run(optax.inject_hyperparams(factory)(**kwargs)), expected, 1e-4)


@pytest.mark.quick("adamw", "pytorch.adam")
@every_kind
def test_hyperparameters_can_be_scheduled_and_swept(name):
    kwargs, factory = arguments(name), FACTORIES[name]
    expected = through_rows_and_dense(factory(**kwargs))
    defaults = {k: p.default for k, p in inspect.signature(factory).parameters.items()}
    numbers = {k: v for k, v in (defaults | kwargs).items() if isinstance(v, float) and v}
    numbers.pop("ema_momentum", None)

    def scheduled(scale):
        schedules = {k: lambda count, v=v: v * scale for k, v in numbers.items()}
        return through_rows_and_dense(factory(**kwargs | schedules))

    swept = jax.vmap(scheduled)(jnp.array([0.5, 1.0]))
    assert_close(jax.tree.map(lambda x: x[1], swept), expected, 1e-4)
    assert (swept["dense"][0] != swept["dense"][1]).all()


@pytest.mark.parametrize(
    ("factory", "kwargs"),
    [
        (keras_legacy.rmsprop, dict(learning_rate=0.1, epsilon=0.1)),
        (pytorch.sgd, dict(lr=0.1, dampening=0.5)),
        (pytorch.sgd, dict(lr=0.1, momentum=0.9, weight_decay=0.1)),
        (rules.adam, dict(learning_rate=0.1, mu_dtype=jnp.bfloat16)),
    ],
)
def test_injected_values_that_select_the_rule(factory, kwargs):
    injected = optax.inject_hyperparams(factory)(**kwargs)
    assert_close(through_rows_and_dense(injected), through_rows_and_dense(factory(**kwargs)), 1e-4)


def test_injection_does_not_round_hyperparameters_to_bfloat16():
    params = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        optax.inject_hyperparams(rules.adam)(0.5).init(params)
    tx = optax.inject_hyperparams(rules.adam, hyperparam_dtype=jnp.float32)(0.5)
    assert train(tx, params, params[None])[0].tolist() == [0.5, 0.5]


def test_a_none_gradient_freezes_its_leaf():
    tx, params = rules.adamw(0.1), {"a": jnp.ones(1), "b": jnp.ones(1)}
    new, state = train(tx, params, {"a": jnp.ones((2, 1)), "b": None})
    assert new["a"] < 1 and new["b"] == 1 and rules.export_slots(tx, state)["mu"]["b"] == 0
