"""Differentiating through a step by row that calls a function with a custom derivative.

Such a derivative has the table's shape built in. One that treats each element by itself is cut down
to the rows at hand. Any other raises, since dropping it would give a wrong gradient.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from optim_rules._engine.row_axis import resized
from optim_rules._program.graph import ELEMENTWISE, Graph, Node, evaluate, ordered, run_equation
from optim_rules._program.row_function import RowFunction
from optim_rules._tree.nodes import Shape

_REFUSAL = (
    "A step by row cannot be differentiated through a function that has a custom derivative, "
    "unless that is an elementwise jax.custom_jvp and absent rows stand still. Use dense "
    "gradients there, or tables=[]."
)


def with_derivative(call: JaxprEqn, operands: Sequence[Node], result: Node) -> Node:
    """A "custom" node for a result of the call, which has been computed inline.

    It also takes what the result was made from, since rounding may have cut off the tangent.
    """
    is_elementwise = all(x.shape in (result.shape, ()) for x in operands)
    if "jvp_jaxpr_fun" in call.params and len(call.outvars) == 1 and is_elementwise:
        identity = dict(derivative=call.params["jvp_jaxpr_fun"])
        compute = functools.partial(_last_value, call)
        return Node("custom", result.aval, (*operands, result), identity, compute)
    inside = ordered([result], lambda x: x not in operands)
    sources = [x for x in inside if x.shape == result.shape and (x in operands or x.op == "gather")]
    compute = functools.partial(_last_value, None)
    return Node("custom", result.aval, (*sources, result), compute=compute)


def refusing_derivatives(step: RowFunction) -> RowFunction:
    """The same step, for a table with a catch-up. That knows a function's values alone."""
    refuse = functools.partial(_last_value, None)
    instructions = tuple(
        dataclasses.replace(x, compute=refuse) if x.op == "custom" else x
        for x in step.program.instructions
    )
    return RowFunction(step.program._replace(instructions=instructions), step.scalars)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _last_value(call: JaxprEqn | None, *arrays: jax.Array) -> jax.Array:
    return arrays[-1]


@_last_value.defjvp
def _last_value_jvp(
    call: JaxprEqn | None, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    if call is None:
        raise TypeError(_REFUSAL)

    def on_table(primals: list[jax.Array], tangents: list[jax.Array]) -> jax.Array:
        return jax.jvp(lambda *x: run_equation(call, *x)[0], primals, tangents)[1]

    types = [x.aval for x in call.invars]
    graph = Graph(jax.make_jaxpr(on_table)(types, [x.to_tangent_aval() for x in types]))
    cut = _cut_down(graph, primals[-1].shape)
    known = dict(zip(map(cut.__getitem__, graph.inputs), [*primals[:-1], *tangents[:-1]]))
    (tangent,) = evaluate([cut[x] for x in graph.outputs], known)
    return primals[-1], jnp.asarray(tangent)


def _cut_down(graph: Graph, shape: Shape) -> dict[Node, Node]:
    """For each node, the same on arrays of this shape. Scalars stay as they are."""
    cut: dict[Node, Node] = {}
    for node in ordered([*graph.inputs, *graph.outputs]):
        is_scalar = not any(x.shape for x in (node, *node.operands))
        is_spread = node.op == "broadcast_in_dim" and not node.operands[0].shape
        if is_scalar:
            cut[node] = node
        elif node.op in ELEMENTWISE - {"custom"} or node.op == "input" or is_spread:
            cut[node] = resized(node, shape, [cut[x] for x in node.operands])
        else:
            raise TypeError(_REFUSAL)
    return cut
