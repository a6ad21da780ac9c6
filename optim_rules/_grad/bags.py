"""Pooled lookups, with no array of a row for each id in either direction."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from optim_rules._backends.dispatch import run
from optim_rules._backends.movement import per_row, replicate
from optim_rules._backends.operations import Bags, Entries, MapRows, PoolRows, Source
from optim_rules._jax import is_empty, never
from optim_rules._rows.ids import as_array, checked_ids
from optim_rules._rules.row import working_dtype


@jax.numpy_dtype_promotion("standard")
def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    mode: str = "sum",
    padding_idx: int | None = None,
) -> jax.Array:
    """Looks up bags of rows, and pools each bag into one row. An empty bag gives zeros.

    Args:
        table: the rows.
        ids: of shape `(..., bag)`, or a vector if there are `offsets`. -1 is padding: it counts for
            nothing and lists no row. Other ids follow the rules of `RowSparse.from_rows`.
        weights: like `ids`. Each scales its row before the pooling, and gets its gradient.
        offsets: where each bag starts in `ids`, from 0 and never decreasing, as in PyTorch. Under
            `jit`, where that cannot raise, offsets that break the rule give NaN.
        mode: "sum", "max", or "mean", which divides by the number of ids that are not padding.
        padding_idx: an id to treat as -1.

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
    ids = replicate(checked_ids(ids, len(table), "ids", padding_idx))
    if not ids.ndim or (offsets is not None and ids.ndim > 1):
        raise ValueError(f"ids must be (..., bag), or a vector with offsets; got {ids.shape}.")
    bags, valid = (even_bags(ids.shape), None) if offsets is None else _ragged(offsets, ids.size)
    shape = (*(ids.shape[:-1] if offsets is None else np.shape(offsets)), *table.shape[1:])
    listed, dtype = ((ids >= 0) & (ids < len(table))).ravel(), table.dtype
    if weights is not None:
        weights = jnp.asarray(weights)
        if weights.shape != ids.shape or jnp.iscomplexobj(weights):
            raise ValueError(
                f"weights must be real, with the shape of ids, {ids.shape}; "
                f"got {jax.typeof(weights)}."
            )
        dtype = jnp.result_type(table, weights)
        weights = jnp.where(listed, replicate(weights).ravel(), 0).astype(working_dtype(dtype))
        bags = dataclasses.replace(bags, weights=weights)
    if mode == "max":
        bags = _with_winners(Source(lax.stop_gradient(table), ids.ravel()), bags, listed)
    pooled = pool(Source(table, ids.ravel()), bags)
    if mode == "mean":
        counts = pool(Source(listed.astype(pooled.dtype)), dataclasses.replace(bags, weights=None))
        pooled /= per_row(jnp.maximum(counts, 1), pooled)
    if valid is not None:
        pooled *= jnp.where(valid, 1, jnp.nan)
    return pooled.astype(dtype).reshape(shape)


def even_bags(shape: tuple[int, ...]) -> Bags:
    """For ids of shape `(..., bag)`."""
    count, size = math.prod(shape[:-1]), shape[-1]
    owners = lax.broadcasted_iota(np.int32, (count, size), 0).ravel()
    return Bags(jnp.arange(count + 1, dtype=np.int32) * size, owners, size=size)


def pool(rows: Source, bags: Bags) -> jax.Array:
    """Each bag's weighted sum, in at least float32."""
    return run(pooling(rows, bags))


def pooling(rows: Source, bags: Bags) -> PoolRows:
    return PoolRows(weighed(rows, bags, pooled_dtype(rows, bags)), bags)


def pooled_dtype(rows: Source, bags: Bags) -> Any:
    return working_dtype(rows.array.dtype, *(x.dtype for x in jax.tree.leaves(bags.weights)))


def weighed(rows: Source, bags: Bags, dtype: Any) -> Entries:
    """What each entry adds to its bag. From the bags' cotangents, it gives the rows' gradients."""
    sources = [rows]
    if bags.weights is not None:
        sources += [Source(bags.weights)]
    if bags.winners is not None:
        sources += [Source(bags.winners, bags.owners), Source(_ranks(bags, bags.winners.dtype))]
    return Entries.of(_weighing(np.dtype(dtype), bags.casts), *sources)


