"""Picking the tables out of a tree."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from optim_rules._rows.row_sparse import RowSparse
from optim_rules._tree.paths import Tree, by_path, flatten, shape_of

Tables: TypeAlias = str | Sequence[str] | Callable[[str, Any], bool]


def labels(tables: Tables, table: Any = True, other: Any = False) -> Callable[[Tree], Tree]:
    """A mask for `optax.masked`, or labels for `optax.partition`, that takes sparse leaves.

    Args:
        tables: as in `value_and_grad`.
        table: the label of the selected leaves.
        other: the label of the rest.

    Examples:
        >>> labels("embed", "rows", "rest")({"embed": jnp.ones((9, 2)), "w": jnp.ones(2)})
        {'embed': 'rows', 'w': 'rest'}
    """

    def label(tree: Tree) -> Tree:
        paths, leaves, structure = flatten(tree)
        chosen = select(tables, paths, leaves)
        return structure.unflatten(
            None if leaf is None else table if i in chosen else other
            for i, leaf in enumerate(leaves)
        )

    return label


def select(tables: Tables, paths: list[str], leaves: list[Any]) -> list[int]:
    """The positions of the selected leaves, skipping None."""
    if not paths:  # optax.tree.map_params probes init with an empty tree.
        return []
    selectors = [tables] if isinstance(tables, str) or callable(tables) else tables
    if not isinstance(selectors, Sequence) or not selectors:
        raise TypeError(
            f"tables must be a path, a list of them or a predicate on (path, leaf); got {tables!r}."
        )
    present = [i for i, leaf in enumerate(leaves) if leaf is not None]
    chosen: set[int] = set()
    for selector in selectors:
        matches = {i for i in present if _matches(selector, paths[i], leaves[i])}
        if not matches:
            raise ValueError(
                f"tables={selector!r} selects nothing. The paths are {[paths[i] for i in present]}."
            )
        chosen |= matches
    for i in chosen:
        if not shape_of(leaves[i]):
            raise ValueError(f"tables selects {paths[i]!r}, a scalar. A table needs rows.")
    return sorted(chosen)


def matching(tables: Tables, tree: Tree) -> set[str]:
    """The paths that `tables` selects, which may be none."""
    selectors = [tables] if isinstance(tables, str) or callable(tables) else tables
    return {k for k, x in by_path(tree).items() if any(_matches(s, k, x) for s in selectors)}


def _matches(selector: Any, path: str, leaf: Any) -> bool:
    if callable(selector):
        if isinstance(leaf, RowSparse):
            leaf = jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype))
        return bool(selector(path, leaf))
    if not isinstance(selector, str):
        raise TypeError(f'A path in tables must be a string such as "a/embed"; got {selector!r}.')
    pattern = selector.strip("/")
    literally = f"{path}/".startswith(f"{pattern}/")
    return literally or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")
