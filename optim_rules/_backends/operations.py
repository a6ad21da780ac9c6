"""The operations that a back end provides.

Each is a tree of its operands, and from their types `results` gives those of what it returns.
"""

import dataclasses
import enum
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray

from optim_rules._program.row_function import RowFunction, RowType, one_row, trace_rows

T = TypeVar("T")
_STATIC, _INT32 = {"static": True}, np.dtype("int32")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """One row for each entry: `array[index]`, or zeros where the index is outside it.

    Attributes:
        index: None stands for 0, 1, 2...
        axes: how many leading axes the index runs through, as if they were one.
    """

    array: Any
    index: Any = None
    axes: int = dataclasses.field(default=1, metadata=_STATIC)

    @property
    def row(self) -> RowType:
        row = one_row(self.array, self.axes)
        if self.index is None:
            return row
        return dataclasses.replace(row, varying=row.varying | one_row(self.index).varying)


class Entries(NamedTuple):
    """Rows that are computed where they are used: a function of each entry's sources."""

    function: RowFunction
    sources: tuple[Source, ...]

    @classmethod
    def of(cls, function: Any, *sources: Source, shared: Any = None) -> "Entries":
        """`function` takes `shared`, and a list of one row from each source."""
        return cls(trace_rows(function, shared, [source.row for source in sources]), sources)

    @classmethod
    def stored(cls, *arrays: jax.Array) -> "Entries":
        return cls.of(unchanged, *map(Source, arrays))


def unchanged(_: Any, rows: T) -> T:
    return rows


class Groups(NamedTuple):
    """The entries that share a row. Groups are numbered in order of first appearance.

    Attributes:
        ids: each entry's row. Padding is the number of rows.
        first: for each entry, the first with its id. For padding, the number of entries.
        number: each entry's group. For padding, the number of entries.
        rows: each group's row, followed by padding.
        order: the entries, group after group, and then the padding.
        bounds: group k is `order[bounds[k]:bounds[k + 1]]`.
        size: the number of groups.
    """

    ids: Any
    first: Any
    number: Any
    rows: Any
    order: Any
    bounds: Any
    size: Any


class Take(enum.Enum):
    """What a row's step gets from the row's entries."""

    SUM = enum.auto()
    FIRST = enum.auto()  # The others are known to be zero.
    EACH = enum.auto()  # One step for each, in turn.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupIds:
    """Returns `Groups`. Any id outside the table is padding."""

    ids: Any
    num_rows: Any

    def results(self) -> Groups:
        (size,), dtype = self.ids.shape, self.ids.dtype
        ids, places = ShapedArray((size,), dtype), ShapedArray((size,), _INT32)
        return Groups(
            ids,
            places,
            places,
            ids,
            places,
            places.update(shape=(size + 1,)),
            places.update(shape=()),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepRows:
    """Steps the listed rows of some tables, in place. Returns `(outputs, new tables)`.

    Attributes:
        step: `(*taken entries, *sources, *tables)` to `(*outputs, *tables)`. Under `Take.EACH`,
            each new table must be affine in the old one, and free of the later tables.
        sources: rows that are only read, at the entry that steps.
        axes: as in `Source`, for the tables.
        cleared: whether an output is zero at the entries that made no step, or undefined.
    """

    step: RowFunction
    groups: Groups
    entries: Entries
    sources: tuple[Source, ...] = ()
    tables: tuple[Any, ...] = ()
    take: Take = dataclasses.field(default=Take.SUM, metadata=_STATIC)
    axes: int = dataclasses.field(default=1, metadata=_STATIC)
    cleared: bool = dataclasses.field(default=True, metadata=_STATIC)

    @property
    def num_outputs(self) -> int:
        return len(self.step.results) - len(self.tables)

    def results(self) -> tuple[list[Any], list[Any]]:
        outputs = _stacked(self.groups.ids.shape[0], self.step.results[: self.num_outputs])
        return outputs, [ShapedArray(x.shape, x.dtype) for x in self.tables]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AddRows(StepRows):
    """`StepRows` whose step adds the entries to one table, which XLA can do in one scatter."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepElements:
    """Steps every element of some arrays of one shape, in place. Returns the new arrays.

    Attributes:
        step: `(gradient, *arrays)` to `arrays`, on rows of one element.
    """

    step: RowFunction
    gradient: Any
    arrays: tuple[Any, ...]

    def results(self) -> list[Any]:
        return [ShapedArray(x.shape, x.dtype) for x in self.arrays]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MapRows:
    """Returns the entries' rows."""

    entries: Entries

    def results(self) -> list[Any]:
        source = self.entries.sources[0]
        size = (source.array if source.index is None else source.index).shape[0]
        return _stacked(size, self.entries.function.results)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bags:
    """Consecutive entries that are pooled, and how their rows count.

    Attributes:
        bounds: bag k is the entries from `bounds[k]` up to `bounds[k + 1]`.
        owners: each entry's bag.
        weights: each entry's factor, if any.
        winners: for a maximum, which entry each element of each bag comes from.
        size: that of every bag, if they are equal.
        casts: dtypes that a row passes through first.
    """

    bounds: Any
    owners: Any
    weights: Any = None
    winners: Any = None
    size: int | None = dataclasses.field(default=None, metadata=_STATIC)
    casts: tuple[Any, ...] = dataclasses.field(default=(), metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PoolRows:
    """Returns the sum, or the maximum, of the entries' rows in each bag."""

    entries: Entries
    bags: Bags
    maximum: bool = dataclasses.field(default=False, metadata=_STATIC)

    def results(self) -> Any:
        return _stacked(self.bags.bounds.shape[0] - 1, self.entries.function.results)[0]


def _stacked(size: Any, rows: list[Any]) -> list[Any]:
    return [ShapedArray((size, *row.shape[1:]), row.dtype) for row in rows]
