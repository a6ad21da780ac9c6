"""A table's idle step: what the transformation does to a row whose gradient is zero."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._compat import vary, varying_axes
from optim_rules._engine.traced import Traced
from optim_rules._program.folding import constant, digest, fold, number_of
from optim_rules._program.graph import ELEMENTWISE, RESHAPES, Node, dependents, ordered


class Clock(NamedTuple):
    """What the catch-up knows of time.

    Attributes:
        now: the number of steps made.
        offsets: how far each of the idle step's counters is ahead of that.
        history: the scalars of recent steps, in a ring, if the table keeps them.
    """

    now: jax.Array
    offsets: tuple[jax.Array, ...]
    history: jax.Array | None


class Gate(NamedTuple):
    """A choice between a step and none at all, as `optax.apply_if_finite` makes.

    Skipped steps are no steps to catch up on, so they do not advance the clock.
    """

    switch: Node
    on: int

    def open_case(self, node: Node, unchanged: Node | None) -> Node | None:
        """The value when the gate is open, if it is `unchanged`, or else zero, when it is shut."""
        if node.op != "select_n" or node.operands[0] is not self.switch or len(node.operands) != 3:
            return None
        shut = node.operands[2 - self.on]
        is_still = shut is unchanged if unchanged else number_of(*fold([shut], {})) == 0
        return node.operands[1 + self.on] if is_still else None


def find_gate(traced: Traced) -> Gate | None:
    updates = [traced.outputs["gradient", i] for i in traced.call.tables]
    if not updates or updates[0].op != "select_n" or updates[0].operands[0].shape:
        return None
    keys = [("state", k) for slots in traced.slots.values() for k in slots]
    pairs = [*((u, None) for u in updates), *((traced.outputs[k], traced.inputs[k]) for k in keys)]
    gates = (Gate(updates[0].operands[0], on) for on in (1, 0))
    return next((g for g in gates if all(a is b or g.open_case(a, b) for a, b in pairs)), None)


class IdleStep:
    """One table's step on one row, simplified for a zero gradient.

    Attributes:
        inputs: the parameter, then the slots.
        outputs: the update, then the new slots.
        by_row: the nodes that depend on the inputs.
        scalars: the other nodes that those use, constants aside.
        counters: the state's leaves that count steps and reach `scalars`, with their positions.
        is_ours: the step is one of our rules, whose count starts at 0 and whose maxima hold.
        run_time: the scalars that cannot be worked out again from the counters.
    """

    def __init__(
        self, traced: Traced, i: int, axes: int, *, trust_closures: bool, is_ours: bool
    ) -> None:
        self.is_ours = is_ours
        gate = find_gate(traced)
        (gradient, *self.inputs), outputs = traced.row_nodes(i, axes)
        given = {gradient: constant(gradient.aval, 0)}
        if gate:
            given[gate.switch] = constant(gate.switch.aval, gate.on)
        self.outputs = fold(outputs, given)
        nodes = ordered(self.outputs)
        self.by_row = dependents(nodes, self.inputs) | set(filter(_is_spread, self.outputs))
        # A scalar that is spread over the row counts as the scalar.
        while (
            spread := {x for node in self.by_row for x in node.operands if _is_spread(x)}
            - self.by_row
        ):
            self.by_row |= spread
        edge = [x for node in nodes if node in self.by_row for x in node.operands] + self.outputs
        self.scalars = [
            x for x in dict.fromkeys(edge) if x not in self.by_row and x.op != "constant"
        ]

        counters = {
            node: key[1]
            for key, node in traced.inputs.items()
            if key[0] == "state" and _counts(node, traced.outputs[key], gate)
        }
        self.counters = {node: counters[node] for node in nodes if node in counters}
        closures = [x for x in nodes if isinstance(x.params.get("value"), jax.core.Tracer)]
        unknown = [x for x in nodes if x.op == "input" and x not in {*self.inputs, *counters}]
        unknown += [x for x in nodes if "callback" in x.op]
        self.is_traced = bool(closures)
        self.run_time = dependents(nodes, unknown if trust_closures else unknown + closures)
        self.run_time &= set(self.scalars)

    @property
    def moves(self) -> bool:
        return number_of(self.outputs[0]) != 0

    @property
    def is_still(self) -> bool:
        return not self.moves and self.outputs[1:] == self.inputs[1:]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells steps with other constants apart, whatever their shapes and dtypes."""
        names: dict[Node, Any] = {node: k for k, node in enumerate(self.inputs)}
        for node in ordered(self.outputs, lambda node: node not in self.run_time):
            operands = [names.get(x) for x in node.operands]
            if node in self.run_time:
                names[node] = "run time"
            elif node.op in RESHAPES | {"convert_element_type"}:
                names[node] = operands[0]
            elif node not in names:
                text = repr((node.op, operands, node.params.get("y"), _rounded(node)))
                names[node] = hashlib.sha256(text.encode()).hexdigest()
        return repr([names[node] for node in self.outputs])

    @functools.cached_property
    def structure(self) -> tuple[Any, ...]:
        """Equal only for steps that are the same in every detail, and so can share a plan."""
        nodes = [*self.inputs, *self.counters]
        nodes += [
            x for x in ordered(self.outputs, lambda x: x not in self.run_time) if x not in nodes
        ]
        places = {node: k for k, node in enumerate(nodes)}

        def described(node: Node) -> tuple[Any, ...]:
            if node in self.run_time:
                return node.aval, bool(self.counters_of([node]))
            params = digest(node) if "value" in node.params else tuple(sorted(node.params.items()))
            return node.op, node.aval, params, *(places[x] for x in node.operands)

        return *map(described, nodes), *(places[x] for x in self.outputs)

    def counters_of(self, nodes: Iterable[Node]) -> list[int]:
        """Which of the counters some nodes depend on, as positions in `Clock.offsets`."""
        needed = set(ordered(nodes))
        return [k for k, counter in enumerate(self.counters) if counter in needed]

    def scalars_at(
        self, nodes: Sequence[Node], time: jax.Array, offsets: Sequence[Any]
    ) -> list[Any]:
        """What some of the scalars were, at a time on the clock or at an array of them."""

        def at(time: jax.Array) -> list[Any]:
            known = {c: (time + x).astype(c.aval.dtype) for c, x in zip(self.counters, offsets)}
            return evaluate_varying(nodes, known)

        for _ in time.shape:
            at = jax.vmap(at)
        return at(time)

    def numbers_at(self, nodes: Sequence[Node], count: int) -> list[Any]:
        """The same, with every counter at `count`, as NumPy numbers. None if that is too hard."""
        given = {counter: constant(counter.aval, count) for counter in self.counters}
        return [number_of(node) for node in fold(nodes, given)]


