"""Dense parameters whose step, with that of their slots, treats each element by itself.

XLA passes through such a parameter once, and once more for each slot. A kernel does so once in all.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax

from optim_rules._backends.operations import StepElements
from optim_rules._engine.opening import StepGraph
from optim_rules._engine.row_axis import resized
from optim_rules._jax import is_static
from optim_rules._program.graph import ELEMENTWISE, Node, Values, dependents, evaluate, ordered
from optim_rules._program.row_function import RowFunction

_SMALLEST = 2**15  # A smaller array stays in the cache between XLA's passes.


class ElementStep(NamedTuple):
    """The step of one parameter and its slots.

    Attributes:
        read: the arrays that it only reads, such as the gradient.
        old, new: the arguments that it overwrites, and their results.
    """

    read: Sequence[Node]
    old: Sequence[Node]
    new: Sequence[Node]

    def operation(self, known: Values, after: jax.Array) -> StepElements:
        elements: dict[Node, Node] = {}
        for node in filter(_is_large, ordered(self.new, _is_elementwise)):
            if _is_elementwise(node):
                operands = [elements.get(x, x) for x in node.operands]
                elements[node] = resized(node, (1,) * len(node.shape), operands)
            else:
                elements[node] = Node(
                    "input", jax.core.ShapedArray((1,) * len(node.shape), node.dtype)
                )
        inputs = [elements[x] for x in (*self.read, *self.old)]
        step = RowFunction.of(inputs, [elements[x] for x in self.new], known)
        read = tuple(evaluate(self.read, known))
        return StepElements(step, read, tuple(evaluate(self.old, known)), after)


def element_steps(
    graph: StepGraph, users: Mapping[Node, Sequence[Node | None]], positions: Iterable[int]
) -> tuple[ElementStep, ...]:
    """The steps that a kernel can make, among arguments that the same results replace."""
    pairs = {graph.inputs[i]: graph.outputs[i] for i in positions}
    left = {old: new for old, new in pairs.items() if _fits_kernel(old, new)}
    behind = {old: ordered([new], _is_elementwise) for old, new in left.items()}
    steps = []
    # The longest computation among a parameter and its slots goes through all the others.
    for last in sorted(behind, key=lambda old: -len(behind[old])):
        old = [x for x in behind[last] if x in left]
        if last not in old:
            continue
        new = [left.pop(x) for x in old]
        nodes = [*filter(_is_large, ordered(new, _is_elementwise))]
        computed = dependents(nodes, old) - set(old)
        if len(set(new)) == len(new) and all(
            x in (None, *nodes) for y in computed for x in users[y]
        ):
            read = [x for x in nodes if not _is_elementwise(x) and x not in old]
            steps.append(ElementStep(read, old, new))
    return tuple(steps)


def _fits_kernel(old: Node, new: Node) -> bool:
    if not _is_elementwise(new) or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    # XLA rounds narrower floats less often than a kernel would.
    return old.dtype.name in ("float32", "float64") and old.aval.sharding.mesh.size <= 1


def _is_large(node: Node) -> bool:
    return is_static(node.size) and node.size >= _SMALLEST


def _is_elementwise(node: Node) -> bool:
    if not _is_large(node):
        return False
    if node.op == "broadcast_in_dim":
        return node.operands[0].size == 1
    are_alike = all(x.size == 1 or x.shape == node.shape for x in node.operands)
    return node.op in ELEMENTWISE - {"custom"} and are_alike
