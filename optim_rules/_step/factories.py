"""Building optimizers: from a primitive, by chaining, and as factories with checked arguments."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import jax
import optax

from optim_rules._rules.arguments import check_argument
from optim_rules._rules.primitive import Primitive
from optim_rules._rules.rule import Naming, Reading, Rule
from optim_rules._rules.state import init_state
from optim_rules._step.rule_update import RuleUpdate
from optim_rules._step.update import rule_of

P = ParamSpec("P")


class Optimizer(optax.GradientTransformationExtraArgs):
    """An `(init, update)` pair whose `update` holds its rule."""

    __slots__ = ()

    @property
    def rule(self) -> Rule:
        return self.update.rule


def optimizer(rule: Rule) -> Optimizer:
    return Optimizer(functools.partial(init_state, rule), RuleUpdate(rule))


def count_per_parameter(tx: optax.GradientTransformation) -> Optimizer:
    """Gives each parameter its own step count, which stands still while its gradient is None.

    Bias corrections then follow that count, as in PyTorch. Schedules still follow the shared one.

    Args:
        tx: one of this library's optimizers or dialects.

    Examples:
        >>> tx, p = count_per_parameter(dialects.pytorch.adam(lr=0.5)), {"w": jnp.zeros(1)}
        >>> _, state = tx.update({"w": None}, tx.init(p))
        >>> round(tx.update({"w": jnp.ones(1)}, state)[0]["w"].item(), 4)
        -0.5
    """
    rule = rule_of(tx)
    if rule is None:
        raise TypeError("count_per_parameter takes one of our optimizers, inside any wrapper.")
    return _renamed(rule, steps=True)


def _renamed(rule: Rule, /, **changes: Any) -> Optimizer:
    return optimizer(dataclasses.replace(rule, naming=dataclasses.replace(rule.naming, **changes)))


def single(primitive: Primitive) -> Optimizer:
    return optimizer(Rule((primitive,)))


def chain(
    *parts: Optimizer | None,
    slot_names: Mapping[str, str] | None = None,
    inert_slots: tuple[str, ...] = (),
    **reading: Any,
) -> Optimizer:
    """Joins primitives, skipping None, under one state. See `Naming` and `Reading`."""
    primitives = tuple(p for part in parts if part is not None for p in part.rule.primitives)
    naming = Naming("", slot_names or {}, inert_slots)
    return optimizer(Rule(primitives, naming, Reading(**reading)))


def dialect(name: str) -> Callable[[Callable[P, Optimizer]], Callable[P, Optimizer]]:
    """`factory` for a dialect. Its name is part of the saved state."""
    return functools.partial(factory, prefix=f"{name}.")


def factory(function: Callable[P, Optimizer], prefix: str = "") -> Callable[P, Optimizer]:
    """Checks a factory's arguments against their annotations, and names its rule after it."""
    signature = inspect.signature(function)
    name = prefix + function.__name__

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Optimizer:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            accepted = ", ".join(signature.parameters)
            raise TypeError(
                f"{name}: {error}. Its arguments are {accepted}. Parameters go to init."
            ) from None
        bound.apply_defaults()
        for key, value in bound.arguments.items():
            bound.arguments[key] = check_argument(key, signature.parameters[key].annotation, value)
        with jax.numpy_dtype_promotion("standard"):
            rule = function(*bound.args, **bound.kwargs).rule
        return _renamed(rule, rule=name)

    return checked
