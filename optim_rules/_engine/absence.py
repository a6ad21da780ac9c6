"""What a step does to the rows that its batch leaves out, and how they catch up.

A family is a table with its slots, which are its members. Its row function takes one row of each
member and the row's inflows, such as its gradient. With those at zero it is the idle step: under
momentum, `m = 0.9 * m; p = p - rate * m`.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optim_rules._catch_up.choice import CatchUp
from optim_rules._catch_up.idle import IdleStep
from optim_rules._engine.families import Family, Hints
from optim_rules._engine.nans import idle_with_nans
from optim_rules._engine.opening import StepGraph
from optim_rules._engine.row_axis import NotByRow
from optim_rules._engine.scalars import Scalars
from optim_rules._program.folding import constant, counts_up, fold
from optim_rules._program.graph import RESHAPES, Node, dependents, ordered


class Gate(NamedTuple):
    """A choice between a step and none at all, as `optax.apply_if_finite` makes.

    Attributes:
        switch: a flag, which has the value `on` when the step is made.
    """

    switch: Node
    on: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Absence:
    """The idle step of a family, and of any others that have the same arithmetic.

    Attributes:
        idle: what one step does to an absent row.
        catch_up: how a row makes up many of those. None if they change nothing.
        is_lazy: in lazy mode, `idle` leaves out changes that dense training would make.
        gate: the flag that says whether the step is made at all.
        counters: for each count that the idle step follows, as a schedule does, its position among
            the step's arguments and among its results.
        nan_check: an absent row's new members, without taking 0 * x for 0. It is there if such an
            x may be NaN, as a gradient's norm may. Each step then looks whether that has happened.
    """

    idle: IdleStep
    catch_up: CatchUp | None
    is_lazy: bool = False
    gate: Gate | None = None
    counters: Sequence[tuple[int, int]] = ()
    nan_check: Sequence[Node] | None = None


def absence_of(graph: StepGraph, family: Family, hints: Hints, scalars: Scalars) -> Absence:
    """Puts a gradient of zero into a family's row function, and picks the catch-up for the result.

    Raises `NotByRow` if no catch-up would give dense training's numbers.
    """
    stored, inflows, general = on_any_row(family, scalars)
    # A skipped step does not move the clock. Any further gate is a scalar like the others.
    gate = next(gates_of(general, stored, inflows), None)
    opened = [gate] if gate else []
    given = {x: constant(x.aval, 0) for x in inflows} | set_to(opened, is_open=True)
    counts = dict(counts_of(graph, family, scalars, opened, set(ordered(general))))
    resting = [k for k, i in enumerate(family.arguments) if i in hints.resting]
    if resting:  # Lazy mode: these members keep their values, and the others see that.
        new = fold(general, given | {general[k]: stored[k] for k in resting})
        nan_check = None
    else:
        # Rows that a loop sets would have to be numbers again, so no flag can stand for NaN there.
        may_flag = not (family.sets_rows and family.loop)
        new, nan_check = idle_with_nans(general, stored, inflows, given, may_flag=may_flag)

    idle = IdleStep(stored, new, counts)
    if not idle.is_still:
        _check_can_catch_up(idle, hints)
    catch_up = None if idle.is_still else CatchUp(idle)
    is_lazy = bool(resting) and fold(general, given) != stored
    return Absence(idle, catch_up, is_lazy, gate, [counts[x] for x in idle.counters], nan_check)


def on_any_row(family: Family, scalars: Scalars) -> tuple[list[Node], list[Node], list[Node]]:
    """A family's row function, apart from the model's graph.

    It returns new inputs for the members, new inputs for the inflows, and the members' new values
    as nodes of those. Whatever else it needs of the step, such as a norm, has become an input too.
    """
    assert family.step is not None
    stored = [Node("input", x.aval) for x in family.step.members]
    inflows = [Node("input", x.aval) for x in family.step.inflows]
    inputs = dict(zip(family.step.inputs, inflows + stored))
    return stored, inflows, scalars.parted(family.step.outputs, inputs)


def _check_can_catch_up(idle: IdleStep, hints: Hints) -> None:
    """Raises `NotByRow` for an idle step that the catch-up cannot repeat exactly."""
    is_complex = any(x.dtype in (np.complex64, np.complex128) for x in idle.by_row)
    if is_complex or not idle.inputs[0].is_float:
        raise NotByRow("it is complex, or holds no floats, and its absent rows change")
    if any(x.size != 1 for x in idle.recorded):
        raise NotByRow("it has absent rows that change by an array from outside the table")
    changes_integers = any(a is not b and not a.is_float for a, b in zip(idle.inputs, idle.results))
    # A replay reads each step's scalars back as floats, which would round a large integer.
    are_both_integers = all(any(map(_is_integer, x)) for x in (idle.by_row, idle.recorded))
    if (idle.recorded and changes_integers) or are_both_integers:
        raise NotByRow("it has integers in its absent rows that depend on a number that varies")
    # From 2**30 on, a schedule has either levelled off or would notice its count stop.
    if hints.counts_may_stop and not idle.is_constant_from(idle.scalars, 2**30):
        raise NotByRow("it follows a count that is about to stop, at 2**31 - 1")


def _is_integer(node: Node) -> bool:
    return node.dtype.kind in "iu"


def gates_of(
    new: Sequence[Node], stored: Sequence[Node], inflows: Sequence[Node]
) -> Iterator[Gate]:
    """The flags that can leave every member as it was."""
    nodes = ordered(new)
    by_row = dependents(nodes, [*stored, *inflows])
    nans = {x: constant(x.aval, np.nan) for x in inflows if x.is_float}  # 0 * x is no choice.
    tests = (x.operands[0] for x in nodes if x.op == "select_n" and x in by_row)
    for test in dict.fromkeys(x for x in tests if x not in by_row):
        while test.op in RESHAPES | {"convert_element_type"}:
            test = test.operands[0]
        for gate in (Gate(test, True), Gate(test, False)):
            is_flag = test.dtype == np.bool_ and test.size == 1
            if is_flag and fold(new, nans | set_to([gate], is_open=False)) == stored:
                yield gate


def set_to(gates: Sequence[Gate], *, is_open: bool) -> dict[Node, Node]:
    return {x.switch: constant(x.switch.aval, x.on == is_open) for x in gates}


def counts_of(
    graph: StepGraph, family: Family, scalars: Scalars, gates: Sequence[Gate], used: set[Node]
) -> Iterator[tuple[Node, tuple[int, int]]]:
    """Finds the step counts among the `used` scalars: those that a step returns plus 1.

    Each comes with its position among the arguments and among the results. If each turn of a `scan`
    is a step, a count is one of its carries.
    """
    returned = {x: i for i, x in enumerate(graph.outputs) if not x.shape}
    for node, old in [*scalars.inputs.items()]:
        if old not in used or node.shape or node.dtype not in (np.int32, np.int64):
            continue
        loop = family.loop
        if loop is None:
            start = node
            ends = [*returned.items()]
        elif node in loop.carried:
            k = loop.carried.index(node)
            picks = (x for x in returned if x.operands == (loop.node,) and x.params["index"] == k)
            start = loop.starts[k]
            ends = [(loop.ends[k], returned[x]) for x in picks]
        else:
            continue
        for end, i in ends:  # Any returned scalar may be this one plus 1.
            if start in graph.inputs and end.dtype == node.dtype:
                new = scalars.parted([end], {})
                (made,) = fold(new, set_to(gates, is_open=True))
                stands_still = not gates or fold(new, set_to(gates, is_open=False)) == [old]
                if stands_still and counts_up(old, made):
                    yield old, (graph.inputs.index(start), i)
                    break
