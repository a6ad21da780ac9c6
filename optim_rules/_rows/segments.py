"""Combining the entries that share an id: summed, or one after another.

This is the only module with code for particular platforms. On CPU a sort would be most of a
step, so duplicates are found by hashing. Accelerators sort.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from optim_rules._rows.rows import checked_ids, keep_rows, per_row, read_rows, replicate

_BLOCK = 16


def segment_sum_rows(
    indices: ArrayLike, values: ArrayLike, num_rows: int
) -> tuple[jax.Array, jax.Array]:
    """Sums the rows that share an id.

    Returns `(unique_indices, summed_values)`, as long as the input. Ids come in order of first
    appearance, followed by padding: `num_rows` and zeros.

    Examples:
        >>> ids, sums = segment_sum_rows(jnp.array([3, 1, 3]), jnp.array([1.0, 2.0, 4.0]), 5)
        >>> ids.tolist(), sums.tolist()
        ([3, 1, 5], [5.0, 2.0, 0.0])
    """
    ids, values = flatten_entries(checked_ids(indices, num_rows), values)
    ids, sums = sum_entries(ids, values, num_rows)
    listed = ids < num_rows
    place = jnp.where(listed, jnp.cumsum(listed.astype(np.int32)) - 1, len(ids))
    return (
        jnp.full_like(ids, num_rows).at[place].set(ids, mode="drop"),
        jnp.zeros_like(sums).at[place].set(sums, mode="drop"),
    )


def flatten_entries(ids: jax.Array, values: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Reshapes ids to a vector, and values to one row for each."""
    values = jnp.asarray(values)
    if values.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"values has shape {values.shape}, but must hold one row for each of the indices, "
            f"whose shape is {ids.shape}."
        )
    return replicate(ids).ravel(), replicate(values).reshape(ids.size, *values.shape[ids.ndim :])


@jax.jit(static_argnums=2, inline=True)
def sum_entries(ids: jax.Array, values: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """Moves each id's sum to its first entry, and turns the other entries into padding."""
    if not len(ids):
        return ids, values
    narrow = jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4
    wide = values.astype(np.float32) if narrow else values
    first, sums = lax.platform_dependent(
        ids, wide, ids < num_rows, cpu=_sum_by_hashing, default=_sum_by_sorting
    )
    return jnp.where(first, ids, num_rows), sums.astype(values.dtype)


def accumulate_in_turn(
    ids: jax.Array, start: jax.Array, keep: jax.Array, add: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Runs `x = keep * x + add` over the entries of each id in order, from that id's `start`.

    Returns x after every entry, and whether the entry is the last of its id.
    """
    if not len(ids):
        return add, jnp.zeros_like(ids, bool)
    return lax.platform_dependent(
        ids, start, keep, add, cpu=_accumulate_by_looping, default=_accumulate_by_scanning
    )


def _first_entries(ids: jax.Array) -> jax.Array:
    """For each entry, the position of the first with the same id.

    Each round, the earliest unresolved entry of a bucket wins it, which resolves its id. Ids
    that lost to another id try again under a new hash. Two or three rounds are typical.
    """
    size = len(ids)
    bits = (4 * size - 1).bit_length()
    positions = jnp.arange(size, dtype=np.int32)
    keys = (ids if ids.dtype == np.int32 else ids ^ (ids >> 32)).astype(np.uint32)

    def resolve(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, multiplier = carry
        buckets = (keys * multiplier >> (32 - bits)).astype(np.int32)
        contested = jnp.where(first < 0, buckets, 1 << bits)
        winners = jnp.full(1 << bits, size - 1, np.int32).at[contested].min(positions, mode="drop")
        winner = read_rows(winners, buckets)
        resolved = (first < 0) & (read_rows(ids, winner) == ids)
        return jnp.where(resolved, winner, first), multiplier * np.uint32(0x2C9277B5)

    start = jnp.full_like(ids, -1, np.int32), jnp.uint32(0x9E3779B1)
    return lax.while_loop(lambda carry: jnp.any(carry[0] < 0), resolve, start)[0]


def _sum_by_hashing(
    ids: jax.Array, values: jax.Array, listed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    target = jnp.where(listed, _first_entries(ids), len(ids))
    sums = jnp.zeros_like(values).at[target].add(values, mode="drop")
    return target == jnp.arange(len(ids), dtype=np.int32), sums


def _accumulate_by_looping(
    ids: jax.Array, start: jax.Array, keep: jax.Array, add: jax.Array
) -> tuple[jax.Array, jax.Array]:
    first = _first_entries(ids)

    def row(x: jax.Array, i: jax.Array) -> jax.Array:
        return (
            lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False) if x.ndim else x
        )

    def put(x: jax.Array, i: jax.Array, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(x, new, i, 0, allow_negative_indices=False)

    def link(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        latest, previous = carry
        previous = put(previous, i, row(latest, row(first, i)))
        # Using the value just stored orders the write after the read, so XLA copies nothing.
        return put(latest, row(first, i), jnp.maximum(i, row(previous, i))), previous

    def advance(i: jax.Array, x: jax.Array) -> jax.Array:
        return put(x, i, row(keep, i) * row(x, row(previous, i)) + row(add, i))

    bounds = np.int32(0), np.int32(len(ids))
    latest, previous = lax.fori_loop(*bounds, link, (first, first))
    last = read_rows(latest, first) == jnp.arange(len(ids), dtype=np.int32)

    return lax.fori_loop(*bounds, advance, start, unroll=8), last


def _sum_by_sorting(
    ids: jax.Array, values: jax.Array, listed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    positions = jnp.arange(len(ids), dtype=np.int32)
    ids, order = lax.sort((ids, positions), num_keys=1, is_stable=True)
    sums = _sums_to_run_ends(ids, read_rows(values, order).reshape(len(ids), values[0].size))
    back = jnp.zeros_like(order).at[order].set(positions, unique_indices=True)
    first = read_rows((ids != jnp.roll(ids, 1)) | (positions == 0), back) & listed
    return first, keep_rows(first, read_rows(sums, back).reshape(values.shape))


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


def _accumulate_by_scanning(
    ids: jax.Array, start: jax.Array, keep: jax.Array, add: jax.Array
) -> tuple[jax.Array, jax.Array]:
    positions = jnp.arange(len(ids), dtype=np.int32)
    ids, order = lax.sort((ids, positions), num_keys=1, is_stable=True)
    opens = (ids != jnp.roll(ids, 1)) | (positions == 0)
    keep = read_rows(keep, order) if keep.ndim else per_row(jnp.full(len(ids), keep), add)
    add = read_rows(add, order) + keep_rows(opens, keep * read_rows(start, order))

    def compose(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # A select, not a zero factor, so that a NaN stays with its own id.
        return a[0] | b[0], a[1] * b[1], b[2] + keep_rows(~b[0], b[1] * a[2])

    *_, x = lax.associative_scan(compose, (opens, keep, add))
    back = jnp.zeros_like(order).at[order].set(positions, unique_indices=True)
    return read_rows(x, back), read_rows(jnp.roll(opens, -1), back)
