"""Combining the entries that share an id, on a CPU: summed, or one after another.

A sort would be most of a step there, so duplicates are found by hashing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import per_row, read_rows
from optim_rules._jax import is_empty, is_static


def first_entries(ids: jax.Array) -> jax.Array:
    """For each entry, the position of the first with the same id."""
    if is_empty(ids):
        return jnp.zeros_like(ids, np.int32)
    if is_static(ids.size):
        return _first_by_hashing(ids)
    order = jnp.argsort(ids, stable=True).astype(np.int32)  # A hash table needs a known size.
    in_order = read_rows(ids, order)
    positions = jnp.arange(ids.size, dtype=np.int32)
    starts = lax.cummax(jnp.where(in_order != jnp.roll(in_order, 1), positions, 0))
    return jnp.zeros_like(order).at[order].set(read_rows(order, starts))


def sum_to_first(first: jax.Array, rows: jax.Array) -> jax.Array:
    """Puts each id's sum at its first entry. What the other entries hold is unspecified."""
    narrow = jnp.issubdtype(rows.dtype, jnp.floating) and rows.dtype.itemsize < 4
    wide = rows.astype(np.float32) if narrow else rows
    return jnp.zeros_like(wide).at[first].add(wide, mode="drop").astype(rows.dtype)


def links(first: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each entry, the one before it with its id, and whether it is the last of them."""
    positions = jnp.arange(first.shape[0], dtype=np.int32)
    first = jnp.minimum(first, positions)  # Each entry of padding stands alone.

    def link(carry: tuple[jax.Array, jax.Array], i: jax.Array) -> tuple[Any, None]:
        latest, previous = carry
        previous = _put(previous, i, _row(latest, _row(first, i)))
        # Using the value just stored orders the write after the read, so XLA copies nothing.
        return (_put(latest, _row(first, i), jnp.maximum(i, _row(previous, i))), previous), None

    (latest, previous), _ = lax.scan(link, (first, first), positions)
    return previous, read_rows(latest, first) == positions


def before_each_entry(
    first: jax.Array, previous: jax.Array, start: jax.Array, keep: jax.Array, add: jax.Array
) -> jax.Array:
    """Runs `x = keep * x + add` over each id's entries from its `start`. Gives x before each."""
    positions = jnp.arange(first.shape[0], dtype=np.int32)

    def advance(x: jax.Array, i: jax.Array) -> tuple[jax.Array, None]:
        return _put(x, i, _row(keep, i) * _row(x, _row(previous, i)) + _row(add, i)), None

    after, _ = lax.scan(advance, start, positions)
    return jnp.where(per_row(first == positions, start), start, read_rows(after, previous))


def _row(x: jax.Array, i: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False)


def _put(x: jax.Array, i: jax.Array, new: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(x, new, i, 0, allow_negative_indices=False)


def _first_by_hashing(ids: jax.Array) -> jax.Array:
    """Each round, the earliest unresolved entry of a bucket wins it, which resolves its id.

    Ids that lost to another id try again under a new hash of all their bits. Two or three rounds
    are typical.
    """
    size = len(ids)
    width = 8 * ids.dtype.itemsize
    bits = (4 * size - 1).bit_length()
    unsigned = np.dtype(f"uint{width}").type
    positions = jnp.arange(size, dtype=np.int32)
    odd = unsigned(0x9E3779B97F4A7C15 >> 64 - width)

    def resolve(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, multiplier = carry
        mixed = ids.astype(unsigned) * multiplier
        buckets = ((mixed ^ mixed >> width // 2) * odd >> width - bits).astype(np.int32)
        contested = jnp.where(first < 0, buckets, 1 << bits)
        winners = jnp.full(1 << bits, size - 1, np.int32).at[contested].min(positions, mode="drop")
        winner = read_rows(winners, buckets)
        resolved = (first < 0) & (read_rows(ids, winner) == ids)
        return jnp.where(resolved, winner, first), multiplier * odd

    start = jnp.full_like(ids, -1, np.int32), jnp.asarray(odd)
    return lax.while_loop(lambda carry: jnp.any(carry[0] < 0), resolve, start)[0]
