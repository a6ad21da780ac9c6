"""Finds the entries that share an id, with an open-addressing hash table."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optim_rules._backends.cpu import compiler
from optim_rules._backends.cpu.code import Word
from optim_rules._backends.cpu.ffi import Buffer
from optim_rules._backends.cpu.kernel import Kernel
from optim_rules._backends.operations import IdGroups

_AHEAD = 16


class Numbering(Kernel):
    """`NumberIds`. It chooses by selects, since new and repeated ids come in no order."""

    @staticmethod
    def scratch(op: Any) -> list[Any]:
        return [jax.ShapeDtypeStruct((1 << (2 * op.ids.size).bit_length(),), np.int32)]

    def work(self, start: Word, stop: Word) -> None:
        rows, numbers, table = self.results

        def note(i: Word, row: Word, number: Word, count: Word) -> None:
            numbers[i] = number

        self.number(rows, numbers, table, note)

    def number(
        self, rows: Buffer, buckets: Buffer, table: Buffer, note: Callable[..., None]
    ) -> Word:
        """Fills `rows` with the distinct ids in order of appearance, and returns how many they are.

        It calls `note(entry, id, its number, the count before it)`, which may overwrite the entry's
        place in `buckets`. The number of padding is the number of entries.
        """
        code = self.code
        ids = self.op.ids
        size = self.op.ids.length()
        num_rows = self.op.num_rows[0]
        mask = table.length() - 1
        seed = compiler.seed(code)
        code.call("memset", table.data, 0xFF, table.length() * 4)

        def hash_id(i: Word) -> None:
            buckets[i] = _mix(ids[i] ^ seed) & mask

        def insert(i: Word, count: Word) -> list[Word]:
            code.prefetch(table.data + buckets[(i + _AHEAD).at_most(size - 1)] * 4, 4)
            listed = ids[i].within(num_rows)
            rows[count] = row = listed.choose(ids[i], num_rows)  # It stays only if the id is new.

            def found(bucket: Word) -> list[Word]:
                stored = table[bucket]
                return [bucket, stored, (stored < 0).choose(count, stored)]

            bucket, stored, number = code.while_loop(
                lambda _, __, k: rows[k].differs(row),
                lambda at, *_: found((at + 1) & mask),
                *found(buckets[i]),
            )
            table[bucket] = listed.choose(number, stored)
            note(i, row, listed.choose(number, size), count)
            return [count + (listed & (stored < 0)).choose(1, 0)]

        def pad(k: Word) -> None:
            rows[k] = num_rows

        code.loop(0, size, hash_id)
        (count,) = code.loop(0, size, insert, code.word(0))
        code.loop(count, size, pad)
        return count


class Grouping(Numbering):
    """`GroupIds`: the ids are numbered, and then the entries are sorted by counting."""

    @staticmethod
    def scratch(op: Any) -> list[Any]:
        return [*Numbering.scratch(op), *[jax.ShapeDtypeStruct((op.ids.size + 1,), np.int32)] * 2]

    def work(self, start: Word, stop: Word) -> None:
        *own, table, firsts, lengths = self.results
        code = self.code
        groups = IdGroups(*own)
        size = self.op.ids.length()
        ranks = groups.first  # Each entry's place in its group, until `place` is done with it.
        code.call("memset", lengths.data, 0, lengths.length() * 4)

        def note(i: Word, row: Word, number: Word, count: Word) -> None:
            groups.ids[i] = row
            groups.number[i] = number
            firsts[count] = i
            ranks[i] = rank = lengths[number]
            lengths[number] = rank + 1

        def open_group(k: Word, total: Word) -> list[Word]:
            groups.bounds[k] = total
            return [total + lengths[k]]

        def place(i: Word) -> None:
            number = groups.number[i]
            groups.order[groups.bounds[number] + ranks[i]] = i
            groups.first[i] = groups.holder[i] = firsts[number]

        groups.size[0] = self.number(groups.rows, groups.number, table, note)
        firsts[size] = size
        code.loop(0, size + 1, open_group, code.word(0))
        code.loop(0, size, place)


def _mix(x: Word) -> Word:
    """Every bit of the id reaches every bit of the bucket, so no pattern collides under a seed."""
    for multiplier in (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35):
        x = (x ^ x >> 32) * multiplier
    return x >> 32
