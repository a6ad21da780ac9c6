"""A group's arrays with the steps that they owe: reading their rows as they are now."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._backends.division import Division
from optim_rules._backends.exchange import Arrival, Shares, exchange
from optim_rules._backends.operations import IdGroups, Source
from optim_rules._catch_up.choice import CatchUp, Numbers, Table
from optim_rules._catch_up.flush import current_row, flushed
from optim_rules._catch_up.idle import Clock
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.planning import Kind
from optim_rules._rows.ids import group
from optim_rules._tree.paths import LeafPath

# For some members, arrays that have each listed row's current value at the entry that holds it.
Current = dict[int, jax.Array]


class Owing(NamedTuple):
    """A group's tables, each with its slots and stamps, and what they need to catch up.

    Attributes:
        spoiled: for each member, NaN if dense training would have made all its rows NaN, else 0.
    """

    tables: list[Table]
    clock: Clock
    spoiled: jax.Array

    def lagging(self, kind: Kind, tables: Sequence[int] = ()) -> Lagging:
        """With these of its tables, in this order. One may be there twice."""
        return with_tables(
            Lagging(self.clock, {}, kind.catch_up, kind.axes), [self.tables[k] for k in tables]
        )


def with_tables(lagging: Lagging, tables: Sequence[Table]) -> Lagging:
    return dataclasses.replace(
        lagging, tables={LeafPath([str(k)]): x for k, x in enumerate(tables)}
    )


def members_of(table: Table) -> list[jax.Array]:
    return [table.param, *table.slots]


def is_stale(catch_up: CatchUp, member: int) -> bool:
    """Whether its rows change while they are absent."""
    idle = catch_up.idle
    return idle.moves if member == 0 else idle.outputs[member] is not idle.inputs[member]


def needed_by_step(catch_up: CatchUp) -> list[int]:
    """The members that are fetched for a step. It brings those that only fade up to date itself."""
    return [0, *catch_up.coupled] if catch_up.idle.moves else catch_up.coupled


def fetch_members(
    lagging: Lagging, listed: Sequence[IdGroups], members: Collection[int]
) -> list[Current]:
    """Brings each distinct listed row of each table up to date, without writing the tables."""
    if not members or not listed:
        return [{} for _ in listed]

    def fetch(lagging: Lagging, rows: tuple[Numbers, Table]) -> list[jax.Array]:
        row = current_row(lagging, rows)
        return [row[k] for k in members]

    found = lagging.map_rows(fetch, dict(zip(lagging.tables, listed)), writes=False)
    return [dict(zip(members, arrays)) for arrays in found.values()]


def current_rows(
    lagging: Lagging, member: int, ids: Sequence[jax.Array], groups: Sequence[IdGroups] = ()
) -> list[Source]:
    """For each table, one member's rows at a vector of ids, whose `groups` may be known."""
    tables = lagging.tables.values()
    if not is_stale(lagging.catch_up, member):
        return [Source(members_of(x)[member], own, lagging.axes) for x, own in zip(tables, ids)]
    groups = groups or group(ids, [x.stamps.size for x in tables])
    fetched = fetch_members(lagging, groups, [member])
    return [Source(x[member], own.holder) for x, own in zip(fetched, groups)]


def rows_from_owners(
    lagging: Lagging, member: int, ids: Sequence[jax.Array], division: Division
) -> list[jax.Array]:
    """`current_rows` for spread ids, by one exchange."""

    def visit(
        lagging: Lagging, own: list[Table], _: None, arrivals: list[Arrival]
    ) -> tuple[None, list[Source]]:
        ids, groups = [x.ids for x in arrivals], [x.groups for x in arrivals]
        return None, current_rows(with_tables(lagging, own), member, ids, groups)

    tables = [*lagging.tables.values()]
    shares = [Shares(x, None, division, table.stamps.shape) for x, table in zip(ids, tables)]
    array = members_of(tables[0])[member]
    row = jax.ShapeDtypeStruct(array.shape[lagging.axes :], array.dtype)
    return exchange(visit, shares, lagging.among([]), tables, answer=row)[1]


def caught_up(owing: Owing, kind: Kind, divisions: Mapping[int, Division]) -> list[Table]:
    """The tables as dense training would hold them."""
    lagging = owing.lagging(kind, range(len(owing.tables)))
    paths = [*lagging.tables]
    by_path = flushed(lagging, {paths[k]: x for k, x in divisions.items()})
    tables = [by_path[path] for path in paths]
    if kind.may_spoil:
        members = ([*map(spoil, members_of(x), owing.spoiled)] for x in tables)
        return [Table(own[0], own[1:], x.stamps) for own, x in zip(members, tables)]
    return tables


def spoil(x: jax.Array, spoiled: jax.Array) -> jax.Array:
    return x + spoiled.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
