"""Finds the entries that share an id, with an open-addressing hash table."""

from typing import Any

import jax
import numpy as np

from optim_rules._backends.cpu import compiler
from optim_rules._backends.cpu.code import Word
from optim_rules._backends.cpu.kernel import Kernel
from optim_rules._backends.operations import IdGroups


class Grouping(Kernel):
    """`GroupIds`. The passes choose by selects, since new and repeated ids come in no order."""

    @staticmethod
    def scratch(op: Any) -> list[Any]:
        return [jax.ShapeDtypeStruct((1 << (2 * op.ids.size).bit_length(),), np.int32)]

    def work(self, start: Word, stop: Word) -> None:
        self.groups, self.table = IdGroups(*self.results[:-1]), self.results[-1]
        self.size, self.num_rows = self.op.ids.length(), self.op.num_rows[0]
        self._find_first_entries()
        self._sort_by_first_entry()

    def _find_first_entries(self) -> None:
        code, groups, table = self.code, self.groups, self.table
        mask, seed = table.length() - 1, compiler.seed(code)
        code.call("memset", table.data, 0xFF, table.length() * 4)

        def insert(i: Word) -> None:
            row = self.op.ids[i]
            listed = row.within(self.num_rows)
            groups.ids[i] = row = listed.choose(row, self.num_rows)

            def holder(bucket: Word) -> Word:
                entry = table[bucket]
                return (entry < 0).choose(i, entry)

            def probe(bucket: Word, _: Word) -> list[Word]:
                bucket = (bucket + 1) & mask
                return [bucket, holder(bucket)]

            bucket = _mix(row ^ seed) & mask
            start = bucket, holder(bucket)
            bucket, first = code.while_loop(lambda _, k: groups.ids[k].differs(row), probe, *start)
            table[bucket] = first
            groups.first[i] = groups.holder[i] = listed.choose(first, self.size)

        code.loop(0, self.size, insert)

    def _sort_by_first_entry(self) -> None:
        """A counting sort. The table now holds each group's length, and then its next place."""
        code, groups, places = self.code, self.groups, self.table
        code.call("memset", places.data, 0, (self.size + 1) * 4)

        def advance(i: Word) -> Word:
            first = groups.first[i]
            place = places[first]
            places[first] = place + 1
            return place

        def count(i: Word) -> None:
            advance(i)

        def open_group(i: Word, number: Word, total: Word) -> list[Word]:
            length = places[i]
            groups.rows[number], groups.bounds[number], places[i] = groups.ids[i], total, total
            groups.number[i] = number
            return [number + length.at_most(1), total + length]

        def pad(k: Word) -> None:
            groups.rows[k], groups.bounds[k] = self.num_rows, total

        def place(i: Word) -> None:
            first = groups.first[i]
            number = groups.number[first.at_most(i)]
            groups.number[i] = (first < self.size).choose(number, self.size)
            groups.order[advance(i)] = i

        code.loop(0, self.size, count)
        number, total = code.loop(0, self.size, open_group, code.word(0), code.word(0))
        groups.size[0], groups.bounds[self.size], places[self.size] = number, total, total
        code.loop(number, self.size, pad)
        code.loop(0, self.size, place)


def _mix(x: Word) -> Word:
    """Every bit of the id reaches every bit of the bucket, so no pattern collides under a seed."""
    for multiplier in (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35):
        x = (x ^ x >> 32) * multiplier
    return x >> 32
