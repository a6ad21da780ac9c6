"""From the gradients by a table's taps to its `RowSparse`."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.dispatch import run
from optim_rules._backends.exchange import Shares
from optim_rules._backends.operations import Bags, Entries, Source, SumRows
from optim_rules._grad.bags import weighed
from optim_rules._grad.reading import Selected, Site
from optim_rules._jax import varying_axes
from optim_rules._rows.ids import flatten_entries, group, id_dtype, split_fields
from optim_rules._rows.listing import Fetched
from optim_rules._rows.row_sparse import RowSparse, from_entries, from_shares
from optim_rules._rows.scope import gather_entries
from optim_rules._tree.nodes import Shape
from optim_rules._tree.paths import LeafPath

# Sites, each with the gradient by its tap.
Found = Sequence[tuple[Site, jax.Array]]


class _Part(NamedTuple):
    """A vector of ids, and a row for each of them or for each of their bags."""

    ids: jax.Array
    rows: jax.Array
    bags: Bags | None = None

    def entries(self, table: jax.Array) -> Entries:
        if self.bags is None:
            return Entries.stored(self.rows)
        return weighed(Source(self.rows, self.bags.owners), self.bags, table.dtype)

    def unpooled(self, table: jax.Array) -> "_Part":
        return _Part(self.ids, self.entries(table).computed()[0]) if self.bags else self


def assemble(
    tables: Sequence[Selected],
    found: Found,
    fetched: Mapping[LeafPath, Fetched],
    summed: bool,
    as_dense: Collection[LeafPath],
) -> list[RowSparse | jax.Array]:
    """Each table's gradient."""
    lookups = [[x for x in found if x[0].number == k] for k in range(len(tables))]
    spread = {k: _spread(x, lookups[k]) for k, x in enumerate(tables) if x.division and lookups[k]}
    dense = {k: _densely(x, lookups[k]) for k, x in enumerate(tables) if x.path in as_dense}
    rest = [k for k in range(len(tables)) if k not in spread and k not in dense]
    whole = (
        _whole([tables[k] for k in rest], [lookups[k] for k in rest], fetched, summed)
        if rest
        else []
    )
    gradients = spread | dense | dict(zip(rest, whole))
    return [gradients[k] for k in range(len(tables))]


def _densely(selected: Selected, found: Found) -> jax.Array:
    """A table's whole gradient, from the lookups in it."""
    part, extent = _all_lookups(selected, found)
    return run(SumRows(part.ids, part.entries(selected.array), extent))


def _spread(selected: Selected, found: Found) -> RowSparse:
    """Each device keeps the entries of its own lookups, and takes a share of the overdue rows."""
    (path, table, lagging, division, _), axes = selected, found[0][0].axes
    assert division is not None
    parts = [(site.ids, rows) for site, rows in found]
    for ids in lagging.overdue(path) if lagging else ():
        size = division.mesh.size  # Every device gets low ids and high ones, so rounds are full.
        ids = jnp.pad(ids, (0, -len(ids) % size), constant_values=-1).reshape(-1, size).T.ravel()
        parts += [(ids, jnp.zeros(ids.shape + table.shape[axes:], table.dtype))]
    ids, rows = (division.joined(x, [own.ndim - 1 for own, _ in parts]) for x in zip(*parts))
    shares = Shares(ids, rows, division, table.shape[:axes])
    return from_shares(shares, summed=True, caught_up=bool(lagging))


def _whole(
    tables: Sequence[Selected],
    lookups: Sequence[Found],
    fetched: Mapping[LeafPath, Fetched],
    summed: bool,
) -> list[RowSparse]:
    """Gradients of which any device has all the entries."""
    parts, extents = zip(*map(_all_lookups, tables, lookups))
    rest = [k for k, table in enumerate(tables) if table.path not in fetched]
    grouped = group((parts[k].ids for k in rest), (math.prod(extents[k]) for k in rest))
    gradients, groups_of = [], dict(zip(rest, grouped))
    for k, ((path, table, lagging, *_), part) in enumerate(zip(tables, parts)):
        if path in fetched:
            groups, entries = fetched[path].groups, _without_strays(table, part, fetched[path])
        else:
            groups, entries = groups_of[k], part.entries(table)
            reads = [site.after for site, _ in lookups[k]]
            # Across devices, gathering the entries has put the lookups first.
            if reads and not any(map(varying_axes, reads)):
                after = functools.reduce(jnp.logical_or, reads).astype(groups.ids.dtype)
                groups = groups._replace(ids=groups.ids + after)
        facts: Any = dict(summed=summed, caught_up=bool(lagging), fetched=fetched.get(path))
        gradients.append(from_entries(groups, entries, extents[k], **facts))
    return gradients


