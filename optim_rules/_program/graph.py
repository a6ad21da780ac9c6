"""A jaxpr as a graph with its calls opened, so that parts of it can be run separately."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal

from optim_rules._compat import bind, open_jaxpr

# These change a value's name, place or type annotations, and none of its numbers.
UNCHANGED = frozenset("copy name pvary reshard sharding_constraint stop_gradient".split())
RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
REDUCTIONS = frozenset("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum".split())
ELEMENTWISE = UNCHANGED | frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil
    clamp complex conj convert_element_type cos cosh custom digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg
    nextafter not or pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor""".split()
)


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One value.

    Attributes:
        op: a primitive's name, or "input", "literal", "captured" (an array that the function
            closed over), "pick" (one result of several), or "custom". That is a call with a
            custom derivative, whose last operand is the same value computed inline.
        compute: from the operands' values to this one.
    """

    op: str
    aval: Any
    operands: tuple["Node", ...] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    compute: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Graph:
    """A jaxpr's `inputs` and `outputs`, and its `effects`, the nodes that print or check."""

    def __init__(self, closed: Any) -> None:
        self.inputs = [Node("input", v.aval) for v in open_jaxpr(closed)[0].invars]
        self.effects: list[Node] = []
        self.outputs = self._inline(closed, self.inputs)

    def _inline(self, closed: Any, operands: Sequence[Node]) -> list[Node]:
        jaxpr, consts = open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, operands))
        env |= {v: _constant("captured", v.aval, x) for v, x in zip(jaxpr.constvars, consts)}

        def read(variables: Sequence[Any]) -> list[Node]:
            return [
                _constant("literal", v.aval, v.val) if isinstance(v, Literal) else env[v]
                for v in variables
            ]

        for eqn in jaxpr.eqns:
            env.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars))))
        return read(jaxpr.outvars)

    def _equation(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        name, params, avals = eqn.primitive.name, eqn.params, [v.aval for v in eqn.outvars]
        run = functools.partial(_run, eqn)
        if name in ("jit", "remat2", "checkpoint"):
            return self._inline(params["jaxpr"], operands)
        if name == "cond" and not eqn.effects and not params.get("branches_platforms"):
            index, *operands = operands
            cases = zip(*(self._inline(branch, operands) for branch in params["branches"]))
            return [
                Node("select_n", aval, (index, *case), compute=lax.select_n)
                if len(set(case)) > 1
                else case[0]
                for aval, case in zip(avals, cases)
            ]
        if name in ("custom_jvp_call", "custom_vjp_call"):
            label = {"function": open_jaxpr(params["call_jaxpr"])[0].debug_info.func_src_info}
            return [
                Node("custom", body.aval, (*operands, body), label, lambda *x, k=k: run(*x[:-1])[k])
                for k, body in enumerate(self._inline(params["call_jaxpr"], operands))
            ]
        if len(avals) == 1 and not eqn.effects:
            return [Node(name, avals[0], tuple(operands), params, lambda *x: run(*x)[0])]
        whole = Node(name, None, tuple(operands), params, run)
        if eqn.effects:
            self.effects.append(whole)
        return [
            Node("pick", aval, (whole,), {"index": k}, lambda results, k=k: results[k])
            for k, aval in enumerate(avals)
        ]


def ordered(outputs: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The nodes that `outputs` need, operands first, without looking behind any not entered."""
    done: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack += [(x, False) for x in reversed(node.operands) if enter(node)]
    return list(done)


def evaluate(outputs: Sequence[Node], known: dict[Node, Any]) -> list[Any]:
    """Computes what `outputs` need, and adds it to `known`."""
    for node in ordered(outputs, lambda node: node not in known):
        if node not in known:
            known[node] = node.compute(*(known[x] for x in node.operands))
    return [known[node] for node in outputs]


def dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """`sources`, and those of the ordered `nodes` that are computed from them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def _constant(op: str, aval: Any, value: Any) -> Node:
    return Node(op, aval, params={"value": value}, compute=lambda: value)


def _run(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    with eqn.ctx.manager:
        return bind(eqn, operands)
