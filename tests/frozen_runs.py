"""Runs with a frozen table that commit dfdd33d saved in data/released/third-frozen.msgpack.

Each went by row through `BATCHES`, and was not flushed.
"""

import jax.numpy as jnp
import numpy as np
import optax

rate = optax.linear_schedule(0.1, 0.02, 10)
adam, frozen = optax.adam(rate, eps=1e-3), optax.set_to_zero()
IDS = np.random.default_rng(0).integers(0, 12, (8, 2))
BATCHES = [(ids, np.float32(1)) for ids in IDS]
WITH_A_NAN = [*BATCHES[:5], (IDS[5], np.float32("nan")), *BATCHES[6:]]


def apart(first, second):
    return optax.partition({"a": first, "b": second}, {"a": "a", "b": "b"})


def if_finite(tx):
    return optax.apply_if_finite(tx, 5)


RUNS = {
    "frozen after adam": (optax.chain(adam, apart(optax.identity(), frozen)), BATCHES),
    "skips around both": (if_finite(apart(adam, frozen)), WITH_A_NAN),
    "skips around one": (apart(if_finite(adam), frozen), WITH_A_NAN),
    "skips, with slots": (
        if_finite(optax.chain(adam, apart(frozen, optax.identity()))),
        WITH_A_NAN,
    ),
}


def weights():
    return {"a": jnp.linspace(-1, 1, 24).reshape(12, 2), "b": jnp.ones((12, 2))}


def loss(params, batch):
    ids, scale = batch
    return jnp.sin(params["a"][ids] * params["b"][ids]).sum() * scale
