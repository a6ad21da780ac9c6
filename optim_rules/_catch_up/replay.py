"""The general catch-up: the idle step itself, once for each step that a row missed."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._catch_up.idle import Clock, IdleStep, evaluate_varying
from optim_rules._catch_up.motion import Motion, RowState, Span
from optim_rules._jax import vary, varying_axes
from optim_rules._program.graph import Node, Values, ordered


def recorded_scalars(idle: IdleStep) -> list[Node]:
    """The columns of a table's history."""
    return [x for x in idle.scalars if x in idle.run_time or idle.counters_of([x])]


def _as_node(x: jax.Array, node: Node) -> jax.Array:
    return x.reshape(node.shape).astype(node.aval.dtype)


class Replay(Motion):
    """Takes each step's scalars from the history, or if there is none works them out again.

    It returns the slots numbered in `leave` as they were.
    """

    def __init__(self, idle: IdleStep, leave: Collection[int] = ()) -> None:
        self._idle, self._recorded, self._leave = idle, recorded_scalars(idle), leave

    def advance(self, span: Span, numbers: Sequence[jax.Array], state: RowState) -> RowState:
        idle, (clock, start, stop), (param, drift, slots) = self._idle, span, state
        known, axes = self._constants(), varying_axes(start)

        def step(time: jax.Array, rows: list[jax.Array]) -> list[jax.Array]:
            given = dict(zip([*idle.inputs, *self._recorded], [*rows, *self._scalars(clock, time)]))
            update, *new = evaluate_varying(idle.outputs, known | given)
            new = [rows[0] + update, *new]
            return [vary(x.astype(old.dtype), axes) for x, old in zip(new, rows)]

        rows = [*map(_as_node, [param + drift, *slots], idle.inputs)]
        rows = lax.fori_loop(start.reshape(()), stop.reshape(()), step, rows)
        moved, *new = (x.reshape(y.shape).astype(y.dtype) for x, y in zip(rows, [param, *slots]))
        if clock.history is not None:  # Only a `read` from another step leaves a row so far behind.
            moved = jnp.where((stop - start).reshape(()) > len(clock.history), jnp.nan, moved)
        new = [a if i in self._leave else b for i, (a, b) in enumerate(zip(slots, new), 1)]
        return param, moved - param, new

    def scalars(self, clock: Clock, time: jax.Array) -> Values:
        """All those of the step at one time."""
        return self._constants() | dict(zip(self._recorded, self._scalars(clock, time)))

    def _constants(self) -> Values:
        fixed = [node for node in self._idle.scalars if node not in self._recorded]
        return dict(zip(fixed, evaluate_varying(fixed, {})))

    def _scalars(self, clock: Clock, time: jax.Array) -> list[jax.Array]:
        if clock.history is None:
            return self._idle.scalars_at(self._recorded, time, clock.offsets)
        place = time & len(clock.history) - 1
        pick = functools.partial(lax.dynamic_slice, clock.history, allow_negative_indices=False)
        cells = (pick((place, 0 * place + k), (1, 1)) for k in range(len(self._recorded)))
        return [_as_node(x, node) for x, node in zip(cells, self._recorded)]


class LastStep(Replay):
    """For a step that works the parameter out from slots that stand still, as FTRL's does."""

    @staticmethod
    def fits(idle: IdleStep) -> bool:
        (param, *slots), (update, *new) = idle.inputs, idle.outputs
        if idle.run_time or new != slots or update.op != "sub" or update.operands[1] is not param:
            return False
        return param not in ordered(update.operands[:1])

    def advance(self, span: Span, numbers: Sequence[jax.Array], state: RowState) -> RowState:
        last = span._replace(start=jnp.maximum(span.start, span.stop - 1))
        return super().advance(last, numbers, state)
