"""Tables whose rows may owe steps, and reading those rows as they are now."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.dispatch import gather, run_all
from optim_rules._backends.operations import IdGroups, StepRows, Take
from optim_rules._backends.sources import Source
from optim_rules._catch_up.choice import CatchUp, Numbers, Table
from optim_rules._catch_up.idle import Clock
from optim_rules._catch_up.motion import Vectors
from optim_rules._jax import STATIC, pytree
from optim_rules._program.row_function import one_row, trace_rows
from optim_rules._rows.ids import group, id_dtype
from optim_rules._rows.rounding import rounded_at_random
from optim_rules._tree.nodes import instances, map_instances

# For some members, arrays that have each listed row's current value at the entry that holds it.
Fetched = dict[int, jax.Array]
# What a catch-up gets of one row: its coefficients, its `ids_for_rounding`, and its arrays.
Row = tuple[Numbers, Vectors, Table]


@pytree
class Lagging:
    """Tables whose absent rows lag behind one clock, and catch up in the same way.

    Attributes:
        axes: how many leading axes of a table its ids and stamps run through.
        catch_up, clock: both are None if absent rows never change.
        spoiled: for each member, NaN if dense training would have made all its rows NaN, and
            otherwise 0. None if that cannot happen.
        seed: if it is given, members are stored narrower than they are computed, and rounded at
            random. It is another at each step.
    """

    tables: list[Table]
    axes: int = dataclasses.field(metadata=STATIC)
    catch_up: CatchUp | None = dataclasses.field(default=None, metadata=STATIC)
    clock: Clock | None = None
    spoiled: jax.Array | None = None
    seed: jax.Array | None = None

    @property
    def owed(self) -> tuple[CatchUp, Clock]:
        """`catch_up` and `clock`, for tables that are known to have them."""
        assert self.catch_up and self.clock
        return self.catch_up, self.clock

    def with_tables(self, tables: Iterable[Table]) -> "Lagging":
        # It is on the path of every call, where `dataclasses.replace` is too slow.
        return Lagging(list(tables), self.axes, self.catch_up, self.clock, self.spoiled, self.seed)

    def among(self, positions: Iterable[int]) -> "Lagging":
        """With these of its tables, in this order. One may be there twice."""
        return self.with_tables(self.tables[k] for k in positions)

    def spoil(self, member: int, x: jax.Array) -> jax.Array:
        """Some of a member's rows, which become NaN if it is spoiled."""
        if self.spoiled is None or not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return x + self.spoiled[member].astype(x.dtype)

    def with_nans(self, table: Table) -> Table:
        return table._replace(members=[self.spoil(k, x) for k, x in enumerate(table.members)])

    def with_nans_written(self) -> "Lagging":
        """With any NaN in the tables themselves, so that a row that is set is a number again."""
        if self.spoiled is None:
            return self
        passes = jnp.isnan(self.spoiled).any().astype(np.int32)  # A `cond` would copy the tables.
        tables = jax.lax.fori_loop(
            np.int32(0), passes, lambda _, x: [*map(self.with_nans, x)], self.tables
        )
        return dataclasses.replace(self, tables=tables, spoiled=jnp.zeros_like(self.spoiled))

    def ids_for_rounding(self, listed: IdGroups) -> list[Source]:
        """What a row function must be given for `as_stored`."""
        return [] if self.seed is None else [Source(listed.ids)]

    def as_stored(self, new: Vectors, old: Table, ids: Vectors, *, is_step: bool) -> Vectors:
        """One row's new members, in the dtypes of its old ones.

        A catch-up draws by the time at which the row was last written. So an absent row does not
        flicker from one read to the next, and a step that follows has a draw of its own.
        """
        if self.seed is None:
            return new
        if is_step:
            seed = self.seed * np.uint32(2) + np.uint32(1)
        else:
            _, clock = self.owed
            gap = (clock.now - clock.reached(old.times)).astype(np.uint32)
            seed = (self.seed - gap.reshape(())) * np.uint32(2)
        return [
            x if x.dtype == like.dtype else rounded_at_random(x, like.dtype, ids[0], seed)
            for x, like in zip(new, old.members)
        ]

    def current(self, rows: Row) -> Vectors:
        """One row's members, brought up to date."""
        numbers, ids, row = rows
        catch_up, clock = self.owed
        new = catch_up.advance(clock, numbers, row)
        return self.as_stored(new, row, ids, is_step=False)

    def period(self, num_rows: int) -> int | None:
        """The number of steps in which every row of a table is listed once, if that is needed."""
        if not (self.catch_up and self.clock):
            return None
        ring = self.clock.history
        return self.catch_up.longest_gap(num_rows) if ring is None else len(ring)

    def overdue(self, num_rows: int) -> jax.Array | None:
        """The ids that this step must list in a table, so that no gap grows too long."""
        period = self.period(num_rows)
        if not (period and self.clock):
            return None
        size = -(-num_rows // period)
        dtype = id_dtype(num_rows)
        return (self.clock.now % period).astype(dtype) * size + jnp.arange(size, dtype=dtype)

    def fetch_for_step(self, listed: Sequence[IdGroups]) -> list[Fetched]:
        """`fetch`, for the members that a step cannot bring up to date as it runs."""
        return self.fetch(listed, self.catch_up.fetched if self.catch_up else [])

    def fetch(self, listed: Sequence[IdGroups], members: Sequence[int]) -> list[Fetched]:
        """Brings each distinct listed row of each table up to date, without writing the tables."""
        if not members:
            return [{} for _ in listed]

        def current(lagging: Lagging, rows: Row) -> Vectors:
            row = lagging.current(rows)
            return [row[k] for k in members]

        return [dict(zip(members, x)) for x in self.map_rows(current, listed, writes=False)]

    def read(
        self, member: int, ids: Sequence[jax.Array], groups: Sequence[IdGroups] = ()
    ) -> list[Source]:
        """For each table, one member's current rows at a vector of ids.

        The `groups` of those ids may be known already.
        """
        if not (self.catch_up and member in self.catch_up.stale):
            return [Source(x.members[member], own, self.axes) for x, own in zip(self.tables, ids)]
        groups = groups or group(ids, [x.times.size for x in self.tables])
        fetched = self.fetch(groups, [member])
        return [Source(x[member], own.holder) for x, own in zip(fetched, groups)]

    def map_rows(
        self, function: Callable[..., Vectors], listed: Sequence[IdGroups], writes: bool
    ) -> list[Vectors]:
        """Runs `function(self, Row)` on the listed rows, and perhaps in place."""
        stamps = (Source(x.stamps, own.ids, self.axes) for x, own in zip(self.tables, listed))
        catch_up, clock = self.owed
        numbers = catch_up.coefficients(clock, gather(stamps))
        row = jax.tree.map(lambda x: one_row(x, self.axes), self.tables[0])
        sources = [(x, self.ids_for_rounding(own)) for x, own in zip(numbers, listed)]
        types = *map_instances(Source, lambda x: x.row, sources[0]), row
        step = trace_rows(function, self.among([]), types)
        operations = []
        for table, groups, own in zip(self.tables, listed, sources):
            arrays = *table.members, table.stamps
            read, written = ((), arrays) if writes else (arrays, ())
            flat = tuple(instances(Source, own))
            op = StepRows(step, groups, None, flat, read, written, Take.FIRST, self.axes)
            operations.append(op.uncleared())
        return [outputs + new for outputs, new in run_all(operations)]


def stamped(stamps: jax.Array, time: jax.Array) -> jax.Array:
    """`time` for each stamp. None is negative, but using it orders the write after the read."""
    return jnp.where(stamps < 0, stamps, time)
