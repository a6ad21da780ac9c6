"""Catch-ups whose work does not grow with the gap: a steady linear step, a scheduled decay."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import per_row, read_rows
from optim_rules._catch_up.forms import Factor, Fades, Forms
from optim_rules._catch_up.idle import Clock, IdleStep
from optim_rules._catch_up.motion import Motion, RowState, Span, by_lanes, number_at, values_at
from optim_rules._program.folding import number_of
from optim_rules._program.graph import Node, ordered

# The entries that are not zero. Leaving out the rest spares most rules a read of the parameter.
Matrix = dict[tuple[int, int], Any]
_DIGIT_BITS = 11
# A scheduled decay is tabulated, in blocks, for this many steps. Later ones are summed one by
# one, unless the schedule has ended.
_TABULATED_STEPS, _BLOCK = 2**22, 32


def is_steady(idle: IdleStep, factors: Sequence[Factor]) -> bool:
    """Whether they are constant, but perhaps for a run's first step, as under dampening."""

    def asks_if_first(node: Node) -> bool:
        counter, *others = node.operands or [None]
        return node.op == "eq" and counter in idle.counters and number_of(*others) == 0

    nodes = [node for factor in factors for node in factor.nodes]
    behind = ordered(nodes, lambda node: not (idle.is_ours and asks_if_first(node)))
    if any(x in idle.counters for x in behind) or len(idle.counters_of(nodes)) > 1:
        return False
    return all(number_at(idle, factor, count) is not None for factor in factors for count in (0, 1))


class Power(Motion):
    """A steady step is a small matrix on (parameter, slots), raised to the gap digit by digit.

    Matrices are held as their difference from the identity, which keeps a tiny decay precise.
    """

    def __init__(self, idle: IdleStep, rows: Forms, fades: Fades) -> None:
        def matrix(count: int) -> Matrix:
            entries: Any = {(i, i): 0.0 for i in rows} | {(i, i): x for i, x in fades.items()}
            entries |= {(i, j): number_at(idle, a, count) for i in rows for j, a in rows[i].items()}
            changes = {(i, j): x - (i == j != 0) for (i, j), x in entries.items()}
            return {at: x for at, x in changes.items() if x != 0}

        first, step = matrix(0), matrix(1)
        nodes = [node for row in rows.values() for factor in row.values() for node in factor.nodes]
        self._rows, self._counters, self._dtype = rows, idle.counters_of(nodes), idle.dtype
        self._opening = {at: np.array([0, x], idle.dtype) for at, x in first.items()}
        self._opens = first != step
        self._entries, self._digits = sorted(_closure(first | step)), []
        with np.errstate(all="ignore"):  # Powers of a diverging rule overflow.
            for _ in range(0, 31, _DIGIT_BITS):
                powers = {at: np.zeros(1) for at in _closure(step)}
                for _ in range(_DIGIT_BITS):
                    powers = {at: np.r_[powers[at], x] for at, x in _compose(step, powers).items()}
                    step = _compose(step, step)
                powers = {at: np.nan_to_num(x.astype(idle.dtype)) for at, x in powers.items()}
                self._digits.append(powers)

    def tabulated(self, span: Span) -> list[jax.Array]:
        matrix = jax.vmap(lambda *times: self._power(Span(span.clock, *times)))(*span[1:])
        zero = jnp.zeros_like(span.start, self._dtype)
        return [matrix[at].ravel() if at in matrix else zero for at in self._entries]

    def advance(self, span: Span, numbers: Sequence[jax.Array], state: RowState) -> RowState:
        param, drift, slots = state
        inputs, new = [param + drift, *slots], [drift, *slots]
        for (i, j), entry in zip(self._entries, numbers) if numbers else self._power(span).items():
            if i in self._rows:
                new[i] += per_row(entry, new[i]) * per_row(inputs[j], new[i])
        return param, new[0], new[1:]

    def _power(self, span: Span) -> Matrix:
        def pick(table: Matrix, index: jax.Array) -> Matrix:
            take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
            return {at: take(x, index.reshape(()), 1) for at, x in table.items()}

        (clock, start, _), gap, matrix = span, span.stop - span.start, {}
        if self._opens:
            opens = ((start + clock.offsets[self._counters[0]] == 0) & (gap > 0)).astype(gap.dtype)
            gap, matrix = gap - opens, pick(self._opening, opens)
        for i, table in enumerate(self._digits):
            matrix = _compose(pick(table, gap >> _DIGIT_BITS * i & 2**_DIGIT_BITS - 1), matrix)
        return matrix


