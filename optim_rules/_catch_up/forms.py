"""Recognizing an idle step that has a closed form, by doing its arithmetic on symbols.

The form is linear in the parameter and the slots, plus at most one quotient like Adam's:

    slot / (sqrt(scale * other slot + inside) + outside)
"""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._catch_up.idle import IdleStep
from optim_rules._program.folding import number_of
from optim_rules._program.graph import RESHAPES, Node, ordered

Number = float | jax.Array


@dataclasses.dataclass(frozen=True)
class Factor:
    """A coefficient: a function of the values of some scalars, and a number if of none."""

    nodes: tuple[Node, ...]
    at: Callable[[Mapping[Node, Number]], Number]

    @property
    def number(self) -> float | None:
        return None if self.nodes else float(self.at({}))


def _combine(function: Callable[..., Number], *factors: Factor) -> Factor:
    nodes = tuple(dict.fromkeys(node for factor in factors for node in factor.nodes))
    return Factor(nodes, lambda values: function(*(factor.at(values) for factor in factors)))


def _number(x: float) -> Factor:
    return Factor((), lambda _: x)


ZERO = _number(0.0)
ONE = _number(1.0)


class Root(NamedTuple):
    """The denominator. `slot` is a position among the idle step's inputs."""

    slot: int
    scale: Factor
    inside: Factor
    outside: Factor


class Quotient(NamedTuple):
    slot: int
    root: Root


Term = int | Quotient | Root | None  # An integer is an input's position, and None the number 1.
Sum = dict[Term, Factor]


# The forms of some of an idle step's outputs, and the factors of the slots that only fade.
Forms = Mapping[int, Sum]
Fades = Mapping[int, float]


class _Inverse(NamedTuple):
    root: Root


class _IsZero(NamedTuple):
    root: Root


# The value of a node. None is one that has no closed form.
_Symbol = Sum | _Inverse | _IsZero | None


def closed_form(idle: IdleStep) -> list[Sum] | None:
    """Each output as a sum over inputs and one `Quotient`, or None if the step is not like that."""
    values: dict[Node, _Symbol] = {node: {k: ONE} for k, node in enumerate(idle.inputs)}
    for node in ordered(idle.outputs, lambda node: node in idle.by_row):
        if node in values:
            continue
        if node not in idle.by_row:
            values[node] = _scalar(node)
        elif node.op == "max":
            values[node] = _running_maximum(idle, node, values)
        elif all(values[x] is not None for x in node.operands):
            values[node] = _apply(node, *(values[x] for x in node.operands))
        else:
            values[node] = None
    outputs = [total for node in idle.outputs if isinstance(total := values[node], dict)]
    others = {term for total in outputs for term in total if not isinstance(term, int)}
    quotients = [term for term in others if isinstance(term, Quotient)]
    if len(outputs) < len(idle.outputs) or others != set(quotients[:1]):
        return None
    # A maximum of negative numbers would not stand still, and only one under the root has none.
    maxima = {i for i, node in enumerate(idle.outputs) if node.op == "max"}
    return outputs if maxima <= {term.root.slot for term in quotients} else None


def _scalar(node: Node) -> Sum | None:
    number = number_of(node)
    if number is not None:
        return None if number.imag else {None: _number(float(number))} if number else {}
    return {None: Factor((node,), lambda values: values[node])} if node.size == 1 else None


