"""A small model with long gaps between its ids, and its dense and exact training loops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import assert_close, normal

import optim_rules as rules
from optim_rules import sparse
from optim_rules._plan.call import Call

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
    """Sparsely if `tables` is given. The loss is an extra argument."""
    tx = optax.with_extra_args_support(tx)

    def step(carry, ids):
        params, state = carry
        gradient = jax.value_and_grad(objective)
        if tables:
            gradient = sparse.value_and_grad(objective, tables, read=sparse.catch_up(tx, state))
        value, grads = gradient(params, ids)
        return rules.apply_gradients(tx, grads, state, params, value=value), None

    return jax.lax.scan(step, (params, tx.init(params) if state is None else state), batches)[0]


def assert_equals_dense(tx, params, batches, objective=loss, tolerance=1e-8):
    exact = sparse.exact(tx, "embed")
    got, state = sparse.flush(exact, *train(exact, params, batches, objective))
    assert_close(
        (got, state.inner), train(tx, params, batches, objective, None), tolerance, tolerance
    )
    return exact


def plan_of(exact, params):
    (group,) = exact.update.plan(Call(None, exact.init(params), params)).groups
    return group.catch_up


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
