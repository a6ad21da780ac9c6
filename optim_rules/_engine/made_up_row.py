"""Seeing at run time whether a scalar has made all absent rows NaN, by stepping a made-up one.

That row may lie outside the rule's domain, as under `sqrt(1 - x)`, where no real row does. So what
becomes of it counts only if some scalar is to blame.
"""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._program.graph import Node, Values, dependents, evaluate, ordered

_ELEMENT = 2.0**-10  # It is inside a unit ball, and as a second moment it exceeds its own square.
_DIVISOR = dict(div=1, integer_pow=0, log=0, pow=0, rsqrt=0)  # The operand that may not be 0.


def made_up_row(members: Collection[Node], inflows: Collection[Node]) -> Values:
    # XLA takes some quotients of a zero that it can see for 0.
    zero = lax.optimization_barrier(np.float32(0))
    row = {x: jnp.full(x.shape, zero.astype(x.dtype)) for x in inflows}
    return row | {x: jnp.full(x.shape, _ELEMENT if x.is_float else 1, x.dtype) for x in members}


def has_scalar_to_blame(outputs: Sequence[Node], row: Collection[Node], known: Values) -> jax.Array:
    """Whether a row's arithmetic takes a value that is not finite, or a zero that may divide."""
    nodes = ordered(outputs, lambda x: x not in known)
    by_row = dependents(nodes, row)
    arithmetic = [x for x in nodes if x in by_row]
    divisors = (x.operands[_DIVISOR[x.op]] for x in arithmetic if x.op in _DIVISOR)
    behind_divisors = set(ordered(divisors, by_row.__contains__))
    operands = dict.fromkeys(y for x in arithmetic for y in x.operands)
    scalars = [x for x in operands if x not in by_row and jnp.issubdtype(x.dtype, jnp.number)]
    is_bad = jnp.bool_(False)
    for scalar, value in zip(scalars, evaluate(scalars, known)):
        is_bad |= ~jnp.isfinite(value).all()
        if scalar in behind_divisors:
            is_bad |= jnp.any(value == 0)
    return is_bad
