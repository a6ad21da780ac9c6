"""Combining the entries that share an id: summed, or one after another.

On CPU a sort would be most of a step, so duplicates are found by hashing. Accelerators sort.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import keep_rows, read_rows
from optim_rules._jax import is_empty, is_static

_BLOCK = 16


def first_entries(ids: jax.Array) -> jax.Array:
    """For each entry, the position of the first with the same id."""
    if is_empty(ids):
        return jnp.zeros_like(ids, np.int32)
    cpu = _first_by_hashing if is_static(ids.size) else _first_by_sorting
    return lax.platform_dependent(ids, cpu=cpu, default=_first_by_sorting)


def sum_to_first(ids: jax.Array, first: jax.Array, rows: jax.Array) -> jax.Array:
    """Puts each id's sum at its first entry. What the other entries hold is unspecified."""
    narrow = jnp.issubdtype(rows.dtype, jnp.floating) and rows.dtype.itemsize < 4
    wide = rows.astype(np.float32) if narrow else rows
    other = _sum_by_sorting if is_static(ids.size) else _sum_by_scattering
    sums = lax.platform_dependent(ids, first, wide, cpu=_sum_by_scattering, default=other)
    return sums.astype(rows.dtype)


def before_each_entry(
    ids: jax.Array, start: jax.Array, keep: jax.Array, add: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Runs `x = keep * x + add` over the entries of each id in order, from that id's `start`.

    Returns x before every entry, and whether the entry is the last of its id.
    """
    other = _before_by_scanning if is_static(ids.size) else _before_by_looping
    return lax.platform_dependent(ids, start, keep, add, cpu=_before_by_looping, default=other)


def _first_by_hashing(ids: jax.Array) -> jax.Array:
    """Each round, the earliest unresolved entry of a bucket wins it, which resolves its id.

    Ids that lost to another id try again under a new hash of all their bits. Two or three rounds
    are typical.
    """
    size, width = len(ids), 8 * ids.dtype.itemsize
    bits, unsigned = (4 * size - 1).bit_length(), np.dtype(f"uint{width}").type
    positions, odd = jnp.arange(size, dtype=np.int32), unsigned(0x9E3779B97F4A7C15 >> 64 - width)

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


def _sort(ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The sorted ids, whether each opens a run, the permutation, and its inverse."""
    positions = jnp.arange(ids.shape[0], dtype=np.int32)
    ids, order = lax.sort((ids, positions), num_keys=1, is_stable=True)
    back = jnp.zeros_like(order).at[order].set(positions, unique_indices=True)
    return ids, (ids != jnp.roll(ids, 1)) | (positions == 0), order, back


def _first_by_sorting(ids: jax.Array) -> jax.Array:
    _, opens, order, back = _sort(ids)
    run_starts = lax.cummax(jnp.where(opens, jnp.arange(ids.shape[0], dtype=np.int32), 0))
    return read_rows(order, read_rows(run_starts, back))


def _sum_by_scattering(ids: jax.Array, first: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.zeros_like(rows).at[first].add(rows, mode="drop")


def _sum_by_sorting(ids: jax.Array, first: jax.Array, rows: jax.Array) -> jax.Array:
    ids, _, order, back = _sort(ids)
    sums = _sums_to_run_ends(ids, read_rows(rows, order).reshape(len(ids), rows[0].size))
    return read_rows(sums, back).reshape(rows.shape)


def _sums_to_run_ends(ids: jax.Array, rows: jax.Array) -> jax.Array:
    """For sorted ids, each row plus the later ones of its id: within blocks, then across them."""
    size, blocks = len(ids), -(-len(ids) // _BLOCK)
    padding = blocks * _BLOCK - size
    ids = jnp.pad(ids, (0, padding), constant_values=-1).reshape(blocks, _BLOCK)
    rows = jnp.pad(rows, ((0, padding), (0, 0))).reshape(blocks, 1, _BLOCK, rows.shape[1])
    later = (ids[:, :, None] == ids[:, None]) & np.triu(np.ones((1, _BLOCK, _BLOCK), bool))
    sums = keep_rows(later, rows).sum(2, dtype=rows.dtype)
    if blocks > 1:
        beyond = jnp.pad(_sums_to_run_ends(ids[1:, 0], sums[1:, 0]), ((0, 1), (0, 0)))
        next_ids = jnp.pad(ids[1:, :1], ((0, 1), (0, 0)), constant_values=-1)
        sums += keep_rows(ids == next_ids, beyond[:, None])
    return sums.reshape(blocks * _BLOCK, rows.shape[-1])[:size]


def _before_by_looping(
    ids: jax.Array, start: jax.Array, keep: jax.Array, add: jax.Array
) -> tuple[jax.Array, jax.Array]:
    first, positions = first_entries(ids), jnp.arange(ids.shape[0], dtype=np.int32)

    def row(x: jax.Array, i: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False)

    def put(x: jax.Array, i: jax.Array, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(x, new, i, 0, allow_negative_indices=False)

    def link(carry: tuple[jax.Array, jax.Array], i: jax.Array) -> tuple[Any, None]:
        latest, previous = carry
        previous = put(previous, i, row(latest, row(first, i)))
        # Using the value just stored orders the write after the read, so XLA copies nothing.
        return (put(latest, row(first, i), jnp.maximum(i, row(previous, i))), previous), None

    def advance(x: jax.Array, i: jax.Array) -> tuple[jax.Array, None]:
        return put(x, i, row(keep, i) * row(x, row(previous, i)) + row(add, i)), None

    (latest, previous), _ = lax.scan(link, (first, first), positions)
    after, _ = lax.scan(advance, start, positions)
    is_last = read_rows(latest, first) == positions
    return _choose(first == positions, start, read_rows(after, previous)), is_last


def _before_by_scanning(
    ids: jax.Array, start: jax.Array, keep: jax.Array, add: jax.Array
) -> tuple[jax.Array, jax.Array]:
    _, opens, order, back = _sort(ids)
    start, keep, add = (read_rows(x, order) for x in (start, keep, add))

    def compose(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # A select, not a zero factor, so that a NaN stays with its own id.
        return a[0] | b[0], a[1] * b[1], b[2] + keep_rows(~b[0], b[1] * a[2])

    *_, after = lax.associative_scan(compose, (opens, keep, add + keep_rows(opens, keep * start)))
    before = _choose(opens, start, jnp.roll(after, 1, axis=0))
    return read_rows(before, back), read_rows(jnp.roll(opens, -1), back)


def _choose(which: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return keep_rows(which, a) + keep_rows(~which, b)
