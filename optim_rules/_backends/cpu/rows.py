"""Loading and storing rows inside a kernel."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from optim_rules._backends.cpu import translate
from optim_rules._backends.cpu.code import Code, Word
from optim_rules._backends.cpu.ffi import Buffer
from optim_rules._backends.cpu.translate import Block, Evaluation, Input, each_block, width_of
from optim_rules._backends.operations import Operand
from optim_rules._backends.sources import Entries, Source
from optim_rules._program.row_function import Program


@dataclasses.dataclass(frozen=True)
class StoredRow:
    """A row in memory.

    Attributes:
        ahead: a row that will be wanted soon. Each load prefetches the same block of it.
        present: if given and false, the row reads as zeros.
    """

    buffer: Buffer
    width: int
    address: Word
    ahead: Word | None = None
    present: Word | None = None

    def __call__(self, block: Block) -> Any:
        kind = self.buffer.arithmetic
        size = self.buffer.dtype.itemsize
        if self.ahead is not None:
            kind.code.prefetch(self.ahead + block.start * size, block.lanes * size)
        value = kind.load(self.address + block.start * size, block.lanes)
        if self.present is None:
            return value
        return kind.builder.select(self.present.value, value, kind.like(0, value))

    def store(self, block: Block, value: Any) -> None:
        kind = self.buffer.arithmetic
        size = self.buffer.dtype.itemsize
        kind.store(self.address + block.start * size, kind.spread(value, block.lanes))


def row_of(buffer: Buffer, number: Word, ahead: Word | None = None, axes: int = 1) -> StoredRow:
    width = math.prod(buffer.shape[axes:])

    def address(number: Word) -> Word:
        return buffer.data + number * (width * buffer.dtype.itemsize)

    return StoredRow(buffer, width, address(number), ahead and address(ahead))


class SourceReader:
    """Finds each entry's row of a source. No index takes it outside the array."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._length = source.array.length(source.axes)

    def __call__(self, entry: Word, ahead: Word) -> StoredRow:
        array = self._source.array
        index = self._source.index
        axes = self._source.axes
        number, soon = (entry, ahead) if index is None else (index[entry], index[ahead])
        present = number.within(self._length)
        # A prefetch of any address is harmless.
        row = row_of(array, present.choose(number, 0), soon, axes)
        return dataclasses.replace(row, present=present)


def shared_inputs(scalars: Sequence[Operand]) -> list[Input]:
    """A function's scalars, loaded once. One of a row's size is the same for every row."""

    def shared(buffer: Buffer) -> Input:
        row = StoredRow(buffer, math.prod(buffer.shape), buffer.data)
        if row.width > 1:
            return row
        value = row(translate.WHOLE)
        return lambda _: value

    return [shared(buffer) for buffer in scalars]


def rows_ahead(width: int) -> int:
    """How far ahead to prefetch, so that a few dozen cache lines are on their way."""
    return min(max(512 // width, 2), 32)


def rows_a_chunk(*programs: Program, if_slow: int = 4) -> int:
    is_slow = any(map(translate.has_loop, programs))
    return if_slow if is_slow else min(max(16_384 // width_of(*programs), 8), 1024)


class EntryReader:
    """Computes the rows of `Entries`, which are visited in `order`, or as they lie."""

    def __init__(
        self, code: Code, entries: Entries, size: Word, order: Buffer | None = None
    ) -> None:
        self._code = code
        self._function = entries.function
        self._order = order
        self._last = size - 1
        self._readers = [SourceReader(source) for source in entries.sources]
        self._scalars = shared_inputs(entries.function.scalars)
        self._distance = rows_ahead(width_of(entries.function.program))

    def entry(self, place: Word) -> tuple[Word, Word]:
        """The entry at a place in the order, and one that comes soon after."""
        ahead = (place + self._distance).at_most(self._last)
        return (self._order[place], self._order[ahead]) if self._order else (place, ahead)

    def at(self, place: Word) -> Evaluation:
        entry = self.entry(place)
        rows = [read(*entry) for read in self._readers]
        return Evaluation(self._code, self._function.program, [*rows, *self._scalars])

    def combine(self, number: int, kind: Any, op: str, span: Any, first: Any, block: Block) -> Any:
        """Folds a block of one result, over a span of places, into `first`."""

        def fold(place: Word, total: Any) -> list[Any]:
            return [kind.apply(op, total, self.at(place).output(number, block))]

        return kind.round(self._code.loop(*span, fold, first)[0])


def store_rows(code: Code, evaluation: Evaluation, targets: Sequence[StoredRow]) -> None:
    """Stores each output. A block is computed in full first, since a target may be an input."""

    def store(chosen: dict[int, StoredRow], block: Block) -> None:
        values = [evaluation.output(number, block) for number in chosen]
        for row, value in zip(chosen.values(), values):
            row.store(block, value)

    wide = {number: row for number, row in enumerate(targets) if row.width > 1}
    if wide:
        width = max(row.width for row in targets)
        each_block(code, width, functools.partial(store, wide), lanes=evaluation.lanes)
    store({number: row for number, row in enumerate(targets) if row.width == 1}, translate.WHOLE)
