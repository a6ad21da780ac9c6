"""The operations that a back end provides.

Each is a tree of its operands, and from their types `results` gives those of what it returns.
"""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from optim_rules._backends.key_operations import FindKeys, Operand, PlaceKeys
from optim_rules._backends.sources import Entries, Source
from optim_rules._jax import STATIC, pytree
from optim_rules._program.row_function import RowFunction

_INT32 = np.dtype("int32")


class IdGroups(NamedTuple):
    """The entries that share a row. A back end chooses the order of the groups.

    Attributes:
        ids: each entry's row. Padding is the number of rows.
        first: for each entry, the first with its id. For padding, the number of entries.
        number: each entry's group. For padding, the number of entries.
        rows: each group's row, followed by padding.
        order: the entries, group after group and each in its own order, and then the padding.
        bounds: group k is `order[bounds[k]:bounds[k + 1]]`.
        size: the number of groups.
        holder: for each entry, one at which a `StepRows` that only reads has its row's outputs.
    """

    ids: Operand
    first: Operand
    number: Operand
    rows: Operand
    order: Operand
    bounds: Operand
    size: Operand
    holder: Operand

    @property
    def opens(self) -> jax.Array:
        """Whether each entry is the first of its row."""
        return self.first == jnp.arange(self.first.shape[0], dtype=np.int32)


class Take(enum.Enum):
    """What a row's step gets from the row's entries."""

    SUM = enum.auto()
    FIRST = enum.auto()  # The others are known to be zero.
    EACH = enum.auto()  # One step for each, in turn.


@pytree
class GroupIds:
    """Returns `IdGroups`. Any id outside the table is padding."""

    ids: Operand
    num_rows: Operand

    def results(self) -> IdGroups:
        (size,) = self.ids.shape
        dtype = self.ids.dtype
        ids = ShapedArray((size,), dtype)
        places = ShapedArray((size,), _INT32)
        bounds = places.update(shape=(size + 1,))
        count = places.update(shape=())
        return IdGroups(ids, places, places, ids, places, bounds, count, places)


@pytree
class NumberIds:
    """Returns the `rows` and the `number` of `IdGroups`. A back end may leave equal ids apart."""

    ids: Operand
    num_rows: Operand

    def results(self) -> tuple[ShapedArray, ShapedArray]:
        groups = GroupIds(self.ids, self.num_rows).results()
        return groups.rows, groups.number


@pytree
class StepRows:
    """Steps the listed rows of some tables, in place. Returns `(outputs, new tables)`.

    Attributes:
        step: `(*taken entries, *sources, *read, *tables)` to `(*outputs, *tables)`. Under
            `Take.EACH`, each new table must be affine in the old one, and free of the later tables.
        sources: more rows, read at the entry that steps.
        read: tables that are only read, at the row that steps.
        axes: as in `Source`, for the tables.
        cleared: whether an output is zero at the entries that made no step. Under jit, it need not
            be if nothing looks there; elsewhere JAX's `debug_nans` would.
    """

    step: RowFunction
    groups: IdGroups
    entries: Entries | None = None
    sources: tuple[Source, ...] = ()
    read: tuple[Operand, ...] = ()
    tables: tuple[Operand, ...] = ()
    take: Take = dataclasses.field(default=Take.SUM, metadata=STATIC)
    axes: int = dataclasses.field(default=1, metadata=STATIC)
    cleared: bool = dataclasses.field(default=True, metadata=STATIC)

    def uncleared(self) -> "StepRows":
        return dataclasses.replace(self, cleared=not isinstance(self.groups.ids, jax.core.Tracer))

    @property
    def num_outputs(self) -> int:
        return len(self.step.results) - len(self.tables)

    def results(self) -> tuple[list[ShapedArray], list[ShapedArray]]:
        outputs = _stacked(self.groups.ids.shape[0], self.step.results[: self.num_outputs])
        return outputs, [ShapedArray(x.shape, x.dtype) for x in self.tables]


@pytree
class AddRows(StepRows):
    """`StepRows` whose step adds the entries to one table, which XLA can do in one scatter."""


@pytree
class SumRows:
    """Returns a whole table, which has in each row the sum of the entries with its id.

    Attributes:
        extent: the table's leading axes, through which the ids run.
    """

    ids: Operand
    entries: Entries
    extent: tuple[int, ...] = dataclasses.field(metadata=STATIC)

    @property
    def axes(self) -> int:
        return len(self.extent)

    def results(self) -> ShapedArray:
        (row,) = self.entries.function.results
        return ShapedArray(self.extent + row.shape[1:], row.dtype)


@pytree
class StepElements:
    """Steps every element of some arrays of one shape, in place. Returns the new arrays.

    Attributes:
        step: `(*read, *arrays)` to `arrays`, on rows of one element.
        after: a value that a kernel waits for, and does not read.
    """

    step: RowFunction
    read: tuple[Operand, ...]
    arrays: tuple[Operand, ...]
    after: Operand = None

    def results(self) -> list[ShapedArray]:
        return [ShapedArray(x.shape, x.dtype) for x in self.arrays]


@pytree
class MapRows:
    """Returns the entries' rows.

    Attributes:
        turns: if given, the function's loops are `fori_loop`s from 0 that end within so many, and
            further turns change nothing.
        wanted: if given, a flag for each entry. A back end may leave anything in the others' rows.
    """

    entries: Entries
    turns: int | None = dataclasses.field(default=None, metadata=STATIC)
    wanted: Operand = None

    def results(self) -> list[ShapedArray]:
        return _stacked(self.entries.by_entry.shape[0], self.entries.function.results)


@pytree
class Bags:
    """Runs of consecutive entries, of any lengths.

    Attributes:
        bounds: bag k is the entries from `bounds[k]` up to `bounds[k + 1]`.
        owners: each entry's bag.
    """

    bounds: Operand
    owners: Operand


@pytree
class EvenBags:
    """Runs of so many consecutive entries each."""

    size: int = dataclasses.field(metadata=STATIC)


@pytree
class PoolRows:
    """Returns the sum, or the maximum, of the entries' rows in each bag."""

    entries: Entries
    bags: Bags | EvenBags
    maximum: bool = dataclasses.field(default=False, metadata=STATIC)

    def results(self) -> ShapedArray:
        if isinstance(self.bags, Bags):
            count = self.bags.bounds.shape[0] - 1
        else:
            count = self.entries.by_entry.shape[0] // self.bags.size
        return _stacked(count, self.entries.function.results)[0]


_OnRows = GroupIds | NumberIds | StepRows | SumRows | StepElements | MapRows | PoolRows
Operation = _OnRows | FindKeys | PlaceKeys


def _stacked(size: int, rows: list[ShapedArray]) -> list[ShapedArray]:
    return [ShapedArray((size, *row.shape[1:]), row.dtype) for row in rows]
