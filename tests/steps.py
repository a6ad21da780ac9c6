"""Dense training steps as people write them, and comparing `sparse.jit` with `jax.jit` on one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import assert_close, normal

from optim_rules import sparse
from optim_rules._jit.deferred import DeferredArray

ROWS, WIDTH = 5_000, 4
MOMENTUM = optax.sgd(0.1, 0.9)
ADAM = optax.adam(0.05, 0.5, eps=1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), MOMENTUM)


def params(rows=ROWS):
    return {"embed": normal(0, rows, WIDTH), "w": jnp.arange(1.0, WIDTH + 1)}


def loss(params, ids):
    return jnp.sin(params["embed"][ids] @ params["w"]).mean()


def batches(count=8, size=8):
    """Low ids come often, and high ones after long gaps."""
    return (40 ** np.random.default_rng(1).random((count, size))).astype(np.int32)


def optax_step(tx=MOMENTUM, objective=loss):
    tx = optax.with_extra_args_support(tx)

    def step(state, ids):
        params, opt_state = state
        value, grads = jax.value_and_grad(objective)(params, ids)
        updates, opt_state = tx.update(grads, opt_state, params, value=value)
        return (optax.apply_updates(params, updates), opt_state), (value, optax.tree.norm(grads))

    return step


def in_a_scan(state, ids):
    return jax.lax.scan(optax_step(), state, jnp.stack([ids, ids + 1]))


def start(tx=MOMENTUM, first=None):
    first = params() if first is None else first
    return first, tx.init(first)


def deferred(tree):
    return [x for x in jax.tree.leaves(tree) if isinstance(x, DeferredArray)]


def run(step, state, inputs):
    logs = []
    for batch in inputs:
        state, log = step(state, batch)
        logs.append(log)
    return state, logs


def assert_same(step, make_state, inputs=None, *, by_row=True, tolerance=1e-8, **options):
    """Returns the jitted step and its last state."""
    inputs, ours = batches() if inputs is None else inputs, sparse.jit(step, **options)
    got = run(ours, make_state(), inputs)
    tables = deferred(got[0])
    assert bool(tables) == by_row, ours.explain(make_state(), inputs[0])
    # A step that had not recognized its own results would have started afresh.
    made = [x.version.steps_left for x in tables]
    assert all(2**30 - left > len(inputs) for left in made)
    assert_close(got, run(jax.jit(step, **options), make_state(), inputs), tolerance, tolerance)
    return ours, got[0]
