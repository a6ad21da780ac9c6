"""The sparse step, for every rule and mode: a row step, run on the rows that a gradient lists."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._backends.dispatch import run
from optim_rules._backends.operations import Entries, Source, StepElements, StepRows, Take
from optim_rules._backends.xla.movement import keep_rows
from optim_rules._program.row_function import RowFunction, RowType, one_row, trace_rows
from optim_rules._rows.row_sparse import Recipe, RowSparse, listing_of, opens_group
from optim_rules._tree.paths import Tree


@dataclasses.dataclass(frozen=True)
class Applied:
    """Stands in a tree of updates for one that has been added already."""

    param: jax.Array


class TableStep(NamedTuple):
    """The work left on one table.

    Attributes:
        function: `(*entries, *sources, parameter, *slots)` to `(update, *slots)`.
        param: None if `update` was not given the parameters.
        skips_idle_rows: dense training would change rows that the gradient does not list.
        sources: more rows to read, one for each entry.
    """

    path: str
    function: RowFunction
    gradient: RowSparse
    recipe: Recipe
    param: jax.Array | None
    slots: Sequence[jax.Array]
    skips_idle_rows: bool
    sources: tuple[Source, ...] = ()


@dataclasses.dataclass(frozen=True)
class Stepper:
    """Runs row steps. If `fused`, it adds each update to the parameter in the same pass."""

    fused: bool = False

    def table(self, step: TableStep) -> tuple[RowSparse | Applied, list[jax.Array]]:
        """Returns the update and the new slots."""
        listing, (entries, take) = listing_of(step.gradient), step.recipe
        groups, axes, values = listing.groups, listing.axes, step.gradient.values
        unread = jnp.zeros_like(values, shape=(1,) * axes + values.shape[1:])
        param = unread if step.param is None else jnp.asarray(step.param)
        sources = *step.sources, Source(param, groups.ids, axes)
        leading = [*taken_rows(step.gradient, step.recipe), *(source.row for source in sources)]
        each = take is Take.EACH
        fused = self.fused and not each  # A row's updates are summed first, and rounded once.
        rows = leading, [one_row(slot, axes) for slot in step.slots]
        function = trace_rows(_apply if fused else _update, step.function, rows)
        if fused:
            tables = param, *step.slots
            _, (param, *slots) = run(
                StepRows(function, groups, entries, step.sources, tables, take, axes)
            )
            return Applied(param), slots

        # Under jit, an update that is only added needs no zeros between its rows.
        cleared = not isinstance(values, jax.core.Tracer)
        op = StepRows(function, groups, entries, sources, tuple(step.slots), take, axes, cleared)
        (rows,), slots = run(op)
        stepped = groups.ids < listing.num_rows if each else opens_group(groups)
        lazily = listing.stepped_lazily or step.skips_idle_rows
        recipe = Recipe(Entries.stored(rows), Take.SUM if each else Take.FIRST)
        listing = dataclasses.replace(listing, stepped_lazily=lazily)
        return RowSparse(listing, keep_rows(stepped, rows), recipe), slots

    def elements(
        self, function: RowFunction, gradient: jax.Array, param: Any, slots: Sequence[jax.Array]
    ) -> tuple[Applied, list[jax.Array]]:
        """The fused step of a dense leaf, for a function of rows of one element."""
        rows = [element(gradient), element(param)], [*map(element, slots)]
        step = trace_rows(_apply, function, rows)
        param, *slots = run(StepElements(step, gradient, (param, *slots)))
        return Applied(param), slots


class Update(abc.ABC):
    """The `update` of one of our transformations. It lets a caller choose the `Stepper`."""

    def __call__(
        self, updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Tree]:
        return self.run(updates, state, params, extra_args, Stepper())

    @abc.abstractmethod
    def run(
        self, gradients: Tree, state: Tree, params: Tree, extra: Mapping[str, Any], stepper: Stepper
    ) -> tuple[Tree, Tree]: ...


def taken_rows(gradient: RowSparse, recipe: Recipe) -> list[RowType]:
    """The types of the rows that a step gets from the gradient."""
    like = one_row(gradient.values)
    return [dataclasses.replace(like, dtype=row.dtype) for row in recipe.entries.function.results]


def element(x: Any) -> RowType:
    return RowType((1,), jnp.result_type(x))


def _update(step: RowFunction, rows: tuple[list[jax.Array], list[jax.Array]]) -> list[jax.Array]:
    leading, slots = rows
    update, *new = step(*leading, *slots)
    fitted = [x.reshape(slot.shape).astype(slot.dtype) for x, slot in zip(new, slots)]
    return [update.reshape(leading[-1].shape), *fitted]


@jax.numpy_dtype_promotion("standard")
def _apply(step: RowFunction, rows: tuple[list[jax.Array], list[jax.Array]]) -> list[jax.Array]:
    param, (update, *slots) = rows[0][-1], _update(step, rows)
    return [(param + update).astype(param.dtype), *slots]
