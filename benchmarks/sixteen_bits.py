"""A two-tower model with 16-bit tables, beside float32: held-out loss, and the time of a step.

The data is made up. Each user has a taste, and picks items near it.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from turns import Side, in_turns, row

from optim_rules import sparse

USERS, ITEMS, WIDTH, BATCH, TASTES = 20_000, 20_000, 32, 256, 200
KINDS = [("float32", "nearest"), ("bfloat16", "nearest"), ("bfloat16", "stochastic")]
KINDS += [("float16", "stochastic")]


def clicks(seed: int, count: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    users = (USERS ** rng.random((count, BATCH))).astype(np.int32) - 1
    within = ((ITEMS // TASTES) ** rng.random((count, BATCH))).astype(np.int32) - 1
    return np.stack([users, within * TASTES + users % TASTES], 1)


def two_towers(params: Any, batch: jax.Array) -> jax.Array:
    """The other items of the batch are the negatives."""
    users, items = (params[k][x].astype(np.float32) for k, x in zip(("user", "item"), batch))
    return -jax.nn.log_softmax(users @ items.T).diagonal().mean()


def held_out_loss(dtype: str, rounding: str, exact: bool, steps: int) -> float:
    rng = np.random.default_rng(0)
    sizes = dict(user=USERS, item=ITEMS)
    params = {k: jnp.array(rng.normal(0, 0.3, (n, WIDTH)), dtype) for k, n in sizes.items()}
    tx = optax.adamw(1e-3, weight_decay=0.01)
    trainer = sparse.Trainer(two_towers, tx, [*sizes], exact=exact, rounding=rounding)
    run = trainer.init(params)
    for batch in clicks(1, steps):
        run, _ = trainer.step(run, batch)
    return float(np.mean([trainer.apply(two_towers, run, x) for x in clicks(2, 100)]))


def timed(dtype: str, rounding: str, exact: bool) -> tuple[Side, Side]:
    """A step and a `set_rows`, on 1,000,000 x 64 and 8,192 skewed ids."""
    rng = np.random.default_rng(0)
    ranks = ((10**6) ** rng.random((256, 8192))).astype(int) - 1
    batches = [*jnp.array(rng.permutation(10**6)[ranks])]

    def loss(params: Any, ids: jax.Array) -> jax.Array:
        return jnp.square(params["t"][ids].astype(np.float32)).mean()

    trainer = sparse.Trainer(loss, optax.adam(1e-3), "t", exact=exact, rounding=rounding)
    live = [trainer.init({"t": jnp.ones((10**6, 64), dtype)})]
    rows = np.ones((256, 64), dtype)

    def step(i: int) -> Any:
        live[0], _ = trainer.step(live[0], batches[i % len(batches)])
        return live[0]

    def set_rows(i: int) -> Any:
        live[0] = trainer.set_rows(live[0], "t", np.arange(256) * 1000 + i % 1000, rows)
        return live[0]

    return step, set_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps
    print("| Tables | Rounding | Held-out loss, exact | lazy |\n|---|---|--:|--:|")
    for kind in KINDS if steps else ():
        losses = " | ".join(f"{held_out_loss(*kind, x, steps):.4f}" for x in (True, False))
        print(f"| {' | '.join(kind)} | {losses} |", flush=True)
    print("\n| Work | 16 bits, ms | float32, ms | Ratio |\n|---|--:|--:|--:|")
    for mode in "exact", "lazy":
        plain = timed(*KINDS[0], mode == "exact")
        for dtype, rounding in KINDS[2:]:
            narrow = timed(dtype, rounding, mode == "exact")
            for name, *sides in zip(("a step", "set_rows"), narrow, plain):
                print(row(f"{dtype}, {mode}, {name}", in_turns(*sides, warm=256)), flush=True)


if __name__ == "__main__":
    main()
