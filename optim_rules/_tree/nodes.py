"""Telling a tree's nodes apart by their class."""

import sys
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import numpy as np

from optim_rules._jax import raw_value
from optim_rules._tree.paths import Tree

Shape = tuple[int, ...]
Typed = jax.Array | jax.ShapeDtypeStruct


def is_array(x: object) -> TypeGuard[jax.Array]:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def has_type(x: object) -> bool:
    """Whether it is an array, or stands for one."""
    return is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def shape_of(leaf: object) -> Shape:
    return tuple(getattr(leaf, "shape", ()))


def unboxed(tree: Tree) -> Tree:
    """Takes arrays out of their NNX variables, whose sharding is wrong for another rank."""
    return map_instances(getattr(sys.modules.get("flax.nnx"), "Variable", ()), raw_value, tree)


def map_instances(kind: Any, function: Callable[[Any], object], tree: Tree) -> Tree:
    """Replaces the nodes of a class, or of a union of classes."""
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, kind))
    new = (function(x) if isinstance(x, kind) else x for x in leaves)
    return jax.tree.unflatten(structure, new)


def instances(kind: Any, tree: Tree) -> list[Any]:
    """The outermost nodes of a class, or of a union of classes."""
    return [x for x in jax.tree.leaves(tree, lambda x: isinstance(x, kind)) if isinstance(x, kind)]
