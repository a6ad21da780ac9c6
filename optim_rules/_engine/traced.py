"""A Python function as a jaxpr, from which its tree of results can be built again."""

from collections.abc import Callable, Iterable

import jax
from jax.extend.core import jaxpr_as_fun

from optim_rules._tree.nodes import map_instances
from optim_rules._tree.paths import Tree


class Traced:
    """`function(*args)`. The jaxpr's inputs and outputs are the arrays in those trees, in order.

    Attributes:
        types: its result, with types in place of arrays.
    """

    def __init__(self, function: Callable[..., Tree], *args: Tree) -> None:
        trace = jax.make_jaxpr(lambda *args: kept(function(*args)), return_shape=True)
        self.jaxpr, self.types = trace(*args)

    def __call__(self, *args: Tree) -> Tree:
        return self.result(jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(args)))

    def result(self, outputs: Iterable[object]) -> Tree:
        result = jax.tree.unflatten(jax.tree.structure(self.types), outputs)
        return map_instances(_Kept, lambda x: x.value, result)


def kept(tree: Tree) -> Tree:
    """Makes the leaves that are not arrays a part of the tree's structure, until `result`."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else _Kept(x), tree)


@jax.tree_util.register_static
class _Kept:
    """A leaf of the result that is not an array."""

    def __init__(self, value: object) -> None:
        self.value = value
