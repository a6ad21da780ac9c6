"""`paddle.optimizer` of PaddlePaddle 3.

A sparse step is dense, as in Paddle, and costs the table unless a docstring says otherwise;
`sparse.jit` gives the same at the rows' cost. The faults of Paddle's kernels are not copied.
"""

from typing import Annotated, Any

from optim_rules._rules.arguments import BelowOne, Finite, Fraction, NonNegative, Range, Refused
from optim_rules._rules.hyperparameters import Hyperparameter, is_off, is_on
from optim_rules._step.factories import Optimizer, chain, dialect
from optim_rules.primitives import scale_by_adadelta, scale_by_rms, scale_by_rss
from optim_rules.primitives.adam import adam_moments
from optim_rules.primitives.decay import add_decayed_weights
from optim_rules.primitives.momentum import momentum_if_any
from optim_rules.primitives.rate import negate, scale, scale_by_learning_rate

__all__ = ["adadelta", "adagrad", "adam", "adamw", "rmsprop", "sgd"]


class _DecayRange(Range):
    """Also takes a `paddle.regularizer.L2Decay`, which means the same as its coefficient."""

    def __call__(self, name: str, value: Any) -> Hyperparameter:
        if hasattr(value, "_coeff"):
            kind = type(value).__name__
            if kind != "L2Decay":
                raise ValueError(f"{name}={kind} is not supported. Add its penalty to the loss.")
            value = value._coeff
        return super().__call__(name, value)


L2 = Annotated[Hyperparameter, _DecayRange("[0, inf)", lambda x: x >= 0)]
Parameters = Annotated[Any, Refused("Pass them to init; for groups, use optax.partition.")]
GradClip = Annotated[
    Any, Refused("Put optax.clip_by_global_norm or optax.clip in front, with optax.chain.")
]
MultiPrecision = Annotated[
    bool, Refused("Keep float32 parameters and cast them in the loss with optax.tree.cast.")
]
NarrowMoments = Annotated[bool, Refused("Narrow the state's slots with optax.tree.cast.")]
PerParameter = Annotated[Any, Refused("Give each group its own optimizer with optax.partition.")]

_ADAM_SLOTS = dict(mu="moment1", nu="moment2", nu_max="moment2_max")


@dialect("paddle")
def rmsprop(
    learning_rate: NonNegative,
    rho: Fraction = 0.95,
    epsilon: NonNegative = 1e-6,
    momentum: Fraction = 0.0,
    centered: bool = False,
    parameters: Parameters = None,
    weight_decay: L2 | None = None,
    grad_clip: GradClip = None,
    name: str | None = None,
) -> Optimizer:
    """`RMSProp`: epsilon is inside the root. A sparse step costs the table; see `sparse.jit`."""
    return chain(
        _decay(weight_decay),
        scale_by_rms(rho, epsilon, centered=centered),
        scale(learning_rate),
        momentum_if_any(momentum),
        negate(),
        slot_names=dict(nu="mean_square", mu="mean_grad", trace="momentum"),
        inert_slots=("mean_grad", "momentum"),
        absent_rows_move=True,
    )


@dialect("paddle")
def adadelta(
    learning_rate: NonNegative = 0.001,
    epsilon: NonNegative = 1e-6,
    rho: Fraction = 0.95,
    parameters: Parameters = None,
    weight_decay: L2 | None = None,
    grad_clip: GradClip = None,
    name: str | None = None,
) -> Optimizer:
    """`Adadelta`. Paddle takes no sparse gradient; ours is lazy."""
    return chain(
        _decay(weight_decay),
        scale_by_adadelta(rho, epsilon),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(e_g="_avg_squared_grad", e_x="_avg_squared_update"),
    )


@dialect("paddle")
def sgd(
    learning_rate: NonNegative = 0.001,
    momentum: Fraction = 0.9,
    parameters: Parameters = None,
    use_nesterov: bool = False,
    weight_decay: L2 | None = None,
    grad_clip: GradClip = None,
    multi_precision: MultiPrecision = False,
    rescale_grad: Finite = 1.0,
    use_multi_tensor: bool = False,
    name: str | None = None,
) -> Optimizer:
    """`Momentum`; Paddle's `SGD` is `momentum=0`.

    With momentum or weight decay a sparse step costs the table; see `sparse.jit`.
    `rescale_grad` scales every gradient, as documented; Paddle's dense CPU kernel ignores it.
    """
    return chain(
        scale(rescale_grad),
        _decay(weight_decay),
        momentum_if_any(momentum, use_nesterov),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(trace="velocity"),
        inert_slots=("velocity",),
        absent_rows_move=True,
    )


@dialect("paddle")
def adagrad(
    learning_rate: NonNegative,
    epsilon: NonNegative = 1e-6,
    parameters: Parameters = None,
    weight_decay: L2 | None = None,
    grad_clip: GradClip = None,
    name: str | None = None,
    initial_accumulator_value: NonNegative = 0.0,
) -> Optimizer:
    """`Adagrad`: epsilon is outside the root. A sparse step costs the table only with decay."""
    return chain(
        _decay(weight_decay),
        scale_by_rss(initial_accumulator_value, epsilon, eps_in_sqrt=False),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(sum_of_squares="moment"),
        absent_rows_move=True,
    )


@dialect("paddle")
def adam(
    learning_rate: NonNegative = 0.001,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-8,
    parameters: Parameters = None,
    weight_decay: L2 | None = None,
    grad_clip: GradClip = None,
    lazy_mode: bool = False,
    multi_precision: MultiPrecision = False,
    use_multi_tensor: bool = False,
    amsgrad: bool = False,
    name: str | None = None,
) -> Optimizer:
    """`Adam`. Without `lazy_mode` a sparse step costs the table; see `sparse.jit`.

    With weight decay Paddle refuses sparse gradients, and ours is lazy.
    """
    return chain(
        _decay(weight_decay),
        adam_moments(beta1, beta2, epsilon, amsgrad=amsgrad),
        scale_by_learning_rate(learning_rate),
        slot_names=_ADAM_SLOTS,
        absent_rows_move=not lazy_mode and is_on(weight_decay) ^ True,
    )


@dialect("paddle")
def adamw(
    learning_rate: NonNegative = 0.001,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-8,
    parameters: Parameters = None,
    weight_decay: NonNegative = 0.01,
    use_lowprecision_moment: NarrowMoments = False,
    lr_ratio: PerParameter = None,
    apply_decay_param_fun: PerParameter = None,
    grad_clip: GradClip = None,
    lazy_mode: bool = False,
    multi_precision: MultiPrecision = False,
    amsgrad: bool = False,
    name: str | None = None,
) -> Optimizer:
    """`AdamW`. Paddle takes no sparse gradient; ours is lazy, whatever `lazy_mode` says."""
    return chain(
        adam_moments(beta1, beta2, epsilon, amsgrad=amsgrad),
        _decay(weight_decay),
        scale_by_learning_rate(learning_rate),
        slot_names=_ADAM_SLOTS,
    )


def _decay(weight_decay: Any) -> Optimizer | None:
    return None if is_off(weight_decay) else add_decayed_weights(weight_decay)
