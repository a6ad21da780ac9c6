"""Reading rows of tables on a mesh from their owners."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.sharding import use_abstract_mesh

from optim_rules._backends.division import Division
from optim_rules._backends.exchange import Arrival, Shares, exchange
from optim_rules._backends.movement import to_mesh
from optim_rules._backends.operations import Source
from optim_rules._catch_up.tables import Lagging
from optim_rules._grad.lookups import as_lookup, row_axes
from optim_rules._grad.reading import Selected, Site, TableRef, Tap, Tapped
from optim_rules._jax import is_empty, never
from optim_rules._program.row_function import one_row
from optim_rules._tree.paths import LeafPath, Tree


def from_owners(
    selected: Selected,
    table: TableRef,
    eqn: JaxprEqn,
    operands: Sequence[jax.Array],
    tap: Tap | None,
) -> Tapped:
    """A lookup in a table that has a `division`. No device sees another's ids or rows."""
    path, array, lagging, division, is_dry = selected
    assert division is not None
    kind = eqn.primitive.name, eqn.params, array.shape
    with use_abstract_mesh(division.auto):
        lookup = as_lookup(*kind, row_axes(*kind), [to_mesh(x, division.auto) for x in operands])
    read_ids, ids, axes = division.spread(lookup.read_ids), division.spread(lookup.ids), lookup.axes
    with use_abstract_mesh(division.mesh):
        if is_dry:  # It is enough that the rows depend on the table.
            rows = division.placed(jnp.full(ids.shape + array.shape[axes:], array.sum()))
        elif tap and tap.result is not None:
            rows = tap.result
        else:
            (rows,) = _ask(division, {path: array}, lagging, {path: read_ids}, axes)
        if not is_empty(rows):  # Each device orders its own writes after its reads.
            ids += never(rows[:, *[0] * (rows.ndim - 1)]).astype(ids.dtype)
        facts: Any = table.number, axes, (rows.shape, rows.dtype), frozenset(), table.frozen
        site = dataclasses.replace(
            Site(read_ids, ids, jnp.bool_(False), None, *facts), division=division
        )
        rows = rows + tap.zeros if tap and tap.zeros is not None else rows
    with use_abstract_mesh(division.auto):
        rows = lookup.filled(division.unspread(rows, lookup.ids.shape), array.shape)
        rows = lookup.place(rows) if lookup.place else rows
        rows = functools.reduce(jnp.astype, table.casts, rows)
    wanted = eqn.outvars[0].aval.sharding  # type: ignore[attr-defined]
    return jax.sharding.reshard(rows, wanted) if wanted.mesh.explicit_axes else rows, site


def ask_together(
    tables: Sequence[Selected], sites: Sequence[Site], ids: Mapping[int, jax.Array]
) -> dict[int, jax.Array]:
    """From the spread ids of some sites, their rows. Tables that are alike share an exchange."""
    alike: dict[Any, dict[int, list[int]]] = collections.defaultdict(dict)
    for i, own in ids.items():
        (_, array, lagging, division, _), site = tables[sites[i].number], sites[i]
        kind = division, site.axes, id(lagging), own.dtype, one_row(array, site.axes)
        alike[kind].setdefault(site.number, []).append(i)
    answers: dict[int, jax.Array] = {}
    for (division, axes, *_), numbers in alike.items():
        arrays = {tables[k].path: tables[k].array for k in numbers}
        parts = [[ids[i] for i in own] for own in numbers.values()]
        joined = dict(zip(arrays, (division.joined(x, [0] * len(x)) for x in parts)))
        found = _ask(division, arrays, tables[min(numbers)].lagging, joined, axes)
        for listed, rows, part in zip(numbers.values(), found, parts):
            answers |= zip(listed, division.parted(rows, [*map(len, part)]))
    return answers


def _ask(
    division: Division,
    tables: Mapping[LeafPath, jax.Array],
    lagging: Lagging | None,
    ids: Mapping[LeafPath, jax.Array],
    axes: int,
) -> list[jax.Array]:
    """The current rows for each table's spread ids, by one exchange."""
    stale = lagging if lagging and lagging.is_stale else None

    def visit(group: Lagging | None, own: Tree, _: None, arrivals: Sequence[Arrival]) -> Tree:
        if group is None:
            return None, [Source(x, arrival.ids, axes) for x, arrival in zip(own, arrivals)]
        group = dataclasses.replace(group, tables=dict(zip(ids, own)))
        found = group.fetch({path: x.groups for path, x in zip(ids, arrivals)}).values()
        return None, [Source(x.rows[group.shown], x.groups.holder) for x in found]

    shares = [Shares(x, None, division, tables[path].shape[:axes]) for path, x in ids.items()]
    read, first = [(stale.tables if stale else tables)[path] for path in ids], tables[min(ids)]
    row = jax.ShapeDtypeStruct(first.shape[axes:], first.dtype)
    return exchange(visit, shares, stale and stale.among([]), read, answer=row)[1]
