"""Follow the regularized leader (McMahan et al., 2013)."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._rules.numerics import bounded_with_square, divide, root
from optim_rules._rules.primitive import Primitive, Slot
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, single


def follow_leader(
    rate: Any,
    power: Any,
    initial: Any,
    l1: Any,
    l2: Any,
    shrinkage: Any,
    beta: Any,
    decay: Any = 0.0,
) -> Optimizer:
    """The whole rule, which works out the parameter itself. `decay` shrinks the old one first."""
    values = dict(rate=rate, power=power, l1=l1, l2=l2, shrinkage=shrinkage, beta=beta, decay=decay)
    slots = {"accumulator": Slot(initial, real=True), "linear": Slot()}
    return single(Primitive(_step, values, slots, reads_param=True))


def _step(
    g: jax.Array,
    row: Row,
    rate: Any,
    power: Any,
    l1: Any,
    l2: Any,
    shrinkage: Any,
    beta: Any,
    decay: Any,
) -> jax.Array:
    g, squares = bounded_with_square(g, row)
    param = row.param * (1 - rate * decay)
    old = row.load(row.slots["accumulator"])
    new = row.accumulate("accumulator", 1.0, squares)
    if isinstance(power, float) and power == -0.5:
        scale = root(new)
        growth = divide(squares, scale + root(old))  # Their difference, without cancellation.
    else:
        scale = new**-power
        growth = jnp.where((squares == 0) | (new == old), 0, scale - old**-power)
    linear = row.accumulate("linear", 1.0, g + 2 * shrinkage * param - growth / rate * param)
    # Within l1 the numerator is 0, and adding this update leaves exactly 0.
    return divide(jnp.clip(linear, -l1, l1) - linear, (scale + beta) / rate + 2 * l2) - row.param
