"""Rounding rows to 16 bits at random, so that on average nothing is lost."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from optim_rules._backends.movement import per_row
from optim_rules._rows.hashing import mixed

_EXPONENT = np.uint32(0x7F800000)


@jax.numpy_dtype_promotion("standard")
def rounded_at_random(x: jax.Array, dtype: DTypeLike, ids: jax.Array, seed: jax.Array) -> jax.Array:
    """Takes each float32 to one of its two neighbours, the nearer one with the greater chance.

    The draw follows from the seed, the row's id and the column. It is plain arithmetic, so a kernel
    can do it, and each back end gives the same.
    """
    row = 1, *x.shape[ids.ndim :]
    columns = jnp.arange(math.prod(row), dtype=np.uint32).reshape((1,) * ids.ndim + row[1:])
    bits = mixed(per_row(mixed(ids.astype(np.uint32) + mixed(seed)), x) + columns)
    draw = (bits >> np.uint32(8)).astype(np.int32).astype(np.float32) * 2.0**-24

    # The neighbours are the multiples of `spacing`, a power of two, so nothing here is rounded.
    power = lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint32) & _EXPONENT, x.dtype)
    limits = jnp.finfo(dtype)
    finest = max(float(limits.smallest_subnormal), float(jnp.finfo(x.dtype).tiny))
    spacing = jnp.maximum(power * float(limits.eps), finest)
    units = x / spacing
    below = jnp.floor(units)
    chosen = jnp.where(draw < units - below, below + 1, below) * spacing
    return jnp.where(jnp.isfinite(x), chosen, x).astype(dtype)
