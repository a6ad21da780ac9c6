"""Momentum."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._rules.arguments import Fraction
from optim_rules._rules.hyperparameters import is_off
from optim_rules._rules.primitive import Primitive, Slot
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, factory, single


@factory
def trace(
    decay: Fraction,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    dampening: Fraction = 0.0,
) -> Optimizer:
    """Accumulates momentum.

        trace = decay * trace + g
        update = g + decay * trace if nesterov else trace

    Args:
        decay: the momentum.
        nesterov: looks one step ahead.
        accumulator_dtype: stores `trace` in this dtype.
        dampening: from the second step on, `trace` takes only `(1 - dampening) * g`.

    Examples:
        >>> tx = trace(0.5)
        >>> _, state = tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))
        >>> tx.update(jnp.array([1.0]), state)[0].tolist()
        [3.0]
    """
    values = dict(decay=decay, nesterov=nesterov, dampening=dampening)
    slots = {"trace": Slot(dtype=accumulator_dtype)}
    return single(Primitive(_step, values, slots))


def _step(g: jax.Array, row: Row, decay: Any, nesterov: Any, dampening: Any) -> jax.Array:
    taken = g if is_off(dampening) else jnp.where(row.count == 0, g, (1 - dampening) * g)
    buffer = row.accumulate("trace", decay, taken)
    if isinstance(nesterov, bool):
        return g + decay * buffer if nesterov else buffer
    # Caffe2 spells the flag 0 or 1, which inject_hyperparams turns into an array.
    return jnp.where(nesterov, g + decay * buffer, buffer)


def momentum_if_any(momentum: Any, nesterov: bool = False, **options: Any) -> Optimizer | None:
    """`trace`, or no stage and no slot at zero momentum."""
    return None if is_off(momentum) else trace(momentum, nesterov, **options)
