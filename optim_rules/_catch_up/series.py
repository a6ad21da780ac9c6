"""The catch-up of a closed form whose coefficients change from step to step.

The steps are multiplied up once for each distinct time that rows were last seen, not for each
element. Adam's quotient differs between steps only by a slowly stretching epsilon, so it is
interpolated: an element meets about eight nodes in place of 130 terms.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import per_row
from optim_rules._catch_up.forms import Fades, Forms, Number, Quotient, Term
from optim_rules._catch_up.idle import Clock, IdleStep
from optim_rules._catch_up.motion import (
    Motion,
    Span,
    Vectors,
    by_lanes,
    decayed,
    number_at,
    values_at,
)
from optim_rules._jax import as_array
from optim_rules._rules.numerics import divide

_Arrays = Sequence[jax.Array]
# Of the steps so far: their matrix, its first entry minus 1, and what is left of each fading slot.
_Product = tuple[dict[tuple[int, int], jax.Array], jax.Array, dict[int, jax.Array]]
_MOST_TURNS = 512
# The counts at which a bias correction is seen to fall steadily.
_PROBES = sorted({0, *(int(1.5**k) for k in range(50))})


def terms_needed(ratio: float, dtype: np.dtype) -> int:
    """After how many steps a motion that shrinks by `ratio` is below the dtype's tolerance."""
    cut = 1e-12 if dtype == np.float64 else 1e-6
    return min(math.ceil(math.log(cut) / math.log(ratio)), 2**30) if ratio else 1


@dataclasses.dataclass(frozen=True)
class Coast:
    """A quotient of two fading slots, which dies out within `length` steps."""

    quotient: Quotient
    fade: float  # That of the slot under the root.
    length: int
    num_nodes: int

    @classmethod
    def of(cls, idle: IdleStep, quotient: Quotient, fades: Fades) -> "Coast | None":
        root = quotient.root
        above = fades.get(quotient.slot)
        below = fades.get(quotient.root.slot)
        inside = root.inside.number
        outside = root.outside.number
        if above is None or not below or inside is None or outside is None:
            return None
        # With no epsilon, only a replay gets NaN where dense training does.
        if min(inside, outside) < 0 or not (inside or outside):
            return None
        # The scale is only probed below, which tells nothing of one that may jump.
        if not (0 < below <= 1 and above**2 < below and idle.is_smooth(root.scale.nodes)):
            return None
        length = terms_needed(abs(above) / math.sqrt(below), idle.dtype)
        counts = sorted({*_PROBES, length}) if root.scale.nodes else [length]
        scales = [number_at(idle, root.scale, count) or math.nan for count in counts]
        if not all(0 < b <= a < math.inf for a, b in zip(scales, scales[1:] + scales[-1:])):
            return None
        # The quotient is a sigmoid in log(stretch), analytic within pi of the real axis.
        later = [number_at(idle, root.scale, count + length) for count in counts]
        ratio = max(a / (b or a) for a, b in zip(scales, later))
        span = (math.log(ratio) - length * math.log(below)) / 2
        nodes = math.ceil(_digits(idle.dtype) / math.asinh(2 * math.pi / span)) if span > 0 else 1
        return cls(quotient, below, length, nodes)

    def total(self, inputs: _Arrays, weights: _Arrays, stretches: _Arrays) -> Number:
        """The weighted sum of the quotient under each stretch of its epsilons."""
        root = self.quotient.root
        spread = functools.partial(per_row, like=inputs[0])
        inside = root.inside.number or 0.0
        outside = root.outside.number or 0.0
        above = spread(inputs[self.quotient.slot])
        squares = spread(inputs[root.slot])
        nodes = [*zip(map(spread, weights), map(spread, stretches))]
        if inside or len(nodes) == 1:
            belows = (jnp.sqrt(squares + inside * s * s) + outside * s for _, s in nodes)
            return sum(w * divide(above, x, inside, outside) for (w, _), x in zip(nodes, belows))
        epsilons = [outside * s for _, s in nodes]
        return over_nodes(above, squares, [w for w, _ in nodes], epsilons, outside)


