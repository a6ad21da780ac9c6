"""The optimizers, with Optax's arguments and defaults. On a `RowSparse` they are lazy.

As in Optax, a rate of None scales nothing, and so does not turn the step downhill.
"""

from typing import Any

from optim_rules._rules.arguments import (
    BelowOne,
    Finite,
    Fraction,
    NonNegative,
    NonPositive,
    Positive,
)
from optim_rules._step.factories import Optimizer, chain, factory
from optim_rules.primitives import scale_by_adadelta, scale_by_adam, scale_by_rms, scale_by_rss
from optim_rules.primitives.decay import add_decayed_weights
from optim_rules.primitives.ftrl import follow_leader
from optim_rules.primitives.momentum import trace
from optim_rules.primitives.rate import scale_by_learning_rate


@factory
def sgd(
    learning_rate: Finite | None,
    momentum: Fraction | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> Optimizer:
    """Gradient descent: `trace` if there is momentum, then the rate.

    Examples:
        >>> tx = sgd(0.5, momentum=0.5, nesterov=True)
        >>> tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [-3.0]
    """
    return chain(
        None if momentum is None else trace(momentum, nesterov, accumulator_dtype),
        scale_by_learning_rate(learning_rate),
    )


@factory
def rmsprop(
    learning_rate: Finite | None,
    decay: Fraction = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Fraction | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Optimizer:
    """RMSProp: `scale_by_rms`, the rate, then `trace`, so that the rate is inside the buffer.

    Examples:
        >>> tx = rmsprop(0.5, decay=0.75, eps=0.0)
        >>> tx.update(jnp.array([3.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [-1.0]
    """
    return chain(
        scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=centered),
        scale_by_learning_rate(learning_rate),
        None if momentum is None else trace(momentum, nesterov),
    )


@factory
def adadelta(
    learning_rate: Finite | None = 1.0,
    rho: Fraction = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: Finite = 0.0,
    weight_decay_mask: Any = None,
) -> Optimizer:
    """Adadelta: an L2 term, `scale_by_adadelta`, then the rate. The default is the paper's, 1.

    Examples:
        >>> tx = adadelta(rho=0.25, eps=1.0)
        >>> tx.update(jnp.array([2.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [-1.0]
    """
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_adadelta(rho, eps),
        scale_by_learning_rate(learning_rate),
    )


@factory
def adagrad(
    learning_rate: Finite | None,
    initial_accumulator_value: NonNegative = 0.1,
    eps: NonNegative = 1e-7,
) -> Optimizer:
    """Adagrad: `scale_by_rss`, then the rate. Lazy and dense Adagrad are the same rule.

    Examples:
        >>> tx = adagrad(0.5, initial_accumulator_value=12.0, eps=0.0)
        >>> tx.update(jnp.array([2.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [-0.25]
    """
    return chain(
        scale_by_rss(initial_accumulator_value, eps), scale_by_learning_rate(learning_rate)
    )


@factory
def adam(
    learning_rate: Finite | None,
    b1: BelowOne = 0.9,
    b2: BelowOne = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Optimizer:
    """Adam: `scale_by_adam`, then the rate.

    Examples:
        >>> tx = adam(0.5, b1=0.5, b2=0.75, eps=1.0)
        >>> tx.update(jnp.array([3.0]), tx.init(jnp.zeros(1)))[0].tolist()
        [-0.375]
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@factory
def adamw(
    learning_rate: Finite | None,
    b1: BelowOne = 0.9,
    b2: BelowOne = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    weight_decay: Finite = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> Optimizer:
    """AdamW: `scale_by_adam`, `add_decayed_weights`, then the rate.

    Examples:
        >>> tx, p = adamw(0.5, weight_decay=0.25), jnp.array([8.0])
        >>> tx.update(jnp.zeros(1), tx.init(p), p)[0].tolist()
        [-1.0]
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@factory
def ftrl(
    learning_rate: Positive,
    learning_rate_power: NonPositive = -0.5,
    initial_accumulator_value: NonNegative = 0.1,
    l1_regularization_strength: NonNegative = 0.0,
    l2_regularization_strength: NonNegative = 0.0,
    l2_shrinkage_regularization_strength: NonNegative = 0.0,
    beta: NonNegative = 0.0,
) -> Optimizer:
    """FTRL-Proximal, whose L1 term makes weights exactly 0, with Keras's argument names.

        accumulator += g**2
        scale = accumulator**-learning_rate_power
        linear += g + 2 * l2_shrinkage * p - (scale - old scale) / learning_rate * p
        p = (clip(linear, -l1, l1) - linear) / ((scale + beta) / learning_rate + 2 * l2)

    Examples:
        >>> tx = ftrl(1.0, initial_accumulator_value=0.0, l1_regularization_strength=1.0)
        >>> p = jnp.ones(2)
        >>> rules.apply_gradients(tx, jnp.array([-2.0, 0.5]), tx.init(p), p)[0].tolist()
        [1.5, 0.0]
    """
    return follow_leader(
        learning_rate,
        learning_rate_power,
        initial_accumulator_value,
        l1_regularization_strength,
        l2_regularization_strength,
        l2_shrinkage_regularization_strength,
        beta,
    )
