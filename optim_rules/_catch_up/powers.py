"""Catch-ups whose work does not grow with the gap: a steady linear step, a scheduled decay."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import per_row, read_rows
from optim_rules._catch_up.forms import Factor, Fades, Forms, Number
from optim_rules._catch_up.idle import Clock, IdleStep
from optim_rules._catch_up.motion import (
    Motion,
    Span,
    Vectors,
    by_lanes,
    decayed,
    number_at,
    values_at,
)
from optim_rules._program.folding import number_of
from optim_rules._program.graph import Node, ordered

# The entries that differ from the identity's. Most rules then need not read the parameter.
Matrix = dict[tuple[int, int], Any]
_DIGIT_BITS = 11
# A scheduled decay is tabulated, in blocks, for this many steps. Later ones are summed one by
# one, unless the schedule has ended.
_TABULATED_STEPS = 2**22
_BLOCK = 32


def is_steady(idle: IdleStep, factors: Sequence[Factor]) -> bool:
    """Whether they are constant, but perhaps for a run's first step, as under dampening."""

    def asks_if_first(node: Node) -> bool:
        counter, *others = node.operands or [None]
        return node.op == "eq" and counter in idle.counters and number_of(*others) == 0

    nodes = [node for factor in factors for node in factor.nodes]
    behind = ordered(nodes, lambda node: not asks_if_first(node))
    if any(x in idle.counters for x in behind) or len(idle.counters_of(nodes)) > 1:
        return False
    return all(number_at(idle, factor, count) is not None for factor in factors for count in (0, 1))


class Power(Motion):
    """A steady step is a small matrix on (parameter, slots), raised to the gap digit by digit."""

    def __init__(self, idle: IdleStep, rows: Forms, fades: Fades) -> None:
        def matrix(count: int) -> Matrix:
            entries: Any = {(i, i): 0.0 for i in rows} | {(i, i): x for i, x in fades.items()}
            entries |= {(i, j): number_at(idle, a, count) for i in rows for j, a in rows[i].items()}
            entries[0, 0] += 1  # The parameter's form is that of its update.
            return {at: x for at, x in entries.items() if x != (at[0] == at[1])}

        first = matrix(0)
        step = matrix(1)
        nodes = [node for row in rows.values() for factor in row.values() for node in factor.nodes]
        self._counters = idle.counters_of(nodes)
        self._dtype = idle.dtype
        self._entries = [at for at in sorted(_closure(first | step)) if at[0] in rows]
        self._opening = None
        if first != step:
            self._opening = {
                (i, j): np.array([i == j, x], idle.dtype) for (i, j), x in first.items()
            }
        with np.errstate(all="ignore"):  # Powers of a diverging rule overflow.
            digits = [*_digits(step)]
            self._digits = jax.tree.map(lambda x: np.nan_to_num(x.astype(idle.dtype)), digits)
            # Short gaps come often, so what rounding takes from their factors would add up.
            lost = {at: x - self._digits[0][at] for at, x in digits[0].items() if at[0] == at[1]}
            self._lost = {at: np.nan_to_num(x.astype(idle.dtype)) for at, x in lost.items()}

    def tabulated(self, span: Span) -> Vectors:
        numbers = jax.vmap(lambda *times: self._power(Span(span.clock, *times)))(
            span.start, span.stop
        )
        return [x.ravel() for x in numbers]

    def advance(self, span: Span, numbers: Sequence[jax.Array], row: Vectors) -> Vectors:
        remaining = iter(numbers or self._power(span))
        new = list(row)
        sums: list[Number] = [0] * len(row)
        for i, j in self._entries:
            if i == j:
                new[i] = decayed(row[i], next(remaining), next(remaining))
            else:
                sums[i] += per_row(next(remaining), row[i]) * per_row(row[j], row[i])
        return [x + total for x, total in zip(new, sums)]

    def _power(self, span: Span) -> Vectors:
        """A number for each entry. One on the diagonal is followed by itself minus 1."""

        def pick(table: Matrix, index: jax.Array) -> Matrix:
            take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
            return {at: take(x, index.reshape(()), 1) for at, x in table.items()}

        gap = span.stop - span.start
        matrix: Matrix = {}
        if self._opening is not None:
            is_first = span.start + span.clock.offsets[self._counters[0]] == 0
            opens = (is_first & (gap > 0)).astype(gap.dtype)
            gap -= opens
            matrix = pick(self._opening, opens)
        digits = [gap >> _DIGIT_BITS * i & 2**_DIGIT_BITS - 1 for i in range(len(self._digits))]
        for table, digit in zip(self._digits, digits):
            matrix = _product(pick(table, digit), matrix)
        lost = pick(self._lost, digits[0])
        numbers = []
        for i, j in self._entries:
            number = matrix.get((i, j), jnp.full(1, i == j, self._dtype))
            numbers += [number, number - 1 + lost.get((i, j), 0)] if i == j else [number]
        return numbers


