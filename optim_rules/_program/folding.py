"""Simplifying a graph when some inputs are known, above all a gradient of zero.

Zero times or over anything that is not known is taken for zero. `_engine/absence.py` deals with the
cases in which dense training would get NaN there.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from optim_rules._jax import jaxprs_in
from optim_rules._program.graph import REDUCTIONS, RESHAPES, UNCHANGED, Node, ordered

_SAME_NAME = "abs add cos exp expm1 log log1p real sign sqrt square".split()
_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    **{op: getattr(np, op) for op in _SAME_NAME},
    **dict(sub=np.subtract, mul=np.multiply, neg=np.negative, div=np.divide, pow=np.power),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **dict(max=np.maximum, min=np.minimum, is_finite=np.isfinite, conj=np.conj),
    **dict(eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal),
    **dict(gt=np.greater, ge=np.greater_equal, clamp=lambda low, x, high: np.clip(x, low, high)),
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **dict.fromkeys([*RESHAPES, "convert_element_type"], lambda x: x),
}


def constant(aval: jax.core.ShapedArray, number: complex | np.ndarray) -> Node:
    """An array that holds one number throughout."""
    number = np.asarray(number)
    number = (number if aval.dtype.kind == "c" else number.real).astype(aval.dtype).reshape(())
    fill = functools.partial(jnp.full, aval.shape, number, aval.dtype)
    return Node("constant", aval, params={"value": number}, compute=fill)


def number_of(node: Node) -> np.ndarray | None:
    """A constant's number, and otherwise None."""
    return node.params["value"] if node.op == "constant" else None


def is_known(node: Node) -> bool:
    """Whether a literal or a captured value is numbers for good: no tracer, key or reference."""
    is_array = isinstance(node.aval, jax.core.ShapedArray) and isinstance(node.dtype, np.dtype)
    return is_array and not isinstance(node.params["value"], jax.core.Tracer)


def fold(outputs: Sequence[Node], given: Mapping[Node, Node]) -> list[Node]:
    new = dict(given)
    for node in ordered(outputs, lambda node: node not in given):
        if node not in new:
            operands = tuple(new[x] for x in node.operands)
            with np.errstate(all="ignore"):
                simpler = _simplified(node, operands)
            if simpler is None and operands != node.operands:
                simpler = Node(node.op, node.aval, operands, node.params, node.compute)
            new[node] = simpler or node
    return [new[node] for node in outputs]


def _simplified(node: Node, operands: tuple[Node, ...]) -> Node | None:
    op = node.op
    numbers = [number_of(x) for x in operands]
    if op in ("literal", "captured"):
        is_number = is_known(node) and node.size == 1
        return constant(node.aval, node.params["value"]) if is_number else None
    if op in UNCHANGED or op == "custom":
        return operands[-1]
    if op == "convert_element_type" and operands[0].dtype == node.dtype:
        return operands[0]
    if op == "integer_pow" and node.params["y"] == 1:
        return operands[0]
    if op == "select_n":
        if numbers[0] is not None:
            return operands[1 + int(numbers[0])]
        first, *others = numbers[1:]
        is_one_number = first is not None and all(_is_same(x, first) for x in others)
        return operands[1] if is_one_number or len(set(operands[1:])) == 1 else None
    known = [x for x in numbers if x is not None]
    if operands and len(known) == len(operands):
        if op == "integer_pow":
            return constant(node.aval, known[0] ** node.params["y"])
        if op in _NUMPY:
            return constant(node.aval, _NUMPY[op](*known))
        if op in REDUCTIONS and (known[0] == 0 or op not in ("reduce_sum", "reduce_prod")):
            return constant(node.aval, known[0])
    if op in _WITH_NAN and any(x != x for x in numbers):
        return constant(node.aval, _WITH_NAN[op])
    if (op == "mul" and 0 in numbers) or (op == "div" and numbers[0] == 0):
        return constant(node.aval, 0)
    for k, neutral in _NEUTRAL.get(op, {}).items():
        if numbers[k] == neutral and operands[1 - k].shape == node.shape:
            return operands[1 - k]
    return None


# The result of each operation that has NaN for an operand, whatever the others are.
_WITH_NAN = {
    **dict.fromkeys("add clamp div max min mul sub".split(), np.nan),
    **{op: op == "ne" for op in "eq ge gt le lt ne".split()},
}
# For each operation, the operands that can leave the other as it is, and with what number.
_NEUTRAL = {"add": {0: 0, 1: 0}, "sub": {1: 0}, "mul": {0: 1, 1: 1}, "div": {1: 1}}


def _is_same(x: np.ndarray | None, number: np.ndarray) -> bool:
    return bool(x == number or (x != x and number != number))  # Two NaNs are the same.


def counts_up(old: Node, new: Node) -> bool:
    """Whether one integer is another plus one, perhaps to a ceiling."""
    (new,) = fold([new], {})
    if new.op == "select_n" and len(new.operands) == 3:
        test, ceiling, new = new.operands
        limits = [number_of(x) for x in (ceiling, *test.operands[1:])]
        is_below = test.op == "lt" and test.operands[0] is old
        if not is_below or limits != [jnp.iinfo(old.dtype).max] * 2:
            return False
    return new.op == "add" and [number_of(x) for x in new.operands if x is not old] == [1]


def digest(node: Node) -> bytes | None:
    """A hash of a constant's numbers, or of the arrays inside a `cond` or a loop, if any."""
    value = node.params.get("value")
    arrays = [*_arrays_in(node.params)] if value is None else [np.asarray(value).astype(node.dtype)]
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).digest() if arrays else None


def _arrays_in(params: Mapping[str, object]) -> Iterator[np.ndarray]:
    """Those that the jaxprs among an equation's parameters close over, which their text omits."""
    for jaxpr, consts in jaxprs_in(params):
        operands = (x for eqn in jaxpr.eqns for x in eqn.invars)
        literals = [x.val for x in operands if isinstance(x, Literal) and np.ndim(x.val)]
        for x in (*consts, *literals):
            is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
            yield np.asarray(jax.random.key_data(x) if is_key else x)
