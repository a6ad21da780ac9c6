"""The kernels that run a step: on the listed rows, or on every element."""

import functools
from collections.abc import Sequence
from typing import Any

from optim_rules._backends.cpu import pages, rows, translate
from optim_rules._backends.cpu.arithmetic import Arithmetic, Untranslatable
from optim_rules._backends.cpu.code import Code, Word
from optim_rules._backends.cpu.ffi import Buffer
from optim_rules._backends.cpu.kernel import Kernel
from optim_rules._backends.cpu.rows import EntryReader, row_of, shared_inputs, store_rows
from optim_rules._backends.cpu.translate import Block, Evaluation, Input, each_block, width_of
from optim_rules._backends.operations import Take


class RowStepping(Kernel):
    """`StepRows`. A group's entries are summed in registers while its rows arrive.

    An item is a place in the groups' order, and a group goes with its first place.
    """

    def __init__(self, code: Code, op: Any, results: Sequence[Buffer]) -> None:
        super().__init__(code, op, results)
        programs = [op.step.program, *([op.entries.function.program] if op.entries else [])]
        self.width = width_of(*programs)
        self.chunk = rows.rows_a_chunk(*programs, if_slow=64)  # Each chunk starts with a search.
        self.outputs = results[: op.num_outputs]
        self.tables = results[op.num_outputs :]

    def overwritten(self) -> Sequence[Buffer]:
        return self.op.tables

    def start(self) -> Word:
        groups = self.op.groups
        listed = groups.bounds[groups.size[0]]
        if self.op.cleared and self.outputs:  # Padding belongs to no group.
            self.code.loop(listed, groups.order.length(), self._clear)
        last = (groups.size[0] - 1).at_least(0)
        with self.code.when((groups.rows[last] - groups.rows[0]).differs(last)):  # Not a sweep.
            for table in self.tables if pages.are_on_request() else ():
                size = table.length(len(table.shape)) * table.dtype.itemsize
                self.code.call(pages.ADVISE, table.data, size)
        return listed

    def work(self, start: Word, stop: Word) -> None:
        code = self.code
        op = self.op
        groups = self.op.groups
        size = groups.order.length()
        tables = (*op.read, *self.tables)
        entries = op.entries and EntryReader(code, op.entries, size, groups.order)
        readers = [rows.SourceReader(source) for source in op.sources]
        scalars = shared_inputs(op.step.scalars)

        def group(k: Word) -> None:
            low = groups.bounds[k]
            high = groups.bounds[k + 1]
            row = groups.rows[k]
            soon = (k + rows.rows_ahead(self.width)).at_most(size - 1)

            def step(place: Word) -> None:
                entry = groups.order[place]
                ahead = groups.order[groups.bounds[soon].at_most(size - 1)]
                stored = [row_of(table, row, groups.rows[soon], op.axes) for table in tables]
                taken = self._taken(entries, place, high) if entries else []
                sources = [read(entry, ahead) for read in readers]
                inputs: list[Input] = [*taken, *sources, *stored, *scalars]
                targets = [*(row_of(x, entry) for x in self.outputs), *stored[len(op.read) :]]
                store_rows(code, Evaluation(code, op.step.program, inputs), targets)

            if op.take is Take.EACH:
                code.loop(low, high, step)
                return
            step(low)
            if op.cleared and self.outputs:
                code.loop(low + 1, high, self._clear)

        def group_if_inside(k: Word) -> None:
            with code.when(groups.rows[k].within(length)):
                group(k)

        lengths = (table.length(op.axes) for table in tables)
        length = functools.reduce(Word.at_most, lengths, code.word(2**63 - 1))
        code.loop(self._group_from(start), self._group_from(stop), group_if_inside)

    def _group_from(self, place: Word) -> Word:
        """The first group that starts at `place` or later, by bisection."""

        def halve(low: Word, high: Word) -> list[Word]:
            middle = (low + high) >> 1
            before = self.op.groups.bounds[middle] < place
            return [before.choose(middle + 1, low), before.choose(high, middle)]

        ends = self.code.word(0), self.op.groups.size[0]
        return self.code.while_loop(lambda low, high: low < high, halve, *ends)[0]

    def _taken(self, entries: EntryReader, place: Word, stop: Word) -> list[Input]:
        first = entries.at(place)

        def taken(number: int, dtype: Any, block: Block) -> Any:
            value = first.output(number, block)
            if self.op.take is not Take.SUM:
                return value
            kind = Arithmetic(self.code, dtype)
            return entries.combine(number, kind, "add", (place + 1, stop), value, block)

        results = self.op.entries.function.results
        return [functools.partial(taken, number, row.dtype) for number, row in enumerate(results)]

    def _clear(self, place: Word) -> None:
        for output in self.outputs:
            row = row_of(output, self.op.groups.order[place])
            zero = output.arithmetic.constant(0)
            each_block(self.code, row.width, functools.partial(row.store, value=zero))


class ElementStepping(Kernel):
    """`StepElements`. An item is an element."""

    chunk = 2**15

    def overwritten(self) -> Sequence[Buffer]:
        return self.op.arrays

    def start(self) -> Word:
        return self.results[0].length(len(self.results[0].shape))

    def work(self, start: Word, stop: Word) -> None:
        code = self.code
        step = self.op.step
        scalars = shared_inputs(step.scalars)
        if width_of(step.program) > 1:
            raise Untranslatable("a step that is not elementwise")

        def run(lanes: int, i: Word) -> None:
            buffers = *self.op.read, *self.results
            stored = [rows.StoredRow(x, lanes, x.data + i * x.dtype.itemsize) for x in buffers]
            program = translate.widened(step.program, len(stored), lanes)
            evaluation = Evaluation(code, program, [*stored, *scalars])
            store_rows(code, evaluation, stored[len(self.op.read) :])

        whole = start + (stop - start) // translate.BLOCK * translate.BLOCK
        code.loop(start, whole, functools.partial(run, translate.BLOCK), step=translate.BLOCK)
        code.loop(whole, stop, functools.partial(run, 1))
