"""Families: a table and its slots, as the arguments of a step that are read and changed by row."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from optim_rules._engine.accesses import Access, Write
from optim_rules._engine.cutting import Cut
from optim_rules._engine.expressions import Accumulation, Expression, row_of
from optim_rules._engine.find import Component, used_whole
from optim_rules._engine.opening import Loop, StepGraph
from optim_rules._engine.row_axis import NotByRow
from optim_rules._engine.scalars import Scalars
from optim_rules._program.folding import number_of
from optim_rules._program.graph import Node, ordered
from optim_rules._rules.row import working_dtype
from optim_rules._step.totals import NEUTRAL
from optim_rules._tree.nodes import Shape

Names = Sequence[tuple[str, ...]]


class Hints(NamedTuple):
    """What the engine's caller knows of a step's arguments, by their positions.

    Attributes:
        candidates: those that may be tables, each with the number of leading axes that count its
            rows. That is None if the lookups are to decide.
        names: the dict keys and attributes that lead to each argument, and to each result. Without
            them, parameters come before slots, and each result takes its own argument's position.
        resting: those whose absent rows stand still, as in lazy mode.
        only_reads: no result is an argument's new value.
        counts_may_stop: a count is negative, or near its ceiling.
        slots: for some slots, their table. No arithmetic links them with one that is frozen.
        refused: arguments whose families the caller has ruled out, each with the reason.
    """

    candidates: Mapping[int, int | None]
    names: tuple[Names, Names] | None = None
    resting: Collection[int] = ()
    counts_may_stop: bool = False
    only_reads: bool = False
    slots: Mapping[int, int] = {}
    refused: Mapping[int, str] = {}


class Read(NamedTuple):
    """A lookup.

    Attributes:
        node: the gather or slice.
        rows: what it reads.
    """

    node: Node
    access: Access
    rows: Expression


class Summary(NamedTuple):
    """A reduction over all rows, to which absent ones add nothing."""

    op: str
    term: Expression


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """A table and its slots, which are its members, with all that a step does to them.

    Attributes:
        arguments: each member's position among the step's arguments.
        results: for each position among the step's results, the member that is returned there.
        extent: the leading axes, which number the rows.
        step: from the members to their new values. None if they are not all returned.
        changes: whether any of those differs from the old one.
        nodes: the arrays of the graph that are never computed whole.
        loop: the `scan` of which each turn is a step, if there is one.
        entries: how many rows a step lists.
        placements: for a hash table, the operations that write it.
    """

    arguments: tuple[int, ...]
    results: Mapping[int, int]
    extent: Shape
    step: Expression | None
    changes: bool
    entries: int
    reads: Sequence[Read] = ()
    writes: Mapping[Node, Write] = dataclasses.field(default_factory=dict)
    totals: Mapping[Node, Summary] = dataclasses.field(default_factory=dict)
    accumulations: Sequence[Accumulation] = ()
    nodes: frozenset[Node] = frozenset()
    loop: Loop | None = None
    placements: Sequence[Node] = ()

    @property
    def is_hash_table(self) -> bool:
        return not self.nodes

    @property
    def sets_rows(self) -> bool:
        return self.step is not None and any(x.is_mask for x in self.step.inflows.values())

    @property
    def axes(self) -> int:
        return len(self.extent)

    @property
    def num_rows(self) -> int:
        return math.prod(self.extent)


def family_of(graph: StepGraph, component: Component, hints: Hints, scalars: Scalars) -> Family:
    """Cuts a component down to one row, or raises `NotByRow`.

    A stacked table goes by field and id, if its arithmetic allows that.
    """
    if component.misuse:
        raise NotByRow(component.misuse)
    for position, reason in hints.refused.items():
        if graph.inputs[position] in component.nodes:
            raise NotByRow(reason)
    inputs = _members(graph, component, hints)
    accesses = [*component.lookups.values(), *(x.access for x in component.writes.values())]
    axes = hints.candidates.get(graph.inputs.index(inputs[0]))
    if (axes or max((x.axes for x in accesses), default=1)) == 2 and len(inputs[0].shape) > 2:
        with contextlib.suppress(NotByRow):
            return _cut_family(graph, component, inputs, hints, 2, scalars)
    return _cut_family(graph, component, inputs, hints, 1, scalars)


def _cut_family(
    graph: StepGraph,
    component: Component,
    inputs: list[Node],
    hints: Hints,
    axes: int,
    scalars: Scalars,
) -> Family:
    outputs = {i: x for i, x in enumerate(graph.outputs) if x in component.nodes}
    loop = _loop_of_steps(graph, component, inputs)
    if loop:
        positions = [loop.starts.index(x) for x in inputs]
        members = [[x for x, at in component.carried.items() if at == (loop, k)] for k in positions]
        new = [loop.ends[k] for k in positions]
        results = {i: k for i, x in outputs.items() for k, own in enumerate(members) if x in own}
    else:
        members = [[x] for x in inputs]
        if hints.names:
            paired = _paired(graph, component, inputs, outputs, hints.names)
        else:
            pairs = enumerate(zip(graph.inputs, graph.outputs))
            own = {
                i: y
                for i, (x, y) in pairs
                if x in inputs and _is_like(x, y) and not hints.only_reads
            }
            paired = {graph.inputs[i]: y for i, y in own.items()}
            outputs |= own
        new = [paired.get(x, x) for x in inputs]
        results = {i: new.index(x) for i, x in outputs.items() if x in new and not hints.only_reads}
    cut = Cut(graph, component, members, axes, scalars)
    rows = [cut.row(x) for x in new]
    reads = [
        Read(x, y, cut.expression(cut.row(x.operands[0]))) for x, y in component.lookups.items()
    ]
    totals = {node: _as_sum(graph, cut, node) for node in component.totals}

    changes = rows != cut.stored
    is_returned = len({*results.values()}) == len(inputs)
    if len(results) < len(outputs):
        extra = outputs[min(outputs.keys() - results.keys())]
        raise NotByRow(f"it has all its rows returned, from {graph.blame(extra)}")
    if (changes or loop) and not is_returned:
        raise NotByRow("it is stepped with an argument that has its rows, and is not returned")
    step = cut.expression(*rows)
    step = dataclasses.replace(step, members={x: k for k, x in enumerate(cut.stored)})
    counts = (
        sum(component.times[x] * access.count(axes) for x, access in own)
        for own in (component.lookups.items(), ((x, y.access) for x, y in component.writes.items()))
    )
    return Family(
        arguments=tuple(map(graph.inputs.index, inputs)),
        results=results,
        extent=inputs[0].shape[:axes],
        step=step if is_returned else None,
        changes=changes or loop is not None,
        reads=reads,
        writes=component.writes,
        totals=totals,
        accumulations=cut.accumulations,
        nodes=frozenset(component.nodes),
        loop=loop,
        entries=max(counts) // (loop.length if loop else 1),
    )


def _is_like(old: Node, new: Node) -> bool:
    return new.shape == old.shape and new.dtype == old.dtype


def _members(graph: StepGraph, component: Component, hints: Hints) -> list[Node]:
    """The component's arguments. The first is a float array that is looked up, if any is."""
    inputs = [x for x in graph.inputs if x in component.nodes]
    if not all(isinstance(x.dtype, np.dtype) for x in inputs):
        raise NotByRow("it holds random keys")
    if hints.names is None:
        return inputs
    arrays = (x.operands[0] for x in component.lookups)
    read = set(ordered(arrays, component.nodes.__contains__))
    read |= {loop.starts[k] for x, (loop, k) in component.carried.items() if x in read}
    first = max(inputs, key=lambda x: (x.is_float, x in read, x.size))
    return [first, *(x for x in inputs if x is not first)]


