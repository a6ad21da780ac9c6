"""What every way of crossing idle steps has in common."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.dispatch import run
from optim_rules._backends.movement import per_row
from optim_rules._backends.operations import MapRows
from optim_rules._backends.sources import Entries, Source
from optim_rules._catch_up.forms import Factor
from optim_rules._catch_up.idle import Clock, IdleStep, Offsets
from optim_rules._program.graph import Values
from optim_rules._tree.paths import Static

LANES = 16
Vectors = list[jax.Array]


class Span(NamedTuple):
    """The steps from one time on the clock up to another: for one row, or vectors of them.

    Attributes:
        wanted: if given, which stretches of `LANES` times need their coefficients.
    """

    clock: Clock
    start: jax.Array
    stop: jax.Array
    wanted: jax.Array | None = None


class Motion:
    """One way to take a row across a span of idle steps."""

    def coefficients(self, span: Span) -> list[jax.Array]:
        """For vectors of times, vectors of numbers that all rows with those times can share."""
        return []

    def tabulated(self, span: Span) -> list[jax.Array]:
        """`coefficients`, and any more that `advance` would otherwise look up for each row."""
        return self.coefficients(span)

    def advance(self, span: Span, numbers: Sequence[jax.Array], row: Vectors) -> Vectors:
        """A row's new parameter and slots, given its `coefficients`."""
        raise NotImplementedError


def decayed(x: jax.Array, keep: jax.Array, change: jax.Array) -> jax.Array:
    """`x * keep`, where `change` is `keep - 1`. Each is the more precise while it is small."""
    keep = per_row(keep, x)
    near_one = (keep > 0.5) & jnp.isfinite(x)
    return jnp.where(near_one, x + per_row(change, x) * x, shrunk(x, keep))


def shrunk(x: jax.Array, left: jax.Array) -> jax.Array:
    """`x * left`, where that is a product of many factors. If it has underflowed, inf stays inf."""
    left = per_row(left, x)
    return jnp.where(jnp.isfinite(x), left, jnp.where(left == 0, 1, left)) * x


def by_lanes(
    function: Callable[..., Vectors],
    turns: int | None,
    clock: Clock,
    *vectors: jax.Array,
    wanted: jax.Array | None = None,
) -> Vectors:
    """Runs `function(clock, vectors)` on short stretches, each of which a kernel holds at once.

    For `turns` and `wanted`, see `MapRows`.
    """
    sources = (Source(x.reshape(-1, LANES)) for x in vectors)
    entries = Entries.of(_call, *sources, shared=(Static(function), clock))
    return [x.ravel() for x in run(MapRows(entries, turns, wanted))]


def _call(shared: tuple[Static, Clock], rows: list[jax.Array]) -> list[jax.Array]:
    return shared[0].value(shared[1], rows)


def values_at(idle: IdleStep, factors: list[Factor], time: jax.Array, offsets: Offsets) -> Values:
    """What `Factor.at` needs, at an array of times."""
    nodes = list(dict.fromkeys(node for factor in factors for node in factor.nodes))
    values = idle.scalars_at(nodes, time, offsets) if nodes else []
    return {node: jnp.astype(x, idle.dtype).reshape(time.shape) for node, x in zip(nodes, values)}


def number_at(idle: IdleStep, factor: Factor, count: int) -> float | None:
    numbers = idle.numbers_at(factor.nodes, count)
    if any(x is None for x in numbers):
        return None
    with np.errstate(all="ignore"):
        number = float(factor.at(dict(zip(factor.nodes, map(np.float64, numbers)))))
    return number if np.isfinite(number) else None
