"""Timing functions in many short turns, so that a busy machine slows them all alike."""

import itertools
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

Side = Callable[[int], object]  # It makes the step for a batch's number.


def in_turns(*sides: Side, warm: int = 4, rounds: int = 15, seconds: float = 0.08) -> np.ndarray:
    """For each round and side, the median time of a step in ms."""
    counters = [itertools.count() for _ in sides]
    for side, counter in zip(sides, counters):
        for i in itertools.islice(counter, warm):
            jax.block_until_ready(side(i))
    return np.array([[_turn(*x, seconds) for x in zip(sides, counters)] for _ in range(rounds)])


def _turn(side: Side, counter: Iterator[int], seconds: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        jax.block_until_ready(side(next(counter)))
        times.append(time.perf_counter() - started)
    return 1e3 * float(np.median(times[1:]))


def row(label: str, turns: np.ndarray) -> str:
    """A table's row for two sides: their times, and the median of the first's over the second's."""
    first, second = np.median(turns, axis=0)
    return f"| {label} | {first:.3g} | {second:.3g} | {np.median(turns[:, 0] / turns[:, 1]):.3g} |"
