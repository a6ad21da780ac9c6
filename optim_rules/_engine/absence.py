"""What a step does to the rows of a family that it does not list, and how they catch up."""

import dataclasses
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._catch_up.choice import CatchUp
from optim_rules._catch_up.replay import recorded_scalars
from optim_rules._engine.cutting import Expression, Scalars
from optim_rules._engine.families import Family
from optim_rules._engine.opening import StepGraph
from optim_rules._plan.call import NotByRow
from optim_rules._plan.from_optax import counts_up
from optim_rules._plan.plan import LeafGroup
from optim_rules._program.folding import constant, fold, number_of
from optim_rules._program.graph import RESHAPES, Node, applied, dependents, ordered
from optim_rules._program.row_step import Gate, RowStep
from optim_rules._rules.row import working_dtype

# Steps with equal idle steps share a catch-up, so one can go on with the arrays of another.
_catch_ups: weakref.WeakValueDictionary[Hashable, CatchUp] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Absence:
    """The idle step of some families that share their arithmetic.

    Attributes:
        rule: the idle step, with its catch-up.
        gate: the scalar that says whether the step is made at all.
        counters: for each count that the idle step follows, its position among the step's arguments
            and among its results.
        unfolded: the members' new values with nothing taken for zero but the entries, if a scalar
            that is not finite could then reach absent rows. Its inputs are `zeros` and the members.
    """

    rule: LeafGroup
    gate: Gate | None
    counters: Sequence[tuple[int, int]]
    zeros: Sequence[Node]
    unfolded: Sequence[Node] | None

    @property
    def catch_up(self) -> CatchUp:
        assert self.rule.catch_up is not None
        return self.rule.catch_up


def absence_of(graph: StepGraph, family: Family, scalars: Scalars) -> Absence:
    """Raises `NotByRow`."""
    step: Expression | None = family.step
    assert step is not None
    stored = [Node("input", x.aval) for x in step.members]
    zeros = [Node("input", x.aval) for x in step.inflows]
    if not jnp.issubdtype(stored[0].aval.dtype, jnp.floating):
        raise NotByRow("it holds no floats")
    unfolded = scalars.parted(step.outputs, dict(zip(step.inputs, [*zeros, *stored])))
    gate = next(_gates(unfolded, stored, zeros), None)
    given = {x: constant(x.aval, 0) for x in zeros} | _set_to(gate, is_open=True)
    new = fold(unfolded, given)
    if _divides_zero_by_zero(unfolded, stored, given) > _divides_zero_by_zero(new, stored, {}):
        # Folding has hidden a NaN that dense training gets, so the arithmetic is replayed in full.
        zeros_as_arrays = {x: dataclasses.replace(given[x], op="zeros", params={}) for x in zeros}
        new = fold(unfolded, given | zeros_as_arrays)

    counts = dict(_counts(graph, family, scalars, gate, set(ordered(new))))
    outputs = [_change(new[0], stored[0]), *new[1:]]
    rule = LeafGroup({}, RowStep([], stored, outputs, counts), family.axes)
    recorded = recorded_scalars(rule.idle)
    if any(x.size != 1 for x in recorded):
        raise NotByRow("its absent rows change by an array that differs from step to step")
    changed = (old for old, x in zip(stored, new) if x is not old)
    if recorded and not all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in changed):
        raise NotByRow("its absent rows hold integers that change with the step's scalars")

    key = rule.idle.structure, jax.dtypes.canonicalize_dtype(float)
    catch_up = _catch_ups.get(key) or _catch_ups.setdefault(key, CatchUp(rule.idle))
    lost = set(ordered(fold(unfolded, _set_to(gate, is_open=True)))) - set(ordered(new))
    may_spread = any(
        x in lost and jnp.issubdtype(x.aval.dtype, jnp.floating) for x in scalars.inputs.values()
    )
    is_reset = any(x.is_mask for x in step.inflows.values())
    return Absence(
        dataclasses.replace(rule, catch_up=catch_up),
        gate,
        [counts[x] for x in rule.idle.counters],
        zeros,
        unfolded if may_spread and not is_reset else None,
    )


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


def _gates(new: Sequence[Node], stored: Sequence[Node], zeros: Sequence[Node]) -> Iterator[Gate]:
    """The flags that can leave every member as it was."""
    nodes = ordered(new)
    by_row = dependents(nodes, [*stored, *zeros])
    tests = (x.operands[0] for x in nodes if x.op == "select_n" and x in by_row)
    for test in dict.fromkeys(x for x in tests if x not in by_row):
        while test.op in RESHAPES | {"convert_element_type"}:
            test = test.operands[0]
        for gate in (Gate(test, 1), Gate(test, 0)):
            is_flag = test.aval.dtype == np.bool_ and test.size == 1
            if is_flag and fold(new, _set_to(gate, is_open=False)) == stored:
                yield gate


def _set_to(gate: Gate | None, *, is_open: bool) -> dict[Node, Node]:
    return {gate.switch: constant(gate.switch.aval, gate.on == is_open)} if gate else {}


def _counts(
    graph: StepGraph, family: Family, scalars: Scalars, gate: Gate | None, used: set[Node]
) -> Iterator[tuple[Node, tuple[int, int]]]:
    """The used scalars that go up by one in each step that is made, with their two positions."""
    returned = {x: i for i, x in enumerate(graph.outputs) if not x.shape}
    for node, old in [*scalars.inputs.items()]:
        if old not in used or node.shape or node.aval.dtype not in (np.int32, np.int64):
            continue
        if (loop := family.loop) is None:
            start, ends = node, [*returned.items()]
        elif node in loop.carried:
            k = loop.carried.index(node)
            picks = (x for x in returned if x.operands == (loop.node,) and x.params["index"] == k)
            start, ends = loop.starts[k], [(loop.ends[k], returned[x]) for x in picks]
        else:
            continue
        for end, i in ends:
            if start in graph.inputs and end.aval.dtype == node.aval.dtype:
                new = scalars.parted([end], {})
                (made,) = fold(new, _set_to(gate, is_open=True))
                stands_still = gate is None or fold(new, _set_to(gate, is_open=False)) == [old]
                if stands_still and counts_up(old, made):
                    yield old, (graph.inputs.index(start), i)
                    break


def _change(new: Node, old: Node) -> Node:
    """`new - old`. Where the step adds to the parameter, it is what is added, with no rounding."""
    added = _added(new, old) if old.aval.dtype.itemsize >= 4 or new is old else None
    wide = working_dtype(old.aval.dtype)
    return added or applied(lambda new, old: new.astype(wide) - old.astype(wide), new, old)


def _added(new: Node, old: Node) -> Node | None:
    if new is old:
        return constant(old.aval, 0)
    orders: Mapping[str, list[int]] = {"add": [0, 1], "sub": [0]}
    for k in orders.get(new.op, ()):
        if rest := _added(new.operands[k], old):
            compute = getattr(lax, new.op)
            other = new.operands[1 - k]
            if new.op == "sub" and new.operands[0] is old and other.shape == old.shape:
                return Node("neg", new.aval, (other,), compute=lax.neg)
            return Node(new.op, new.aval, (rest, other), compute=compute)
    return None
