"""A lazy step: a row function, run on the rows that sparse gradients list."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._alike import map_alike
from optim_rules._backends.dispatch import run_all
from optim_rules._backends.exchange import Arrival, Shares, exchange
from optim_rules._backends.movement import keep_rows, replicate
from optim_rules._backends.operations import StepRows, Take
from optim_rules._backends.sources import Entries, Source
from optim_rules._program.row_function import RowFunction, one_row, trace_rows
from optim_rules._rows.listing import Recipe
from optim_rules._rows.row_sparse import RowSparse, from_arrival, listing_of, recipe_of
from optim_rules._rules.numerics import wide_square
from optim_rules._rules.rule import Duplicates


@dataclasses.dataclass(frozen=True)
class Applied:
    """Stands in a tree of updates for one that has been added already."""

    param: jax.Array


Stepped = tuple[RowSparse | Applied, list[jax.Array]]  # An update, and the new slots.


class TableWork(NamedTuple):
    """One table's arguments to a row function.

    Attributes:
        param: None if `update` was not given the parameters.
    """

    gradient: RowSparse
    recipe: Recipe
    param: jax.Array | None
    slots: list[jax.Array]

    @classmethod
    def of(
        cls,
        gradient: RowSparse,
        param: jax.Array | None,
        slots: list[jax.Array],
        duplicates: Duplicates,
        dtype: np.dtype,
    ) -> "TableWork":
        """For a step that takes the gradient's entries in this way, and in this dtype."""
        if duplicates is Duplicates.SUMMED and dtype == gradient.dtype:
            return cls(gradient, recipe_of(gradient), param, slots)
        values = gradient.values.astype(dtype)
        entries = Entries.stored(values)
        if duplicates is Duplicates.SQUARED_FIRST:
            entries = Entries.of(_with_square, Source(values))
        take = Take.EACH if duplicates is Duplicates.IN_TURN else Take.SUM
        return cls(gradient, Recipe(entries, take), param, slots)

    @property
    def shares(self) -> Shares | None:
        """Those of the gradient, if they can go to the owners of these arrays."""
        shares = self.recipe.shares
        arrays = self.param, self.slots
        return shares if shares and shares.division.suits(arrays, len(shares.extent)) else None


def may_overflow(gradient: RowSparse) -> bool:
    """Whether a row's entries can look finite to `apply_if_finite` while their sum is not."""
    return not listing_of(gradient).summed and gradient.dtype == np.float16


def step_tables(step: RowFunction, tables: Sequence[TableWork], fused: bool) -> list[Stepped]:
    """Each table's update and new slots. Tables on a mesh are stepped at their owners.

    Args:
        step: from `(*gradients, parameter, *slots)` to `(update, *slots)`.
        tables: their rows have the same types.
        fused: add each update to its parameter in the same pass.
    """
    fused &= tables[0].recipe.take is not Take.EACH  # Those updates are summed, and rounded once.

    def together(own: list[TableWork]) -> Iterator[Stepped]:
        run = _at_owners if own[0].shares else _step_rows
        for table, (first, *slots) in zip(own, run(step, own, fused)):
            yield Applied(first) if fused else _as_update(table, first), slots

    return map_alike(together, tables, key=lambda x: x.shares and x.shares.kind)


def _step_rows(
    step: RowFunction, tables: Sequence[TableWork], fused: bool
) -> list[list[jax.Array]]:
    """For each table, the new parameter if `fused`, and else the update; then the new slots."""
    gradient, recipe, param, slots = tables[0]
    like = one_row(gradient.values)
    taken = [dataclasses.replace(like, dtype=x.dtype) for x in recipe.entries.function.results]
    stored = jax.tree.map(lambda x: one_row(x, listing_of(gradient).axes), (param, slots))
    function = trace_rows(applying if fused else _updating, step, (taken, *stored))

    def operation(table: TableWork) -> StepRows:
        listing = listing_of(table.gradient)
        entries, take, _ = table.recipe
        own = () if table.param is None else (table.param,)
        read, written = ((), (*own, *table.slots)) if fused else (own, tuple(table.slots))
        return StepRows(
            function, listing.groups, entries, (), read, written, take, listing.axes
        ).uncleared()

    return [outputs + written for outputs, written in run_all(map(operation, tables))]


_Written = tuple[list[jax.Array] | None, list[list[jax.Array]]]


def _at_owners(
    step: RowFunction, tables: Sequence[TableWork], fused: bool
) -> list[list[jax.Array]]:
    """Like `_step_rows`. Unless it is `fused`, each entry gets its row's update back."""
    shares = [x.recipe.shares for x in tables if x.recipe.shares]
    params = [x.param for x in tables]
    slots = [x.slots for x in tables]

    def visit(
        step: RowFunction, read: list[jax.Array] | None, written: _Written, arrivals: list[Arrival]
    ) -> tuple[_Written, list[Source]]:
        gradients = [from_arrival(x, tables[0].recipe.take) for x in arrivals]
        local = map(
            TableWork, gradients, map(recipe_of, gradients), read or written[0] or (), written[1]
        )
        results = _step_rows(step, [*local], fused)
        firsts = [x[0] for x in results]
        slots = [x[1:] for x in results]
        if fused:
            return (firsts, slots), []
        return (None, slots), [Source(x, own.groups.first) for x, own in zip(firsts, arrivals)]

    if fused:
        (firsts, slots), _ = exchange(visit, shares, step, None, (params, slots))
    else:
        answer = jax.ShapeDtypeStruct(tables[0].gradient.values.shape[1:], step.results[0].dtype)
        (_, slots), firsts = exchange(visit, shares, step, params, (None, slots), answer)
    return [[first, *new] for first, new in zip(firsts, slots)]


def _as_update(table: TableWork, rows: jax.Array) -> RowSparse:
    listing = listing_of(table.gradient)
    if may_overflow(table.gradient):  # It was summed in float32.
        rows = rows.astype(table.gradient.dtype if table.param is None else table.param.dtype)
    is_in_turn = table.recipe.take is Take.EACH
    stepped = listing.groups.ids < listing.num_rows if is_in_turn else listing.groups.opens
    take = Take.SUM if is_in_turn else Take.FIRST
    shares = table.shares and dataclasses.replace(table.shares, rows=rows, take=take)
    values = keep_rows(stepped, replicate(rows) if shares else rows)
    return RowSparse(listing, values, Recipe(Entries.stored(rows), take, shares))


_Rows = tuple[list[jax.Array], jax.Array | None, list[jax.Array]]


def _updating(step: RowFunction, rows: _Rows) -> list[jax.Array]:
    gradients, param, slots = rows
    if param is None:  # The step does not read it.
        param = jnp.zeros(gradients[0].shape, step.program.instructions[len(gradients)].aval.dtype)
    update, *new = step(*gradients, param, *slots)
    fitted = [x.reshape(slot.shape).astype(slot.dtype) for x, slot in zip(new, slots)]
    return [update.reshape(param.shape), *fitted]


@jax.numpy_dtype_promotion("standard")
def applying(step: RowFunction, rows: _Rows) -> list[jax.Array]:
    """A row function's step with the update added: the new parameter, then the new slots."""
    param = rows[1]
    assert param is not None
    update, *slots = _updating(step, rows)
    return [(param + update).astype(param.dtype), *slots]


def _with_square(_: None, rows: list[jax.Array]) -> list[jax.Array]:
    return [*rows, *map(wide_square, rows)]
