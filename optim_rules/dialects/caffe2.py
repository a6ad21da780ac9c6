"""Caffe2's operators (not the classes of `caffe2.python.optimizer`).

`learning_rate` is positive for descent, also where the operator is fed a negative one. The sparse
operators apply duplicates one after another: build the gradient with `sum_duplicates=False`.
"""

from optim_rules._rules.arguments import BelowOne, Fraction, NonNegative
from optim_rules._rules.rule import Duplicates
from optim_rules._step.factories import Optimizer, chain, dialect
from optim_rules.primitives import scale_by_adadelta, scale_by_rms, scale_by_rss
from optim_rules.primitives.adam import adam_moments
from optim_rules.primitives.momentum import momentum_if_any
from optim_rules.primitives.rate import negate, scale, scale_by_learning_rate

__all__ = ["adadelta", "adagrad", "adam", "rmsprop", "rowwise_adagrad", "sgd"]


@dialect("caffe2")
def sgd(learning_rate: NonNegative, momentum: Fraction = 0.0, nesterov: bool = False) -> Optimizer:
    """`MomentumSGD`, `MomentumSGDUpdate` and `SparseMomentumSGDUpdate`.

    The rate is inside the buffer. The adjusted gradient is minus the update, with one row an
    entry when sparse. `apply_updates` on donated buffers completes the in-place operators.

    Examples:
        >>> g = sparse.RowSparse.from_rows([1, 1], [2.0, 2.0], 3, sum_duplicates=False)
        >>> tx = sgd(0.5, momentum=0.5)
        >>> tx.update(g, tx.init(jnp.zeros(3)))[0].values.tolist()
        [-1.0, -1.5]
    """
    return chain(
        scale(learning_rate),
        momentum_if_any(momentum, nesterov),
        negate(),
        slot_names=dict(trace="moment"),
        inert_slots=("moment",),
        duplicates=Duplicates.IN_TURN,
    )


@dialect("caffe2")
def rmsprop(
    learning_rate: NonNegative,
    decay: Fraction = 0.9,
    momentum: Fraction = 0.0,
    epsilon: NonNegative = 1e-5,
) -> Optimizer:
    """`RmsProp`: epsilon is inside the root. Caffe2 has no sparse form; ours is lazy."""
    return chain(
        scale_by_rms(decay, epsilon),
        scale(learning_rate),
        momentum_if_any(momentum),
        negate(),
        slot_names=dict(nu="mean_squares", trace="mom"),
        inert_slots=("mom",),
    )


@dialect("caffe2")
def adadelta(
    learning_rate: NonNegative, decay: Fraction = 0.95, epsilon: NonNegative = 1e-5
) -> Optimizer:
    """`Adadelta` and `SparseAdadelta`."""
    return chain(
        scale_by_adadelta(decay, epsilon),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(e_g="moment", e_x="moment_delta"),
        duplicates=Duplicates.IN_TURN,
    )


@dialect("caffe2")
def adagrad(
    learning_rate: NonNegative, epsilon: NonNegative = 1e-5, decay: Fraction = 1.0
) -> Optimizer:
    """`Adagrad` and `SparseAdagrad`: epsilon is outside the root."""
    return chain(
        scale_by_rss(0.0, epsilon, eps_in_sqrt=False, decay=decay),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(sum_of_squares="moment"),
        duplicates=Duplicates.IN_TURN,
    )


@dialect("caffe2")
def rowwise_adagrad(learning_rate: NonNegative, epsilon: NonNegative = 1e-5) -> Optimizer:
    """`RowWiseSparseAdagrad`: one accumulator a row, of the row's mean squared gradient."""
    return chain(
        scale_by_rss(0.0, epsilon, eps_in_sqrt=False, rowwise=True),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(sum_of_squares="moment"),
        duplicates=Duplicates.IN_TURN,
    )


@dialect("caffe2")
def adam(
    learning_rate: NonNegative,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-5,
) -> Optimizer:
    """`Adam` and `SparseAdam`, with `iter` from 0: epsilon is added before the bias correction."""
    return chain(
        adam_moments(beta1, beta2, epsilon, eps_before_correction=True),
        scale_by_learning_rate(learning_rate),
        slot_names=dict(mu="moment_1", nu="moment_2"),
        duplicates=Duplicates.IN_TURN,
    )
