"""Bad input gets an error that names the cause."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import FACTORIES, arguments, every_optimizer, make

import optim_rules as rules
from optim_rules.dialects import caffe2, keras, keras_legacy, paddle, pytorch, tf1
from optim_rules.sparse import RowSparse

PARAMS = {"layer": {"w": jnp.zeros((3, 4))}, "b": jnp.zeros(4)}


def gradient(w):
    return {"layer": {"w": w}, "b": jnp.zeros(4)}


@every_optimizer
def test_shapes_are_never_broadcast(name):
    tx = make(name)
    state = tx.init(PARAMS)
    wrong = [jnp.zeros(4), jnp.zeros((1, 4))]
    wrong += [RowSparse.from_rows([0], np.ones((1, w)), n) for n, w in ((3, 1), (5, 4))]
    for w in wrong:
        with pytest.raises(ValueError, match=r"layer/w.*\(3, 4\)") as error:
            tx.update(gradient(w), state, PARAMS)
        assert str(w.shape) in str(error.value)
        with pytest.raises(ValueError, match=r"layer/w.*\(3, 4\)"):
            rules.apply_updates(PARAMS, gradient(w))
    with pytest.raises(ValueError, match=r"layer/w.*slot"):
        tx.update(PARAMS, tx.init(gradient(jnp.zeros((1, 4)))), PARAMS)


def test_optax_apply_updates_does_not_broadcast_rows():
    with pytest.raises(ValueError, match=r"\(5, 4\).*\(3, 4\)"):
        optax.apply_updates(jnp.zeros((3, 4)), RowSparse.from_rows([0], np.ones((1, 4)), 5))


@every_optimizer
def test_wrong_trees_and_states(name):
    tx = make(name)
    state = tx.init(PARAMS)
    with pytest.raises(ValueError, match=r"\['layer/w'\] missing from the gradients"):
        tx.update({"b": PARAMS["b"]}, state, PARAMS)
    with pytest.raises(TypeError, match="first argument is a state"):
        tx.update(state, PARAMS, PARAMS)
    with pytest.raises(TypeError, match="ScaleByAdamState"):
        tx.update(PARAMS, optax.adam(0.1).init(PARAMS), PARAMS)
    other = "tf1.sgd" if name != "tf1.sgd" else "keras.sgd"
    with pytest.raises(ValueError, match=f"another optimizer: it is {other}"):
        tx.update(PARAMS, make(other).init(PARAMS), PARAMS)


def test_a_state_with_other_slots():
    with pytest.raises(ValueError, match=r"\['nu', 'trace'\].*\['nu'\]"):
        rules.rmsprop(0.1).update(PARAMS, rules.rmsprop(0.1, momentum=0.9).init(PARAMS))


def test_decay_needs_the_parameters():
    tx = rules.adamw(0.1)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(PARAMS, tx.init(PARAMS))


@every_optimizer
def test_every_hyperparameter_is_checked_under_its_own_name(name):
    factory = FACTORIES[name]
    parameters = inspect.signature(factory).parameters
    ranged = [k for k, p in parameters.items() if "Range" in str(p.annotation) and k != "betas"]
    numeric = {k for k, p in parameters.items() if isinstance(p.default, float)}
    assert numeric - {"ema_momentum"} <= set(ranged)
    for key in ranged:
        for value, error, message in [
            (float("nan"), ValueError, "must be in"),
            ("0.9", TypeError, "must be a number in"),
            (jnp.ones(2), ValueError, "must be a scalar"),
            (lambda: 0.1, TypeError, ".*freeze.*schedule.*inject_hyperparams"),
        ]:
            with pytest.raises(error, match=f"^{key} {message}"):
                factory(**arguments(name) | {key: value})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rules.rmsprop(0.1, decay=1.5), r"decay must be in \[0, 1\], got 1.5"),
        (lambda: rules.adam(0.1, b2=1.0), r"b2 must be in \[0, 1\)"),
        (lambda: rules.rmsprop(0.1, centered=0.9), "centered must be True or False"),
        (lambda: tf1.rmsprop(0.1, epsilon=-1e-8), r"epsilon must be in \[0, inf\)"),
        (lambda: tf1.adagrad(0.1, 0.0), r"initial_accumulator_value must be in \(0"),
        (lambda: tf1.rmsprop(None), "learning_rate must be a number"),
        (lambda: caffe2.adam(-0.1), "learning_rate must be in"),
        (lambda: pytorch.adam(betas=(0.9, 1.0)), r"betas\[1\] must be in"),
        (lambda: pytorch.adam(betas=0.9), "betas must be a tuple of 2"),
        (lambda: pytorch.sgd(nesterov=True), "needs momentum above 0"),
        (lambda: pytorch.sgd(0.1, 0.9, 0.1, nesterov=True), "dampening 0"),
        (lambda: pytorch.sgd(learning_rate=0.1), "Its arguments are lr, momentum"),
        (lambda: pytorch.sgd([jnp.ones(2)]), "Parameters go to init"),
        (lambda: pytorch.sgd([jnp.ones(2)], lr=0.1), "Parameters go to init"),
        (lambda: keras.rmsprop(epsilon=0), r"epsilon must be in \(0"),
        (lambda: keras.adam(clipnorm=1, clipvalue=1), "Only one of"),
        (lambda: keras.adam(use_ema=True), "use_ema is not supported.*optax"),
        (lambda: keras.adamw(gradient_accumulation_steps=2), "optax.MultiSteps"),
        (lambda: keras.sgd(loss_scale_factor=8.0), "loss_scale_factor.*optax.scale"),
        (lambda: keras_legacy.sgd(clipnorm=1, global_clipnorm=1), "Only one of"),
        (lambda: paddle.adam(grad_clip=object()), "grad_clip.*optax.clip_by_global_norm"),
        (lambda: paddle.adamw(lr_ratio=len), "lr_ratio.*optax.partition"),
    ],
)
def test_refused_arguments(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("rate", [jnp.array([0.5]), np.array([[0.5]]), lambda _: jnp.array([0.5])])
def test_a_rate_of_size_one_is_a_scalar(rate):
    tx = rules.sgd(rate)
    assert tx.update(jnp.array(2.0), tx.init(jnp.array(0.0)))[0].tolist() == -1


def test_a_traced_or_scheduled_rate_must_be_a_scalar():
    with pytest.raises(ValueError, match="learning_rate must be a scalar"):
        jax.jit(lambda rate: rules.sgd(rate).init(0.0))(jnp.ones(2))
    tx = rules.sgd(lambda count: jnp.ones(2))
    with pytest.raises(ValueError, match="learning_rate must be a scalar"):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2)))


def test_integer_leaves():
    tx = rules.sgd(0.1)
    with pytest.raises(TypeError, match=r"'steps', the parameter is int32.*optax.masked"):
        tx.init({"steps": jnp.arange(2)})
    with pytest.raises(TypeError, match="the gradient is int32"):
        tx.update(jnp.arange(2), tx.init(jnp.ones(2)))
    with pytest.raises(TypeError, match="truncated"):
        rules.apply_updates(jnp.arange(2), jnp.ones(2))
