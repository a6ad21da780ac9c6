"""The public pooled lookup."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from optim_rules._backends.movement import per_row, replicate
from optim_rules._backends.operations import Bags, Source
from optim_rules._grad.bags import even_bags, pool, with_winners
from optim_rules._jax import is_empty
from optim_rules._rows.ids import as_array, checked_ids, is_stray
from optim_rules._rules.row import working_dtype

# Bags, and for traced offsets whether they are valid.
_Ragged = tuple[Bags, jax.Array | None]


@jax.numpy_dtype_promotion("standard")
def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    mode: str = "sum",
    padding_idx: int | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """Looks up bags of rows, and pools each bag into one row. An empty bag gives zeros.

    Args:
        table: the rows.
        ids: of shape `(..., bag)`, or a vector if there are `offsets`. -1 is padding: it counts for
            nothing and lists no row. So is the table's length. Any other id outside the table
            raises, or under `jit` makes its bag NaN.
        weights: like `ids`. Each scales its row before the pooling, and gets its gradient.
        offsets: where each bag starts in `ids`, from 0 and never decreasing, as in PyTorch. Under
            `jit`, where that cannot raise, offsets that break the rule give NaN.
        mode: "sum", "max", or "mean", which divides by the number of ids that are not padding.
        padding_idx: an id to treat as -1.
        out_sharding: on an Explicit mesh, that of the result, which is otherwise replicated.

    Examples:
        >>> table = jnp.array([1.0, 2.0, 4.0])
        >>> embedding_bag(table, jnp.array([[0, 2], [1, -1]]), mode="mean").tolist()
        [2.5, 2.0]
        >>> embedding_bag(table, jnp.array([0, 2, 1]), offsets=jnp.array([0, 2, 2])).tolist()
        [5.0, 0.0, 2.0]
    """
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f'mode must be "sum", "mean" or "max", got {mode!r}.')
    table = jnp.asarray(table)
    if not table.ndim or not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"table must hold rows of real floats, got {jax.typeof(table)}.")
    ids, dtype = checked_ids(ids, len(table), "ids", padding_idx), table.dtype
    if not ids.ndim or (offsets is not None and ids.ndim > 1):
        raise ValueError(f"ids must be (..., bag), or a vector with offsets; got {ids.shape}.")
    ragged = None if offsets is None else _ragged(offsets, ids.size)
    if weights is not None:
        weights = jnp.asarray(weights)
        if weights.shape != ids.shape or jnp.iscomplexobj(weights):
            raise ValueError(
                f"weights must be real, with the shape of ids, {ids.shape}; "
                f"got {jax.typeof(weights)}."
            )
        dtype = jnp.result_type(table, weights)
        weights = weights.astype(working_dtype(dtype))

    mesh = jax.typeof(table).sharding.mesh
    if mesh.size <= 1 or mesh.manual_axes:
        pooled = _in_one_pass(mode, table, ids, weights, ragged).astype(dtype)
        return pooled if out_sharding is None else jax.sharding.reshard(pooled, out_sharding)
    function: Any = functools.partial(_after_lookup, mode)
    if not mesh.explicit_axes:
        return function(table, ids, weights, ragged).astype(dtype)
    with jax.sharding.use_abstract_mesh(mesh):
        function = jax.sharding.auto_axes(function, out_sharding=out_sharding or PartitionSpec())
        return function(table, ids, weights, ragged).astype(dtype)


def _in_one_pass(
    mode: str, table: jax.Array, ids: jax.Array, weights: jax.Array | None, ragged: _Ragged | None
) -> jax.Array:
    bags, valid = ragged or (even_bags(ids.shape), None)
    shape, ids = (len(bags.bounds) - 1,) if ragged else ids.shape[:-1], replicate(ids).ravel()
    listed = (ids >= 0) & (ids < len(table))
    if weights is not None:
        bags = dataclasses.replace(bags, weights=jnp.where(listed, replicate(weights).ravel(), 0))
    if mode == "max":
        bags = with_winners(Source(lax.stop_gradient(table), ids), bags, listed)
    pooled = pool(Source(table, ids), bags)
    if mode == "mean":
        counts = pool(Source(listed.astype(pooled.dtype)), dataclasses.replace(bags, weights=None))
        pooled /= per_row(jnp.maximum(counts, 1), pooled)
    pooled += per_row(_nan_if_any(is_stray(ids, len(table)), bags), pooled).astype(pooled.dtype)
    if valid is not None:
        pooled *= jnp.where(valid, 1, jnp.nan)
    return pooled.reshape(*shape, *table.shape[1:])


def _nan_if_any(strays: jax.Array, bags: Bags) -> jax.Array:
    """For each bag, 0 or NaN."""
    marks = jnp.where(strays, np.float32("nan"), np.float32(0))
    if bags.size is None:
        return pool(Source(marks), Bags(bags.bounds, bags.owners))
    return marks.reshape(len(bags.bounds) - 1, bags.size).sum(1)


def _after_lookup(
    mode: str, table: jax.Array, ids: jax.Array, weights: jax.Array | None, ragged: _Ragged | None
) -> jax.Array:
    """On a mesh, a plain lookup and plain arithmetic leave each device with its own bags."""
    rows = table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    listed, axis = (ids >= 0) & (ids < len(table)), ids.ndim - 1
    strays = is_stray(ids, len(table))
    if ragged or is_empty(ids):  # Such a bag may lie across devices.
        places = jnp.arange(ids.size, dtype=np.int32).reshape(ids.shape)
        places = jnp.where(listed, places, jnp.where(strays, -2, -1))
        return _in_one_pass(mode, lax.collapse(rows, 0, ids.ndim), places, weights, ragged)
    rows, listed = rows.astype(working_dtype(rows.dtype)), per_row(listed, rows)
    rows = rows if weights is None else rows * jnp.where(listed, per_row(weights, rows), 0)
    if mode == "max":
        candidates = jnp.where(listed, jnp.maximum(rows, jnp.finfo(rows.dtype).min), -jnp.inf)
        winners = jnp.argmax(lax.stop_gradient(candidates), axis, keepdims=True)
        rows = jnp.where(lax.broadcasted_iota(winners.dtype, rows.shape, axis) == winners, rows, 0)
    rows += jnp.where(per_row(strays, rows), jnp.nan, 0)
    return rows.sum(axis) / (jnp.maximum(listed.sum(axis), 1) if mode == "mean" else 1)


def _ragged(offsets: Any, size: int) -> _Ragged:
    offsets = as_array(offsets)
    if offsets.ndim != 1 or not jnp.issubdtype(offsets.dtype, jnp.integer):
        got = f"{offsets.dtype}{[*offsets.shape]}"
        raise TypeError(f"offsets must be a vector of integers, got {got}.")
    is_traced = isinstance(offsets, jax.core.Tracer)
    xp: Any = jnp if is_traced else np
    starts = replicate(offsets).astype(np.int32) if is_traced else np.asarray(offsets, np.int64)
    bounds = xp.append(starts, xp.asarray(size, starts.dtype))
    valid = (bounds[0] == 0) & (xp.diff(bounds) >= 0).all()
    if not is_traced and not valid:
        raise ValueError(
            f"offsets must start at 0, never decrease, and stay within the {size} ids; "
            f"got {offsets}."
        )
    bounds = jnp.asarray(bounds, np.int32)
    opened = jnp.zeros(size, np.int32).at[bounds[1:-1]].add(1, mode="drop")
    return Bags(bounds, jnp.cumsum(opened, dtype=np.int32)), valid if is_traced else None
