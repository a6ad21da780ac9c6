"""Unmodified Flax and Equinox models train as they do densely."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_close, assert_costs_rows, densify
from models import Net, arrays

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")

BATCHES = jnp.array([[1, 4, 1, 7], [2, 2, 0, 4], [1, 8, 3, 3]])


NNX_LOSSES = {
    "plain": lambda model, ids, rngs: model(ids),
    "rngs argument": lambda model, ids, rngs: model(ids, rngs),
    "remat": lambda model, ids, rngs: nnx.remat(Net.__call__)(model, ids),
    "jit": lambda model, ids, rngs: nnx.jit(Net.__call__)(model, ids),
    "scan": lambda model, ids, rngs: nnx.scan(lambda m, i: (m, m(i)))(model, ids.reshape(2, 2))[
        1
    ].sum(),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", NNX_LOSSES)
def test_nnx_keeps_batch_norm_and_dropout_state(kind):
    def run(tx, gradient):
        model, rngs = Net(), nnx.Rngs(1)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, ids, rngs):
            optimizer.update(model, gradient(model, ids, rngs)[1])

        for ids in BATCHES:
            step(model, optimizer, ids, rngs)
        return arrays(model, rngs)

    loss = NNX_LOSSES[kind]
    got = run(rules.adagrad(0.1), sparse.value_and_grad(loss, "embed"))
    assert_close(got, run(optax.adagrad(0.1), nnx.value_and_grad(loss)), 1e-4, 1e-5)


@pytest.mark.slow
def test_nnx_in_exact_mode(by_row):
    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(Net.__call__)(model, ids))

    tx, models = rules.sgd(0.1, 0.9), (Net(20_000), Net(20_000))
    ours = nnx.Optimizer(models[0], tx, wrt=nnx.Param)
    theirs = nnx.Optimizer(models[1], optax.sgd(0.1, 0.9), wrt=nnx.Param)
    for ids in BATCHES:
        sparse.jit(step)(models[0], ours, ids)
        nnx.jit(step)(models[1], theirs, ids)
    assert_close(arrays(models[0]), arrays(models[1]), 1e-4, 1e-5)
    slots = rules.export_slots(tx, ours.opt_state)
    resumed = nnx.Optimizer(Net(20_000), tx, wrt=nnx.Param)
    params = nnx.state(models[0], nnx.Param)
    nnx.update(resumed.opt_state, nnx.state(rules.import_slots(tx, params, slots, 3)))
    assert_close(resumed.opt_state, ours.opt_state, 0, 0)


def test_nnx_casts_rows_and_not_the_table():
    graph, state = nnx.split(nnx.eval_shape(lambda: Net(100_003, jnp.bfloat16)))
    tx = rules.adam(0.1)

    def step(params, opt_state, rest, ids):
        grads = sparse.grad(Net.__call__, "embed")(nnx.merge(graph, params, rest), ids)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params, rest = nnx.split_state(state, nnx.Param, ...)
    assert_costs_rows(step, params, jax.eval_shape(tx.init, params), rest, BATCHES[0], rows=100_003)


def test_tied_weights_point_at_the_users_line():
    def loss(model, ids):
        return model.embed.attend(model.embed(ids)).sum()

    with pytest.raises(ValueError, match=r"'embed/embedding'.*test_models.py:\d+ \(.*loss\)"):
        sparse.grad(loss, "embed")(Net(), BATCHES[0])


@pytest.mark.slow
def test_linen_with_train_state():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.remat(nn.Embed)(9, 4, name="embed")(ids) + nn.Embed(1, 4, name="one")(0 * ids)
            return jnp.sin(nn.Dense(1)(x)).sum()

    def run(tx, gradient):
        params = Model().init(jax.random.key(0), BATCHES[0])
        state = TrainState.create(apply_fn=None, params=params, tx=tx)
        step = jax.jit(lambda s, ids: s.apply_gradients(grads=gradient(s.params, ids)))
        for ids in BATCHES:
            state = step(state, ids)
        return state.params

    got = run(rules.adagrad(0.1), sparse.grad(Model().apply, ["params/embed", "*/one"]))
    assert_close(got, run(optax.adagrad(0.1), jax.grad(Model().apply)))


@pytest.mark.slow
def test_equinox():
    class Model(eqx.Module):
        embed: eqx.nn.Embedding
        mlp: eqx.nn.MLP
        dropout: eqx.nn.Dropout

    def loss(model, ids):
        x = model.dropout(jax.vmap(model.embed)(ids), key=jax.random.key(1))
        return jnp.sin(jax.vmap(model.mlp)(x) + model.embed(ids[0])).sum()

    def run(tx, gradient, apply):
        key = jax.random.key(0)
        model = Model(
            eqx.nn.Embedding(9, 4, key=key), eqx.nn.MLP(4, 4, 5, 1, key=key), eqx.nn.Dropout(0.25)
        )
        state = tx.init(eqx.filter(model, eqx.is_inexact_array))

        @eqx.filter_jit
        def step(model, state, ids):
            updates, state = tx.update(gradient(model, ids), state, model)
            return apply(model, updates), state

        for ids in BATCHES:
            model, state = step(model, state, ids)
        return eqx.filter(model, eqx.is_array)

    expected = run(optax.adagrad(0.1), eqx.filter_grad(loss), eqx.apply_updates)
    gradient = sparse.grad(loss, "embed")
    assert_close(run(rules.adagrad(0.1), gradient, rules.apply_updates), expected)
    assert_close(
        run(optax.adagrad(0.1), lambda *a: densify(gradient(*a)), eqx.apply_updates), expected
    )


def test_a_float_in_an_equinox_module_is_not_trained():
    class Model(eqx.Module):
        table: jax.Array
        temperature: float

    grads = sparse.grad(lambda m: m.table[0] / m.temperature, "table")(Model(jnp.ones(2), 2.0))
    assert grads.temperature is None


@pytest.mark.slow
def test_nnx_modules_in_a_container_and_changes_to_their_params():
    def loss(models, ids):
        models["b"].out.bias[...] += 1
        return models["a"](ids) * models["b"](ids)

    def run(gradient):
        models = dict(a=Net(), b=Net())
        return nnx.jit(lambda m: densify(gradient(m, BATCHES[0])))(models), arrays(models)

    assert_close(run(sparse.grad(loss, "*/embed")), run(nnx.grad(loss)), 1e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_nnx_table_with_state_of_one_number_a_row(axis_type):
    tx = rules.dialects.caffe2.rowwise_adagrad(0.5, 0.0)
    placement = jax.P() if axis_type == jax.sharding.AxisType.Explicit else None

    @nnx.jit
    def step(model, optimizer):
        gradient = sparse.grad(
            lambda m: m.embedding[...].at[jnp.array([5])].get(out_sharding=placement).sum(),
            "embedding",
        )
        optimizer.update(model, gradient(model))

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("x",), (axis_type,))):
        init = nnx.with_partitioning(nnx.initializers.zeros, ("x", None))
        model = nnx.Embed(8, 2, embedding_init=init, rngs=nnx.Rngs(0))
        step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))
    assert_close(model.embedding[...], -0.5 * jnp.eye(8)[:, [5, 5]])
