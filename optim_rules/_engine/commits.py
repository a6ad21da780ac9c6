"""Writing a step's rows to its tables, and taking that back."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._alike import map_alike
from optim_rules._backends.dispatch import gather, run_all
from optim_rules._backends.exchange import Arrival, Shares, exchange
from optim_rules._backends.movement import write_rows
from optim_rules._backends.operations import IdGroups, StepRows, Take
from optim_rules._backends.sources import Entries, Source, row_types
from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.tables import Fetched, Lagging, stamped
from optim_rules._jax import STATIC, false_after, pytree
from optim_rules._program.row_function import RowFunction, one_row, trace_rows
from optim_rules._tree.nodes import map_instances

_Row = tuple[list[jax.Array], Fetched, list[jax.Array], Table]


class ListedRows(NamedTuple):
    """What a step on one device needs for one table."""

    groups: IdGroups
    entries: Entries | None
    fetched: Fetched

    def after(self, false: jax.Array) -> "ListedRows":
        """The same, with a dependency on a result of `false_after`."""
        ids = self.groups.ids
        return self._replace(groups=self.groups._replace(ids=ids + false.astype(ids.dtype)))


Work = ListedRows | Shares | None  # What to step in a table. None if no row of it is listed.


@pytree
class Overwritten:
    """The rows of one table that a step has listed, as they were. A loop stacks one for each turn.

    Attributes:
        ids: distinct ones, and -1.
        axes: as in `Source`.
        rows: an array for each of the table's, with a row for each id.
    """

    ids: jax.Array
    rows: Table
    axes: int = dataclasses.field(metadata=STATIC)

    def restored(self, table: Table) -> Table:
        if self.ids.ndim > 1:
            return lax.scan(lambda x, turn: (turn.restored(x), None), table, self, reverse=True)[0]
        return jax.tree.map(
            lambda x, old: write_rows(x, self.ids, old, self.axes), table, self.rows
        )


@pytree
class Undo:
    """Takes a group's tables back to before a call."""

    logs: list[list[Overwritten]]  # For each table, in order.

    def apply(self, tables: list[Table]) -> list[Table]:
        tables = list(tables)
        for k, logs in enumerate(self.logs):
            for log in reversed(logs):
                tables[k] = log.restored(tables[k])
        return tables


@pytree
class Commit:
    """The writes of one step, worked out but not yet made.

    Attributes:
        lagging: the group before the step, without its tables.
        later: the time after it, if the group has a clock.
        step: from a row's inflows and current members to its new members.
        work: for each table.
        to_spoil: like `Lagging.spoiled`, but to be written into every row, before the listed ones.
    """

    lagging: Lagging
    later: jax.Array | None
    step: RowFunction
    work: list[Work]
    to_spoil: jax.Array | None = None

    def apply(self, tables: list[Table]) -> list[Table]:
        if self.to_spoil is not None:
            spoiled = dataclasses.replace(self.lagging, tables=tables, spoiled=self.to_spoil)
            tables = spoiled.with_nans_written().tables
        return map_alike(self._on_alike, zip(self.work, tables), key=_kind)

    def logged(self, tables: list[Table]) -> tuple[Undo, "Commit"]:
        """The listed rows as they are stored, and this commit, which then waits for their read."""
        axes = self.lagging.axes
        logs: list[list[Overwritten]] = [[] for _ in tables]
        work = list(self.work)
        for k, own in enumerate(work):
            if isinstance(own, ListedRows):
                ids = jnp.where(own.groups.opens, own.groups.ids, -1)
                arrays, structure = jax.tree.flatten(tables[k])
                rows = gather(Source(x, ids, axes) for x in arrays)
                logs[k] = [Overwritten(ids, jax.tree.unflatten(structure, rows), axes)]
                work[k] = own.after(false_after(rows))
        return Undo(logs), dataclasses.replace(self, work=work)

    def blank(self) -> "Commit":
        """A commit that writes nothing, as NumPy arrays, from the types of one on one device."""

        def padding(work: ListedRows) -> ListedRows:
            ids = work.groups.ids - 1
            return work._replace(groups=work.groups._replace(ids=ids, rows=ids))

        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self)
        return map_instances(ListedRows, padding, zeros)

    def _on_alike(self, tables: list[tuple[Work, Table]]) -> list[Table]:
        work, arrays = map(list, zip(*tables))
        shared = dataclasses.replace(self, work=[])
        if isinstance(work[0], Shares):
            return exchange(_visit, work, shared, None, arrays)[0]
        return shared._on_one_device(work, arrays) if work[0] else arrays

    def _on_one_device(self, work: list[ListedRows], tables: list[Table]) -> list[Table]:
        axes = self.lagging.axes
        first = work[0]
        types = (
            row_types([first.entries] if first.entries else []),
            jax.tree.map(one_row, first.fetched),
            [x.row for x in self.lagging.ids_for_rounding(first.groups)],
            jax.tree.map(lambda x: one_row(x, axes), tables[0]),
        )
        function = trace_rows(_step, self, types)
        operations = (
            StepRows(
                function,
                own.groups,
                own.entries,
                sources=(
                    *map(Source, jax.tree.leaves(own.fetched)),
                    *self.lagging.ids_for_rounding(own.groups),
                ),
                tables=tuple(jax.tree.leaves(table)),
                take=Take.SUM if own.entries else Take.FIRST,
                axes=axes,
                cleared=False,
            )
            for own, table in zip(work, tables)
        )
        new = jax.tree.leaves(run_all(operations))
        return jax.tree.unflatten(jax.tree.structure(tables), new)


def _kind(table: tuple[Work, Table]) -> Hashable:
    work, _ = table
    return work.kind if isinstance(work, Shares) else work is None


def _visit(
    commit: Commit, _: None, tables: list[Table], arrivals: list[Arrival]
) -> tuple[list[Table], list[Source]]:
    """Steps the rows that have reached a device. Fetching them again beats keeping them."""
    lagging = commit.lagging.with_tables(tables)
    groups = [x.groups for x in arrivals]
    fetched = lagging.fetch_for_step(groups)
    has_inflow = commit.step.num_rows > len(tables[0].members)
    entries = (x.entries if has_inflow else None for x in arrivals)
    own = dataclasses.replace(commit, work=[*map(ListedRows, groups, entries, fetched)])
    return own.apply(tables), []


def _step(commit: Commit, rows: _Row) -> list[jax.Array]:
    inflows, fetched, ids, row = rows
    lagging = commit.lagging
    faded = row.members
    if lagging.catch_up and lagging.clock:
        faded = lagging.catch_up.faded(lagging.clock, row)
    old = [fetched.get(k, x) for k, x in enumerate(faded)]
    new = [x.reshape(like.shape) for x, like in zip(commit.step(*inflows, *old), old)]
    new = lagging.as_stored(new, row, ids, is_step=True)
    return new if commit.later is None else [*new, stamped(row.times, commit.later)]
