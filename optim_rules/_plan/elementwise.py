"""Finding the dense leaves of a traced `update` that are stepped element by element.

XLA passes through such a leaf once for each slot and once for the parameter. A kernel does so once.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

from optim_rules._jax import is_static
from optim_rules._plan.call import Key
from optim_rules._plan.row_axis import on_one_row
from optim_rules._plan.trace import Trace
from optim_rules._program.graph import ELEMENTWISE, Node, dependents, ordered
from optim_rules._program.row_step import RowStep
from optim_rules._tree.paths import LeafPath

# A custom derivative has its shapes built in, and could not be kept.
_PLAIN = ELEMENTWISE - {"custom"}
_SMALLEST = 2**15  # A smaller leaf stays in the cache between XLA's passes.


def element_steps(
    trace: Trace, paths: Iterable[LeafPath]
) -> Iterator[tuple[LeafPath, tuple[LeafPath, ...], RowStep]]:
    """For each of these leaves that allows it, the paths of its slots and one element's step."""
    users: dict[Node, list[Node]] = collections.defaultdict(list)
    for node in trace.nodes:
        for operand in node.operands:
            users[operand].append(node)
    arguments = {node: key for key, node in trace.inputs.items()}
    results: dict[Node, list[Key]] = collections.defaultdict(list)
    for key, node in trace.outputs.items():
        results[node].append(key)

    for path in paths:
        own = [Key("gradient", path), Key("param", path)]
        is_large = all(key in trace.inputs and _fits_kernel(trace.inputs[key]) for key in own)
        if not is_large or own[0] not in trace.outputs:
            continue
        part = _connected([*map(trace.inputs.__getitem__, own), trace.outputs[own[0]]], users)
        slots = [arguments[x] for x in part if x in arguments and arguments[x] not in own]
        made = {key for x in part for key in results[x]}
        if not all(map(_fits_kernel, part)) or made != {own[0], *slots}:
            continue
        inputs = [trace.inputs[key] for key in own + slots]
        outputs = [trace.outputs[key] for key in own[:1] + slots]
        # Only the gradient may be used elsewhere, as in a norm, since the rest is overwritten.
        overwritten = dependents(ordered(part, part.__contains__), inputs[1:])
        is_closed = all(user in part for node in overwritten for user in users[node])
        if is_closed and [x.aval.dtype for x in inputs[2:]] == [x.aval.dtype for x in outputs[1:]]:
            rows = on_one_row(inputs + outputs, part, len(inputs[0].shape))
            gradient, *stored = (rows[x] for x in inputs)
            step = RowStep([gradient], stored, [rows[x] for x in outputs], {})
            yield path, tuple(key.path for key in slots), step


def _connected(start: Sequence[Node], users: Mapping[Node, list[Node]]) -> dict[Node, None]:
    """The arrays that elementwise operations link to the first ones."""
    part, stack = dict.fromkeys(start), list(start)
    while stack:
        node = stack.pop()
        behind = node.operands if node.op in ELEMENTWISE else ()
        for other in (*behind, *(x for x in users[node] if x.op in ELEMENTWISE)):
            if other.size != 1 and other not in part:
                part[other] = None
                stack.append(other)
    return part


def _fits_kernel(node: Node) -> bool:
    if not is_static(node.size) or node.size < _SMALLEST or node.aval.sharding.mesh.size > 1:
        return False
    if node.op == "broadcast_in_dim":
        return node.operands[0].size == 1
    if node.op == "input":  # XLA rounds narrower floats less often than a kernel would.
        return node.aval.dtype.name in ("float32", "float64")
    return node.op in _PLAIN and all(x.size == 1 or x.shape == node.shape for x in node.operands)
