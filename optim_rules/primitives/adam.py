"""Adam's scaling."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._core.arguments import BelowOne, NonNegative, is_off
from optim_rules._core.primitive import Coast, Primitive, Slot
from optim_rules._core.row import Row
from optim_rules._engine.optimizer import Optimizer, factory, single
from optim_rules.primitives._numerics import bounded_with_square, divide, divide_by_root, root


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


def _precise_bias(decay: Any, t: jax.Array) -> jax.Array:
    """1 - decay**t without cancellation, which costs float32 two digits at 0.999."""
    if isinstance(decay, float) and decay:
        return -jnp.expm1(t * math.log(decay))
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
    bias: Callable[[Any, jax.Array], jax.Array] = _precise_bias,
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
        mean = mu * mean_weight(b1, t, bias)
        if nesterov:
            mean += g * ((1 - b1) / bias(b1, t))
        if eps_before_correction:
            return divide_by_root(mean * jnp.sqrt(bias(b2, t)), nu, eps_root, eps)
        return divide_by_root(mean, nu * (1 / bias(b2, t)), eps_root, eps)

    def mean_weight(b1: Any, t: jax.Array, bias: Any) -> jax.Array:
        return b1 / bias(b1, t + 1) if nesterov else 1 / bias(b1, t)

    # While idle, mu and nu shrink by known factors. Dividing through by that of sqrt(nu) leaves
    # the old slots under a stretched epsilon.
    def terms(j: jax.Array, t: jax.Array, b1: float, b2: float, **_: Any) -> tuple[Any, Any]:
        fading = j * (0.0 if amsgrad else -0.5 * math.log(b2))
        correction = 0.5 * jnp.log(_precise_bias(b2, t))  # On CPU, a power is many times slower.
        weight = mean_weight(b1, t, _precise_bias) * jnp.exp(j * math.log(b1) + fading + correction)
        return weight, fading + (0 if eps_before_correction else correction)

    def direction(slots: Any, stretch: jax.Array, eps: float, eps_root: float, **_: Any) -> Any:
        nu = slots["nu_max" if amsgrad else "nu"]
        inside, outside = eps_root and eps_root * stretch**2, eps and eps * stretch
        return divide(slots["mu"], root(nu + inside) + outside, eps, eps_root)

    def ratio(b1: float, b2: float, **_: Any) -> float:
        return b1 if amsgrad else b1 / math.sqrt(b2) if b2 else math.inf

    slots = {"mu": Slot(fade="b1", dtype=mu_dtype), "nu": Slot(fade="b2", real=True)}
    if amsgrad:
        slots["nu_max"] = Slot(fade=None, real=True)
    coast = None if is_off(b1) else Coast(terms, direction, ratio)
    return single(
        Primitive(step, dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root), slots, coast=coast)
    )
