"""What is timed, and the seeded data that every side gets."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RATE, DECAY, MOMENTUM, EPSILON = 0.01, 0.9, 0.9, 1e-6
# Arrays of the parameter's size that each rule keeps beside it.
SLOTS = dict(
    momentum=1,
    rmsprop=1,
    rmsprop_momentum=2,
    centered_momentum=3,
    adadelta=2,
    adagrad=1,
    rowwise_adagrad=0,
    adam=2,
    adamw=2,
)


@dataclasses.dataclass(frozen=True)
class Work:
    """One workload. The defaults are the standard sparse one.

    Attributes:
        kind: "update" is a step from ids and their gradient rows; "train" also looks the rows up
            and differentiates; "dense" is a step on dense leaves; "recommender" is a whole model.
        tables: the number of tables, or of dense leaves.
        bag: how many of the ids are pooled into each row that "train" looks up.
        spread: "skewed", "uniform" or "equal".
        cycle: the number of batches, and so the longest gap that exact mode meets.
        leaves: dense leaves of 4,096 elements that "train" has beside the tables.
    """

    rule: str = "rmsprop_momentum"
    kind: str = "update"
    rows: int = 1_000_000
    width: int = 64
    ids: int = 8192
    tables: int = 1
    bag: int = 1
    spread: str = "skewed"
    cycle: int = 16
    leaves: int = 0

    def table(self) -> np.ndarray:
        block = np.random.default_rng(0).standard_normal((1009, self.width), np.float32)
        return np.resize(block, (self.rows, self.width))

    def gradient(self) -> np.ndarray:
        shape = self.rows if self.kind == "dense" else self.ids // self.bag, self.width
        return np.resize(np.random.default_rng(1).standard_normal(2**19, np.float32), shape)

    def batches(self) -> np.ndarray:
        """Ids of shape (cycle, tables, ids)."""
        rng = np.random.default_rng(2)
        uniform = rng.random((self.cycle, self.tables, self.ids))
        ranks = {
            "skewed": self.rows**uniform - 1,
            "uniform": self.rows * uniform,
            "equal": 0 * uniform,
        }[self.spread]
        return rng.permutation(self.rows)[ranks.astype(np.int64)].astype(np.int32)

    def probe(self) -> np.ndarray:
        """Rows of the first table by which two sides' results are compared."""
        return np.arange(min(self.rows, 64)) if self.kind == "dense" else self.batches()[0, 0, :64]

    def bytes_moved(self) -> int:
        """The least traffic: the gradient read, and each touched array read and written once."""
        given = touched = self.rows
        if self.kind != "dense":
            given, touched = self.ids, len(np.unique(self.batches()[0, 0]))
        return self.tables * 4 * self.width * (given + 2 * touched * (1 + SLOTS[self.rule]))


class Runner(NamedTuple):
    """One side, ready to be timed.

    Attributes:
        step: makes the step for a batch number, and waits for it.
        read: rows of the first table.
        facts: measurements other than step times.
    """

    step: Callable[[int], object]
    read: Callable[[np.ndarray], np.ndarray]
    facts: dict
