"""Exact mode's `init` and `update`: the lazy step, with each listed row caught up first."""

import collections
import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.flush import flushed
from optim_rules._catch_up.idle import LAP, Clock
from optim_rules._catch_up.motion import Vectors
from optim_rules._catch_up.replay import recorded_scalars
from optim_rules._catch_up.tables import Divisions, Lagging, stamped
from optim_rules._plan.call import Call, Key, of_kind
from optim_rules._plan.plan import LeafGroup, Plan
from optim_rules._program.graph import Values, evaluate
from optim_rules._program.row_function import RowFunction
from optim_rules._rows.row_sparse import RowSparse, listing_of, relisted, sealed
from optim_rules._state import AnyExactState, ClockedState, ExactState, filled
from optim_rules._step.exact_plans import ExactPlanner, explained
from optim_rules._step.ledger import Arrays, Ledger, Tag, set_back, tag_of, tagged
from optim_rules._step.listed_rows import (
    Results,
    TableWork,
    shared_values,
    step_group,
    step_rows,
    work_of,
)
from optim_rules._step.update import FrontEnd, Paths, Update
from optim_rules._tree.checks import check_shape
from optim_rules._tree.nodes import map_instances, shape_of, unboxed
from optim_rules._tree.paths import LeafPath, Tree, by_path, only, replace_by_path
from optim_rules._tree.selection import Tables, select

_OTHER_ARGUMENTS = (
    "The state's rows still owe steps to an optimizer with other arguments. Pass that one, and "
    "call sparse.flush with it before switching. To change an argument during a run, put a "
    "schedule or inject_hyperparams inside sparse.exact."
)


