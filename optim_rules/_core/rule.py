"""A chain of primitives, and its pure step on a row."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._core.arguments import value_at
from optim_rules._core.primitive import Primitive, Running, Slot
from optim_rules._core.row import Row, working_dtype

Slots = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A primitive, with the values that its hyperparameters have at one step."""

    primitive: Primitive
    values: Mapping[str, Any]


Stages = tuple[Stage, ...]


def stages_at(primitives: Iterable[Primitive], count: jax.Array) -> Stages:
    return tuple(
        Stage(p, {name: value_at(value, count) for name, value in p.hyperparameters.items()})
        for p in primitives
    )


def advance_running(stages: Stages, count: jax.Array, old: Slots) -> tuple[Stages, Slots]:
    """One parameter's running numbers after this step, and stages that have them as values."""
    new, given = dict(old), []
    for stage in stages:
        own = {}
        for name, number in stage.primitive.running.items():
            t = count.astype(old[name].dtype) + 1
            own[name] = new[name] = number.advance(old[name], t, **stage.values).astype(t.dtype)
        given.append(Stage(stage.primitive, {**stage.values, **own}) if own else stage)
    return tuple(given), new


class Duplicates(enum.Enum):
    """What a rule does with the entries of one row, if the gradient has kept them apart."""

    SUMMED = enum.auto()
    SQUARED_FIRST = enum.auto()
    IN_TURN = enum.auto()


@dataclasses.dataclass(frozen=True)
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

    primitives: tuple[Primitive, ...]
    naming: Naming = dataclasses.field(default_factory=Naming)
    reading: Reading = dataclasses.field(default_factory=Reading)

    def __post_init__(self) -> None:
        names = [self.stored_name(name) for p in self.primitives for name in (*p.slots, *p.running)]
        if shared := sorted({name for name in names if names.count(name) > 1}):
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

    def stored_name(self, name: str) -> str:
        return self.naming.slots.get(name, name)

    @jax.numpy_dtype_promotion("standard")  # Real slots and rates meet complex gradients.
    def row_step(
        self,
        stages: Stages,
        count: jax.Array,
        gradient: jax.Array,
        param: Any,
        slots: Slots,
        squares: jax.Array | None = None,
    ) -> tuple[jax.Array, Slots]:
        """Returns the update, as wide as the gradient and the parameter, and the new slots."""
        own = jnp.result_type(gradient, gradient if param is None else param)
        dtype = working_dtype(gradient.dtype, *(slot.dtype for slot in slots.values()))
        own = dtype if dtype.kind == "c" and own.kind != "c" else own
        as_pairs = self.reading.complex_as_pairs and dtype.kind == "c"
        return _run(stages, gradient, Row(dict(slots), param, count, dtype, as_pairs, squares), own)


def _run(stages: Stages, gradient: jax.Array, row: Row, dtype: Any) -> tuple[jax.Array, Slots]:
    x = row.load(gradient)
    real = jnp.finfo(row.dtype).dtype
    for stage in stages:
        # Python floats adapt to the row's precision by themselves.
        values = {
            k: v.astype(real) if isinstance(v, jax.Array) else v for k, v in stage.values.items()
        }
        x = stage.primitive.step(x, row, **values)
    return row.store(x, dtype), row.slots