def _compose(later: Matrix, earlier: Matrix) -> Matrix:
    """(I + later)(I + earlier) - I."""
    result = {at: later.get(at, 0) + earlier.get(at, 0) for at in sorted(later | earlier)}
    for (i, k), a in later.items():
        for (row, j), b in earlier.items():
            if row == k:
                result[i, j] = result.get((i, j), 0) + a * b
    return result


def _closure(matrix: Matrix) -> Matrix:
    """A power that has every entry that any power has."""
    square = _compose(matrix, matrix)
    return matrix if square.keys() == matrix.keys() else _closure(square)


class Decay(Motion):
    """The parameter changes by `factor` times itself, and the factor follows one counter."""

    def __init__(self, idle: IdleStep, factor: Factor) -> None:
        self._idle, self._factor, self._dtype = idle, factor, idle.dtype
        (self._counter,) = idle.counters_of(factor.nodes)
        self._levels_off = idle.is_constant_from(factor.nodes, _TABULATED_STEPS)

    def coefficients(self, span: Span) -> list[jax.Array]:
        start, stop = (x + span.clock.offsets[self._counter] for x in span[1:])
        beyond = jnp.maximum(stop - jnp.maximum(start, _TABULATED_STEPS), 0)
        if self._levels_off:  # The later steps are all alike, and at most two part blocks are left.
            start, stop = (jnp.clip(x, 0, _TABULATED_STEPS) for x in (start, stop))
        first = start + jnp.minimum(-start % _BLOCK, stop - start)
        first = jnp.maximum(first, jnp.minimum(stop, 0))  # The table starts at 0.
        last = jnp.maximum(jnp.minimum(stop - stop % _BLOCK, _TABULATED_STEPS), first)
        sums = (read_rows(x, last // _BLOCK) - read_rows(x, first // _BLOCK) for x in self._table)
        turns = 2 * (_BLOCK - 1) if self._levels_off else None
        return by_lanes(self._with_ends, turns, span.clock, start, first, last, stop, beyond, *sums)

    def advance(self, span: Span, numbers: Sequence[jax.Array], state: RowState) -> RowState:
        param, drift, slots = state
        return param, drift + per_row(numbers[0], param) * (param + drift), slots

    def _with_ends(self, _: Clock, vectors: list[jax.Array]) -> list[jax.Array]:
        """Adds the steps before the first whole block, and after the last."""
        start, first, last, stop, beyond, high, low, flips = vectors
        if self._levels_off:
            log, flip = self._terms(jnp.full_like(beyond, _TABULATED_STEPS))
            low, flips = low + jnp.where(beyond > 0, beyond * log, 0), flips + beyond * flip
        before, steps = first - start, first - start + (stop - last)

        def add(j: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            terms = self._terms(jnp.where(j < before, start + j, last + (j - before)))
            return [x + jnp.where(j < steps, term, 0) for x, term in zip(totals, terms)]

        logs, flips = lax.fori_loop(0 * steps.max(), steps.max(), add, [high + low, flips])
        change = jnp.expm1(logs)
        return [jnp.where(flips & 1 == 1, -2 - change, change)]

    def _terms(self, count: jax.Array) -> list[jax.Array]:
        """The log of the share of the parameter that a step leaves, and whether its sign flips."""
        offsets = [0] * len(self._idle.counters)
        change = self._factor.at(values_at(self._idle, [self._factor], count, offsets))
        logs = jnp.log1p(jnp.where(change < -1, -2 - change, change))
        return [jnp.maximum(logs, -80), (change < -1).astype(np.int32)]

    @functools.cached_property
    def _table(self) -> list[Any]:
        """Running sums of `_terms` at each block's start. For precision, a log is two floats."""
        terms = jax.jit(lambda: self._terms(jnp.arange(_TABULATED_STEPS, dtype=np.int32)))
        # A schedule may well be undefined after the end of the run.
        with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
            blocks = [np.asarray(x).reshape(-1, _BLOCK).sum(1, np.float64) for x in terms()]
        logs, flips = (np.cumsum(np.r_[0, np.where(np.isfinite(x), x, 0)]) for x in blocks)
        high = logs.astype(self._dtype)
        return [high, (logs - high).astype(self._dtype), flips.astype(np.int32)]
