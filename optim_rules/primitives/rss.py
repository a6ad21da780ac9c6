"""Adagrad's scaling."""

from typing import Any

import jax

from optim_rules._backends.movement import per_row
from optim_rules._rules.arguments import Fraction, NonNegative
from optim_rules._rules.numerics import bounded_with_square, divide_by_root, place_epsilon
from optim_rules._rules.primitive import Primitive, Slot
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, factory, single


@factory
def scale_by_rss(
    initial_accumulator_value: NonNegative = 0.1,
    eps: NonNegative = 1e-7,
    *,
    eps_in_sqrt: bool = True,
    decay: Fraction = 1.0,
    rowwise: bool = False,
) -> Optimizer:
    """Divides by the root of the sum of all squared gradients.

        sum_of_squares = decay * sum_of_squares + g**2
        update = g / sqrt(sum_of_squares + eps)

    Args:
        initial_accumulator_value: the first value of `sum_of_squares`.
        eps: keeps the denominator from zero.
        eps_in_sqrt: False divides by `sqrt(sum_of_squares) + eps`.
        decay: below 1, old gradients are forgotten.
        rowwise: keeps one sum a row, of the row's mean of `g**2`.

    Examples:
        >>> tx = scale_by_rss(initial_accumulator_value=12.0, eps=0.0)
        >>> tx.update(jnp.array([2.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [0.5]
    """

    def step(g: jax.Array, row: Row, decay: Any, eps: Any) -> jax.Array:
        g, squares = bounded_with_square(g, row)
        if rowwise:
            squares = squares.mean(axis=tuple(range(1, g.ndim)))
        total = per_row(row.accumulate("sum_of_squares", decay, squares), g)
        return divide_by_root(g, total, *place_epsilon(eps, eps_in_sqrt))

    slot = Slot(initial_accumulator_value, real=True, per_row=rowwise)
    return single(Primitive(step, dict(decay=decay, eps=eps), {"sum_of_squares": slot}))
