"""Where an operation gets a row for each entry: from arrays, through a row function."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.key_operations import Operand
from optim_rules._backends.movement import replicate, take_rows
from optim_rules._jax import STATIC, pytree
from optim_rules._program.row_function import RowFunction, RowType, one_row, trace_rows

T = TypeVar("T")


@pytree
class Source:
    """One row for each entry: `array[index]`, or zeros where the index is outside it.

    Attributes:
        index: None stands for 0, 1, 2...
        axes: how many leading axes the index runs through, as if they were one.
    """

    array: Operand
    index: Operand = None
    axes: int = dataclasses.field(default=1, metadata=STATIC)

    @property
    def row(self) -> RowType:
        row = one_row(self.array, self.axes)
        if self.index is None:
            return row
        return dataclasses.replace(row, varying=row.varying | one_row(self.index).varying)

    @property
    def positions(self) -> jax.Array:
        """The index, even if it is None."""
        return jnp.arange(self.array.shape[0], dtype=np.int32) if self.index is None else self.index

    def gathered(self) -> jax.Array:
        if self.index is None:
            return replicate(self.array)
        return take_rows(self.array, self.index, self.axes)


class Entries(NamedTuple):
    """Rows that are computed where they are used: a function of each entry's sources."""

    function: RowFunction
    sources: tuple[Source, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], *sources: Source, shared: Any = None) -> "Entries":
        """`function` takes `shared`, and a list of one row from each source."""
        return cls(trace_rows(function, shared, [source.row for source in sources]), sources)

    @classmethod
    def stored(cls, *arrays: jax.Array) -> "Entries":
        return cls.of(unchanged, *map(Source, arrays))

    @classmethod
    def composed(cls, outer: RowFunction, parts: Sequence["Entries"]) -> "Entries":
        """`outer`, applied to the results of all the parts in turn."""
        sources = (source for part in parts for source in part.sources)
        return cls.of(_composed, *sources, shared=(outer, [part.function for part in parts]))

    @property
    def by_entry(self) -> Operand:
        """An array that is as long as there are entries."""
        first = self.sources[0]
        return first.array if first.index is None else first.index

    @property
    def is_plain(self) -> bool:
        """Whether the rows are those of one source, with no arithmetic."""
        return len(self.function.program.instructions) == 1

    @property
    def is_stored(self) -> bool:
        """Whether they are the array of that source, as it is."""
        return self.is_plain and self.sources[0].index is None

    def reindexed(self, rearrange: Callable[[jax.Array], jax.Array]) -> "Entries":
        """Other entries of the same sources. `rearrange` gets each source's index."""
        sources = (dataclasses.replace(x, index=rearrange(x.positions)) for x in self.sources)
        return self._replace(sources=tuple(sources))

    def computed(self) -> list[jax.Array]:
        return self.function.map(*(source.gathered() for source in self.sources))


def row_types(parts: Sequence[Entries]) -> list[RowType]:
    """Those of all the parts' results."""
    return [RowType(x.shape, x.dtype) for part in parts for x in part.function.results]


def _composed(
    functions: tuple[RowFunction, list[RowFunction]], rows: list[jax.Array]
) -> list[jax.Array]:
    outer, parts = functions
    remaining = iter(rows)
    return outer(*(x for part in parts for x in part(*itertools.islice(remaining, part.num_rows))))


def unchanged(_: Any, rows: T) -> T:
    return rows
