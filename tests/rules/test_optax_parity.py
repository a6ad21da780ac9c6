"""On dense gradients, each name computes what Optax's does."""

import inspect

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import OWN, assert_close, densify, normal, train

import optim_rules as rules
from optim_rules import primitives


def schedule(count):
    return 0.1 / (1 + count.astype(float))


CASES = [
    ("scale_by_rms", {}),
    ("scale_by_rms", dict(decay=0.7, eps=0.1, initial_scale=2.0, bias_correction=True)),
    ("scale_by_adadelta", {}),
    ("scale_by_rss", {}),
    ("scale_by_adam", {}),
    ("trace", dict(decay=0.8, nesterov=True)),
    ("scale_by_learning_rate", {}),
    ("scale_by_learning_rate", dict(learning_rate=schedule, flip_sign=False)),
    ("add_decayed_weights", dict(weight_decay=schedule, mask={"a": True, "b": False})),
    ("sgd", dict(learning_rate=0.1)),
    ("sgd", dict(learning_rate=schedule, momentum=0.9)),
    ("sgd", dict(learning_rate=0.1, momentum=0.9, nesterov=True)),
    ("rmsprop", dict(learning_rate=0.1)),
    ("rmsprop", dict(learning_rate=schedule, momentum=0.9, nesterov=True, eps=0.1)),
    ("rmsprop", dict(learning_rate=0.1, centered=True, eps_in_sqrt=False, eps=0.1)),
    ("rmsprop", dict(learning_rate=0.1, centered=True, bias_correction=True, eps=0.1)),
    ("adadelta", dict(learning_rate=0.5, rho=0.7, eps=0.1, weight_decay=0.1)),
    ("adadelta", dict(learning_rate=1.0, rho=0.0, eps=0.1)),
    *((name, dict(learning_rate=None)) for name in OWN if name != "adadelta"),
    ("adamw", dict(learning_rate=0.1, weight_decay=0.3, mask={"a": 0, "b": [1, jnp.array(True)]})),
    ("adagrad", dict(learning_rate=schedule, initial_accumulator_value=0.0, eps=0.1)),
    ("adam", dict(learning_rate=0.1)),
    ("adam", dict(learning_rate=schedule, b1=0.7, b2=0.8, eps=0.1, eps_root=0.2, nesterov=True)),
    ("adamw", dict(learning_rate=schedule)),
    ("adamw", dict(learning_rate=0.1, weight_decay=0.3, mask=lambda p: {"a": False, "b": True})),
]


@pytest.mark.quick("*-float32-*", "scale_by_*")
@pytest.mark.parametrize(
    ("name", "kwargs", "dtype", "rtol"),
    [(*case, "float64", 1e-11) for case in CASES]
    + [(name, dict(learning_rate=0.1), "float32", 2e-5) for name in OWN],
)
def test_agrees_with_optax(name, kwargs, dtype, rtol):
    with jax.enable_x64(dtype == "float64"):
        params = {"a": normal(0, 4, 3), "b": [normal(1), normal(2, 5)]}
        grads = {"a": normal(3, 9, 4, 3).at[:3, 0].set(0), "b": [normal(4, 9), normal(5, 9, 5)]}
        got = train(getattr(rules, name)(**kwargs), params, grads)[0]
        with jax.numpy_dtype_promotion("standard"):
            expected = train(getattr(optax, name)(**kwargs), params, grads)[0]
        assert_close(got, expected, rtol, rtol)


@pytest.mark.parametrize("name", [*OWN, *primitives.__all__])
def test_takes_optax_arguments_in_optax_order(name):
    def described(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    ours, theirs = described(rules), described(optax)
    if name == "adadelta":
        assert ours.pop(0)[2] == 1.0
        theirs.pop(0)
    assert ours[: len(theirs)] == theirs
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in ours[len(theirs) :])


def test_primitives_chain_through_optax():
    params, grads = normal(0, 3), normal(1, 5, 3)

    def chained(library):
        return optax.chain(
            library.scale_by_rms(), library.scale_by_learning_rate(0.1), library.trace(0.9)
        )

    assert_close(train(chained(rules), params, grads)[0], train(chained(optax), params, grads)[0])


def test_map_params_finds_the_slots():
    tx = rules.adam(0.1)
    state = optax.tree.map_params(tx, lambda x: x + 1, tx.init({"w": jnp.zeros(2)}))
    assert state.count == 0
    assert_close(rules.export_slots(tx, state), {k: {"w": jnp.ones(2)} for k in ("mu", "nu")})


@pytest.mark.quick("*-bfloat16")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_gradients_give_updates_as_wide_as_the_parameters(dtype, backend):
    tx, params, narrow = rules.adam(1e-9), [jnp.zeros(2)] * 2, jnp.ones(2, dtype)
    rows = rules.sparse.RowSparse.from_rows([0, 1], narrow, 2)
    for update in densify(tx.update([narrow, rows], tx.init(params), params)[0]):
        chex.assert_type(update, jnp.float32)
        assert_close(update, jnp.full(2, -1e-9), 1e-4, 0)
