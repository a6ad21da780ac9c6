"""A table's idle step: what the transformation does to a row whose gradient is zero."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optim_rules._program.folding import constant, counts_up, digest, fold, number_of
from optim_rules._program.graph import (
    ELEMENTWISE,
    RESHAPES,
    SEVERAL,
    Node,
    applied,
    dependents,
    evaluate,
    ordered,
)
from optim_rules._rules.row import working_dtype

Offsets = Sequence[ArrayLike]
LAP = 2**30  # A clock that overflows goes back so far. A ring keeps its places over it.
_MONOTONE = frozenset("add clamp convert_element_type ge gt le lt max min neg sign sub".split())
_SMOOTH = RESHAPES | frozenset(
    "add convert_element_type div exp expm1 log log1p mul neg pow rsqrt sqrt sub".split()
)


class Clock(NamedTuple):
    """What the catch-up knows of time.

    Attributes:
        now: the number of steps made.
        offsets: how far each of the idle step's counters is ahead of that.
        history: the scalars of recent steps, in a ring, if the tables keep them.
    """

    now: jax.Array
    offsets: tuple[jax.Array, ...]
    history: jax.Array | None

    def reached(self, stamps: jax.Array) -> jax.Array:
        """The times that stamps stand for. One that is ahead is from the clock's last lap."""
        ahead = jnp.where(stamps > LAP, stamps - LAP, self.now)
        return jnp.where(stamps > self.now, ahead, stamps)

    def ticked(self, is_made: ArrayLike, scalars: Sequence[jax.Array]) -> "Clock":
        """The clock after a step that had these `recorded` scalars. It may have been skipped."""
        ring = self.history
        if ring is not None and scalars:
            row = jnp.stack([jnp.astype(x, ring.dtype).reshape(()) for x in scalars])
            ring = ring.at[self.now % len(ring)].set(row)
        later = self.now + jnp.astype(is_made, np.int32)
        return Clock(jnp.where(later < 0, later - LAP, later), self.offsets, ring)


class IdleStep:
    """One table's step on a row that has no gradient.

    Args:
        inputs: the parameter, then the slots.
        results: their new values.
        counters: the scalar inputs that go up by one at each step.

    Attributes:
        outputs: like `results`, but the first is the parameter's update.
        dtype: that of the catch-up's arithmetic.
        by_row: the nodes that depend on the inputs.
        scalars: the other nodes that those use, constants aside.
        counters: those of the counters that reach `scalars`.
        run_time: the scalars that cannot be worked out again from the counters.
        recorded: the scalars that differ from step to step. They are the columns of a ring.
    """

    def __init__(self, inputs: list[Node], results: list[Node], counters: Collection[Node]) -> None:
        self.inputs = inputs
        self.results = results
        self.dtype = working_dtype(*(node.dtype for node in inputs))
        self.outputs = fold([_change(results[0], inputs[0]), *results[1:]], {})
        nodes = ordered([*self.outputs, *results])
        self.by_row = dependents(nodes, inputs) | set(filter(_is_spread, self.outputs + results))
        # A scalar that is spread over the row counts as the scalar.
        while spread := set(filter(_is_spread, self._operands(nodes))):
            self.by_row |= spread
        # So does a test of a scalar that the row uses anyway. A ring then need not keep it.
        used = set(self._operands(nodes))
        self.by_row |= {x for node in used for x in _test_of(node, used)}
        edge = dict.fromkeys(self._operands(nodes) + self.outputs)
        self.scalars = [x for x in edge if x not in self.by_row and x.op != "constant"]

        self.counters = [node for node in nodes if node in counters]
        unknown = [x for x in nodes if x.op == "input" and x not in {*inputs, *counters}]
        self.run_time = dependents(nodes, unknown) & set(self.scalars)
        self.recorded = [x for x in self.scalars if x in self.run_time or self.counters_of([x])]

    def _operands(self, nodes: Sequence[Node]) -> list[Node]:
        """Those of the nodes in `by_row` that are not in it themselves."""
        operands = (x for node in nodes if node in self.by_row for x in node.operands)
        return [x for x in operands if x not in self.by_row]

    @property
    def moves(self) -> bool:
        return self.results[0] is not self.inputs[0]

    @property
    def is_still(self) -> bool:
        return self.results == self.inputs

    @functools.cached_property
    def fingerprint(self) -> str:
        """A text that is equal for steps with the same arithmetic and constants, in any process."""
        names = {node: f"input {k}" for k, node in enumerate([*self.inputs, *self.counters])}
        names |= {x: f"column {k}" for k, x in enumerate(self.recorded) if x in self.run_time}
        for node in ordered(self.outputs, lambda node: node not in self.run_time):
            if node not in names:
                # A captured array's one setting is its address. Its numbers are in the digest.
                settings = () if node.op == "captured" else node.settings
                options = [str(x) for name, x in settings if _shapes_result(name, x)]
                facts = (
                    node.op,
                    "" if node.aval is SEVERAL else str(node.dtype),
                    node.shape,
                    options,
                    digest(node),
                )
                text = repr((facts, [names[x] for x in node.operands]))
                names[node] = hashlib.sha256(text.encode()).hexdigest()
        return repr([names[node] for node in self.outputs])

    def counters_of(self, nodes: Iterable[Node]) -> list[int]:
        """Which of the counters some nodes depend on, as positions in `Clock.offsets`."""
        needed = set(ordered(nodes))
        return [k for k, counter in enumerate(self.counters) if counter in needed]

    def scalars_at(self, nodes: list[Node], time: jax.Array, offsets: Offsets) -> list[jax.Array]:
        """What some of the scalars were, at a time on the clock or at an array of them."""

        def at(time: jax.Array) -> list[jax.Array]:
            known = {c: (time + x).astype(c.dtype) for c, x in zip(self.counters, offsets)}
            return evaluate(nodes, known)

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
        varying = dependents(every, self.counters)
        starts, ends = (self.numbers_at(every, x) for x in (count, np.iinfo(np.int32).max))
        known = [(x, a, b) for x, a, b in zip(every, starts, ends) if not (a is None or b is None)]
        changes = {x: abs(complex(b) - complex(a)) for x, a, b in known}
        monotone = set(self.counters)
        for node in every:
            moving = [x for x in node.operands if x in varying]
            if (
                len(moving) == 1
                and moving[0] in monotone
                and _keeps_order(node, moving[0], changes)
            ):
                monotone.add(node)
        same = {x: constant(x.aval, a) for x, a, b in known if x in monotone and a == b}
        return set(self.counters).isdisjoint(ordered(fold(nodes, same)))

    def is_smooth(self, nodes: Sequence[Node]) -> bool:
        """Whether each only rises or only falls, with no jump or kink, like a bias correction."""
        varying = dependents(ordered(nodes), self.counters)

        def is_count(node: Node) -> bool:
            is_integer = node.dtype in (np.int32, np.int64) and node in varying
            return is_integer and any(node is x or counts_up(x, node) for x in self.counters)

        return all(
            x.op in _SMOOTH and sum(y in varying for y in x.operands) == 1
            for x in ordered(nodes, lambda x: not is_count(x))
            if x in varying and not is_count(x)
        )


