"""What a kernel declares, and the rows of its buffers."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from optim_rules._backends.cpu.code import Code, Word
from optim_rules._backends.cpu.ffi import Buffer
from optim_rules._backends.cpu.translate import WHOLE, Block, Input
from optim_rules._backends.operations import Source


class Kernel:
    """Generates the code for one operation, whose arrays have been replaced by `Buffer`s.

    Its items are independent, and each is computed by one thread, so results do not depend on the
    number of threads.

    Attributes:
        results: the operation's, then the scratch.
        chunk: the number of items that a thread takes at a time.
    """

    chunk = 1

    def __init__(self, code: Code, op: Any, results: Sequence[Buffer]) -> None:
        self.code, self.op, self.results = code, op, results

    @staticmethod
    def scratch(op: Any) -> list[Any]:
        """From the types of the operands, those of further results to work in."""
        return []

    def overwritten(self) -> Sequence[Buffer]:
        """The operands that the operation's last results overwrite."""
        return ()

    def start(self) -> Word:
        """Emits what runs once, on the calling thread, and returns the number of items."""
        return self.code.word(1)

    def work(self, start: Word, stop: Word) -> None:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Row:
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
        kind, size = self.buffer.arithmetic, self.buffer.dtype.itemsize
        if self.ahead is not None:
            kind.code.prefetch(self.ahead + block.start * size, block.lanes * size)
        value = kind.load(self.address + block.start * size, block.lanes)
        if self.present is None:
            return value
        return kind.builder.select(self.present.value, value, kind.like(0, value))

    def store(self, block: Block, value: Any) -> None:
        kind = self.buffer.arithmetic
        kind.store(
            self.address + block.start * kind.dtype.itemsize, kind.spread(value, block.lanes)
        )


def row_of(buffer: Buffer, number: Word, ahead: Word | None = None, axes: int = 1) -> Row:
    width = math.prod(buffer.shape[axes:])

    def address(number: Word) -> Word:
        return buffer.data + number * (width * buffer.dtype.itemsize)

    return Row(buffer, width, address(number), ahead and address(ahead))


class Reader:
    """Finds each entry's row of a source. No index takes it outside the array."""

    def __init__(self, source: Source) -> None:
        self._source, self._length = source, source.array.length(source.axes)

    def __call__(self, entry: Word, ahead: Word) -> Row:
        array, index, axes = self._source.array, self._source.index, self._source.axes
        if index is None:
            return row_of(array, entry, ahead)
        number = index[entry]
        present = number.within(self._length)
        # A prefetch of any address is harmless.
        row = row_of(array, present.choose(number, 0), index[ahead], axes)
        return dataclasses.replace(row, present=present)


def shared_inputs(scalars: Sequence[Buffer]) -> list[Input]:
    """A function's scalars, loaded once. One of a row's size is the same for every row."""

    def shared(buffer: Buffer) -> Input:
        row = Row(buffer, math.prod(buffer.shape), buffer.data)
        if row.width > 1:
            return row
        value = row(WHOLE)
        return lambda _: value

    return [shared(buffer) for buffer in scalars]


def rows_ahead(width: int) -> int:
    """How far ahead to prefetch, so that a few dozen cache lines are on their way."""
    return min(max(512 // width, 2), 32)


def rows_a_chunk(width: int) -> int:
    return min(max(16_384 // width, 8), 1024)
