"""The general catch-up: the idle step itself, once for each step that a row missed."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._compat import vary, varying_axes
from optim_rules._engine.traced import NotByRow
from optim_rules._exact.idle import Clock, IdleStep, evaluate_varying
from optim_rules._exact.motion import Motion, State
from optim_rules._program.graph import Node, ordered


def recorded_scalars(idle: IdleStep) -> list[Node]:
    """The columns of a table's history."""
    changing = [x for x in idle.scalars if x in idle.run_time or idle.counters_of([x])]
    if any(node.size != 1 for node in changing):
        raise NotByRow("it scales a table's columns by an array that changes from step to step")
    return changing


class Replay(Motion):
    """Takes each step's scalars from the history, or if there is none works them out again.

    It returns the slots numbered in `leave` as they were.
    """

    def __init__(self, idle: IdleStep, leave: Collection[int] = ()) -> None:
        self._idle, self._recorded, self._leave = idle, recorded_scalars(idle), leave

    def advance(
        self, clock: Clock, start: jax.Array, stop: jax.Array, numbers: Sequence[Any], state: State
    ) -> State:
        idle, (param, drift, slots) = self._idle, state
        fixed = [node for node in idle.scalars if node not in self._recorded]
        known = dict(zip(fixed, evaluate_varying(fixed, {})))
        axes = varying_axes(start)

        def step(time: jax.Array, rows: list[jax.Array]) -> list[jax.Array]:
            given = dict(zip([*idle.inputs, *self._recorded], [*rows, *self._scalars(clock, time)]))
            update, *new = evaluate_varying(idle.outputs, known | given)
            return [
                vary(x.astype(old.dtype), axes) for x, old in zip([rows[0] + update, *new], rows)
            ]

        rows = [
            x.reshape(n.shape).astype(n.aval.dtype)
            for x, n in zip([param + drift, *slots], idle.inputs)
        ]
        rows = lax.fori_loop(start.reshape(()), stop.reshape(()), step, rows)
        moved, *new = (
            x.reshape(old.shape).astype(old.dtype) for x, old in zip(rows, [param, *slots])
        )
        if clock.history is not None:  # Only a `read` from another step leaves a row so far behind.
            moved = jnp.where((stop - start).reshape(()) > len(clock.history), jnp.nan, moved)
        return (
            param,
            moved - param,
            [a if i in self._leave else b for i, (a, b) in enumerate(zip(slots, new), 1)],
        )

    def _scalars(self, clock: Clock, time: jax.Array) -> list[jax.Array]:
        if clock.history is None:
            return self._idle.scalars_at(self._recorded, time, clock.offsets)
        place = time & len(clock.history) - 1
        return [
            lax.dynamic_slice(
                clock.history, (place, 0 * place + k), (1, 1), allow_negative_indices=False
            )
            .reshape(node.shape)
            .astype(node.aval.dtype)
            for k, node in enumerate(self._recorded)
        ]


class LastStep(Replay):
    """For a step that works the parameter out from slots that stand still, as FTRL's does."""

    @staticmethod
    def fits(idle: IdleStep) -> bool:
        (param, *slots), (update, *new) = idle.inputs, idle.outputs
        if idle.run_time or new != slots or update.op != "sub" or update.operands[1] is not param:
            return False
        return param not in ordered(update.operands[:1])

    def advance(
        self, clock: Clock, start: jax.Array, stop: jax.Array, numbers: Sequence[Any], state: State
    ) -> State:
        return super().advance(clock, jnp.maximum(start, stop - 1), stop, numbers, state)
