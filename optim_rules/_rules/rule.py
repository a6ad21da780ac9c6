"""A chain of primitives, and its pure step on a row."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name

from optim_rules._rules.hyperparameters import value_at
from optim_rules._rules.primitive import STEP, Primitive, Running, Slot
from optim_rules._rules.row import Row, working_dtype

Slots = dict[str, jax.Array]
Primitives = tuple[Primitive, ...]
# What a jaxpr calls the gradient of a rule that takes duplicates in turn, which a wrapper hides.
IN_TURN = "a gradient whose entries step in turn"


class Duplicates(enum.Enum):
    """What a rule does with the entries of one row, if the gradient has kept them apart."""

    SUMMED = enum.auto()
    SQUARED_FIRST = enum.auto()
    IN_TURN = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Naming:
    """What saved state calls a rule and its slots.

    Attributes:
        slots: the stored names of the primitives' slots, where they differ.
        inert: slots that the framework keeps even when they have no effect.
        steps: `init` gives each parameter a step count of its own.
    """

    rule: str = ""
    slots: Mapping[str, str] = dataclasses.field(default_factory=dict)
    inert: tuple[str, ...] = ()
    steps: bool = False


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a framework reads a gradient, before any primitive sees it.

    Attributes:
        absent_rows_move: a sparse gradient acts as a dense one that is zero elsewhere. An array
            if that depends on an injected hyperparameter.
        complex_as_pairs: complex numbers are treated as two reals, not by their modulus.
        none_is_no_step: a parameter whose gradient is None does not count the step.
        clip: `(gradients, count)` to gradients.
    """

    duplicates: Duplicates = Duplicates.SUMMED
    absent_rows_move: bool | jax.Array = False
    complex_as_pairs: bool = False
    none_is_no_step: bool = False
    clip: Callable[[list[Any], jax.Array], list[Any]] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """Everything that defines an optimizer."""

    primitives: Primitives
    naming: Naming = dataclasses.field(default_factory=Naming)
    reading: Reading = dataclasses.field(default_factory=Reading)

    def __post_init__(self) -> None:
        names = [self.stored_name(name) for p in self.primitives for name in (*p.slots, *p.running)]
        shared = sorted({name for name in names if names.count(name) > 1})
        if shared:
            raise ValueError(f"Two primitives of one rule keep the slots {shared}.")

    @property
    def name(self) -> str:
        return self.naming.rule

    @functools.cached_property
    def slots(self) -> dict[str, Slot]:
        return {name: slot for p in self.primitives for name, slot in p.slots.items()}

    @functools.cached_property
    def running(self) -> dict[str, Running]:
        return {name: number for p in self.primitives for name, number in p.running.items()}

    @property
    def numbers(self) -> tuple[str, ...]:
        """The slots that, if a parameter has them, are one number for all of it."""
        return STEP, *self.running

    def stored_name(self, name: str) -> str:
        return self.naming.slots.get(name, name)

    @jax.numpy_dtype_promotion("standard")
    def numbers_after(self, primitives: Primitives, count: jax.Array, slots: Slots) -> Slots:
        """A parameter's own step count and running numbers, after the step."""
        new = {STEP: optax.safe_increment(slots[STEP])} if STEP in slots else {}
        for primitive in primitives:
            for name, number in primitive.running.items():
                t = slots.get(STEP, count).astype(slots[name].dtype) + 1
                advanced = number.advance(slots[name], t, **_values(primitive, count))
                new[name] = advanced.astype(t.dtype)
        return new

    @jax.numpy_dtype_promotion("standard")  # Real slots and rates meet complex gradients.
    def step(
        self,
        primitives: Primitives,
        count: jax.Array,
        gradient: jax.Array,
        param: jax.Array | None,
        slots: Slots,
        squares: jax.Array | None = None,
    ) -> tuple[jax.Array, Slots]:
        """On one row or a whole array: the update, and the new slots other than the `numbers`.

        The update is as wide as the gradient and the parameter.

        Args:
            primitives: those of the rule that masks leave on for this parameter.
            count: the number of updates made, which schedules follow.
            squares: the sum of the entries' squares, where duplicates are squared first.
        """
        numbers = self.numbers_after(primitives, count, slots)
        arrays = {name: x for name, x in slots.items() if name not in numbers}
        own = jnp.result_type(gradient, gradient if param is None else param)
        dtype = working_dtype(gradient.dtype, *(slot.dtype for slot in arrays.values()))
        own = dtype if dtype.kind == "c" and own.kind != "c" else own
        as_pairs = self.reading.complex_as_pairs and dtype.kind == "c"
        row = Row(arrays, param, slots.get(STEP, count), dtype, as_pairs, squares)
        if self.reading.duplicates is Duplicates.IN_TURN:
            gradient = checkpoint_name(gradient, IN_TURN)
        x = row.load(gradient)
        real = jnp.finfo(dtype).dtype
        for primitive in primitives:
            values = _values(primitive, count) | {name: numbers[name] for name in primitive.running}
            # Python floats adapt to the row's precision by themselves.
            values |= {k: v.astype(real) for k, v in values.items() if isinstance(v, jax.Array)}
            x = primitive.step(x, row, **values)
        return row.store(x, own), row.slots


def _values(primitive: Primitive, count: jax.Array) -> dict[str, Any]:
    return {name: value_at(value, count) for name, value in primitive.hyperparameters.items()}
