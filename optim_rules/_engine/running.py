"""Carrying out a plan: the step's graph is evaluated, with its families read and stepped by row."""

import collections
import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from optim_rules._backends.dispatch import gather
from optim_rules._backends.division import Division
from optim_rules._backends.movement import to_mesh
from optim_rules._backends.operations import Source
from optim_rules._catch_up.choice import Table
from optim_rules._engine.accesses import Write
from optim_rules._engine.commits import Commit, ListedRows, Overwritten, Undo
from optim_rules._engine.entries import Added
from optim_rules._engine.families import Family, Read
from optim_rules._engine.frame import Frame, finished
from optim_rules._engine.opening import Loop
from optim_rules._engine.owing import Owing
from optim_rules._engine.planning import Analysis, Group, Holding, StepPlan
from optim_rules._engine.reads import add_up, is_among_listed, look_up, pooled_by, term_entries
from optim_rules._jax import never, on_one_device
from optim_rules._program.graph import Node, evaluate, ordered


class Writing(enum.Enum):
    """What becomes of a group's writes."""

    RETURNED = enum.auto()  # The tables are only read.
    MADE = enum.auto()
    LOGGED = enum.auto()  # A loop of steps makes them, and returns the old rows.


class Stepped(NamedTuple):
    """A group after a call.

    Attributes:
        patch: the writes that `owing` still lacks, or the rows that they have overwritten.
    """

    owing: Owing
    patch: Commit | Undo | None


