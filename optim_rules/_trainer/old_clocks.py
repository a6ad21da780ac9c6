"""Which skipped steps did not move a clock of formats 2 and 3.

It stood still for any choice around `sparse.exact`, and inside for one that was the last stage of
all its tables. Any other skipped step counted as a step.
"""

from collections.abc import Mapping, Sequence

from optim_rules._engine.absence import Gate, gates_of, on_any_row, set_to
from optim_rules._engine.families import Family
from optim_rules._engine.scalars import Scalars
from optim_rules._program.folding import fold
from optim_rules._program.graph import Node, ordered


def gates_in(family: Family, scalars: Scalars) -> list[Gate]:
    stored, inflows, general = on_any_row(family, scalars)
    return [] if general == stored else [*gates_of(general, stored, inflows)]


def stopping_gates(
    families: Sequence[Family], scalars: Scalars, is_wrapped: Mapping[Node, bool]
) -> list[Gate]:
    """Those that stopped the clock of these tables.

    `is_wrapped` says for each leaf of the optimizer's state whether `sparse.exact` held it.
    """
    each = [gates for family in families if (gates := gates_in(family, scalars))]
    shared = [x for x in each[0] if all(x in own for own in each)] if each else []
    around = [x for x in shared if _is_around(x, scalars, is_wrapped)]
    last = [_behind_last_choice(family, scalars, around) for family in families]
    return around + [x for x in shared if all(x.switch in nodes for nodes in last)]


def _is_around(gate: Gate, scalars: Scalars, is_wrapped: Mapping[Node, bool]) -> bool:
    """Whether it chooses by some state, such as its own count, and all of that lies outside."""
    used = ordered([gate.switch])
    behind = ordered(node for node, stand_in in scalars.inputs.items() if stand_in in used)
    return {is_wrapped[x] for x in behind if x in is_wrapped} == {False}


def _behind_last_choice(family: Family, scalars: Scalars, around: Sequence[Gate]) -> list[Node]:
    """What decides the choice that gives a table its update, once those around it are made."""
    assert family.step is not None
    stored, _, general = on_any_row(family, scalars)
    opened = set_to(around, is_open=True)
    (new,) = fold(general[:1], opened)
    if new is not stored[0]:
        return ordered(x.operands[0] for x in new.operands if x.op == "select_n")
    # Simplified, a frozen table's update no longer shows a choice.
    for update in family.step.outputs[0].operands:
        while update.op == "select_n":
            (test,) = fold(scalars.parted(update.operands[:1], {}), opened)
            if test.op != "constant":
                return ordered([test])
            update = update.operands[1 + int(test.params["value"])]
    return []
