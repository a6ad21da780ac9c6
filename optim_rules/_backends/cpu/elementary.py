"""Exponentials and logarithms from basic operations, since the C library's take one lane a call.

They are good to a few units in the last place.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_LN2_HIGH = 0.693359375  # So short that its multiples are exact.
_LN2_LOW = -2.121944400546905827679e-4


def exp(x: jax.Array) -> jax.Array:
    twos, rest = _reduce(x)
    half = lax.floor(twos * 0.5)  # In two steps, so that overflow and underflow come out right.
    return (1 + rest) * _power_of_two(half) * _power_of_two(twos - half)


def expm1(x: jax.Array) -> jax.Array:
    twos, rest = _reduce(x)
    return lax.select(twos == 0, rest, exp(x) - 1)


def log(x: jax.Array) -> jax.Array:
    info = jnp.finfo(x.dtype)
    bits = _bits(x)
    twos = (bits - _bits(jnp.full_like(x, math.sqrt(0.5)))) >> info.nmant
    near_one = lax.bitcast_convert_type(bits - (twos << info.nmant), x.dtype)
    s = (near_one - 1) / (near_one + 1)
    scale = twos.astype(x.dtype)
    series = s * _polynomial(s * s, [2 / k for k in range(1, info.nmant // 2 + 1, 2)])
    usual = series + scale * _LN2_LOW + scale * _LN2_HIGH
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return lax.select((x > 0) & (x < jnp.inf), usual, special)


def log1p(x: jax.Array) -> jax.Array:
    rounded = 1 + x
    return lax.select((rounded == 1) | (x == jnp.inf), x, log(rounded) * (x / (rounded - 1)))


def _reduce(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An integer n and a small r such that exp(x) = 2**n * (1 + r)."""
    info = jnp.finfo(x.dtype)
    x = jnp.clip(x, -info.maxexp, info.maxexp)
    twos = lax.floor(x * (1 / math.log(2)) + 0.5)
    x = x - twos * _LN2_HIGH - twos * _LN2_LOW
    return twos, x * _polynomial(x, [1 / math.factorial(k) for k in range(1, info.nmant // 5 + 4)])


def _power_of_two(n: jax.Array) -> jax.Array:
    info = jnp.finfo(n.dtype)
    biased = n + float(2**info.nmant + info.maxexp - 1)  # Its lowest bits are now the exponent.
    return lax.bitcast_convert_type(_bits(biased) << info.nmant, n.dtype)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def _polynomial(x: jax.Array, coefficients: Sequence[Any]) -> Any:
    return functools.reduce(lambda total, term: total * x + term, reversed(coefficients))


FUNCTIONS: dict[str, Callable[..., jax.Array]] = dict(exp=exp, expm1=expm1, log=log, log1p=log1p)
