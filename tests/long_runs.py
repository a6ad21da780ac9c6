"""Runs and states that commit dfdd33d saved in data/released/long, after `SAVED` steps.

Their tables are long enough to have gone by row, so nearly every row owes steps. A name that starts
with "loop" is a pair of parameters and a state of `sparse.exact`. The others are a Trainer's runs.
"""

import lzma
import pickle
from pathlib import Path

import flax.serialization
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import pytorch

FOLDER = Path(__file__).parent.resolve() / "data/released/long"
ROWS, WIDTH, SAVED = 40_000, 64, 21
BATCHES = (ROWS ** np.random.default_rng(0).random((SAVED + 4, 4))).astype("int32") - 1
rate, beta = optax.linear_schedule(0.1, 0.02, 30), optax.linear_schedule(0.5, 0.9, 30)
plateau = optax.contrib.reduce_on_plateau(0.5, patience=1)

# For each run its chain, and the Trainer's options.
RUNS = {
    "momentum": (rules.sgd(0.1, 0.9), {}),
    "adamw": (optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, eps=1e-3)), {}),
    "amsgrad": (pytorch.adam(0.1, eps=1e-3, amsgrad=True), {}),
    "ring, scheduled": (optax.sgd(rate, 0.9), dict(average=0.9)),
    "ring, injected": (optax.inject_hyperparams(optax.sgd)(rate, beta, nesterov=True), {}),
    "ring, injected rmsprop": (optax.inject_hyperparams(optax.rmsprop)(rate, momentum=0.5), {}),
    "ring, plateau": (optax.chain(optax.adam(rate, eps=1e-3), plateau), {}),
    "lazy, average": (optax.sgd(0.1, 0.9), dict(exact=False, average=0.9)),
}
LOOPS = "momentum", "ring, injected"


def weights():
    return {"t": jnp.tile(jnp.linspace(-1.0, 1.0, WIDTH), (ROWS, 1)), "w": jnp.ones(())}


def loss(params, ids):
    return jnp.sin(params["t"][ids] * params["w"]).mean(1).sum()


def trainer(name):
    return sparse.Trainer(loss, RUNS[name][0], "t", **RUNS[name][1])


def saved(name, library):
    """A pickle's objects, or the plain tree of msgpack or Orbax."""
    stem = FOLDER / name.replace(",", "").replace(" ", "-")
    if library == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(f"{stem}.orbax")["run"]
    data = lzma.decompress(Path(f"{stem}.{library}.xz").read_bytes())
    return pickle.loads(data) if library == "pickle" else flax.serialization.msgpack_restore(data)
