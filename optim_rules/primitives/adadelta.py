"""Adadelta's scaling."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._rules.arguments import Fraction, NonNegative
from optim_rules._rules.numerics import bounded_with_square, divide, root
from optim_rules._rules.primitive import Primitive, Slot
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, factory, single


@factory
def scale_by_adadelta(rho: Fraction = 0.9, eps: NonNegative = 1e-6) -> Optimizer:
    """Scales by the ratio of recent updates to recent gradients.

        e_g = rho * e_g + (1 - rho) * g**2
        update = g * sqrt(e_x + eps) / sqrt(e_g + eps)
        e_x = rho * e_x + (1 - rho) * update**2

    Examples:
        >>> tx = scale_by_adadelta(rho=0.25, eps=1.0)
        >>> tx.update(jnp.array([2.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [1.0]
    """
    slots = {"e_g": Slot(real=True), "e_x": Slot(real=True)}
    return single(Primitive(_step, dict(rho=rho, eps=eps), slots))


def _step(g: jax.Array, row: Row, rho: Any, eps: Any) -> jax.Array:
    g, squares = bounded_with_square(g, row)
    fresh = (1 - rho) * squares
    scale = row.accumulate("e_g", rho, fresh) + eps
    old = row.load(jnp.asarray(row.slots["e_x"]))
    e_x = row.update("e_x", lambda old: rho * old + (old + eps) * divide(fresh, scale, eps))
    # The same update, solved for the new e_x. With no old slot in it, XLA writes all three arrays
    # in place and needs no scratch.
    below = rho * scale + fresh
    ratio = divide(e_x + rho * eps, below, rho * eps)
    if not (isinstance(rho, float) and rho > 0):  # At 0, the new e_x may have lost the old one.
        ratio = jnp.where(below == 0, divide(old + eps, scale, eps), ratio)
    return g * root(ratio)
