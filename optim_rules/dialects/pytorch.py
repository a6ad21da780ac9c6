"""`torch.optim`. Leave out the first argument, the parameters: they go to `init`.

Complex numbers are treated as two reals. Where PyTorch refuses a sparse gradient, ours is lazy.
"""

from typing import Any

from optim_rules._rules.arguments import BelowOne, Fraction, NonNegative, Positive
from optim_rules._rules.hyperparameters import is_known, is_on
from optim_rules._step.factories import Optimizer, chain, dialect
from optim_rules.dialects.pytorch_schedulers import (
    constant_lr,
    cosine_annealing_lr,
    cosine_annealing_warm_restarts,
    cycled,
    exponential_lr,
    linear_lr,
    multi_step_lr,
    one_cycle_lr,
    per_epoch,
    polynomial_lr,
    sequential_lr,
    step_lr,
)
from optim_rules.primitives import scale_by_adadelta, scale_by_rms, scale_by_rss
from optim_rules.primitives.adam import adam_moments
from optim_rules.primitives.adam_kin import adamax_moments, nadam_moments, radam_moments
from optim_rules.primitives.decay import add_decayed_weights
from optim_rules.primitives.momentum import momentum_while_on
from optim_rules.primitives.rate import negate, scale_by_learning_rate, slow_down

__all__ = [
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "nadam",
    "radam",
    "rmsprop",
    "sgd",
    "sparse_adam",
]
__all__ += [
    "constant_lr",
    "cosine_annealing_lr",
    "cosine_annealing_warm_restarts",
    "exponential_lr",
    "linear_lr",
    "multi_step_lr",
    "one_cycle_lr",
    "per_epoch",
    "polynomial_lr",
    "sequential_lr",
    "step_lr",
]

_ADAM_SLOTS = dict(mu="exp_avg", nu="exp_avg_sq", nu_max="max_exp_avg_sq")


@dialect("pytorch")
def rmsprop(
    lr: NonNegative = 0.01,
    alpha: Fraction = 0.99,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum: Fraction = 0.0,
    centered: bool = False,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
) -> Optimizer:
    """`RMSprop`: epsilon is outside the root, and the rate outside the buffer.

    Examples:
        >>> tx = rmsprop(lr=1.0, alpha=0.75, eps=1.0)
        >>> tx.update(jnp.array([2.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [-1.0]
    """
    return _chain(
        maximize,
        add_decayed_weights(weight_decay),
        scale_by_rms(alpha, eps, eps_in_sqrt=False, centered=centered),
        momentum_while_on(cycled(lr, momentum)),
        scale_by_learning_rate(lr),
        slot_names=dict(nu="square_avg", mu="grad_avg", trace="momentum_buffer"),
    )


@dialect("pytorch")
def adadelta(
    lr: NonNegative = 1.0,
    rho: Fraction = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    foreach: bool | None = None,
    *,
    capturable: bool = False,
    maximize: bool = False,
    differentiable: bool = False,
) -> Optimizer:
    """`Adadelta`."""
    return _chain(
        maximize,
        add_decayed_weights(weight_decay),
        scale_by_adadelta(rho, eps),
        scale_by_learning_rate(lr),
        slot_names=dict(e_g="square_avg", e_x="acc_delta"),
    )


@dialect("pytorch")
def sgd(
    lr: NonNegative = 0.001,
    momentum: Fraction = 0.0,
    dampening: Fraction = 0.0,
    weight_decay: NonNegative = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    fused: bool | None = None,
) -> Optimizer:
    """`SGD`: the rate is outside the buffer.

    With momentum, a sparse step is dense and costs the table; `sparse.jit` gives the same at
    the rows' cost. With weight decay PyTorch refuses sparse gradients, and ours is lazy.
    """
    momentum = cycled(lr, momentum)
    if nesterov and (
        (is_known(momentum) and not is_on(momentum)) or (is_known(dampening) and is_on(dampening))
    ):
        raise ValueError(
            "nesterov=True needs momentum above 0 and dampening 0, got "
            f"momentum={momentum} and dampening={dampening}."
        )
    return _chain(
        maximize,
        add_decayed_weights(weight_decay),
        momentum_while_on(momentum, nesterov, dampening),
        scale_by_learning_rate(lr),
        slot_names=dict(trace="momentum_buffer"),
        absent_rows_move=is_on(weight_decay) ^ True,
    )


