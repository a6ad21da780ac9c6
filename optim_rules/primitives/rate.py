"""The learning rate."""

from typing import Any

import jax

from optim_rules._rules.arguments import Finite
from optim_rules._rules.hyperparameters import is_off, value_at
from optim_rules._rules.primitive import Primitive
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, chain, factory, single


@factory
def scale_by_learning_rate(
    learning_rate: Finite | None = None, *, flip_sign: bool = True
) -> Optimizer:
    """Multiplies by minus the rate, or by the rate if not `flip_sign`. None changes nothing.

    Examples:
        >>> tx = scale_by_learning_rate(lambda count: 0.5 / (count + 1))
        >>> tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [-2.0]
    """

    def step(g: jax.Array, row: Row, learning_rate: Any) -> jax.Array:
        return (-learning_rate if flip_sign else learning_rate) * g

    if learning_rate is None:
        return chain()
    return single(Primitive(step, dict(learning_rate=learning_rate)))


def scale(factor: Any) -> Optimizer:
    return scale_by_learning_rate(factor, flip_sign=False)


def negate() -> Optimizer:
    return scale_by_learning_rate(1.0)


def inverse_time(rate: Any, decay: Any) -> Any:
    """The schedule `rate / (1 + decay * count)`."""
    if is_off(decay):
        return rate
    return lambda count: value_at(rate, count) / (1 + value_at(decay, count) * count.astype(float))


def slow_down(decay: Any) -> Optimizer | None:
    """Divides by `1 + decay * count`, with the parameter's own count if it has one."""

    def step(g: jax.Array, row: Row, decay: Any) -> jax.Array:
        return g * (1 / (1 + decay * (row.step_number - 1)))

    return None if is_off(decay) else single(Primitive(step, dict(decay=decay)))
