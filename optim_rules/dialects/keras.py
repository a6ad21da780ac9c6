"""`keras.optimizers` of Keras 3, on its TensorFlow backend.

Weight decay is decoupled in every optimizer. A sparse step is dense, and squares duplicates before
it sums them: build the gradient with `sum_duplicates=False` to get that.
"""

from typing import Annotated, Any

from optim_rules._rules.arguments import (
    BelowOne,
    Fraction,
    NonNegative,
    NonPositive,
    Positive,
    Refused,
)
from optim_rules._rules.rule import Duplicates
from optim_rules._step.factories import Optimizer, chain, dialect
from optim_rules.primitives import scale_by_adadelta, scale_by_rms, scale_by_rss
from optim_rules.primitives.adam import adam_moments
from optim_rules.primitives.clip import clipping
from optim_rules.primitives.decay import shrink_weights
from optim_rules.primitives.ftrl import follow_leader
from optim_rules.primitives.lion import sign_of_momentum
from optim_rules.primitives.momentum import momentum_if_any
from optim_rules.primitives.rate import negate, scale, scale_by_learning_rate

__all__ = ["adadelta", "adagrad", "adam", "adamw", "ftrl", "lion", "rmsprop", "sgd"]

Ema = Annotated[bool, Refused("Average the parameters with optax.incremental_update.")]
LossScale = Annotated[Any, Refused("Put optax.scale(1 / factor) in front, with optax.chain.")]
Accumulation = Annotated[Any, Refused("Use optax.MultiSteps, or sparse.accumulate.")]


@dialect("keras")
def rmsprop(
    learning_rate: NonNegative = 0.001,
    rho: Fraction = 0.9,
    momentum: Fraction = 0.0,
    epsilon: Positive = 1e-7,
    centered: bool = False,
    weight_decay: NonNegative | None = None,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    use_ema: Ema = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: LossScale = None,
    gradient_accumulation_steps: Accumulation = None,
    name: str | None = None,
) -> Optimizer:
    """`RMSprop`: epsilon is inside the root. A sparse step costs the table; see `sparse.jit`."""
    return chain(
        scale_by_rms(rho, epsilon, centered=centered),
        scale(learning_rate),
        momentum_if_any(momentum),
        negate(),
        shrink_weights(weight_decay, learning_rate),
        slot_names=dict(nu="velocity", mu="average_gradient", trace="momentum"),
        **_gradient_handling(clipnorm, clipvalue, global_clipnorm),
    )


@dialect("keras")
def adadelta(
    learning_rate: NonNegative = 0.001,
    rho: Fraction = 0.95,
    epsilon: NonNegative = 1e-7,
    weight_decay: NonNegative | None = None,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    use_ema: Ema = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: LossScale = None,
    gradient_accumulation_steps: Accumulation = None,
    name: str | None = None,
) -> Optimizer:
    """`Adadelta`. A sparse step costs the table; see `sparse.jit`."""
    return chain(
        scale_by_adadelta(rho, epsilon),
        scale_by_learning_rate(learning_rate),
        shrink_weights(weight_decay, learning_rate),
        slot_names=dict(e_g="accumulated_grad", e_x="accumulated_delta_var"),
        **_gradient_handling(clipnorm, clipvalue, global_clipnorm),
    )


@dialect("keras")
def sgd(
    learning_rate: NonNegative = 0.01,
    momentum: Fraction = 0.0,
    nesterov: bool = False,
    weight_decay: NonNegative | None = None,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    use_ema: Ema = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: LossScale = None,
    gradient_accumulation_steps: Accumulation = None,
    name: str | None = None,
) -> Optimizer:
    """`SGD`: the rate is inside the buffer.

    With momentum or weight decay a sparse step costs the table; see `sparse.jit`.
    """
    return chain(
        scale_by_learning_rate(learning_rate),
        momentum_if_any(momentum, nesterov),
        shrink_weights(weight_decay, learning_rate),
        slot_names=dict(trace="momentum"),
        **_gradient_handling(clipnorm, clipvalue, global_clipnorm),
    )


