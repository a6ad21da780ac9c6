"""Writing a step's rows to its tables, and taking that back."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends.dispatch import run_all
from optim_rules._backends.exchange import Arrival, Shares, alike, exchange
from optim_rules._backends.movement import write_rows
from optim_rules._backends.operations import Entries, IdGroups, Source, StepRows, Take
from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.tables import Lagging, stamped
from optim_rules._engine.owing import Current, fetch_members, needed_by_step, with_tables
from optim_rules._jax import pytree
from optim_rules._program.row_function import RowFunction, RowType, one_row, trace_rows

_Row = tuple[list[jax.Array], Current, Table]


class ListedRows(NamedTuple):
    """What a step on one device needs for one table."""

    groups: IdGroups
    entries: Entries | None
    fetched: Current


class Overwritten(NamedTuple):
    """The rows of one table that a step has listed, as they were. A loop stacks one for each turn.

    Attributes:
        ids, first: as in `IdGroups`.
        rows: an array for each of the table's, with a row at each id's first entry. One number may
            stand for all the stamps.
    """

    ids: jax.Array
    first: jax.Array
    rows: Table

    def restored(self, table: Table) -> Table:
        if self.ids.ndim > 1:
            return lax.scan(lambda x, turn: (turn.restored(x), None), table, self, reverse=True)[0]
        is_first = self.first == jnp.arange(len(self.first), dtype=self.first.dtype)
        ids = jnp.where(is_first, self.ids, -1)
        rows = self.rows._replace(stamps=jnp.broadcast_to(self.rows.stamps, ids.shape))
        return jax.tree.map(lambda x, old: write_rows(x, ids, old, table.stamps.ndim), table, rows)


@pytree
class Undo:
    """Takes a group's tables back to before a call."""

    logs: list[Overwritten | None]

    def apply(self, tables: list[Table]) -> list[Table]:
        return [log.restored(table) if log else table for table, log in zip(tables, self.logs)]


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
        stepped = {k: table for k, (_, table) in self._on_one_device(_step, tables).items()}
        shares = [x if isinstance(x, Shares) else None for x in self.work]
        shared = dataclasses.replace(self, work=[])
        for positions in alike(shares):
            if own := [x for k in positions if (x := shares[k])]:
                written, _ = exchange(_visit, own, shared, None, [tables[k] for k in positions])
                stepped |= zip(positions, written)
        return [stepped.get(k, table) for k, table in enumerate(tables)]

    def apply_undoably(self, tables: list[Table]) -> tuple[list[Table], Undo]:
        """On one device. The old rows are kept caught up, since the fetch has some of them so."""
        new: list[Table] = list(tables)
        logs: list[Overwritten | None] = [None] * len(tables)
        for k, (kept, table) in self._on_one_device(_keep_and_step, tables).items():
            new[k] = table
            work = self.work[k]
            assert isinstance(work, ListedRows)
            others = (i for i in range(1 + len(new[k].slots)) if i not in work.fetched)
            members = work.fetched | dict(zip(others, kept))
            param, *slots = (members[i] for i in sorted(members))
            rows = Table(param, slots, self.lagging.clock.now)
            logs[k] = Overwritten(work.groups.ids, work.groups.first, rows)
        return new, Undo(logs)

    def _on_one_device(
        self, step: Callable[["Commit", _Row], list[jax.Array]], tables: list[Table]
    ) -> dict[int, tuple[list[jax.Array], Table]]:
        """For the tables that take no exchange: the first results of `step`, and the new table."""
        work = {k: x for k, x in enumerate(self.work) if isinstance(x, ListedRows)}
        if not work:
            return {}
        axes, first = self.lagging.axes, work[min(work)]
        inflows = first.entries.function.results if first.entries else []
        types = (
            [RowType(x.shape, x.dtype) for x in inflows],
            jax.tree.map(one_row, first.fetched),
            jax.tree.map(lambda x: one_row(x, axes), tables[min(work)]),
        )
        function = trace_rows(step, dataclasses.replace(self, work=[]), types)
        operations = (
            StepRows(
                function,
                own.groups,
                own.entries,
                sources=tuple(map(Source, jax.tree.leaves(own.fetched))),
                tables=tuple(jax.tree.leaves(tables[k])),
                take=Take.SUM if own.entries else Take.FIRST,
                axes=axes,
                cleared=False,
            )
            for k, own in work.items()
        )
        results = zip(work, run_all(operations))
        return {k: (outputs, Table(new[0], new[1:-1], new[-1])) for k, (outputs, new) in results}


def _visit(
    commit: Commit, _: None, tables: list[Table], arrivals: list[Arrival]
) -> tuple[list[Table], list[Source]]:
    """An owner fetches its rows again, which costs less than keeping them."""
    lagging = with_tables(commit.lagging, tables)
    groups = [x.groups for x in arrivals]
    fetched = fetch_members(lagging, groups, needed_by_step(lagging.catch_up))
    entries = (Entries.stored(x.rows) for x in arrivals if x.rows is not None)
    own = dataclasses.replace(commit, work=[*map(ListedRows, groups, entries, fetched)])
    return own.apply(tables), []


def _current(commit: Commit, rows: _Row) -> list[jax.Array]:
    _, fetched, row = rows
    lagging = commit.lagging
    members = [row.param, *lagging.catch_up.faded(lagging.clock, row.stamps, row.slots)]
    return [fetched.get(k, x) for k, x in enumerate(members)]


def _step(commit: Commit, rows: _Row) -> list[jax.Array]:
    inflows, _, row = rows
    old = _current(commit, rows)
    new = (x.reshape(like.shape) for x, like in zip(commit.step(*inflows, *old), old))
    return [*new, stamped(row.stamps, commit.later)]


def _keep_and_step(commit: Commit, rows: _Row) -> list[jax.Array]:
    """The members that were not fetched, as they are now, and then the step."""
    kept = [x for k, x in enumerate(_current(commit, rows)) if k not in rows[1]]
    return kept + _step(commit, rows)
