"""Taking a model apart into a run's arrays, and putting it together again."""

import sys
from collections.abc import Collection
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._grad.gradients import trainable
from optim_rules._jax import PyTreeDef
from optim_rules._state import Run, Stateful
from optim_rules._tree.nodes import has_type, instances, map_instances, unboxed
from optim_rules._tree.paths import LeafPath, Static, Tree, by_path, is_leaf, only


class _OtherState(NamedTuple):
    """All of an NNX module but its parameters' values."""

    skeleton: Static
    values: Tree


def split(model: Tree, paths: Collection[LeafPath] | None = None) -> tuple[Tree, Tree]:
    """The trained arrays, and the rest. In the rest, whatever is not an array is static.

    Args:
        model: the parameters or the module.
        paths: those of the trained arrays, if the model comes from a run.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx and instances(nnx.Module, model):
        if paths is None:
            model = jax.tree.map(_float_as_array, model, is_leaf=lambda x: _is_nnx(nnx, x))
            paths = trainable(map_instances(nnx.Pytree | nnx.Variable, lambda _: None, model))

        def is_trained(keys: tuple[object, ...], _: object) -> bool:
            return LeafPath(map(str, keys)) in paths

        graph, *states = nnx.split(model, nnx.Any(nnx.Param, is_trained), ...)
        weights, values = (nnx.to_pure_dict(state, unboxed) for state in states)
        return weights, _OtherState(Static((graph, jax.tree.structure(states))), values or None)
    leaves = by_path(model)
    trained = trainable(model) if paths is None else {path: leaves[path] for path in paths}
    rest = {k: x if has_type(x) else Static(x) for k, x in leaves.items() if k not in trained}
    return only(model, trained), only(model, rest) if rest else None


def _is_nnx(nnx: ModuleType, x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _float_as_array(x: object) -> object:
    return jnp.asarray(x) if isinstance(x, float) else x


def merge(weights: Tree, rest: Tree) -> Tree:
    """The model. `rest` is that of a run, or from `split`."""
    rest = rest_of_model(rest)
    if isinstance(rest, _OtherState):
        graph, structure = rest.skeleton.value
        states = structure.unflatten(jax.tree.leaves([weights, rest.values]))
        return sys.modules["flax.nnx"].merge(graph, *states)
    if rest is None:
        return weights

    def either(weight: Tree, other: Tree) -> Tree:
        return weight if other is None else other.value if isinstance(other, Static) else other

    return jax.tree.map(either, weights, rest, is_leaf=is_leaf)


def rest_of_model(rest: Tree) -> Tree:
    return rest.rest if isinstance(rest, Stateful) else rest


def nnx_structure(rest: Tree) -> PyTreeDef | None:
    """For an NNX module, the tree of `nnx.state(model, nnx.Param)`."""
    rest = rest_of_model(rest)
    return rest.skeleton.value[1].children()[0] if isinstance(rest, _OtherState) else None


def arguments(weights: Tree, rest: Tree) -> tuple[Tree, ...]:
    """What a user's function takes before the batch."""
    return merge(weights, rest), *([rest.model_state] if isinstance(rest, Stateful) else [])


def statistics(weights: Tree) -> list[LeafPath]:
    """The leaves that are a model's state by Linen's or Equinox's conventions, and not weights."""
    equinox = sys.modules.get("equinox")
    kinds = (equinox.nn.State, equinox.nn.StateIndex) if equinox else ()
    others = by_path(map_instances(kinds, lambda _: None, weights))
    return [path for path in by_path(weights) if path not in others or "batch_stats" in path]


def own_buffers(run: Run) -> Run:
    """Copies any array that the run holds twice, since a buffer can only be donated once."""
    seen: set[int] = set()

    def own(x: jax.Array) -> jax.Array:
        is_own = isinstance(x, jax.Array) and id(x) not in seen and not jax.typeof(x).weak_type
        seen.add(id(x))
        return x if is_own else jnp.array(x, jax.typeof(x).dtype)

    return jax.tree.map(own, run)
