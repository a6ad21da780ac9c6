"""Combining runs of equal, adjacent keys, in an order that is fixed by their positions."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import keep_rows, per_row

_BLOCK = 16
# A level of `sums` may compare this many pairs, however few the entries.
_PAIRS = 2**18


def opens(*keys: jax.Array) -> jax.Array:
    """Whether each position begins a run."""
    differs = (x[1:] != x[:-1] for x in keys)
    return jnp.pad(functools.reduce(jnp.logical_or, differs), (1, 0), constant_values=True)


def sums(keys: Sequence[jax.Array], rows: jax.Array) -> jax.Array:
    """Each row plus the later ones of its run, in at least float32. Keys are not negative.

    The sums are made within blocks, and then across them, so a long run is no slower.
    """
    is_narrow = jnp.issubdtype(rows.dtype, jnp.floating) and rows.dtype.itemsize < 4
    wide = rows.reshape(len(rows), -1).astype(np.float32 if is_narrow else rows.dtype)
    pairs = max(_BLOCK * len(rows), _PAIRS)
    return (
        _sums(jnp.stack([x.astype(keys[-1].dtype) for x in keys], 1), wide, _BLOCK, pairs)
        .astype(rows.dtype)
        .reshape(rows.shape)
    )


def _sums(keys: jax.Array, rows: jax.Array, block: int, pairs: int) -> jax.Array:
    size = len(keys)
    blocks = -(-len(keys) // block)
    padding = blocks * block - size
    keys = jnp.pad(keys, ((0, padding), (0, 0)), constant_values=-1).reshape(blocks, block, -1)
    rows = jnp.pad(rows, ((0, padding), (0, 0))).reshape(blocks, 1, block, rows.shape[1])
    places = jnp.arange(block, dtype=np.int32)[None]
    later = _equal(keys[:, :, None], keys[:, None]) & (places[:, :, None] <= places[:, None])
    within = keep_rows(later, rows).sum(2, dtype=rows.dtype)
    if blocks > 1:
        # There are fewer entries now, so larger blocks cost no more, and save launches.
        larger = min(pairs // blocks, blocks - 1)
        beyond = jnp.pad(_sums(keys[1:, 0], within[1:, 0], larger, pairs), ((0, 1), (0, 0)))
        next_keys = jnp.pad(keys[1:, :1], ((0, 1), (0, 0), (0, 0)), constant_values=-1)
        within += keep_rows(_equal(keys, next_keys), beyond[:, None])
    return within.reshape(blocks * block, rows.shape[-1])[:size]


def _equal(a: jax.Array, b: jax.Array) -> jax.Array:
    return functools.reduce(jnp.logical_and, (a[..., k] == b[..., k] for k in range(a.shape[-1])))


def before_each(opening: jax.Array, start: jax.Array, keep: jax.Array, add: jax.Array) -> jax.Array:
    """Runs `x = keep * x + add` along each run from its `start`, and gives x before each entry."""

    def compose(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # A select, not a zero factor, so that a NaN stays with its own run.
        return a[0] | b[0], a[1] * b[1], b[2] + keep_rows(~b[0], b[1] * a[2])

    first = add + keep_rows(opening, keep * start)
    *_, after = lax.associative_scan(compose, (opening, keep, first))
    return jnp.where(per_row(opening, start), start, jnp.roll(after, 1, axis=0))
