"""Following the rows of tables through a graph, and cutting their part of it down to one row."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from optim_rules._plan.call import NotByRow
from optim_rules._program.blame import is_library
from optim_rules._program.folding import constant, fold, number_of
from optim_rules._program.graph import ELEMENTWISE, REDUCTIONS, RESHAPES, Node, ordered
from optim_rules._tree.paths import LeafPath

# The reductions over all rows that a row with this value leaves as they are.
NEUTRAL = {"reduce_sum": 0, "reduce_max": 0, "reduce_or": False, "reduce_and": True}
Owners = dict[Node, LeafPath]


def follow_rows(
    nodes: Sequence[Node], inputs: Owners, gradients: Mapping[LeafPath, Node]
) -> tuple[Owners, Owners]:
    """The nodes that have a row for each of some table's, and the totals. Anything else raises.

    Args:
        nodes: a graph, operands first.
        inputs: its inputs that belong to tables.
        gradients: among those, each table's gradient.
    """
    owners, totals = dict(inputs), {}
    for node in nodes:
        rows = [x for x in node.operands if x in owners]
        if not rows:
            continue
        path = owners[rows[0]]
        if _is_total(node, gradients[path], owners):
            totals[node] = path
        elif all(owners[x] == path and keeps_rows(node, x) for x in rows):
            owners[node] = path
        else:
            raise _refusal(node)
    return owners, totals


def on_one_row(nodes: Sequence[Node], owners: Collection[Node], axes: int) -> dict[Node, Node]:
    """Copies of some arrays of one length, and of all behind them that runs along the same rows.

    In the copies, the first `axes` axes have length 1.
    """
    along, stack = set(nodes), list(nodes)
    while stack:
        node = stack.pop()
        operands = [x for x in node.operands if x in owners or _spans_rows(node, x)]
        # What does not come from the table must be the same for every row.
        if node not in owners and node.op not in ("broadcast_in_dim", "input") and not operands:
            if node.shape[0] > 1:
                raise _refusal(node)
        elif not all(keeps_rows(node, x) for x in operands):
            raise _refusal(node)
        stack += [x for x in operands if x not in along]
        along.update(operands)

    new: dict[Node, Node] = {}
    for node in filter(along.__contains__, ordered(nodes, along.__contains__)):
        shape = (1,) * axes + node.shape[axes:]
        operands = [new[x] if x in new and keeps_rows(node, x) else x for x in node.operands]
        copy = resized(node, shape, operands)
        new[node] = _value_of(copy) if node.op == "custom" and shape != node.shape else copy
    return new


def resized(node: Node, shape: tuple[int, ...], operands: Sequence[Node]) -> Node:
    """The same operation on other operands, which have fewer rows."""
    params, compute = node.params, node.compute
    if node.op == "broadcast_in_dim":
        params = dict(shape=shape, broadcast_dimensions=params["broadcast_dimensions"])
        compute = functools.partial(lax.broadcast_in_dim, **params)
    elif node.op == "reshape":
        params = dict(new_sizes=shape, dimensions=params["dimensions"])
        compute = functools.partial(lax.reshape, **params)
    return Node(node.op, _with_shape(node.aval, shape), tuple(operands), params, compute)


def _value_of(custom: Node) -> Node:
    """A custom derivative has its shapes built in, so on one row only its value can be kept."""
    value = custom.operands[-1]
    if is_library(custom.params["function"].partition(" at ")[2]):  # It only guards a corner.
        return value
    return dataclasses.replace(custom, compute=_without_derivative)


@jax.custom_jvp
def _without_derivative(*operands: jax.Array) -> jax.Array:
    return operands[-1]


@_without_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise TypeError(
        "A step by row cannot be differentiated through a transformation that has a custom "
        "derivative. Give the transformation dense gradients there."
    )


def _with_shape(aval: ShapedArray, shape: tuple[int, ...]) -> ShapedArray:
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=PartitionSpec()))


def keeps_rows(node: Node, operand: Node, axes: int = 1) -> bool:
    """Whether each row of `node` comes from the same row of `operand`, and from no other."""
    if len(node.shape) < axes or node.shape[:axes] != operand.shape[:axes]:
        return False
    if node.op == "broadcast_in_dim":
        return tuple(node.params["broadcast_dimensions"][:axes]) == tuple(range(axes))
    if node.op == "reshape":
        return node.params["dimensions"] is None
    if node.op in REDUCTIONS | {"squeeze"}:
        return all(axis >= axes for axis in node.params.get("axes", node.params.get("dimensions")))
    return node.op in ELEMENTWISE


def _spans_rows(node: Node, operand: Node) -> bool:
    """Whether an operand that does not come from the table has its rows, as a spread scalar has."""
    is_spread = operand.op in ELEMENTWISE | RESHAPES
    return keeps_rows(node, operand) and operand.size > 1 and (node.shape[0] > 1 or is_spread)


def _is_total(node: Node, gradient: Node, owners: Owners) -> bool:
    if node.op not in NEUTRAL or node.shape:
        return False
    (term,) = node.operands
    inputs = [x for x in ordered([term], owners.__contains__) if x in owners and x.op == "input"]
    rows = on_one_row([gradient, term], owners, 1)
    operands = (x for row in rows.values() for x in row.operands)
    shared = {x: x for x in operands if x.op in NEUTRAL and not x.shape}
    (idle,) = fold([rows[term]], shared | {rows[gradient]: constant(rows[gradient].aval, 0)})
    is_size = node.op != "reduce_max" or rows[term].op in ("abs", "square")
    return inputs == [gradient] and number_of(idle) == NEUTRAL[node.op] and is_size


def _refusal(node: Node) -> NotByRow:
    if any(x.op.startswith("random") or "threefry" in x.op for x in ordered([node])):
        return NotByRow("it adds noise, which would have to reach every row")
    if node.op in ("captured", "iota"):
        return NotByRow("it combines a table with another array that has a value for each row")
    return NotByRow(f"it applies `{node.op}` to a table, which is not elementwise")
