"""Momentum."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._rules.arguments import Fraction
from optim_rules._rules.hyperparameters import derive, is_known, is_off
from optim_rules._rules.primitive import Primitive, Slot
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, factory, single

# The state has no flag for a buffer that PyTorch has not made yet, and whose first gradient will
# not be dampened. Such a buffer holds this number, which adds nothing to any other.
_NO_BUFFER = 2.0**-126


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
    buffer = row.accumulate("trace", decay, _dampened(g, row, dampening))
    if isinstance(nesterov, bool):
        return g + decay * buffer if nesterov else buffer
    # Caffe2 spells the flag 0 or 1, which inject_hyperparams turns into an array.
    return jnp.where(nesterov, g + decay * buffer, buffer)


def _dampened(g: jax.Array, row: Row, dampening: Any) -> jax.Array:
    return g if is_off(dampening) else jnp.where(row.count == 0, g, (1 - dampening) * g)


def momentum_if_any(momentum: Any, nesterov: bool = False) -> Optimizer | None:
    """`trace`, or no stage and no slot at zero momentum."""
    return None if is_off(momentum) else trace(momentum, nesterov)


def momentum_while_on(
    momentum: Any, nesterov: bool = False, dampening: Any = 0.0
) -> Optimizer | None:
    """`trace` as in PyTorch, where a step at zero momentum neither reads nor writes the buffer."""
    if isinstance(momentum, float):
        return trace(momentum, nesterov, dampening=dampening) if momentum else None
    starts_off = derive(lambda m, d: (m == 0) & (d != 0), momentum, dampening)
    is_plain = is_off(dampening) or _starts_on(momentum)

    def step(g: jax.Array, row: Row, decay: Any, dampening: Any) -> jax.Array:
        old = row.load(jnp.asarray(row.slots["trace"]))
        taken = _dampened(g, row, dampening)
        if not is_plain:
            taken = jnp.where(old == _NO_BUFFER, g, taken)
        buffer = decay * old + taken
        row.update("trace", lambda old: jnp.where(decay == 0, old, buffer))
        return g + decay * buffer if nesterov else buffer

    initial = 0.0 if is_plain else derive(lambda off: jnp.where(off, _NO_BUFFER, 0), starts_off)
    if not is_off(dampening):
        dampening = derive(lambda m, d: d * (m != 0), momentum, dampening)
    values = dict(decay=momentum, dampening=dampening)
    return single(Primitive(step, values, {"trace": Slot(initial)}))


def _starts_on(momentum: Any) -> bool:
    """Whether it is a schedule that is known not to start at 0."""
    if not callable(momentum):
        return False
    with jax.ensure_compile_time_eval():
        first = momentum(jnp.int32(0))
        return is_known(first) and bool(first != 0)
