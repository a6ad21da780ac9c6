"""What a step does to the rows of a family that it does not list, and how they catch up."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from optim_rules._catch_up.choice import CatchUp
from optim_rules._catch_up.idle import IdleStep
from optim_rules._engine.families import Family, Hints
from optim_rules._engine.opening import StepGraph
from optim_rules._engine.row_axis import NotByRow
from optim_rules._engine.scalars import Scalars
from optim_rules._program.folding import constant, counts_up, fold, number_of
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
    """The idle step of some families that share their arithmetic.

    Attributes:
        catch_up: None if the idle step changes nothing.
        is_lazy: dense training would do more to an absent row.
        gate: the scalar that says whether the step is made at all.
        counters: for each count that the idle step follows, its position among the step's arguments
            and among its results.
        unfolded: the members' new values with nothing taken for zero but the entries, if a scalar
            that is not finite could then make absent rows NaN.
    """

    idle: IdleStep
    catch_up: CatchUp | None
    is_lazy: bool = False
    gate: Gate | None = None
    counters: Sequence[tuple[int, int]] = ()
    unfolded: Sequence[Node] | None = None


def absence_of(graph: StepGraph, family: Family, hints: Hints, scalars: Scalars) -> Absence:
    """Raises `NotByRow`."""
    stored, zeros, unfolded = on_any_row(family, scalars)
    gate = next(gates(unfolded, stored, zeros), None)
    given = {x: constant(x.aval, 0) for x in zeros} | set_to(gate, is_open=True)
    new = fold(unfolded, given)
    resting = [k for k, i in enumerate(family.arguments) if i in hints.resting]
    counts = dict(counts_of(graph, family, scalars, gate, set(ordered(unfolded))))
    in_full = fold(unfolded, given | {x: _opaque(given[x]) for x in zeros})
    lost = set(ordered(in_full)) - set(ordered(new))
    lost = {x for x in scalars.inputs.values() if x in lost and _is_float(x)}
    is_lazy = bool(resting) and new != stored
    if resting:
        new = fold(unfolded, given | {unfolded[k]: stored[k] for k in resting})
        lost = set()
    elif _hides_nan(family, stored, unfolded, given, lost):
        new = in_full
        lost = set()
    idle = IdleStep(stored, new, counts)
    if not idle.is_still:
        _check_can_catch_up(idle, hints)
    catch_up = None if idle.is_still else CatchUp(idle)
    counters = [counts[x] for x in idle.counters]
    return Absence(idle, catch_up, is_lazy, gate, counters, in_full if lost else None)


def on_any_row(family: Family, scalars: Scalars) -> tuple[list[Node], list[Node], list[Node]]:
    """New inputs for a family's members and for its inflows, and its step on those."""
    assert family.step is not None
    stored = [Node("input", x.aval) for x in family.step.members]
    inflows = [Node("input", x.aval) for x in family.step.inflows]
    inputs = dict(zip(family.step.inputs, inflows + stored))
    return stored, inflows, scalars.parted(family.step.outputs, inputs)


def _check_can_catch_up(idle: IdleStep, hints: Hints) -> None:
    if not _is_float(idle.inputs[0]) or any(x.aval.dtype.kind == "c" for x in idle.inputs):
        raise NotByRow("it is complex, or holds no floats, and its absent rows change")
    if any(x.size != 1 for x in idle.recorded):
        raise NotByRow("it has absent rows that change by an array from outside the table")
    changes_integers = any(
        a is not b and not _is_float(a) for a, b in zip(idle.inputs, idle.results)
    )
    # A ring holds floats, which would round a large integer.
    are_both_integers = all(
        any(x.aval.dtype.kind in "iu" for x in nodes) for nodes in (idle.inputs, idle.recorded)
    )
    if (idle.recorded and changes_integers) or are_both_integers:
        raise NotByRow("it has integers in absent rows that meet the step's scalars")
    if hints.counts_may_stop and not idle.is_constant_from(idle.scalars, 2**30):
        raise NotByRow("it follows a count that is about to stop, at 2**31 - 1")


