"""A small model with long gaps between its ids, and its dense and exact training loops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import assert_close, normal

from optim_rules import sparse

ROWS = 300
TARGET = np.random.default_rng(0).standard_normal((ROWS, 3))


def skewed_ids(steps):
    """The last 20 rows are never seen, and the 20 before them only late."""
    ids = ((ROWS - 40) ** np.random.default_rng(1).random((steps, 8))).astype(int) - 1
    late = steps - steps // 10
    ids[late:, 0] = ROWS - 40 + np.arange(steps - late) % 20
    return ids


def loss(params, ids):
    error = params["embed"][ids] * params["w"][None] - jnp.asarray(TARGET, params["w"].dtype)[ids]
    return (error**2).mean() + ((params["w"] - 1) ** 2).mean()


def start():
    return {"embed": normal(2, ROWS, 3), "w": jnp.ones(3)}


def changing(peak):
    def rate(count):
        t = count.astype(float)
        return peak * jnp.minimum((t + 1) / 30, 0.6 + 0.3 * jnp.cos(t / 40)) / (1 + (count > 600))

    return rate


def train(tx, params, batches, objective=loss, tables="embed", state=None):
    """The parameters and the state of a Trainer, or of a dense loop if `tables` is None."""
    if tables is None:
        return densely(tx, params, batches, objective, state)[:2]
    trainer = sparse.Trainer(objective, tx, tables)
    run = jax.lax.scan(trainer.step, trainer.init(params, opt_state=state), batches)[0]
    return trainer.params(run), trainer.opt_state(run)


def assert_equals_dense(tx, params, batches, objective=loss, tolerance=1e-8):
    got = train(tx, params, batches, objective)
    assert_close(got, train(tx, params, batches, objective, None), tolerance, tolerance)


def keeps_history(tx):
    """Whether a run keeps a ring of scalars for the table "embed"."""
    run = jax.eval_shape(sparse.Trainer(loss, tx, "embed").init, start())
    return run.state.history["embed"] is not None


BATCHES = skewed_ids(40)
CHAIN = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.05, weight_decay=0.1))


def advance(trainer, run, batches=BATCHES):
    for batch in batches:
        run, _ = trainer.step(run, batch)
    return run


def densely(tx, params, batches=BATCHES, objective=loss, state=None):
    """The parameters, the state, and a moving average with decay 0.9."""
    tx = optax.with_extra_args_support(tx)

    def step(carry, batch):
        params, state, average = carry
        value, grads = jax.value_and_grad(objective)(params, batch)
        updates, state = tx.update(grads, state, params, value=value)
        params = optax.apply_updates(params, updates)
        return (params, state, optax.incremental_update(params, average, 0.1)), None

    return jax.lax.scan(step, (params, state or tx.init(params), params), batches)[0]
