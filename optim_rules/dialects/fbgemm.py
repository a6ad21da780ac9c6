"""The fused optimizers of FBGEMM's table-batched embeddings, which TorchRec uses."""

from typing import Any

from optim_rules._rules.arguments import NonNegative
from optim_rules._step.factories import Optimizer, chain, dialect
from optim_rules.primitives import add_decayed_weights, scale_by_learning_rate, scale_by_rss

__all__ = ["rowwise_adagrad"]


@dialect("fbgemm")
def rowwise_adagrad(
    learning_rate: NonNegative = 0.01,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    weight_decay_mode: Any = "none",
) -> Optimizer:
    """`EXACT_ROWWISE_ADAGRAD`: one accumulator a row, and epsilon outside the root. Lazy.

    Args:
        learning_rate: the rate.
        eps: added to the root.
        weight_decay: its factor. As in FBGEMM, it has no effect unless a mode is chosen.
        weight_decay_mode: "none"; "l2", which adds the decay to the gradient; or "decouple", which
            adds it to the step. FBGEMM's own `WeightDecayMode` serves too.

    Examples:
        >>> tx, p = rowwise_adagrad(1.0, 0.0, 0.25, "decouple"), jnp.array([[4.0, 0.0]])
        >>> tx.update(jnp.array([[2.0, -2.0]]), tx.init(p), p)[0].tolist()
        [[-2.0, 1.0]]
    """
    mode = str(getattr(weight_decay_mode, "name", weight_decay_mode)).lower()
    if mode not in ("none", "l2", "decouple"):
        raise ValueError(
            f'weight_decay_mode must be "none", "l2" or "decouple", got {weight_decay_mode!r}.'
        )
    return chain(
        add_decayed_weights(weight_decay) if mode == "l2" else None,
        scale_by_rss(0.0, eps, eps_in_sqrt=False, rowwise=True),
        add_decayed_weights(weight_decay) if mode == "decouple" else None,
        scale_by_learning_rate(learning_rate),
        slot_names=dict(sum_of_squares="momentum1"),
    )
