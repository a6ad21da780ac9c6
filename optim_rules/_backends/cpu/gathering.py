"""The kernels that only read tables: each entry's row, or each bag's."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from optim_rules._backends.cpu.arithmetic import Arithmetic
from optim_rules._backends.cpu.code import Code, Word
from optim_rules._backends.cpu.ffi import Buffer
from optim_rules._backends.cpu.kernel import Kernel
from optim_rules._backends.cpu.rows import EntryReader, row_of, rows_a_chunk, store_rows
from optim_rules._backends.cpu.translate import Block, each_block
from optim_rules._backends.operations import EvenBags

_USUAL_BAG = 8


class RowMapping(Kernel):
    """`MapRows`. An item is an entry."""

    def __init__(self, code: Code, op: Any, results: Sequence[Buffer]) -> None:
        super().__init__(code, op, results)
        self.chunk = rows_a_chunk(op.entries.function.program)

    def start(self) -> Word:
        return self.results[0].length()

    def work(self, start: Word, stop: Word) -> None:
        entries = EntryReader(self.code, self.op.entries, self.start())

        def entry(i: Word) -> None:
            store_rows(self.code, entries.at(i), [row_of(result, i) for result in self.results])

        def entry_if_wanted(i: Word) -> None:
            with self.code.when(self.op.wanted[i].differs(0)):
                entry(i)

        self.code.loop(start, stop, entry if self.op.wanted is None else entry_if_wanted)


class Pooling(Kernel):
    """`PoolRows`. An item is a bag, whose rows are combined in registers."""

    def __init__(self, code: Code, op: Any, results: Sequence[Buffer]) -> None:
        super().__init__(code, op, results)
        size = op.bags.size if isinstance(op.bags, EvenBags) else _USUAL_BAG
        self.chunk = -(-rows_a_chunk(op.entries.function.program) // size)

    def start(self) -> Word:
        return self.results[0].length()

    def work(self, start: Word, stop: Word) -> None:
        code = self.code
        bags = self.op.bags
        (pooled,) = self.results
        size = self.op.entries.by_entry.length()
        kind = Arithmetic(code, pooled.dtype)
        entries = EntryReader(code, self.op.entries, size)
        op, neutral = ("max", -np.inf) if self.op.maximum else ("add", 0)

        def start_of(bag: Word) -> Word:
            first = bag * bags.size if isinstance(bags, EvenBags) else bags.bounds[bag].at_least(0)
            return first.at_most(size)

        def pool(bag: Word, block: Block) -> None:
            span = start_of(bag), start_of(bag + 1)
            empty = kind.constant(neutral, block.lanes)
            row_of(pooled, bag).store(block, entries.combine(0, kind, op, span, empty, block))

        def each(bag: Word) -> None:
            each_block(code, row_of(pooled, bag).width, functools.partial(pool, bag))

        code.loop(start, stop, each)
