"""What a chain of primitives does to a row over steps in which its gradient is zero."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.xla.movement import per_row, read_rows
from optim_rules._core.primitive import Primitive
from optim_rules._core.row import Row
from optim_rules._core.rule import Slots, run, stages_at
from optim_rules._exact.series import Series

# The entries that are not zero. Leaving out the rest spares most rules a read of the parameter.
Matrix = dict[tuple[int, ...], Any]
_DIGIT_BITS = 11


class Idle:
    """Skips idle steps. Construction raises if that cannot be done exactly.

    Primitives in front of the first that coasts or reads the parameter see only zeros, so their
    slots fade. The rest move the row: by a matrix power if they are linear and constant, and by a
    series otherwise.
    """

    def __init__(self, name: str, primitives: Sequence[Primitive]) -> None:
        starts = [i for i, p in enumerate(primitives) if p.coast or p.reads_param]
        moving = primitives[starts[0] :] if starts else ()
        self.moves = bool(moving)
        self._fades = {
            key: p.hyperparameters[slot.fade]
            for p in primitives
            for key, slot in p.slots.items()
            if slot.fade
        }
        if not all(p.linear for p in moving[1:]):
            raise ValueError(
                f"{name} has no exact catch-up: coupled L2 weight decay under an adaptive rule has "
                "no closed form. Use decoupled decay, as adamw does, or train lazily."
            )
        for p in primitives:
            fades = {slot.fade for slot in p.slots.values()}
            for key, value in p.hyperparameters.items():
                if p in moving or key in fades:
                    _check_history(name, key, value, may_be_scheduled=not p.slots)

        scheduled = any(callable(v) for p in moving for v in p.hyperparameters.values())
        self._motion: Power | Series | None = None
        if moving and not scheduled and moving[0].linear:
            self._motion = Power(moving)
        elif any(p.slots for p in moving[1:]):
            raise ValueError(
                f"{name} has no exact catch-up: L2 weight decay that feeds momentum has a closed "
                "form only at a constant rate and decay. Drop the schedule or the decay."
            )
        elif moving:
            self._motion = Series(name, moving)

    def advance(
        self, slots: Slots, param: jax.Array, start: jax.Array, stop: jax.Array
    ) -> tuple[jax.Array, Slots]:
        """Takes rows from `start` updates, one number a row, to `stop`.

        Returns how far they move, and their new slots.
        """
        gap = (stop - start).astype(param.dtype)
        new = dict(slots)
        for key in slots.keys() & self._fades.keys():
            new[key] = slots[key] * per_row(self._fades[key] ** gap, slots[key])
        if self._motion is None:
            return jnp.zeros_like(param), new
        drift, moved = self._motion.advance(slots, param, start, stop)
        return drift, new | moved


class Power:
    """A linear, constant step is a small matrix on (parameter, slots), raised to the gap.

    Matrices are held as their difference from the identity, which keeps a tiny decay precise.
    """

    def __init__(self, primitives: Sequence[Primitive]) -> None:
        self._primitives = primitives
        self._names = [name for primitive in primitives for name in primitive.slots]
        self._tables = functools.cache(self._tabulate)

    def advance(
        self, slots: Slots, param: jax.Array, start: jax.Array, stop: jax.Array
    ) -> tuple[jax.Array, Slots]:
        opening, *digits = self._tables(param.dtype)
        gap, matrix = stop - start, {}
        if opening:
            opens = ((start == 0) & (stop > 0)).astype(start.dtype)
            gap, matrix = gap - opens, {at: read_rows(x, opens) for at, x in opening.items()}
        for i, table in enumerate(digits):
            digit = gap >> _DIGIT_BITS * i & 2**_DIGIT_BITS - 1
            matrix = _compose({at: read_rows(x, digit) for at, x in table.items()}, matrix)
        vector = [param, *(slots[name] for name in self._names)]
        moved = [jnp.zeros_like(param), *vector[1:]]
        for (i, j), entry in matrix.items():
            moved[i] += per_row(entry, param) * vector[j]
        return moved[0], dict(zip(self._names, moved[1:]))

    def _tabulate(self, dtype: Any) -> list[Matrix]:
        """The run's first step if dampening makes it special, then powers for each digit."""
        first, step = self._measure(0, dtype), self._measure(1, dtype)
        tables = [{} if first == step else {at: np.array([0, x]) for at, x in first.items()}]
        with np.errstate(all="ignore"):  # Powers of a diverging rule overflow.
            for _ in range(0, 31, _DIGIT_BITS):
                powers = {at: np.zeros(1) for at in _compose(step, step)}
                for _ in range(_DIGIT_BITS):
                    powers = {at: np.r_[powers[at], x] for at, x in _compose(step, powers).items()}
                    step = _compose(step, step)
                tables.append(powers)
            return [{at: x.astype(dtype) for at, x in table.items()} for table in tables]

    def _measure(self, count: int, dtype: Any) -> Matrix:
        """Runs the primitives' own step, with a zero gradient, on a basis."""
        with jax.ensure_compile_time_eval():
            param, *basis = jnp.eye(len(self._names) + 1, dtype=dtype)
            leaf = Row(dict(zip(self._names, basis)), param, jnp.int32(count), dtype)
            stages = stages_at(self._primitives, leaf.count)
            update, slots = run(stages, jnp.zeros_like(param), leaf)
        rows = np.array([update, *(slots[name] for name in self._names)], np.float64)
        rows -= np.diag([0] + [1] * len(self._names))
        return {at: x for at, x in np.ndenumerate(rows) if x}


def _compose(later: Matrix, earlier: Matrix) -> Matrix:
    """(I + later)(I + earlier) - I."""
    result = {
        at: later.get(at, 0) + earlier.get(at, 0) for at in sorted(later.keys() | earlier.keys())
    }
    for (i, k), a in later.items():
        for (row, j), b in earlier.items():
            if row == k:
                result[i, j] = result.get((i, j), 0) + a * b
    return result


def _check_history(name: str, key: str, value: Any, *, may_be_scheduled: bool) -> None:
    if isinstance(value, jax.Array):
        raise ValueError(
            f"{name} has no exact catch-up while {key} is a JAX array: it could be changed by hand "
            "or by inject_hyperparams, and skipped steps need its history. Pass a Python float"
            f"{', or a schedule' if may_be_scheduled else ''}."
        )
    if callable(value) and not may_be_scheduled:
        raise ValueError(
            f"{name} has no exact catch-up with a schedule for {key}; only the learning rate and "
            "weight decay may be scheduled."
        )
