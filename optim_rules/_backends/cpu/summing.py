"""The kernel that builds a dense gradient."""

import functools
import math
import os
from typing import Any

from optim_rules._backends.cpu.code import Word
from optim_rules._backends.cpu.kernel import Kernel
from optim_rules._backends.cpu.rows import EntryReader, row_of, rows_ahead
from optim_rules._backends.cpu.translate import Block, each_block

_RANGES = min(os.cpu_count() or 1, 8)
_BATCH = 2048
_SMALL = 2**18  # So few elements are not worth a second thread.


class Summing(Kernel):
    """`SumRows`. An item is a range of rows, for which one thread looks through all the ids."""

    def start(self) -> Word:
        (table,) = self.results
        axes = self.op.axes
        elements = (table.length(axes) + self.op.ids.length()) * math.prod(table.shape[axes:])
        return (elements < _SMALL).choose(1, _RANGES)

    def work(self, start: Word, stop: Word) -> None:
        code = self.code
        (table,) = self.results
        ids = self.op.ids
        axes = self.op.axes
        low, high = (table.length(axes) * x // self.start() for x in (start, stop))
        first = row_of(table, low, axes=axes)
        entries = EntryReader(code, self.op.entries, ids.length())
        code.call("memset", first.address, 0, (high - low) * (first.width * table.dtype.itemsize))
        own = code.stack(_BATCH + 1)

        def note(i: Word, count: Word) -> list[Word]:
            own.field(count).store(i)  # It is kept by moving on, so that nothing branches.
            return [count + (ids[i] - low).within(high - low).choose(1, 0)]

        def add(count: Word, k: Word) -> None:
            entry, soon = (
                own.field(x).load() for x in (k, (k + rows_ahead(first.width)).at_most(count - 1))
            )
            row = row_of(table, ids[entry], ids[soon], axes)
            value = entries.at(entry)

            def add_block(block: Block) -> Any:
                row.store(block, table.arithmetic.apply("add", row(block), value.output(0, block)))

            each_block(code, row.width, add_block)

        def batch(i: Word) -> None:
            (count,) = code.loop(i, (i + _BATCH).at_most(ids.length()), note, code.word(0))
            code.loop(0, count, functools.partial(add, count))

        code.loop(0, ids.length(), batch, step=_BATCH)
