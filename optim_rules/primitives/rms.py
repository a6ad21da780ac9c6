"""RMSProp's scaling."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._rules.arguments import Fraction, NonNegative
from optim_rules._rules.numerics import (
    bounded_with_square,
    divide,
    divide_by_root,
    place_epsilon,
    square,
)
from optim_rules._rules.primitive import Primitive, Slot
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, factory, single


@factory
def scale_by_rms(
    decay: Fraction = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    *,
    centered: bool = False,
) -> Optimizer:
    """Divides by the root of a moving average of squared gradients.

        nu = decay * nu + (1 - decay) * g**2
        update = g / sqrt(nu + eps)

    Args:
        decay: the weight of the old average.
        eps: keeps the denominator from zero.
        initial_scale: the first value of `nu`.
        eps_in_sqrt: False divides by `sqrt(nu) + eps`.
        bias_correction: divides the averages by `1 - decay**t`.
        centered: also keeps the average gradient `mu`, and uses `max(nu - mu**2, 0)` for `nu`.

    Examples:
        >>> tx = scale_by_rms(decay=0.75, eps=0.0)
        >>> tx.update(jnp.array([3.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [2.0]
    """

    def step(g: jax.Array, row: Row, decay: Any, eps: Any, eps_in_sqrt: Any) -> jax.Array:
        def corrected(average: jax.Array) -> jax.Array:
            return divide(average, 1 - decay**row.step_number) if bias_correction else average

        g, squares = bounded_with_square(g, row)
        nu = corrected(row.accumulate("nu", decay, (1 - decay) * squares))
        if centered:
            mu = corrected(row.accumulate("mu", decay, (1 - decay) * g))
            nu = jnp.maximum(nu - square(mu), 0)
        return divide_by_root(g, nu, *place_epsilon(eps, eps_in_sqrt))

    slots = {"nu": Slot(initial=initial_scale, real=True)}
    if centered:
        slots["mu"] = Slot()
    return single(Primitive(step, dict(decay=decay, eps=eps, eps_in_sqrt=eps_in_sqrt), slots))
