"""A sparse gradient that meets a dense step is told the way out."""

import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from training import loss, skewed_ids, start

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import keras, pytorch, tf1

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize("build", [keras.adam, tf1.adam, lambda: pytorch.sgd(momentum=0.9)])
def test_a_step_that_costs_the_table_warns_once(build):
    tx, params = build(), {"a": jnp.ones(99), "b": jnp.ones(99)}
    grads = dict.fromkeys(params, sparse.RowSparse.from_rows([1], [1.0], 99))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            jax.eval_shape(lambda: tx.update(grads, tx.init(params), params))
    (warning,) = caught
    assert "all 99 rows of 'a'" in str(warning.message) and "sparse.jit" in str(warning.message)


@pytest.mark.quick("tx1-sparse.accumulate", "tx2-sparse.labels")
@pytest.mark.parametrize(
    ("tx", "way_out"),
    [
        (optax.lion(0.1), "sparse.lazy"),
        (optax.MultiSteps(rules.adam(0.1), 2), "sparse.accumulate"),
        (
            optax.partition({0: rules.adam(0.1)}, lambda p: jax.tree.map(lambda _: 0, p)),
            "sparse.labels",
        ),
    ],
)
def test_stock_optax_on_a_sparse_gradient_names_the_way_out(tx, way_out):
    with pytest.raises(ValueError, match=way_out):
        tx.update(sparse.grad(loss, "embed")(start(), skewed_ids(1)[0]), tx.init(start()), start())
