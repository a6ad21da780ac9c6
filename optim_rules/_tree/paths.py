"""Walking parameter trees by path, with None and `RowSparse` as leaves."""

import dataclasses
import sys
from typing import Any

import jax

from optim_rules._compat import raw_value
from optim_rules._rows.row_sparse import RowSparse

Tree = Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A value that is part of a tree's structure. JAX caches traces by it, as not by a closure."""

    value: Any


def is_leaf(x: Any) -> bool:
    return x is None or isinstance(x, RowSparse)


def flatten(tree: Tree) -> tuple[list[str], list[Any], Any]:
    """Returns paths such as "encoder/embed", the leaves, and the structure."""
    # An NNX variable goes by its own name, without the attribute that holds its value.
    nodes = jax.tree.leaves_with_path(tree, lambda x: is_leaf(x) or _is_variable(x))
    paths = [
        jax.tree_util.keystr(path, simple=True, separator="/")
        for path, node in nodes
        for _ in jax.tree.leaves(node, is_leaf)
    ]
    return paths, *jax.tree.flatten(tree, is_leaf)


def by_path(tree: Tree) -> dict[str, Any]:
    """The leaves that are not None."""
    paths, leaves, _ = flatten(tree)
    return {path: leaf for path, leaf in zip(paths, leaves) if leaf is not None}


def leaves_like(reference: Tree, reference_name: str, tree: Tree, name: str) -> list[Any]:
    """Flattens `tree`, which must have the structure of `reference`."""
    structure: Any  # JAX ships no type for it.
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    if structure != jax.tree.structure(reference, is_leaf):
        raise mismatch(reference, reference_name, tree, name)
    return leaves


def mismatch(reference: Tree, reference_name: str, tree: Tree, name: str) -> ValueError:
    (ours, _, structure), (theirs, _, expected) = flatten(tree), flatten(reference)
    if missing := [path for path in theirs if path not in ours]:
        problem = f"{missing} missing from {name}"
    elif missing := [path for path in ours if path not in theirs]:
        problem = f"{missing} missing from {reference_name}"
    else:
        problem = "the containers differ"
    return ValueError(
        f"The trees of {name} and {reference_name} do not match: {problem}.\n"
        f"  {name}: {structure}\n  {reference_name}: {expected}"
    )


def check_shape(path: str, name: str, leaf: Any, other_name: str, shape: tuple[int, ...]) -> None:
    if shape_of(leaf) != shape:
        raise ValueError(
            f"At {path!r}, the {name} has shape {shape_of(leaf)}, but the {other_name} calls for "
            f"{shape}. Shapes must be equal; nothing is broadcast."
        )


def shape_of(leaf: Any) -> tuple[int, ...]:
    return tuple(getattr(leaf, "shape", ()))


def replace_by_path(tree: Tree, new: dict[str, Any]) -> Tree:
    paths, leaves, structure = flatten(tree)
    return structure.unflatten(new.get(path, leaf) for path, leaf in zip(paths, leaves))


def unboxed(tree: Tree) -> Tree:
    """Takes arrays out of their NNX variables, whose sharding is wrong for another rank."""
    return jax.tree.map(
        lambda x: raw_value(x) if _is_variable(x) else x, tree, is_leaf=_is_variable
    )


def _is_variable(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("flax.nnx"), "Variable", ()))
