"""A table's idle step: what the transformation does to a row whose gradient is zero."""

import functools
import hashlib
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optim_rules._jax import vary, varying_axes
from optim_rules._program.folding import constant, digest, fold, number_of
from optim_rules._program.graph import ELEMENTWISE, RESHAPES, Node, Values, dependents, ordered
from optim_rules._program.row_step import RowStep
from optim_rules._rules.row import working_dtype

Offsets = Sequence[ArrayLike]
LAP = 2**30  # A clock that overflows goes back so far. A ring keeps its places over it.
_MONOTONE = frozenset("add clamp convert_element_type ge gt le lt max min neg sign sub".split())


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

    def reached(self, stamps: jax.Array) -> jax.Array:
        """The times that stamps stand for. One that is ahead is from the clock's last lap."""
        ahead = jnp.where(self.now < LAP, self.now, stamps - LAP)
        return jnp.where(stamps > self.now, ahead, stamps)


class IdleStep:
    """One table's step on one row, simplified for a zero gradient.

    Attributes:
        inputs: the parameter, then the slots.
        outputs: the update, then the new slots.
        dtype: that of the catch-up's arithmetic.
        by_row: the nodes that depend on the inputs.
        scalars: the other nodes that those use, constants aside.
        counters: those of the step's counters that reach `scalars`.
        is_traced: it closes over a traced value.
        run_time: the scalars that cannot be worked out again from the counters.
    """

    def __init__(self, step: RowStep) -> None:
        self.is_ours, self.inputs = step.is_ours, list(step.stored)
        self.dtype = working_dtype(*(node.aval.dtype for node in self.inputs))
        given = {x: constant(x.aval, 0) for x in step.gradients} | {x: x for x in step.totals}
        if step.gate:  # A skipped step is no step to catch up on.
            given[step.gate.switch] = constant(step.gate.switch.aval, step.gate.on)
        self.outputs = fold(step.outputs, given)
        nodes = ordered(self.outputs)
        self.by_row = dependents(nodes, self.inputs) | set(filter(_is_spread, self.outputs))
        # A scalar that is spread over the row counts as the scalar.
        while spread := set(filter(_is_spread, self._operands(nodes))):
            self.by_row |= spread
        # So does a test of a scalar that the row uses anyway. A ring then need not keep it.
        used = set(self._operands(nodes))
        self.by_row |= {x for node in used for x in _test_of(node, used)}
        edge = dict.fromkeys(self._operands(nodes) + self.outputs)
        self.scalars = [x for x in edge if x not in self.by_row and x.op != "constant"]

        self.counters = {node: step.counters[node] for node in nodes if node in step.counters}
        closures = [x for x in nodes if isinstance(x.params.get("value"), jax.core.Tracer)]
        unknown = [x for x in nodes if x.op == "input" and x not in {*self.inputs, *self.counters}]
        unknown += [x for x in nodes if "callback" in x.op]
        self.is_traced = bool(closures)
        self.run_time = dependents(nodes, unknown + closures if step.is_injected else unknown)
        self.run_time &= set(self.scalars)

    def _operands(self, nodes: Sequence[Node]) -> list[Node]:
        """Those of the nodes in `by_row` that are not in it themselves."""
        operands = (x for node in nodes if node in self.by_row for x in node.operands)
        return [x for x in operands if x not in self.by_row]

    @property
    def moves(self) -> bool:
        return number_of(self.outputs[0]) != 0

    @property
    def is_still(self) -> bool:
        return not self.moves and self.outputs[1:] == self.inputs[1:]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells steps with other constants apart, whatever their shapes and dtypes."""
        names: dict[Node, int | str | None] = {node: k for k, node in enumerate(self.inputs)}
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
    def structure(self) -> tuple[Hashable, ...]:
        """Equal only for steps that are the same in every detail, and so can share a catch-up."""
        behind = ordered(self.outputs, lambda x: x not in self.run_time)
        nodes = dict.fromkeys([*self.inputs, *self.counters, *behind])
        places = {node: k for k, node in enumerate(nodes)}

        def described(node: Node) -> tuple[Hashable, ...]:
            if node in self.run_time:
                return node.aval, bool(self.counters_of([node]))
            params = digest(node) if "value" in node.params else node.settings
            return node.op, node.aval, params, *(places[x] for x in node.operands)

        return *map(described, nodes), *(places[x] for x in self.outputs)

    def counters_of(self, nodes: Iterable[Node]) -> list[int]:
        """Which of the counters some nodes depend on, as positions in `Clock.offsets`."""
        needed = set(ordered(nodes))
        return [k for k, counter in enumerate(self.counters) if counter in needed]

    def scalars_at(self, nodes: list[Node], time: jax.Array, offsets: Offsets) -> list[jax.Array]:
        """What some of the scalars were, at a time on the clock or at an array of them."""

        def at(time: jax.Array) -> list[jax.Array]:
            known = {c: (time + x).astype(c.aval.dtype) for c, x in zip(self.counters, offsets)}
            return evaluate_varying(nodes, known)

        for _ in time.shape:
            at = jax.vmap(at)
        return at(time)

    def numbers_at(self, nodes: Sequence[Node], count: int) -> list[np.ndarray | None]:
        """The same, with every counter at `count`, as NumPy numbers. None if that is too hard."""
        given = {counter: constant(counter.aval, count) for counter in self.counters}
        return [number_of(node) for node in fold(nodes, given)]

    def is_constant_from(self, nodes: Sequence[Node], count: int) -> bool:
        """Whether it can be shown that some scalars no longer change once the counters are there.

        A value that only rises or only falls is constant if it is the same at both ends.
        """
        every = ordered(nodes)
        varying, monotone = dependents(every, self.counters), dict.fromkeys(self.counters)
        for node in every:
            moving = [x for x in node.operands if x in varying]
            scales = node.op in ("mul", "div") and jnp.issubdtype(node.aval.dtype, jnp.floating)
            narrows = node.op == "convert_element_type" and node.aval.dtype.itemsize < 4
            keeps_order = (node.op in _MONOTONE and not narrows) or (
                scales and node.operands[0] in moving
            )
            if keeps_order and len(moving) == 1 and moving[0] in monotone:
                monotone[node] = None
        ends = (self.numbers_at([*monotone], x) for x in (count, np.iinfo(np.int32).max))
        same = {
            x: constant(x.aval, a) for x, a, b in zip(monotone, *ends) if a is not None and a == b
        }
        return self.counters.keys().isdisjoint(ordered(fold(nodes, same)))


def evaluate_varying(outputs: Sequence[Node], known: Values) -> list[jax.Array]:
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


def _test_of(node: Node, scalars: Collection[Node]) -> list[Node]:
    """The nodes that compare one of some scalars with 0, if that is what this one is."""
    if node.op == "broadcast_in_dim" and (test := _test_of(node.operands[0], scalars)):
        return [node, *test]
    is_test = node.op == "eq" and node.operands[0] in scalars and number_of(node.operands[1]) == 0
    return [node] if is_test else []


@np.errstate(over="ignore")
def _rounded(node: Node) -> bytes | None:
    number = number_of(node)
    return digest(node) if number is None else number.astype(np.complex64).tobytes()
