"""The operations of a hash table that gives rows to 64-bit keys.

A key is two uint32, the low one first. With all bits set it is padding, and marks a free row. It
may lie in either of two **buckets**, each of which is `WAYS` rows in a run. The last row is never
used.
"""

from typing import Any, NamedTuple

import numpy as np
from jax.core import ShapedArray

from optim_rules._jax import pytree

Operand = Any  # An array; while an operation is lowered, its type or a kernel's buffer.
WAYS = 8
PADDING = np.uint32(2**32 - 1)
# A row's age stops here. A free row counts as older, by the number of free rows in its bucket.
OLDEST = 2**31 - 2 - WAYS


@pytree
class FindKeys:
    """Returns each key's row, or -1.

    Attributes:
        stored: each row's key.
        buckets: for each of `keys`, the first rows of its two buckets.
    """

    stored: Operand
    keys: Operand
    buckets: Operand

    def results(self) -> ShapedArray:
        return ShapedArray(self.keys.shape[:1], np.dtype("int32"))


class Placed(NamedTuple):
    """What `PlaceKeys` returns. All but the last two have an element for each key.

    Attributes:
        fresh: the row that this occurrence of a key was given, or -1.
        changed: the row, if this is the first key to use it, and otherwise -1.
        old_keys, old_times: what a `changed` row held before. They are 0 for any other.
    """

    rows: Operand
    fresh: Operand
    changed: Operand
    old_keys: Operand
    old_times: Operand
    stored: Operand
    last_used: Operand


@pytree
class PlaceKeys:
    """Marks the rows that were `found` as used, and then gives each other key a row, in turn.

    That is a free row of its emptier bucket, or else the one that was used longest ago, unless that
    was `now`. Of equal rows it is the first. The two arrays are written in place.

    Attributes:
        last_used: the time of each row, modulo 2**32.
    """

    find: FindKeys
    last_used: Operand
    found: Operand
    now: Operand

    @property
    def arrays(self) -> list[Operand]:
        return [self.find.stored, self.last_used]

    def results(self) -> Placed:
        rows = self.find.results()
        keys, stored, times = (
            ShapedArray(x.shape, x.dtype) for x in (self.find.keys, *self.arrays)
        )
        return Placed(rows, rows, rows, keys, rows.update(dtype=times.dtype), stored, times)
