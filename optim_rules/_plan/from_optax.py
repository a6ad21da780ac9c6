"""The plan of any Optax transformation, read off one trace of its `update`.

What a table's results need of its own rows is its row step. The rest of the trace runs as it is.
"""

import functools
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._plan.call import Call, Key, NotByRow
from optim_rules._plan.elementwise import element_steps
from optim_rules._plan.plan import IS_DENSE, LeafGroup, Plan, Total
from optim_rules._plan.row_axis import follow_rows, on_one_row
from optim_rules._plan.trace import SlotPaths, Trace, row_keys
from optim_rules._program.folding import fold, number_of
from optim_rules._program.graph import Node, dependents, number_alike, ordered
from optim_rules._program.row_function import extract
from optim_rules._program.row_step import Gate, RowStep
from optim_rules._rules.row import working_dtype
from optim_rules._tree.paths import by_path


def from_optax(trace: Trace, call: Call, slots: SlotPaths) -> Plan:
    gradients = {path: trace.inputs[Key("gradient", path)] for path in slots}
    owners, totals = follow_rows(trace.nodes, trace.owners, gradients)
    results = {key: path for path in slots for key in row_keys(path, slots) if key.kind != "param"}
    for key in {**trace.outputs, **results}:
        new, path = trace.outputs.get(key), results.get(key)
        has_rows = new and (path is None or new.shape[:1] == gradients[path].shape[:1])
        if new is None or not has_rows or (new in owners and owners[new] != path):
            raise NotByRow("its state changes shape")
    gate = _find_gate(trace, [*results])
    state = {key: node for key, node in trace.inputs.items() if key.kind == "state"}
    counters = {x: key.path for key, x in state.items() if _counts(x, trace.outputs.get(key), gate)}

    numbers: dict[Hashable, int] = {}

    def kind_of(inputs: list[Node], outputs: list[Node]) -> Hashable:
        """Equal for the same arithmetic on the same scalars."""
        by_row = dependents(ordered(outputs, lambda node: bool(node.shape)), inputs)
        program, scalars = extract(inputs, outputs, by_row)
        return program, number_alike(scalars, numbers)

    groups: dict[Hashable, LeafGroup] = {}
    axes = {}
    for path, table in call.tables.items():
        keys, gradient = row_keys(path, slots), gradients[path]
        inputs = [trace.inputs.get(key) or Node("input", gradient.aval) for key in keys]
        outputs = [trace.outputs[key] for key in keys if key.kind != "param"]
        terms = [node.operands[0] for node, own in totals.items() if own == path]
        rows, axes[path] = on_one_row([*inputs, *outputs, *terms], owners, 1), 1
        if table.axes > 1 and _is_elementwise(rows, table.shape[1:]):
            rows, axes[path] = on_one_row([*inputs, *outputs], owners, table.axes), table.axes
        inputs, outputs = [rows[x] for x in inputs], [rows[x] for x in outputs]
        step = RowStep(inputs[:1], inputs[1:], outputs, counters, gate, [*totals])
        group = LeafGroup({}, step, axes[path])
        groups.setdefault((kind_of(inputs, outputs), axes[path]), group).leaves[path] = slots[path]

    alike: dict[Hashable, Total] = {}
    for node, path in totals.items():
        if path in call.current:  # The trace has its reduction over every row.
            continue
        rows = on_one_row([gradients[path], *node.operands], owners, axes[path])
        total = Total({}, rows[gradients[path]], within_row(node.op, rows[node.operands[0]]))
        alike.setdefault(kind_of([total.gradient], [total.term]), total).nodes[node] = path

    listed = slots.keys() - call.current.keys()
    dense = {path: IS_DENSE for path in by_path(call.gradients) if path not in listed}
    by_element: dict[Hashable, LeafGroup] = {}
    for path, names, step in element_steps(trace, dense if call.fused else ()):
        kind = kind_of([*step.gradients, *step.stored], [*step.outputs])
        by_element.setdefault(kind, LeafGroup({}, step, 0)).leaves[path] = names

    shared = {node: key for key, node in trace.inputs.items() if owners.get(node) not in listed}
    parts = tuple(alike.values()), gate, tuple(by_element.values()), trace
    return Plan(tuple(groups.values()), dense, shared, *parts)


def _is_elementwise(rows: Mapping[Node, Node], shape: tuple[int, ...]) -> bool:
    """Whether a table's step treats all its elements alike, so that a row may be any part."""
    shared = (x for node in rows for x in node.operands if x not in rows)
    return all(node.shape[1:] == shape for node in rows) and all(x.size == 1 for x in shared)


def within_row(op: str, term: Node) -> Node:
    """A total's reduction on one row. A sum is made in at least float32."""
    wide = working_dtype(term.aval.dtype) if op == "reduce_sum" else term.aval.dtype
    cast = functools.partial(lax.convert_element_type, new_dtype=wide)
    term = Node("convert_element_type", term.aval.update(dtype=wide), (term,), compute=cast)
    reduce = functools.partial(getattr(lax, op), axes=tuple(range(1, len(term.shape))))
    return Node(op, jax.core.ShapedArray((1,), wide), (term,), compute=reduce)


def _find_gate(trace: Trace, results: list[Key]) -> Gate | None:
    """The gate, if there is one that leaves all these updates zero and slots as they were."""
    first = trace.outputs[results[0]] if results else None
    if first is None or first.op != "select_n" or first.operands[0].shape:
        return None
    pairs = [(trace.outputs[k], trace.inputs[k] if k.kind == "state" else None) for k in results]
    gates = (Gate(first.operands[0], on) for on in (1, 0))
    return next((g for g in gates if all(a is b or _when_open(g, a, b) for a, b in pairs)), None)


def _when_open(gate: Gate, node: Node, unchanged: Node | None) -> Node | None:
    """The value when the gate is open, if it is `unchanged`, or else zero, when it is shut."""
    if node.op != "select_n" or node.operands[0] is not gate.switch or len(node.operands) != 3:
        return None
    shut = node.operands[2 - gate.on]
    is_still = shut is unchanged if unchanged else number_of(*fold([shut], {})) == 0
    return node.operands[1 + gate.on] if is_still else None


def _counts(old: Node, new: Node | None, gate: Gate | None) -> bool:
    """Whether a leaf of the state goes up by one at each step, perhaps to a ceiling."""
    if new is None or old.shape or old.aval.dtype not in (np.int32, np.int64):
        return False
    if (new := _when_open(gate, new, old) if gate else new) is None:
        return False
    return counts_up(old, new)


def counts_up(old: Node, new: Node) -> bool:
    """Whether one integer is another plus one, perhaps to a ceiling."""
    (new,) = fold([new], {})
    if new.op == "select_n" and len(new.operands) == 3:
        test, ceiling, new = new.operands
        limits = [number_of(x) for x in (ceiling, *test.operands[1:])]
        is_below = test.op == "lt" and test.operands[0] is old
        if not is_below or limits != [jnp.iinfo(old.aval.dtype).max] * 2:
            return False
    return new.op == "add" and [number_of(x) for x in new.operands if x is not old] == [1]
