"""Picking the tables out of a tree."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from optim_rules._rows.row_sparse import RowSparse
from optim_rules._tree.nodes import shape_of
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

T = TypeVar("T")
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
        chosen = select(tables, leaves := by_path(tree))
        return replace_by_path(tree, {k: table if k in chosen else other for k in leaves})

    return label


def select(tables: Tables, leaves: Mapping[LeafPath, T]) -> dict[LeafPath, T]:
    """The selected leaves. Each selector must match one."""
    if not leaves:  # optax.tree.map_params probes init with an empty tree.
        return {}
    if not isinstance(_selectors(tables), Sequence) or not tables:
        raise TypeError(
            f"tables must be a path, a list of them or a predicate on (path, leaf); got {tables!r}."
        )
    for selector in _selectors(tables):
        if not any(_matches(selector, str(path), leaf) for path, leaf in leaves.items()):
            raise ValueError(f"tables={selector!r} selects nothing. The paths are {[*leaves]}.")
    chosen = matching(tables, leaves)
    scalars = [path for path, leaf in chosen.items() if not shape_of(leaf)]
    if scalars:
        raise ValueError(f"tables selects {scalars[0]!r}, a scalar. A table needs rows.")
    return chosen


def matching(tables: Tables, leaves: Mapping[LeafPath, T]) -> dict[LeafPath, T]:
    """The leaves that `tables` selects, which may be none."""
    selectors = _selectors(tables)
    return {k: x for k, x in leaves.items() if any(_matches(s, str(k), x) for s in selectors)}


def _selectors(tables: Tables) -> Sequence[str | Callable[[str, Any], bool]]:
    return [tables] if isinstance(tables, str) or callable(tables) else tables


def _matches(selector: object, path: str, leaf: object) -> bool:
    if callable(selector):
        if isinstance(leaf, RowSparse):
            leaf = jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype))
        return bool(selector(path, leaf))
    if not isinstance(selector, str):
        raise TypeError(f'A path in tables must be a string such as "a/embed"; got {selector!r}.')
    pattern = selector.strip("/")
    literally = f"{path}/".startswith(f"{pattern}/")
    return literally or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")
