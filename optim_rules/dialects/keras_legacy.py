"""`tf_keras.optimizers.legacy`, the optimizers of `tf.keras` before TensorFlow 2.11.

`lr` overrides `learning_rate`, `decay` divides it by `1 + decay * count`, and an epsilon of 0 or
None means 1e-7.
"""

from typing import Annotated, Any

from optim_rules._rules.arguments import BelowOne, Fraction, NonNegative, Positive, Refused
from optim_rules._rules.hyperparameters import derive, is_on
from optim_rules._step.factories import Optimizer, chain, dialect
from optim_rules.primitives import scale_by_adadelta, scale_by_rms, scale_by_rss
from optim_rules.primitives.adam import adam_moments
from optim_rules.primitives.clip import Clip, clipping
from optim_rules.primitives.momentum import momentum_if_any
from optim_rules.primitives.rate import inverse_time, negate, scale, scale_by_learning_rate

__all__ = ["adadelta", "adagrad", "adam", "rmsprop", "sgd"]

Aggregator = Annotated[Any, Refused("Combine gradients with jax.lax.psum or sparse.psum.")]
Transformers = Annotated[Any, Refused("Put Optax transformations in front, with optax.chain.")]


@dialect("keras_legacy")
def rmsprop(
    learning_rate: NonNegative = 0.001,
    rho: Fraction = 0.9,
    momentum: Fraction = 0.0,
    epsilon: NonNegative | None = 1e-7,
    centered: bool = False,
    name: str = "RMSprop",
    *,
    lr: NonNegative | None = None,
    decay: NonNegative = 0.0,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    gradient_aggregator: Aggregator = None,
    gradient_transformers: Transformers = None,
) -> Optimizer:
    """`RMSprop`, which is two rules.

    With momentum, epsilon is inside the root and a sparse step is lazy. Without, epsilon is
    outside, and a sparse step is dense and costs the table; see `sparse.jit`.
    """
    with_momentum: Any = is_on(momentum)
    return chain(
        scale_by_rms(rho, _epsilon(epsilon), eps_in_sqrt=with_momentum, centered=centered),
        scale(_rate(learning_rate, lr, decay)),
        momentum_if_any(momentum),
        negate(),
        slot_names=dict(nu="rms", mu="mg", trace="momentum"),
        clip=_clipping(clipnorm, clipvalue, global_clipnorm),
        absent_rows_move=with_momentum ^ True,
    )


@dialect("keras_legacy")
def adadelta(
    learning_rate: NonNegative = 0.001,
    rho: Fraction = 0.95,
    epsilon: NonNegative | None = 1e-7,
    name: str = "Adadelta",
    *,
    lr: NonNegative | None = None,
    decay: NonNegative = 0.0,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    gradient_aggregator: Aggregator = None,
    gradient_transformers: Transformers = None,
) -> Optimizer:
    """`Adadelta`. Lazy."""
    return chain(
        scale_by_adadelta(rho, _epsilon(epsilon)),
        scale_by_learning_rate(_rate(learning_rate, lr, decay)),
        slot_names=dict(e_g="accum_grad", e_x="accum_var"),
        clip=_clipping(clipnorm, clipvalue, global_clipnorm),
    )


@dialect("keras_legacy")
def sgd(
    learning_rate: NonNegative = 0.01,
    momentum: Fraction = 0.0,
    nesterov: bool = False,
    name: str = "SGD",
    *,
    lr: NonNegative | None = None,
    decay: NonNegative = 0.0,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    gradient_aggregator: Aggregator = None,
    gradient_transformers: Transformers = None,
) -> Optimizer:
    """`SGD`: the rate is inside the buffer. Lazy."""
    return chain(
        scale_by_learning_rate(_rate(learning_rate, lr, decay)),
        momentum_if_any(momentum, nesterov),
        slot_names=dict(trace="momentum"),
        clip=_clipping(clipnorm, clipvalue, global_clipnorm),
    )


@dialect("keras_legacy")
def adagrad(
    learning_rate: NonNegative = 0.001,
    initial_accumulator_value: NonNegative = 0.1,
    epsilon: NonNegative | None = 1e-7,
    name: str = "Adagrad",
    *,
    lr: NonNegative | None = None,
    decay: NonNegative = 0.0,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    gradient_aggregator: Aggregator = None,
    gradient_transformers: Transformers = None,
) -> Optimizer:
    """`Adagrad`: epsilon is outside the root. Lazy."""
    return chain(
        scale_by_rss(initial_accumulator_value, _epsilon(epsilon), eps_in_sqrt=False),
        scale_by_learning_rate(_rate(learning_rate, lr, decay)),
        slot_names=dict(sum_of_squares="accumulator"),
        clip=_clipping(clipnorm, clipvalue, global_clipnorm),
    )


@dialect("keras_legacy")
def adam(
    learning_rate: NonNegative = 0.001,
    beta_1: BelowOne = 0.9,
    beta_2: BelowOne = 0.999,
    epsilon: NonNegative | None = 1e-7,
    amsgrad: bool = False,
    name: str = "Adam",
    *,
    lr: NonNegative | None = None,
    decay: NonNegative = 0.0,
    clipnorm: Positive | None = None,
    clipvalue: Positive | None = None,
    global_clipnorm: Positive | None = None,
    gradient_aggregator: Aggregator = None,
    gradient_transformers: Transformers = None,
) -> Optimizer:
    """`Adam`: epsilon is added before the bias correction.

    A sparse step is dense and costs the table; see `sparse.jit`.
    """
    epsilon = _epsilon(epsilon)
    return chain(
        adam_moments(beta_1, beta_2, epsilon, amsgrad=amsgrad, eps_before_correction=True),
        scale_by_learning_rate(_rate(learning_rate, lr, decay)),
        slot_names=dict(mu="m", nu="v", nu_max="vhat"),
        clip=_clipping(clipnorm, clipvalue, global_clipnorm),
        absent_rows_move=True,
    )


def _rate(learning_rate: Any, lr: Any, decay: Any) -> Any:
    return inverse_time(learning_rate if lr is None else lr, decay)


def _epsilon(epsilon: Any) -> Any:
    return 1e-7 if epsilon is None else derive(lambda eps: eps + 1e-7 * (eps == 0), epsilon)


def _clipping(clipnorm: Any, clipvalue: Any, global_clipnorm: Any) -> Clip | None:
    if clipnorm is not None and global_clipnorm is not None:
        raise ValueError("Only one of clipnorm and global_clipnorm can be set.")
    return clipping(clipvalue, clipnorm, global_clipnorm)
