"""Carrying out a plan: the step's graph is evaluated, with its families read and stepped by row."""

import collections
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends.dispatch import run_all
from optim_rules._backends.movement import typed_as
from optim_rules._backends.operations import SumRows
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.accesses import Write, is_zero
from optim_rules._engine.analysis import Analysis
from optim_rules._engine.commits import Commit, Undo
from optim_rules._engine.entries import Added, unstacked
from optim_rules._engine.expressions import Accumulation
from optim_rules._engine.families import Family
from optim_rules._engine.finishing import finished
from optim_rules._engine.frame import Frame
from optim_rules._engine.fusing import can_fuse
from optim_rules._engine.hash_tables import after_placements
from optim_rules._engine.opening import Loop
from optim_rules._engine.planning import Plan
from optim_rules._engine.pooling import reductions
from optim_rules._engine.reads import look_up
from optim_rules._engine.sums import add_up, of_all_devices, term_entries
from optim_rules._jax import false_after, on_explicit_mesh
from optim_rules._program.graph import Node, evaluate, ordered


class Writing(enum.Enum):
    """What becomes of a group's writes."""

    RETURNED = enum.auto()  # The tables are only read.
    MADE = enum.auto()
    LOGGED = enum.auto()  # They are made, and the old rows are returned.


class Stepped(NamedTuple):
    """A group after a call.

    Attributes:
        patch: the writes that `lagging` still lacks, or the rows that they have overwritten.
    """

    lagging: Lagging
    patch: Commit | Undo | None


