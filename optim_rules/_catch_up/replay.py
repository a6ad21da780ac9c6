"""The general catch-up: the idle step itself, once for each step that a row missed."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._catch_up.idle import Clock, IdleStep
from optim_rules._catch_up.motion import Motion, Span, Vectors
from optim_rules._jax import vary, varying_axes
from optim_rules._program.graph import Node, Values, evaluate, ordered


def _as_node(x: jax.Array, node: Node) -> jax.Array:
    return x.reshape(node.shape).astype(node.dtype)


class Replay(Motion):
    """Takes each step's scalars from the history, or if there is none works them out again.

    It returns the slots numbered in `leave` as they were.
    """

    def __init__(self, idle: IdleStep, leave: Collection[int] = ()) -> None:
        self._idle = idle
        self._recorded = idle.recorded
        self._leave = leave

    def advance(self, span: Span, numbers: Sequence[jax.Array], row: Vectors) -> Vectors:
        idle = self._idle
        constants = self._constants()
        axes = varying_axes(span.start)

        def step(time: jax.Array, old: Vectors) -> Vectors:
            given = dict(zip(idle.inputs + self._recorded, old + self._scalars(span.clock, time)))
            return [vary(x, axes) for x in evaluate(idle.results, constants | given)]

        start = [*map(_as_node, row, idle.inputs)]
        end = lax.fori_loop(span.start.reshape(()), span.stop.reshape(()), step, start)
        new = (x.reshape(old.shape).astype(old.dtype) for x, old in zip(end, row))
        return [row[i] if i in self._leave else x for i, x in enumerate(new)]

    def scalars(self, clock: Clock, time: jax.Array) -> Values:
        """All those of the step at one time."""
        return self._constants() | dict(zip(self._recorded, self._scalars(clock, time)))

    def _constants(self) -> Values:
        fixed = [node for node in self._idle.scalars if node not in self._recorded]
        return dict(zip(fixed, evaluate(fixed, {})))

    def _scalars(self, clock: Clock, time: jax.Array) -> list[jax.Array]:
        if clock.history is None:
            return self._idle.scalars_at(self._recorded, time, clock.offsets)
        place = time & len(clock.history) - 1
        pick = functools.partial(lax.dynamic_slice, clock.history, allow_negative_indices=False)
        cells = (pick((place, 0 * place + k), (1, 1)) for k in range(len(self._recorded)))
        return [_as_node(x, node) for x, node in zip(cells, self._recorded)]


class LastStep(Replay):
    """Replays only a gap's last step, for a rule that works the parameter out from still slots.

    FTRL does that.
    """

    @staticmethod
    def fits(idle: IdleStep) -> bool:
        param, *slots = idle.inputs
        if idle.run_time or idle.results[1:] != slots:
            return False
        update = idle.outputs[0]
        is_difference = update.op == "sub" and update.operands[1] is param
        return is_difference and param not in ordered(update.operands[:1])

    def advance(self, span: Span, numbers: Sequence[jax.Array], row: Vectors) -> Vectors:
        last = span._replace(start=jnp.maximum(span.start, span.stop - 1))
        return super().advance(last, numbers, row)