def _apply(node: Node, *operands: _Symbol) -> _Symbol:
    op = node.op
    x = operands[0]
    y = operands[-1]
    if op in RESHAPES:
        return x if _keeps_axes(node) or (isinstance(x, dict) and _is_scalar(x)) else None
    if op == "convert_element_type" and node.is_float:
        return x if isinstance(x, dict) else None
    if op == "select_n" and len(operands) == 3:
        return _select(*operands)
    if op == "mul" and isinstance(x, _Inverse):
        x, y = y, x
    if op == "mul" and isinstance(x, dict) and isinstance(y, _Inverse):
        return _over_root(x, y.root)
    if not (isinstance(x, dict) and isinstance(y, dict)):
        return None
    if not node.operands[0].is_float:
        return None
    if op in ("add", "add_any", "sub", "neg"):
        sign = operator.add if op.startswith("add") else operator.sub
        return _merge(sign, {} if op == "neg" else x, y)
    if op == "mul" and (_is_scalar(x) or _is_scalar(y)):
        x, y = (y, x) if _is_scalar(x) else (x, y)
        return {term: _combine(operator.mul, a, y.get(None, ZERO)) for term, a in x.items()}
    if op == "div" and y.keys() == {None}:
        return {term: _combine(operator.truediv, a, y[None]) for term, a in x.items()}
    if op in ("sqrt", "rsqrt") and (slot := _only_input(x, None)) is not None:
        root = Root(slot, x[slot], x.get(None, ZERO), ZERO)
        return {root: ONE} if op == "sqrt" else _Inverse(root)
    if op == "div" and (denominator := _as_root(y)):
        return _over_root(x, denominator)
    if op == "eq" and not y and x.keys() == {None}:
        return {None: _combine(lambda a: a == 0, x[None])}
    if op == "eq" and not y and (denominator := _as_root(x)):
        return _IsZero(denominator)
    return None


def _keeps_axes(move: Node) -> bool:
    """Whether it only appends axes, which is how a catch-up lines a slot up with a wider array."""
    (operand,) = move.operands
    if move.op == "broadcast_in_dim":
        targets = enumerate(move.params["broadcast_dimensions"])
        return all(axis == target or operand.shape[axis] == 1 for axis, target in targets)
    is_prefix = move.shape[: len(operand.shape)] == operand.shape
    return operand.size == 1 or is_prefix


def _select(test: _Symbol, usual: _Symbol, other: _Symbol) -> Sum | None:
    if not (isinstance(usual, dict) and isinstance(other, dict)):
        return None
    if isinstance(test, _IsZero):  # A guard against 0/0, which the closed form has too.
        is_quotient = not other and all(getattr(t, "root", None) == test.root for t in usual)
        is_root = _as_root(usual) == test.root and other.keys() == {None}
        return usual if is_quotient or is_root else None
    if not isinstance(test, dict) or test.keys() != {None}:
        return None

    def choose(a: Number, b: Number, which: Number) -> Number:
        return jnp.where(which != 0, b, a) if isinstance(which, jax.Array) else b if which else a

    return _merge(choose, usual, other, test[None])


def _running_maximum(idle: IdleStep, node: Node, values: Mapping[Node, _Symbol]) -> _Symbol:
    """AMSGrad's slot, the maximum of itself and a slot of squares, stays as that one fades.

    That is so from the second step of a gap on. `CatchUp` makes the first.
    """
    old, other = node.operands
    if old not in idle.inputs[1:] or idle.outputs[idle.inputs.index(old)] is not node:
        return None
    # Whatever else used the old maximum would see a change at the second step.
    if old in idle.outputs or sum(old in x.operands for x in ordered(idle.outputs)) > 1:
        return None
    squares = values[other]
    if other not in idle.outputs[1:] or not isinstance(squares, dict):
        return None
    slot = idle.outputs.index(other)
    fade = squares[slot].number if squares.keys() == {slot} else None
    return values[old] if fade is not None and 0 <= fade <= 1 else None


def _merge(function: Callable[..., Number], x: Sum, y: Sum, *more: Factor) -> Sum:
    """Term by term. A term that only `x` has keeps its factor, by which a root is recognized."""
    merged = {t: _combine(function, x.get(t, ZERO), y.get(t, ZERO), *more) for t in x | y}
    is_sum = function in (operator.add, operator.sub)
    return merged | {term: x[term] for term in x if is_sum and term not in y}


def _is_scalar(x: Sum) -> bool:
    return x.keys() <= {None}


def _only_input(x: Sum, *allowed: None) -> int | None:
    terms = [term for term in x if term not in allowed]
    return terms[0] if len(terms) == 1 and isinstance(terms[0], int) else None


def _as_root(x: Sum) -> Root | None:
    roots = [term for term in x if term is not None]
    if len(roots) != 1 or not isinstance(roots[0], Root) or x[roots[0]].number != 1:
        return None
    return roots[0]._replace(outside=x.get(None, ZERO))


def _over_root(x: Sum, root: Root) -> Sum | None:
    slot = _only_input(x)
    return None if slot is None else {Quotient(slot, root): x[slot]}
