"""One of our rules on one dense or row-sparse leaf."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._backends.operations import Entries, Source, Take
from optim_rules._backends.xla.movement import keep_rows
from optim_rules._compat import is_static, on_one_device
from optim_rules._core.primitive import ROW_MASK
from optim_rules._core.row import working_dtype
from optim_rules._core.rule import Duplicates, Rule, Slots, Stage, Stages
from optim_rules._engine.stepper import Stepper, TableStep, element, taken_rows
from optim_rules._program.folding import constant, fold, number_of
from optim_rules._program.graph import Graph, ordered
from optim_rules._program.row_function import RowFunction, RowType, one_row, trace_rows
from optim_rules._rows.row_sparse import (
    Recipe,
    RowSparse,
    listing_of,
    recipe_of,
    relisted,
    with_values,
)

_warned: weakref.WeakKeyDictionary[Rule, set[str]] = weakref.WeakKeyDictionary()


class Leaves:
    """Steps the leaves of one update. Leaves of one type share a trace."""

    def __init__(self, rule: Rule, count: jax.Array, stepper: Stepper) -> None:
        self._rule, self._count, self._stepper = rule, count, stepper
        self._function = functools.cache(self._trace)
        self._facts = functools.cache(self._probe)
        self._jitted = functools.cache(lambda stages: jax.jit(self._bound(stages)))

    def step(
        self, path: str, stages: Stages, gradient: Any, param: Any, slots: Slots
    ) -> tuple[Any, Slots]:
        if not isinstance(gradient, RowSparse):
            return self._dense(stages, gradient, param, slots)
        if self._rule.reading.absent_rows_move is False or not self._changes_idle_rows(stages):
            return self._listed_rows(path, stages, gradient, param, slots)
        self._warn(path, gradient)
        return self._all_rows(stages, gradient, param, slots)

    def _dense(self, stages: Stages, gradient: Any, param: Any, slots: Slots) -> tuple[Any, Slots]:
        if self._stepper.fused and not self._is_by_row(slots) and on_one_device(gradient, param):
            function = self._function(
                stages, 1, (*slots,), *map(element, (gradient, param, *slots.values()))
            )
            result, new = self._stepper.elements(function, gradient, param, [*slots.values()])
            return result, dict(zip(slots, new))
        is_traced = isinstance(gradient, jax.core.Tracer)
        return (self._jitted if is_traced else self._bound)(stages)(gradient, param, slots)

    def _listed_rows(
        self, path: str, stages: Stages, gradient: RowSparse, param: Any, slots: Slots
    ) -> tuple[Any, Slots]:
        if self._is_by_row(slots):
            gradient = relisted(gradient, 1)
        recipe, arrays, axes = self._recipe(gradient), [*slots.values()], listing_of(gradient).axes
        taken, stored = taken_rows(gradient, recipe), [one_row(x, axes) for x in arrays]
        param_row = one_row(gradient.values) if param is None else one_row(param, axes)
        function = self._function(stages, len(taken), (*slots,), *taken, param_row, *stored)
        result, new = self._stepper.table(
            TableStep(
                path, function, gradient, recipe, param, arrays, self._changes_idle_rows(stages)
            )
        )
        return result, dict(zip(slots, new))

    def _all_rows(
        self, stages: Stages, gradient: RowSparse, param: Any, slots: Slots
    ) -> tuple[Any, Slots]:
        """Spreads the gradient over the table, for a framework whose sparse step is dense."""
        like, moves = next(iter(slots.values()), param), self._rule.reading.absent_rows_move

        def spread(values: jax.Array) -> jax.Array:
            return jnp.zeros_like(like, values.dtype) + with_values(gradient, values)

        squares = None
        if self._duplicates(gradient) is Duplicates.SQUARED_FIRST:
            squares = spread(_square(gradient.values))
        update, new = self._bound(stages)(spread(gradient.values), param, slots, squares)
        if moves is True:
            return update, new
        moves |= spread(jnp.ones_like(gradient.values)) != 0
        return keep_rows(moves, update), {k: jnp.where(moves, new[k], slots[k]) for k in slots}

    def _warn(self, path: str, gradient: RowSparse) -> None:
        entries, rows = gradient.values.shape[0], listing_of(gradient).num_rows
        if is_static(entries) and entries >= rows:
            return
        _warn_once(
            self._rule,
            "cost",
            f"A step of {self._rule.name} costs all {rows:,} rows of {path or 'the table'!r}: "
            "as in its framework, absent rows keep moving. sparse.Trainer or sparse.exact "
            "gives the same result at the cost of the rows read.",
        )

    def warn_of_shared_count(self, path: str, stages: Stages) -> None:
        """For a leaf that has no gradient, if the step count enters its arithmetic."""
        if self._facts(stages)[1]:
            _warn_once(
                self._rule,
                "count",
                f"The gradient at {path!r} is None. PyTorch would not advance its step count, but "
                f"{self._rule.name} has one for all parameters, so its later steps would differ. "
                "optim_rules.count_per_parameter(tx) counts as PyTorch does.",
            )

    def _is_by_row(self, slots: Slots) -> bool:
        return ROW_MASK in slots or any(slot.per_row for slot in self._rule.slots.values())

    def _duplicates(self, gradient: RowSparse) -> Duplicates:
        return Duplicates.SUMMED if listing_of(gradient).summed else self._rule.reading.duplicates

    def _recipe(self, gradient: RowSparse) -> Recipe:
        match self._duplicates(gradient):
            case Duplicates.IN_TURN:
                return Recipe(Entries.stored(gradient.values), Take.EACH)
            case Duplicates.SQUARED_FIRST:
                return Recipe(Entries.of(_with_square, Source(gradient.values)), Take.SUM)
        return recipe_of(gradient)

    def _bound(self, stages: Stages) -> Callable[..., tuple[jax.Array, Slots]]:
        return functools.partial(self._rule.row_step, stages, self._count)

    def _changes_idle_rows(self, stages: Stages) -> bool:
        return self._facts(stages)[0]

    def _probe(self, stages: Stages) -> tuple[bool, bool]:
        """Whether a zero gradient changes a row or its slots, and whether the count matters."""
        row, count = jax.ShapeDtypeStruct((1,), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
        stages = tuple(
            Stage(s.primitive, dict.fromkeys(s.primitive.running, 0.5) | {**s.values})
            for s in stages
        )
        step = functools.partial(self._rule.row_step, stages)
        graph = Graph(jax.make_jaxpr(step)(count, row, row, dict.fromkeys(self._rule.slots, row)))
        counter, gradient, _, *slots = graph.inputs
        update, *new = fold(graph.outputs, {gradient: constant(gradient.aval, 0)})
        return number_of(update) != 0 or new != slots, counter in ordered(graph.outputs)

    def _trace(
        self, stages: Stages, num_taken: int, names: tuple[str, ...], *rows: RowType
    ) -> RowFunction:
        def step(_: None, rows: tuple[jax.Array, ...]) -> list[jax.Array]:
            (gradient, *squares), (param, *slots) = rows[:num_taken], rows[num_taken:]
            named = dict(zip(names, slots))
            update, new = self._bound(stages)(gradient, param, named, *squares)
            return [update, *(new[name] for name in named)]

        return trace_rows(step, None, rows)


def _square(x: jax.Array) -> jax.Array:
    x = x.astype(working_dtype(x.dtype))
    return (x * x.conj()).real


def _with_square(_: None, rows: list[jax.Array]) -> list[jax.Array]:
    return [*rows, *map(_square, rows)]


def _warn_once(rule: Rule, kind: str, message: str) -> None:
    kinds = _warned.setdefault(rule, set())
    if kind not in kinds:
        kinds.add(kind)
        warnings.warn(message, stacklevel=3)
