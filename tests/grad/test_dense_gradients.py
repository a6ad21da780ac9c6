"""Arithmetic on a table before its lookup gives `jax.grad`'s gradient, or raises."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import assert_close, normal

from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")
IDS = jnp.array([1, 1, 1, 4])


def with_backward(backward):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, x), lambda x, g: (backward(x, g),))
    return function


def gradients(loss, tables):
    params = {name: normal(k, 9, 3).astype("float32") for k, name in enumerate("tu")}
    return sparse.grad(loss, tables)(params)["t"].todense(), jax.grad(loss)(params)["t"]


SPARSE = {
    "a function": lambda p: jnp.tanh(p["t"])[IDS].sum(),
    "a scale, once": lambda p: jnp.sin((2 * p["t"])[IDS]).sum() + p["t"][IDS + 1].sum(),
    "counts": lambda p: (
        p["t"][IDS].sum() + jnp.sum(jnp.zeros(9).at[IDS].add(1)[:, None] * p["t"] ** 2)
    ),
}
DENSE = {
    "not looked up": lambda p: p["t"][IDS].sum() + 0.1 * p["t"].sum(),
    "may have a gradient": lambda p: jnp.sqrt(abs(p["t"]))[IDS].sum(),
    "in rows that": lambda p: with_backward(lambda x, g: g + 0.1 * x)(p["t"])[IDS].sum(),
    "not linear": lambda p: with_backward(lambda _, g: g.clip(max=0.5))(p["t"])[IDS].sum(),
    "a derivative": lambda p: p["t"].at[1].set(0.0)[IDS].sum(),
    "another table": lambda p: jnp.sin((p["t"] + p["u"])[IDS]).sum(),
}


@pytest.mark.quick("counts")
@pytest.mark.parametrize("case", SPARSE)
def test_one_that_is_sparse(case):
    assert_close(*gradients(SPARSE[case], "t"), 1e-5)


@pytest.mark.parametrize("reason", DENSE)
def test_one_that_is_no_sum_of_entries_raises(reason):
    with pytest.raises(ValueError, match=reason):
        gradients(DENSE[reason], ["t", "u"])


@pytest.mark.slow
def test_what_the_loss_assigns_to_a_table_is_kept():
    def loss(model):
        model.embedding[...] *= 0.5
        return model(IDS).sum()

    @nnx.jit
    def gradient(model):
        return nnx.to_pure_dict(sparse.grad(loss, "embedding")(model))["embedding"].todense()

    model = nnx.Embed(9, 3, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    assert gradient(model)[:2, 0].tolist() == [0, 1.5]
    assert (model.embedding[...] == 0.5).all()
