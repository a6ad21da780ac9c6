"""A jaxpr as a graph with its calls opened, so that parts of it can be run separately."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from optim_rules._jax import (
    ClosedJaxpr,
    bind,
    has_effects,
    open_jaxpr,
    types_of,
    vary,
    varying_axes,
)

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

# The type of a node that stands for all of an operation's results, from which others pick.
SEVERAL = ShapedArray((), jax.dtypes.float0)


def _not_given() -> NoReturn:
    raise LookupError("An input of the graph has been given no value.")


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One value.

    Attributes:
        op: a primitive's name, or "input", "literal", "captured" (an array that the function
            closed over), "pick" (one result of several), or "custom". That is a call with a
            custom derivative, whose last operand is the same value computed inline.
        aval: its type, or `SEVERAL`.
        compute: from the operands' values to this one.
    """

    op: str
    aval: ShapedArray
    operands: tuple["Node", ...] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    compute: Callable[..., Any] = _not_given

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())  # A token has none.

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.aval.dtype, jnp.floating)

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


class Condition(NamedTuple):
    """Says that a `cond` takes one of its branches."""

    switch: Node
    branch: int


class Graph:
    """A jaxpr's `inputs` and `outputs`, and its `effects`, the nodes that print or check."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self.inputs = [Node("input", v.aval) for v in open_jaxpr(closed)[0].invars]
        self.effects: list[Node] = []
        self.outputs = self._inline(closed, self.inputs)

    @property
    def needed(self) -> list[Node]:
        """The nodes behind its outputs and effects, operands first."""
        return ordered([*self.outputs, *self.effects])

    def _inline(self, closed: ClosedJaxpr, operands: Sequence[Node]) -> list[Node]:
        jaxpr, consts = open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, operands))
        env |= {v: _constant("captured", v.aval, x) for v, x in zip(jaxpr.constvars, consts)}

        def read(v: Var | Literal) -> Node:
            if isinstance(v, Literal):
                return _constant("literal", types_of([v])[0], v.val)
            return env[v]

        for eqn in jaxpr.eqns:
            env.update(zip(eqn.outvars, self._opened(eqn, [*map(read, eqn.invars)])))
        return [*map(read, jaxpr.outvars)]

    def _opened(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        name = eqn.primitive.name
        params = eqn.params
        avals = types_of(eqn.outvars)
        if name in ("jit", "remat2", "checkpoint"):
            return self._inline(params["jaxpr"], operands)
        if name == "cond" and not has_effects(eqn) and not params.get("branches_platforms"):
            index, *operands = operands
            branches = enumerate(params["branches"])
            cases = zip(*(self._branch(Condition(index, k), x, operands) for k, x in branches))
            select = functools.partial(Node, "select_n", compute=_selected)
            return [select(a, (index, *x)) if len({*x}) > 1 else x[0] for a, x in zip(avals, cases)]
        if name in ("custom_jvp_call", "custom_vjp_call"):
            bodies = enumerate(self._inline(params["call_jaxpr"], operands))
            calls = ((body, lambda *x, k=k: run_equation(eqn, *x[:-1])[k]) for k, body in bodies)
            return [Node("custom", x.aval, (*operands, x), compute=call) for x, call in calls]
        return self._whole(eqn, operands)

    def _branch(self, _: Condition, branch: ClosedJaxpr, operands: list[Node]) -> list[Node]:
        return self._inline(branch, operands)

    def _whole(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        name = eqn.primitive.name
        params = eqn.params
        avals = types_of(eqn.outvars)
        run = functools.partial(run_equation, eqn)
        if len(avals) == 1 and not has_effects(eqn):
            return [Node(name, avals[0], tuple(operands), params, lambda *x: run(*x)[0])]
        whole = Node(name, SEVERAL, tuple(operands), params, run)
        if has_effects(eqn):
            self.effects.append(whole)
        return picks(whole, avals)


def picks(whole: Node, avals: Sequence[ShapedArray]) -> list[Node]:
    """A node for each of several results."""
    return [
        Node("pick", aval, (whole,), {"index": k}, operator.itemgetter(k))
        for k, aval in enumerate(avals)
    ]


def ordered(
    outputs: Iterable[Node],
    enter: Callable[[Node], bool] = lambda _: True,
    needs: Callable[[Node], Sequence[Node]] = operator.attrgetter("operands"),
) -> list[Node]:
    """The nodes that `outputs` need, operands first, without looking behind any not entered."""
    done: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack += [(x, False) for x in reversed(needs(node))] if enter(node) else []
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


def applied(function: Callable[..., jax.Array], *operands: Node) -> Node:
    """The node of a function's result, on these operands."""
    types = (jax.ShapeDtypeStruct(x.shape, x.aval.dtype) for x in operands)
    jaxpr = jax.make_jaxpr(function)(*types)
    return Graph(jaxpr)._inline(jaxpr, operands)[0]


def _selected(index: jax.Array, *cases: jax.Array) -> jax.Array:
    """A branch may return an array whose mesh has other axis types than the one in force."""
    mesh = jax.typeof(cases[0]).sharding.mesh
    if mesh.empty or mesh == jax.sharding.get_abstract_mesh():
        return lax.select_n(index, *cases)
    with jax.sharding.use_abstract_mesh(mesh):
        return lax.select_n(jax.sharding.reshard(index, jax.P()), *cases)


def _constant(op: str, aval: ShapedArray, value: object) -> Node:
    return Node(op, aval, params={"value": value}, compute=lambda: value)


def run_equation(eqn: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    """Also inside a `shard_map`, if the equation was traced outside it."""
    here = jax.sharding.get_abstract_mesh()
    if here.manual_axes and eqn.primitive.name in ELEMENTWISE:
        axes = frozenset().union(*map(varying_axes, operands))
        operands = tuple(vary(x, axes) for x in operands)
    with eqn.ctx.manager:
        if not here.are_all_axes_manual or jax.sharding.get_abstract_mesh() == here:
            return bind(eqn, operands)
        # It was traced on whole arrays, and now runs on one device's part, which has no sharding.
        if eqn.primitive.name in ("reshard", "sharding_constraint"):
            return [*operands]
        params = {k: None if isinstance(x, jax.NamedSharding) else x for k, x in eqn.params.items()}
        with jax.sharding.use_abstract_mesh(here):
            return bind(eqn.replace(params=params), operands)
