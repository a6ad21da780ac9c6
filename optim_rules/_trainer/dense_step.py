"""The dense step that a `Trainer` writes, and running it through the engine."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.tables import Lagging, stamped
from optim_rules._engine.analysis import Analysis
from optim_rules._engine.families import Family, Hints
from optim_rules._engine.planning import Group, Plan
from optim_rules._engine.probing import tied
from optim_rules._engine.running import Runner, Writing
from optim_rules._engine.traced import Traced
from optim_rules._grad.by_row import dense_gradients, with_sparse_gradients
from optim_rules._grad.lazy import lazy
from optim_rules._rows.hashing import mixed
from optim_rules._rows.rounding import rounded_at_random
from optim_rules._state import Run
from optim_rules._step.apply import apply_gradients
from optim_rules._trainer.ledger import Divisions, Ledger, leaves_of, with_trees
from optim_rules._trainer.objective import Objective, Outcome
from optim_rules._trainer.optimizer import Chain, dense_state, seed_of, slots_of
from optim_rules._tree.paths import LeafPath, Leaves, Paths, Tree, by_path, replace_by_path


class DenseStep:
    """One step of dense training on a batch. Its arguments are the run's `leaves_of`.

    Attributes:
        loss: the objective, traced.
    """

    def __init__(
        self, objective: Objective, chain: Chain, run: Run, batch: Tree, extra: Mapping[str, object]
    ) -> None:
        self._objective = objective
        self._chain = chain
        self._run = run
        self._batch = batch
        self._extra = extra
        self._weights = chain.as_trained(run.stored)
        self.loss = objective.trace(self._weights, run.rest, batch)

    def analysed(
        self, axes: Mapping[LeafPath, int | None], *, lazily: bool, counts_may_stop: bool = False
    ) -> "Analysed":
        """Traces the step, and has the engine look for tables among the leaves in `axes`.

        A table that is stepped `lazily` has no stale row. The loss then gets it as one more
        argument, which it may read in any way.
        """
        weights = self._weights
        state = dense_state(self._run.state)
        leaves = by_path(weights)
        read = [path for path in axes if lazily]

        def step(weights: Tree, state: Tree, arrays: list[jax.Array]) -> Tree:
            outcome, grads = self._gradient(replace_by_path(weights, dict(zip(read, arrays))))
            weights = replace_by_path(weights, outcome.written)
            extra = {"value": outcome.loss, **self._extra}
            weights, state = self._chain.step(grads, state, weights, extra)
            new = by_path(weights)
            gradients = by_path(grads)
            weights = replace_by_path(weights, {k: tied(new[k], gradients[k]) for k in read})
            return weights, state, arrays, outcome._replace(written={})

        traced = Traced(step, weights, state, [leaves[path] for path in read])
        positions = {path: i for i, path in enumerate(leaves)}
        twins = {i: positions[path] for i, path in enumerate(read, len(leaves_of(self._run)))}
        candidates = {positions[path]: x for path, x in axes.items()} | dict.fromkeys(twins)
        resting = [*self._chain.resting(weights, state), *twins]
        slots = slots_of(axes, weights, state)
        hints = Hints(candidates, None, resting, counts_may_stop, slots=slots)
        analysed = Analysed(traced, Analysis(traced.jaxpr, hints), twins)
        for check in (self._combined, self._with_dense_gradients):
            refused = check(analysed)
            if refused:
                hints = hints._replace(refused={**hints.refused, **refused})
                analysed = analysed._replace(analysis=Analysis(traced.jaxpr, hints))
        return analysed

    def _combined(self, analysed: "Analysed") -> dict[int, str]:
        """The families that have several weights. A run keeps its books for each by itself."""
        count = len(by_path(self._weights))
        refused = {}
        for family in analysed.analysis.families:
            positions = {analysed.twins.get(i, i) for i in family.arguments}
            if sum(i < count for i in positions) > 1:
                refused[family.arguments[0]] = "it is combined with another parameter, row by row"
        return refused

    def _with_dense_gradients(self, analysed: "Analysed") -> dict[int, str]:
        """The tables of which a lazy step would drop some of the gradient.

        Only one that the loss does more with than look it up can be such.
        """
        analysis = analysed.analysis
        leaves = [*by_path(self._weights).items()]
        doubtful = [i for twin, i in analysed.twins.items() if analysis.family_at(twin) is None]
        positions = {leaves[i][0]: i for i in doubtful if i not in analysis.refused}
        tables = dict(leaves[i] for i in positions.values())
        dense = dense_gradients(self._of_tables, tables) if tables else {}
        return {positions[path]: reason for path, reason in dense.items()}

    def entry_by_entry(self, tables: Paths) -> tuple[Run, Outcome]:
        """The lazy step of a rule that takes a row's entries in turn, which no dense step can."""
        weights = self._run.stored
        arrays = {path: x for path, x in by_path(weights).items() if path in tables}
        (outcome, grads), rows = with_sparse_gradients(self._of_tables, arrays, summed=False)
        extra = {"value": outcome.loss, **self._extra}
        weights, state = apply_gradients(
            lazy(self._chain.tx),
            replace_by_path(grads, rows),
            self._run.state,
            replace_by_path(weights, outcome.written),
            **extra,
        )
        return Run(weights, outcome.rest, state), outcome

    def _of_tables(self, tables: Leaves) -> tuple[tuple[Outcome, Tree], Leaves]:
        """The outcome with the other leaves' gradients, and those of the tables."""
        outcome, grads = self._gradient(replace_by_path(self._weights, tables))
        return (outcome, replace_by_path(grads, dict.fromkeys(tables))), by_path(grads)

    def _gradient(self, weights: Tree) -> tuple[Outcome, Tree]:
        return self._objective.gradient(self.loss, weights, self._run.rest, self._batch)


