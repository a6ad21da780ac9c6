"""A jaxpr as a graph with its calls opened, so that parts of it can be run separately."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from optim_rules._jax import bind, open_jaxpr, producer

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
        aval: its type. None if it stands for several results.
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

    @property
    def settings(self) -> tuple[tuple[str, Any], ...]:
        """`params` in a form that can be compared."""
        if self.op == "captured":
            return (("identity", id(self.params["value"])),)
        if self.op == "literal":  # As bytes, 0 differs from -0 and NaN equals itself.
            return (("bytes", np.asarray(self.params["value"]).astype(self.aval.dtype).tobytes()),)
        return tuple(sorted(self.params.items()))


Values = dict[Node, jax.Array]


class Graph:
    """A jaxpr's `inputs` and `outputs`, and its `effects`, the nodes that print or check.

    Unless `opened`, a call or a `cond` stays one node.
    """

    def __init__(self, closed: Any, *, opened: bool = True) -> None:
        self.inputs = [Node("input", v.aval) for v in open_jaxpr(closed)[0].invars]
        self.effects: list[Node] = []
        self._equation = self._opened if opened else self._whole
        self.outputs = self._inline(closed, self.inputs)

    def _inline(self, closed: Any, operands: Sequence[Node]) -> list[Node]:
        jaxpr, consts = open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, operands))
        env |= {v: _constant("captured", v.aval, x) for v, x in zip(jaxpr.constvars, consts)}

        def read(v: Var | Literal) -> Node:
            return _constant("literal", v.aval, v.val) if isinstance(v, Literal) else env[v]

        for eqn in jaxpr.eqns:
            env.update(zip(eqn.outvars, self._equation(eqn, [*map(read, eqn.invars)])))
        return [*map(read, jaxpr.outvars)]

    def _opened(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        name, params, avals = eqn.primitive.name, eqn.params, [v.aval for v in eqn.outvars]
        if name in ("jit", "remat2", "checkpoint"):
            return self._inline(params["jaxpr"], operands)
        if name == "cond" and not eqn.effects and not params.get("branches_platforms"):
            index, *operands = operands
            cases = zip(*(self._inline(branch, operands) for branch in params["branches"]))
            select = functools.partial(Node, "select_n", compute=lax.select_n)
            return [select(a, (index, *x)) if len({*x}) > 1 else x[0] for a, x in zip(avals, cases)]
        if name in ("custom_jvp_call", "custom_vjp_call"):
            label = {"function": open_jaxpr(params["call_jaxpr"])[0].debug_info.func_src_info}
            bodies = enumerate(self._inline(params["call_jaxpr"], operands))
            calls = ((body, lambda *x, k=k: run_equation(eqn, *x[:-1])[k]) for k, body in bodies)
            return [Node("custom", x.aval, (*operands, x), label, call) for x, call in calls]
        return self._whole(eqn, operands)

    def _whole(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        name, params, avals = eqn.primitive.name, eqn.params, [v.aval for v in eqn.outvars]
        run = functools.partial(run_equation, eqn)
        if len(avals) == 1 and not eqn.effects:
            return [Node(name, avals[0], tuple(operands), params, lambda *x: run(*x)[0])]
        whole = Node(name, None, tuple(operands), params, run)
        if eqn.effects:
            self.effects.append(whole)
        return picks(whole, avals)


def picks(whole: Node, avals: Sequence[Any]) -> list[Node]:
    """A node for each of several results."""
    return [
        Node("pick", aval, (whole,), {"index": k}, operator.itemgetter(k))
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


def evaluate(outputs: Sequence[Node], known: Values) -> list[jax.Array]:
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


def number_alike(nodes: Sequence[Node], numbers: dict[Hashable, int]) -> tuple[int, ...]:
    """Numbers that are equal for nodes that compute the same. Calls that share `numbers` agree."""
    for node in ordered(nodes, lambda node: node not in numbers):
        if node not in numbers:
            is_unique = node.op == "input" or "callback" in node.op
            operands = (numbers[x] for x in node.operands)
            key = node if is_unique else (node.op, node.aval, node.settings, *operands)
            numbers[node] = numbers.setdefault(key, len(numbers))
    return tuple(numbers[node] for node in nodes)


def applied(function: Callable[..., jax.Array], *operands: Node) -> Node:
    """The node of a function's result, on these operands."""
    types = (jax.ShapeDtypeStruct(x.shape, x.aval.dtype) for x in operands)
    jaxpr = jax.make_jaxpr(function)(*types)
    return Graph(jaxpr)._inline(jaxpr, operands)[0]


def last_equation(x: jax.Array) -> tuple[Node, Values] | None:
    """How a traced value was made, and the traced values behind the inputs. None if unknown."""
    if (found := producer(x)) is None:
        return None
    if isinstance(found, Literal):
        return _constant("literal", found.aval, found.val), {}
    eqn, operands, index = found
    inputs = {Node("input", jax.typeof(x)): x for x in operands}
    return Graph(jax.make_jaxpr(lambda: None)())._opened(eqn, [*inputs])[index], inputs


def _constant(op: str, aval: Any, value: Any) -> Node:
    return Node(op, aval, params={"value": value}, compute=lambda: value)


def run_equation(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    here = jax.sharding.get_abstract_mesh()
    with eqn.ctx.manager:
        if not here.are_all_axes_manual or jax.sharding.get_abstract_mesh() == here:
            return bind(eqn, operands)
        # It was traced on whole arrays, and now runs on one device's part, which has no sharding.
        if eqn.primitive.name in ("reshard", "sharding_constraint"):
            return [*operands]
        params = {k: None if isinstance(x, jax.NamedSharding) else x for k, x in eqn.params.items()}
        with jax.sharding.use_abstract_mesh(here):
            return bind(eqn.replace(params=params), operands)
