"""Keeping the NaN that dense training would give an absent row.

Folding takes 0 * x and 0 / x for 0, which is wrong if x is not finite, or is the divisor 0. Where
that makes whole members NaN for good, a flag can stand for it, and each step looks whether it has
happened. In any other case the idle step keeps those operations, and is replayed.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from optim_rules._catch_up.idle import IdleStep
from optim_rules._program.folding import constant, fold, number_of
from optim_rules._program.graph import RESHAPES, Node, dependents, ordered

# Short of an overflow, these make finite numbers from finite ones.
_FINITE = RESHAPES | frozenset(
    """abs add ceil clamp convert_element_type cos floor input max min mul neg round select_n sign
    sin square sub""".split()
)


def idle_with_nans(
    general: list[Node],
    stored: list[Node],
    inflows: list[Node],
    given: Mapping[Node, Node],
    *,
    may_flag: bool,
) -> tuple[list[Node], list[Node] | None]:
    """The idle step's results, and `Absence.nan_check`.

    Args:
        general: the new members of any row.
        stored, inflows: its inputs.
        given: zeros for the inflows, and the gate.
        may_flag: whether a flag can stand for NaN at all.
    """
    new = fold(general, given)
    literal = fold(general, {**given, **{x: _opaque(given[x]) for x in inflows}})
    if _divides_zero_by_zero(general, stored, given) and not _divides_zero_by_zero(new, stored, {}):
        return literal, None
    vanished = set(ordered(literal)) - {*ordered(new), *stored}
    scalars = [x for x in vanished if x.op == "input" and x.is_float]
    poles = _poles(general, [*stored, *inflows], given)
    if not (scalars or poles):
        return new, None
    spoil_all = all(_spoils_whole_members(x, general, new, stored, given) for x in scalars)
    spoil_all &= all(map(_is_one_number, scalars + poles))
    return (new, literal) if may_flag and spoil_all and not _heals(new, stored) else (literal, None)


def _opaque(zero: Node) -> Node:
    """The same array, which folding does not know to be zero."""
    return dataclasses.replace(zero, op="zeros", params={})


def _poles(general: list[Node], rows: list[Node], given: Mapping[Node, Node]) -> list[Node]:
    """The values that divide a zero and may be zero, or scale one and may not be finite."""
    nodes = ordered(general)
    by_row = dependents(nodes, rows)
    products = [x for x in nodes if x in by_row and x.op in ("mul", "div")]
    zeros = [x for x, folded in zip(products, fold(products, given)) if number_of(folded) == 0]
    quotients = (x for x in zeros if x.op == "div" and x.operands[1] not in by_row)
    scalars = [y for x in zeros for y in x.operands if y not in by_row]
    divisors = [x.operands[1] for x in quotients if not _is_finite(x)]
    return divisors + [x for x in scalars if not all(map(_is_finite, ordered([x])))]


def _is_one_number(node: Node) -> bool:
    return node.size == 1 or (node.op in RESHAPES and _is_one_number(node.operands[0]))


def _is_finite(node: Node) -> bool:
    """Whether it is, if its operands are."""
    if not node.is_float or node.op in _FINITE:
        return True
    numbers = [*map(number_of, node.operands)]
    match node.op, numbers:
        case "constant" | "captured" | "literal", _:
            return bool(np.isfinite(node.params["value"]).all())
        case "div", [_, divisor]:
            return bool(divisor)
        case "pow", [base, exponent]:
            return bool((base or 2) <= 1 or (exponent or 0) > 0)
        case "integer_pow", _:
            return node.params["y"] >= 0
    return False


def _spoils_whole_members(
    scalar: Node,
    general: list[Node],
    new: list[Node],
    stored: list[Node],
    given: Mapping[Node, Node],
) -> bool:
    """Whether each member becomes NaN outright if a scalar is, or is as it would be without."""
    with_nan = fold(general, {**given, scalar: constant(scalar.aval, np.nan)})
    others = [x if _is_nan(y) else y for x, y in zip(new, with_nan)]
    return IdleStep(stored, others, ()).fingerprint == IdleStep(stored, new, ()).fingerprint


def _heals(new: list[Node], stored: list[Node]) -> bool:
    """Whether a member that is NaN can lead to a number, as under `nan_to_num`."""
    for member in (x for x in stored if x.is_float):
        followers = [x for x in new if member in ordered([x])]
        with_nan = fold(followers, {member: constant(member.aval, np.nan)})
        if not all(any(map(_is_nan, ordered([x]))) for x in with_nan):
            return True
    return False


def _is_nan(node: Node) -> bool:
    number = number_of(node)
    return number is not None and bool(np.isnan(number))


def _divides_zero_by_zero(
    new: Sequence[Node], stored: Sequence[Node], given: Mapping[Node, Node]
) -> bool:
    """Whether a row of zeros becomes NaN.

    Any scalar that is added to the row, and is known only at run time, is taken for an epsilon of
    0. That errs towards a replay, which is always right.
    """
    nodes = ordered(new)
    by_row = dependents(nodes, [*stored, *given])
    added = (x for node in nodes if node.op == "add" and node in by_row for x in node.operands)
    epsilons = [x for x in added if x not in by_row and x.op != "constant"]
    zeros = {x: constant(x.aval, 0) for x in (*stored, *epsilons)}
    return any(map(_is_nan, ordered(fold(new, {**given, **zeros}))))
