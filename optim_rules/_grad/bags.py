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

from optim_rules._backends.dispatch import run
from optim_rules._backends.movement import per_row
from optim_rules._backends.operations import Bags, Entries, MapRows, PoolRows, Source
from optim_rules._jax import is_empty, never
from optim_rules._rules.row import working_dtype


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


def with_winners(rows: Source, bags: Bags, listed: jax.Array) -> Bags:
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
    places = (
        jnp.arange(bags.owners.shape[0], dtype=np.int32) - jnp.asarray(bags.bounds)[bags.owners]
    )
    return -places.astype(dtype)


def _candidate(weigh: Any, rows: list[jax.Array]) -> list[jax.Array]:
    (row,) = weigh(*rows[:-1])
    return [jnp.where(per_row(rows[-1], row), row, -jnp.inf)]


def _rank_if_best(weigh: Any, rows: list[jax.Array]) -> list[jax.Array]:
    *rest, listed, best, rank = rows
    (row,) = weigh(*rest)
    wins = per_row(listed, row) & ((row == best) | (row != row))
    return [jnp.where(wins, per_row(rank, row), -jnp.inf)]