def _all_lookups(selected: Selected, found: Found) -> tuple[_Part, Shape]:
    """A table's lookups and overdue rows as one, and the leading axes that its ids run through."""
    path, table, lagging, *_ = selected
    overdue, own_axes = (lagging.overdue(path), lagging.axes) if lagging else ([], 1)
    axes = max([own_axes if overdue else 1, *(site.axes for site, _ in found)])
    parts = [_part(table, axes, site, rows) for site, rows in found]
    overdue = [x if own_axes == axes else split_fields(x, *table.shape[:2]) for x in overdue]
    if not parts:
        ids = jnp.zeros(0, id_dtype(len(table)))
        parts = [_Part(ids, jnp.zeros((0, *table.shape[axes:]), table.dtype))]
    part = _joined(table, parts) if len(parts) > 1 else parts[0]
    return _also_listing(table, part, *overdue) if overdue else part, table.shape[:axes]


def _also_listing(table: jax.Array, part: _Part, ids: jax.Array) -> _Part:
    """More entries, which belong to no bag, and so are zeros that need no memory."""
    if part.bags and part.bags.winners is not None:
        part = part.unpooled(table)
    bags = part.bags or Bags(None, jnp.arange(part.ids.size, dtype=np.int32))
    owners = jnp.pad(bags.owners, (0, ids.size), constant_values=-1)
    weights = jax.tree.map(lambda x: jnp.pad(x, (0, ids.size)), bags.weights)
    return _Part(jnp.concatenate([part.ids, ids]), part.rows, Bags(None, owners, weights))


def _without_strays(table: jax.Array, part: _Part, fetched: Fetched) -> Entries:
    """An id outside the table may read the nearest row, and so list it, but sends no gradient."""
    index = part.bags.owners if part.bags else jnp.arange(part.ids.shape[0], dtype=np.int32)
    index = jnp.where(part.ids == fetched.groups.ids, index, -1)
    bags = dataclasses.replace(part.bags, owners=index) if part.bags else Bags(None, index)
    return part._replace(bags=bags).entries(table)


def _part(table: jax.Array, axes: int, site: Site, rows: jax.Array) -> _Part:
    ids, bags = site.ids, site.bags
    part = _pooled(ids, rows, bags) if bags else _Part(*flatten_entries(ids, rows))
    if site.varying:
        part = part._replace(ids=part.ids + site.after.astype(part.ids.dtype))
    if site.axes < axes:
        part = _split(table, part.unpooled(table))
    # Under shard_map, jax.grad sums over the axes along which a parameter is replicated.
    for axis in sorted(varying_axes(rows) - varying_axes(table), key=str):
        ids, rows, _ = part.unpooled(table)
        part = _Part(gather_entries(ids, axis), gather_entries(rows, axis))
    return part


def _split(table: jax.Array, part: _Part) -> _Part:
    return _Part(split_fields(part.ids, *table.shape[:2]), jax.lax.collapse(part.rows, 0, 2))


def _pooled(ids: jax.Array, rows: jax.Array, bags: Bags) -> _Part:
    """Numbers the bags and entries of all the iterations of any scans as one sequence."""
    if ids.ndim == 1:
        return _Part(ids, rows, bags)
    merged = functools.partial(jax.lax.collapse, start_dimension=0, stop_dimension=ids.ndim)
    iteration = jnp.arange(math.prod(ids.shape[:-1]), dtype=np.int32).reshape(*ids.shape[:-1], 1)
    starts = bags.bounds[..., :-1] + iteration * ids.shape[-1]
    owners = bags.owners + iteration * starts.shape[-1]
    bags = Bags(starts, owners, bags.weights, bags.winners)
    return _Part(*jax.tree.map(merged, (ids, rows, bags)))


def _joined(table: jax.Array, parts: Sequence[_Part]) -> _Part:
    """Several lookups as one, in which a row that was not pooled is a bag of its own."""
    parts = [p.unpooled(table) if p.bags and p.bags.winners is not None else p for p in parts]
    ids = jnp.concatenate([part.ids for part in parts])
    if not any(part.bags for part in parts):
        return _Part(ids, jnp.concatenate([part.rows for part in parts]))
    dtype = max((part.rows.dtype for part in parts), key=lambda dtype: dtype.itemsize)
    owners, weights, start = [], [], 0
    for part_ids, rows, bags in parts:
        owners += [start + (bags.owners if bags else jnp.arange(part_ids.size, dtype=np.int32))]
        given = bags.weights if bags else None
        weights += [jnp.ones_like(part_ids, dtype) if given is None else jnp.astype(given, dtype)]
        start += rows.shape[0]
    rows = jnp.concatenate([part.rows.astype(dtype) for part in parts])
    return _Part(ids, rows, Bags(None, jnp.concatenate(owners), jnp.concatenate(weights)))
