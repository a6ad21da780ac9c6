"""Weight decay."""

from typing import Any

import jax

from optim_rules._backends.movement import keep_rows
from optim_rules._rules.arguments import Finite
from optim_rules._rules.hyperparameters import derive, is_off
from optim_rules._rules.primitive import ROW_MASK, Primitive
from optim_rules._rules.row import Row
from optim_rules._step.factories import Optimizer, chain, factory, single


@factory
def add_decayed_weights(weight_decay: Finite = 0.0, mask: Any = None) -> Optimizer:
    """Adds `weight_decay * p`; on a row-sparse leaf, for the listed rows only.

    Args:
        weight_decay: the factor.
        mask: flags in a prefix of the parameters' tree, or a function from the parameters to
            that. Leaves marked False do not decay. A leaf may have an array with one flag a row,
            which `init` copies into the state.

    Examples:
        >>> tx, p = add_decayed_weights(0.5), jnp.array([4.0])
        >>> tx.update(jnp.array([1.0]), tx.init(p), p)[0].tolist()
        [3.0]
    """
    if is_off(weight_decay):
        return chain()
    values = dict(weight_decay=weight_decay)
    return single(Primitive(_step, values, reads_param=True, mask=mask))


def _step(g: jax.Array, row: Row, weight_decay: Any) -> jax.Array:
    decay = weight_decay * row.param
    return g + (keep_rows(row.slots[ROW_MASK], decay) if ROW_MASK in row.slots else decay)


def shrink_weights(weight_decay: Any, learning_rate: Any) -> Optimizer | None:
    """Decoupled decay for a finished update: subtracts `learning_rate * weight_decay * p`."""
    if is_off(weight_decay):
        return None
    return add_decayed_weights(derive(lambda a, b: -a * b, learning_rate, weight_decay))
