"""`tf.contrib` of TensorFlow 1."""

from optim_rules._rules.arguments import BelowOne, Fraction, NonNegative
from optim_rules._step.factories import Optimizer, chain, dialect
from optim_rules.primitives import scale_by_learning_rate, scale_by_rms
from optim_rules.primitives.adam import adam_moments
from optim_rules.primitives.momentum import momentum_if_any
from optim_rules.primitives.rate import negate, scale

__all__ = ["lazy_adam", "rmsprop"]


@dialect("tf_contrib")
def rmsprop(
    learning_rate: NonNegative,
    decay: Fraction = 0.9,
    momentum: Fraction = 0.0,
    epsilon: NonNegative = 1e-10,
    use_locking: bool = False,
    centered: bool = False,
    name: str = "RMSProp",
) -> Optimizer:
    """`optimizer_v2.RMSPropOptimizer`: the slot starts at epsilon; the denominator has none. Lazy.

    Where TensorFlow reaches 0/0 after a long run of zero gradients, the update here is 0.
    """
    return chain(
        scale_by_rms(decay, eps=0.0, initial_scale=epsilon, centered=centered),
        scale(learning_rate),
        momentum_if_any(momentum),
        negate(),
        slot_names=dict(nu="rms", mu="mg", trace="momentum"),
        inert_slots=("momentum",),
    )


@dialect("tf_contrib")
def lazy_adam(
    learning_rate: NonNegative = 0.001,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-8,
    use_locking: bool = False,
    name: str = "Adam",
) -> Optimizer:
    """`opt.LazyAdamOptimizer`: `tf1.adam`, but lazy."""
    return chain(
        adam_moments(beta1, beta2, epsilon, eps_before_correction=True),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(mu="m", nu="v"),
    )
