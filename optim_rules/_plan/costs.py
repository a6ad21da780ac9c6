"""Whether a table is stepped sooner on every row than on its listed ones.

The costs are in nanoseconds, and were fitted to steps on two CPU cores. They are fixed, and nothing
is timed, so that a run repeats.
"""

import math

from optim_rules._catch_up.series import Series
from optim_rules._plan.plan import LeafGroup

_ELEMENT = 0.15  # To read or write one, in the cache. In memory it is three times that.
_CACHE = 2**23  # In elements.
_SCATTER = 0.4  # To add an element to a dense gradient.
# A step on listed rows, and each entry of it: with no catch-up, with one, and with a series.
_PLAIN, _CATCH_UP, _SERIES = (20_000, 15), (60_000, 35), (60_000, 90)
_KERNEL = 3000  # To call those of a lookup and of its gradient.
_REPLAYED_ROW, _REPLAYED_ELEMENT = 3, 0.2


def scatter_is_faster(elements: int) -> bool:
    """Whether XLA builds a dense gradient from so many elements sooner than a kernel does."""
    return elements * _SCATTER < _KERNEL


def dense_is_faster(group: LeafGroup, shape: tuple[int, ...], entries: int) -> bool:
    """For a table of this shape, whose gradient would list so many entries."""
    rows, width = math.prod(shape[: group.axes]), math.prod(shape[group.axes :])
    row = width * (2 + len(group.step.stored))  # A dense gradient is written, and then read.
    dense = rows * row * _ELEMENT * (1 if rows * row <= _CACHE else 3) + entries * width * _SCATTER

    catch_up = None if group.idle.is_still else group.catch_up
    step, entry = _SERIES if catch_up and isinstance(catch_up.head, Series) else _CATCH_UP
    step, entry = (step, entry) if catch_up else _PLAIN
    listed = step + entries * entry + min(rows, entries) * row * _ELEMENT
    if catch_up and catch_up.description == "replay":
        listed += rows * (_REPLAYED_ROW + width * _REPLAYED_ELEMENT)
    return dense < listed