@dialect("keras")
def adagrad(
    learning_rate: NonNegative = 0.001,
    initial_accumulator_value: NonNegative = 0.1,
    epsilon: NonNegative = 1e-7,
    weight_decay: NonNegative | None = None,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    use_ema: Ema = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: LossScale = None,
    gradient_accumulation_steps: Accumulation = None,
    name: str | None = None,
) -> Optimizer:
    """`Adagrad`: epsilon is inside the root.

    With weight decay a sparse step costs the table; see `sparse.jit`.
    """
    return chain(
        scale_by_rss(initial_accumulator_value, epsilon),
        scale_by_learning_rate(learning_rate),
        shrink_weights(weight_decay, learning_rate),
        slot_names=dict(sum_of_squares="accumulator"),
        **_gradient_handling(clipnorm, clipvalue, global_clipnorm),
    )


@dialect("keras")
def adam(
    learning_rate: NonNegative = 0.001,
    beta_1: BelowOne = 0.9,
    beta_2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-7,
    amsgrad: bool = False,
    weight_decay: NonNegative | None = None,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    use_ema: Ema = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: LossScale = None,
    gradient_accumulation_steps: Accumulation = None,
    name: str | None = None,
) -> Optimizer:
    """`Adam`: epsilon is added before the bias correction.

    A sparse step costs the table; see `sparse.jit`.
    """
    return chain(
        adam_moments(beta_1, beta_2, epsilon, amsgrad=amsgrad, eps_before_correction=True),
        scale_by_learning_rate(learning_rate),
        shrink_weights(weight_decay, learning_rate),
        slot_names=dict(mu="momentum", nu="velocity", nu_max="velocity_hat"),
        **_gradient_handling(clipnorm, clipvalue, global_clipnorm),
    )


@dialect("keras")
def adamw(
    learning_rate: NonNegative = 0.001,
    weight_decay: NonNegative = 0.004,
    beta_1: BelowOne = 0.9,
    beta_2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-7,
    amsgrad: bool = False,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    use_ema: Ema = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: LossScale = None,
    gradient_accumulation_steps: Accumulation = None,
    name: str | None = None,
) -> Optimizer:
    """`AdamW`: `adam` with decay on. A sparse step costs the table; see `sparse.jit`."""
    clips = clipnorm, clipvalue, global_clipnorm
    return adam(learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, *clips)


@dialect("keras")
def ftrl(
    learning_rate: Positive = 0.001,
    learning_rate_power: NonPositive = -0.5,
    initial_accumulator_value: NonNegative = 0.1,
    l1_regularization_strength: NonNegative = 0.0,
    l2_regularization_strength: NonNegative = 0.0,
    l2_shrinkage_regularization_strength: NonNegative = 0.0,
    beta: NonNegative = 0.0,
    weight_decay: NonNegative | None = None,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    use_ema: Ema = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: LossScale = None,
    gradient_accumulation_steps: Accumulation = None,
    name: str | None = None,
) -> Optimizer:
    """`Ftrl`. A sparse step costs the table and zeroes rows never listed; see `sparse.jit`."""
    rule = follow_leader(
        learning_rate,
        learning_rate_power,
        initial_accumulator_value,
        l1_regularization_strength,
        l2_regularization_strength,
        l2_shrinkage_regularization_strength,
        beta,
        0.0 if weight_decay is None else weight_decay,
    )
    return chain(rule, **_gradient_handling(clipnorm, clipvalue, global_clipnorm))


@dialect("keras")
def lion(
    learning_rate: NonNegative = 0.001,
    beta_1: Fraction = 0.9,
    beta_2: Fraction = 0.99,
    weight_decay: NonNegative | None = None,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    use_ema: Ema = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: LossScale = None,
    gradient_accumulation_steps: Accumulation = None,
    name: str | None = None,
) -> Optimizer:
    """`Lion`. A sparse step costs the table; see `sparse.jit`."""
    return chain(
        sign_of_momentum(beta_1, beta_2),
        scale_by_learning_rate(learning_rate),
        shrink_weights(weight_decay, learning_rate),
        slot_names=dict(mu="momentum"),
        **_gradient_handling(clipnorm, clipvalue, global_clipnorm),
    )


def _gradient_handling(clipnorm: Any, clipvalue: Any, global_clipnorm: Any) -> dict[str, Any]:
    if sum(limit is not None for limit in (clipnorm, clipvalue, global_clipnorm)) > 1:
        raise ValueError("Only one of clipnorm, clipvalue and global_clipnorm can be set.")
    return dict(
        clip=clipping(clipvalue, clipnorm, global_clipnorm),
        # Keras's global clipping returns a dense gradient, with its duplicates summed.
        duplicates=Duplicates.SQUARED_FIRST if global_clipnorm is None else Duplicates.SUMMED,
        absent_rows_move=True,
    )
