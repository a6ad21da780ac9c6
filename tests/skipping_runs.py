"""What commit dfdd33d saved in data/released/third-skips.msgpack, after `BATCHES` and unflushed.

`RUNS` were Trainers' and went by row. In `LOOPS`, the argument stands for `sparse.exact`.
"""

import jax.numpy as jnp
import numpy as np
import optax
from frozen_runs import if_finite

from optim_rules import dialects

momentum, trace, descend = optax.sgd(0.1, 0.9), optax.trace(0.9), optax.scale(-0.1)
BATCHES = [(np.arange(2) + k, np.float32("nan" if k == 4 else 1)) for k in range(10)]
FINITE = [(ids, np.float32(1)) for ids, _ in BATCHES]


def sometimes(tx):
    return optax.conditionally_mask(tx, lambda step: step % 3 != 2)


RUNS = {
    "two choices": (if_finite(sometimes(momentum)), ["t"], BATCHES),
    "no table": (optax.adam(0.1), [], FINITE),
    "no table, our rule": (dialects.pytorch.adam(0.1), [], FINITE),
}
LOOPS = {
    "both inside": lambda exact: exact(if_finite(sometimes(momentum))),
    "one around, one last": lambda exact: if_finite(exact(sometimes(momentum))),
    "one around, one early": lambda exact: if_finite(exact(optax.chain(sometimes(trace), descend))),
    "one recorded": lambda exact: if_finite(exact(optax.chain(if_finite(trace), descend))),
}


def weights():
    return {"t": jnp.linspace(-1, 1, 24).reshape(12, 2)}


def loss(params, batch):
    ids, scale = batch
    return jnp.sin(params["t"][ids]).sum() * scale
