"""The entries that a step adds to a table: their ids, and their rows."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import use_abstract_mesh

from optim_rules._backends.dispatch import run
from optim_rules._backends.division import Division
from optim_rules._backends.movement import replicate, to_mesh
from optim_rules._backends.operations import MapRows
from optim_rules._backends.sources import Entries, Source, row_types, unchanged
from optim_rules._engine.accesses import Access, Write
from optim_rules._engine.expressions import Accumulation, Expression
from optim_rules._engine.fusing import Fusion, Place, can_fuse, is_plain_gather, stored_sources
from optim_rules._engine.lookups import Lookup
from optim_rules._jax import as_array, vary, varying_axes
from optim_rules._program.folding import constant, fold, number_of
from optim_rules._program.graph import Node, Values, evaluate
from optim_rules._program.row_function import trace_rows
from optim_rules._rows.ids import group, joined_ids

Part = Write | Accumulation


class Added(NamedTuple):
    """Entries. The ids are a vector, in which one outside the table is padding.

    Where all their sources give zeros, so do the `entries`.
    """

    ids: jax.Array
    entries: Entries

    @property
    def rows(self) -> jax.Array:
        """A stored row for each id."""
        entries = self.entries
        return entries.sources[0].array if entries.is_stored else run(MapRows(entries))[0]


def lookup_of(access: Access, axes: int, known: Values, division: Division | None = None) -> Lookup:
    """Evaluates an access's ids. With a division, no device sees another's."""
    indices = [as_array(x) for x in evaluate(access.indices, known)]
    if division is None:
        return access.lookup(axes, [*map(_whole, indices)])
    with use_abstract_mesh(division.auto):
        return access.lookup(axes, [to_mesh(x, division.auto) for x in indices])


def ids_of(write: Write, lookup: Lookup, known: Values, division: Division | None) -> jax.Array:
    """The vector of ids whose rows a write changes. With a division it is spread."""
    ids = division.spread(lookup.ids) if division else lookup.ids.ravel()
    for switch, branch in write.conditions:
        ids = jnp.where(evaluate([switch], known)[0] == branch, ids, -1)
    if write.replaces:  # The last of a row's entries wins, as in XLA's scatter on a CPU.
        (groups,) = group([ids[::-1]], [math.prod(write.access.shape[: lookup.axes])])
        ids = jnp.where(groups.opens[::-1], ids, -1)
    return ids


def rows_of(write: Write, lookup: Lookup, known: Values, by_row: Collection[Node]) -> Entries:
    """A row for each of `ids_of`. A bag's gradient need not be stored for each of its ids."""

    def is_gathered(node: Node) -> bool:
        # Entries' sources are joined, stacked and returned, so none may be a whole frozen table.
        return is_plain_gather(node, by_row) and node.operands[0].size <= node.size

    row = write.access.shape[lookup.axes :]
    rank = len(write.rows.shape)
    is_vectors = lookup.place is None and len(row) == 1 and can_fuse(write.rows)
    # To read several arrays of its size would cost more than to store it.
    if is_vectors and stored_sources(write.rows, is_gathered) <= 1:
        fusion = Fusion(Place(write.rows, rank - 1), is_gathered)
        zeros = {x: constant(x.aval, 0) for x in fusion.leaves.values()}
        saves_memory = fusion.gathers or any(
            x[0].node.size < write.rows.size for x in fusion.leaves
        )
        if saves_memory and number_of(*fold([fusion.output], zeros)) == 0:
            return fusion.entries(fusion.output, range(rank), known, {})
    rows = _a_row_an_id(_whole(*evaluate([write.rows], known)), lookup, row)
    return Entries.stored(rows.reshape(lookup.ids.size, *row))


def spread_rows_of(write: Write, lookup: Lookup, known: Values, division: Division) -> Entries:
    """`rows_of`, with each device keeping its own."""
    (rows,) = evaluate([write.rows], known)
    with use_abstract_mesh(division.auto):
        rows = to_mesh(as_array(rows), division.auto)
        rows = _a_row_an_id(rows, lookup, write.access.shape[lookup.axes :])
    return Entries.stored(division.spread_rows(rows, lookup.ids.shape))


