"""The bookkeeping by which a run's absent rows catch up later.

Each group of tables has a clock that counts steps, and each row has a stamp: the time up to which
it has been stepped. Some groups keep a ring of recent steps' scalars. Some keep `spoiled`, which is
NaN for a table or slot that dense training would have made all NaN. All of it is in the `RunState`.
"""

import dataclasses
import functools
import zlib
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.division import Division
from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.flush import flushed
from optim_rules._catch_up.idle import Clock
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.analysis import Analysis
from optim_rules._engine.families import Hints
from optim_rules._engine.planning import Group, Holding, Terms, plan_of
from optim_rules._engine.probing import one_listed_row
from optim_rules._engine.traced import Traced
from optim_rules._jax import on_no_mesh
from optim_rules._state import Run, RunState, filled
from optim_rules._step.extra_args import placeholders
from optim_rules._trainer.optimizer import Chain, dense_state, seed_of, slots_of
from optim_rules._tree.nodes import unboxed
from optim_rules._tree.paths import LeafPath, Tree, by_path, only, replace_by_path

# How each leaf lies on a mesh, by its position among `leaves_of`.
Divisions = Mapping[int, Division]


def leaves_of(run: Run) -> list[jax.Array]:
    """The arrays of dense training: the weights, and then the state."""
    return jax.tree.leaves((run.stored, dense_state(run.state)))


def with_leaves(run: Run, leaves: Sequence[jax.Array]) -> Run:
    structure = jax.tree.structure((run.stored, dense_state(run.state)))
    return with_trees(run, *jax.tree.unflatten(structure, leaves))


def with_trees(run: Run, weights: Tree, state: Tree) -> Run:
    """The run, with these weights and this state of dense training."""
    has_stamps = isinstance(run.state, RunState)
    return Run(weights, run.rest, run.state._replace(inner=state) if has_stamps else state)


def probe(
    chain: Chain, weights: Tree, state: Tree, axes: Mapping[LeafPath, int]
) -> tuple[Traced, Hints]:
    """Traces the optimizer with no loss, so that the engine can see what it does to absent rows.

    Each table's gradient has one row. `axes` says how many leading axes number a table's rows. The
    hints name the tables to the engine.
    """

    @jax.numpy_dtype_promotion("standard")
    def step(weights: Tree, state: Tree, extra: Tree, element: jax.Array) -> tuple[Tree, Tree]:
        tables = {path: x for path, x in by_path(weights).items() if path in axes}
        rows = {k: one_listed_row(x, element.astype(x.dtype), axes[k]) for k, x in tables.items()}
        grads = replace_by_path(weights, rows)
        return chain.step(grads, state, weights, extra)

    # The gradient's element is an argument, or a short table's norm would pass for a constant.
    element = np.float32(1)
    arguments = jax.eval_shape(chain.as_trained, weights), state, placeholders(chain.tx), element
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    with on_no_mesh():
        traced = Traced(step, *types)
    candidates = {i: axes[path] for i, path in enumerate(by_path(weights)) if path in axes}
    slots = slots_of(axes, weights, state)
    return traced, Hints(candidates, resting=chain.resting(weights, state), slots=slots)


