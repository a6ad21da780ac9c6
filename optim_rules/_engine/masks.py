"""A primitive's mask: which leaves it skips, and within a leaf which rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._core.rule import Rule, Stages, stages_at
from optim_rules._tree.paths import Tree, flatten, is_leaf, unboxed


def stages_by_leaf(rule: Rule, params: Tree, size: int, count: jax.Array) -> list[Stages]:
    """For each leaf, the primitives that its masks leave on, with this step's values."""
    flags = {p: _by_leaf(p.mask, params) for p in rule.primitives if p.mask is not None}
    stages = stages_at(rule.primitives, count)
    return [
        tuple(s for s in stages if s.primitive not in flags or flags[s.primitive][i] is not False)
        for i in range(size)
    ]


def row_flags(rule: Rule, params: Tree) -> Tree:
    """Like the parameters, with a mask's flags where it has one a row. None if it has none."""
    for primitive in (p for p in rule.primitives if p.mask is not None):
        flags = [
            None if isinstance(x, bool) else jnp.array(x, bool)
            for x in _by_leaf(primitive.mask, params)
        ]
        if any(x is not None for x in flags):
            return unboxed(flatten(params)[2].unflatten(flags))
    return None


def _by_leaf(mask: Any, params: Tree) -> list[Any]:
    """True, False or a vector of flags."""

    def is_flag(x: Any) -> bool:
        return isinstance(x, int | np.generic | np.ndarray | jax.Array)

    def spread(flag: Any, subtree: Tree) -> list[Any]:
        if flag is not None and (
            not is_flag(flag) or np.size(flag) != max(np.shape(flag)[:1], default=1)
        ):
            raise ValueError(
                f"A mask holds True, False or an array with one flag a row, got {flag!r}."
            )
        flag = bool(flag) if np.size(flag) == 1 else flag.reshape(-1)
        return [flag] * len(jax.tree.leaves(subtree, is_leaf))

    # A tree of flags can itself be callable, as an Equinox module is.
    if callable(mask) and not all(map(is_flag, jax.tree.leaves(mask))):
        mask = mask(params)
    return jax.tree.leaves(jax.tree.map(spread, mask, params, is_leaf=is_leaf))
