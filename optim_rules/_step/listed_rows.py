"""The sparse step, for every rule and mode: a row function, run on the rows that gradients list."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.dispatch import run_all
from optim_rules._backends.exchange import Arrival, Shares, alike, exchange
from optim_rules._backends.movement import keep_rows, replicate
from optim_rules._backends.operations import Entries, Source, StepElements, StepRows, Take
from optim_rules._catch_up.motion import Vectors
from optim_rules._plan.call import Call, Key
from optim_rules._plan.plan import LeafGroup, Plan
from optim_rules._program.graph import Values
from optim_rules._program.row_function import RowFunction, RowType, one_row, trace_rows
from optim_rules._rows.listing import Recipe
from optim_rules._rows.row_sparse import RowSparse, from_arrival, listing_of, recipe_of, relisted
from optim_rules._rows.seal import CHANGED
from optim_rules._rules.numerics import wide_square
from optim_rules._rules.rule import Duplicates
from optim_rules._step.totals import totals
from optim_rules._tree.paths import LeafPath, Tree


@dataclasses.dataclass(frozen=True)
class Applied:
    """Stands in a tree of updates for one that has been added already."""

    param: jax.Array


Results = dict[Key, jax.Array | RowSparse | Applied]


class TableWork(NamedTuple):
    """One table's arguments to a row function.

    Attributes:
        param: None if `update` was not given the parameters.
        fetched: in exact mode, arrays with each listed row's current values at its first entry.
    """

    path: LeafPath
    gradient: RowSparse
    recipe: Recipe
    param: jax.Array | None
    slots: dict[Key, jax.Array]
    fetched: Sequence[jax.Array] = ()

    @property
    def shares(self) -> Shares | None:
        """Those of the gradient, if they can go to the owners of these arrays."""
        shares, arrays = self.recipe.shares, (self.param, self.slots)
        return shares if shares and shares.division.suits(arrays, len(shares.extent)) else None

    @property
    def types(self) -> tuple[list[RowType], list[RowType], RowType, list[RowType]]:
        """Those of a row of the gradients, of the fetched arrays, the parameter and the slots."""
        like, axes = one_row(self.gradient.values), listing_of(self.gradient).axes
        results = self.recipe.entries.function.results
        taken = [dataclasses.replace(like, dtype=x.dtype) for x in results]
        param = like if self.param is None else one_row(self.param, axes)
        slots = [one_row(x, axes) for x in self.slots.values()]
        return taken, [*map(one_row, self.fetched)], param, slots


Step = Callable[[Tree, Sequence[TableWork], bool], list[Vectors]]


def work_of(group: LeafGroup, path: LeafPath, call: Call) -> TableWork:
    gradient = relisted(call.leaves[Key("gradient", path)], group.axes)
    if listing_of(gradient).seal:
        raise ValueError(CHANGED)
    dtype, recipe = group.step.gradients[0].aval.dtype, recipe_of(gradient)
    if group.duplicates is not Duplicates.SUMMED or dtype != gradient.dtype:
        values = Source(gradient.values.astype(dtype))
        squares = group.duplicates is Duplicates.SQUARED_FIRST
        entries = Entries.of(_with_square, values) if squares else Entries.stored(values.array)
        recipe = Recipe(entries, Take.EACH if group.duplicates is Duplicates.IN_TURN else Take.SUM)
    if recipe.shares and not group.step.fits_any_mesh:
        recipe = recipe._replace(shares=None)
    slots = slots_of(group, path, call)
    return TableWork(path, gradient, recipe, call.leaves[Key("param", path)], slots)


def slots_of(group: LeafGroup, path: LeafPath, call: Call) -> dict[Key, jax.Array]:
    return {Key("state", name): call.leaves[Key("state", name)] for name in group.leaves[path]}


def shared_values(plan: Plan, call: Call) -> Values:
    """What no table's rows enter, and the totals, worked out from the listed rows."""
    known = {node: call.leaves[key] for node, key in plan.inputs.items()}
    for nodes, gradient, term in plan.totals:
        step = RowFunction.of([gradient], [term], known)
        gradients = {path: call.leaves[Key("gradient", path)] for path in nodes.values()}
        rows = [relisted(gradients[path], plan.group_of(path).axes) for path in nodes.values()]
        (op,) = {node.op for node in nodes}
        known |= {x: total.astype(x.aval.dtype) for x, total in zip(nodes, totals(op, step, rows))}
    return known


def step_group(
    step: Step, shared: Tree, tables: Sequence[TableWork], fused: bool, skips_idle_rows: bool
) -> Results:
    """Steps a group of tables, at their owners if they are on a mesh. Returns updates and slots.

    Args:
        step: `step_rows`, or a function like it that takes `shared` first.
        shared: a tree of all the other arrays that it needs.
        tables: their rows have the same types.
        fused: add each update to its parameter in the same pass.
        skips_idle_rows: dense training would change rows that the gradients do not list.
    """
    fused = (
        fused and tables[0].recipe.take is not Take.EACH
    )  # Updates are summed, and rounded once.
    shares, results = [x.shares for x in tables], Results()
    for positions in alike(shares):
        own = [tables[k] for k in positions]
        run = functools.partial(_at_owners, step) if shares[positions[0]] else step
        for table, (first, *new) in zip(own, run(shared, own, fused)):
            update = Applied(first) if fused else _as_update(table, first, skips_idle_rows)
            results |= {Key("gradient", table.path): update, **dict(zip(table.slots, new))}
    return results