@dialect("pytorch")
def adagrad(
    lr: NonNegative = 0.01,
    lr_decay: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    initial_accumulator_value: NonNegative = 0.0,
    eps: NonNegative = 1e-10,
    foreach: bool | None = None,
    *,
    maximize: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
) -> Optimizer:
    """`Adagrad`: epsilon is outside the root. Lazy."""
    return _chain(
        maximize,
        add_decayed_weights(weight_decay),
        scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt=False),
        slow_down(lr_decay),
        scale_by_learning_rate(lr),
        slot_names=dict(sum_of_squares="sum"),
    )


@dialect("pytorch")
def adam(
    lr: NonNegative = 0.001,
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    amsgrad: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    decoupled_weight_decay: bool = False,
) -> Optimizer:
    """`Adam`: epsilon is added after the bias correction."""
    moments = adam_moments(cycled(lr, betas[0]), betas[1], eps, amsgrad=amsgrad)
    return _like_adam(moments, lr, weight_decay, decoupled_weight_decay, maximize)


@dialect("pytorch")
def adamw(
    lr: NonNegative = 0.001,
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    decoupled_weight_decay: bool = True,
) -> Optimizer:
    """`AdamW`. Its saved groups hold `decoupled_weight_decay`, so that is accepted too."""
    moments = adam_moments(cycled(lr, betas[0]), betas[1], eps, amsgrad=amsgrad)
    return _like_adam(moments, lr, weight_decay, decoupled_weight_decay, maximize)


@dialect("pytorch")
def adamax(
    lr: NonNegative = 0.002,
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    foreach: bool | None = None,
    *,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
) -> Optimizer:
    """`Adamax`: epsilon is added to the gradient's size, inside the maximum."""
    return _chain(
        maximize,
        add_decayed_weights(weight_decay),
        adamax_moments(cycled(lr, betas[0]), betas[1], eps),
        scale_by_learning_rate(lr),
        slot_names=dict(mu="exp_avg", nu="exp_inf"),
    )


@dialect("pytorch")
def nadam(
    lr: NonNegative = 0.002,
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum_decay: NonNegative = 0.004,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
) -> Optimizer:
    """`NAdam`, whose momentum warms up, unlike that of `optax.nadam`."""
    moments = nadam_moments(cycled(lr, betas[0]), betas[1], eps, momentum_decay)
    return _like_adam(moments, lr, weight_decay, decoupled_weight_decay, maximize)


@dialect("pytorch")
def radam(
    lr: NonNegative = 0.001,
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
) -> Optimizer:
    """`RAdam`: epsilon is added before the bias correction."""
    moments = radam_moments(cycled(lr, betas[0]), betas[1], eps)
    return _like_adam(moments, lr, weight_decay, decoupled_weight_decay, maximize)


@dialect("pytorch")
def sparse_adam(
    lr: Positive = 0.001,
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999),
    eps: Positive = 1e-8,
    maximize: bool = False,
) -> Optimizer:
    """`SparseAdam`: lazy, and unlike `Adam` it adds epsilon before the bias correction.

    PyTorch refuses dense gradients; ours treats one as listing every row.
    """
    return _chain(
        maximize,
        adam_moments(cycled(lr, betas[0]), betas[1], eps, eps_before_correction=True),
        scale_by_learning_rate(lr),
        slot_names=_ADAM_SLOTS,
    )


def _like_adam(
    moments: Optimizer, lr: Any, weight_decay: Any, decoupled: bool, maximize: bool
) -> Optimizer:
    decay = add_decayed_weights(weight_decay)
    parts = (moments, decay) if decoupled else (decay, moments)
    return _chain(maximize, *parts, scale_by_learning_rate(lr), slot_names=_ADAM_SLOTS)


def _chain(maximize: bool, *parts: Optimizer | None, **options: Any) -> Optimizer:
    first = negate() if maximize else None
    return chain(first, *parts, complex_as_pairs=True, none_is_no_step=True, **options)
