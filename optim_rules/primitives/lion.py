"""Lion's scaling."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._rules.primitive import Primitive, Slot
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, single


def sign_of_momentum(b1: Any, b2: Any) -> Optimizer:
    """`sign(b1 * mu + (1 - b1) * g)`, after which `mu = b2 * mu + (1 - b2) * g`."""
    return single(Primitive(_step, dict(b1=b1, b2=b2), {"mu": Slot()}))


def _step(g: jax.Array, row: Row, b1: Any, b2: Any) -> jax.Array:
    blend = b1 * row.load(row.slots["mu"]) + (1 - b1) * g
    row.accumulate("mu", b2, (1 - b2) * g)
    return jnp.sign(blend) + 0 * g  # An infinite gradient shows.
