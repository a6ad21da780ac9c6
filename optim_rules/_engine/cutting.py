"""Rewriting arithmetic on whole tables as the same arithmetic on one row.

For example, `table - rate * zeros.at[ids].add(rows)` becomes `row - rate * inflow`. An inflow is a
new input: the sum of those of the `rows` whose ids are this row's, or zero if there are none.
"""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import per_row
from optim_rules._engine.accesses import Write, is_zero
from optim_rules._engine.expressions import (
    Accumulation,
    Expression,
    Inflow,
    RowNode,
    as_row,
    is_row,
    row_of,
)
from optim_rules._engine.find import Component, is_psum
from optim_rules._engine.opening import Loop, StepGraph
from optim_rules._engine.row_axis import NotByRow, keeps_rows, resized
from optim_rules._engine.scalars import Scalars
from optim_rules._program.folding import constant, number_of
from optim_rules._program.graph import (
    ELEMENTWISE,
    UNCHANGED,
    Condition,
    Node,
    ordered,
)

# These say where an array lies, which means nothing for one row.
_MOVES = UNCHANGED | {"device_put", "layout_constraint"}


class Cut:
    """Makes one row of any array of a table's size in a step, or raises `NotByRow` with the reason.

    Args:
        graph: the step.
        component: the arrays of that graph that have a row for each of one table's.
        members: for the table and each of its slots, the nodes that stand for it.
        axes: how many leading axes number the rows. It is 2 for a table of (field, id, width).
        scalars: the values that all rows share.
    """

    def __init__(
        self,
        graph: StepGraph,
        component: Component,
        members: Sequence[Sequence[Node]],
        axes: int,
        scalars: Scalars,
    ) -> None:
        self._graph = graph
        self._component = component
        self._axes = axes
        self._scalars = scalars
        self._extent = members[0][0].shape[:axes]
        self._inflows: dict[Node, Inflow] = {}
        self._masks: dict[Hashable, Node] = {}
        # The rows of loops' carries, as seen inside the loops.
        self._sums_so_far: set[Node] = set()
        self.stored = [self._input(nodes[0]) for nodes in members]
        self._rows = {node: row for nodes, row in zip(members, self.stored) for node in nodes}
        self.accumulations: list[Accumulation] = []

    def row(self, node: Node) -> Node:
        """The node of one row of an array, after those of all the arrays that it is made from."""
        pending = [node]
        while pending:
            missing = [x for x in self._row_operands(pending[-1]) if x not in self._rows]
            if pending[-1] in self._rows:
                pending.pop()
            elif missing:
                pending += missing
            else:
                self._rows[pending[-1]] = self._one_row(pending[-1])
        return self._rows[node]

    def expression(self, *rows: Node) -> Expression:
        """Some results of `row`, with the inflows and the members that they depend on."""
        nodes = ordered(rows, is_row)
        if not self._sums_so_far.isdisjoint(nodes):
            raise NotByRow(
                "it is read in a loop that changes it, other than one loop of whole steps"
            )
        inflows = {x: self._inflows[x] for x in nodes if x in self._inflows}
        return Expression(rows, inflows, {x: k for k, x in enumerate(self.stored) if x in nodes})

    def when_absent(self, expression: Expression) -> list[Node]:
        """An expression's outputs for a row whose inflows are all zero."""
        zeros = {x: constant(x.aval, 0) for x in expression.inflows}
        return self._scalars.parted(expression.outputs, zeros | {x: x for x in expression.members})

    def _row_operands(self, node: Node) -> Sequence[Node]:
        """The operands that have a row for each of the node's.

        A write's is the array that it changes, unless that is zeros. A `pad` is the gradient of a
        slice.
        """
        if node in self._component.writes:
            return [] if node.op == "pad" or is_zero(node.operands[0]) else node.operands[:1]
        own = self._component.nodes
        return [x for x in node.operands if x in own or keeps_rows(node, x, self._axes)]

    def _one_row(self, node: Node) -> Node:
        """One row of a node, whose `_row_operands` have been cut already."""
        if node in self._component.writes:
            return self._written(node, self._component.writes[node])
        if node in self._component.carried:
            return self._accumulated(node, *self._component.carried[node])
        by_row = self._row_operands(node)
        rows = [self._rows[x] if x in by_row else x for x in node.operands]
        if is_psum(node):
            return self._collected(node, node, rows[0])
        if node.op == "select_n" and self._are_branches(node, rows):
            return functools.reduce(self._sum, (x for x in rows if x in self._inflows))
        # A norm may ravel the table. Only a sum follows, so the row can keep its shape.
        is_flat = node.shape[:1] != self._extent[:1]
        if by_row and (node.op in _MOVES or (is_flat and node.op == "reshape")):
            return rows[0]
        if not (is_flat and by_row) and not self._treats_rows_alike(node, by_row):
            raise NotByRow(self._why_rows_differ(node))
        adds_zero = node.op == "add" and any(is_zero(x) for x in node.operands if x not in by_row)
        if adds_zero and [x.shape for x in by_row] == [node.shape]:
            return self._rows[by_row[0]]  # Python's `sum` starts from 0.
        if node.op in ("add", "add_any") and rows[0].shape == rows[1].shape:
            return self._sum(*rows)
        shape = self._rows[by_row[0]].shape if is_flat else self._shape(node)
        row = resized(self._graph.on_no_mesh(node), shape, rows)
        return as_row(row, "add" if node.op == "add_any" else node.op)

    def _are_branches(self, choice: Node, rows: Sequence[Node]) -> bool:
        """Whether a select is a `cond` whose branches each give a gradient.

        The entries of a branch that is not taken list no row, so such a select is the sum of its
        cases.
        """
        switch, *cases = choice.operands
        for k, (case, row) in enumerate(zip(cases, rows[1:])):
            parts = self._inflows[row].parts if row in self._inflows else [None]
            are_own = all(Condition(switch, k) in getattr(x, "conditions", ()) for x in parts)
            if not (are_own or is_zero(case)):
                return False
        return not all(map(is_zero, cases))

    def _why_rows_differ(self, node: Node) -> str:
        """The reason to give for a node that does not treat all rows alike."""
        where = self._graph.blame(node)
        if any(
            x.op.startswith(("random", "threefry")) for x in ordered([node], self._is_arithmetic)
        ):
            return f"it gets noise from {where}, which would have to reach every row"
        return f"it meets another array that has a value for each row, from {where}"

    def _is_arithmetic(self, node: Node) -> bool:
        return node.op in ELEMENTWISE | {"jit"}

    def _treats_rows_alike(self, node: Node, by_row: Sequence[Node]) -> bool:
        """Whether each row comes from the same row of some operands, and the others are shared."""
        if not all(keeps_rows(node, x, self._axes) for x in by_row):
            return False
        shared = [x for x in node.operands if x not in by_row]
        if node.op == "broadcast_in_dim" and shared:
            sizes = zip(node.params["broadcast_dimensions"], shared[0].shape)
            return all(size == 1 for axis, size in sizes if axis < self._axes)
        return bool(by_row) and all(set(x.shape[: self._axes]) <= {1} for x in shared)

    def _written(self, node: Node, write: Write) -> Node:
        """One row of an array after `.at[ids].add(rows)` or `.at[ids].set(rows)`."""
        if not jnp.issubdtype(node.dtype, jnp.number):
            raise NotByRow(f"it has booleans written by {self._graph.blame(node)}")
        new = self._inflow(node, Inflow((write,)))
        if not self._row_operands(node) and not write.replaces:
            return new
        old = self.row(node.operands[0])
        if not write.replaces:
            return self._sum(old, new)
        if write.access.window[self._axes :] != node.shape[self._axes :]:
            raise NotByRow(f"it has only parts of its rows set by {self._graph.blame(node)}")
        # The mask is summed like any entries, and is 1 in a row that is set.
        # A table and its slots are set at the same ids, which then need to be listed only once.
        place = write.access, write.conditions
        if place not in self._masks:
            flag = jax.core.ShapedArray((1,) * self._axes, np.dtype("float32"))
            self._masks[place] = RowNode("input", flag)
            self._inflows[self._masks[place]] = Inflow((write,), is_mask=True)
        mask = self._masks[place]
        if is_zero(write.rows):
            return row_of(lambda mask, old: _set(mask, old, jnp.zeros((), old.dtype)), mask, old)
        return row_of(_set, mask, old, new)

    def _accumulated(self, node: Node, loop: Loop, position: int) -> Node:
        """One row of a carry in which a loop sums gradients, as over microbatches.

        After the loop it is the start plus the entries of all the turns. Inside, it is the sum so
        far, to which a turn may only add.
        """
        if node is loop.carried[position]:
            self._sums_so_far.add(so_far := self._input(node))
            return so_far
        rest = self._without(self.row(loop.ends[position]), self.row(loop.carried[position]))
        total = self._collected(node, loop.node, rest)
        start = loop.starts[position]
        return total if is_zero(start) else self._sum(self.row(start), total)

    def _collected(self, node: Node, collector: Node, row: Node | None) -> Node:
        """An inflow with the entries of all the turns of a loop, or of all the devices of a `psum`.

        `row` is what one of them adds. It is None if the loop does more than add.
        """
        term = row and self.expression(row)
        if not term or not term.inflows or number_of(*self.when_absent(term)) != 0:
            raise NotByRow(f"it has all its rows changed by {self._graph.blame(node)}")
        total = Accumulation(collector, term)
        self.accumulations.append(total)
        inflow = self._inflow(node, Inflow((total,)))
        return row_of(_nan_if, inflow, total.when_absent) if total.may_be_nan else inflow

    def _without(self, total: Node, term: Node) -> Node | None:
        """The rest of a sum, or None if it is no sum with that term."""
        if total.op != "add" or any(x.shape != total.shape for x in total.operands):
            return None
        for one, other in (total.operands, total.operands[::-1]):
            if one is term:
                return other
            rest = self._without(one, term)
            if rest:
                return self._sum(rest, other)
        return None

    def _sum(self, a: Node, b: Node) -> Node:
        """The sum of two rows. Two inflows become one, which has the entries of both.

        A backward pass meets the last lookup first, so the second's go in front. Then they are in
        the order of the lookups, which matters to a rule that takes entries in turn.
        """
        if a in self._inflows and b in self._inflows:
            parts = self._inflows[b].parts + self._inflows[a].parts
            if len({*parts}) == len(parts):  # Each part is listed once, so g + g stays a sum.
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
            raise NotByRow("it has a slot without a row for each field and id")
        return RowNode("input", jax.core.ShapedArray(self._shape(like), like.dtype))

    def _shape(self, node: Node) -> tuple[int, ...]:
        return (1,) * self._axes + node.shape[self._axes :]


def _set(mask: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.where(per_row(mask, old) > 0, new, old)


def _nan_if(row: jax.Array, zero_or_nan: jax.Array) -> jax.Array:
    return row * (1 + zero_or_nan.astype(row.dtype))