class Runner:
    """A plan as a function of arrays.

    A **site** is a node that is not simply evaluated: a lookup, a total, or a loop that has either.

    Args:
        analysis: that of the step.
        plan: for that analysis.
        writing: for each group. Some `must_write`.

    Attributes:
        returned: the results that are members of a `Lagging`, with their places.
    """

    def __init__(self, analysis: Analysis, plan: Plan, writing: Sequence[Writing]) -> None:
        self._analysis = analysis
        self._graph = analysis.graph
        self._plan = plan
        self._writing = writing
        families = plan.families
        members = ((i, x.arguments[k]) for x in families for i, k in x.results.items())
        self.returned = {i: plan.held[member] for i, member in members if member in plan.held}
        self._by_row = frozenset().union(*(x.nodes for x in families))
        self._reads = {read.node: (x, read) for x in families for read in x.reads}
        self._totals = {node: (x, total) for x in families for node, total in x.totals.items()}
        self._sums = {own: x for x in families for own in x.accumulations}
        self._scatters: dict[Node, tuple[Family, Write]] = {}
        for family in plan.crowded:
            self._reads |= {x.node: (family, x) for x in family.reads if x.rows.is_input}
            self._scatters |= {x: (family, y) for x, y in family.writes.items() if _is_gradient(x)}
        vectors = [
            node
            for node, (family, read) in self._reads.items()
            if read.access.takes_vectors and read.access.axes == family.axes and can_fuse(node)
            if family not in plan.exchanged and not read.rows.inflows
        ]
        self._reductions = reductions(vectors, self._by_row, analysis.users)
        loops = self._graph.loops.items()
        self._loops = {node: x for node, x in loops if self._by_row & {*x.constants, *x.carried}}
        self._sites = {
            *self._reads,
            *self._reductions,
            *self._totals,
            *self._scatters,
            *self._loops,
        }
        self._sites |= {x.node for x in self._sums}

    @jax.numpy_dtype_promotion("standard")
    def __call__(
        self, laggings: Sequence[Lagging], arguments: Mapping[int, jax.Array]
    ) -> tuple[dict[int, jax.Array], list[Stepped]]:
        """The results that no `Lagging` holds, by position, and each group after the call."""
        with on_explicit_mesh(x.aval for x in self._graph.inputs):
            return self._run(laggings, arguments)

    def _run(
        self, laggings: Sequence[Lagging], arguments: Mapping[int, jax.Array]
    ) -> tuple[dict[int, jax.Array], list[Stepped]]:
        plan = self._plan
        known = {self._graph.inputs[i]: x for i, x in arguments.items()}
        frame = Frame(plan, self._reads, self._by_row, known, arguments, dict(enumerate(laggings)))
        for family in (x for x in plan.families if x.is_hash_table):
            for k, i in enumerate(family.arguments):
                lagging, member = frame.lagging(family, k)
                known[self._graph.inputs[i]] = lagging.tables[0].members[member]
        outputs = {i: x for i, x in enumerate(self._graph.outputs) if i not in self.returned}
        undos = self._run_sites(frame, None, [*self._graph.outputs, *self._graph.effects])
        stepped = [
            Stepped(frame.laggings[k], undos.get(k))
            if group.families[0].loop
            else self._step(frame, k)
            for k, group in enumerate(plan.groups)
        ]
        self._step_elements(frame, [*outputs.values()])
        values = evaluate([*outputs.values(), *self._graph.effects], frame.known)
        return dict(zip(outputs, values)), stepped

    def on_all(
        self, laggings: Sequence[Lagging], arguments: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[Stepped]]:
        """A call from all the step's arguments to all its results, whose rows may be stale."""
        others = {i: x for i, x in enumerate(arguments) if i not in self._plan.held}
        results, stepped = self(laggings, others)
        after = [x.lagging for x in stepped] + [*laggings[len(stepped) :]]
        for i, held in self.returned.items():
            results[i] = after[held.lagging].tables[held.table].members[held.member]
        return [jnp.asarray(results[i]) for i in sorted(results)], stepped

    def _step(self, frame: Frame, number: int) -> Stepped:
        group = self._plan.groups[number]
        if group.families[0].is_hash_table:
            tables, logs = zip(*(after_placements(x, frame.known) for x in group.families))
            is_logged = self._writing[number] is Writing.LOGGED
            lagging = frame.laggings[number].with_tables(tables)
            return Stepped(lagging, Undo([*logs]) if is_logged else None)
        commit, lagging = finished(frame, group, self._analysis.scalars)
        if self._writing[number] is Writing.RETURNED:
            return Stepped(lagging, commit)
        undo = None
        if self._writing[number] is Writing.LOGGED:
            undo, commit = commit.logged(lagging.tables)
        return Stepped(lagging.with_tables(commit.apply(lagging.tables)), undo)

    def _step_elements(self, frame: Frame, outputs: Sequence[Node]) -> None:
        """Steps large dense parameters, each with its slots in one pass.

        The arrays are overwritten, so this waits for all else that may have read them.
        """
        steps = self._plan.element_steps
        if not steps:
            return
        new = [x for step in steps for x in step.new]
        others = [x for x in outputs if x not in new and x.op != "input" and x.is_float]
        earlier = evaluate([*others, *(x for step in steps for x in step.read)], frame.known)
        earlier += [x.entries.sources[0].array for x in frame.added.values()]
        after = false_after(map(jnp.asarray, earlier))
        results = run_all(step.operation(frame.known, after) for step in steps)
        frame.known |= zip(new, jax.tree.leaves(results))

    def _needs(self, node: Node) -> Sequence[Node]:
        if node in self._reductions:
            reduction = self._reductions[node]
            return [*reduction.fusion.needs, *jax.tree.leaves(reduction.bags)]
        return [*node.operands, *(x.switch for x in self._graph.conditions.get(node, ()))]

    def _run_sites(
        self, frame: Frame, loop: Loop | None, wanted: Sequence[Node]
    ) -> dict[int, Undo]:
        """Runs the sites that some nodes of the step or of a loop need. Returns the loops' logs."""
        # A site's wave is one more than that of any site before it. Each wave is run together.
        waves: dict[Node, int] = {}
        sites: dict[int, list[Node]] = collections.defaultdict(list)
        for node in ordered(wanted, lambda x: x not in frame.known, self._needs):
            if node not in frame.known:
                waves[node] = max((waves.get(x, 0) for x in self._needs(node)), default=0)
                if node in self._sites:
                    waves[node] += 1
                    sites[waves[node]].append(node)

        undos: dict[int, Undo] = {}
        own = [x for x in self._plan.groups if x.families[0].loop is loop]
        for wave, nodes in sorted(sites.items()):
            for group in own:  # As soon as the ids are known, so that lookups share the fetch.
                frame.list_rows(group, {x for x in group.families if _is_known(x, waves, wave)})
            fused = {x: self._reductions[x] for x in nodes if x in self._reductions}
            values = look_up(frame, [x for x in nodes if x in self._reads], fused)
            values |= add_up(frame, {x: self._totals[x] for x in nodes if x in self._totals})
            values |= self._scattered(frame, [x for x in nodes if x in self._scatters])
            frame.known |= {node: typed_as(x, node.aval) for node, x in values.items()}
            for total, family in self._sums.items():
                if total.node in nodes and total.node not in self._loops:
                    added = term_entries(frame, family, total.term)
                    frame.added[total] = of_all_devices(added, total.node.params["axes"])
            for node in filter(self._loops.__contains__, nodes):
                undos |= self._run_loop(frame, self._loops[node])
        return undos

    def _scattered(self, frame: Frame, nodes: Sequence[Node]) -> dict[Node, jax.Array]:
        """Whole gradients of tables that take a dense step."""
        operations = []
        for family, write in map(self._scatters.__getitem__, nodes):
            operations.append(SumRows(*frame.entries(family, [write])[write], family.extent))
        return dict(zip(nodes, run_all(operations)))

    def _run_loop(self, frame: Frame, loop: Loop) -> dict[int, Undo]:
        groups = [k for k, x in enumerate(self._plan.groups) if x.families[0].loop is loop]
        sums = {x: family for x, family in self._sums.items() if x.node is loop.node}
        scaled = [x for x in sums if x.may_be_nan]
        plain = [k for k, x in enumerate(loop.carried) if x not in self._by_row]
        picked = {
            x.params["index"] for x in self._analysis.users[loop.node] if x and x.op == "pick"
        }
        stacked = [k for k in range(len(loop.stacked)) if len(loop.ends) + k in picked]
        # What the body takes from outside is computed outside.
        outer = ordered(loop.node.operands, self._by_row.__contains__)
        evaluate([x for x in outer if x not in self._by_row], frame.known)

        def turn(carry: _Carry, sliced: Sequence[jax.Array]) -> tuple[_Carry, _Turn]:
            inner = frame.copy()
            inner.known |= zip([loop.carried[k] for k in plain], carry[0])
            inner.known |= zip(loop.sliced, sliced)
            inner.laggings |= carry[1]
            outputs = [loop.stacked[k] for k in stacked]
            self._run_sites(inner, loop, [*loop.ends, *outputs, *loop.effects])
            evaluate(loop.effects, inner.known)
            added = [term_entries(inner, family, x.term) for x, family in sums.items()]
            absent = [x.term.on_absent_row(inner.known).sum() for x in scaled]
            steps = {k: self._step(inner, k) for k in groups}
            ends = evaluate([loop.ends[k] for k in plain], inner.known)
            undos = {k: x.patch for k, x in steps.items()}
            has_read = [false_after(inner.results)] if inner.results else []
            results = _Turn(evaluate(outputs, inner.known), added, absent, undos, has_read)
            return (ends, {k: x.lagging for k, x in steps.items()}), results

        start = (
            evaluate([loop.starts[k] for k in plain], frame.known),
            {k: frame.laggings[k] for k in groups},
        )
        options = {name: loop.node.params[name] for name in ("length", "reverse", "unroll")}
        (ends, laggings), turns = lax.scan(
            turn, start, evaluate(loop.scanned, frame.known), **options
        )

        results: dict[int | Accumulation, jax.Array] = dict(zip(plain, ends))
        results |= {x: y.sum().astype(jnp.float32) for x, y in zip(scaled, turns.absent)}
        results |= {len(loop.ends) + k: y for k, y in zip(stacked, turns.outputs)}
        frame.known[loop.node] = results  # type: ignore[assignment]
        frame.laggings |= laggings
        frame.results += turns.has_read
        for (total, family), added in zip(sums.items(), turns.added):
            frame.added[total] = unstacked(added, self._plan.exchanged.get(family))
        return jax.tree.map(lambda x: x[::-1] if options["reverse"] else x, turns.undos)


# What a loop carries of its own, and the groups of which each turn is a step.
_Carry = tuple[list[jax.Array], dict[int, Lagging]]


class _Turn(NamedTuple):
    """What a loop stacks. `has_read` has a flag if a turn reads any table itself."""

    outputs: list[jax.Array]
    added: list[Added]
    absent: list[jax.Array]
    undos: Mapping[int, Commit | Undo | None]
    has_read: list[jax.Array]


def _is_gradient(write: Node) -> bool:
    return write.op == "scatter-add" and is_zero(write.operands[0]) and write.is_float


def _is_known(family: Family, waves: Mapping[Node, int], wave: int) -> bool:
    """Whether the ids of all its entries can be had before this wave of sites."""
    assert family.step is not None
    behind: list[Node] = []
    for part in family.step.parts:
        if isinstance(part, Write):
            behind += [*part.access.indices, *(x.switch for x in part.conditions)]
        else:
            behind.append(part.node)
    return all(waves.get(node, 0) < wave for node in behind)