def widest_span(num_nodes: int, dtype: np.dtype) -> float:
    """The range of log(epsilon) over which so many nodes interpolate the quotient."""
    return 2 * math.pi / math.sinh(_digits(dtype) / num_nodes)


def _digits(dtype: np.dtype) -> float:
    return -math.log(1e-8 if dtype == np.float64 else 1e-5)


def over_nodes(
    above: jax.Array, squares: jax.Array, weights: _Arrays, epsilons: _Arrays, floor: float = 0.0
) -> jax.Array:
    """The sum of `weight * above / (sqrt(squares) + epsilon)`, with each epsilon above `floor`."""
    # Divisions are slow, so the fractions are added up over one denominator, scaled to about 1.
    middle = epsilons[len(epsilons) // 2]
    inverse = divide(1.0, jnp.sqrt(squares) + middle, floor)
    numerator: Number = 0
    denominator: Number = 1
    for weight, epsilon in zip(weights, epsilons):
        below = 1 + inverse * (epsilon - middle)
        numerator = numerator * below + weight * denominator
        denominator = denominator * below
    return above * inverse * (numerator / denominator)


class Series(Motion):
    """Crosses a gap by multiplying up its steps' coefficients, once for each distinct stamp.

    `rows` is the form of each output that does not just fade, and output 0 is the update.
    """

    def __init__(
        self, idle: IdleStep, rows: Forms, fades: Fades, coast: Coast | None, length: int | None
    ) -> None:
        # A series that fades very slowly is longer than the gaps, so its loop stays open.
        self._turns = length if length and length <= _MOST_TURNS else None
        self._idle = idle
        self._rows = rows
        self._fades = fades
        self._coast = coast
        self._factors = [factor for row in rows.values() for factor in row.values()]
        # Which inputs reach each output. The quotient's Chebyshev moments count from -1 down.
        moments = {-1 - k for k in range(coast.num_nodes if coast else 0)}
        reach: dict[int, set[int]] = {i: set() if i == 0 else {i} for i in rows}
        for _ in rows:
            for i, row in rows.items():
                for j in row:
                    reach[i] |= {j, *reach.get(j, ())} if isinstance(j, int) else moments
        self._entries = [(i, j) for i in rows for j in sorted(reach[i])]

    def coefficients(self, span: Span) -> list[jax.Array]:
        return by_lanes(self._multiply_up, self._turns, *span[:3], wanted=span.wanted)

    def advance(self, span: Span, numbers: Sequence[jax.Array], row: Vectors) -> Vectors:
        matrix = dict(zip(self._entries, numbers))
        change, *stretches = numbers[len(self._entries) :]
        sums: dict[int, Number] = dict.fromkeys(self._rows, 0)
        for (i, j), number in matrix.items():
            if j >= 0 and (i, j) != (0, 0):
                sums[i] += per_row(number, row[i]) * per_row(row[j], row[i])
            elif j == -1 and self._coast:
                weights = [matrix[i, -1 - k] for k in range(len(stretches))]
                sums[i] += self._coast.total(row, weights, stretches)
        sums[0] += decayed(row[0], matrix[0, 0], change) if (0, 0) in matrix else row[0]
        return [as_array(sums.get(i, x)) for i, x in enumerate(row)]

    def _multiply_up(self, clock: Clock, times: list[jax.Array]) -> list[jax.Array]:
        start, stop = times
        dtype = self._idle.dtype
        coast = self._coast
        steps = stop - start
        zero = jnp.zeros_like(start, dtype)
        last = jnp.maximum(steps - 1, 0)

        def log_stretch(j: jax.Array) -> jax.Array:
            assert coast is not None
            scale = coast.quotient.root.scale
            value = scale.at(values_at(self._idle, [scale], start + j, clock.offsets))
            return -0.5 * (jnp.log(zero + value) + j.astype(dtype) * math.log(coast.fade))

        if coast:
            low = log_stretch(0 * last)
            high = log_stretch(jnp.minimum(last, coast.length - 1))
            middle = (low + high) / 2
            radius = (high - low) / 2
            inverse_radius = jnp.where(radius > 0, 1 / radius, 0)

        def step(j: jax.Array, carry: _Product) -> _Product:
            matrix, change, faded = carry
            at = jnp.minimum(j, last)
            values = values_at(self._idle, self._factors, start + at, clock.offsets)
            sums: dict[Term, dict[int, Number]] = {k: {k: x} for k, x in faded.items()}
            sums |= {i: {k: x for (row, k), x in matrix.items() if row == i} for i in self._rows}
            sums[0].setdefault(0, 1)
            if coast:
                stretch = log_stretch(at)
                weight = faded[coast.quotient.slot] * jnp.exp(stretch)
                weight = jnp.where(j < coast.length, weight, 0)
                position = jnp.clip((stretch - middle) * inverse_radius, -1, 1)
                moments = chebyshev(weight, position, coast.num_nodes)
                sums[coast.quotient] = {-1 - k: x for k, x in enumerate(moments)}
            new = dict.fromkeys(matrix, zero)
            for i, row in self._rows.items():
                for term, factor in row.items():
                    number = factor.at(values)
                    for k, x in sums[term].items():
                        new[i, k] += number * x
            change += jnp.where(j < steps, new.get((0, 0), zero), 0)
            new |= {(i, k): x + new[i, k] for (i, k), x in matrix.items() if i == 0}  # An update.
            new = {entry: jnp.where(j < steps, x, matrix[entry]) for entry, x in new.items()}
            return new, change, {k: x * self._fades[k] for k, x in faded.items()}

        identity = {(i, j): zero + (i == j) for i, j in self._entries}
        fresh = dict.fromkeys(self._fades, zero + 1)
        matrix, change, _ = lax.fori_loop(
            0 * steps.max(), steps.max(), step, (identity, zero, fresh)
        )
        if not coast:
            return [*(matrix[entry] for entry in self._entries), change]

        weights: dict[tuple[int, int], jax.Array] = {}
        for i in {i for i, j in self._entries if j < 0}:
            moments = [matrix[i, -1 - k] for k in range(coast.num_nodes)]
            weights |= {(i, -1 - k): x for k, x in enumerate(node_weights(moments))}
        return [
            *((matrix | weights)[x] for x in self._entries),
            change,
            *node_places(middle, radius, coast.num_nodes),
        ]


def node_weights(moments: _Arrays) -> list[jax.Array]:
    """From the Chebyshev moments of some weighted points, weights at the nodes in their place."""
    shares = np.cos(np.outer(_angles(len(moments)), np.arange(len(moments)))) * 2 / len(moments)
    shares[:, 0] /= 2
    terms = ([float(x) * moment for x, moment in zip(row, moments)] for row in shares)
    return [sum(rest, first) for first, *rest in terms]


def node_places(middle: jax.Array, radius: jax.Array, count: int) -> list[jax.Array]:
    """The nodes of a range of logarithms, as plain numbers."""
    return [jnp.exp(middle + radius * math.cos(angle)) for angle in _angles(count)]


def _angles(count: int) -> np.ndarray:
    return np.pi * (np.arange(count) + 0.5) / count


def chebyshev(weight: jax.Array, position: jax.Array, count: int) -> list[jax.Array]:
    """`weight` times each of the first Chebyshev polynomials of `position`."""
    terms = [weight, weight * position]
    twice = 2 * position
    while len(terms) < count:
        terms.append(twice * terms[-1] - terms[-2])
    return terms[:count]
