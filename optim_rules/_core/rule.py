"""A chain of primitives, and its step on one dense or row-sparse leaf."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._core.arguments import value_at
from optim_rules._core.primitive import Primitive, Slot
from optim_rules._core.row import Leaf, Rows, RowsInTurn, working_dtype
from optim_rules._rows.row_sparse import RowSparse, listing_of, summed, with_values
from optim_rules._rows.rows import keep_rows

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


class Duplicates(enum.Enum):
    """What a rule does with the entries of one row, if the gradient has kept them apart."""

    SUMMED = enum.auto()
    SQUARED_FIRST = enum.auto()
    IN_TURN = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """Everything that defines an optimizer.

    Attributes:
        masks: for a primitive that skips some leaves, a prefix tree of booleans or a function
            from the parameters to one.
        slot_names: the stored names of the primitives' slots, where they differ.
        inert_slots: slots that the framework keeps even when they have no effect.
        absent_rows_move: a sparse gradient acts as a dense one that is zero elsewhere. An array
            if that depends on an injected hyperparameter.
        complex_as_pairs: complex numbers are treated as two reals, not by their modulus.
        clip: `(gradients, count)` to gradients, run before the primitives.
    """

    primitives: tuple[Primitive, ...]
    masks: Mapping[Primitive, Any] = dataclasses.field(default_factory=dict)
    name: str = ""
    slot_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    inert_slots: tuple[str, ...] = ()
    duplicates: Duplicates = Duplicates.SUMMED
    absent_rows_move: bool | jax.Array = False
    complex_as_pairs: bool = False
    clip: Callable[[list[Any], jax.Array], list[Any]] | None = None

    @functools.cached_property
    def slots(self) -> dict[str, Slot]:
        return {name: slot for p in self.primitives for name, slot in p.slots.items()}

    def stored_name(self, name: str) -> str:
        return self.slot_names.get(name, name)

    def step(
        self, stages: Stages, gradient: Any, slots: Slots, param: Any, count: jax.Array
    ) -> tuple[Any, Slots]:
        """Returns the update, in the gradient's dtype, and the new slots."""
        dtype = working_dtype(gradient.dtype, *(slot.dtype for slot in slots.values()))
        leaf: dict[str, Any] = dict(slots=dict(slots), stored_param=param, count=count, dtype=dtype)
        leaf["as_pairs"] = self.complex_as_pairs and dtype.kind == "c"
        if not isinstance(gradient, RowSparse):
            return run(stages, gradient, Leaf(**leaf))
        in_turn = self.duplicates is Duplicates.IN_TURN and not listing_of(gradient).summed
        rows, squares = gradient if in_turn else summed(gradient), self.squares(gradient)
        if self.absent_rows_move is False or not _changes_idle_rows(stages):
            leaf.update(ids=rows.indices, listed=rows.indices < rows.shape[0], squares=squares)
            update, slots = run(stages, rows.values, (RowsInTurn if in_turn else Rows)(**leaf))
            return with_values(gradient, update, lazily=_changes_idle_rows(stages)), slots

        like = next(iter(slots.values()), param)

        def spread(values: jax.Array) -> jax.Array:
            return jnp.zeros_like(like, values.dtype) + with_values(rows, values)

        view_all = Leaf(**leaf, squares=None if squares is None else spread(squares))
        update, new_slots = run(stages, spread(rows.values), view_all)
        if self.absent_rows_move is True:
            return update, new_slots
        moves = self.absent_rows_move | (spread(jnp.ones_like(rows.values)) != 0)
        new_slots = {name: jnp.where(moves, new_slots[name], slots[name]) for name in slots}
        return keep_rows(moves, update), new_slots

    def squares(self, gradient: RowSparse) -> jax.Array | None:
        """Each row's sum of squared entries, for a rule that uses it in place of g squared."""
        if self.duplicates is not Duplicates.SQUARED_FIRST or listing_of(gradient).summed:
            return None
        values = gradient.values.astype(working_dtype(gradient.dtype))
        return summed(with_values(gradient, (values * values.conj()).real)).values


def run(stages: Stages, gradient: jax.Array, leaf: Leaf) -> tuple[jax.Array, Slots]:
    x = leaf.load(gradient)
    real = jnp.finfo(leaf.dtype).dtype
    for stage in stages:
        # Python floats adapt to the leaf's precision by themselves.
        values = {
            k: v.astype(real) if isinstance(v, jax.Array) else v for k, v in stage.values.items()
        }
        x = stage.primitive.step(x, leaf, **values)
    widened = leaf.dtype.kind == "c" and not jnp.iscomplexobj(gradient)
    return leaf.store(leaf.finish(x), leaf.dtype if widened else gradient.dtype), leaf.slots


def _changes_idle_rows(stages: Stages) -> bool:
    primitives = [stage.primitive for stage in stages]
    return any(p.reads_param or any(slot.fade for slot in p.slots.values()) for p in primitives)
