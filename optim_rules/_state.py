"""The optimizer state. Its tree is a file format: see docs/architecture.md before changing it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._compat import never
from optim_rules._tree.paths import Tree


class RuleState(NamedTuple):
    """The state of every primitive, optimizer and dialect.

    Attributes:
        count: the number of updates made.
        slots: `{rule name: {slot name: tree like the parameters}}`, with one rule name. Names live
            in the state so that it can be exported from inside any wrapper, and is never taken
            for another rule's. A slot is None if the framework has it but it has no effect.
    """

    count: jax.Array  # type: ignore[assignment]
    slots: dict[str, dict[str, Tree]]


class ExactState(NamedTuple):
    """The state of `sparse.exact`.

    Attributes:
        stamps: like the parameters. For a table, the number of updates that each row has been
            brought through; None for other leaves.
    """

    inner: RuleState
    stamps: Tree


def is_ours(node: Any) -> bool:
    return isinstance(node, RuleState | ExactState)


def find_states(state: Tree) -> list[RuleState | ExactState]:
    """Our states anywhere inside that of a chain or a wrapper."""
    return [node for node in jax.tree.leaves(state, is_ours) if is_ours(node)]


def map_states(function: Callable[[Any], Any], state: Tree) -> Tree:
    return jax.tree.map(lambda x: function(x) if is_ours(x) else x, state, is_leaf=is_ours)


def filled(param: Any, value: Any, dtype: Any, *, per_row: bool = False) -> jax.Array:
    """A new array shaped and sharded like `param`, or like its first column."""
    if per_row and jnp.ndim(param) > 1:
        if isinstance(param, jax.ShapeDtypeStruct):
            return jnp.full(param.shape[:1], value, dtype)
        param = jnp.any(param, axis=tuple(range(1, param.ndim)))
    new = jnp.full_like(param, value, dtype)
    if isinstance(param, jax.core.Tracer):
        # Under jit, an Auto mesh shards a result like `param` only if it depends on `param`.
        return jnp.where(never(param), jnp.zeros_like(new), new)
    return new
