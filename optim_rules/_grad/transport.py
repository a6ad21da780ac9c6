"""Carrying sparse gradients across jit boundaries, micro-batches and devices."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import TypeGuard

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends.exchange import Shares
from optim_rules._backends.operations import Take
from optim_rules._backends.sources import Entries
from optim_rules._jax import STATIC, manual_axes, pytree
from optim_rules._rows import row_sparse
from optim_rules._rows.ids import checked_ids, flatten_entries
from optim_rules._rows.row_sparse import RowSparse, listed_like, listing_of, with_values
from optim_rules._rows.scope import gather_entries
from optim_rules._rules.row import working_dtype
from optim_rules._tree.checks import check_shape, leaves_like
from optim_rules._tree.nodes import map_instances, shape_of
from optim_rules._tree.paths import Tree, by_path, flatten, replace_by_path

_Leaf = jax.Array | RowSparse


@pytree
class Packed:
    """A `RowSparse` in transit, with its ids as an array. `ones` shows if it was summed."""

    indices: jax.Array
    values: jax.Array
    ones: jax.Array
    extent: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    summed: bool = dataclasses.field(metadata=STATIC)


def pack(tree: Tree) -> Tree:
    """Makes a tree with `RowSparse` leaves fit to enter or leave `jit`, `scan` or `shard_map`.

    A packed tree is for transport only: `unpack` it before any arithmetic. One that
    `jax.lax.psum` has summed, ids and all, unpacks to NaN.

    Examples:
        >>> produce = jax.jit(lambda i: pack(RowSparse.from_rows(i, jnp.ones(2), 3)))
        >>> consume = jax.jit(lambda packed: unpack(packed).todense())
        >>> consume(produce(jnp.array([2, 0]))).tolist()
        [1.0, 0.0, 1.0]
    """

    def one(rows: RowSparse) -> Packed:
        listing = listing_of(rows)
        ones = jnp.ones_like(listing.ids)
        return Packed(listing.ids, rows.values, ones, listing.extent, listing.summed)

    return map_instances(RowSparse, one, tree)


def unpack(tree: Tree) -> Tree:
    """Undoes `pack`. Leaves that were stacked or concatenated meanwhile come back as their sum."""

    def one(packed: Packed) -> RowSparse:
        intact = jnp.all(packed.ones == 1)
        ids = checked_ids(jnp.where(intact, packed.indices, 0), math.prod(packed.extent))
        ids, values = flatten_entries(ids, jnp.where(intact, packed.values, jnp.nan))
        return row_sparse.from_entries(
            ids, Entries.stored(values), packed.extent, summed=packed.summed
        )

    return map_instances(Packed | RowSparse, lambda x: x if _is_sparse(x) else one(x), tree)


def add(a: Tree, b: Tree) -> Tree:
    """Adds two gradient trees. The sum of two sparse leaves lists the rows of both.

    Examples:
        >>> a, b = (RowSparse.from_rows([i], [1.0], 3) for i in (0, 2))
        >>> add({"t": a}, {"t": b})["t"].todense().tolist()
        [1.0, 0.0, 1.0]
    """
    paths, leaves, structure = flatten(a)
    for i, other in enumerate(leaves_like(a, "a", b, "b")):
        if leaves[i] is not None or other is not None:
            check_shape(paths[i], "leaf of b", other, "leaf of a", shape_of(leaves[i]))
            leaves[i] = leaves[i] + other
    return structure.unflatten(leaves)


def accumulate(function: Callable[[Tree], Tree], microbatches: Tree) -> Tree:
    """Sums `function(microbatch)` over the leading axis, one micro-batch at a time.

    Dense results are added as they come; sparse ones cost their rows. `function` must be pure:
    for an NNX model with changing state, loop in Python with `add`.

    Examples:
        >>> gradient = lambda ids: sparse.grad(lambda p: p["t"][ids].sum(), "t")({"t": jnp.ones(3)})
        >>> accumulate(gradient, jnp.array([[0, 2], [2, 2]]))["t"].todense().tolist()
        [1.0, 0.0, 3.0]
    """

    def split(microbatch: Tree) -> tuple[Tree, Tree]:
        result = unpack(function(microbatch))
        rows = {path: _for_stacking(x) for path, x in by_path(result).items() if _is_sparse(x)}
        return map_instances(RowSparse, lambda _: None, result), rows

    total, rows = summed_in_turn(lambda _, x: (None, *split(x)), None, microbatches)[1:]
    return replace_by_path(total, {path: _sum_of(*x) for path, x in rows.items()})


def summed_in_turn(
    function: Callable[[Tree, Tree], tuple[Tree, Tree, Tree]], state: Tree, microbatches: Tree
) -> tuple[Tree, Tree, Tree]:
    """`function(state, microbatch)` gives a new state, arrays to sum, and arrays to stack."""

    def body(carry: tuple[Tree, Tree], microbatch: Tree) -> tuple[tuple[Tree, Tree], Tree]:
        state, parts, stacked = function(carry[0], microbatch)
        total = jax.tree.map(lambda x, part: x + part.astype(x.dtype), carry[1], parts)
        return (state, total), stacked

    _, types, _ = jax.eval_shape(function, state, jax.tree.map(lambda x: x[0], microbatches))
    (state, total), stacked = lax.scan(
        body, (state, jax.tree.map(_zero_total, types)), microbatches
    )
    return state, jax.tree.map(lambda x, like: x.astype(like.dtype), total, types), stacked


def _zero_total(like: jax.ShapeDtypeStruct) -> jax.Array:
    """A 16-bit sum would stop growing after a few hundred terms."""
    is_float = jnp.issubdtype(like.dtype, jnp.floating)
    return jnp.zeros_like(like, working_dtype(like.dtype) if is_float else None)


def _for_stacking(rows: RowSparse) -> tuple[Packed, Shares | None]:
    """Of the two, `jit` drops the one that is not used."""
    shares = row_sparse.recipe_of(rows).shares
    return pack(rows), shares if shares and shares.take is Take.SUM else None


def _sum_of(packed: Packed, shares: Shares | None) -> RowSparse:
    if shares is None or shares.rows is None:
        return unpack(packed)
    ids, rows = (shares.division.joined([x], 1) for x in (shares.ids, shares.rows))
    shares = dataclasses.replace(shares, ids=ids, rows=rows)
    return row_sparse.from_shares(shares, summed=packed.summed)


def psum(tree: Tree, axis_name: Hashable) -> Tree:
    """`jax.lax.psum` for trees with sparse leaves, under `shard_map`, `pmap` or a named `vmap`.

    Every device gets the rows of all devices. No table crosses the network.
    """

    def one(x: _Leaf) -> _Leaf:
        if not isinstance(x, RowSparse):
            return lax.psum(x, axis_name)
        for axis in axis_name if isinstance(axis_name, tuple) else (axis_name,):
            listing = listing_of(x)
            if axis in manual_axes() - listing.local_axes:
                x = with_values(x, lax.psum(x.values, axis))
                continue
            listing = dataclasses.replace(listing, local_axes=listing.local_axes - {axis})
            x = listed_like(listing, *(gather_entries(a, axis) for a in (listing.ids, x.values)))
        return x

    return jax.tree.map(one, tree, is_leaf=_is_sparse)


def pmean(tree: Tree, axis_name: Hashable) -> Tree:
    """`psum` divided by the size of the axis."""
    size = lax.axis_size(axis_name)

    def divided(x: _Leaf) -> _Leaf:
        return with_values(x, x.values / size) if isinstance(x, RowSparse) else x / size

    return jax.tree.map(divided, psum(tree, axis_name), is_leaf=_is_sparse)


def _is_sparse(x: object) -> TypeGuard[RowSparse]:
    return isinstance(x, RowSparse)