def _loop_of_steps(graph: StepGraph, component: Component, inputs: list[Node]) -> Loop | None:
    """The loop that carries the members, which must then carry them all."""
    loops = {loop for loop, k in component.carried.values() if loop.starts[k] in inputs}
    for loop in loops:
        is_outermost = loop.node in graph.needed
        carries_all = all(loop.starts.count(x) == 1 for x in inputs)
        if len(loops) > 1 or not (is_outermost and carries_all and loop.length):
            raise NotByRow(f"it is changed by {graph.blame(loop.node)}, but not by whole steps")
    return next(iter(loops), None)


def _paired(
    graph: StepGraph,
    component: Component,
    inputs: list[Node],
    outputs: Mapping[int, Node],
    names: tuple[Names, Names],
) -> dict[Node, Node]:
    """For each argument, the result that the user will most likely pass in its place.

    A wrong guess costs time and changes no number, since each call checks what it is given.
    """
    candidates = []
    for old in inputs:
        distances = {old: 0}
        for node in component.nodes:
            steps = [distances[x] for x in node.operands if x in distances]
            if steps:
                distances[node] = min(steps) + 1
        for i, new in outputs.items():
            if _is_like(old, new):
                ends = zip(names[0][graph.inputs.index(old)][::-1], names[1][i][::-1])
                shared = sum(1 for _ in itertools.takewhile(lambda x: x[0] == x[1], ends))
                candidates.append(((-shared, distances.get(new, math.inf)), old, new))
    paired: dict[Node, Node] = {}
    for _, old, new in sorted(candidates, key=lambda x: x[0]):
        if old not in paired and new not in paired.values():
            paired[old] = new
    return paired


def _as_sum(graph: StepGraph, cut: Cut, node: Node) -> Summary:
    op = "reduce_sum" if node.op == "dot_general" else node.op
    rows = [cut.row(x) for x in node.operands]
    dtype = working_dtype(node.dtype) if node.is_float else node.dtype

    def within_row(*factors: jax.Array) -> jax.Array:
        product = functools.reduce(lax.mul, (x.astype(dtype) for x in factors))
        return getattr(lax, op)(product, range(1, product.ndim))

    # The maximum of no rows is taken for 0, which only sizes allow.
    is_size = op != "reduce_max" or rows[0].op in ("abs", "square")
    if is_size and len({x.shape for x in rows}) == 1:
        term = cut.expression(row_of(within_row, *rows))
        if term.inflows and number_of(*cut.when_absent(term)) == NEUTRAL[op]:
            return Summary(op, term)
    raise NotByRow(used_whole(graph, node))
