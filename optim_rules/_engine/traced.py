"""The row steps inside any Optax transformation, found by tracing its `update`.

In the trace each table has a length that no other axis has, its mark, by which its rows are
followed. What a table's outputs need of marked values is its row step. The rest runs as it is.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.dispatch import run
from optim_rules._backends.operations import StepRows
from optim_rules._compat import is_static
from optim_rules._core.primitive import ROW_MASK
from optim_rules._core.row import working_dtype
from optim_rules._program.folding import constant, digest, fold, number_of
from optim_rules._program.graph import (
    ELEMENTWISE,
    REDUCTIONS,
    RESHAPES,
    UNCHANGED,
    Graph,
    Node,
    dependents,
    evaluate,
    ordered,
)
from optim_rules._program.row_function import RowFunction, RowType, extract
from optim_rules._rows.row_sparse import listing_of, opens_group, recipe_of, relisted
from optim_rules._tree.paths import Tree, check_shape, flatten, shape_of

_BY_ROW = ELEMENTWISE | RESHAPES | REDUCTIONS | {"input"}
# The reductions over all rows that a row with this value leaves as they are.
_NEUTRAL = {"reduce_sum": 0, "reduce_max": 0, "reduce_or": False, "reduce_and": True}


class NotByRow(Exception):
    """A transformation cannot be run on some rows only. The message says why."""


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of `update`, flattened. `tables` gives, by position, where each may vary."""

    tx: Any
    structure: Any
    gradients: Sequence[Any]
    params: Sequence[Any] | None
    state: Tree
    extra: Mapping[str, Any]
    tables: Mapping[int, frozenset[Any]]

    @functools.cached_property
    def marks(self) -> dict[int, int]:
        unused = 10_007 + max(size for x in self.gradients for size in shape_of(x))
        return {i: unused + k for k, i in enumerate(self.tables)}

    def find_slots(self, paths: Sequence[str]) -> dict[int, list[int]]:
        """For each table, the positions in the flattened state of the leaves that follow it."""
        leaves = [
            jax.ShapeDtypeStruct((self.marks[i], *x.shape[1:]), x.dtype) if i in self.tables else x
            for i, x in enumerate(self.gradients)
        ]
        marked = jax.eval_shape(self.tx.init, self.structure.unflatten(leaves))
        (names, expected, _), given = flatten(marked), flatten(self.state)[1]
        if len(expected) != len(given):
            raise ValueError("The state is from another optimizer, or from other parameters.")
        if any(size in self.marks.values() for x in expected for size in shape_of(x)[1:]):
            raise NotByRow("its state is not elementwise")
        slots = {}
        for i, mark in self.marks.items():
            slots[i] = [
                k
                for k, (name, slot) in enumerate(zip(names, expected))
                # A mask's flags have their own length, whatever the table's.
                if shape_of(slot)[:1] == (mark,)
                or (
                    slot is not None
                    and f"{name}/".endswith(f"/{ROW_MASK}/{paths[i]}".rstrip("/") + "/")
                )
            ]
            for k in slots[i]:
                shape = self.gradients[i].shape[:1] + expected[k].shape[1:]
                check_shape(paths[i], "state's slot", given[k], "gradient", shape)
        return slots


