"""Cutting a component's arrays down to one row each."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import per_row
from optim_rules._engine.accesses import Write, is_zero
from optim_rules._engine.find import Component
from optim_rules._engine.opening import Loop, StepGraph
from optim_rules._plan.call import NotByRow
from optim_rules._plan.row_axis import keeps_rows, resized
from optim_rules._program.folding import constant, fold, number_of
from optim_rules._program.graph import (
    ELEMENTWISE,
    RESHAPES,
    UNCHANGED,
    Node,
    Values,
    applied,
    ordered,
)
from optim_rules._program.row_function import RowFunction

_MOVES = UNCHANGED | {"device_put", "layout_constraint"}


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulation:
    """The rows that all the turns of a loop add to one of its carries.

    Attributes:
        term: what one turn adds.
    """

    loop: Loop
    position: int
    term: "Expression"


class Inflow(NamedTuple):
    """An input of a row's arithmetic: the sum of some entries, or zero if they do not list the row.

    Attributes:
        is_mask: each entry counts as 1, which tells whether a row is replaced.
    """

    parts: tuple[Write | Accumulation, ...]
    is_mask: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """Arithmetic on one row of each of a family's arrays, and on scalars from the rest of the step.

    Attributes:
        inflows, members: its inputs, the second with their positions in the family.
    """

    outputs: Sequence[Node]
    inflows: Mapping[Node, Inflow]
    members: Mapping[Node, int]

    @property
    def inputs(self) -> list[Node]:
        return [*self.inflows, *self.members]

    @property
    def parts(self) -> list[Write | Accumulation]:
        return [*dict.fromkeys(part for x in self.inflows.values() for part in x.parts)]

    @property
    def is_input(self) -> bool:
        return self.inputs == [*self.outputs]

    def function(self, known: Values) -> RowFunction:
        return RowFunction.of(self.inputs, self.outputs, known)


class Scalars:
    """Parts a row's arithmetic from the model, so that it can be simplified and kept by itself.

    Plain arithmetic on scalars stays, as a schedule's does. Any other value becomes an input.

    Attributes:
        inputs: that input, for each such value.
    """

    def __init__(self) -> None:
        self.inputs: dict[Node, Node] = {}
        self._folded: dict[Node, Node] = {}

    def parted(self, outputs: Sequence[Node], rows: Mapping[Node, Node]) -> list[Node]:
        """The outputs, simplified, with the row's inputs replaced as `rows` says."""
        operands = (x for node in ordered(outputs, is_row) if is_row(node) for x in node.operands)
        shared = [x for x in (*operands, *outputs) if not is_row(x)]
        for node in ordered(shared, lambda x: x not in self._folded and _is_plain(x)):
            if node in self._folded:
                continue
            if _is_plain(node):
                operands_known = {x: self._folded[x] for x in node.operands}
                (self._folded[node],) = fold([node], operands_known)
            else:
                self._folded[node] = self.inputs[node] = Node("input", node.aval)
        return fold(outputs, {**{x: self._folded[x] for x in shared}, **rows})


class RowNode(Node):
    """A node of one row."""


def is_row(node: Node) -> bool:
    return isinstance(node, RowNode)


def _is_plain(node: Node) -> bool:
    if node.op in ("literal", "captured"):
        return isinstance(node.aval.dtype, np.dtype)
    is_scalar = node.aval is not None and all(x.size == 1 for x in (node, *node.operands))
    return is_scalar and node.op in ELEMENTWISE | RESHAPES


