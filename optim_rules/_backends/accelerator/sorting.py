"""Finding the entries that share an id, by one sort for all of a group's tables."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.accelerator import runs
from optim_rules._backends.movement import read_rows, replicate
from optim_rules._backends.operations import IdGroups


def spread(values: Iterable[int], sizes: Sequence[int], dtype: Any = np.int32) -> jax.Array:
    """For vectors laid end to end, one value for each, at all its entries."""
    return jnp.concatenate([jnp.full(n, value, dtype) for n, value in zip(sizes, values)])


def starts_of(sizes: Sequence[int]) -> jax.Array:
    return spread(itertools.accumulate([0, *sizes]), sizes)


def _padded(op: Any) -> jax.Array:
    ids = replicate(op.ids)
    return jnp.where((ids >= 0) & (ids < op.num_rows), ids, op.num_rows)


def number_apart(op: Any) -> tuple[jax.Array, jax.Array]:
    """Working each entry's numbers out costs less here than a second sort."""
    return _padded(op), jnp.arange(len(op.ids), dtype=np.int32)


def group_ids(ops: Sequence[Any]) -> list[IdGroups]:
    ids = [*map(_padded, ops)]
    sizes = [len(x) for x in ids]
    joined = jnp.concatenate(ids)
    joined = lax.optimization_barrier(joined) if len(ops) > 1 else joined  # Compute the ids once.
    starts = starts_of(sizes)
    positions = jnp.arange(len(joined), dtype=np.int32)
    keys = (joined,) if len(ops) == 1 else (starts, joined)
    *_, in_order, order = lax.sort((*keys, positions), num_keys=len(keys), is_stable=True)
    opening = runs.opens(starts, in_order)
    firsts = read_rows(order, lax.cummax(jnp.where(opening, positions, 0)))
    first = jnp.zeros_like(order).at[order].set(firsts, unique_indices=True)
    parts = (lax.split(x, sizes) for x in (joined, first - starts, order - starts, opening))
    return [_groups(op.num_rows, *own) for op, *own in zip(ops, *parts)]


@jax.jit
def _groups(
    num_rows: jax.Array, ids: jax.Array, first: jax.Array, order: jax.Array, opening: jax.Array
) -> IdGroups:
    """Numbered by id. A step reads only the ids and their order, and `jit` drops the rest."""
    size = len(ids)
    in_order = read_rows(ids, order)
    listed = in_order < num_rows
    positions = jnp.arange(size, dtype=np.int32)
    numbers = jnp.where(listed, jnp.cumsum(opening, dtype=np.int32) - 1, size)
    opened = jnp.where(opening & listed, numbers, size + 1)
    return IdGroups(
        ids,
        first=jnp.where(ids < num_rows, first, size),
        number=jnp.zeros_like(order).at[order].set(numbers, unique_indices=True),
        rows=jnp.full_like(ids, num_rows).at[opened].set(in_order, mode="drop"),
        order=order,
        bounds=jnp.full(size + 1, listed.sum(dtype=np.int32))
        .at[opened]
        .set(positions, mode="drop"),
        size=(opening & listed).sum(dtype=np.int32),
        holder=jnp.where(ids < num_rows, positions, size),
    )