@functools.cache
def _weighing(dtype: Any, casts: tuple[Any, ...]) -> Any:
    @jax.numpy_dtype_promotion("standard")
    def weigh(_: None, rows: list[jax.Array]) -> list[jax.Array]:
        row, *rest = rows
        row = functools.reduce(jnp.astype, casts, row)
        if len(rest) % 2:
            row = row * per_row(rest.pop(0), row)
        if rest:
            winners, rank = rest
            row = jnp.where(winners == per_row(rank, winners), row, 0)
        return [row.astype(dtype)]

    return weigh


def pool_with_tap(rows: Source, bags: Bags, tap: jax.Array) -> jax.Array:
    """`pool(rows, bags) + tap`, to be differentiated by the tap and the weights only."""
    if bags.weights is None:
        return pool(rows, bags) + tap
    return _tapped(rows, dataclasses.replace(bags, weights=None), bags.weights, tap)


@jax.custom_vjp
def _tapped(rows: Source, bags: Bags, weights: jax.Array, tap: jax.Array) -> jax.Array:
    return pool(rows, dataclasses.replace(bags, weights=weights)) + tap


def _forward(*arguments: Any) -> tuple[jax.Array, Any]:
    rows, bags, weights, tap = jax.custom_derivatives.custom_vjp_primal_tree_values(arguments)
    pooled = pool(rows, dataclasses.replace(bags, weights=weights)) + tap
    return pooled, (rows, bags) if arguments[2].perturbed else None


def _backward(saved: Any, cotangent: Any) -> tuple[Any, ...]:
    if saved is None or isinstance(cotangent, SymbolicZero):
        return None, None, None, cotangent
    rows, bags = saved
    weigh = weighed(rows, bags, cotangent.dtype)
    sources = Source(cotangent, bags.owners), *weigh.sources
    (by_weights,) = run(MapRows(Entries.of(_dot, *sources, shared=weigh.function)))
    if not is_empty(by_weights):  # This reads the table, so the table's update must come after it.
        cotangent = jnp.where(never(by_weights[0]), 0, cotangent)
    return None, None, by_weights, cotangent


_tapped.defvjp(_forward, _backward, symbolic_zeros=True)


def _dot(weigh: Any, rows: list[jax.Array]) -> list[jax.Array]:
    product = rows[0] * weigh(*rows[1:])[0]
    return [product.sum(tuple(range(1, product.ndim)))]


def _with_winners(rows: Source, bags: Bags, listed: jax.Array) -> Bags:
    """Finds, for each element of each bag, the first entry that holds its maximum."""
    bags, given = lax.stop_gradient(bags), bags
    weigh, dtype = weighed(rows, bags, pooled_dtype(rows, bags)), pooled_dtype(rows, bags)
    sources = *weigh.sources, Source(listed)
    best = run(PoolRows(Entries.of(_candidate, *sources, shared=weigh.function), bags, True))
    sources += Source(best, bags.owners), Source(_ranks(bags, dtype))
    winners = run(PoolRows(Entries.of(_rank_if_best, *sources, shared=weigh.function), bags, True))
    return dataclasses.replace(given, winners=winners)


def _ranks(bags: Bags, dtype: Any) -> jax.Array:
    """Minus each entry's place in its bag."""
    places = jnp.arange(bags.owners.shape[0], dtype=np.int32) - bags.bounds[bags.owners]
    return -places.astype(dtype)


def _candidate(weigh: Any, rows: list[jax.Array]) -> list[jax.Array]:
    (row,) = weigh(*rows[:-1])
    return [jnp.where(per_row(rows[-1], row), row, -jnp.inf)]


def _rank_if_best(weigh: Any, rows: list[jax.Array]) -> list[jax.Array]:
    *rest, listed, best, rank = rows
    (row,) = weigh(*rest)
    wins = per_row(listed, row) & ((row == best) | (row != row))
    return [jnp.where(wins, per_row(rank, row), -jnp.inf)]


def _ragged(offsets: Any, size: int) -> tuple[Bags, jax.Array | None]:
    """The bags, and for traced offsets whether they are valid."""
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