class Cut:
    """Makes the expressions of one component. Its methods raise `NotByRow`.

    Args:
        graph: the step.
        component: in that graph.
        members: for each array that is stored between steps, the nodes that stand for it.
        axes: how many leading axes number the rows.
        scalars: shared by all the components of the graph.
    """

    def __init__(
        self,
        graph: StepGraph,
        component: Component,
        members: Sequence[Sequence[Node]],
        axes: int,
        scalars: Scalars,
    ) -> None:
        self._graph, self._component, self._axes = graph, component, axes
        self._scalars = scalars
        self._extent = members[0][0].shape[:axes]
        self._inflows: dict[Node, Inflow] = {}
        self._sums_so_far: set[Node] = set()
        self.stored = [self._input(nodes[0]) for nodes in members]
        self._rows = {node: row for nodes, row in zip(members, self.stored) for node in nodes}
        self.accumulations: list[Accumulation] = []

    def row(self, node: Node) -> Node:
        """One row of an array that has the table's."""
        pending = [node]
        while pending:
            missing = [x for x in self._spanning(pending[-1]) if x not in self._rows]
            if pending[-1] in self._rows:
                pending.pop()
            elif missing:
                pending += missing
            else:
                self._rows[pending[-1]] = self._one_row(pending[-1])
        return self._rows[node]

    def expression(self, *rows: Node) -> Expression:
        nodes = ordered(rows, is_row)
        if not self._sums_so_far.isdisjoint(nodes):
            raise NotByRow("a loop reads its gradient while it sums it")
        inflows = {x: self._inflows[x] for x in nodes if x in self._inflows}
        return Expression(rows, inflows, {x: k for k, x in enumerate(self.stored) if x in nodes})

    def when_absent(self, expression: Expression) -> list[Node]:
        """Its outputs for a row that no entry lists."""
        zeros = {x: constant(x.aval, 0) for x in expression.inflows}
        return self._scalars.parted(expression.outputs, zeros | {x: x for x in expression.members})

    def _spanning(self, node: Node) -> Sequence[Node]:
        """The operands whose rows are the node's."""
        if node in self._component.writes:
            return [] if node.op == "pad" or is_zero(node.operands[0]) else node.operands[:1]
        own = self._component.nodes
        return [x for x in node.operands if x in own or keeps_rows(node, x, self._axes)]

    def _one_row(self, node: Node) -> Node:
        if node in self._component.writes:
            return self._written(node, self._component.writes[node])
        if node in self._component.carried:
            return self._accumulated(node, *self._component.carried[node])
        spanning = self._spanning(node)
        rows = [self._rows[x] if x in spanning else x for x in node.operands]
        is_flat = node.shape[:1] != self._extent[:1]
        if spanning and (node.op in _MOVES or (is_flat and node.op == "reshape")):
            return rows[0]
        if not (is_flat and spanning) and not self._treats_rows_alike(node, spanning):
            raise NotByRow(f"{self._graph.blame(node)} has a value for each of its rows")
        if (
            node.op == "add"
            and len(spanning) == 1
            and any(is_zero(x) for x in node.operands if x not in spanning)
        ):
            return self._rows[spanning[0]]  # Python's `sum` starts from 0.
        if node.op in ("add", "add_any") and rows[0].shape == rows[1].shape:
            return self._sum(*rows)
        shape = self._rows[spanning[0]].shape if is_flat else self._shape(node)
        row = resized(self._graph.on_no_mesh(node), shape, rows)
        return _as_row(row, "add" if node.op == "add_any" else node.op)

    def _treats_rows_alike(self, node: Node, spanning: Sequence[Node]) -> bool:
        if not all(keeps_rows(node, x, self._axes) for x in spanning):
            return False
        shared = [x for x in node.operands if x not in spanning]
        if node.op == "broadcast_in_dim" and shared:
            sizes = zip(node.params["broadcast_dimensions"], shared[0].shape)
            return all(size == 1 for axis, size in sizes if axis < self._axes)
        return bool(spanning) and all(set(x.shape[: self._axes]) <= {1} for x in shared)

    def _written(self, node: Node, write: Write) -> Node:
        if not jnp.issubdtype(node.aval.dtype, jnp.number):
            raise NotByRow(f"{self._graph.blame(node)} writes flags into it")
        new = self._inflow(node, Inflow((write,)))
        if not self._spanning(node) and not write.replaces:
            return new
        old = self.row(node.operands[0])
        if not write.replaces:
            return self._sum(old, new)
        if write.access.window[self._axes :] != node.shape[self._axes :]:
            raise NotByRow(f"{self._graph.blame(node)} sets only parts of its rows")
        mask = RowNode("input", jax.core.ShapedArray((1,) * self._axes, np.dtype("float32")))
        self._inflows[mask] = Inflow((write,), is_mask=True)
        return row_of(
            lambda mask, old, new: jnp.where(per_row(mask, old) > 0, new, old), mask, old, new
        )

    def _accumulated(self, node: Node, loop: Loop, position: int) -> Node:
        """A carry that starts from no stored array may only have rows added to it."""
        if node is loop.carried[position]:
            self._sums_so_far.add(so_far := self._input(node))
            return so_far
        rest = self._without(self.row(loop.ends[position]), self.row(loop.carried[position]))
        term = rest and self.expression(rest)
        if not term or number_of(*self.when_absent(term)) != 0:
            raise NotByRow(f"{self._graph.blame(node)} changes all its rows at each turn")
        self.accumulations.append(Accumulation(loop, position, term))
        total = self._inflow(node, Inflow((self.accumulations[-1],)))
        start = loop.starts[position]
        return total if is_zero(start) else self._sum(self.row(start), total)

    def _without(self, total: Node, term: Node) -> Node | None:
        """The rest of a sum, or None if it is no sum with that term."""
        if total.op != "add" or any(x.shape != total.shape for x in total.operands):
            return None
        for one, other in (total.operands, total.operands[::-1]):
            if one is term:
                return other
            if rest := self._without(one, term):
                return self._sum(rest, other)
        return None

    def _sum(self, a: Node, b: Node) -> Node:
        """Two lists of entries are summed by joining them."""
        if a in self._inflows and b in self._inflows:
            parts = self._inflows[a].parts + self._inflows[b].parts
            if len({*parts}) == len(parts):
                joined = RowNode("input", a.aval)
                self._inflows[joined] = Inflow(parts)
                return joined
        return RowNode("add", a.aval, (a, b), compute=lax.add)

    def _inflow(self, like: Node, inflow: Inflow) -> Node:
        node = self._input(like)
        self._inflows[node] = inflow
        return node

    def _input(self, like: Node) -> Node:
        if like.shape[: self._axes] != self._extent:
            raise NotByRow("its slots do not have a row for each field and id")
        return RowNode("input", jax.core.ShapedArray(self._shape(like), like.aval.dtype))

    def _shape(self, node: Node) -> tuple[int, ...]:
        return (1,) * self._axes + node.shape[self._axes :]


def row_of(function: Callable[..., jax.Array], *rows: Node) -> Node:
    """The node of a function of some rows."""
    new = {x: x for x in rows}
    nodes = ordered([applied(function, *rows)], lambda x: x not in rows)
    for node in nodes:
        if node not in new:
            copy = dataclasses.replace(node, operands=tuple(new[x] for x in node.operands))
            new[node] = _as_row(copy, node.op) if node.shape else copy
    return new[nodes[-1]]


def _as_row(node: Node, op: str) -> Node:
    return RowNode(op, node.aval, node.operands, node.params, node.compute)