class Traced:
    """A call, traced with its tables at the given lengths, by default their marks.

    Attributes:
        inputs, outputs: nodes, keyed by "gradient", "param", "state" or "extra" and a position.
        known: the value of each input that is not part of a table, and what follows from them.
    """

    def __init__(
        self, call: Call, slots: Mapping[int, list[int]], lengths: Mapping[int, int] | None = None
    ) -> None:
        self.call, self.slots = call, slots
        _, state, state_structure = flatten(call.state)
        given = _keyed(gradient=call.gradients, param=call.params or (), state=state)
        given |= {
            ("extra", k): jnp.asarray(x) if isinstance(x, float) else x
            for k, x in call.extra.items()
        }
        arguments = {key: x for key, x in given.items() if _is_array(x)}
        for i, varying in call.tables.items():
            for key in self._keys(i):
                shape = (lengths or call.marks)[i], *given[key].shape[1:]
                arguments[key] = RowType(shape, given[key].dtype).sample(varying)

        def update(*arrays: Any) -> list[Any]:
            leaves = given | dict(zip(arguments, arrays))
            updates, new_state = call.tx.update(
                call.structure.unflatten(_column(leaves, "gradient")),
                state_structure.unflatten(_column(leaves, "state")),
                call.params and call.structure.unflatten(_column(leaves, "param")),
                **dict(zip(call.extra, _column(leaves, "extra"))),
            )
            _, new_leaves, self.state_structure = flatten(new_state)
            results = _keyed(gradient=call.structure.flatten_up_to(updates), state=new_leaves)
            self._results = {key: None if _is_array(x) else x for key, x in results.items()}
            self.outputs: dict[Any, Any] = dict.fromkeys(
                k for k in results if _is_array(results[k])
            )
            return [results[key] for key in self.outputs]

        graph = Graph(jax.make_jaxpr(update)(*arguments.values()))
        self.inputs = dict(zip(arguments, graph.inputs))
        self.outputs = dict(zip(self.outputs, graph.outputs))
        self.effects, self.nodes = graph.effects, ordered([*graph.outputs, *graph.effects])
        of_tables = {key for i in call.tables for key in self._keys(i)}
        self.known = {node: given[key] for key, node in self.inputs.items() if key not in of_tables}

    def arithmetic(self) -> list[tuple[Any, ...]]:
        """The operations and their constants, without shapes."""
        return [
            (node.op, digest(node), node.params.get("y"))
            for node in self.nodes
            if node.op not in RESHAPES | UNCHANGED
        ]

    @functools.cached_property
    def totals(self) -> dict[Node, int]:
        """Reductions of a table's gradient, such as its norm, that absent rows add nothing to."""
        totals, original = {}, set(self.nodes)
        for node in self.nodes:
            if node.op not in _NEUTRAL or node.shape:
                continue
            for i, mark in self.call.marks.items():
                if node.operands[0].shape[:1] == (mark,):
                    gradient, term = _on_one_row(
                        [self.inputs["gradient", i], *node.operands], mark, 1
                    )
                    inputs = [
                        x
                        for x in ordered([term], lambda x: x not in original)
                        if x.op == "input" and x not in original
                    ]
                    (idle,) = fold([term], {gradient: constant(gradient.aval, 0)})
                    is_size = node.op != "reduce_max" or term.op in ("abs", "square")
                    if inputs == [gradient] and number_of(idle) == _NEUTRAL[node.op] and is_size:
                        totals[node] = i
        return totals

    def value_of(self, node: Node) -> jax.Array:
        return jnp.asarray(*evaluate([node], self.known))

    def compute_totals(self) -> None:
        """Adds the totals to what is known, from the listed rows."""
        for node, i in self.totals.items():
            rows, reduce = self.call.gradients[i], getattr(lax, node.op)
            rows = rows if self.is_elementwise(i) else relisted(rows, 1)
            listing, (entries, take) = listing_of(rows), recipe_of(rows)
            nodes = self.inputs["gradient", i], *node.operands
            gradient, term = _on_one_row(nodes, self.call.marks[i], listing.axes)
            wide = working_dtype(term.aval.dtype) if node.op == "reduce_sum" else term.aval.dtype
            cast = functools.partial(lax.convert_element_type, new_dtype=wide)
            term = Node("convert_element_type", term.aval.update(dtype=wide), (term,), compute=cast)
            within = functools.partial(reduce, axes=tuple(range(1, len(term.shape))))
            each = Node(node.op, jax.core.ShapedArray((1,), wide), (term,), compute=within)
            step = self._function([gradient], [each])
            (terms,), _ = run(StepRows(step, listing.groups, entries, take=take))
            terms = jnp.where(
                opens_group(listing.groups), terms, jnp.asarray(_NEUTRAL[node.op], wide)
            )
            self.known[node] = reduce(terms, (0,)).astype(node.aval.dtype)

    def check_by_row(self) -> None:
        marks = set(self.call.marks.values())
        for node in self.nodes:
            shapes = [x.shape for x in (node, *node.operands)]
            found = {(axis, size) for s in shapes for axis, size in enumerate(s) if size in marks}
            rows_lead = node.shape and found == {(0, node.shape[0])}
            if found and node not in self.totals and not (rows_lead and node.op in _BY_ROW):
                if node.op.startswith("random") or "threefry" in node.op:
                    raise NotByRow("it adds noise, which would have to reach every row")
                raise NotByRow(f"it applies `{node.op}` to a table, which is not elementwise")
        stepped = {key for i in self.call.tables for key in self._keys(i)}
        if any(marks & set(node.shape) for key, node in self.outputs.items() if key not in stepped):
            raise NotByRow("its state changes shape")

    def check_lengths(self, *alternatives: Mapping[int, int]) -> None:
        for lengths in alternatives:
            is_known = all(map(is_static, lengths.values()))
            if (
                is_known
                and Traced(self.call, self.slots, lengths).arithmetic() != self.arithmetic()
            ):
                raise NotByRow("it depends on the number of rows")

    def keeping_derivatives(self) -> "Traced":
        """A custom derivative has its shapes built in, so it needs a trace on one row."""
        marks = set(self.call.marks.values())
        if not any(node.op == "custom" and marks & set(node.shape) for node in self.nodes):
            return self
        if self.totals or any(
            listing_of(self.call.gradients[i]).axes > 1 for i in self.call.tables
        ):
            return self
        short = Traced(self.call, self.slots, dict.fromkeys(self.call.tables, 1))
        return short if short.arithmetic() == self.arithmetic() else self

    def is_elementwise(self, i: int) -> bool:
        """Whether a table's step treats all its elements alike, so that a row may be any part."""
        mark, row = self.call.marks[i], self.call.gradients[i].shape[1:]
        marked = [node for node in self.nodes if mark in node.shape]
        operands = (x for node in marked for x in node.operands if mark not in x.shape)
        return all(node.shape[1:] == row for node in marked) and all(x.size == 1 for x in operands)

    def row_nodes(self, i: int, axes: int) -> tuple[list[Node], list[Node]]:
        """On one row of a table: `(gradient, parameter, *slots)`, and `(update, *slots)`."""
        keys = [("gradient", i), *(("state", k) for k in self.slots[i])]
        gradient, *slots = (self.inputs[key] for key in keys)
        inputs = [gradient, self.inputs.get(("param", i)) or Node("input", gradient.aval), *slots]
        nodes = _on_one_row(
            [*inputs, *(self.outputs[key] for key in keys)], self.call.marks[i], axes
        )
        return nodes[: len(inputs)], nodes[len(inputs) :]

    def row_function(self, i: int, axes: int) -> RowFunction:
        return self._function(*self.row_nodes(i, axes))

    def _function(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> RowFunction:
        marked = dependents(ordered(outputs, lambda node: node not in self.known), inputs)
        program, scalars = extract(inputs, outputs, marked)
        return RowFunction(program, tuple(map(jnp.asarray, evaluate(scalars, self.known))))

    def finish(self, stepped: Mapping[int, tuple[Any, Sequence[Any]]]) -> tuple[Tree, Tree]:
        """From each table's update and new slots, all the updates and the new state."""
        results = {}
        for i, (update, slots) in stepped.items():
            results["gradient", i] = update
            results |= {("state", k): slot for k, slot in zip(self.slots[i], slots)}
        rest = {key: node for key, node in self.outputs.items() if key not in results}
        values = evaluate([*rest.values(), *self.effects], self.known)
        results = self._results | results | dict(zip(rest, map(jnp.asarray, values)))
        return (
            self.call.structure.unflatten(_column(results, "gradient")),
            self.state_structure.unflatten(_column(results, "state")),
        )

    def _keys(self, i: int) -> list[tuple[str, int]]:
        params = [("param", i)] if self.call.params else []
        return [("gradient", i), *params, *(("state", k) for k in self.slots[i])]


def _keyed(**columns: Sequence[Any]) -> dict[Any, Any]:
    return {(kind, i): x for kind, column in columns.items() for i, x in enumerate(column)}


def _column(keyed: Mapping[tuple[str, int], Any], kind: str) -> list[Any]:
    return [x for key, x in keyed.items() if key[0] == kind]


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _on_one_row(nodes: Sequence[Node], mark: int, axes: int) -> list[Node]:
    """The same computation, with 1 for the first `axes` axes of what is marked."""
    new: dict[Node, Node] = {}
    for node in ordered(nodes, lambda node: mark in node.shape):
        if mark not in node.shape:
            new[node] = node
            continue
        shape, operands = (1,) * axes + node.shape[axes:], tuple(new[x] for x in node.operands)
        params, compute = node.params, node.compute
        if node.op == "broadcast_in_dim":
            params = dict(shape=shape, broadcast_dimensions=params["broadcast_dimensions"])
            compute = functools.partial(lax.broadcast_in_dim, **params)
        elif node.op == "reshape":
            params = dict(new_sizes=shape, dimensions=params["dimensions"])
            compute = functools.partial(lax.reshape, **params)
        elif node.op == "custom":
            new[node] = operands[-1]
            continue
        new[node] = Node(node.op, node.aval.update(shape=shape), operands, params, compute)
    return [new[node] for node in nodes]
