"""A primitive's mask: which leaves it skips, and within a leaf which rows."""

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._rules.primitive import Primitive
from optim_rules._rules.rule import Rule
from optim_rules._tree.nodes import unboxed
from optim_rules._tree.paths import Tree, flatten, is_leaf


def primitives_by_leaf(rule: Rule, params: Tree, size: int) -> list[tuple[Primitive, ...]]:
    """For each of `size` leaves, the primitives that their masks leave on."""
    flags = {p: _by_leaf(p.mask, params) for p in rule.primitives if p.mask is not None}
    off = [{p for p, own in flags.items() if own[i] is False} for i in range(size)]
    return [tuple(p for p in rule.primitives if p not in skipped) for skipped in off]


def row_flags(rule: Rule, params: Tree) -> Tree:
    """Like the parameters, with a mask's flags where it has one a row. None if it has none."""
    for primitive in (p for p in rule.primitives if p.mask is not None):
        given = _by_leaf(primitive.mask, params)
        flags = [None if isinstance(x, bool) else jnp.array(x, bool) for x in given]
        if any(x is not None for x in flags):
            return unboxed(flatten(params)[2].unflatten(flags))
    return None


def _by_leaf(mask: Tree, params: Tree) -> list[bool | jax.Array]:
    """True, False or a vector of flags."""

    def is_flag(x: object) -> bool:
        return isinstance(x, int | np.generic | np.ndarray | jax.Array)

    def spread(flag: Tree, subtree: Tree) -> list[bool | jax.Array]:
        is_vector = is_flag(flag) and np.size(flag) == max(np.shape(flag)[:1], default=1)
        if flag is not None and not is_vector:
            raise ValueError(f"A mask holds True, False or an array with one flag a row: {flag!r}.")
        flag = bool(flag) if np.size(flag) == 1 else flag.reshape(-1)
        return [flag] * len(jax.tree.leaves(subtree, is_leaf))

    # A tree of flags can itself be callable, as an Equinox module is.
    if callable(mask) and not all(map(is_flag, jax.tree.leaves(mask))):
        mask = mask(params)
    return jax.tree.leaves(jax.tree.map(spread, mask, params, is_leaf=is_leaf))
