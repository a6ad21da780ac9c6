"""A hyperparameter is a number, a scalar array or a schedule. These functions take any."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Hyperparameter: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]


def value_at(value: Any, count: jax.Array) -> Any:
    """Evaluates a schedule, at one count or at an array of them. Constants pass through."""
    if not callable(value):
        return value
    return jnp.vectorize(value)(count) if jnp.ndim(count) else value(count)


def derive(function: Callable[..., Any], *values: Any) -> Any:
    """A hyperparameter computed from others: a schedule if any of them is one."""
    if any(map(callable, values)):
        return lambda count: function(*(value_at(value, count) for value in values))
    return function(*values)


def is_on(value: Any) -> bool | jax.Array:
    """Whether an optional hyperparameter is other than zero: an array if only known at run time."""
    return callable(value) or (value is not None and value != 0)


def is_off(value: Any) -> bool:
    """Whether it is zero for good. An array never is, so injecting it keeps the state's shape."""
    return is_on(value) is False


def is_known(value: Any) -> bool:
    """Whether it is a constant whose value can be checked now."""
    return not callable(value) and not isinstance(value, jax.core.Tracer)
