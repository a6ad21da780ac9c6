"""The kernels of the hash table of keys. They choose by selects, since hits come in no order."""

import functools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from optim_rules._backends.cpu import pages
from optim_rules._backends.cpu.arithmetic import Arithmetic, vector
from optim_rules._backends.cpu.code import I32, I64, Word
from optim_rules._backends.cpu.ffi import Buffer
from optim_rules._backends.cpu.kernel import Kernel
from optim_rules._backends.key_operations import OLDEST, WAYS, FindKeys, Placed

_AHEAD = 16
_SOON = 4  # A key that needs a row takes much longer than one that has it.
_BATCH = 2048


class Finding(Kernel):
    """`FindKeys`. An item is a key."""

    chunk = 1024

    def start(self) -> Word:
        return self.op.keys.length()

    def work(self, start: Word, stop: Word) -> None:
        (found,) = self.results

        def find(i: Word) -> None:
            for first in _buckets(self.op, (i + _AHEAD).at_most(stop - 1)):
                self.code.prefetch(self.op.stored.data.field(first), 8 * WAYS)
            found[i] = _row_of(self.op, i)

        self.code.loop(start, stop, find)


class Placing(Kernel):
    """`PlaceKeys`, on one thread."""

    def overwritten(self) -> Sequence[Buffer]:
        return self.op.arrays

    def start(self) -> Word:
        for array in self.op.arrays if pages.are_on_request() else ():
            self.code.call(pages.ADVISE, array.data, array.length(len(array.shape)) * 4)
        return self.code.word(1)

    def work(self, start: Word, stop: Word) -> None:
        code = self.code
        op = self.op
        placed = Placed(*self.results)
        size = op.found.length()
        last_row = op.last_used.length() - 1
        now = op.now[0]
        missing = code.stack(_BATCH + 1)

        def note(i: Word, is_first: Word, row: Word, key: Word) -> None:
            """Uses a row. `key` is the one that it had."""
            placed.changed[i] = is_first.choose(row, -1)
            placed.old_keys.data.field(i).store(is_first.choose(key, 0))
            time = op.last_used[row]
            placed.old_times[i] = is_first.choose(time, 0)
            op.last_used[row] = is_first.choose(now, time)

        def mark(i: Word) -> None:
            code.prefetch(op.last_used.data + op.found[(i + _AHEAD).at_most(size - 1)] * 4, 4)
            is_found = op.found[i].within(last_row)
            row = is_found.choose(op.found[i], last_row)
            placed.rows[i] = is_found.choose(row, -1)
            placed.fresh[i] = -1
            note(i, is_found & op.last_used[row].differs(now), row, _key(op.find.keys, i))

        def note_if_missing(i: Word, count: Word) -> list[Word]:
            missing.field(count).store(i)  # It is kept by moving on, so that nothing branches.
            is_missing = (placed.rows[i] < 0) & _key(op.find.keys, i).differs(-1)
            return [count + is_missing.choose(1, 0)]

        def insert(count: Word, k: Word) -> None:
            for first in _buckets(op.find, missing.field((k + _SOON).at_most(count - 1)).load()):
                code.prefetch(op.find.stored.data.field(first), 8 * WAYS)
                code.prefetch(op.last_used.data + first * 4, 4 * WAYS)
            i = missing.field(k).load()
            placed.rows[i] = _row_of(op.find, i)  # An earlier occurrence may have got one.
            best = self._best_row(i)
            with code.when((placed.rows[i] < 0) & (best > -1)):
                note(i, best > -1, best, _key(op.find.stored, best))
                op.find.stored.data.field(best).store(_key(op.find.keys, i))
                placed.rows[i] = best
                placed.fresh[i] = best

        def batch(i: Word) -> None:
            (count,) = code.loop(i, (i + _BATCH).at_most(size), note_if_missing, code.word(0))
            code.loop(0, count, functools.partial(insert, count))

        code.loop(0, size, mark)
        code.loop(0, size, batch, step=_BATCH)

    def _best_row(self, i: Word) -> Word:
        """The one that a key would take, or -1."""
        op = self.op
        last_row = op.last_used.length() - 1
        best = self.code.word(-1)
        highest = self.code.word(0)
        for rows in _candidates(op.find, i):
            are_free = [_key(op.find.stored, x).equals(-1) & (x < last_row) for x in rows]
            emptiness = sum((x.choose(1, 0) for x in are_free), self.code.word(OLDEST))
            for row, is_free in zip(rows, are_free):
                age = ((op.now[0] - op.last_used[row]) & 2**32 - 1).at_most(OLDEST)
                score = is_free.choose(emptiness, (row < last_row).choose(age, 0))
                best = (score > highest).choose(row, best)
                highest = highest.at_least(score)
        return best


def _key(keys: Buffer, i: Word) -> Word:
    return keys.data.field(i).load()


def _buckets(op: FindKeys, i: Word) -> list[Word]:
    return [op.buckets[i * 2 + k] for k in range(2)]


def _candidates(op: FindKeys, i: Word) -> list[list[Word]]:
    """The rows of each of a key's buckets. The last row stands in for any outside the table."""
    last_row = op.stored.length() - 1
    starts = (first.at_least(0) for first in _buckets(op, i))
    return [[(first + k).at_most(last_row) for k in range(WAYS)] for first in starts]


def _row_of(op: FindKeys, i: Word) -> Word:
    """It compares a whole bucket at once. Lanes beyond the table are not read, and hold padding."""
    code = i.code
    key = _key(op.keys, i)
    kind = Arithmetic(code, np.dtype("int64"))
    lanes = ir.Constant(vector(I64, WAYS), [*range(WAYS)])
    none = kind.constant(-1, WAYS)
    found = none
    for first in (x.at_least(0) for x in _buckets(op, i)):
        rows = kind.apply("add", kind.spread(first.value, WAYS), lanes)
        are_inside = kind.compare("<", rows, kind.spread(op.stored.length().value, WAYS))
        pointer = op.stored.data.field(first).pointer(none.type)
        operands = pointer, ir.Constant(I32, 4), are_inside, none
        keys = code.intrinsic(f"llvm.masked.load.v{WAYS}i64.p0", none.type, *operands)
        matches = kind.compare("==", keys, kind.spread(key.value, WAYS))
        found = code.builder.select(matches, rows, found)
    row = code.intrinsic(f"llvm.vector.reduce.smax.v{WAYS}i64", I64, found)
    return key.equals(-1).choose(-1, Word(code, row))
