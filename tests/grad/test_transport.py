"""Sparse gradients across micro-batches and jit boundaries."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, densify, normal

from optim_rules import sparse
from optim_rules.sparse import RowSparse

pytestmark = pytest.mark.usefixtures("standard_promotion")


PARAMS = {"embed": normal(0, 7, 3), "w": normal(1, 3)}

BATCHES = jnp.array([[1, 4, 1, 6], [2, 2, 0, 4], [5, 1, 3, 3], [0, 0, 0, 6]])


def loss(params, ids):
    return jnp.sin(params["embed"][ids] @ params["w"]).sum()


@pytest.mark.slow
def test_accumulating_micro_batches():
    gradient = sparse.value_and_grad(loss, "embed")
    expected = jax.value_and_grad(loss)(PARAMS, BATCHES)

    @jax.jit
    def both(params):
        scanned = sparse.accumulate(lambda ids: gradient(params, ids), BATCHES)
        added = sparse.add(gradient(params, BATCHES[:1]), gradient(params, BATCHES[1:]))
        assert scanned[1]["embed"].values.shape == added[1]["embed"].values.shape == (16, 3)
        return densify([scanned, added]), [optax.tree.norm(g) for _, g in (scanned, added)]

    sums, norms = both(PARAMS)
    assert_close(sums, [expected] * 2)
    assert_close(norms, [optax.tree.norm(expected[1])] * 2)


def test_packed_gradients_cross_jit_without_retracing():
    traces = []
    produce = jax.jit(lambda ids: sparse.pack(sparse.grad(loss, "embed")(PARAMS, ids)))

    @jax.jit
    def consume(packed):
        traces.append(1)
        return densify(sparse.unpack(packed))

    for ids in BATCHES:
        assert_close(consume(produce(ids)), jax.grad(loss)(PARAMS, ids))
    assert len(traces) == 1


def test_the_unsupported_ways_point_to_the_supported_ones():
    gradient = jax.jit(sparse.grad(loss, "embed"))
    with pytest.raises(TypeError, match=r"sparse\.pack"):
        gradient(PARAMS, BATCHES[0])
    with pytest.raises(TypeError, match=r"sparse.pack"):
        jax.jit(lambda ids: densify(gradient(PARAMS, ids)))(BATCHES[0])
    a, b = (RowSparse.from_rows([i], [1.0], 3) for i in (0, 1))
    with pytest.warns(UserWarning, match=r"sparse\.pack"):
        jax.jit(RowSparse.todense)(a)
    with pytest.raises(ValueError, match=r"sparse\.add"):
        jax.tree.map(jnp.add, a, b)
