"""The drift of idle rows as a series, for Adam and for anything under a schedule.

The series is cut where its terms fall below the dtype's tolerance, so the work does not grow with
the gap. Its terms are numbers a row. Elements are touched only at a few interpolation nodes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.xla.movement import per_row, read_rows
from optim_rules._core.primitive import Primitive
from optim_rules._core.row import Row
from optim_rules._core.rule import Slots, run, stages_at

_CHUNK = 32
# A scheduled decay is tabulated, in blocks, for this many steps. Later ones are summed one by one.
_TABULATED_STEPS = 2**22


class Series:
    """The motion of one coasting primitive, if any, followed by linear ones without slots."""

    def __init__(self, name: str, primitives: Sequence[Primitive]) -> None:
        self._coast, self._values = primitives[0].coast, primitives[0].hyperparameters
        self._tail = primitives[1:] if self._coast else primitives
        self._decays = any(primitive.reads_param for primitive in self._tail)
        self._block_sums = functools.cache(self._tabulate)
        self._ratio = self._coast.ratio(**self._values) if self._coast else 0.0
        if self._ratio >= 1:
            raise ValueError(
                f"{name} has no exact catch-up: an idle row's steps would not die out. Momentum "
                "must be below 1, and Adam's b1 below sqrt(b2)."
            )

    def advance(
        self, slots: Slots, param: jax.Array, start: jax.Array, stop: jax.Array
    ) -> tuple[jax.Array, Slots]:
        if not self._decays:
            return self._coasting(slots, start, stop, None, param.dtype), {}
        log_kept = self._log_kept_over(start, stop, param.dtype)
        drift = per_row(jnp.expm1(log_kept), param) * param
        if self._coast:
            drift += self._coasting(slots, start, stop, log_kept, param.dtype)
        return drift, {}

    def _coasting(
        self, slots: Slots, start: jax.Array, stop: jax.Array, log_kept: Any, dtype: Any
    ) -> jax.Array:
        coast, like = self._coast, next(iter(slots.values()))
        assert coast is not None
        length, num_nodes = self._sizes(dtype)
        steps = jnp.minimum(stop - start, length)

        def terms(j: jax.Array) -> tuple[jax.Array, jax.Array]:
            j, t = j.astype(dtype), (start.astype(dtype)[None] + j.astype(dtype))
            return coast.terms(j, t, **self._values)

        low, high = (terms(jnp.maximum(j, 1)[None])[1][0] for j in (0 * steps, steps))
        middle, radius = (low + high)[None] / 2, (high - low)[None] / 2
        inverse_radius = jnp.where(radius > 0, 1 / radius, 0)

        def add_chunk(chunk: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            moments, log_ahead = carry
            j = chunk * _CHUNK + jnp.arange(1, _CHUNK + 1, dtype=steps.dtype)[:, None]
            live, count = j <= steps[None], start[None] + j - 1
            weight, log_stretch = terms(j)
            weight = weight * self._respond(count, 1.0, 0.0, dtype)
            if self._decays:  # A step's motion shrinks by the decay of the steps after it.
                logs = jnp.where(live, self._log_kept(count, dtype), 0)
                ahead = log_ahead[None] - lax.associative_scan(jnp.add, logs)
                weight, log_ahead = weight * jnp.exp(ahead), ahead[-1]
            position = jnp.clip((log_stretch - middle) * inverse_radius, -1, 1)
            return moments + _moments(jnp.where(live, weight, 0), position, num_nodes), log_ahead

        zeros = jnp.stack([jnp.zeros_like(start, dtype)] * num_nodes)
        chunks = -(-steps.max(initial=0) // _CHUNK)
        moments, _ = lax.fori_loop(0 * chunks, chunks, add_chunk, (zeros, log_kept))

        angles = np.pi * (np.arange(num_nodes) + 0.5) / num_nodes
        to_nodes = np.cos(np.outer(angles, np.arange(num_nodes))) * 2 / num_nodes
        to_nodes[:, 0] /= 2
        weights = jnp.dot(to_nodes.astype(dtype), moments, precision="highest")
        stretches = jnp.exp(middle + radius * np.cos(angles).astype(dtype)[:, None])

        def add_node(total: jax.Array, node: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            weight, stretch = (per_row(x, like) for x in node)
            return total + weight * coast.direction(slots, stretch, **self._values), None

        return lax.scan(add_node, jnp.zeros_like(like), (weights, stretches))[0]

    def _sizes(self, dtype: Any) -> tuple[int, int]:
        """The number of terms, and of Chebyshev nodes, that reach the dtype's tolerance."""
        assert self._coast is not None
        cut, interpolation = (1e-12, 1e-8) if dtype == np.float64 else (1e-6, 1e-5)
        length = math.ceil(math.log(cut) / math.log(self._ratio)) if self._ratio else 1
        with jax.ensure_compile_time_eval():
            ends = jnp.array([1, length], dtype)  # The stretch changes fastest at a run's start.
            low, high = np.asarray(self._coast.terms(ends, ends, **self._values)[1])
        if high == low:
            return length, 1
        # The direction is a sigmoid in log(stretch), analytic within pi of the real axis.
        return length, math.ceil(-math.log(interpolation) / math.asinh(2 * math.pi / (high - low)))

    def _respond(self, count: jax.Array, signal: float, param: float, dtype: Any) -> jax.Array:
        """What the linear primitives make of a signal and a parameter, at each count."""
        leaf = Row({}, jnp.asarray(param, dtype), count, dtype)
        stages = stages_at(self._tail, count)
        return run(stages, jnp.asarray(signal, dtype), leaf)[0]

    def _log_kept(self, count: jax.Array, dtype: Any) -> jax.Array:
        """The log of the share of the parameter that a step's weight decay leaves."""
        return jnp.maximum(jnp.log1p(self._respond(count, 0.0, 1.0, dtype)), -80)

    def _log_kept_over(self, start: jax.Array, stop: jax.Array, dtype: Any) -> jax.Array:
        if not any(callable(v) for p in self._tail for v in p.hyperparameters.values()):
            return (stop - start).astype(dtype) * self._log_kept(stop, dtype)
        first = jnp.minimum(start + jnp.minimum(-start % _CHUNK, stop - start), stop)
        last = jnp.maximum(jnp.minimum(stop - stop % _CHUNK, _TABULATED_STEPS), first)
        blocks = read_rows(self._block_sums(dtype), jnp.stack([first, last]) // _CHUNK)
        each = functools.partial(self._log_kept, dtype=dtype)
        ends = _sum_over(each, start, first, dtype) + _sum_over(each, last, stop, dtype)
        return (blocks[1] - blocks[0]).sum(-1) + ends

    def _tabulate(self, dtype: Any) -> Any:
        """Cumulative `_log_kept` at each block's start, as two floats whose sum is precise."""
        with jax.ensure_compile_time_eval():
            logs = self._log_kept(jnp.arange(_TABULATED_STEPS, dtype=np.int32), dtype)
        if isinstance(logs, jax.core.Tracer):
            raise ValueError(
                "Exact weight decay needs the history of its schedule, so the schedule cannot "
                "depend on a traced value."
            )
        sums = np.cumsum(np.r_[0, np.asarray(logs).reshape(-1, _CHUNK).sum(1, np.float64)])
        return np.stack([sums, sums - sums.astype(dtype)], axis=1).astype(dtype)


def _moments(weight: jax.Array, position: jax.Array, count: int) -> jax.Array:
    """Sums over the first axis of `weight` times each Chebyshev polynomial of `position`."""
    if count == 1:
        return weight.sum(0, keepdims=True)

    def step(pair: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, jax.Array]:
        return (pair[1], 2 * position * pair[1] - pair[0]), pair[0].sum(0)

    # Unrolling the usual few spares copies of the pair. Many would take long to compile.
    return lax.scan(step, (weight, weight * position), length=count, unroll=count <= 12)[1]


def _sum_over(
    term: Callable[[jax.Array], jax.Array], start: jax.Array, stop: jax.Array, dtype: Any
) -> jax.Array:
    """For each row, the sum of `term(count)` for counts from `start` up to `stop`."""

    def add_chunk(chunk: jax.Array, total: jax.Array) -> jax.Array:
        offsets = chunk * _CHUNK + jnp.arange(_CHUNK, dtype=start.dtype)[:, None]
        live = offsets < (stop - start)[None]
        return total + jnp.where(live, term(start[None] + offsets), 0).sum(0)

    chunks = -(-(stop - start).max(initial=0) // _CHUNK)
    return lax.fori_loop(0 * chunks, chunks, add_chunk, jnp.zeros_like(start, dtype))