def joined(added: Sequence[Added], division: Division | None = None) -> Added:
    """Several lists of entries as one."""
    ids = [x.ids for x in added]
    if division is None:
        return Added(jnp.concatenate(ids), concatenated([x.entries for x in added]))
    return Added(division.joined(ids), Entries.stored(division.joined([x.rows for x in added])))


def unstacked(added: Added, division: Division | None) -> Added:
    """One list from those of all the turns of a loop."""
    if division:
        ids, rows = (division.joined([x], 1) for x in jax.tree.leaves(added))
        return Added(ids, Entries.stored(rows))

    def merged(source: Source) -> Source:
        turns, length = source.array.shape[:2]
        index = source.index
        if index is not None:
            starts = jnp.arange(turns, dtype=index.dtype)[:, None] * length
            index = jnp.where((index >= 0) & (index < length), index + starts, -1).ravel()
        return Source(lax.collapse(source.array, 0, 2), index)

    sources = tuple(map(merged, added.entries.sources))
    return Added(added.ids.ravel(), added.entries._replace(sources=sources))


def entries_of(
    expression: Expression, listed: Mapping[Part | None, jax.Array], added: Mapping[Part, Added]
) -> Entries | None:
    """For each listed id, a row of each of the expression's inflows.

    Args:
        expression: its inflows each take some of the parts, and zeros for the others.
        listed: the ids of each part, in order. Those under None belong to none.
        added: the entries of the parts that the expression takes. An id of -1 may be listed
            as another, since a lookup may clamp it though its gradient is lost.
    """
    inflows = []
    for inflow in expression.inflows.values():
        parts: list[Entries | int] = []
        for part, ids in listed.items():
            if part is None or part not in inflow.parts:
                parts.append(len(ids))
                continue
            own_ids, entries = added[part]
            if inflow.is_mask:
                entries = Entries.stored(jnp.ones(len(ids), np.float32))
            if own_ids is not ids:
                entries = entries.reindexed(functools.partial(_only, own_ids >= 0))
            parts.append(entries)
        inflows.append(concatenated(parts))
    if len(inflows) > 1:
        return Entries.composed(trace_rows(unchanged, None, row_types(inflows)), inflows)
    return inflows[0] if inflows else None


def _only(is_kept: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.where(is_kept, index, -1)


def concatenated(parts: Sequence[Entries | int]) -> Entries:
    """Joins rows end to end. An integer stands for so many rows of zeros."""
    functions = [x.function for x in parts if isinstance(x, Entries)]
    if len({(x.program, *map(id, x.scalars)) for x in functions}) > 1:
        parts = [_plain(x) if isinstance(x, Entries) else x for x in parts]
    first = next(x for x in parts if isinstance(x, Entries))
    if len(parts) == 1:
        return first
    sources = []
    for k in range(len(first.sources)):
        arrays: list[jax.Array] = []
        indices = []
        rows = []
        for part in parts:
            start = sum(map(len, arrays))
            if isinstance(part, int):
                indices.append(jnp.full(part, -1, np.int32))
            else:
                indices.append(part.sources[k].positions)
                arrays.append(part.sources[k].array)
            rows.append(range(start, sum(map(len, arrays))))
        sources.append(Source(jnp.concatenate(arrays), joined_ids(indices, rows)))
    return first._replace(sources=tuple(sources))


def _plain(entries: Entries) -> Entries:
    """The same rows, from one source and with no arithmetic."""
    return entries if entries.is_plain else Entries.stored(*run(MapRows(entries)))


def _a_row_an_id(updates: jax.Array, lookup: Lookup, row: tuple[int, ...]) -> jax.Array:
    """Pads what a scatter writes to a whole row for each id."""
    if lookup.place is None:
        return updates
    rows = vary(jnp.zeros(lookup.ids.shape + row, updates.dtype), varying_axes(updates))
    return jax.linear_transpose(lookup.place, rows)(updates)[0]


def _whole(x: jax.Array) -> jax.Array:
    return replicate(to_mesh(as_array(x), jax.sharding.get_abstract_mesh()))
