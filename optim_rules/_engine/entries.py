"""The entries that a step adds to a table: their ids, and their rows."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import use_abstract_mesh

from optim_rules._backends.dispatch import gather
from optim_rules._backends.division import Division
from optim_rules._backends.movement import replicate, to_mesh
from optim_rules._backends.operations import Entries, Source, unchanged
from optim_rules._engine.accesses import Access, Write
from optim_rules._engine.cutting import Accumulation, Expression
from optim_rules._grad.lookups import Lookup
from optim_rules._jax import as_array
from optim_rules._program.graph import Node, Values, evaluate
from optim_rules._rows.ids import group

Part = Write | Accumulation


class Added(NamedTuple):
    """Entries. The ids are a vector, in which one outside the table is padding."""

    ids: jax.Array
    rows: Source


def lookup_of(access: Access, axes: int, known: Values, division: Division | None = None) -> Lookup:
    """With a division, it is on the `auto` mesh, and no device sees another's ids."""
    indices = [as_array(x) for x in evaluate(access.indices, known)]
    if division is None:
        here = jax.sharding.get_abstract_mesh()
        return access.lookup(axes, [replicate(to_mesh(x, here)) for x in indices])
    with use_abstract_mesh(division.auto):
        return access.lookup(axes, [to_mesh(x, division.auto) for x in indices])


def added_by(write: Write, lookup: Lookup, known: Values) -> Added:
    ids = lookup.ids.ravel()
    if write.replaces:  # The last of a row's entries wins, as in XLA's scatter on a CPU.
        (groups,) = group([ids[::-1]], [math.prod(write.access.shape[: lookup.axes])])
        ids = jnp.where(groups.opens[::-1], ids, -1)
    row = write.access.shape[lookup.axes :]
    if lookup.place is None and _repeats_rows(write.rows, len(row)):
        # The gradient of a sum over bags need not be stored for each id.
        (bags,) = _whole(evaluate(write.rows.operands, known))
        leading = bags.shape[: bags.ndim - len(row)]
        places = jnp.arange(math.prod(leading), dtype=np.int32).reshape(leading)
        axes = write.rows.params["broadcast_dimensions"][: len(leading)]
        index = lax.broadcast_in_dim(places, lookup.ids.shape, axes)
        return Added(ids, Source(bags.reshape(places.size, *row), index.ravel()))
    (rows,) = _whole(evaluate([write.rows], known))
    return Added(ids, Source(_a_row_an_id(rows, lookup, row).reshape(len(ids), *row)))


def spread_by(write: Write, lookup: Lookup, known: Values, division: Division) -> Added:
    """`added_by`, with each device keeping its own entries."""
    (rows,) = evaluate([write.rows], known)
    with use_abstract_mesh(division.auto):
        rows = to_mesh(as_array(rows), division.auto)
        rows = _a_row_an_id(rows, lookup, write.access.shape[lookup.axes :])
    return Added(division.spread(lookup.ids), Source(division.spread_rows(rows, lookup.ids.shape)))


def joined(added: Sequence[Added], division: Division | None = None) -> Added:
    """As one list, with a stored row for each id."""
    ids = [x.ids for x in added]
    rows = [x.rows.array if x.rows.index is None else gather([x.rows])[0] for x in added]
    if division is None:
        return Added(jnp.concatenate(ids), Source(jnp.concatenate(rows)))
    axes = [0] * len(added)
    return Added(division.joined(ids, axes), Source(division.joined(rows, axes)))


def entries_of(
    expression: Expression, listed: Mapping[Part | None, jax.Array], added: Mapping[Part, Added]
) -> Entries | None:
    """For each listed id, a row of each of the expression's inflows.

    Args:
        expression: its inflows each take some of the parts, and zeros for the others.
        listed: the ids of each part, in order. Those under None belong to none.
        added: the entries of the parts that the expression takes. An id of theirs that differs from
            the listed one was outside the table, where a lookup may clamp but its gradient is lost.
    """
    sources = []
    for inflow in expression.inflows.values():
        own = {part: added[part].rows for part in listed if part and part in inflow.parts}
        if inflow.is_mask:
            own = {part: Source(jnp.ones(len(listed[part]), np.float32)) for part in own}
        starts = dict(zip(own, itertools.accumulate([0, *(len(x.array) for x in own.values())])))
        indices = []
        for part, ids in listed.items():
            if part is None or part not in own:
                indices.append(jnp.full(len(ids), -1, np.int32))
                continue
            index = own[part].index
            index = jnp.arange(len(ids), dtype=np.int32) if index is None else index
            indices.append(jnp.where(added[part].ids == ids, index + starts[part], -1))
        array = jnp.concatenate([x.array for x in own.values()])
        sources.append(Source(array, jnp.concatenate(indices)))
    return Entries.of(unchanged, *sources) if sources else None


def _repeats_rows(node: Node, rank: int) -> bool:
    """Whether it is a broadcast that leaves the last `rank` axes as they are."""
    if node.op != "broadcast_in_dim" or len(node.operands[0].shape) < rank:
        return False
    shape, axes = node.operands[0].shape, node.params["broadcast_dimensions"]
    first = len(shape) - rank
    is_last = tuple(axes[first:]) == tuple(range(len(node.shape) - rank, len(node.shape)))
    is_leading = all(axis < len(node.shape) - rank for axis in axes[:first])
    return is_last and is_leading and shape[first:] == node.shape[len(node.shape) - rank :]


def _a_row_an_id(updates: jax.Array, lookup: Lookup, row: tuple[int, ...]) -> jax.Array:
    """From what a scatter is given, whole rows."""
    if lookup.place is None:
        return updates
    rows = jax.ShapeDtypeStruct(lookup.ids.shape + row, updates.dtype)
    return jax.linear_transpose(lookup.place, rows)(updates)[0]


def _whole(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    here = jax.sharding.get_abstract_mesh()
    return [replicate(to_mesh(as_array(x), here)) for x in arrays]
