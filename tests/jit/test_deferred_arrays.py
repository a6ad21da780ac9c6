"""A deferred array can be used as any `jax.Array` can."""

import copy
import pickle

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from steps import ADAM, ROWS, batches, optax_step, params, run, start

from optim_rules import sparse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
STEP = optax_step()


def by_orbax(x, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / str(id(x)), {"x": x})
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / str(id(x)), {"x": x})["x"]


USES = {
    "numpy": np.asarray,
    "numpy ufunc": np.sin,
    "numpy operand": lambda x: np.ones(4) * x,
    "jnp": jnp.sin,
    "asarray": jnp.asarray,
    "array": jnp.array,
    "stack": lambda x: jnp.stack([x, x]),
    "operators": lambda x: (2 * x - x) @ x.T[:, :3],
    "reflected": lambda x: jnp.ones(4) + x,
    "equality": lambda x: x == x[0],
    "index": lambda x: x[3:9, 1],
    "at": lambda x: x.at[1].set(0),
    "method": lambda x: x.astype("float32").reshape(-1)[:99].max(),
    "tolist": lambda x: x.tolist()[1],
    "iteration": lambda x: next(iter(x)),
    "jit": jax.jit(lambda x: x + 1),
    "closure": lambda x: jax.jit(lambda: x + jnp.take(x, 1, 0))(),
    "indexed in a closure": lambda x: jax.jit(lambda i: x[i])(1),
    "grad": jax.grad(lambda x: jnp.sin(x).sum()),
    "vmap": jax.vmap(jnp.sum),
    "scan": lambda x: jax.lax.scan(lambda c, row: (c + row, None), x[0], x)[0],
    "carry": lambda x: jax.lax.fori_loop(0, 2, lambda _, c: c + 1, x),
    "cond": lambda x: jax.lax.cond(True, jnp.sin, jnp.cos, x),
    "pmap": lambda x: jax.pmap(jnp.add, in_axes=(None, 0))(x, jnp.ones(2)),
    "lax": jax.lax.neg,
    "device_put": jax.device_put,
    "to another device": lambda x: jax.device_put(x, jax.devices()[-1]),
    "device_get": jax.device_get,
    "shards": lambda x: x.addressable_shards[0].data,
    "dlpack": np.from_dlpack,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "flax": lambda x: flax.serialization.from_bytes(x, flax.serialization.to_bytes(x)),
    "equinox": lambda x: eqx.filter_jit(lambda x: x + 1)(eqx.filter(x, eqx.is_inexact_array)),
    "optax": lambda x: optax.apply_updates(x, ADAM.update(x, ADAM.init(x))[0]),
    "compiled": lambda x: jax.jit(jnp.sin).lower(x).compile()(x),
    "eval_shape": lambda x: jax.eval_shape(jnp.sin, x).shape,
    "text": lambda x: [*str(x).encode()][:9],
}


def test_each_use_of_a_deferred_array(tmp_path):
    step, inputs = sparse.jit(STEP), batches(3)
    expected = run(jax.jit(STEP), start(), inputs)[0][0]["embed"]
    for name, use in (USES | {"orbax": lambda x: by_orbax(x, tmp_path)}).items():
        table = run(step, start(), inputs)[0][0]["embed"]
        assert table.is_unread
        np.testing.assert_allclose(use(table), use(expected), 1e-6, 1e-9, err_msg=name)


def test_its_type_is_no_read():
    table = run(sparse.jit(STEP), start(), batches(2))[0][0]["embed"]
    assert isinstance(table, jax.Array) and not hasattr(table, "no_such_thing")
    facts = table.shape, table.dtype, table.ndim, table.size, len(table), table.sharding
    assert facts == ((ROWS, 4), np.float64, 2, 4 * ROWS, ROWS, params()["embed"].sharding)
    assert "5000" in repr(table) and jax.block_until_ready(table) is table
    assert jax.typeof(table) == jax.typeof(params()["embed"]) and table.is_unread


def test_a_buffer_that_was_read_is_never_written_again():
    step = sparse.jit(STEP, donate_argnums=0)
    state = run(step, start(), batches(2))[0]
    view = np.asarray(state[0]["embed"])
    before = view.copy()
    run(step, state, batches())
    np.testing.assert_array_equal(view, before)