class Analysed(NamedTuple):
    """A traced step, and what the engine finds in it.

    Attributes:
        twins: the arguments that the loss reads in place of a table, each with that one's position.
    """

    traced: Traced
    analysis: Analysis
    twins: dict[int, int]

    def reason(self, position: int) -> str | None:
        """Why a candidate cannot be a table, if so. A use by the loss says most."""
        refused = self.analysis.refused
        own = (i for i, twin in self.twins.items() if twin == position and i in refused)
        return refused[next(own, position)] if position in refused else None

    def is_listed(self, position: int) -> bool:
        """Whether the step reads or writes a candidate by row."""
        families = self._families(position)
        return families[0] is not None and any(x and x.entries for x in families)

    def is_unread(self, position: int) -> bool:
        return all(x and not x.entries for x in self._families(position))

    def _families(self, position: int) -> list[Family | None]:
        own = (i for i, twin in self.twins.items() if twin == position)
        return [self.analysis.family_at(i) for i in (position, *own)]


def stepped(
    run: Run, ledger: Ledger, step: Analysed, plan: Plan, divisions: Divisions
) -> tuple[Run, Outcome]:
    """Carries out a plan. A table that takes a dense step is first brought up to date."""
    dense = ledger.held.keys() - plan.held.keys()
    run = ledger.caught_up(run, dense, divisions)
    books = ledger.unpack(run)
    leaves = leaves_of(run)
    arguments = leaves + [leaves[i] for i in step.twins.values()]
    by_row = {i for family in plan.families for i in family.arguments}
    for i, like in enumerate(step.traced.jaxpr.in_avals):  # A dense step is made in float32.
        if i not in by_row and arguments[i].dtype != like.dtype:
            arguments[i] = arguments[i].astype(like.dtype)
    seed = seed_of(run.state)
    laggings = [_arrays_of(group, ledger, books, arguments) for group in plan.groups]
    laggings = [dataclasses.replace(x, seed=seed) for x in laggings]
    runner = Runner(step.analysis, plan, [Writing.MADE] * len(laggings))
    results, after = runner.on_all(laggings + [books[k] for k in plan.read], arguments)
    weights, state, _, outcome = step.traced.result(results)
    if seed is not None:
        weights = _as_stored(weights, run.stored, seed)
    run = with_trees(run._replace(rest=outcome.rest), weights, state)

    books = ledger.unpack(run)
    ticked = {}
    for group, (lagging, _) in zip(plan.groups, after):
        for family, table in zip(group.families, lagging.tables):
            held = ledger.held.get(family.arguments[0])
            if held:
                books[held.lagging].tables[held.table] = table
                ticked[held.lagging] = lagging
    for k, lagging in ticked.items():
        tables = books[k].tables
        for place, family in enumerate(ledger.groups[k].families):
            if lagging.clock and family.arguments[0] in dense:
                table = tables[place]
                tables[place] = Table(table.members, stamped(table.times, lagging.clock.now))
        books[k] = lagging.with_tables(tables)
    return ledger.repack(run, books), outcome


def _as_stored(weights: Tree, stored: Tree, seed: jax.Array) -> Tree:
    """Rounds the weights that have taken a dense step. No two of them share their draws."""
    leaves, structure = jax.tree.flatten(weights)
    for k, (x, like) in enumerate(zip(leaves, jax.tree.leaves(stored))):
        if x.dtype != like.dtype:
            rows = jnp.arange(len(x)) if x.ndim else jnp.zeros((), np.int32)
            leaves[k] = rounded_at_random(x, like.dtype, rows, mixed(seed) + np.uint32(k))
    return jax.tree.unflatten(structure, leaves)


def _arrays_of(
    group: Group, ledger: Ledger, books: list[Lagging], arguments: list[jax.Array]
) -> Lagging:
    """The arrays of one of a plan's groups, which may be only part of one of the ledger's."""
    held = [ledger.held[x.arguments[0]] for x in group.families if x.arguments[0] in ledger.held]
    if not held:
        return group.owing_nothing(arguments)
    lagging = books[held[0].lagging].among(x.table for x in held)
    return dataclasses.replace(lagging, catch_up=group.absence.catch_up)
