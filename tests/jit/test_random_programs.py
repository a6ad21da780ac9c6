"""Random steps, with random acts between their calls, give the numbers of `jax.jit`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, normal
from jax import lax
from steps import ADAM, CLIPPED, MOMENTUM, ROWS, WIDTH, batches, deferred, params, start

from optim_rules import dialects, sparse

CHAINS = [
    ADAM,
    CLIPPED,
    optax.adagrad(0.1),
    optax.adamw(optax.cosine_decay_schedule(0.05, 20), 0.5, eps=1e-3, weight_decay=0.1),
    optax.chain(optax.add_decayed_weights(0.1), ADAM),
    optax.inject_hyperparams(optax.sgd)(0.02, 0.9),  # A greater rate makes some programs chaotic.
    optax.partition({"a": MOMENTUM, "b": ADAM}, {"embed": "a", "other": "a", "w": "b"}),
    dialects.pytorch.rmsprop(0.01, eps=1e-3, momentum=0.9),
]
LOOKUPS = [
    lambda table, ids: table[ids],
    lambda table, ids: table[-ids],
    lambda table, ids: (2 * table)[ids + 1],
    lambda table, ids: table[3:7],
    lambda table, ids: table[ids.reshape(-1, 2)].mean(1),
    lambda table, ids: sparse.embedding_bag(table, ids.reshape(-1, 2)),
    lambda table, ids: sparse.gather_rows(table, ids.at[0].set(-1)),
    jax.checkpoint(lambda table, ids: jnp.tanh(table[ids])),
    lambda table, ids: lax.scan(lambda h, i: (jnp.tanh(h + table[i]),) * 2, jnp.ones(WIDTH), ids)[
        1
    ],
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_step(rng, tx):
    # Under most steps the two tables are one group, which is kept as one table.
    names = ["embed", *rng.choice(["embed", "other", "other"], rng.integers(3))]
    lookups = [(name, pick(rng, LOOKUPS)) for name in names]
    has_microbatches, sets_a_row, is_scanned = rng.random(3) < 0.3

    def loss(params, ids):
        return sum(jnp.sin(read(params[k], ids) @ params["w"]).mean() for k, read in lookups)

    def gradient(params, ids):
        if not has_microbatches:
            return jax.grad(loss)(params, ids)

        def add(total, own):
            return optax.tree.add(total, jax.grad(loss)(params, own)), None

        return lax.scan(add, optax.tree.zeros_like(params), ids.reshape(2, -1))[0]

    def step(state, ids):
        params, opt_state = state
        grads = gradient(params, ids)
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        if sets_a_row:
            params["embed"] = params["embed"].at[ids[0] + 2].set(0.5)
        return (params, opt_state), optax.tree.norm(grads)

    if is_scanned:
        return lambda state, ids: lax.scan(step, state, jnp.stack([ids, ids + 3]))
    return step


def on_tables(change):
    return lambda state: jax.tree.map(lambda x: change(x) if x.ndim == 2 else x, state)


def with_counts_set_back(state):
    return jax.tree.map(lambda x: x // 2 if x.dtype == jnp.int32 else x, state)


EDITS = [
    on_tables(lambda x: x.at[2].set(0.25)),
    with_counts_set_back,
    lambda state: pickle.loads(pickle.dumps(state)),
    lambda state: (state[0], on_tables(jnp.zeros_like)(state[1])),
    lambda state: (state[0] | {"embed": state[0]["embed"][::-1]}, state[1]),
]


def random_program(seed, jit):
    """Returns all that it saw, and how many of its calls went by row."""
    rng = np.random.default_rng(seed)
    tx = pick(rng, CHAINS)
    steps = [jit(random_step(rng, tx)) for _ in range(2)]
    step, state = steps[0], start(tx, params() | {"other": normal(1, ROWS + 3, WIDTH)})
    kept, seen, by_row = [state], [], 0
    for ids in batches(30):
        state, log = step(state, ids)
        seen.append(log)
        by_row += bool(deferred(state))
        match rng.integers(14):
            case 0:
                state = pick(rng, EDITS)(state)
            case 1:
                seen.append(state[0]["embed"][np.r_[:50, ROWS - 50 : ROWS]])
            case 2:
                seen.append(
                    jit(lambda p, ids: p["embed"][ids] + p["other"][-ids])(state[0], ids + 1)
                )
            case 3:
                kept.append(state)
            case 4:
                state = pick(rng, kept)
            case 5:
                state = state[0], pick(rng, kept)[1]
            case 6:
                step = pick(rng, steps)
    return (state, kept, seen), by_row


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
def test_a_random_program(seed):
    got, by_row = random_program(seed, sparse.jit)
    assert_close(got, random_program(seed, jax.jit)[0], 1e-8, 1e-8)
    assert by_row == 30
