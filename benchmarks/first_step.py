"""Times a first step, which is nearly all tracing and compiling, beside dense Optax's.

Each side runs in a new process, since JAX and this library keep what they have compiled.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules import sparse

ROWS, WIDTH, IDS = 20_000, 16, 256
# The number of tables, and of `optax.trace` stages after AdamW.
WORK = {"100 tables": (100, 0), "26 tables": (26, 0), "AdamW, then 8 traces": (1, 8)}


def loss(params: Any, ids: list[jax.Array]) -> jax.Array:
    return jnp.square(sum(table[i] for table, i in zip(params["tables"], ids))).mean()


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - started


def first_calls(work: str, side: str) -> dict[str, float]:
    """Seconds for each function's first call. A side is "dense", "jit", "lazy" or "exact"."""
    tables, traces = WORK[work]
    tx = optax.chain(optax.adamw(1e-3), *[optax.trace(0.5)] * traces)
    params = {"tables": [jnp.ones((ROWS, WIDTH)) for _ in range(tables)]}
    ids = list(np.random.default_rng(0).integers(0, ROWS, (tables, IDS), np.int32))

    def dense_step(params: Any, state: Any, ids: list[jax.Array]) -> Any:
        value, grads = jax.value_and_grad(loss)(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    if side == "dense":
        state, init = timed(lambda: tx.init(params))
        _, step = timed(lambda: jax.jit(dense_step, donate_argnums=(0, 1))(params, state, ids))
        return dict(init=init, step=step)
    if side == "jit":
        jitted, state = sparse.jit(dense_step), tx.init(params)
        (params, state, _), step = timed(lambda: jitted(params, state, ids))
        (params, state, _), second = timed(lambda: jitted(params, state, ids))
        return dict(step=step, second=second, read=timed(lambda: params["tables"][0] + 0)[1])
    trainer = sparse.Trainer(loss, tx, "tables", exact=side == "exact")
    run, init = timed(lambda: trainer.init(params))
    (run, _), step = timed(lambda: trainer.step(run, ids))
    return dict(init=init, step=step, params=timed(lambda: trainer.params(run))[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="processes for each side")
    rounds, sides = parser.parse_args().rounds, ("dense", "jit", "lazy", "exact")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for work in WORK:
            turns = [
                [pool.submit(first_calls, work, x).result() for x in sides] for _ in range(rounds)
            ]
            for side, results in zip(sides, zip(*turns)):
                times = (
                    f"{k} {statistics.median(x[k] for x in results):.2f} s" for k in results[0]
                )
                ratio = statistics.median(
                    x["step"] / dense["step"] for x, (dense, *_) in zip(results, turns)
                )
                print(
                    f"{work}, {side}: {', '.join(times)}; step {ratio:.2f} times dense", flush=True
                )


if __name__ == "__main__":
    main()
