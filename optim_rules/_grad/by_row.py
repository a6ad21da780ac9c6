"""A function's dense gradients of some tables, found again as the rows that they list."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optim_rules._backends.dispatch import gather
from optim_rules._backends.division import Division
from optim_rules._backends.exchange import Shares
from optim_rules._backends.movement import replicate
from optim_rules._backends.operations import IdGroups
from optim_rules._backends.sources import Entries, Source, row_types
from optim_rules._catch_up.choice import Table
from optim_rules._engine.analysis import Analysis
from optim_rules._engine.commits import Commit, ListedRows
from optim_rules._engine.families import Hints
from optim_rules._engine.planning import Terms, plan_of
from optim_rules._engine.running import Runner, Writing
from optim_rules._engine.traced import Traced
from optim_rules._program.row_function import RowFunction, trace_rows
from optim_rules._rows.ids import id_dtype
from optim_rules._rows.row_sparse import RowSparse, from_entries, from_shares
from optim_rules._tree.paths import LeafPath, Leaves, Static, Tree

Gradients = Callable[[Leaves], tuple[Tree, Leaves]]  # From tables to a result and their gradients.


def with_sparse_gradients(
    function: Gradients, tables: Leaves, summed: bool
) -> tuple[Tree, dict[LeafPath, RowSparse]]:
    """Calls the function at the cost of the rows that it reads.

    The engine is given a step that adds each gradient to an array. What it would write is the
    gradient's entries.
    """
    traced, analysis = _analysed(function, tables)
    for i, path in enumerate(tables):
        reason = _why_dense(analysis, i, len(tables))
        if reason:
            raise _misuse(path, reason)

    arguments = [*tables.values()] * 2
    positions = range(len(arguments))
    # Outside `jit` the entries would be gathered anyway. An exchange loses their order.
    staged = {i: x for i, x in enumerate(arguments) if summed and isinstance(x, jax.core.Tracer)}
    divisions = {i: Division.of(x) for i, x in staged.items()}
    plan = plan_of(
        analysis, {}, {i: x for i, x in divisions.items() if x}, Terms(required=positions)
    )
    laggings = [group.owing_nothing(arguments) for group in plan.groups]
    runner = Runner(analysis, plan, [Writing.RETURNED] * len(laggings))
    results, stepped = runner.on_all(laggings, arguments)

    gradients = {}
    for group, (lagging, commit) in zip(plan.groups, stepped):
        assert isinstance(commit, Commit)
        for family, table, work in zip(group.families, lagging.tables, commit.work):
            if work:
                gradients[family.arguments[0]] = _as_gradient(
                    commit.step, work, table, family.extent, summed
                )
    by_path = {path: gradients.get(i) or _no_rows(x) for i, (path, x) in enumerate(tables.items())}
    return traced.result(results)[-1], by_path


def dense_gradients(function: Gradients, tables: Leaves) -> dict[LeafPath, str]:
    """The tables that `with_sparse_gradients` would refuse, each with the reason."""
    _, analysis = _analysed(function, tables)
    reasons = {path: _why_dense(analysis, i, len(tables)) for i, path in enumerate(tables)}
    return {path: reason for path, reason in reasons.items() if reason}


def _analysed(function: Gradients, tables: Leaves) -> tuple[Traced, Analysis]:
    """The step's arguments are an array to add each gradient to, and then the tables."""

    def step(sums: list[jax.Array], arrays: list[jax.Array]) -> Tree:
        result, gradients = function(dict(zip(tables, arrays)))
        return [x + gradients[path] for x, path in zip(sums, tables)], arrays, result

    traced = Traced(step, [*tables.values()], [*tables.values()])
    return traced, Analysis(traced.jaxpr, Hints(dict.fromkeys(range(2 * len(tables)))))


def _why_dense(analysis: Analysis, position: int, num_tables: int) -> str | None:
    """Why a table's gradient is not just the sum of some entries, if it is not."""
    refused = analysis.refused
    if position in refused:
        return refused.get(position + num_tables, refused[position])
    family = analysis.family_at(position)
    if family is None or any(i < num_tables for i in family.arguments[1:]):
        return "it is combined with another table before the lookup"
    absence = analysis.families[family]
    if absence is None or not absence.idle.is_still:
        return "it may have a gradient in rows that are not looked up"
    if family.step and not family.step.is_linear:
        return "it has a derivative that is not linear in the looked-up rows'"
    return None


def _as_gradient(
    step: RowFunction,
    work: ListedRows | Shares,
    table: Table,
    extent: tuple[int, ...],
    summed: bool,
) -> RowSparse:
    """What a step would add to a table, as a `RowSparse`.

    A gradient is linear in its entries, so the step's arithmetic can be done on each of them.
    """
    _, *others = table.members
    listed: jax.Array | IdGroups
    if isinstance(work, Shares):
        assert work.rows is not None
        entries = Entries.stored(work.rows)
        ids = listed = replicate(work.ids)
    else:
        assert work.entries is not None
        entries = work.entries
        listed = work.groups
        ids = work.groups.ids
    # They are read now, since a step that took the table as a source could not write it in place.
    parts = [entries, *map(Entries.stored, gather(Source(x, ids, len(extent)) for x in others))]
    types = [row_types([x]) for x in parts]
    function = trace_rows(_added_to_zero, (step, Static(len(extent))), types)
    if isinstance(work, Shares) and not others:
        rows = work.division.mapped(function, [entries.sources[0].array])
        return from_shares(dataclasses.replace(work, rows=rows), summed=summed)
    return from_entries(listed, Entries.composed(function, parts), extent, summed=summed)


def _added_to_zero(
    shared: tuple[RowFunction, Static], rows: list[list[jax.Array]]
) -> list[jax.Array]:
    step, axes = shared
    inflows, *others = rows
    like = step.results[0]
    total, *_ = step(*inflows, jnp.zeros(like.shape, like.dtype), *jax.tree.leaves(others))
    return [total.reshape(1, *like.shape[axes.value :])]


def _no_rows(table: jax.Array) -> RowSparse:
    ids = jnp.zeros(0, id_dtype(len(table)))
    return RowSparse.from_rows(ids, jnp.zeros((0, *table.shape[1:]), table.dtype), len(table))


def _misuse(path: LeafPath, reason: str) -> ValueError:
    return ValueError(
        f"The table {path!r}{reason.removeprefix('it')}, so its gradient is not sparse. For tied "
        "weights, leave it out of `tables` and train it densely. Apply an L2 term to the looked-up "
        "rows, or use weight decay. If no gradient is wanted there, wrap it in "
        "jax.lax.stop_gradient."
    )
