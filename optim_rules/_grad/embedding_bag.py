"""The public pooled lookup."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from optim_rules._backends.dispatch import run
from optim_rules._backends.movement import per_row, replicate
from optim_rules._backends.operations import Bags, PoolRows
from optim_rules._backends.sources import Entries
from optim_rules._rows.ids import as_array, checked_ids, is_stray
from optim_rules._rules.row import working_dtype


class _Ragged(NamedTuple):
    """Bags of several sizes. `factor` is NaN if traced offsets break the rule, and otherwise 1."""

    bags: Bags
    factor: jax.Array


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
    ids = checked_ids(ids, len(table), "ids", padding_idx)
    dtype = table.dtype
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
    function = functools.partial(_pooled, mode)
    if not mesh.explicit_axes:
        return function(table, ids, weights, ragged).astype(dtype)
    with jax.sharding.use_abstract_mesh(mesh):
        function = jax.sharding.auto_axes(function, out_sharding=out_sharding or PartitionSpec())
        return function(table, ids, weights, ragged).astype(dtype)


def _pooled(
    mode: str, table: jax.Array, ids: jax.Array, weights: jax.Array | None, ragged: _Ragged | None
) -> jax.Array:
    """A plain lookup and plain arithmetic, which the engine runs as one kernel."""
    axis = ids.ndim - 1
    listed = (ids >= 0) & (ids < len(table))

    def pool(x: jax.Array, maximum: bool = False) -> jax.Array:
        if ragged:
            return run(PoolRows(Entries.stored(x), ragged.bags, maximum))
        return x.max(axis, initial=-jnp.inf) if maximum else x.sum(axis)

    def for_each_id(pooled: jax.Array) -> jax.Array:
        return pooled[ragged.bags.owners] if ragged else jnp.expand_dims(pooled, axis)

    def look_up(table: jax.Array, weights: jax.Array | None) -> jax.Array:
        rows = table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        rows = rows.astype(working_dtype(rows.dtype))
        return rows if weights is None else rows * per_row(jnp.where(listed, weights, 0), rows)

    # The backward pass looks the rows up again, so that no loop keeps a row for each id.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def total(table: jax.Array, weights: jax.Array | None, winners: jax.Array | None) -> jax.Array:
        rows = look_up(table, weights)
        if winners is not None:
            rows = jnp.where(for_each_id(winners) == per_row(ranks, rows), rows, 0)
        return pool(rows)

    winners = None
    if mode == "max":  # Each element comes from the first entry that has its maximum, or NaN.
        rows = look_up(*lax.stop_gradient((table, weights)))
        limits = jnp.finfo(rows.dtype)
        sizes = jnp.where(
            rows != rows, jnp.inf, jnp.minimum(jnp.maximum(rows, limits.min), limits.max)
        )
        sizes = jnp.where(per_row(listed, rows), sizes, -jnp.inf)
        places = lax.broadcasted_iota(np.int32, ids.shape, axis)
        ranks = (for_each_id(ragged.bags.bounds) - places if ragged else -places).astype(rows.dtype)
        is_best = sizes == for_each_id(pool(sizes, maximum=True))
        winners = pool(jnp.where(is_best, per_row(ranks, rows), -jnp.inf), maximum=True)
    pooled = total(table, weights, winners)
    if mode == "mean":
        pooled /= per_row(jnp.maximum(pool(listed.astype(pooled.dtype)), 1), pooled)
    strays = jnp.where(is_stray(ids, len(table)), np.float32("nan"), np.float32(0))
    pooled += per_row(pool(strays), pooled)
    return pooled * ragged.factor if ragged else pooled


def _ragged(offsets: ArrayLike, size: int) -> _Ragged:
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
    return _Ragged(Bags(bounds, jnp.cumsum(opened, dtype=np.int32)), jnp.where(valid, 1, jnp.nan))
