"""Whether a table is stepped sooner on every row than on its listed ones.

The costs are in nanoseconds, and were fitted to steps on two CPU cores. They are fixed, and nothing
is timed, so that a run repeats.
"""

from collections.abc import Sequence
from typing import NamedTuple

from optim_rules._backends.dispatch import expects_kernels
from optim_rules._catch_up.choice import CatchUp
from optim_rules._catch_up.motion import LANES
from optim_rules._catch_up.recorded import RecordedSeries
from optim_rules._catch_up.series import Series

LARGE = 2**14  # In elements. No smaller array is stepped sooner by row.
_IN_CACHE, _IN_MEMORY = 0.15, 0.45  # To read or write an element.
_CACHE = 2**24  # In elements.
_SCATTERED, _SUMMED = 0.4, 0.25  # To add an element to a dense gradient: by XLA, and by a kernel.
_KERNEL = 3000  # To call those of a lookup and of its gradient.
_TABLE = 15_000  # To pass a table's buffers to a step, and to call kernels on them.
_GROUPED = 7  # To find an id's duplicates.
_REPLAYED_ROW = 3
_REPLAYED_ELEMENT = 0.5
_SERIES_TERM = 5  # For one stamp and one step of a ring.
_LONGEST_RING = 256  # Over more steps, Adam's quotient is no longer interpolated well.


class _Listed(NamedTuple):
    """What a step on listed rows pays once, for each entry, and for each element that it moves."""

    step: float
    entry: float
    element: float = _IN_CACHE


_PLAIN = _Listed(20_000, 25)
_CATCH_UP = _Listed(60_000, 35)
_BY_HEAD: dict[type, _Listed] = {
    Series: _Listed(60_000, 90),
    RecordedSeries: _Listed(200_000, 115, 0.55),
}


def scatter_is_faster(elements: int) -> bool:
    """Whether XLA builds a dense gradient from so many elements sooner than a kernel does."""
    return elements * _SCATTERED < _KERNEL


def joined_is_faster(entries: Sequence[int]) -> bool:
    """Whether kernels step tables with so many entries each sooner as one table.

    That spares what each costs by itself, but leaves all the duplicates to one thread.
    """
    return sum(entries) * _GROUPED <= len(entries) * _TABLE


def best_ring(catch_up: CatchUp, rows: int, entries: int) -> int | None:
    """The length of a ring that no file holds, or None if there is none.

    A longer ring leaves fewer rows overdue at each step, and makes each stamp's series longer.
    """
    shortest = catch_up.longest_gap(rows)
    if not catch_up.keeps_history or shortest is None:
        return None
    if not (isinstance(catch_up.head, RecordedSeries) and expects_kernels()):
        return shortest

    def cost(length: int) -> float:
        overdue = rows / length * _BY_HEAD[RecordedSeries].entry
        return overdue + max(min(entries, length), LANES) * length * _SERIES_TERM

    return min(
        (shortest << k for k in range(7) if shortest << k <= max(shortest, _LONGEST_RING)), key=cost
    )


def longest_gap(catch_up: CatchUp, rows: int, entries: int) -> int | None:
    """How often every row is brought up to date, if the work grows with the gap."""
    return best_ring(catch_up, rows, entries) or catch_up.longest_gap(rows)


def dense_is_faster(
    catch_up: CatchUp | None, rows: int, width: int, members: int, entries: int
) -> bool:
    """Whether to step all rows of a table with so many members, and so many entries a step."""
    row = width * (2 + members)  # A dense gradient is written, and then read.
    cached = min(rows * row, _CACHE)
    dense = cached * _IN_CACHE + (rows * row - cached) * _IN_MEMORY + entries * width * _SUMMED

    cost = _BY_HEAD.get(type(catch_up.head), _CATCH_UP) if catch_up else _PLAIN
    period = catch_up and longest_gap(catch_up, rows, entries)
    if period:
        entries += rows // period  # Those that are overdue.
    listed = cost.step + entries * cost.entry + min(rows, entries) * row * cost.element
    if catch_up and catch_up.description == "replay":
        listed += rows * (_REPLAYED_ROW + width * _REPLAYED_ELEMENT)
    return dense < listed