def _is_float(node: Node) -> bool:
    return jnp.issubdtype(node.aval.dtype, jnp.floating)


def _opaque(zero: Node) -> Node:
    """The same array, which folding does not know to be zero."""
    return dataclasses.replace(zero, op="zeros", params={})


def _hides_nan(
    family: Family,
    stored: list[Node],
    unfolded: list[Node],
    given: Mapping[Node, Node],
    lost: set[Node],
) -> bool:
    """Whether taking zero times anything for zero hides a NaN that only a replay would show.

    A `lost` scalar may be NaN. That needs no replay if it just makes whole members NaN.
    """
    new = fold(unfolded, given)
    if _divides_zero_by_zero(unfolded, stored, given) > _divides_zero_by_zero(new, stored, {}):
        return True
    for scalar in lost:
        spoiled = fold(unfolded, {**given, scalar: constant(scalar.aval, np.nan)})
        rest = [x if number_of(y) != number_of(y) else y for x, y in zip(new, spoiled)]
        is_same = IdleStep(stored, rest, ()).fingerprint == IdleStep(stored, new, ()).fingerprint
        if (family.sets_rows and family.loop) or scalar.size > 1 or not is_same:
            return True
    return False


def _divides_zero_by_zero(
    new: Sequence[Node], stored: Sequence[Node], given: Mapping[Node, Node]
) -> bool:
    """Whether a row of zeros becomes NaN. An epsilon that is known only at run time may be 0."""
    nodes = ordered(new)
    by_row = dependents(nodes, [*stored, *given])
    added = (x for node in nodes if node.op == "add" and node in by_row for x in node.operands)
    epsilons = [x for x in added if x not in by_row and x.op != "constant"]
    zeros = {x: constant(x.aval, 0) for x in (*stored, *epsilons)}
    numbers = map(number_of, ordered(fold(new, {**given, **zeros})))
    return any(x != x for x in numbers)


def gates(new: Sequence[Node], stored: Sequence[Node], zeros: Sequence[Node]) -> Iterator[Gate]:
    """The flags that can leave every member as it was."""
    nodes = ordered(new)
    by_row = dependents(nodes, [*stored, *zeros])
    tests = (x.operands[0] for x in nodes if x.op == "select_n" and x in by_row)
    for test in dict.fromkeys(x for x in tests if x not in by_row):
        while test.op in RESHAPES | {"convert_element_type"}:
            test = test.operands[0]
        for gate in (Gate(test, True), Gate(test, False)):
            is_flag = test.aval.dtype == np.bool_ and test.size == 1
            if is_flag and fold(new, set_to(gate, is_open=False)) == stored:
                yield gate


def set_to(gate: Gate | None, *, is_open: bool) -> dict[Node, Node]:
    return {gate.switch: constant(gate.switch.aval, gate.on == is_open)} if gate else {}


def counts_of(
    graph: StepGraph, family: Family, scalars: Scalars, gate: Gate | None, used: set[Node]
) -> Iterator[tuple[Node, tuple[int, int]]]:
    """The used scalars that go up by one in each step that is made, with their two positions."""
    returned = {x: i for i, x in enumerate(graph.outputs) if not x.shape}
    for node, old in [*scalars.inputs.items()]:
        if old not in used or node.shape or node.aval.dtype not in (np.int32, np.int64):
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
        for end, i in ends:
            if start in graph.inputs and end.aval.dtype == node.aval.dtype:
                new = scalars.parted([end], {})
                (made,) = fold(new, set_to(gate, is_open=True))
                stands_still = gate is None or fold(new, set_to(gate, is_open=False)) == [old]
                if stands_still and counts_up(old, made):
                    yield old, (graph.inputs.index(start), i)
                    break
