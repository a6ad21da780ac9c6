"""`apply_gradients` is `update` and then `apply_updates`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, every_kind, make, normal

import optim_rules as rules
from optim_rules.sparse import RowSparse


@pytest.mark.quick(
    "kernels-caffe2.rowwise_adagrad", "kernels-keras.adam", "xla-adamw", "accelerator-adamw"
)
@every_kind
def test_apply_gradients_is_update_then_apply(name, backend):
    tx = rules.count_per_parameter(make(name)) if name == "pytorch.adam" else make(name)
    params = {
        "a": normal(0, 70_001),
        "b": normal(1, 3, 5, dtype="bfloat16"),
        "c": 1.0,
        "d": normal(2, 2),
    }
    params |= {"t": normal(3, 6, 2)}

    @jax.jit
    def both(params, grads, ids):
        grads["t"] = RowSparse.from_rows(ids, params["t"][:3], 6, sum_duplicates=False)
        updates, state = tx.update(grads, tx.init(params), params)
        expected = rules.apply_updates(params, updates), state
        return rules.apply_gradients(tx, grads, tx.init(params), params), expected

    assert_close(*both(params, jax.tree.map(jnp.cos, params) | {"d": None}, jnp.array([4, 1, 4])))


def test_apply_gradients_takes_any_transformation_and_its_extra_arguments():
    tx = optax.chain(rules.sgd(1.0), optax.contrib.reduce_on_plateau(0.5, patience=1))
    params, state = jnp.zeros(1), tx.init(jnp.zeros(1))
    with jax.numpy_dtype_promotion("standard"):
        for _ in range(2):
            params, state = rules.apply_gradients(tx, jnp.ones(1), state, params, value=1.0)
    assert params.tolist() == [-1.5]
