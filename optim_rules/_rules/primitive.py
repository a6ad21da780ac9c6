"""What a primitive declares: its arithmetic for one row, and its slots."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from optim_rules._rules.hyperparameters import Hyperparameter

# What saved state calls a mask's flags, and the step counts of single parameters.
ROW_MASK = "row_mask"
STEP = "step"


@dataclasses.dataclass(frozen=True)
class Slot:
    """State that a primitive keeps for each parameter.

    Attributes:
        dtype: how it is stored. None is the parameter's dtype, widened to at least 32 bits.
        real: it holds squared magnitudes, so it is real even for complex parameters.
        per_row: it holds one number a row.
    """

    initial: Hyperparameter = 0.0
    dtype: Any = None
    real: bool = False
    per_row: bool = False

    def shape(self, param_shape: tuple[int, ...]) -> tuple[int, ...]:
        return param_shape[:1] if self.per_row else param_shape


@dataclasses.dataclass(frozen=True)
class Running:
    """One number that a primitive keeps for each parameter, whatever rows a gradient lists.

    Attributes:
        advance: `(old, t, **hyperparameters)` to the new number, which `step` gets by its name.
    """

    initial: float
    advance: Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Primitive:
    """One stage of an optimizer.

    Attributes:
        step: `(gradient, row, **hyperparameters)` to the stage's output. The `Row` holds the
            values of the slots and the parameter.
        mask: if it skips some leaves, a prefix tree of flags or a function from the parameters to
            one. Where a leaf has a flag for each row, the `Row` has them as the slot `ROW_MASK`.
    """

    step: Callable[..., jax.Array]
    hyperparameters: Mapping[str, Any]
    slots: Mapping[str, Slot] = dataclasses.field(default_factory=dict)
    reads_param: bool = False
    mask: Any = None
    running: Mapping[str, Running] = dataclasses.field(default_factory=dict)