def _digits(step: Matrix) -> Iterator[Matrix]:
    """For each digit of a gap, the matrix for each value of that digit."""
    for _ in range(0, 31, _DIGIT_BITS):
        powers = {(i, j): np.full(1, float(i == j)) for i, j in _closure(step)}
        for _ in range(_DIGIT_BITS):
            powers = {at: np.r_[powers[at], x] for at, x in _product(step, powers).items()}
            step = _product(step, step)
        yield powers


def _product(later: Matrix, earlier: Matrix) -> Matrix:
    ones = {(i, i): 1 for at in later | earlier for i in at}
    result: Matrix = {}
    for (i, k), a in (ones | later).items():
        for (row, j), b in (ones | earlier).items():
            if row == k:
                result[i, j] = result[i, j] + a * b if (i, j) in result else a * b
    return {at: x for at, x in result.items() if not isinstance(x, int)}  # No 1 that was implied.


def _closure(matrix: Matrix) -> Matrix:
    """A power that has every entry that any power has."""
    square = _product(matrix, matrix)
    return matrix if square.keys() == matrix.keys() else _closure(square)


class Decay(Motion):
    """The parameter changes by `factor` times itself, and the factor follows one counter."""

    def __init__(self, idle: IdleStep, factor: Factor) -> None:
        self._idle = idle
        self._factor = factor
        self._dtype = idle.dtype
        (self._counter,) = idle.counters_of(factor.nodes)
        self._levels_off = idle.is_constant_from(factor.nodes, _TABULATED_STEPS)

    def coefficients(self, span: Span) -> list[jax.Array]:
        start, stop = (x + span.clock.offsets[self._counter] for x in (span.start, span.stop))
        beyond = jnp.maximum(stop - jnp.maximum(start, _TABULATED_STEPS), 0)
        if self._levels_off:  # The later steps are all alike, and at most two part blocks are left.
            start, stop = (jnp.clip(x, 0, _TABULATED_STEPS) for x in (start, stop))
        first = start + jnp.minimum(-start % _BLOCK, stop - start)
        first = jnp.maximum(first, jnp.minimum(stop, 0))  # The table starts at 0.
        last = jnp.maximum(jnp.minimum(stop - stop % _BLOCK, _TABULATED_STEPS), first)
        table = map(jnp.asarray, self._table)
        sums = (read_rows(x, last // _BLOCK) - read_rows(x, first // _BLOCK) for x in table)
        turns = 2 * (_BLOCK - 1) if self._levels_off else None
        vectors = start, first, last, stop, beyond, *sums
        return by_lanes(self._with_ends, turns, span.clock, *vectors, wanted=span.wanted)

    def advance(self, span: Span, numbers: Sequence[jax.Array], row: Vectors) -> Vectors:
        return [decayed(row[0], *numbers), *row[1:]]

    def _with_ends(self, _: Clock, vectors: list[jax.Array]) -> list[jax.Array]:
        """Adds the steps before the first whole block, and after the last."""
        start, first, last, stop, beyond, high, low, flips = vectors
        if self._levels_off:
            log, flip = self._terms(jnp.full_like(beyond, _TABULATED_STEPS))
            low = low + jnp.where(beyond > 0, beyond * log, 0)
            flips = flips + beyond * flip
        before = first - start
        steps = first - start + (stop - last)

        def add(j: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            terms = self._terms(jnp.where(j < before, start + j, last + (j - before)))
            return [x + jnp.where(j < steps, term, 0) for x, term in zip(totals, terms)]

        logs, flips = lax.fori_loop(0 * steps.max(), steps.max(), add, [high + low, flips])
        return [jnp.where(flips & 1 == 1, -jnp.exp(logs), jnp.exp(logs)), jnp.expm1(logs)]

    def _terms(self, count: jax.Array) -> list[jax.Array]:
        """The log of the share of the parameter that a step leaves, and whether its sign flips."""
        offsets = [0] * len(self._idle.counters)
        change = self._factor.at(values_at(self._idle, [self._factor], count, offsets))
        logs = jnp.log1p(jnp.where(change < -1, -2 - change, change))
        return [jnp.maximum(logs, -80), jnp.astype(change < -1, np.int32)]

    @functools.cached_property
    def _table(self) -> list[np.ndarray]:
        """Running sums of `_terms` at each block's start. For precision, a log is two floats."""
        terms = jax.jit(lambda: self._terms(jnp.arange(_TABULATED_STEPS, dtype=np.int32)))
        # A schedule may well be undefined after the end of the run.
        with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
            blocks = [np.asarray(x).reshape(-1, _BLOCK).sum(1, np.float64) for x in terms()]
        logs, flips = (np.cumsum(np.r_[0, np.where(np.isfinite(x), x, 0)]) for x in blocks)
        high = logs.astype(self._dtype)
        return [high, (logs - high).astype(self._dtype), flips.astype(np.int32)]