class Exact(Update):
    """What `sparse.exact` returns as `update`.

    Args:
        front_end: what a listed row goes through.
        tables: selects the tables.
        idle: what an absent row goes through, if not the same.
    """

    def __init__(self, front_end: FrontEnd, tables: Tables, idle: FrontEnd | None = None) -> None:
        self.front_end, self.tables = front_end, tables
        self._planner = ExactPlanner(idle or front_end)
        self._has_tagged = False

    def init(self, params: Tree) -> AnyExactState:
        state = self.front_end.init(params)
        return self.resumed(params, state, select(self.tables, by_path(params)))

    def resumed(self, params: Tree, state: Tree, tables: Paths) -> AnyExactState:
        arrays = by_path(params)
        stamps, rings = {}, {}
        for group in self.first_plan(params, tables).groups:
            for path in group.leaves:
                stamps[path] = filled(arrays[path], 0, jnp.int32, axes=group.axes)
                if shape := _ring_shape(group, stamps[path].size):
                    rings[path] = jnp.zeros(shape, group.idle.dtype)
        times, history = (unboxed(only(params, x)) for x in (stamps, rings))
        if self.front_end.rule and not rings:
            times = jax.tree.map(lambda x: x + state.count, times)
            return tagged(ExactState(state, times), self._tag())
        clock = {"now": jnp.zeros((), jnp.int32)}
        return tagged(ClockedState(state, times, clock, history), self._tag())

    def first_plan(self, params: Tree, tables: Paths) -> Plan:
        """The plan of a new state, which settles the shapes of its stamps and rings."""
        arrays = {path: x for path, x in by_path(params).items() if path in tables}
        for path, table in arrays.items():
            if jnp.iscomplexobj(table):
                raise TypeError(f"The table {path!r} is complex; exact mode needs real ones.")
        return self._planner.first_plan(params, arrays, self.front_end)

    def plan(self, call: Call) -> Plan:
        """The plan of absent rows, which the lookups, the step and a flush share."""
        if call.params is not None:
            return self._planner.plan(call.params, call.state)
        types = {k: jax.ShapeDtypeStruct(x.shape, x.dtype) for k, x in call.tables.items()}
        return self._planner.plan(replace_by_path(call.gradients, types), call.state)

    def run(self, call: Call) -> tuple[Tree, AnyExactState]:
        plan, ledger, lagging = self._open(call)
        behind = [x.among(x.tables.keys() - call.current.keys()) for x in lagging]
        gradients = replace_by_path(call.gradients, _listed(by_path(call.gradients), behind))
        if isinstance(call.state, ClockedState) and not any(x.tables for x in behind):
            # No row is left behind, so the clock can stand still, and no stamp need be written.
            dense = dataclasses.replace(call, state=ledger.inner, current={})
            updates, state = self.front_end.run(dense)
            ledger = ledger._replace(inner=state)
        else:
            updates, ledger = self._by_row(call, gradients, ledger, lagging)
        return updates, ledger.into(call.state, self._tag(_owed(plan)))

    def _by_row(
        self, call: Call, gradients: Tree, ledger: Ledger, lagging: list[Lagging]
    ) -> tuple[Tree, Ledger]:
        inner = dataclasses.replace(call, gradients=gradients, state=ledger.inner)
        with explained():
            plan = self.front_end.plan(inner := self.front_end.prepare(inner))

        known, later, rings = shared_values(plan, inner), ledger.now + 1, dict(ledger.rings)
        if plan.gate:  # A skipped step is no step to catch up on.
            switch = jnp.astype(evaluate([plan.gate.switch], known)[0], np.int32)
            later = jnp.where(switch == plan.gate.on, later, ledger.now)
        if isinstance(call.state, ClockedState):
            later = jnp.where(later < 0, later - LAP, later)
        results: Results = {}
        for group, tables in itertools.product(plan.groups, lagging):
            if work := [work_of(group, k, inner) for k in plan.listed(group) if k in tables.tables]:
                results |= _step(group.step.function(known), tables, work, later, call.fused)
            paths = group.leaves.keys() & tables.tables.keys()
            is_idle_step = self._planner.front_end is self.front_end
            if paths and is_idle_step and (row := _ring_row(group, tables, known)) is not None:
                place = ledger.now % len(rings[min(paths)])
                rings |= {path: rings[path].at[place].set(row) for path in sorted(paths)}
        stamps = {**ledger.stamps, **of_kind("stamps", results)}
        stamps |= {path: stamped(stamps[path], later) for path in call.current}
        came_dense = (stamps.keys() & by_path(gradients).keys()) - call.tables.keys()
        for path in came_dense:
            if isinstance(update := results[Key("gradient", path)], RowSparse):
                results[Key("gradient", path)] = update.todense()
        updates, state = self.front_end.finish(plan, inner, known, results)
        if isinstance(call.state, ExactState):  # A rule's count stops at its last value.
            stamps = set_back(stamps, later < 0)
        return updates, Ledger(state, later, stamps, rings)

    def lagging(self, params: Tree, state: Tree) -> list[Lagging]:
        return self._open(Call(None, state, params))[2]

    def flush(
        self, params: Tree, state: Tree, divisions: Divisions, paths: Paths | None = None
    ) -> tuple[Tree, Tree]:
        plan, ledger, lagging = self._open(Call(None, state, params))
        groups = (x if paths is None else x.among(paths) for x in lagging)
        tables = {path: x for group in groups for path, x in flushed(group, divisions).items()}
        names = {path: x for group in plan.groups for path, x in group.leaves.items()}
        slots = {k: slot for path, x in tables.items() for k, slot in zip(names[path], x.slots)}
        stamps = {**ledger.stamps, **{path: x.stamps for path, x in tables.items()}}
        ledger = ledger._replace(inner=replace_by_path(ledger.inner, slots), stamps=stamps)
        params = replace_by_path(params, {path: x.param for path, x in tables.items()})
        tag = Tag(weakref.ref(self)) if paths is None else tag_of(state)
        return params, ledger.into(state, tag)

    def settled(self, params: Tree, state: Tree, divisions: Divisions) -> tuple[Tree, Tree]:
        if not isinstance(state, ClockedState):
            return self.flush(params, state, divisions)

        def settle(_: jax.Array, both: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
            params, state = self.flush(*both, divisions)
            stamps, clock = jax.tree.map(lambda x: x - state.now, (state.stamps, state.clock))
            return params, state._replace(stamps=stamps, clock=clock)

        # A loop of one pass or none, since a `cond` would copy the tables.
        params, state = lax.fori_loop(np.int32(0), jnp.sign(state.now), settle, (params, state))
        return params, tagged(state, Tag(weakref.ref(self)))

    def owes_another(self, params: Tree, state: Tree) -> bool:
        tag = tag_of(state)
        return tag is not None and _owed(self.plan(Call(None, state, params))) not in (
            None,
            tag.owed,
        )

    def _open(self, call: Call) -> tuple[Plan, Ledger, list[Lagging]]:
        plan, ledger, tag = self.plan(call), Ledger.of(call.state), tag_of(call.state)
        if tag and tag.owed is not None and _owed(plan) not in (None, tag.owed):
            if not self._has_tagged:
                raise ValueError(_OTHER_ARGUMENTS)
            # The state may be this one's own after all: see `Tag`.
            harmless = "If two runs only share a jitted function, all is well."
            warnings.warn(f"{_OTHER_ARGUMENTS} {harmless}", stacklevel=2)
        return plan, ledger, _lagging(plan, by_path(call.params), ledger)

    def _tag(self, owed: Hashable = None) -> Tag:
        self._has_tagged = True
        return Tag(weakref.ref(self), owed)


def _lagging(plan: Plan, params: Arrays, ledger: Ledger) -> list[Lagging]:
    """The plan's groups with their arrays. Tables whose rings differ in length go separately."""
    state, found = by_path(ledger.inner), []
    for group in plan.groups:
        by_ring: dict[tuple[int, ...], dict[LeafPath, Table]] = collections.defaultdict(dict)
        for path, names in group.leaves.items():
            table = Table(params.get(path), [state[name] for name in names], ledger.stamps[path])
            ring = shape_of(ledger.rings.get(path))
            for slot, row in zip(table.slots, group.step.stored[1:]):
                expected = table.stamps.shape + row.shape[group.axes :]
                check_shape(path, "state's slot", slot, "parameter", expected)
            if ring[1:] != _ring_shape(group, table.stamps.size)[1:]:
                raise ValueError(
                    f"The state keeps {'another' if ring else 'no'} history for {path!r}, unlike "
                    "this rule. Build sparse.exact as it was for init, with any inject_hyperparams "
                    "inside it."
                )
            by_ring[ring][path] = table
        assert group.catch_up is not None
        counters = (state[name] for name in group.idle.counters.values())
        offsets = tuple(x.astype(np.int32) - ledger.now for x in counters)
        for tables in by_ring.values():  # A group has the same scalars, so one ring serves.
            clock = Clock(ledger.now, offsets, ledger.rings.get(next(iter(tables))))
            found.append(Lagging(clock, tables, group.catch_up, group.axes))
    return found


def _listed(gradients: Arrays, lagging: Sequence[Lagging]) -> dict[LeafPath, RowSparse]:
    """The tables' gradients, listing rows as the stamps count them. Refuses any that is stale."""
    tables = {path: group for group in lagging for path in group.tables}
    for path, gradient in gradients.items():
        listing = listing_of(gradient) if isinstance(gradient, RowSparse) else None
        if listing and path not in tables:
            raise ValueError(
                f"The gradient at {path!r} is sparse, but sparse.exact's `tables` does not select "
                "it, so it would be trained lazily. Select it, or route it elsewhere with "
                "optax.partition."
            )
        if listing and listing.stepped_lazily:
            raise ValueError(
                f"A lazy stage in front of sparse.exact has skipped the absent rows of {path!r}. "
                "Put the whole chain inside sparse.exact."
            )
        if path in tables and tables[path].needs_read and not (listing and listing.caught_up):
            raise ValueError(
                f"This rule changes rows while they are absent, so the gradient at {path!r} was "
                "taken at stale rows. Use sparse.value_and_grad(..., read=sparse.catch_up(tx, "
                "state)), with `tables` selecting this one."
            )
    changing = [path for path, x in tables.items() if not x.catch_up.idle.is_still]
    if absent := [path for path in changing if path not in gradients]:
        raise ValueError(f"In exact mode every table needs a gradient, but {absent} have None.")

    def as_rows(x: Tree) -> RowSparse:
        return x if isinstance(x, RowSparse) else RowSparse.from_rows(jnp.arange(len(x)), x, len(x))

    return {k: relisted(as_rows(gradients[k]), x.axes) for k, x in tables.items() if k in gradients}


def _step(
    step: RowFunction, tables: Lagging, work: list[TableWork], later: jax.Array, fused: bool
) -> Results:
    stamps = ({Key("stamps", x.path): tables.tables[x.path].stamps} for x in work)
    work = [x._replace(slots=x.slots | own) for x, own in zip(work, stamps)]
    results = step_group(_caught_up_rows, (step, tables.among([]), later), work, fused, False)
    return map_instances(RowSparse, sealed, results) if tables.moves else results


def _caught_up_rows(shared: Tree, work: Sequence[TableWork], fused: bool) -> list[Vectors]:
    """`step_rows` from the rows that the loss fetched. It fetches those that the loss did not."""
    (step, group, later), slots = shared, ([*x.slots.values()] for x in work)
    tables = {x.path: Table(x.param, own[:-1], own[-1]) for x, own in zip(work, slots)}
    group = dataclasses.replace(group, tables=tables)
    listings = {x.path: listing_of(x.gradient) for x in work}
    held = {k: x.fetched for k, x in listings.items() if x.fetched and group.holds(k, x.fetched)}
    fetched = held | group.fetch({k: x.groups for k, x in listings.items() if k not in held})
    work = [x._replace(fetched=fetched[x.path].rows) for x in work]
    return step_rows(group.before(step, later, work[0].types), work, fused)


def _ring_row(group: LeafGroup, tables: Lagging, known: Values) -> jax.Array | None:
    """This step's scalars, if the tables keep any."""
    if group.idle.fingerprint != tables.catch_up.idle.fingerprint:
        raise ValueError(
            "sparse.exact cannot tell what this transformation does to absent rows, since that "
            "depends on an optional extra argument. Make it a required keyword, and a scalar."
        )
    if (ring := tables.clock.history) is None or not (nodes := recorded_scalars(group.idle)):
        return None
    return jnp.stack([jnp.astype(x, ring.dtype).reshape(()) for x in evaluate(nodes, known)])


def _ring_shape(group: LeafGroup, num_rows: int) -> tuple[int, ...]:
    catch_up = group.catch_up
    length = catch_up and catch_up.keeps_history and catch_up.longest_gap(num_rows)
    return (length, max(len(recorded_scalars(group.idle)), 1)) if length else ()


def _owed(plan: Plan) -> Hashable:
    """What tells this plan's idle steps from others, or None if they close over traced values."""
    if any(group.idle.is_traced for group in plan.groups):
        return None
    return frozenset((k, group.idle.fingerprint) for group in plan.groups for k in group.leaves)
