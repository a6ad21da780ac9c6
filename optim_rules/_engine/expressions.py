"""Arithmetic on one row of a family's arrays."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._engine.accesses import Write
from optim_rules._engine.made_up_row import has_scalar_to_blame, made_up_row
from optim_rules._program.graph import (
    RESHAPES,
    Node,
    Values,
    applied,
    dependents,
    ordered,
)
from optim_rules._program.row_function import Program, RowFunction, extract

_LINEAR = RESHAPES | frozenset(
    "add complex conj convert_element_type imag neg real reduce_sum sub".split()
)


class RowNode(Node):
    """A node of one row."""


def is_row(node: Node) -> bool:
    return isinstance(node, RowNode)


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulation:
    """The rows that all the turns of a loop add to a carry, or all the devices to a `psum`.

    Attributes:
        node: the loop or the `psum`.
        term: what one turn or device adds.
    """

    node: Node
    term: "Expression"

    @functools.cached_property
    def may_be_nan(self) -> bool:
        """Whether a turn scales its rows by a value, which could make the absent ones NaN too."""
        return self.node.op == "scan" and self.term.varies and self.term.outputs[0].is_float

    @functools.cached_property
    def when_absent(self) -> Node:
        """What the loop adds to an absent row: 0 or NaN. The run puts it among the results."""
        scalar = jax.core.ShapedArray((), np.dtype("float32"))
        return Node("absent", scalar, (self.node,), compute=operator.itemgetter(self))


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

    @property
    def is_linear(self) -> bool:
        """Whether it can be done on each entry before they are summed, if it keeps a zero."""
        nodes = ordered(self.outputs, is_row)
        flowing = dependents(nodes, self.inflows)

        def keeps_sums(node: Node) -> bool:
            flows = [x in flowing for x in node.operands]
            if node.op in ("mul", "div"):
                return flows == [True, False] or (node.op == "mul" and flows == [False, True])
            if node.op == "select_n":
                return not flows[0]
            return node.op in _LINEAR and jnp.issubdtype(node.dtype, jnp.inexact)

        return all(map(keeps_sums, flowing - self.inflows.keys()))

    @property
    def program(self) -> tuple[Program, list[Node]]:
        """Its arithmetic, and the nodes that are its scalars."""
        return extract(
            self.inputs, self.outputs, dependents(ordered(self.outputs, is_row), self.inputs)
        )

    @property
    def varies(self) -> bool:
        """Whether any of its scalars is known only at run time."""
        _, scalars = self.program
        return any(x.op == "input" for x in ordered(scalars))

    def on_absent_row(self, known: Values, usual: int = 0) -> jax.Array:
        """Its output for a row that is not listed. That is `usual`, but for the likes of 0 / 0."""
        row = made_up_row(self.members, self.inflows)
        (result,) = self.function(known)(*(row[x] for x in self.inputs))
        is_real = has_scalar_to_blame(self.outputs, row, known)
        return jnp.where(is_real, result, jnp.asarray(usual, result.dtype))

    def function(self, known: Values) -> RowFunction:
        return RowFunction.of(self.inputs, self.outputs, known)


def row_of(function: Callable[..., jax.Array], *rows: Node) -> Node:
    """The node of a function of some rows."""
    new = {x: x for x in rows}
    nodes = ordered([applied(function, *rows)], lambda x: x not in rows)
    for node in nodes:
        if node not in new:
            copy = dataclasses.replace(node, operands=tuple(new[x] for x in node.operands))
            new[node] = as_row(copy, node.op) if node.shape else copy
    return new[nodes[-1]]


def as_row(node: Node, op: str) -> Node:
    return RowNode(op, node.aval, node.operands, node.params, node.compute)
