"""What every way of crossing idle steps has in common."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.dispatch import run
from optim_rules._backends.operations import Entries, MapRows, Source
from optim_rules._exact.forms import Factor
from optim_rules._exact.idle import Clock, IdleStep
from optim_rules._tree.paths import Static

LANES = 16
# A row's parameter as it was, how far it has moved since, and its slots.
State = tuple[jax.Array, jax.Array, list[jax.Array]]


class Motion:
    """Takes a row from the time `start` to the time `stop`."""

    def coefficients(self, clock: Clock, start: jax.Array, stop: jax.Array) -> list[jax.Array]:
        """For vectors of times, vectors of numbers that all rows with those times can share."""
        return []

    def advance(
        self, clock: Clock, start: jax.Array, stop: jax.Array, numbers: Sequence[Any], state: State
    ) -> State:
        """On one row, given its `coefficients`."""
        raise NotImplementedError


def by_lanes(function: Any, clock: Clock, *vectors: jax.Array) -> list[jax.Array]:
    """Runs `function(clock, vectors)` on short stretches, each of which a kernel holds at once."""
    sources = (Source(x.reshape(-1, LANES)) for x in vectors)
    entries = Entries.of(_call, *sources, shared=(Static(function), clock))
    return [x.ravel() for x in run(MapRows(entries))]


def _call(shared: tuple[Static, Clock], rows: list[jax.Array]) -> list[jax.Array]:
    return shared[0].value(shared[1], rows)


def values_at(
    idle: IdleStep, factors: Sequence[Factor], time: jax.Array, offsets: Sequence[Any], dtype: Any
) -> Mapping[Any, jax.Array]:
    """What `Factor.at` needs, at an array of times."""
    nodes = list(dict.fromkeys(node for factor in factors for node in factor.nodes))
    values = idle.scalars_at(nodes, time, offsets) if nodes else []
    return {node: jnp.astype(x, dtype).reshape(time.shape) for node, x in zip(nodes, values)}


def number_at(idle: IdleStep, factor: Factor, count: int) -> float | None:
    numbers = idle.numbers_at(factor.nodes, count)
    if any(x is None for x in numbers):
        return None
    with np.errstate(all="ignore"):
        number = float(factor.at(dict(zip(factor.nodes, map(np.float64, numbers)))))
    return number if np.isfinite(number) else None
