"""Scrambling integers. Saved id maps depend on these very numbers."""

import jax
import numpy as np


def mixed(x: jax.Array) -> jax.Array:
    """MurmurHash3's last step: a one-to-one map of uint32, in which each bit changes all."""
    x = (x ^ x >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    return x ^ x >> np.uint32(16)
