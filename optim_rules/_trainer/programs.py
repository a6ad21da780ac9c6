"""What a `Trainer` runs under `jit`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optim_rules._catch_up.tables import Divisions
from optim_rules._grad.survey import exchangeable, survey
from optim_rules._grad.traced import Leaves, Traced
from optim_rules._jax import is_empty, never, on_one_device
from optim_rules._plan.call import Call
from optim_rules._program.graph import Graph, ordered
from optim_rules._rows.row_sparse import RowSparse, recipe_of
from optim_rules._state import AnyExactState, AveragedState, Run
from optim_rules._step.apply import apply_updates
from optim_rules._step.ledger import stamps_of
from optim_rules._step.update import Paths
from optim_rules._trainer import batches, editing
from optim_rules._trainer.chains import Chains
from optim_rules._trainer.objective import Objective
from optim_rules._trainer.optimizer import Chain, dense_state, with_own_remedies
from optim_rules._trainer.run import arguments, rest_of_model, statistics
from optim_rules._trainer.strategy import Strategy, choose, found_tables, near_ceiling
from optim_rules._tree.paths import LeafPath, Static, Tree, by_path, replace_by_path
from optim_rules._tree.selection import Tables, select


@dataclasses.dataclass(frozen=True, eq=False)
class Programs:
    """For runs that lie on their devices in one way.

    Attributes:
        tables: None if the Trainer finds them.
        found: the tables that have been found so far, by the paths of a model's leaves. A lazy run
            does not record them, and a batch need not read them all.
        counts_may_stop: a count is near its ceiling.
    """

    objective: Objective
    chains: Chains
    tables: Tables | None
    divisions: Divisions = dataclasses.field(default_factory=dict)
    found: dict[tuple[LeafPath, ...], set[LeafPath]] = dataclasses.field(default_factory=dict)
    counts_may_stop: bool = False

    def chain(self, run: Run) -> Chain:
        return self.chains.for_model(run.stored, run.rest, by_path(run.state))

    def named(self, weights: Tree) -> Paths | None:
        if self.tables is None:
            return None
        is_empty = isinstance(self.tables, list | tuple) and not self.tables
        return () if is_empty else select(self.tables, by_path(weights))

    def planned(self, run: Run, batch: Tree, extra: dict[str, Any]) -> tuple[Traced, Strategy]:
        traced = self.objective.trace(run.stored, run.rest, batch)
        chain, named = self.chain(run), self.named(run.stored)
        if chain.is_exact:
            plan = chain.update.plan(Call(None, run.state, run.stored))
        else:
            tables = stamps_of(run.state) if isinstance(run.state, AnyExactState) else named
            tables = self._lazy_tables(chain, run.stored, traced) if tables is None else tables
            axes = {k: max({1, *x.axes}) for k, x in survey(traced).items() if k in tables}
            with with_own_remedies():
                plan = chain.plan(run.stored, axes, {"value": traced.types.loss} | extra)
        divisions = {} if plan.takes_entries else self._exchangeable(traced, run)
        parts = self.objective.microbatches
        strategy = choose(plan, run, traced, named is not None, parts, divisions)
        return traced, near_ceiling(strategy) if self.counts_may_stop else strategy

    def step(self, run: Run, batch: Tree, extra: dict[str, Any]) -> tuple[Run, Any]:
        _check_taken(self.chain(run), run.stored, extra)
        update, (traced, strategy) = self.chain(run).update, self.planned(run, batch, extra)
        current = {k: x.ndim for k, x in stamps_of(run.state).items() if k in strategy.dense}
        weights, state = run.stored, run.state
        if current and strategy.entries:
            weights, state = update.flush(weights, state, self.divisions, current)
        elif current:
            weights, state = update.settled(weights, state, self.divisions)
        lagging = [x.among(strategy.entries) for x in update.lagging(weights, state)]
        outcome, grads = self.objective.gradient(
            traced, Run(weights, run.rest, state), batch, strategy, lagging
        )

        weights, extra = replace_by_path(weights, outcome.written), {"value": outcome.loss} | extra
        call = Call(grads, state, weights, extra, True, current, _after(outcome.loss, grads))
        with with_own_remedies():
            updates, state = update.run(call)
        updates = replace_by_path(updates, dict.fromkeys(statistics(weights)))
        run = Run(apply_updates(weights, updates), outcome.rest, state)
        result = (outcome.loss, outcome.aux) if self.objective.has_aux else outcome.loss
        return run, (result, outcome.changes)

    def evaluate(self, function: Callable[..., Any], averaged: bool, run: Run, batch: Tree) -> Any:
        lagging = self.chain(run).update.lagging(run.stored, run.state)
        lagging = [dataclasses.replace(x, shown=-1) for x in lagging] if averaged else lagging

        def of_leaves(leaves: Leaves) -> Any:
            weights = optax.tree.cast_like(replace_by_path(run.stored, leaves), run.stored)
            own = jax.tree.map(lambda x: x, batch)  # NNX lets a trace change only its own objects.
            call = functools.partial(function, *arguments(weights, run.rest), own)
            return batches.with_changes(call, own)

        leaves = _weights(run, averaged)
        traced, stale = Traced(of_leaves, leaves), [x for x in lagging if x.is_stale]
        return traced.at_current_rows(leaves, stale, self._exchangeable(traced, run))

    def flushed(self, run: Run) -> Run:
        weights, state = self.chain(run).update.settled(run.stored, run.state, self.divisions)
        return Run(weights, run.rest, state)

    def params(self, averaged: bool, run: Run) -> tuple[Tree, Tree]:
        weights = replace_by_path(run.stored, _weights(self.flushed(run), averaged))
        weights = optax.tree.cast_like(weights, run.stored)
        return jax.tree.map(jnp.copy, (weights, rest_of_model(run.rest)))

    def opt_state(self, run: Run) -> Tree:
        state = dense_state(self.flushed(run).state)
        return jax.tree.map(jnp.copy, state.inner if isinstance(state, AveragedState) else state)

    def set_rows(self, run: Run, path: LeafPath, ids: Tree, rows: Tree) -> tuple[Run, None]:
        return editing.set_rows(self.chain(run), path, run, ids, rows), None

    def offsets(self, run: Run, batch: Tree) -> Static:
        traced = self.objective.trace(run.stored, run.rest, batch)
        return Static(tuple(batches.offsets_in(traced, len(jax.tree.leaves(batch)))))

    def loss_jaxpr(self, run: Run, batch: Tree) -> Static:
        return Static(self.objective.trace(run.stored, run.rest, batch).jaxpr)

    def _lazy_tables(self, chain: Chain, weights: Tree, traced: Traced) -> set[LeafPath]:
        """Those that this batch reads by row, and known ones that it does not read at all."""
        tables = set(found_tables(chain, weights, traced))
        unread = {k for k, x in survey(traced).items() if not (x.elements or x.misuse)}
        unread = {k for k in unread - set(statistics(weights)) if by_path(weights)[k].ndim}
        if unread and tuple(traced.paths) not in self.found:
            raise ValueError(
                f"This batch does not read {sorted(unread)}, and a lazy run does not record which "
                "leaves are tables. Call trainer.init with an example batch, or name `tables`."
            )
        known = self.found.setdefault(tuple(traced.paths), set())
        known |= tables
        return tables | (known & unread)

    def _exchangeable(self, traced: Traced, run: Run) -> Divisions:
        if not self.divisions:
            return {}
        lagging = self.chain(run).update.lagging(run.stored, run.state)
        return exchangeable(traced, by_path(run.stored), self.divisions, lagging)


def _check_taken(chain: Chain, weights: Tree, extra: dict[str, Any]) -> None:
    """Refuses a keyword of `step` that nothing in the chain reads."""
    if not extra:
        return

    def update(extra: dict[str, Any], weights: Tree, state: Tree) -> Tree:
        return chain.dense.update(weights, state, weights, **{"value": jnp.zeros(()), **extra})

    state = jax.eval_shape(chain.dense.init, weights)
    graph = Graph(jax.make_jaxpr(update)(extra, weights, state))
    used = set(ordered([*graph.outputs, *graph.effects]))
    inputs = iter(graph.inputs)
    for name in sorted(extra):
        nodes = [next(inputs) for _ in jax.tree.leaves(extra[name])]
        if nodes and used.isdisjoint(nodes):
            raise TypeError(
                f"step got {name}=, which no stage of the optimizer takes. Leave it out; what the "
                "loss needs goes in the batch."
            )


def _after(loss: jax.Array, grads: Tree) -> jax.Array:
    """False, once the forward and the backward pass are done."""
    arrays = [loss]
    for x in by_path(grads).values():
        arrays += [recipe_of(x).entries.sources[0].array if isinstance(x, RowSparse) else x]
    usable = (x for x in arrays if on_one_device(x) and not is_empty(x))
    firsts = (lax.slice(x, [0] * x.ndim, [1] * x.ndim).reshape(()) for x in usable)
    return never(sum((x.real.astype(jnp.float32) for x in firsts), jnp.float32(0)))


def _weights(run: Run, averaged: bool) -> Leaves:
    leaves = by_path(run.stored)
    if not averaged:
        return leaves
    return by_path(dense_state(run.state).average) | {k: leaves[k] for k in statistics(run.stored)}