def _keeps_order(node: Node, operand: Node, changes: Mapping[Node, float]) -> bool:
    """Whether a node only rises or only falls with its one operand that varies."""
    if node.op in ("mul", "div"):
        return node.is_float and node.operands[0] is operand
    if node.op in ("add", "convert_element_type", "neg", "sub") and not node.is_float:
        # Integers that wrap around move by less than their operand.
        return not operand.is_float and changes.get(node, -1) == changes.get(operand)
    narrows = node.op == "convert_element_type" and node.dtype.itemsize < 4
    return node.op in _MONOTONE and not narrows


def _change(new: Node, old: Node) -> Node:
    """`new - old`. Where the step adds to the parameter, it is what is added, with no rounding."""
    added = _added(new, old) if old.dtype.itemsize >= 4 or new is old else None
    wide = working_dtype(old.dtype)
    return added or applied(lambda new, old: new.astype(wide) - old.astype(wide), new, old)


def _added(new: Node, old: Node) -> Node | None:
    if new is old:
        return constant(old.aval, 0)
    for k in range({"add": 2, "sub": 1}.get(new.op, 0)):
        rest = _added(new.operands[k], old)
        if rest:
            return dataclasses.replace(new, operands=(rest, new.operands[1 - k]))
    return None


def _shapes_result(name: str, option: object) -> bool:
    """Whether it is plain data or a loop's body, and not a sharding or a Python function."""
    is_plain = isinstance(option, int | float | complex | np.generic | tuple | enum.Enum)
    return name != "weak_type" and (is_plain or hasattr(option, "eqns"))


def _is_spread(node: Node) -> bool:
    return node.size > 1 and (node.op in ELEMENTWISE or node.op == "broadcast_in_dim")


def _test_of(node: Node, scalars: Collection[Node]) -> list[Node]:
    """The nodes that compare one of some scalars with 0, if that is what this one is."""
    if node.op == "broadcast_in_dim" and (test := _test_of(node.operands[0], scalars)):
        return [node, *test]
    is_test = node.op == "eq" and node.operands[0] in scalars and number_of(node.operands[1]) == 0
    return [node] if is_test else []
