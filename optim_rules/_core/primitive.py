"""What a primitive declares: its arithmetic for one leaf, its slots, and its idle behaviour."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from optim_rules._core.arguments import Hyperparameter


@dataclasses.dataclass(frozen=True)
class Slot:
    """State that a primitive keeps for each parameter.

    Attributes:
        fade: the hyperparameter that multiplies the slot in a step whose gradient is zero, or
            None if such a step leaves it alone.
        dtype: how it is stored. None is the parameter's dtype, widened to at least 32 bits.
        real: it holds squared magnitudes, so it is real even for complex parameters.
        per_row: it holds one number a row.
    """

    fade: str | None
    initial: Hyperparameter = 0.0
    dtype: Any = None
    real: bool = False
    per_row: bool = False

    def shape(self, param_shape: tuple[int, ...]) -> tuple[int, ...]:
        return param_shape[:1] if self.per_row else param_shape


@dataclasses.dataclass(frozen=True)
class Coast:
    """The output of a primitive that keeps moving after the gradient stops.

    At the j-th idle step, j from 1, it is `weight * direction(slots, stretch)`, with the slots
    as they were before the first. `stretch` is one number a row that grows slowly with j, so
    `direction` needs evaluating at a few stretches only. All three take the hyperparameters.

    Attributes:
        terms: `(j, t)`, where t is the step's number from 1, to `(weight, log(stretch))`.
        direction: `(slots, stretch)` to rows.
        ratio: the factor by which the weights shrink from step to step.
    """

    terms: Callable[..., tuple[jax.Array, jax.Array]]
    direction: Callable[..., jax.Array]
    ratio: Callable[..., float]


@dataclasses.dataclass(frozen=True, eq=False)
class Primitive:
    """One stage of an optimizer.

    Attributes:
        step: `(gradient, row, **hyperparameters)` to the stage's output. The `Row` holds the
            values of the slots and the parameter.
        linear: `step` is linear in the gradient, the slots and the parameter.
        coast: None if the output is zero whenever the gradient and the parameter are.
        mask: if it skips some leaves, a prefix tree of booleans or a function from the parameters
            to one.
    """

    step: Callable[..., jax.Array]
    hyperparameters: Mapping[str, Any]
    slots: Mapping[str, Slot] = dataclasses.field(default_factory=dict)
    linear: bool = False
    reads_param: bool = False
    coast: Coast | None = None
    mask: Any = None
