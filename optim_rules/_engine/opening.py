"""A step's jaxpr as a graph, with the calls that may hold a table opened."""

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from optim_rules._engine.derivatives import with_derivative
from optim_rules._jax import (
    ClosedJaxpr,
    bind,
    has_effects,
    is_static,
    jaxprs_in,
    open_jaxpr,
    scan_parts,
    types_of,
)
from optim_rules._program.blame import caller_of, is_library, source_of, user_line
from optim_rules._program.graph import SEVERAL, Condition, Graph, Node, picks, run_equation

_SHORT = 4  # A call with no more equations, such as `jnp.where`, is always opened.
_SMALL = 1024
_CUSTOM = "custom_jvp_call", "custom_vjp_call"
_CALLS = {
    **dict.fromkeys(["jit", "remat2", "checkpoint"], "jaxpr"),
    **dict.fromkeys([*_CUSTOM, "closed_call"], "call_jaxpr"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A `scan`. Its body uses the nodes of its constants directly.

    Attributes:
        node: the whole scan, whose results are picked from it.
        constants, starts, scanned: its operands.
        carried, sliced: the body's inputs.
        ends, stacked: the body's results.
    """

    node: Node
    constants: Sequence[Node]
    starts: Sequence[Node]
    scanned: Sequence[Node]
    carried: Sequence[Node]
    sliced: Sequence[Node]
    ends: Sequence[Node]
    stacked: Sequence[Node]
    effects: Sequence[Node]

    @property
    def length(self) -> int:
        return self.node.params["length"]


class StepGraph(Graph):
    """A step as a graph, in which the engine can follow a table through calls, branches and loops.

    Equal computations of scalars and of ids are one node, and each effect follows the last.

    Args:
        closed: the jaxpr.
        lengths: a call is opened if it takes or returns an array with one of these lengths.

    Attributes:
        loops: the scans that do, by their nodes.
        conditions: for each node from a branch of an opened `cond`, when that branch is taken.
    """

    def __init__(self, closed: ClosedJaxpr, lengths: Collection[int]) -> None:
        self.lengths = lengths
        self._flat = {(x.size,) for x in closed.in_avals if self.is_tall(x)}  # As a norm ravels it.
        self.loops: dict[Node, Loop] = {}
        self._origins: dict[Node, tuple[JaxprEqn, JaxprEqn | None]] = {}
        self._made: dict[Hashable, list[Node]] = {}
        self._caller: JaxprEqn | None = None
        self.conditions: dict[Node, tuple[Condition, ...]] = {}
        self._taken: tuple[Condition, ...] = ()
        super().__init__(closed)

    def is_tall(self, aval: object) -> bool:
        """Whether an array is as long as one that may be a table."""
        shape: tuple[int, ...] = getattr(aval, "shape", ())
        return bool(shape) and shape[0] in self.lengths

    def blame(self, node: Node) -> str:
        """The operation that made a node, and the user's line."""
        node = node.operands[0] if node.op == "pick" else node
        if node not in self._origins:
            return "a constant array"
        eqn, caller = self._origins[node]
        return f"`{eqn.primitive.name}` at {user_line(caller or eqn)}"

    def on_no_mesh(self, node: Node) -> Node:
        """The same operation, for operands that are not sharded as its own were."""
        eqn = self._origins[node][0] if node in self._origins else None
        if eqn is None or eqn.primitive.name != node.op:
            return node
        params = {k: None if isinstance(x, NamedSharding) else x for k, x in eqn.params.items()}
        plain = eqn.replace(params=params)
        return dataclasses.replace(node, params=params, compute=lambda *x: bind(plain, x)[0])

    def _opened(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        operands = [self._once(x) if x.op == "literal" else x for x in operands]
        avals = types_of([*eqn.invars, *eqn.outvars])
        name = eqn.primitive.name
        if any(self.is_tall(x) or getattr(x, "shape", ()) in self._flat for x in avals):
            return self._with_tall(eqn, operands)
        if name in _CALLS and all(map(is_small, avals)):
            return (super()._opened if name in _CUSTOM else self._call)(eqn, operands)
        if name == "jit" and len(open_jaxpr(eqn.params["jaxpr"])[0].eqns) <= _SHORT:
            return self._call(eqn, operands)
        if has_effects(eqn) or not all(map(_is_scalar_or_ids, types_of(eqn.outvars))):
            return self._whole(eqn, operands)
        return self._merged(eqn, operands)

    def _merged(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        types = tuple(types_of(eqn.outvars))
        key = eqn.primitive, tuple(eqn.params.items()), types, *operands
        if key not in self._made:
            self._made[key] = self._whole(eqn, operands)
        return self._made[key]

    def _with_tall(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        name = eqn.primitive.name
        if name in _CALLS:
            if eqn.params.get("prevent_cse") and eqn.params.get("differentiated"):
                operands = self._behind_barrier(operands)
            results = self._call(eqn, operands)
            if name not in _CUSTOM or is_library(source_of(eqn.params["call_jaxpr"])):
                return results  # A library's custom derivative only guards a corner.
            return [with_derivative(eqn, operands, x) for x in results]
        if name == "optimization_barrier":
            return self._behind_barrier(operands)
        if name == "cond" and _can_run_untaken(eqn):
            results = super()._opened(eqn, operands)
            for node in results:
                self._origins.setdefault(node, (eqn, self._caller))
            return results
        results = self._whole(eqn, operands)
        if name == "scan" and (results or has_effects(eqn)):
            node = results[0].operands[0] if results else self.effects[-1]
            self.loops[node] = self._loop(eqn, node, operands)
        return results

    def _branch(
        self, condition: Condition, branch: ClosedJaxpr, operands: list[Node]
    ) -> list[Node]:
        outer = self._taken
        self._taken += (condition,)
        results = self._inline(branch, operands)
        self._taken = outer
        return results

    def _call(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        outer = self._caller
        if eqn.primitive.name == "jit":
            self._caller = caller_of(eqn, outer)
        results = self._inline(eqn.params[_CALLS[eqn.primitive.name]], operands)
        self._caller = outer
        return results

    def _whole(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        if has_effects(eqn) or eqn.primitive.name == "scan":
            results = self._after_last_effect(eqn, operands)
        else:
            results = super()._whole(eqn, operands)
        for node in results:
            whole = node.operands[0] if node.op == "pick" else node
            self._origins[whole] = eqn, self._caller
            self.conditions[whole] = self._taken
        return results

    def _after_last_effect(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        """Picks from a node whose last operand, if it has effects, is the effect before."""
        earlier = self.effects[-1:] if has_effects(eqn) else []

        def run(*values: jax.Array) -> list[jax.Array]:
            return run_equation(eqn, *values[: len(operands)])

        node = Node(eqn.primitive.name, SEVERAL, (*operands, *earlier), eqn.params, run)
        self._origins[node] = eqn, self._caller
        if has_effects(eqn):
            self.effects.append(node)
        return picks(node, types_of(eqn.outvars))

    def _loop(self, eqn: JaxprEqn, node: Node, operands: list[Node]) -> Loop:
        fixed, count = scan_parts(eqn)
        body = eqn.params["jaxpr"]
        inputs = [Node("input", v.aval) for v in open_jaxpr(body)[0].invars[fixed:]]
        outer = self.effects
        self.effects = []
        results = self._inline(body, [*operands[:fixed], *inputs])
        effects = self.effects
        self.effects = outer
        return Loop(
            node,
            constants=operands[:fixed],
            starts=operands[fixed : fixed + count],
            scanned=operands[fixed + count :],
            carried=inputs[:count],
            sliced=inputs[count:],
            ends=results[:count],
            stacked=results[count:],
            effects=effects,
        )

    def _behind_barrier(self, operands: list[Node]) -> list[Node]:
        """Keeps XLA from merging what `remat` computes again. Tables and ids go around it."""
        held = [x for x in operands if not (self.is_tall(x.aval) or _is_scalar_or_ids(x.aval))]
        barrier = Node(
            "barrier", SEVERAL, tuple(held), compute=lambda *x: lax.optimization_barrier(x)
        )
        behind = dict(zip(held, picks(barrier, [x.aval for x in held])))
        return [behind.get(x, x) for x in operands]

    def _once(self, literal: Node) -> Node:
        return self._made.setdefault((literal.aval, literal.settings), [literal])[0]


def is_small(aval: object) -> bool:
    """Whether an array may be part of a schedule, as its list of boundaries is."""
    return isinstance(aval, ShapedArray) and is_static(aval.size) and aval.size <= _SMALL


def _is_scalar_or_ids(aval: object) -> bool:
    return isinstance(aval, ShapedArray) and (
        aval.size == 1 or not jnp.issubdtype(aval.dtype, jnp.inexact)
    )


def may_raise(closed: ClosedJaxpr) -> bool:
    """Whether a jaxpr calls Python or other foreign code as it runs."""
    names = set(names_inside({"jaxpr": closed}))
    return has_effects(closed) or any("callback" in x or x == "ffi_call" for x in names)


def _can_run_untaken(cond: JaxprEqn) -> bool:
    """Whether all branches can be computed, and one result chosen."""
    names = set(names_inside(cond.params))
    may_not_return = "while" in names or any("callback" in name for name in names)
    return not (may_not_return or has_effects(cond) or cond.params.get("branches_platforms"))


def names_inside(params: Mapping[str, object]) -> Iterator[str]:
    """The primitives of all the jaxprs among an equation's parameters."""
    return (eqn.primitive.name for jaxpr, _ in jaxprs_in(params) for eqn in jaxpr.eqns)
