"""Learning what an optimizer does to a table with no loss at hand, from a gradient of one row."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.movement import add_rows


def one_listed_row(table: jax.Array, element: jax.Array, axes: int) -> jax.Array:
    """A dense gradient in which the engine finds one entry, whose id runs through so many axes."""
    rows = jnp.full((1, *table.shape[axes:]), element)
    return add_rows(jnp.zeros_like(table, element.dtype), jnp.zeros(1, np.int32), rows, axes)


def tied(table: jax.Array, gradient: jax.Array) -> jax.Array:
    """A new table, as it is, but in one family with its gradient even if the step has ignored that.

    A lazy step needs the gradient all the same, which says which rows to step.
    """
    return lax.select_n(np.False_, table, gradient.real.astype(table.dtype))
