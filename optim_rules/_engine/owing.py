"""A group's arrays with the steps that they owe: reading their current rows, and writing."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends.dispatch import run_all
from optim_rules._backends.division import Division
from optim_rules._backends.exchange import Arrival, Shares, alike, exchange
from optim_rules._backends.movement import write_rows
from optim_rules._backends.operations import Entries, IdGroups, Source, StepRows, Take
from optim_rules._catch_up.choice import CatchUp, Numbers, Table
from optim_rules._catch_up.flush import current_row, flushed
from optim_rules._catch_up.idle import Clock
from optim_rules._catch_up.tables import Lagging, stamped
from optim_rules._engine.planning import Kind
from optim_rules._jax import pytree
from optim_rules._program.row_function import RowFunction, RowType, one_row, trace_rows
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


class ListedRows(NamedTuple):
    """What a step on one device needs for one table."""

    groups: IdGroups
    entries: Entries | None
    fetched: Current


@pytree
class Commit:
    """The writes of one step, worked out but not yet made.

    Attributes:
        lagging: the group before the step, without its tables.
        later: the time after it.
        step: from a row's inflows and current members to its new members.
        work: for each table, what to step. None if the step lists no row of it.
    """

    lagging: Lagging
    later: jax.Array
    step: RowFunction
    work: list[ListedRows | Shares | None]

    def apply(self, tables: list[Table]) -> list[Table]:
        new = list(tables)
        local = {k: x for k, x in enumerate(self.work) if isinstance(x, ListedRows)}
        shares = [x if isinstance(x, Shares) else None for x in self.work]
        shared = dataclasses.replace(self, work=[])
        stepped = dict(
            zip(local, shared._on_one_device([tables[k] for k in local], [*local.values()]))
        )
        for positions in alike(shares):
            if own := [x for k in positions if (x := shares[k])]:
                written, _ = exchange(_visit, own, shared, None, [tables[k] for k in positions])
                stepped |= zip(positions, written)
        return [stepped.get(k, table) for k, table in enumerate(new)]

    def _on_one_device(self, tables: list[Table], work: list[ListedRows]) -> list[Table]:
        if not work:
            return []
        axes, first = self.lagging.axes, work[0]
        taken = (
            [RowType(x.shape, x.dtype) for x in first.entries.function.results]
            if first.entries
            else []
        )
        stored = jax.tree.map(lambda x: one_row(x, axes), tables[0])
        function = trace_rows(_step, self, (taken, jax.tree.map(one_row, first.fetched), stored))
        operations = (
            StepRows(
                function,
                own.groups,
                own.entries,
                sources=tuple(map(Source, jax.tree.leaves(own.fetched))),
                tables=tuple(jax.tree.leaves(table)),
                take=Take.SUM if own.entries else Take.FIRST,
                axes=axes,
            )
            for table, own in zip(tables, work)
        )
        return [Table(new[0], new[1:-1], new[-1]) for _, new in run_all(operations)]


def _visit(
    commit: Commit, _: None, tables: list[Table], arrivals: list[Arrival]
) -> tuple[list[Table], list[Source]]:
    """An owner fetches its rows again, which costs less than keeping them."""
    lagging = with_tables(commit.lagging, tables)
    groups = [x.groups for x in arrivals]
    fetched = fetch_members(lagging, groups, needed_by_step(lagging.catch_up))
    entries = (Entries.stored(x.rows) for x in arrivals if x.rows is not None)
    return commit._on_one_device(tables, [*map(ListedRows, groups, entries, fetched)]), []


def _step(commit: Commit, rows: tuple[list[jax.Array], Current, Table]) -> list[jax.Array]:
    inflows, fetched, row = rows
    lagging = commit.lagging
    members = [row.param, *lagging.catch_up.faded(lagging.clock, row.stamps, row.slots)]
    new = commit.step(*inflows, *(fetched.get(k, x) for k, x in enumerate(members)))
    return [
        *(x.reshape(old.shape) for x, old in zip(new, members)),
        stamped(row.stamps, commit.later),
    ]


class Overwritten(NamedTuple):
    """One table's rows as they were before each turn of a loop. Repeated ids are -1."""

    ids: jax.Array
    rows: Table


@pytree
class Undo:
    """Takes tables back to before a loop of steps."""

    logs: list[Overwritten | None]

    def apply(self, tables: list[Table]) -> list[Table]:
        return [_undone(table, log) if log else table for table, log in zip(tables, self.logs)]


def _undone(table: Table, log: Overwritten) -> Table:
    def turn(table: Table, log: Overwritten) -> tuple[Table, None]:
        write = functools.partial(write_rows, ids=log.ids, axes=table.stamps.ndim)
        return jax.tree.map(lambda x, rows: write(x, rows=rows), table, log.rows), None

    return lax.scan(turn, table, log, reverse=True)[0]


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
