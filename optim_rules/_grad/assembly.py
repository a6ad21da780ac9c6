"""From the gradients by a table's taps to its `RowSparse`."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.operations import Bags, Entries, Source
from optim_rules._backends.xla import compute
from optim_rules._compat import varying_axes
from optim_rules._grad.bags import weighed
from optim_rules._grad.taps import Selected, Site
from optim_rules._rows.ids import flatten_entries, id_dtype, split_fields
from optim_rules._rows.row_sparse import RowSparse, RowsRead, from_entries
from optim_rules._rows.scope import gather_entries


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
        return _Part(self.ids, compute(self.entries(table))[0]) if self.bags else self


def assemble(
    selected: Selected, found: Sequence[tuple[Site, jax.Array]], summed: bool
) -> RowSparse:
    table, overdue = selected.array, selected.current and selected.current.overdue
    axes = max([1, *(site.axes for site, _ in found), *(overdue or ())[1:]])
    parts = [_part(table, axes, site, rows) for site, rows in found]
    if overdue:
        ids, own_axes = overdue
        part = _Part(ids, jnp.zeros(ids.shape + table.shape[own_axes:], table.dtype))
        parts.append(part if own_axes == axes else _split(table, part))
    empty = _Part(jnp.zeros(0, id_dtype(len(table))), jnp.zeros((0, *table.shape[1:]), table.dtype))
    part = _joined(table, parts) if len(parts) > 1 else parts[0] if parts else empty
    reads = [site.after for site, _ in found]
    rows = found[0][0].read if found and len(parts) == 1 else None
    return from_entries(
        part.ids,
        part.entries(table),
        table.shape[:axes],
        summed=summed,
        caught_up=selected.current is not None,
        read=RowsRead(rows, table, selected.current.stamps) if rows and selected.current else None,
        # Across devices, gathering the entries has put the lookups first.
        after=functools.reduce(jnp.logical_or, reads)
        if reads and not any(map(varying_axes, reads))
        else None,
    )


def _part(table: jax.Array, axes: int, site: Site, rows: jax.Array) -> _Part:
    part = (
        _pooled(site.ids, rows, site.bags) if site.bags else _Part(*flatten_entries(site.ids, rows))
    )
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
    return _Part(
        *jax.tree.map(merged, (ids, rows, Bags(starts, owners, bags.weights, bags.winners)))
    )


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
