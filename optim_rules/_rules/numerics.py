"""Squares, roots and quotients that never turn finite input into NaN, and never hide one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._rules.row import Row, working_dtype


def bounded_with_square(g: jax.Array, row: Row) -> tuple[jax.Array, jax.Array]:
    """Returns g, limited so that its square is finite (to 2^60 in float32), and that square.

    An adaptive rule does not depend on the scale of so large a gradient, so its step is kept.
    """
    limit = 2.0 ** (jnp.finfo(g.dtype).maxexp // 2 - 4)
    bound = np.array(limit, jnp.finfo(g.dtype).dtype)
    if jnp.iscomplexobj(g):
        bounded = lax.complex(jnp.clip(g.real, -bound, bound), jnp.clip(g.imag, -bound, bound))
    else:
        bounded = lax.clamp(-bound, g, bound)
    given = row.squares
    squares = square(bounded) if given is None else jnp.minimum(row.load(given), limit**2)
    return bounded, squares + (0 * g).real  # An infinite gradient becomes NaN, not finite.


def square(x: jax.Array) -> jax.Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def wide_square(x: jax.Array) -> jax.Array:
    return square(x.astype(working_dtype(x.dtype)))


def root(x: jax.Array) -> jax.Array:
    """The square root, with slope 0 at 0 so that gradients through an update stay finite.

    Both selections are between equal values, so they cost nothing unless they are differentiated.
    """
    is_positive = x > 0
    y = jnp.sqrt(lax.select(is_positive, x, lax.stop_gradient(x)))
    return lax.select(is_positive, y, lax.stop_gradient(y))


def divide(numerator: Any, denominator: jax.Array, *floors: Any) -> jax.Array:
    """The quotient, or 0 where the denominator is 0.

    The guard is left out if one of `floors`, epsilons in the denominator, is known to be safe.
    """
    if any(isinstance(floor, float) and floor > 1e-18 for floor in floors):
        return numerator / denominator
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def divide_by_root(x: jax.Array, squares: jax.Array, inside: Any, outside: Any) -> jax.Array:
    """x / (sqrt(squares + inside) + outside)."""
    if isinstance(outside, float) and outside == 0 and isinstance(inside, float) and inside > 1e-18:
        return x * lax.rsqrt(squares + inside)
    return divide(x, root(squares + inside) + outside, inside, outside)


def place_epsilon(eps: Any, in_sqrt: Any) -> tuple[Any, Any]:
    """Splits epsilon into its parts inside and outside the root. The flag may be traced."""
    if isinstance(in_sqrt, bool):
        return (eps, 0.0) if in_sqrt else (0.0, eps)
    return eps * in_sqrt, eps * (1 - in_sqrt)


def bias(decay: Any, t: jax.Array) -> jax.Array:
    """1 - decay**t without cancellation, which costs float32 two digits at 0.999."""
    if isinstance(decay, float) and decay:
        return -jnp.expm1(t * math.log(decay))
    return 1 - decay**t
