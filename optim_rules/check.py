"""Checks this library against dense training on JAX's default device, and times both.

Run it as `python -m optim_rules.check`. It takes a few minutes, and prints a table to send us.
"""

import argparse
import functools
import itertools
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules import __version__, dialects, sparse
from optim_rules._tree.paths import Tree

_WIDTH = 128  # A TPU needs a multiple of this.
_COMPARED_STEPS = 24
_TOLERANCE = 1e-3  # As a share of the farthest that dense training moves a weight.


class Workload(NamedTuple):
    """The tables share the rows among them. Each is read in bags of so many ids."""

    tx: optax.GradientTransformation
    tables: int = 1
    bag: int = 1
    has_id_map: bool = False


# With a tiny epsilon, rounding alone would decide the sign of some steps.
_ADAM = optax.adam(0.01, eps=1e-3)
_ADAMW = optax.adamw(optax.cosine_decay_schedule(0.01, 10_000), eps=1e-3)
WORKLOADS = {
    "Adam": Workload(_ADAM),
    "Clipped, scheduled AdamW": Workload(optax.chain(optax.clip_by_global_norm(10.0), _ADAMW)),
    "PyTorch's RMSProp": Workload(dialects.pytorch.rmsprop(0.01, eps=1e-3, momentum=0.9)),
    "Adam with L2, replayed": Workload(optax.chain(optax.add_decayed_weights(0.01), _ADAM)),
    "Row-wise Adagrad, bags of 8": Workload(dialects.fbgemm.rowwise_adagrad(0.1, eps=1e-3), bag=8),
    "Adam, 26 tables": Workload(_ADAM, tables=26, bag=4),
    "Adam, raw ids": Workload(_ADAM, has_id_map=True),
}


class Training:
    """One workload under one kind of `jit`."""

    def __init__(
        self, work: Workload, rows: int, batches: Sequence[Tree], jit: Callable[..., Tree]
    ) -> None:
        params = [_first_rows(jnp.arange(rows)) for _ in range(work.tables)]
        id_map = sparse.IdMap(rows) if work.has_id_map else None
        self.state = params, work.tx.init(params), id_map
        self._step = jit(functools.partial(_step, work), donate_argnums=0)
        self._batches: Iterator[Tree] = itertools.cycle(batches)

    def advance(self, steps: int) -> float:
        """Returns the seconds a step. It waits only at the end, as a training loop would."""
        started = time.perf_counter()
        for batch in itertools.islice(self._batches, steps):
            self.state, loss = self._step(self.state, batch)
        jax.block_until_ready((self.state, loss))
        return (time.perf_counter() - started) / steps


def _first_rows(ids: jax.Array) -> jax.Array:
    return jnp.cos(ids[..., None] % 101 + jnp.arange(_WIDTH, dtype=np.float32))


def _step(work: Workload, state: Tree, batch: list[jax.Array]) -> tuple[Tree, jax.Array]:
    params, slots, id_map = state
    if work.has_id_map:
        id_map, rows, fresh = id_map.admit(*batch)
        params, slots = sparse.reset_rows(work.tx, params, slots, "0", fresh, _first_rows(fresh))
        batch = [rows]

    def loss_fn(params: list[jax.Array]) -> jax.Array:
        pooled = jnp.stack([sparse.embedding_bag(*x) for x in zip(params, batch)])
        return jnp.square(pooled - 0.5).sum() / _WIDTH

    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, slots = work.tx.update(grads, slots, params)
    return (optax.apply_updates(params, updates), slots, id_map), loss


def compare(work: Workload, rows: int, ids: int) -> tuple[float, float, float]:
    """The difference from dense training, and the seconds a step of ours and of that."""
    rows = max(rows // work.tables, 2**12)
    shape = 128, work.tables, ids // work.bag, work.bag
    rng = np.random.default_rng(0)
    skewed = rng.permutation(rows)[(rows ** rng.random(shape)).astype(int) - 1]
    skewed = sparse.id_keys(skewed << 32) if work.has_id_map else skewed.astype(np.int32)
    batches = jax.device_put([[*batch] for batch in skewed])

    sides = [Training(work, rows, batches, jit) for jit in (sparse.jit, jax.jit)]
    for side in sides:
        side.advance(_COMPARED_STEPS)
    ours, dense = (jnp.stack(side.state[0]) for side in sides)
    difference = abs(ours - dense).max() / abs(dense - _first_rows(jnp.arange(rows))).max()
    sides[0].advance(len(batches))  # Now rows have been away for as long as they ever will.
    our_times, dense_times = zip(*((sides[0].advance(16), sides[1].advance(2)) for _ in range(5)))
    return float(difference), statistics.median(our_times), statistics.median(dense_times)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="parts of their names; default: all")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    options = parser.parse_args(arguments)
    names = [x for x in WORKLOADS if any(part in x for part in options.workloads or [""])]
    if not names:
        parser.error(f"no such workload; choose from {[*WORKLOADS]}")
    rows, ids = (2**14, 32) if options.small else (2**19, 8192)
    print(
        f"optim_rules {__version__}, JAX {jax.__version__}, Optax {optax.__version__}, on "
        f"{jax.devices()[0].device_kind} ({platform.machine()}). {rows:,} rows of {_WIDTH} in all, "
        f"and {ids:,} ids a table.\n\n"
        "| Work | Result | Difference | sparse.jit, ms | jax.jit, ms | Speed-up |\n"
        "|---|---|--:|--:|--:|--:|"
    )
    failures = 0
    for name in names:
        try:
            difference, ours, dense = compare(WORKLOADS[name], rows, ids)
        except Exception as error:  # On a new device, that is what we most want to hear of.
            failures += 1
            print(f"| {name} | FAILED: {error!r:.200} | | | | |", flush=True)
            continue
        is_right = difference < _TOLERANCE
        failures += not is_right
        cells = f"{difference:.0e} | {1e3 * ours:.3g} | {1e3 * dense:.3g} | {dense / ours:.3g}"
        print(f"| {name} | {'equal' if is_right else 'DIFFERS'} | {cells} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