class Ledger:
    """The layout of that bookkeeping, for one optimizer and one set of shapes. It holds no arrays.

    Args:
        chain: the optimizer.
        weights, state: those of dense training.
        axes: for each table, how many leading axes count its rows, if the chain allows that.

    Attributes:
        groups: tables with the same arithmetic, which share a clock.
        held: for each table and slot, by its position among `leaves_of`, its place in a group.
        refused: the tables whose rows the chain does not keep apart, each with the reason.
    """

    def __init__(
        self, chain: Chain, weights: Tree, state: Tree, axes: Mapping[LeafPath, int]
    ) -> None:
        self._paths = [*by_path(weights)]
        self.groups: Sequence[Group] = ()
        self.held: Mapping[int, Holding] = {}
        self.refused: dict[LeafPath, str] = {}
        if not axes:
            return
        try:
            traced, hints = probe(chain, weights, state, axes)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            # A stage that wants a tree or an array fails on a scalar in one of these ways.
            names = [name for name in placeholders(chain.tx) if name != "value"]
            reason = f"its extra arguments {names} are not all scalars" if names else repr(error)
            self.refused = dict.fromkeys(
                axes, f"it needs the chain to be traced by itself, but {reason}"
            )
            return
        analysis = Analysis(traced.jaxpr, hints)
        terms = Terms(tables=hints.candidates, required=hints.candidates, has_stamps=False)
        plan = plan_of(analysis, held={}, divisions={}, terms=terms)
        self.groups = plan.groups
        self.held = plan.held
        self.refused = {
            self._paths[i]: plan.reasons[i] for i in hints.candidates if i not in plan.held
        }

    @functools.cached_property
    def tables(self) -> dict[LeafPath, Holding]:
        return {path: self.held[i] for i, path in enumerate(self._paths) if i in self.held}

    @functools.cached_property
    def fingerprint(self) -> np.uint32:
        """A hash of the idle steps, by which a restored run shows to which optimizer it owes them.

        It is 0 only if they change nothing.
        """
        owing = [(str(path), *x.kind) for path, x in self.tables.items() if x.kind.fingerprint]
        # The second bit keeps it apart from 0 and from `programs.FOREIGN`.
        return np.uint32(zlib.crc32(repr(owing).encode()) | 2 if owing else 0)

    def fresh(self, weights: Tree, state: Tree) -> RunState:
        """A state that owes nothing."""
        arrays = by_path(weights)
        stamps = {}
        for path, held in self.tables.items():
            axes = held.kind.axes
            if held.kind.fingerprint:
                stamps[path] = filled(arrays[path], 0, np.int32, axes=axes)
            else:  # It needs no stamps. This records that it is a table, and along how many axes.
                stamps[path] = jnp.zeros((1,) * axes, np.int32)
        now = {}
        spoiled = {}
        rings = {}
        for group in self.groups:
            first = self._first(group)
            catch_up = group.absence.catch_up
            if group.absence.nan_check:
                spoiled[first] = jnp.zeros(len(group.families[0].arguments), np.float32)
            if catch_up:
                now[first] = jnp.zeros((), np.int32)
            if catch_up and catch_up.keeps_history:
                length = catch_up.longest_gap(max(x.num_rows for x in group.families))
                assert length is not None
                rings[first] = jnp.zeros(catch_up.ring_shape(length), catch_up.idle.dtype)
        stamps, now, spoiled, rings = (
            unboxed(only(weights, x)) for x in (stamps, now, spoiled, rings)
        )
        clock = dict(now=now, spoiled=spoiled)
        return RunState(state, stamps, clock, rings, fingerprint_else_upgrade=jnp.uint32(0))

    def unpack(self, run: Run) -> list[Lagging]:
        """For each group, its tables, slots, stamps and clock, taken out of the run's trees."""
        if not self.groups:
            return []
        leaves = leaves_of(run)
        state = run.state
        stamps, now, spoiled, rings = map(
            by_path, (state.stamps, state.clock["now"], state.clock["spoiled"], state.history)
        )
        seed = seed_of(state)
        laggings = []
        for group in self.groups:
            first = self._first(group)
            catch_up = group.absence.catch_up
            tables = []
            for family in group.families:
                own = stamps[self._paths[family.arguments[0]]] if catch_up else None
                tables.append(Table([leaves[i] for i in family.arguments], own))
            clock = None
            if catch_up:
                # A clock holds each of the optimizer's counts as its lead over the time.
                counts = (leaves[i].astype(np.int32) for i, _ in group.absence.counters)
                clock = Clock(now[first], tuple(x - now[first] for x in counts), rings.get(first))
            laggings.append(
                Lagging(tables, group.kind.axes, catch_up, clock, spoiled.get(first), seed)
            )
        return laggings

    def repack(self, run: Run, laggings: Sequence[Lagging]) -> Run:
        """Undoes `unpack`: the run, with the arrays of these groups in place of its own."""
        if not self.groups:
            return run
        leaves = leaves_of(run)
        stamps = {}
        now = {}
        spoiled = {}
        rings = {}
        for group, lagging in zip(self.groups, laggings):
            first = self._first(group)
            spoiled[first] = lagging.spoiled
            if lagging.clock:
                now[first], _, rings[first] = lagging.clock
            for family, table in zip(group.families, lagging.tables):
                for i, member in zip(family.arguments, table.members):
                    leaves[i] = member
                if lagging.clock:
                    stamps[self._paths[family.arguments[0]]] = table.stamps
        old = run.state
        clock = dict(
            now=replace_by_path(old.clock["now"], now),
            spoiled=replace_by_path(old.clock["spoiled"], spoiled),
        )
        state = old._replace(
            stamps=replace_by_path(old.stamps, stamps),
            clock=clock,
            history=replace_by_path(old.history, rings),
        )
        return with_leaves(run._replace(state=state), leaves)

    def caught_up(self, run: Run, tables: Collection[int], divisions: Divisions) -> Run:
        """Brings the tables in these positions up to date. For a whole group, see `_settled`."""
        laggings = self.unpack(run)
        for k, group in enumerate(self.groups):
            positions = [x.arguments[0] for x in group.families]
            chosen = [table for table, i in enumerate(positions) if i in tables]
            placed = [divisions.get(positions[table]) for table in chosen]
            if len(chosen) == len(positions):
                laggings[k] = _settled(laggings[k], placed)
            elif chosen:
                new = dict(zip(chosen, flushed(laggings[k].among(chosen), placed)))
                merged = dict(enumerate(laggings[k].tables)) | new
                laggings[k] = laggings[k].with_tables(merged.values())
        return self.repack(run, laggings)

    def _first(self, group: Group) -> LeafPath:
        return self._paths[group.arguments[0]]


def _settled(lagging: Lagging, divisions: Sequence[Division | None]) -> Lagging:
    """Brings every row of a group up to date, and sets its clock and its stamps back to 0.

    A clock at 0 tells the next call that nothing is owed, without a look at the stamps.
    """
    # NaN is written after the loop, which may not run.
    cleared = dataclasses.replace(lagging, spoiled=None)
    clock = lagging.clock
    if clock:

        def settle(_: jax.Array, tables: list[Table]) -> list[Table]:
            new = flushed(cleared.with_tables(tables), divisions)
            return [Table(x.members, x.times - clock.now) for x in new]

        # It makes one pass, or none if the clock is at 0. A `cond` would copy the tables.
        tables = lax.fori_loop(np.int32(0), jnp.sign(clock.now), settle, lagging.tables)
        at_zero = clock._replace(now=jnp.zeros_like(clock.now))
        cleared = dataclasses.replace(cleared, tables=tables, clock=at_zero)
    spoiled = jax.tree.map(jnp.zeros_like, lagging.spoiled)
    return dataclasses.replace(
        cleared, tables=[*map(lagging.with_nans, cleared.tables)], spoiled=spoiled
    )