class Runner:
    """A plan as a function of arrays.

    Args:
        analysis: that of the step.
        plan: its groups are the first ledgers, in order.
        divisions: for the arguments that lie on a mesh in a known way.
        writing: for each group. A loop of steps must make its writes.
    """

    def __init__(
        self,
        analysis: Analysis,
        plan: StepPlan,
        divisions: Mapping[int, Division],
        writing: Mapping[Group, Writing],
    ) -> None:
        self._graph, self._scalars = analysis.graph, analysis.scalars
        self._plan, self._writing = plan, writing
        self.held = dict(plan.held)
        for ledger, group in enumerate(plan.groups):
            for table, family in enumerate(group.families):
                for member, i in enumerate(family.arguments):
                    self.held[i] = Holding(group.kind, ledger, table, member)
        families = plan.families
        self._divisions = {x: y for x in families if (y := self._exchange_of(x, divisions))}
        self._by_row = frozenset().union(*(x.nodes for x in families))
        self._totals = {node: (x, total) for x in families for node, total in x.totals.items()}
        self._reads: dict[Node, tuple[Family, Read]] = {}
        for family in families:
            for read in family.reads:
                is_local = family not in self._divisions
                pooled = is_local and pooled_by(read, family, analysis.users[read.node])
                self._reads[pooled or read.node] = family, read
        self._loops = {node: x for node, x in self._graph.loops.items() if self._has_rows(x)}
        returned = ((i, x.arguments[k]) for x in families for i, k in x.results.items())
        self.returned = {i: self.held[member] for i, member in returned if member in self.held}
        self._users = analysis.users

    @jax.numpy_dtype_promotion("standard")
    def __call__(
        self, ledgers: Sequence[Owing], arguments: Mapping[int, jax.Array]
    ) -> tuple[dict[int, jax.Array], list[Stepped]]:
        """The results that no ledger holds, by position, and each group after the call."""
        known = {self._graph.inputs[i]: x for i, x in arguments.items()}
        frame = Frame(known, arguments, dict(enumerate(ledgers)), self.held, self._divisions)
        outputs = {i: x for i, x in enumerate(self._graph.outputs) if i not in self.returned}
        values = self._evaluate(frame, None, [*outputs.values(), *self._graph.effects])
        stepped = [self._finish(frame, k, x) for k, x in enumerate(self._plan.groups)]
        return dict(zip(outputs, values)), stepped

    def _finish(self, frame: Frame, ledger: int, group: Group) -> Stepped:
        if group.families[0].loop:
            return Stepped(frame.ledgers[ledger], frame.undos.get(group))
        commit, owing = finished(frame, group, self._scalars)
        if self._writing[group] is Writing.RETURNED:
            return Stepped(owing, commit)
        commit = _after(commit, self._direct_reads(frame, group))
        return Stepped(owing._replace(tables=commit.apply(owing.tables)), None)

    def _evaluate(self, frame: Frame, loop: Loop | None, wanted: Sequence[Node]) -> list[Any]:
        """Some nodes of the step or of a loop's body, and all that the families need there."""
        ends = loop.ends if loop else self._graph.outputs
        nodes = ordered([*wanted, *ends], lambda x: x not in frame.known)
        # A site's wave is one more than that of any site before it. Each wave is run together.
        waves: dict[Node, int] = {}
        sites: dict[int, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            is_new = node not in frame.known
            waves[node] = max((waves[x] for x in node.operands if is_new), default=0)
            if is_new and (node in self._reads or node in self._totals or node in self._loops):
                waves[node] += 1
                sites[waves[node]].append(node)

        own = [x for x in self._plan.groups if x.families[0].loop is loop]
        for wave in sorted(sites):
            for group in own:  # As soon as the ids are known, so that lookups share the fetch.
                frame.list_rows(group, [x for x in group.families if _is_known(x, waves, wave)])
            reads = {x: self._reads[x] for x in sites[wave] if x in self._reads}
            totals = {x: self._totals[x] for x in sites[wave] if x in self._totals}
            values = look_up(frame, reads) | add_up(frame, totals)
            frame.known |= {node: _typed_as(node, x) for node, x in values.items()}
            for node in filter(self._loops.__contains__, sites[wave]):
                self._run_loop(frame, self._loops[node])
        return evaluate(wanted, frame.known)

    def _run_loop(self, frame: Frame, loop: Loop) -> None:
        groups = {k: x for k, x in enumerate(self._plan.groups) if x.families[0].loop is loop}
        sums = {
            x: family
            for family in self._plan.families
            for x in family.accumulations
            if x.loop is loop
        }
        plain = [k for k, x in enumerate(loop.carried) if x not in self._by_row]
        picked = {x.params["index"] for x in self._users[loop.node] if x and x.op == "pick"}
        stacked = [k for k in range(len(loop.stacked)) if len(loop.ends) + k in picked]
        # What the body takes from outside is computed outside.
        outer = ordered(loop.node.operands, self._by_row.__contains__)
        evaluate([x for x in outer if x not in self._by_row], frame.known)

        def turn(carry: Any, sliced: Sequence[jax.Array]) -> tuple[Any, Any]:
            inner = frame.copy()
            inner.known |= zip([loop.carried[k] for k in plain], carry[0])
            inner.known |= zip(loop.sliced, sliced)
            inner.ledgers |= carry[1]
            results = [*(loop.ends[k] for k in plain), *(loop.stacked[k] for k in stacked)]
            values = self._evaluate(inner, loop, [*results, *loop.effects])
            added = [term_entries(inner, family, x.term) for x, family in sums.items()]
            steps = {k: self._turn_of(inner, group) for k, group in groups.items()}
            carry = values[: len(plain)], {k: x.owing for k, x in steps.items()}
            return carry, (
                values[len(plain) : len(results)],
                added,
                {k: x.patch for k, x in steps.items()},
            )

        starts = evaluate([loop.starts[k] for k in plain], frame.known)
        options = {name: loop.node.params[name] for name in ("length", "reverse", "unroll")}
        start = starts, {k: frame.ledgers[k] for k in groups}
        (ends, ledgers), (ys, added, undos) = lax.scan(
            turn, start, evaluate(loop.scanned, frame.known), **options
        )

        results = dict(zip(plain, ends)) | {len(loop.ends) + k: y for k, y in zip(stacked, ys)}
        frame.known[loop.node] = results  # type: ignore[assignment]
        frame.ledgers |= ledgers
        for (total, family), entries in zip(sums.items(), added):
            frame.added[total] = _unstacked(entries, self._divisions.get(family))
        order = slice(None, None, -1 if options["reverse"] else 1)
        frame.undos |= {
            groups[k]: jax.tree.map(lambda x: x[order], undo) for k, undo in undos.items()
        }

    def _turn_of(self, frame: Frame, group: Group) -> Stepped:
        """One step of a loop. It logs rows as they are stored, which suits any earlier time."""
        commit, owing = finished(frame, group, self._scalars)
        undo = None
        if self._writing[group] is Writing.LOGGED:
            undo = Undo([*map(_as_stored, owing.tables, commit.work)])
        logged = [x.rows for x in undo.logs if x] if undo else []
        commit = _after(commit, self._direct_reads(frame, group) + jax.tree.leaves(logged))
        return Stepped(owing._replace(tables=commit.apply(owing.tables)), undo)

    def _direct_reads(self, frame: Frame, group: Group) -> list[jax.Array]:
        """The results of the group's lookups, but for those of rows that its step has fetched."""
        return [
            frame.known[node]
            for node, (family, read) in self._reads.items()
            if family in group.families and node in frame.known and family not in self._divisions
            if not is_among_listed(frame, family, read)
        ]

    def _has_rows(self, loop: Loop) -> bool:
        """Whether it cannot run as it was written."""
        return not self._by_row.isdisjoint([*loop.constants, *loop.carried])

    def _exchange_of(self, family: Family, divisions: Mapping[int, Division]) -> Division | None:
        """The family's division, if its owners can do all that the step asks of it."""
        division = divisions.get(family.arguments[0])
        if (
            not division
            or division.axis >= family.axes
            or any(i not in self.held for i in family.arguments)
        ):
            return None
        if any(divisions.get(i) != division for i in family.arguments):
            return None
        is_stepped = any(family in x.families for x in self._plan.groups)
        sums = [*(x.term for x in family.totals.values()), *(x.term for x in family.accumulations)]
        inflows = [
            x.inflows for x in (*sums, *([family.step] if family.step and is_stepped else []))
        ]
        fits = (
            all(len(x) == 1 for x in inflows)
            and not any(x.members for x in sums)
            and all(x.term.is_input for x in family.accumulations)
            and all(len(x.rows.members) == 1 and not x.rows.inflows for x in family.reads)
        )
        return division if fits else None


def _as_stored(table: Table, work: object) -> Overwritten | None:
    if not isinstance(work, ListedRows):
        return None
    ids, axes = work.groups.ids, table.stamps.ndim
    param, *slots, stamps = gather(Source(x, ids, axes) for x in jax.tree.leaves(table))
    return Overwritten(ids, work.groups.first, Table(param, slots, stamps))


def _after(commit: Commit, reads: Sequence[jax.Array]) -> Commit:
    """On CPU, XLA copies a table unless its write depends on every read of it."""
    if not reads or not on_one_device(*reads):
        return commit
    firsts = (lax.slice(x, [0] * x.ndim, [1] * x.ndim).reshape(()).astype(float) for x in reads)
    return dataclasses.replace(commit, later=commit.later + never(sum(firsts)))


def _is_known(family: Family, waves: Mapping[Node, int], wave: int) -> bool:
    """Whether the ids of all its entries can be had before this wave of sites."""
    assert family.step is not None
    behind = (
        x.access.indices if isinstance(x, Write) else [x.loop.node] for x in family.step.parts
    )
    return all(waves.get(node, 0) < wave for nodes in behind for node in nodes)


def _unstacked(added: Added, division: Division | None) -> Added:
    """One list from those of all the turns of a loop."""
    arrays = added.ids, added.rows.array
    ids, rows = (division.joined([x], [1]) if division else lax.collapse(x, 0, 2) for x in arrays)
    return Added(ids, Source(rows))


def _typed_as(node: Node, x: jax.Array) -> jax.Array:
    """On an Explicit mesh, the rest of the graph expects the sharding that it was traced with."""
    sharding = node.aval.sharding
    if not sharding.mesh.explicit_axes:
        return to_mesh(x, sharding.mesh) if jax.typeof(x).sharding.mesh.explicit_axes else x
    return jax.sharding.reshard(x, sharding)
