"""Seeded random chains, schedules, gaps and reads: the Trainer against dense Optax in float64.

Each case gives dense training's result, or raises an error of ours. Only a chain that mixes the
rows of a named table may raise.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from jax import lax

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("x64", "standard_promotion", "by_row")
STEPS = 60

RATES = [
    lambda: 0.02,
    lambda: optax.cosine_decay_schedule(0.03, 45, alpha=0.1),
    lambda: optax.warmup_exponential_decay_schedule(0.0, 0.03, 7, 10, 0.7),
    lambda: optax.piecewise_constant_schedule(0.03, {13: 0.5, 31: 0.1}),
]
BEFORE = [
    optax.identity,
    lambda: optax.clip_by_global_norm(0.5),
    lambda: optax.clip(0.1),
    lambda: optax.add_decayed_weights(0.05),
]
RULES = [
    lambda lib, rate: lib.sgd(rate, 0.8),
    lambda lib, rate: lib.sgd(rate, 0.9, nesterov=True),
    lambda lib, rate: lib.adam(rate, eps=1e-3),
    lambda lib, rate: lib.adamw(rate, b1=0.7, eps=1e-3, weight_decay=0.3),
    lambda lib, rate: lib.rmsprop(rate, eps=1e-3, momentum=0.6, centered=True),
    lambda lib, rate: lib.adagrad(rate),
    lambda lib, rate: lib.adadelta(rate),
    lambda _, rate: optax.amsgrad(rate, eps=1e-3),
    lambda lib, rate: optax.inject_hyperparams(lib.adam)(rate, eps=1e-3),
]
AFTER = [
    optax.identity,
    lambda: optax.trace(0.4),
    lambda: optax.ema(0.6),
    lambda: optax.scale_by_schedule(optax.linear_schedule(1.0, 0.5, 40)),
    lambda: optax.contrib.reduce_on_plateau(0.7, patience=4),
]
MIXING = [optax.scale_by_trust_ratio, lambda: optax.clip_by_global_norm(0.1)]
# Each gives a row for each of four examples, from ids of shape (4, 2).
READS = [
    lambda t, i: t[i[:, 0]],
    lambda t, i: t[i].mean(1),
    lambda t, i: t[i[:, 0]] * t[i[:, 1]],
    lambda t, i: t[i[:, 0] * 2 - 3],
    lambda t, i: jnp.take(t, i[:, 1] + 2, axis=0, mode="fill", fill_value=0.5),
    lambda t, i: sparse.embedding_bag(t, i - 1, mode="max"),
    lambda t, i: sparse.embedding_bag(t, i.ravel(), offsets=np.array([0, 1, 1, 5])),
    lambda t, i: jnp.einsum("bl,bld->bd", jnp.cos(i), t[i]),
    lambda t, i: lax.map(lambda ids: t[ids].sum(0), i),
    lambda t, i: lax.cond(i[0, 0] % 2 == 0, lambda: t[i[:, 0]], lambda: 2 * t[i[:, 1]]),
    lambda t, i: t[(t[i[:, 0], 0] > 0) + i[:, 1] // 2],
    lambda t, i: t[i[:, 0]] + lax.stop_gradient(t)[i[:, 1]] + t[1],
    lambda t, i: jax.checkpoint(lambda t: jnp.tanh(t[i[:, 0]]))(t),
]


def draw(seed):
    """A chain from either library, whether it may be refused, a loss, parameters and batches."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    before, rule, rate, after = pick(BEFORE), pick(RULES), pick(RATES), pick(AFTER)
    is_bare, skips, mixes = rng.random(3) < (0.25, 0.2, 0.08)
    after = pick(MIXING) if mixes else after

    def chain(library):
        tx = rule(library, rate())
        tx = tx if is_bare else optax.chain(before(), tx, after())
        return optax.apply_if_finite(tx, 99) if skips else tx

    lengths, width = rng.integers(12, 60, rng.integers(2, 4)), pick([1, 3, 3])
    reads = [READS[(2 * seed + k) % len(READS)] for k in range(len(lengths))]
    params = {"t": [rng.standard_normal((n, width)) for n in lengths], "w": np.ones(width)}

    def loss(params, ids):
        rows = sum(read(t, ids % len(t)) for read, t in zip(reads, params["t"]))
        poison = jnp.where(skips & (ids.sum() % 7 == 0), jnp.nan, 1)
        return jnp.sin(rows * params["w"] + 1).mean() * poison

    # Skewed ids leave gaps of every length, up to the whole run.
    batches = (60 ** (rng.random((STEPS, 4, 2)) ** pick([1, 3]))).astype(int) - 1
    return chain(pick([rules, optax])), chain(optax), mixes, loss, params, batches


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(18))
def test_a_random_run_equals_dense_optax(seed, monkeypatch):
    if seed % 3 == 2:  # Tables of odd length take dense steps beside the others.
        choice = "optim_rules._engine.costs.dense_is_faster"
        monkeypatch.setattr(choice, lambda _, rows, *__: rows % 2)
    tx, dense, may_raise, loss, params, batches = draw(seed)
    trainer = sparse.Trainer(loss, tx, None if seed % 2 else "t")
    try:
        run = trainer.init(params, batch=batches[0])
    except ValueError as error:
        assert may_raise and seed % 2 == 0 and "mixes rows" in str(error)
        return
    for ids in batches:
        run, _ = trainer.step(run, ids)

    def step(carry, ids):
        value, grads = jax.value_and_grad(loss)(carry[0], ids)
        updates, state = optax.with_extra_args_support(dense).update(
            grads, carry[1], carry[0], value=value
        )
        return (optax.apply_updates(carry[0], updates), state), None

    expected = jax.lax.scan(step, (params, dense.init(params)), batches)[0][0]
    assert_close(trainer.params(run), expected, 1e-7, 1e-7)
