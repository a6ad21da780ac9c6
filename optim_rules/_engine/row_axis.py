"""Which operations keep an array's rows apart, and the same operations on one row."""

import functools
from collections.abc import Sequence

from jax import lax
from jax.core import ShapedArray

from optim_rules._program.graph import ELEMENTWISE, REDUCTIONS, Node
from optim_rules._tree.nodes import Shape


class NotByRow(Exception):
    """An array cannot be stepped on some rows only. The message says why, and calls it "it"."""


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


def resized(node: Node, shape: Shape, operands: Sequence[Node]) -> Node:
    """The same operation on other operands, which have fewer rows."""
    params = node.params
    compute = node.compute
    if node.op == "broadcast_in_dim":
        params = dict(shape=shape, broadcast_dimensions=params["broadcast_dimensions"])
        compute = functools.partial(lax.broadcast_in_dim, **params)
    elif node.op == "reshape":
        params = dict(new_sizes=shape, dimensions=params["dimensions"])
        compute = functools.partial(lax.reshape, **params)
    return Node(node.op, ShapedArray(shape, node.dtype), tuple(operands), params, compute)
