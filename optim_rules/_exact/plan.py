"""Choosing how a table's rows cross their idle steps, and doing it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.operations import Source
from optim_rules._backends.xla.movement import per_row
from optim_rules._core.row import working_dtype
from optim_rules._exact.forms import Quotient, Sum, closed_form
from optim_rules._exact.idle import Clock, IdleStep
from optim_rules._exact.motion import LANES, Motion
from optim_rules._exact.powers import Decay, Power, is_steady
from optim_rules._exact.replay import LastStep, Replay
from optim_rules._exact.series import Coast, Series, terms_needed
from optim_rules._rows.ids import group

_MOST_NODES, _LONGEST_GAP = 24, 1024


class Plan:
    """A `head` for the first `length` steps of a gap, or for all if that is None, then a `tail`.

    Replay is the general plan. The others are shortcuts for steps that have a closed form.

    Attributes:
        fades: the slots that an idle step only multiplies, each with its constant.
        keeps_history: the head replays steps from their recorded scalars.
    """

    head: Motion | None = None
    tail: Motion | None = None
    length: int | None = 0
    keeps_history = False

    def __init__(self, idle: IdleStep) -> None:
        self.idle = idle
        self.dtype = working_dtype(*(node.aval.dtype for node in idle.inputs))
        self.fades: dict[int, float] = {}
        form = None if idle.run_time else closed_form(idle)
        if LastStep.fits(idle):
            self.head, self.length = LastStep(idle), np.iinfo(np.int32).max
        elif form is None or not self._find_shortcut(form):
            self.head, self.length, self.keeps_history, self.fades = Replay(idle), None, True, {}

    def _find_shortcut(self, form: Sequence[Sum]) -> bool:
        idle, dtype = self.idle, self.dtype
        for i, row in enumerate(form):
            if (
                i
                and row.keys() <= {i}
                and (fade := row[i].number if row else 0.0) is not None
                and fade >= 0
            ):
                self.fades[i] = fade
        rows = {i: row for i, row in enumerate(form) if i not in self.fades}
        terms = {term for row in rows.values() for term in row}
        feeding = {i: fade for i, fade in self.fades.items() if i in terms}
        quotient = next((term for term in terms if isinstance(term, Quotient)), None)
        if not quotient and is_steady(idle, _factors(rows)):
            self.tail = Power(idle, rows, feeding, dtype) if len(rows) > 1 or terms else None
            return True

        lengths = [terms_needed(fade, dtype) if fade < 1 else math.inf for fade in feeding.values()]
        coast = quotient and Coast.of(idle, quotient, self.fades, dtype)
        if coast:
            lengths.append(coast.length)
            feeding[coast.quotient.slot] = self.fades[coast.quotient.slot]
        elif quotient:
            return False
        # Once the fading slots have died out, this is what is left.
        rest = {i: {j: a for j, a in row.items() if j in rows} for i, row in rows.items()}
        length: Any = max(lengths, default=0)
        if length < math.inf and is_steady(idle, _factors(rest)):
            self.tail = Power(idle, rest, {}, dtype) if len(rest) > 1 or rest[0] else None
        elif length < math.inf and len(rest) == 1 and _can_tabulate(idle, rest[0]):
            self.tail = Decay(idle, rest[0][0], dtype)
        else:
            length = None
        self.length = length
        if coast and coast.num_nodes > _MOST_NODES:
            self.head = Replay(idle, leave=self.fades.keys())
            return length is not None
        self.head = Series(idle, rows, feeding, coast, dtype) if length != 0 else None
        return True

    @property
    def description(self) -> str:
        if self.keeps_history:
            return "replay"
        return "no catch-up" if self.idle.is_still else "closed form"

    def longest_gap(self, num_rows: int) -> int | None:
        """If the work grows with the gap, how often every row is brought up to date."""
        if not self.keeps_history:
            return _LONGEST_GAP if self.length is None else None
        # XLA steps all listed rows until the oldest is done, so a small table wants short gaps.
        return min(max(1 << (num_rows // 8192).bit_length(), 8), _LONGEST_GAP)

    @jax.numpy_dtype_promotion("standard")
    def coefficients(self, clock: Clock, stamps: jax.Array) -> tuple[list[Source], list[Source]]:
        """Those of the head and of the tail, for each entry of a vector of stamps."""
        # The last lane has no gap. Rows that are up to date are padding, and use it.
        padded = jnp.pad(stamps, (0, LANES - stamps.shape[0] % LANES), constant_values=-1)
        times = group(padded, clock.now)
        start, last = times.rows, padded.shape[0] - 1
        index, middle = (
            jnp.minimum(times.number[: stamps.shape[0]], last),
            self._middle(clock, start),
        )
        head = self.head.coefficients(clock, start, middle) if self.head else []
        tail = self.tail.coefficients(clock, middle, 0 * middle + clock.now) if self.tail else []
        return [Source(x, index) for x in head], [Source(x, index) for x in tail]

    @jax.numpy_dtype_promotion("standard")
    def advance(
        self,
        clock: Clock,
        numbers: Any,
        stamp: jax.Array,
        param: jax.Array,
        slots: Sequence[jax.Array],
    ) -> tuple[jax.Array, list[jax.Array]]:
        """On one row: how far it moves until now, in at least float32, and its new slots."""
        start = jnp.minimum(stamp, clock.now)
        middle, now = self._middle(clock, start), 0 * start + clock.now
        wide = [x.astype(self.dtype) if _is_float(x) else x for x in (param, *slots)]
        state = wide[0], jnp.zeros_like(wide[0]), wide[1:]
        if self.head:
            state = self.head.advance(clock, start, middle, numbers[0], state)
        if self.tail:
            state = self.tail.advance(clock, middle, now, numbers[1], state)
        return state[1], self.faded(
            clock, stamp, [x.astype(y.dtype) for x, y in zip(state[2], slots)]
        )

    @jax.numpy_dtype_promotion("standard")
    def faded(self, clock: Clock, stamp: jax.Array, slots: Sequence[jax.Array]) -> list[jax.Array]:
        """On one row: the slots, with those that only fade brought up to date."""
        gap, new = jnp.maximum(clock.now - stamp, 0).astype(self.dtype), list(slots)
        for i, fade in self.fades.items():
            if fade != 1:
                left = jnp.exp(gap * math.log(fade)) if fade else gap == 0
                new[i - 1] = (new[i - 1] * per_row(left, new[i - 1])).astype(new[i - 1].dtype)
        return new

    def _middle(self, clock: Clock, start: jax.Array) -> jax.Array:
        gap = clock.now - start
        return start + (gap if self.length is None else jnp.minimum(gap, self.length))


def _factors(rows: Mapping[int, Sum]) -> list[Any]:
    return [factor for row in rows.values() for factor in row.values()]


def _can_tabulate(idle: IdleStep, row: Sum) -> bool:
    return not idle.is_traced and len(idle.counters_of(row[0].nodes)) == 1


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