def step_rows(function: RowFunction, tables: Sequence[TableWork], fused: bool) -> list[Vectors]:
    """One operation, of a function from `(*gradients, *fetched, parameter, *slots)`.

    For each table it returns the new parameter if `fused`, and else the update; then the new slots.
    """
    (gradients, fetched, param, slots), has_param = tables[0].types, tables[0].param is not None
    rows = [*gradients, *fetched], param if has_param else None, slots
    function = trace_rows(_applying if fused else _updating, function, rows)

    def operation(table: TableWork) -> StepRows:
        listing, (entries, take, _) = listing_of(table.gradient), table.recipe
        own, slots = (table.param,) * has_param, tuple(table.slots.values())
        read, written = ((), own + slots) if fused else (own, slots)
        sources = tuple(map(Source, table.fetched))
        op = StepRows(function, listing.groups, entries, sources, read, written, take, listing.axes)
        return op.uncleared()

    return [outputs + written for outputs, written in run_all(map(operation, tables))]


def _at_owners(step: Step, shared: Tree, tables: Sequence[TableWork], fused: bool) -> list[Vectors]:
    """Like `step`. Unless it is `fused`, each entry gets its row's update back."""
    shares: Any = [x.shares for x in tables]
    params, slots = [x.param for x in tables], [[*x.slots.values()] for x in tables]

    def visit(shared: Tree, read: Tree, written: Tree, arrivals: list[Arrival]) -> Tree:
        local = []
        for table, arrival, param, own in zip(tables, arrivals, read or written[0], written[1]):
            rows = from_arrival(arrival, table.recipe.take)
            local += [
                TableWork(table.path, rows, recipe_of(rows), param, dict(zip(table.slots, own)))
            ]
        results = step(shared, local, fused)
        firsts, slots = [x[0] for x in results], [x[1:] for x in results]
        if fused:
            return (firsts, slots), []
        return (None, slots), [Source(x, own.groups.first) for x, own in zip(firsts, arrivals)]

    if fused:
        (firsts, slots), _ = exchange(visit, shares, shared, None, (params, slots))
    else:
        like = jax.eval_shape(lambda: step(shared, tables[:1], False)[0][0])
        answer = jax.ShapeDtypeStruct(like.shape[1:], like.dtype)
        (_, slots), firsts = exchange(visit, shares, shared, params, (None, slots), answer)
    return [[first, *new] for first, new in zip(firsts, slots)]


def _as_update(table: TableWork, rows: jax.Array, skips_idle_rows: bool) -> RowSparse:
    listing, each = listing_of(table.gradient), table.recipe.take is Take.EACH
    gradients, _, param, _ = table.types
    if table.gradient.dtype == np.float16 != gradients[0].dtype:  # It was summed in float32.
        rows = rows.astype(param.dtype)
    stepped = listing.groups.ids < listing.num_rows if each else listing.groups.opens
    take = Take.SUM if each else Take.FIRST
    shares = table.shares and dataclasses.replace(table.shares, rows=rows, take=take)
    lazily = listing.stepped_lazily or skips_idle_rows
    listing = dataclasses.replace(listing, stepped_lazily=lazily, fetched=None)
    values = keep_rows(stepped, replicate(rows) if shares else rows)
    return RowSparse(listing, values, Recipe(Entries.stored(rows), take, shares))


def step_elements(plan: Plan, call: Call, known: Values) -> Results:
    """One fused operation for each group of dense leaves."""
    ops = {}
    for group in plan.elementwise:
        nodes = *group.step.gradients, *group.step.stored
        gradient, param, *slots = (RowType((1,), x.aval.dtype) for x in nodes)
        function = trace_rows(_applying, group.step.function(known), ([gradient], param, slots))
        for path in group.leaves:
            key, own = Key("gradient", path), slots_of(group, path, call)
            arrays = call.leaves[Key("param", path)], *own.values()
            ops[key, *own] = StepElements(function, (call.leaves[key],), arrays, call.after)
    results = zip(ops, run_all(ops.values()))
    return {k: x for keys, (param, *new) in results for k, x in zip(keys, (Applied(param), *new))}


_Rows = tuple[list[jax.Array], jax.Array | None, list[jax.Array]]


def _updating(step: RowFunction, rows: _Rows) -> list[jax.Array]:
    leading, param, slots = rows
    if param is None:  # The step does not read it.
        param = jnp.zeros(leading[0].shape, step.program.instructions[len(leading)].aval.dtype)
    update, *new = step(*leading, param, *slots)
    fitted = [x.reshape(slot.shape).astype(slot.dtype) for x, slot in zip(new, slots)]
    return [update.reshape(param.shape), *fitted]


@jax.numpy_dtype_promotion("standard")
def _applying(step: RowFunction, rows: _Rows) -> list[jax.Array]:
    """A row function's step with the update added: the new parameter, then the new slots."""
    param, (update, *slots) = rows[1], _updating(step, rows)
    assert param is not None
    return [(param + update).astype(param.dtype), *slots]


def _with_square(_: None, rows: list[jax.Array]) -> list[jax.Array]:
    return [*rows, *map(wide_square, rows)]
