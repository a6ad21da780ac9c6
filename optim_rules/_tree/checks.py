"""Errors for trees and shapes that do not agree."""

from collections.abc import Mapping
from typing import Any

import jax

from optim_rules._jax import PyTreeDef
from optim_rules._tree.nodes import Shape, shape_of
from optim_rules._tree.paths import LeafPath, Tree, flatten, is_leaf


def leaves_like(reference: Tree, reference_name: str, tree: Tree, name: str) -> list[Any]:
    """Flattens `tree`, which must have the structure of `reference`."""
    structure: PyTreeDef
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    if structure != jax.tree.structure(reference, is_leaf):
        raise mismatch(reference, reference_name, tree, name)
    return leaves


def mismatch(reference: Tree, reference_name: str, tree: Tree, name: str) -> ValueError:
    ours, _, structure = flatten(tree)
    theirs, _, expected = flatten(reference)
    missing = [path for path in theirs if path not in ours]
    if missing:
        problem = f"{missing} missing from {name}"
    elif missing := [path for path in ours if path not in theirs]:
        problem = f"{missing} missing from {reference_name}"
    else:
        problem = "the containers differ"
    return ValueError(
        f"The trees of {name} and {reference_name} do not match: {problem}.\n"
        f"  {name}: {structure}\n  {reference_name}: {expected}"
    )


def differences(expected: Mapping[LeafPath, Any], given: Mapping[LeafPath, Any]) -> str:
    """How the paths and shapes of the given leaves are not those expected. Empty if they are."""
    lacking, extra = (
        [k for k in a if k not in b] for a, b in ((expected, given), (given, expected))
    )
    shapes = {k: (shape_of(given[k]), shape_of(x)) for k, x in expected.items() if k in given}
    found = [f"{k!r} has shape {a}, not {b}" for k, (a, b) in shapes.items() if a != b]
    found += [f"it lacks {path!r}" for path in lacking] + [
        f"it also has {path!r}" for path in extra
    ]
    return "; ".join(found[:6] + [f"and {len(found) - 6} more"] * (len(found) > 6))


def check_shape(path: LeafPath, name: str, leaf: object, other: str, shape: Shape) -> None:
    if shape_of(leaf) != shape:
        raise ValueError(
            f"At {path!r}, the {name} has shape {shape_of(leaf)}, but the {other} calls for "
            f"{shape}. Shapes must be equal; nothing is broadcast."
        )
