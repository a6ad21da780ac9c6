"""Walking parameter trees by path, with None and `RowSparse` as leaves."""

import dataclasses
import sys
from collections.abc import Collection, Mapping
from typing import Any

import jax

from optim_rules._jax import PyTreeDef
from optim_rules._rows.row_sparse import RowSparse

Tree = Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A value that is part of a tree's structure. JAX caches traces by it, as not by a closure."""

    value: Any


class LeafPath(tuple[str, ...]):
    """The keys from the root of a tree to a leaf. It prints as `encoder/embed`."""

    __slots__ = ()

    def __str__(self) -> str:
        return "/".join(self)

    def __repr__(self) -> str:
        return repr(str(self))


Paths = Collection[LeafPath]
Leaves = Mapping[LeafPath, jax.Array]


def is_leaf(x: object) -> bool:
    return x is None or isinstance(x, RowSparse)


def flatten(tree: Tree) -> tuple[list[LeafPath], list[Any], PyTreeDef]:
    """Returns the paths, the leaves and the structure."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    nodes = jax.tree.leaves_with_path(tree, lambda x: is_leaf(x) or isinstance(x, variable))
    # An NNX variable goes by its own name, without the attribute that holds its value.
    paths = [
        LeafPath(jax.tree_util.keystr((key,), simple=True) for key in outer + inner[1:])
        for outer, node in nodes
        for inner, _ in jax.tree.leaves_with_path(node, is_leaf)
    ]
    if len(set(paths)) < len(paths):
        twice = next(path for path in paths if paths.count(path) > 1)
        raise ValueError(f"Two leaves have the path {twice!r}. Give their keys different names.")
    return paths, *jax.tree.flatten(tree, is_leaf)


def by_path(tree: Tree) -> dict[LeafPath, Any]:
    """The leaves that are not None."""
    paths, leaves, _ = flatten(tree)
    return {path: leaf for path, leaf in zip(paths, leaves) if leaf is not None}


def owner_of(path: LeafPath, params: Paths) -> LeafPath | None:
    """The parameter that a slot belongs to: the longest of those in which its path ends."""
    ends = (LeafPath(path[k:]) for k in range(len(path) + 1))
    return next((end for end in ends if end in params), None)


def only(tree: Tree, leaves: Mapping[LeafPath, object]) -> Tree:
    """A tree like this one, with the given leaves and None for the others."""
    paths, _, structure = flatten(tree)
    return structure.unflatten(map(leaves.get, paths))


def filled_from(tree: Tree, leaves: Mapping[LeafPath, object]) -> Tree:
    """Replaces each leaf that is not None."""
    return only(tree, {path: leaves[path] for path in by_path(tree)})


def replace_by_path(tree: Tree, new: Mapping[LeafPath, object]) -> Tree:
    paths, leaves, structure = flatten(tree)
    return structure.unflatten(new.get(path, leaf) for path, leaf in zip(paths, leaves))
