"""Checking a factory's arguments against the ranges that their annotations give."""

import dataclasses
import functools
import inspect
import math
import reprlib
import typing
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._rules.hyperparameters import Hyperparameter


@dataclasses.dataclass(frozen=True)
class Range:
    """Checks a hyperparameter, and returns it as a float, a scalar array or a schedule."""

    text: str
    holds: Callable[[float], bool]

    def __call__(self, name: str, value: Any) -> Hyperparameter:
        if callable(value):
            return _checked_schedule(name, value)
        if not isinstance(value, int | float | np.generic | np.ndarray | jax.Array) or (
            isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "OSU"
        ):
            hint = "" if value is None or isinstance(value, str) else " Parameters go to init."
            raise TypeError(
                f"{name} must be a number in {self.text}, or a schedule; got "
                f"{reprlib.repr(value)}.{hint}"
            )
        _check_scalar(name, value)
        if isinstance(value, jax.Array) and value.dtype in (jnp.bfloat16, jnp.float16):
            raise TypeError(
                f"{name} has been rounded to {value.dtype}, which changes the rule (0.999 becomes "
                "1 in bfloat16). Pass float32; under optax.inject_hyperparams, set "
                "hyperparam_dtype=jnp.float32."
            )
        if not isinstance(value, jax.core.Tracer):
            number = np.asarray(value).item()
            if number.imag or not (math.isfinite(number.real) and self.holds(number.real)):
                raise ValueError(f"{name} must be in {self.text}, got {number}.")
            if not isinstance(value, jax.Array):
                return float(number.real)
        # inject_hyperparams gives its values the dtype of the parameters, even a complex one.
        return jnp.reshape(value, ()).real


@dataclasses.dataclass(frozen=True)
class Refused:
    """Marks a framework's argument that is accepted only when it is off."""

    instead: str

    def __call__(self, name: str, value: Any) -> Any:
        if value is not None and value is not False:
            raise ValueError(f"{name} is not supported. {self.instead}")
        return value


Finite = Annotated[Hyperparameter, Range("(-inf, inf)", lambda x: True)]
NonNegative = Annotated[Hyperparameter, Range("[0, inf)", lambda x: x >= 0)]
NonPositive = Annotated[Hyperparameter, Range("(-inf, 0]", lambda x: x <= 0)]
Positive = Annotated[Hyperparameter, Range("(0, inf)", lambda x: x > 0)]
Fraction = Annotated[Hyperparameter, Range("[0, 1]", lambda x: 0 <= x <= 1)]
BelowOne = Annotated[Hyperparameter, Range("[0, 1)", lambda x: 0 <= x < 1)]


def check_argument(name: str, annotation: Any, value: Any) -> Any:
    """Applies the `Range` or `Refused` that an annotation carries."""
    origin = typing.get_origin(annotation)
    members = typing.get_args(annotation)
    if origin is Annotated:
        return members[1](name, value)
    if origin is tuple:
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(members):
            raise TypeError(f"{name} must be a tuple of {len(members)} numbers, got {value!r}.")
        return tuple(check_argument(f"{name}[{i}]", m, value[i]) for i, m in enumerate(members))
    if type(None) in members and value is not None:
        return check_argument(name, members[0], value)
    if annotation is bool and not isinstance(value, jax.core.Tracer):
        if value not in (0, 1):
            raise TypeError(f"{name} must be True or False, got {value!r}.")
        return bool(value)
    return value


def _checked_schedule(name: str, schedule: Callable[..., Any]) -> Hyperparameter:
    try:
        inspect.signature(schedule).bind(0)
    except TypeError:
        raise TypeError(
            f"{name} is a function that does not take the step count, so under jit its value "
            "would freeze. Pass a schedule, `lambda count: ...`, or change it between steps with "
            "optax.inject_hyperparams."
        ) from None
    except ValueError:  # Built-in callables have no signature.
        pass

    @functools.wraps(schedule, updated=())
    def scalar_schedule(count: jax.Array) -> jax.Array:
        value = jnp.asarray(schedule(count))
        _check_scalar(f"The value of the schedule {name}", value)
        return value.reshape(())

    return scalar_schedule


def _check_scalar(name: str, value: Any) -> None:
    if np.size(value) != 1:
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}.")
