"""Adam's scaling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._rules.arguments import BelowOne, NonNegative
from optim_rules._rules.numerics import bias, bounded_with_square, divide_by_root
from optim_rules._rules.primitive import Primitive, Slot
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, factory, single


@factory
def scale_by_adam(
    b1: BelowOne = 0.9,
    b2: BelowOne = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Optimizer:
    """Divides a moving average of the gradients by the root of one of their squares.

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        update = mu / (1 - b1**t) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    Args:
        b1: the weight of the old `mu`.
        b2: the weight of the old `nu`.
        eps: added outside the root.
        eps_root: added inside the root.
        mu_dtype: stores `mu` in this dtype.
        nesterov: looks one step ahead in `mu`, as NAdam does.

    Examples:
        >>> tx = scale_by_adam(b1=0.5, b2=0.75, eps=1.0)
        >>> tx.update(jnp.array([3.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [0.75]
    """
    return adam_moments(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, bias=_optax_bias)


def _optax_bias(decay: Any, t: jax.Array) -> jax.Array:
    return 1 - decay**t


def adam_moments(
    b1: Any,
    b2: Any,
    eps: Any,
    eps_root: Any = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
    eps_before_correction: bool = False,
    bias: Callable[[Any, jax.Array], jax.Array] = bias,
) -> Optimizer:
    """`scale_by_adam`, with the variations that dialects need.

    Args:
        amsgrad: divides by `nu_max`, the running maximum of `nu`.
        eps_before_correction: divides by `(sqrt(nu + eps_root) + eps) / sqrt(1 - b2**t)`.
    """

    def step(g: jax.Array, row: Row, b1: Any, b2: Any, eps: Any, eps_root: Any) -> jax.Array:
        t = row.step_number
        g, squares = bounded_with_square(g, row)
        mu = row.accumulate("mu", b1, (1 - b1) * g)
        nu = row.accumulate("nu", b2, (1 - b2) * squares)
        if amsgrad:
            nu = row.update("nu_max", lambda old: jnp.maximum(old, nu))
        # Corrections multiply: a division for each element would be slower.
        mean = mu * (b1 / bias(b1, t + 1) if nesterov else 1 / bias(b1, t))
        if nesterov:
            mean += g * ((1 - b1) / bias(b1, t))
        if eps_before_correction:
            return divide_by_root(mean * jnp.sqrt(bias(b2, t)), nu, eps_root, eps)
        return divide_by_root(mean, nu * (1 / bias(b2, t)), eps_root, eps)

    slots = {"mu": Slot(dtype=mu_dtype), "nu": Slot(real=True)}
    if amsgrad:
        slots["nu_max"] = Slot(real=True)
    return single(Primitive(step, dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root), slots))
