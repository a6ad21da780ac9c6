"""A closed form whose numbers are known only at run time, as under `inject_hyperparams`.

It is a series over the ring of recent steps. How well Adam's quotient can be interpolated then
depends on those numbers, so a row for which it is not good enough is replayed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import per_row
from optim_rules._catch_up.forms import ZERO, Quotient, Sum
from optim_rules._catch_up.idle import Clock, IdleStep
from optim_rules._catch_up.motion import Motion, RowState, Span, Vectors, by_lanes
from optim_rules._catch_up.replay import Replay
from optim_rules._catch_up.series import (
    chebyshev,
    node_places,
    node_weights,
    over_nodes,
    widest_span,
)
from optim_rules._program.graph import Values


class RecordedSeries(Motion):
    """For a step that only multiplies each slot, and whose update is linear, but for a quotient."""

    def __init__(self, idle: IdleStep, form: Sequence[Sum]) -> None:
        self._idle, self._replay, (self._update, *slots) = idle, Replay(idle), form
        self._fades = [row.get(i, ZERO) for i, row in enumerate(slots, 1)]
        self._linear = [term for term in self._update if isinstance(term, int)]
        self._quotient = next((term for term in self._update if isinstance(term, Quotient)), None)
        self._num_nodes = (16 if idle.dtype == np.float64 else 8) if self._quotient else 0

    @staticmethod
    def fits(idle: IdleStep, form: Sequence[Sum]) -> bool:
        if not all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in idle.inputs):
            return False
        roots = (x for x in form[0] if isinstance(x, Quotient))
        are_slots = all(x.slot and x.root.slot and not x.root.inside.number for x in roots)
        return are_slots and all(row.keys() <= {i} for i, row in enumerate(form) if i)

    def coefficients(self, span: Span) -> Vectors:
        """Whether the series holds; each slot's factor; the update's linear terms; its nodes."""
        ring: Any = span.clock.history
        return by_lanes(self._multiply_up, len(ring), span.clock, span.start)

    def advance(self, span: Span, numbers: Sequence[jax.Array], state: RowState) -> RowState:
        (param, drift, slots), holds, rest = state, numbers[0] != 0, iter(numbers[1:])
        inputs = [param + drift, *slots]

        def scaled(x: jax.Array, like: jax.Array) -> jax.Array:
            return per_row(next(rest), like) * per_row(x, like)

        new = [scaled(x, x) for x in slots]
        moved = sum((scaled(inputs[k], param) for k in self._linear), drift)
        if self._quotient:
            above, squares = inputs[self._quotient.slot], inputs[self._quotient.root.slot]
            nodes = [per_row(x, param) for x in rest]
            weights, epsilons = nodes[: self._num_nodes], nodes[self._num_nodes :]
            moved += over_nodes(per_row(above, param), per_row(squares, param), weights, epsilons)
        # Where it holds, the replay has no steps to make.
        left = span._replace(start=jnp.where(holds, span.stop, span.start))
        _, *replayed = self._replay.advance(left, (), state)
        moved, new = jax.tree.map(
            lambda a, b: jnp.where(per_row(holds, a), a, b), [moved, new], replayed
        )
        return param, moved, new

    def _multiply_up(self, clock: Clock, times: Vectors) -> Vectors:
        (start,), dtype, ring = times, self._idle.dtype, clock.history
        assert ring is not None
        steps, zero = clock.now - start, jnp.zeros_like(start, dtype)
        fresh, quotient = [zero + 1 for _ in self._fades], self._quotient

        def loop(body: Any, *carry: Any) -> Any:
            """`body` gets a step's scalars, the share of each slot that is left, and the carry."""

            def step(j: jax.Array, old: Any) -> Any:
                # All lanes end now, and so can share each step's scalars.
                time = clock.now - last + j
                values = self._values(clock, time)
                factors = [x * fade.at(values) for x, fade in zip(old[0], self._fades)]
                new = factors, *body(values, old[0], *old[1:])
                return jax.tree.map(
                    functools.partial(jnp.where, (time >= start) & (j < last)), new, old
                )

            last = jnp.minimum(steps.max(), len(ring))
            return lax.fori_loop(0 * last, last, step, (fresh, *carry))

        def stretch(values: Values, factors: Vectors) -> tuple[jax.Array, jax.Array]:
            """A step's quotient is `weight * slot / (sqrt(other slot) + epsilon)`."""
            assert quotient is not None
            root = quotient.root
            inverse = lax.rsqrt(root.scale.at(values) * factors[root.slot - 1])
            epsilon = jnp.where(root.inside.at(values) == 0, root.outside.at(values) * inverse, 0)
            return factors[quotient.slot - 1] * inverse, epsilon

        def widen(values: Values, factors: Vectors, low: jax.Array, high: jax.Array) -> Any:
            _, epsilon = stretch(values, factors)
            return jnp.minimum(low, epsilon), jnp.maximum(high, epsilon)

        holds, middle, radius = steps <= len(ring), zero, zero
        if quotient:
            ends = loop(widen, zero + jnp.inf, zero)[1:]
            low, high = (jnp.log(jnp.where(steps > 0, x, 1)) for x in ends)
            holds &= high - low <= widest_span(self._num_nodes, dtype)  # A NaN fails too.
            middle, radius = (low + high) / 2, (high - low) / 2

        def add(values: Values, factors: Vectors, linear: Vectors, moments: Vectors) -> Any:
            decay = self._update.get(0, ZERO).at(values)
            linear = [
                x + decay * x + self._update[k].at(values) * (factors[k - 1] if k else 1)
                for k, x in zip(self._linear, linear)
            ]
            if quotient:
                weight, epsilon = stretch(values, factors)
                position = jnp.where(radius > 0, (jnp.log(epsilon) - middle) / radius, 0)
                weight *= self._update[quotient].at(values)
                terms = chebyshev(weight, jnp.clip(position, -1, 1), self._num_nodes)
                moments = [x + decay * x + term for x, term in zip(moments, terms)]
            return linear, moments

        factors, linear, moments = loop(add, [zero] * len(self._linear), [zero] * self._num_nodes)
        weights = node_weights(moments) if quotient else []
        numbers = [*factors, *linear, *weights, *node_places(middle, radius, len(weights))]
        holds = functools.reduce(jnp.logical_and, map(jnp.isfinite, numbers), holds)
        return [holds.astype(dtype), *(jnp.where(holds, x, 1) for x in numbers)]

    def _values(self, clock: Clock, time: jax.Array) -> Values:
        scalars = self._replay.scalars(clock, time)
        return {
            k: jnp.astype(x, self._idle.dtype).reshape(())
            for k, x in scalars.items()
            if k.size == 1
        }
