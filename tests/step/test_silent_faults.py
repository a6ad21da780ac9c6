"""Programs that could give wrong numbers with no error: each is right, or raises."""

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close
from training import assert_equals_dense, skewed_ids, start

import optim_rules as rules
from optim_rules import sparse
from optim_rules._backends.cpu import compiler
from optim_rules.sparse import RowSparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")


class Model(nnx.Module):
    def __init__(self):
        self.embed, self.out = (
            nnx.Embed(9000, 2, rngs=nnx.Rngs(0)),
            nnx.Linear(2, 1, rngs=nnx.Rngs(1)),
        )

    def loss(self, ids):
        return jnp.sin(self.out(self.embed(ids))).sum()


@pytest.mark.skipif(flax.__version__ < "0.12", reason="its Optimizer fails on a masked variable")
@pytest.mark.quick("ours")
@pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])
def test_an_nnx_optimizer_over_a_partition(library):
    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(Model.loss)(model, ids))

    results = []
    for jit, rule in [(sparse.jit, library.adam(0.1)), (nnx.jit, optax.adam(0.1))]:
        tx = optax.partition({1: rule, 0: optax.adam(0.01)}, sparse.labels("embed", 1, 0))
        optimizer = nnx.Optimizer(model := Model(), tx, wrt=nnx.Param)
        for ids in ([0, 1], [2, 2], [3, 0]):
            jit(step)(model, optimizer, jnp.array(ids))
        results.append(jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert_close(*results, 1e-4)


@pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])
def test_leaves_whose_paths_print_alike_are_both_trained(library):
    trainer = sparse.Trainer(
        lambda p, i: p["a/b"][i] + 2 * p["a"]["b"][i], library.sgd(1.0, 0.5), "a/b"
    )
    run = trainer.init({"a/b": jnp.zeros(2), "a": {"b": jnp.ones(2)}})
    for row in (0, 1):
        run, _ = trainer.step(run, row)
    expected = {"a/b": np.array([-1.5, -1]), "a": {"b": np.array([-2, -1])}}
    assert_close(trainer.params(run), expected)


@pytest.mark.quick("optax")
@pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])
def test_a_compiled_trainer_refuses_a_run_that_owes_steps_to_another(library):
    first, second, twin = (
        sparse.Trainer(lambda p, i: p["t"][i], library.sgd(rate, 0.5), "t") for rate in (1, 2, 1)
    )
    runs = [x.step(x.init({"t": jnp.zeros(2)}), 0)[0] for x in (first, second)]
    second.params(runs[1])
    for use in (lambda run: second.step(run, 1), second.params):
        with pytest.raises(ValueError, match="To change chains"):
            use(runs[0])
    assert twin.params(twin.step(runs[0], 1)[0])["t"].tolist() == [-1.5, -1]


def test_a_python_float_is_trained_whatever_is_beside_it():
    trainer = sparse.Trainer(lambda p, i: p["t"][i] * p["gain"], optax.sgd(1.0), "t")
    params = {"t": jnp.ones(2), "gain": 3.0}
    assert trainer.params(trainer.step(trainer.init(params), 0)[0])["gain"] == 2
    params |= {"order": jnp.arange(2)}
    assert trainer.params(trainer.step(trainer.init(params), 0)[0])["gain"] == 2


def test_a_slot_with_one_column_in_exact_mode(x64):
    def init(params):
        return jax.tree.map(lambda p: jnp.ones_like(p.mean(-1, keepdims=True)), params)

    def update(grads, sizes, _):
        sizes = jax.tree.map(lambda g, s: 0.9 * s + (g * g).mean(-1, keepdims=True), grads, sizes)
        return jax.tree.map(lambda g, s: -0.01 * g / jnp.sqrt(s + 1e-3), grads, sizes), sizes

    assert_equals_dense(optax.GradientTransformation(init, update), start(), skewed_ids(30))


@pytest.mark.slow
def test_adamw_and_twenty_traces(x64):
    tx = optax.chain(optax.adamw(1e-6, eps=1e-3), *[optax.trace(0.3)] * 20)
    assert_equals_dense(tx, start(), skewed_ids(30))


def overflowing_step(tx):
    @jax.jit
    def step(table, ids, entries):
        gradient = RowSparse.from_rows(ids, entries, 2, sum_duplicates=False)
        return rules.apply_gradients(tx, gradient, tx.init(table), table)[0]

    return step(jnp.zeros(2, "float16"), jnp.ones(2, int), jnp.full(2, 4e4, "float16")).tolist()


def test_float16_entries_whose_sum_overflows():
    assert overflowing_step(optax.apply_if_finite(rules.adam(0.5), 3)) == [0, -0.5]
    stock = optax.adam(0.5, eps=1e-3)
    assert overflowing_step(sparse.lazy(optax.apply_if_finite(stock, 3))) == [0, 0]
    assert overflowing_step(optax.apply_if_finite(sparse.lazy(stock), 3)) == [0, -0.5]
    assert overflowing_step(optax.apply_if_finite(sparse.lazy(optax.sgd(2.0**-10)), 3)) == [
        0,
        -78.125,
    ]


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_every_rate_has_the_same_kernels(wrap):
    def step(rate):
        tx, table = rules.sgd(rate, rate / 2), jnp.zeros((3, 5))
        gradient = RowSparse.from_rows(jnp.array([1]), jnp.ones((1, 5)), 3)
        return rules.apply_gradients(tx, gradient, tx.init(table), table)[0][1, 0]

    wrap(lambda: step(0.1))()
    kernels = set(compiler._engines)
    for rate in (0.25, 0.3):
        assert_close(wrap(lambda rate=rate: step(rate))(), np.float32(-rate))
    assert set(compiler._engines) == kernels
