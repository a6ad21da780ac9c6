"""The runs that commit 32f6e69, which released the first state format, saved in data/released.

It trained on the first three batches, and saved the runs by pickle and by Orbax. All but "lazy"
were under `sparse.exact`. The pickle also has the parameters after the other batches.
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
    "exact": rules.adamw(optax.linear_schedule(0.1, 0.01, 9), weight_decay=0.5),
    "stacked": rules.sgd(0.1, 0.9),
}


def advance(name, run, batches):
    """The parameters after more steps, which are dense ones unless the run is lazy."""

    def loss(params, ids):
        rows = params["t"][ids, ids + 1] if name == "stacked" else params["t"][ids]
        return jnp.sin(rows * params["w"]).sum()

    def step(run, ids):
        gradient = sparse.grad(loss, "t") if name == "lazy" else jax.grad(loss)
        updates, state = OPTIMIZERS[name].update(gradient(run[0], ids), run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), None

    return jax.lax.scan(step, run, batches)[0][0]
