"""What a `Trainer` runs under `jit`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules._backends.division import Division
from optim_rules._backends.movement import take_rows
from optim_rules._engine.analysis import Analysis
from optim_rules._engine.families import Hints
from optim_rules._engine.planning import Plan, Terms, plan_of
from optim_rules._engine.running import Runner
from optim_rules._engine.traced import Traced
from optim_rules._grad.lazy import takes_entries
from optim_rules._program.graph import Graph
from optim_rules._state import Run, RunState
from optim_rules._trainer import batches, editing
from optim_rules._trainer.chains import Chains
from optim_rules._trainer.dense_step import Analysed, DenseStep, stepped
from optim_rules._trainer.finding import Finder
from optim_rules._trainer.ledger import Ledger, leaves_of
from optim_rules._trainer.objective import Objective
from optim_rules._trainer.optimizer import Chain, dense_state
from optim_rules._trainer.run import arguments, rest_of_model, statistics
from optim_rules._tree.paths import LeafPath, Static, Tree, by_path, owner_of

FOREIGN = np.uint32(1)  # The fingerprint of a run that was stepped while it owed another chain.


class Planned(NamedTuple):
    """A step on one batch, with its plan. `in_turn` has the tables if their rule takes entries."""

    step: DenseStep
    analysed: Analysed
    plan: Plan
    in_turn: list[LeafPath]


@dataclasses.dataclass(frozen=True, eq=False)
class Programs:
    """A Trainer's pure functions, for runs that lie on their devices in one way.

    Attributes:
        divisions: those of the weights, where they are known.
        counts_may_stop: a count is negative, or near its ceiling.
    """

    objective: Objective
    chains: Chains
    finder: Finder
    divisions: Mapping[LeafPath, Division] = dataclasses.field(default_factory=dict)
    counts_may_stop: bool = False

    def chain(self, run: Run) -> Chain:
        return self.chains.for_model(run.stored, run.rest, by_path(run.state))

    def ledger(self, run: Run) -> Ledger:
        stamps = by_path(run.state.stamps) if isinstance(run.state, RunState) else {}
        axes = {path: x.ndim for path, x in stamps.items()}
        return self.finder.ledger(self.chain(run), run.stored, dense_state(run.state), axes)

    def planned(self, run: Run, batch: Tree, extra: Mapping[str, object]) -> Planned:
        chain = self.chain(run)
        step = DenseStep(self.objective, chain, run, batch, extra)
        analysed, tables = self.finder.in_step(chain, step, run, self.counts_may_stop)
        leaves = leaves_of(run)
        families = [x for x in analysed.analysis.families if x.arguments[0] in tables]
        in_turn = not chain.is_exact and any(map(takes_entries, families))
        if in_turn and chain.has_stamps:
            raise ValueError(
                "This optimizer steps once for each of a row's entries, which a moving average "
                "cannot follow. Leave average= out, or use exact=True, which sums the entries."
            )
        if in_turn and chain.rounds_stochastically:
            raise ValueError(
                "This optimizer steps once for each of a row's entries, which stochastic rounding "
                "cannot follow. Leave rounding= out, or use exact=True, which sums the entries."
            )
        # A dense gradient would sum a narrow table's entries in its own dtype.
        required = [i for i in tables if in_turn or leaves[i].dtype.itemsize < 4]
        ledger = self.ledger(run)
        flagged = [i for x in ledger.groups if x.absence.nan_check for i in x.arguments]
        terms = Terms(tables, [*required, *analysed.twins], len(leaves), flagged)
        divisions = self._divisions(run)
        divisions |= {i: divisions[k] for i, k in analysed.twins.items() if k in divisions}
        plan = plan_of(analysed.analysis, ledger.held, {} if in_turn else divisions, terms)
        paths = [*by_path(run.stored)]
        return Planned(step, analysed, plan, [paths[x.arguments[0]] for x in families if in_turn])

    def step(self, run: Run, batch: Tree, extra: dict[str, object]) -> tuple[Run, Tree]:
        _check_taken(self.chain(run), run.stored, extra)
        step, analysed, plan, in_turn = self.planned(run, batch, extra)
        if in_turn:
            new, outcome = step.entry_by_entry(in_turn)
        else:
            new, outcome = stepped(run, self.ledger(run), analysed, plan, self._divisions(run))
        is_owing = any(group.absence.catch_up for group in plan.groups)
        new = self._signed(run, new, is_owing)
        loss = self._unless_foreign(new, outcome.loss)
        result = (loss, outcome.aux) if self.objective.has_aux else loss
        return new, (result, outcome.changes)

    def evaluate(
        self, function: Callable[..., Tree], averaged: bool, run: Run, batch: Tree
    ) -> Tree:
        """The function's result, and what it has assigned to the batch's variables."""

        def of_weights(weights: Tree) -> Tree:
            own = jax.tree.map(lambda x: x, batch)  # NNX lets a trace change only its own objects.
            model = arguments(self.chain(run).as_trained(weights), run.rest)
            return batches.with_changes(functools.partial(function, *model, own), own)

        return self._on_weights(of_weights, averaged, run)

    def rows(self, path: LeafPath, run: Run, ids: jax.Array) -> jax.Array:
        return self._on_weights(lambda x: take_rows(by_path(x)[path], ids), False, run)

    def _on_weights(self, function: Callable[[Tree], Tree], averaged: bool, run: Run) -> Tree:
        """Calls a function on the current weights. It flushes only a table that is used whole."""
        ledger = self.ledger(run)
        sources = _positions_of_weights(run, averaged)
        divisions = self._divisions(run)

        def of_weights(arrays: list[jax.Array]) -> Tree:
            weights = jax.tree.unflatten(jax.tree.structure(run.stored), arrays)
            return function(optax.tree.cast_like(weights, run.stored))

        leaves = leaves_of(run)
        traced = Traced(of_weights, [leaves[i] for i in sources])
        held = {k: ledger.held[i] for k, i in enumerate(sources) if i in ledger.held}
        candidates: dict[int, int | None] = {
            k: None
            for k, x in enumerate(leaves[: len(sources)])
            if x.ndim and not isinstance(run.state, RunState)
        }
        candidates |= {k: x.kind.axes for k, x in held.items()}
        analysis = Analysis(traced.jaxpr, Hints(candidates, only_reads=True))
        plan = plan_of(
            analysis,
            held,
            {k: divisions[i] for k, i in enumerate(sources) if i in divisions},
            Terms(),
        )
        books = ledger.unpack(run)
        whole = leaves_of(ledger.caught_up(run, held.keys() - plan.held.keys(), divisions))
        runner = Runner(analysis, plan, ())
        results, _ = runner.on_all([books[k] for k in plan.read], [whole[i] for i in sources])
        return self._unless_foreign(run, traced.result(results))

    def flushed(self, run: Run) -> Run:
        ledger = self.ledger(run)
        return self._signed(run, ledger.caught_up(run, ledger.held, self._divisions(run)), False)

    def params(self, averaged: bool, run: Run) -> tuple[Tree, Tree]:
        leaves = leaves_of(self.flushed(run))
        arrays = (leaves[i] for i in _positions_of_weights(run, averaged))
        weights = optax.tree.cast_like(
            jax.tree.unflatten(jax.tree.structure(run.stored), arrays), run.stored
        )
        return jax.tree.map(jnp.copy, (self._unless_foreign(run, weights), rest_of_model(run.rest)))

    def opt_state(self, run: Run) -> Tree:
        return jax.tree.map(
            jnp.copy, self._unless_foreign(run, dense_state(self.flushed(run).state))
        )

    def set_rows(self, run: Run, path: LeafPath, ids: Tree, rows: Tree) -> tuple[Run, None]:
        return editing.set_rows(self.chain(run), self.ledger(run), path, run, ids, rows), None

    def offsets(self, run: Run, batch: Tree) -> Static:
        traced = self._loss(run, batch)
        return Static(tuple(batches.offsets_in(traced, len(jax.tree.leaves(batch)))))

    def loss_jaxpr(self, run: Run, batch: Tree) -> Static:
        return Static(self._loss(run, batch).jaxpr)

    def _loss(self, run: Run, batch: Tree) -> Traced:
        return self.objective.trace(self.chain(run).as_trained(run.stored), run.rest, batch)

    def _divisions(self, run: Run) -> dict[int, Division]:
        """How each of `leaves_of` lies on the mesh.

        An Auto mesh hides them under `jit`. There a slot or average follows its parameter.
        """
        if not self.divisions:
            return {}
        found = {}
        for i, (path, x) in enumerate(by_path((run.stored, dense_state(run.state))).items()):
            owner = owner_of(LeafPath(path[1:]), self.divisions)
            division = Division.of(x) or (None if owner is None else self.divisions[owner])
            if division and (division.mesh.auto_axes or Division.of(x)):
                found[i] = division
        return found

    def _is_foreign(self, run: Run) -> jax.Array:
        """Whether its rows owe steps to another chain. Under a user's `jit`, that cannot raise."""
        fingerprint = run.state.fingerprint_else_upgrade
        return (fingerprint != 0) & (fingerprint != self.ledger(run).fingerprint)

    def _unless_foreign(self, run: Run, tree: Tree) -> Tree:
        def marked(x: object) -> object:
            if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact):
                return jnp.where(self._is_foreign(run), jnp.nan, x)
            return x

        return jax.tree.map(marked, tree) if isinstance(run.state, RunState) else tree

    def _signed(self, old: Run, new: Run, is_owing: bool) -> Run:
        if not isinstance(new.state, RunState):
            return new
        own = self.ledger(old).fingerprint * np.uint32(is_owing)
        fingerprint = jnp.where(self._is_foreign(old), FOREIGN, own)
        return new._replace(state=new.state._replace(fingerprint_else_upgrade=fingerprint))


def _check_taken(chain: Chain, weights: Tree, extra: dict[str, object]) -> None:
    """Refuses a keyword of `step` that nothing in the chain reads."""
    if not extra:
        return

    def update(extra: dict[str, object], weights: Tree, state: Tree) -> Tree:
        return chain.tx.update(weights, state, weights, **{"value": jnp.zeros(()), **extra})

    state = jax.eval_shape(chain.tx.init, weights)
    graph = Graph(jax.make_jaxpr(update)(extra, weights, state))
    used = set(graph.needed)
    inputs = iter(graph.inputs)
    for name in sorted(extra):
        nodes = [next(inputs) for _ in jax.tree.leaves(extra[name])]
        if nodes and used.isdisjoint(nodes):
            raise TypeError(
                f"step got {name}=, which no stage of the optimizer takes. Leave it out; what the "
                "loss needs goes in the batch."
            )


def _positions_of_weights(run: Run, averaged: bool) -> list[int]:
    """Where the weights or their averages are among `leaves_of`. A model's statistics have none."""
    paths = by_path(run.stored)
    first = len(leaves_of(run)) - len(paths) if averaged else 0
    unaveraged = statistics(run.stored)
    return [i if path in unaveraged else first + i for i, path in enumerate(paths)]
