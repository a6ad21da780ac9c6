"""The scalings of Adamax, NAdam and RAdam, as PyTorch has them."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._rules.numerics import bias, bounded_with_square, divide, divide_by_root
from optim_rules._rules.primitive import Primitive, Running, Slot
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, single

_MOMENTS = {"mu": Slot(), "nu": Slot(real=True)}


def adamax_moments(b1: Any, b2: Any, eps: Any) -> Optimizer:
    """Divides Adam's mean by `nu = max(b2 * nu, |g| + eps)`."""

    def step(g: jax.Array, row: Row, b1: Any, b2: Any, eps: Any) -> jax.Array:
        mu = row.accumulate("mu", b1, (1 - b1) * g)
        nu = row.update("nu", lambda old: jnp.maximum(b2 * old, jnp.abs(g) + eps))
        return divide(mu, nu, eps) * (1 / bias(b1, row.step_number))

    return single(Primitive(step, dict(b1=b1, b2=b2, eps=eps), _MOMENTS))


def nadam_moments(b1: Any, b2: Any, eps: Any, momentum_decay: Any) -> Optimizer:
    """Adam, looking one step ahead under a momentum that rises from `b1 / 2` (Dozat, 2016)."""

    def momentum(t: jax.Array, b1: Any, momentum_decay: Any, **_: Any) -> jax.Array:
        return b1 * (1 - 0.5 * 0.96 ** (t * momentum_decay))

    def step(
        g: jax.Array, row: Row, b2: Any, eps: Any, mu_product: Any, **values: Any
    ) -> jax.Array:
        t = row.step_number
        g, mu, nu = _moments(g, row, values["b1"], b2)
        now = momentum(t, **values)
        later = momentum(t + 1, **values)
        mean = g * ((1 - now) / (1 - mu_product)) + mu * (later / (1 - mu_product * later))
        return divide_by_root(mean, nu * (1 / bias(b2, t)), 0.0, eps)

    product = Running(1.0, lambda old, t, **values: old * momentum(t, **values))
    values = dict(b1=b1, b2=b2, eps=eps, momentum_decay=momentum_decay)
    return single(Primitive(step, values, _MOMENTS, running={"mu_product": product}))


def radam_moments(b1: Any, b2: Any, eps: Any) -> Optimizer:
    """Adam, rectified by how many squares `nu` has seen, and momentum until there are 5."""

    def step(g: jax.Array, row: Row, b1: Any, b2: Any, eps: Any) -> jax.Array:
        t = row.step_number
        g, mu, nu = _moments(g, row, b1, b2)
        limit = 2 / (1 - b2) - 1
        rate = -jnp.log1p(jnp.asarray(b2 - 1, t.dtype))
        # limit - 2 * t * b2**t / (1 - b2**t), which as written costs float32 four digits.
        length = 1 + 2 * (t * _gap(t * rate) - _gap(rate))
        enough = length > 5
        limit = jnp.maximum(jnp.asarray(limit, t.dtype), 5)
        length = jnp.maximum(length, 5)
        share = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        mean = mu * (1 / bias(b1, t))
        rectified = divide_by_root(mean * jnp.sqrt(share * bias(b2, t)), nu, 0.0, eps)
        return jnp.where(enough, rectified, mean)

    return single(Primitive(step, dict(b1=b1, b2=b2, eps=eps), _MOMENTS))


def _moments(g: jax.Array, row: Row, b1: Any, b2: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    g, squares = bounded_with_square(g, row)
    return g, row.accumulate("mu", b1, (1 - b1) * g), row.accumulate("nu", b2, (1 - b2) * squares)


def _gap(x: jax.Array) -> jax.Array:
    """1 / x - 1 / expm1(x), by its series where the two nearly cancel."""
    small = jnp.minimum(x, 0.1)
    large = jnp.maximum(x, 0.1)
    series = 1 / 2 - small / 12 + small**3 / 720 - small**5 / 30_240 + small**7 / 1_209_600
    return jnp.where(x < 0.1, series, 1 / large + jnp.exp(-large) / jnp.expm1(-large))
