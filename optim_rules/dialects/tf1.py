"""`tf.train` of TensorFlow 1, which is `tf.compat.v1.train` today."""

from optim_rules._rules.arguments import BelowOne, Fraction, NonNegative, NonPositive, Positive
from optim_rules._step.factories import Optimizer, chain, dialect
from optim_rules.primitives import scale_by_adadelta, scale_by_rms, scale_by_rss
from optim_rules.primitives.adam import adam_moments
from optim_rules.primitives.ftrl import follow_leader
from optim_rules.primitives.momentum import momentum_if_any
from optim_rules.primitives.rate import negate, scale, scale_by_learning_rate

__all__ = ["adadelta", "adagrad", "adam", "ftrl", "rmsprop", "sgd"]


@dialect("tf1")
def rmsprop(
    learning_rate: NonNegative,
    decay: Fraction = 0.9,
    momentum: Fraction = 0.0,
    epsilon: NonNegative = 1e-10,
    use_locking: bool = False,
    centered: bool = False,
    name: str = "RMSProp",
) -> Optimizer:
    """`RMSPropOptimizer`: the slot starts at 1, and epsilon is inside the root. Lazy.

    Examples:
        >>> tx = rmsprop(0.5, epsilon=0.0)
        >>> tx.update(jnp.ones(1), tx.init(jnp.zeros(1)))[0].tolist()
        [-0.5]
    """
    return chain(
        scale_by_rms(decay, epsilon, initial_scale=1.0, centered=centered),
        scale(learning_rate),
        momentum_if_any(momentum),
        negate(),
        slot_names=dict(nu="rms", mu="mg", trace="momentum"),
        inert_slots=("momentum",),
    )


@dialect("tf1")
def adadelta(
    learning_rate: NonNegative = 0.001,
    rho: Fraction = 0.95,
    epsilon: NonNegative = 1e-8,
    use_locking: bool = False,
    name: str = "Adadelta",
) -> Optimizer:
    """`AdadeltaOptimizer`. The paper's rule is `learning_rate=1.0`. Lazy."""
    return chain(
        scale_by_adadelta(rho, epsilon),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(e_g="accum", e_x="accum_update"),
    )


@dialect("tf1")
def sgd(
    learning_rate: NonNegative,
    momentum: Fraction,
    use_locking: bool = False,
    name: str = "Momentum",
    use_nesterov: bool = False,
) -> Optimizer:
    """`MomentumOptimizer`: the rate is outside the buffer. Lazy."""
    return chain(
        momentum_if_any(momentum, use_nesterov),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(trace="momentum"),
        inert_slots=("momentum",),
    )


@dialect("tf1")
def adagrad(
    learning_rate: NonNegative,
    initial_accumulator_value: Positive = 0.1,
    use_locking: bool = False,
    name: str = "Adagrad",
) -> Optimizer:
    """`AdagradOptimizer`, which has no epsilon. Lazy."""
    return chain(
        scale_by_rss(initial_accumulator_value, eps=0.0),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(sum_of_squares="accumulator"),
    )


@dialect("tf1")
def adam(
    learning_rate: NonNegative = 0.001,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-8,
    use_locking: bool = False,
    name: str = "Adam",
    use_own_namescope_for_non_slot_vars: bool = False,
) -> Optimizer:
    """`AdamOptimizer`: epsilon is added before the bias correction.

    A sparse step is dense and costs the table; `sparse.jit` gives the same at the rows' cost.
    """
    return chain(
        adam_moments(beta1, beta2, epsilon, eps_before_correction=True),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(mu="m", nu="v"),
        absent_rows_move=True,
    )


@dialect("tf1")
def ftrl(
    learning_rate: Positive,
    learning_rate_power: NonPositive = -0.5,
    initial_accumulator_value: NonNegative = 0.1,
    l1_regularization_strength: NonNegative = 0.0,
    l2_regularization_strength: NonNegative = 0.0,
    use_locking: bool = False,
    name: str = "Ftrl",
    accum_name: str | None = None,
    linear_name: str | None = None,
    l2_shrinkage_regularization_strength: NonNegative = 0.0,
    beta: NonNegative | None = None,
) -> Optimizer:
    """`FtrlOptimizer`. Lazy, so a row keeps its first value until it is listed."""
    rule = follow_leader(
        learning_rate,
        learning_rate_power,
        initial_accumulator_value,
        l1_regularization_strength,
        l2_regularization_strength,
        l2_shrinkage_regularization_strength,
        0.0 if beta is None else beta,
    )
    return chain(rule, slot_names=dict(accumulator="accum"))
