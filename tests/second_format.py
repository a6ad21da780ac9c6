"""The runs that commit 270907d, which released the second state format, saved in data/released.

It saved them by pickle, Orbax and msgpack, on the oldest supported Optax and on the newest.
Each run has made the first `SAVED` steps, so most of its rows owe steps and its ring is full.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import pytorch

FOLDER = Path(__file__).parent / "data/released"
ROWS, SAVED = 12, 11
BATCHES = (ROWS ** np.random.default_rng(0).random((SAVED + 4, 2))).astype("int32") - 1
rate, beta = optax.linear_schedule(0.1, 0.02, 20), optax.linear_schedule(0.5, 0.9, 20)
clip, plateau = optax.clip_by_global_norm(1.0), optax.contrib.reduce_on_plateau(0.5, patience=1)

# For each run its chain, the shape of its tables, and the Trainer's options.
RUNS = {
    "no catch-up": (rules.adagrad(0.1), (ROWS, 2), {}),
    "fading slot": (optax.rmsprop(0.01), (ROWS, 2), {}),
    "matrix power": (rules.sgd(0.1, 0.9), (ROWS, 2), {}),
    "series and decay": (optax.chain(clip, optax.adamw(rate, weight_decay=0.5)), (ROWS, 2), {}),
    "endless series": (pytorch.sgd(rate, beta, weight_decay=0.1), (ROWS, 2), {}),
    "last step": (rules.ftrl(rate), (ROWS, 2), {}),
    "replay without a ring": (rules.adam(0.1, b2=0.811, eps=1e-3), (ROWS, 2), {}),
    "many slots": (optax.chain(optax.adamw(0.01), *[optax.trace(0.5)] * 8), (ROWS, 2), {}),
    "ring, ours": (pytorch.adam(rate, (beta, 0.99), weight_decay=0.1), (ROWS, 2), {}),
    "ring, running number": (pytorch.nadam(rate), (ROWS,), {}),
    "ring, stock": (optax.amsgrad(rate), (ROWS, 1), {}),
    "ring, injected": (optax.inject_hyperparams(optax.adamw)(rate, beta), (ROWS, 2), {}),
    "ring, plateau": (optax.chain(optax.sgd(rate, 0.9), plateau), (ROWS, 2), {}),
    "ring, average": (optax.apply_if_finite(optax.adam(rate), 3), (ROWS, 2), dict(average=0.9)),
    "average": (optax.adam(0.1), (ROWS, 2), dict(average=0.9)),
    "stacked": (optax.adam(rate), (2, ROWS, 2), {}),
    "stacked ring": (optax.lion(rate), (2, ROWS, 2), {}),
    "nnx": (optax.adamw(0.1), (ROWS, 2), {}),
}
# These were also saved from a loop of a user's own, under `sparse.exact`.
LOOPS = "matrix power", "ring, ours", "ring, injected"


class Model(nnx.Module):
    def __init__(self, params):
        self.t, self.u, self.w = (nnx.Param(params[k]) for k in "tuw")
        self.calls = nnx.BatchStat(jnp.zeros(()))


def weights(name):
    table = jnp.linspace(-1.0, 1.0, np.prod(RUNS[name][1])).reshape(RUNS[name][1])
    return {"t": table, "u": table[::-1] / 2, "w": jnp.ones(())}


def loss(params, ids):
    if isinstance(params, Model):
        params.calls[...] += 1
        params = {k: getattr(params, k)[...] for k in "tuw"}
    at = (ids % 2, ids) if params["t"].ndim == 3 else ids
    return jnp.sin(params["t"][at] * params["w"] + params["u"][at]).sum()


def trainer(name):
    return sparse.Trainer(loss, RUNS[name][0], ["t", "u"], **RUNS[name][2])


def fresh(name, trainer):
    return trainer.init(Model(weights(name)) if name == "nnx" else weights(name))


def advance(trainer, run, batches):
    for ids in batches:
        run, _ = trainer.step(run, ids)
    return run
