"""Linen, NNX and Equinox steps under `sparse.jit`, beside their own library's jit."""

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_close
from steps import MOMENTUM, ROWS, WIDTH, assert_same, batches, deferred

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Net(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(ROWS, WIDTH, param_dtype=float)(ids)
        x = nn.BatchNorm(False, param_dtype=float)(x)
        return jnp.sin(nn.Dropout(0.25, deterministic=False)(x)).mean()


class State(TrainState):
    batch_stats: dict


@pytest.mark.slow
def test_linens_train_state_with_batch_norm_and_dropout():
    def step(state, ids):
        def loss(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            rngs = {"dropout": jax.random.key(state.step)}
            return state.apply_fn(variables, ids, rngs=rngs, mutable="batch_stats")

        (value, changed), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **changed), value

    net = Net()
    state = State.create(
        apply_fn=net.apply, tx=MOMENTUM, **net.init(jax.random.key(0), batches()[0])
    )
    assert_same(step, lambda: state)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(ROWS, WIDTH, param_dtype=float, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, ids):
        self.calls[...] += 1
        return jnp.sin(self.dropout(self.embed(ids))).mean()


def nnx_step(model, optimizer, ids):
    value, grads = nnx.value_and_grad(Model.__call__)(model, ids)
    optimizer.update(model, grads)
    return value


def numbers(*objects):
    return jax.tree.leaves(nnx.state(objects, nnx.Not(nnx.RngKey)))


@pytest.mark.quick("kept")
@pytest.mark.parametrize("donated", [(), (0, 1)], ids=["kept", "donated"])
def test_nnx_objects_change_in_place(donated):
    def train(jit):
        model = Model()
        optimizer = nnx.Optimizer(model, MOMENTUM, wrt=nnx.Param)
        step, evaluate = jit(nnx_step, donate_argnums=donated), jit(Model.__call__)
        losses = []
        for ids in batches():
            model.train()
            losses.append(step(model, optimizer, ids))
            model.eval()
            losses.append(evaluate(model, ids + 1))
        return losses, numbers(model, optimizer)

    got = train(sparse.jit)
    assert [x.is_unread and x.version.steps_left for x in deferred(got)] == [2**30 - 9] * 2
    assert_close(got, train(nnx.jit), 1e-8, 1e-8)


def test_nnx_objects_may_be_shared_gain_attributes_and_be_returned():
    @sparse.jit
    def change(model, same, variable):
        model.added = nnx.Variable(same.calls[...] + 2)
        variable[...] += 1
        return model, Model()

    model, variable = Model(), nnx.Variable(jnp.zeros(()))
    for _ in range(2):
        returned, new = change(model, model, variable)
    assert returned is model and isinstance(new, Model)
    assert (model.added[...], variable[...]) == (2, 2)


def test_nnx_split_and_merged():
    model = Model()
    graph, first = nnx.split((model, nnx.Optimizer(model, MOMENTUM, wrt=nnx.Param)))

    def step(state, ids):
        objects = nnx.merge(graph, state, copy=True)
        value = nnx_step(*objects, ids)
        return nnx.state(objects), value

    got, expected = first, first
    for ids in batches():
        got, expected = sparse.jit(step)(got, ids)[0], jax.jit(step)(expected, ids)[0]
    assert deferred(got) and not deferred(first)
    got, expected = (nnx.filter_state(x, nnx.Not(nnx.RngKey)) for x in (got, expected))
    assert_close(got, expected, 1e-8, 1e-8)


class Tower(eqx.Module):
    embed: eqx.nn.Embedding
    layers: int
    activation: object

    def __call__(self, row):
        x = self.embed(row)
        for _ in range(self.layers):
            x = self.activation(x)
        return x.sum()


def test_equinox_under_vmap_with_leaves_that_are_not_arrays():
    def step(model, opt_state, ids):
        grads = eqx.filter_grad(lambda m: jax.vmap(m)(ids).mean())(model)
        updates, opt_state = MOMENTUM.update(grads, opt_state)
        return eqx.apply_updates(model, updates), opt_state

    def train(jit):
        model = Tower(eqx.nn.Embedding(ROWS, WIDTH, key=jax.random.key(0)), 2, jnp.sin)
        state = model, MOMENTUM.init(eqx.filter(model, eqx.is_array))
        for ids in batches():
            state = jit(*state, ids)
        assert (state[0].layers, state[0].activation) == (2, jnp.sin)
        return eqx.filter(state, eqx.is_array)

    got = train(sparse.jit(step))
    assert len(deferred(got)) == 2
    assert_close(got, train(eqx.filter_jit(step)), 1e-8, 1e-8)


class Partitioned(nnx.Module):
    def __init__(self):
        self.embed, self.out = (
            nnx.Embed(9000, 2, rngs=nnx.Rngs(0)),
            nnx.Linear(2, 1, rngs=nnx.Rngs(1)),
        )

    def loss(self, ids):
        return jnp.sin(self.out(self.embed(ids))).sum()


@pytest.mark.slow
@pytest.mark.skipif(flax.__version__ < "0.12", reason="its Optimizer fails on a masked variable")
@pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])
def test_an_nnx_optimizer_over_a_partition(library):
    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(Partitioned.loss)(model, ids))

    results = []
    for jit, rule in [(sparse.jit, library.adam(0.1)), (nnx.jit, optax.adam(0.1))]:
        tx = optax.partition({1: rule, 0: optax.adam(0.01)}, sparse.labels("embed", 1, 0))
        optimizer = nnx.Optimizer(model := Partitioned(), tx, wrt=nnx.Param)
        for ids in ([0, 1], [2, 2], [3, 0]):
            jit(step)(model, optimizer, jnp.array(ids))
        results.append(jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert_close(*results, 1e-4)
