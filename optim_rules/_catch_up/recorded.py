"""A closed form whose numbers are known only at run time, as under `inject_hyperparams`.

It is a series over the ring of recent steps. How well Adam's quotient can be interpolated then
depends on those numbers, so a row for which it is not good enough is replayed.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import per_row
from optim_rules._catch_up.forms import ZERO, Quotient, Sum
from optim_rules._catch_up.idle import Clock, IdleStep
from optim_rules._catch_up.motion import Motion, Span, Vectors, by_lanes, decayed, shrunk
from optim_rules._catch_up.replay import Replay
from optim_rules._catch_up.series import (
    chebyshev,
    node_places,
    node_weights,
    over_nodes,
    widest_span,
)
from optim_rules._program.graph import Values
from optim_rules._tree.paths import Tree


class RecordedSeries(Motion):
    """The series for a step that only multiplies each slot, as momentum's and Adam's do."""

    def __init__(self, idle: IdleStep, form: Sequence[Sum]) -> None:
        self._idle = idle
        self._replay = Replay(idle)
        self._update, *slots = form
        self._fades = [row.get(i, ZERO) for i, row in enumerate(slots, 1)]
        self._linear = sorted({0, *(term for term in self._update if isinstance(term, int))})
        self._quotient = next((term for term in self._update if isinstance(term, Quotient)), None)
        self._num_nodes = (16 if idle.dtype == np.float64 else 8) if self._quotient else 0

    @staticmethod
    def fits(idle: IdleStep, form: Sequence[Sum]) -> bool:
        if any(x.op == "max" for x in idle.outputs):
            return False
        if not all(x.is_float for x in idle.inputs):
            return False
        roots = (x for x in form[0] if isinstance(x, Quotient))
        are_slots = all(x.slot and x.root.slot and not x.root.inside.number for x in roots)
        return are_slots and all(row.keys() <= {i} for i, row in enumerate(form) if i)

    def coefficients(self, span: Span) -> Vectors:
        """Whether the series holds; the parameter's decay; each slot's; linear terms; nodes."""
        ring = span.clock.history
        assert ring is not None
        return by_lanes(self._multiply_up, len(ring), span.clock, span.start, wanted=span.wanted)

    def advance(self, span: Span, numbers: Sequence[jax.Array], row: Vectors) -> Vectors:
        param = row[0]
        holds = numbers[0] != 0
        rest = iter(numbers[1:])
        moved = decayed(param, next(rest), next(rest))
        slots = [shrunk(x, next(rest)) for x in row[1:]]
        moved += sum(per_row(next(rest), param) * per_row(row[k], param) for k in self._linear[1:])
        if self._quotient:
            above = per_row(row[self._quotient.slot], param)
            squares = per_row(row[self._quotient.root.slot], param)
            nodes = [per_row(x, param) for x in rest]
            moved += over_nodes(above, squares, nodes[: self._num_nodes], nodes[self._num_nodes :])
        # Where it holds, the replay has no steps to make.
        left = span._replace(start=jnp.where(holds, span.stop, span.start))
        replayed = self._replay.advance(left, (), row)
        return [jnp.where(per_row(holds, a), a, b) for a, b in zip([moved, *slots], replayed)]

    def _multiply_up(self, clock: Clock, times: Vectors) -> Vectors:
        (start,) = times
        dtype = self._idle.dtype
        ring = clock.history
        assert ring is not None
        steps = clock.now - start
        zero = jnp.zeros_like(start, dtype)
        fresh = [zero + 1 for _ in self._fades]
        quotient = self._quotient

        def loop(body: Callable[..., Tree], *carry: Tree) -> Tree:
            """`body` gets a step's scalars, the share of each slot that is left, and the carry."""

            def step(j: jax.Array, old: Tree) -> Tree:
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

        def widen(values: Values, factors: Vectors, low: jax.Array, high: jax.Array) -> Vectors:
            _, epsilon = stretch(values, factors)
            return [jnp.minimum(low, epsilon), jnp.maximum(high, epsilon)]

        holds = steps <= len(ring)
        middle = zero
        radius = zero
        if quotient:
            ends = loop(widen, zero + jnp.inf, zero)[1:]
            low, high = (jnp.log(jnp.where(steps > 0, x, 1)) for x in ends)
            holds &= high - low <= widest_span(self._num_nodes, dtype)  # A NaN fails too.
            middle = (low + high) / 2
            radius = (high - low) / 2

        def add(
            values: Values, factors: Vectors, keep: jax.Array, linear: Vectors, moments: Vectors
        ) -> tuple[jax.Array, Vectors, Vectors]:
            decay = self._update.get(0, ZERO).at(values)
            linear = [
                x + decay * x + (self._update[k].at(values) * factors[k - 1] if k else decay)
                for k, x in zip(self._linear, linear)
            ]
            if quotient:
                weight, epsilon = stretch(values, factors)
                position = jnp.where(radius > 0, (jnp.log(epsilon) - middle) / radius, 0)
                weight *= self._update[quotient].at(values)
                terms = chebyshev(weight, jnp.clip(position, -1, 1), self._num_nodes)
                moments = [x + decay * x + term for x, term in zip(moments, terms)]
            return keep + decay * keep, linear, moments

        sums = [zero] * len(self._linear), [zero] * self._num_nodes
        factors, keep, (change, *linear), moments = loop(add, zero + 1, *sums)
        weights = node_weights(moments) if quotient else []
        numbers = [keep, change, *factors, *linear, *weights]
        numbers += node_places(middle, radius, len(weights))
        holds = functools.reduce(jnp.logical_and, map(jnp.isfinite, numbers), holds)
        return [holds.astype(dtype), *(jnp.where(holds, x, 1) for x in numbers)]

    def _values(self, clock: Clock, time: jax.Array) -> Values:
        scalars = self._replay.scalars(clock, time)
        return {
            k: jnp.astype(x, self._idle.dtype).reshape(())
            for k, x in scalars.items()
            if k.size == 1
        }