def evaluate_varying(outputs: Sequence[Node], known: Mapping[Node, Any]) -> list[Any]:
    """Runs a graph on values that may vary across a `shard_map`, unlike those it was traced on."""
    values = dict(known)
    for node in ordered(outputs, lambda node: node not in known):
        if node not in values:
            operands = [values[x] for x in node.operands]
            if node.op != "pick" and (axes := frozenset().union(*map(varying_axes, operands))):
                operands = [vary(jnp.asarray(x), axes) for x in operands]
            values[node] = node.compute(*operands)
    return [values[node] for node in outputs]


def _is_spread(node: Node) -> bool:
    return node.size > 1 and (node.op in ELEMENTWISE or node.op == "broadcast_in_dim")


def _counts(old: Node, new: Node | None, gate: Gate | None) -> bool:
    """Whether a leaf of the state goes up by one at each step, perhaps to a ceiling."""
    new = gate.open_case(new, old) if gate and new else new
    if new is None or old.shape or old.aval.dtype not in (np.int32, np.int64):
        return False
    (new,) = fold([new], {})
    if new.op == "select_n" and len(new.operands) == 3:
        test, ceiling, new = new.operands
        limits = [number_of(x) for x in (ceiling, *test.operands[1:])]
        if (
            test.op != "lt"
            or test.operands[0] is not old
            or limits != [jnp.iinfo(old.aval.dtype).max] * 2
        ):
            return False
    others = [number_of(x) for x in new.operands if x is not old]
    return new.op == "add" and others == [1]


def _rounded(node: Node) -> Any:
    number = number_of(node)
    return digest(node) if number is None else number.astype(np.complex64).tobytes()
