"""The runs that commit 32f6e69, which released the first state format, saved in data/released.

It ran `advance` on the first three batches and saved the runs, by pickle and by Orbax. The pickle
also has the `settled` parameters after the other batches.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optim_rules as rules
from optim_rules import sparse

FOLDER = Path(__file__).parent / "data/released"
BATCHES = np.array([[0, 1], [1, 1], [2, 1], [0, 3], [3, 3]])
OPTIMIZERS = {
    "lazy": rules.dialects.pytorch.rmsprop(momentum=0.5),
    "exact": sparse.exact(rules.adamw(optax.linear_schedule(0.1, 0.01, 9), weight_decay=0.5), "t"),
    "stacked": sparse.exact(rules.sgd(0.1, 0.9), "t"),
}


def fresh(name):
    shape = (4, 5, 2) if name == "stacked" else (5, 2)
    params = {"t": jnp.linspace(-1.0, 1.0, np.prod(shape)).reshape(shape), "w": jnp.ones(())}
    return params, OPTIMIZERS[name].init(params)


def advance(name, run, batches):
    tx = OPTIMIZERS[name]

    def loss(params, ids):
        rows = params["t"][ids, ids + 1] if name == "stacked" else params["t"][ids]
        return jnp.sin(rows * params["w"]).sum()

    def step(run, ids):
        read = None if name == "lazy" else sparse.catch_up(tx, run[1])
        updates, state = tx.update(sparse.grad(loss, "t", read=read)(run[0], ids), run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), None

    return jax.lax.scan(step, run, batches)[0]


def settled(name, run):
    return run[0] if name == "lazy" else sparse.flush(OPTIMIZERS[name], *run)[0]
