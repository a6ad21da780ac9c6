"""A pure function of one row of each of several arrays, and of scalars that all rows share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._jax import STATIC, ClosedJaxpr, PyTreeDef, pytree, vary, varying_axes
from optim_rules._program import graph
from optim_rules._program.graph import ELEMENTWISE, Graph, Node, Values

Rows = TypeVar("Rows")


@dataclasses.dataclass(frozen=True)
class Instruction:
    """A `Node` whose operands are positions in its program. Equal ones compute the same."""

    op: str
    aval: jax.core.ShapedArray
    operands: tuple[int, ...] = ()
    params: tuple[tuple[str, Any], ...] = ()
    compute: Callable[..., Any] = dataclasses.field(default=Node.compute, compare=False, repr=False)

    @property
    def size(self) -> int:
        return 0 if self.aval is graph.SEVERAL else math.prod(self.aval.shape)


class Program(NamedTuple):
    """Straight-line code. It starts with its inputs: the rows, and then the scalars."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def __repr__(self) -> str:
        return f"<{len(self.instructions)} instructions>"

    def run(self, *inputs: jax.Array) -> list[jax.Array]:
        values = list(inputs)
        for instruction in self.instructions[len(inputs) :]:
            values.append(instruction.compute(*(values[i] for i in instruction.operands)))
        return [values[i] for i in self.outputs]


@pytree
class RowFunction:
    """A program, with the values that do not depend on the row computed once, beforehand.

    A row keeps a leading axis of length 1, so code written for whole tables runs on it unchanged.
    """

    program: Program = dataclasses.field(metadata=STATIC)
    scalars: tuple[jax.Array, ...]

    @classmethod
    def of(cls, inputs: Sequence[Node], outputs: Sequence[Node], known: Values) -> "RowFunction":
        """From some inputs of a graph to its outputs, given the values of the other inputs."""
        by_row = graph.dependents(graph.ordered(outputs), inputs)
        program, scalars = extract(inputs, outputs, by_row)
        return cls(program, tuple(map(jnp.asarray, graph.evaluate(scalars, known))))

    @property
    def results(self) -> list[jax.core.ShapedArray]:
        """The type of each result."""
        return [self.program.instructions[i].aval for i in self.program.outputs]

    @property
    def num_rows(self) -> int:
        """How many it takes."""
        return sum(x.op == "input" for x in self.program.instructions) - len(self.scalars)

    def __call__(self, *rows: jax.Array) -> list[jax.Array]:
        """On one row of each input. One that is stored in 16 bits may stand for a float32."""
        avals = [instruction.aval for instruction in self.program.instructions]
        fitted = [
            vary(x.reshape(a.shape).astype(a.dtype), varying_axes(a)) for x, a in zip(rows, avals)
        ]
        results = self.program.run(*fitted, *self.scalars)
        return [jnp.asarray(x, aval.dtype) for x, aval in zip(results, self.results)]

    def map(self, *arrays: jax.Array) -> list[jax.Array]:
        """On every row."""
        return jax.vmap(lambda *rows: [x[0] for x in self(*rows)])(*arrays)


def trace_rows(function: Callable[..., object], shared: object, rows: object) -> RowFunction:
    """Traces `function(shared, rows)`, where `rows` is a tree of `RowType`s.

    If `shared` is None the trace is kept, so the function may close over no array.
    """
    leaves, structure = jax.tree.flatten(rows)
    trace = _kept_graph if shared is None else _graph
    traced = trace(function, shared, structure, tuple(leaves), jax.sharding.get_abstract_mesh())
    known = dict(zip(traced.inputs, jax.tree.leaves(shared)))
    return RowFunction.of(traced.inputs[len(known) :], traced.outputs, known)


def _graph(
    function: Callable[..., object],
    shared: object,
    tree: PyTreeDef,
    rows: tuple[object, ...],
    _: Hashable,
) -> Graph:
    return Graph(jax.make_jaxpr(function)(shared, samples(tree.unflatten(rows))))


_kept_graph = functools.lru_cache(maxsize=256)(_graph)


@dataclasses.dataclass(frozen=True)
class RowType:
    """The shape, with its leading 1, and the dtype of a row, and where it may vary."""

    shape: tuple[int, ...]
    dtype: np.dtype
    varying: frozenset[Hashable] = frozenset()


def samples(rows: Rows) -> Rows:
    """What to trace on, for a tree of `RowType`s. Each varies wherever any does."""
    axes = frozenset().union(*(row.varying for row in jax.tree.leaves(rows)))
    if axes:
        return jax.tree.map(lambda row: vary(jnp.zeros(row.shape, row.dtype), axes), rows)
    return jax.tree.map(lambda row: jax.ShapeDtypeStruct(row.shape, row.dtype), rows)


def one_row(x: jax.Array | jax.core.ShapedArray, axes: int = 1) -> RowType:
    """The type of a row of `x`, whose first `axes` axes number its rows."""
    return RowType((1, *x.shape[axes:]), np.dtype(x.dtype), varying_axes(x))


def extract(
    inputs: Sequence[Node], outputs: Sequence[Node], by_row: Collection[Node]
) -> tuple[Program, list[Node]]:
    """The program from `inputs` to `outputs`, and the nodes that are its scalars."""

    def is_inside(node: Node) -> bool:
        is_spread = node.size != 1 and (node.op in ELEMENTWISE or node.op == "broadcast_in_dim")
        is_cast = node.op == "convert_element_type" and node.operands[0].op == "literal"
        return node in by_row or is_spread or is_cast or (node.op == "literal" and not node.shape)

    nodes = [node for node in graph.ordered(outputs, is_inside) if node not in inputs]
    scalars = [node for node in nodes if not is_inside(node)]
    places = {node: i for i, node in enumerate([*inputs, *scalars])}
    instructions = [Instruction("input", node.aval) for node in places]
    for node in filter(is_inside, nodes):
        places[node] = len(instructions)
        operands = tuple(places[x] for x in node.operands)
        instructions.append(Instruction(node.op, node.aval, operands, node.settings, node.compute))
    return Program(tuple(instructions), tuple(places[node] for node in outputs)), scalars


def program_of(jaxpr: ClosedJaxpr) -> Program:
    """All of a jaxpr, with no scalars set apart."""
    whole = Graph(jaxpr)
    return extract(whole.inputs, whole.outputs, set(graph.ordered(whole.outputs)))[0]
