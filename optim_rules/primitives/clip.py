"""Gradient clipping as TensorFlow and Keras do it: on a sparse gradient's entries as they come."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._rows.row_sparse import RowSparse, with_values
from optim_rules._rules.hyperparameters import value_at
from optim_rules._rules.numerics import root, square
from optim_rules._rules.row import working_dtype

Clip = Callable[[list[Any], jax.Array], list[Any]]


def clipping(by_value: Any, by_norm: Any, by_global_norm: Any) -> Clip | None:
    """Clips each element, then each leaf's norm, then the norm of all. None skips a stage."""

    def clip(gradients: list[Any], count: jax.Array) -> list[Any]:
        present = {i: g for i, g in enumerate(gradients) if g is not None}
        arrays = [g.values if isinstance(g, RowSparse) else g for g in present.values()]
        arrays = [x.astype(working_dtype(x.dtype)) for x in arrays]
        if by_value is not None:
            limit = value_at(by_value, count)
            arrays = [jnp.clip(x, -limit, limit) for x in arrays]
        if by_norm is not None:
            arrays = [x * _shrinkage([x], value_at(by_norm, count)) for x in arrays]
        if by_global_norm is not None:
            factor = _shrinkage(arrays, value_at(by_global_norm, count))
            arrays = [x * factor for x in arrays]
        clipped = list(gradients)
        for (i, g), x in zip(present.items(), arrays):
            x = x.astype(g.dtype)
            clipped[i] = with_values(g, x) if isinstance(g, RowSparse) else x
        return clipped

    return None if by_value is None and by_norm is None and by_global_norm is None else clip


def _shrinkage(arrays: list[jax.Array], limit: Any) -> jax.Array:
    return limit / jnp.maximum(root(jnp.asarray(sum(square(x).sum() for x in arrays))), limit)
