"""PaddlePaddle's operators as documented in 2017. They took no sparse gradient; ours are lazy."""

from optim_rules._rules.arguments import Fraction, NonNegative
from optim_rules._step.factories import Optimizer, chain, dialect
from optim_rules.primitives import scale_by_adadelta, scale_by_learning_rate, scale_by_rms
from optim_rules.primitives.rate import negate

__all__ = ["adadelta", "rmsprop"]


@dialect("paddle_2017")
def rmsprop(learning_rate: NonNegative, decay_rate: Fraction, epsilon: NonNegative) -> Optimizer:
    """The `rmsprop` operator: epsilon is outside the root."""
    return chain(
        scale_by_rms(decay_rate, epsilon, eps_in_sqrt=False),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(nu="Moment"),
    )


@dialect("paddle_2017")
def adadelta(rho: Fraction = 0.95, epsilon: NonNegative = 1e-6) -> Optimizer:
    """The `adadelta` operator, which has no learning rate."""
    return chain(
        scale_by_adadelta(rho, epsilon),
        negate(),
        slot_names=dict(e_g="AvgSquaredGrad", e_x="AvgSquaredUpdate"),
    )
