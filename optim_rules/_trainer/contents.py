"""What a checkpoint holds: a dense loop's trees, with no stamps and no rings."""

import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from optim_rules._state import AveragedState, RoundedState, Stateful
from optim_rules._trainer.optimizer import own_state, seed_of, with_own_state
from optim_rules._trainer.run import nnx_structure, rest_of_model
from optim_rules._tree.nodes import map_instances, unboxed
from optim_rules._tree.paths import (
    LeafPath,
    Leaves,
    Tree,
    by_path,
    filled_from,
    owner_of,
    replace_by_path,
)


def contents(weights: Tree, rest: Tree, state: Tree) -> dict[str, Tree]:
    """The parts of a checkpoint, from a flushed run's weights, rest and dense state."""
    own = rest_of_model(rest)
    parts = dict(params=weights, opt_state=own_state(state), rounding=seed_of(state))
    if nnx_structure(rest) is not None:
        parts["nnx_state"] = own.values
    elif own is not None:
        parts["params"] = replace_by_path(weights, by_path(own))
    if isinstance(rest, Stateful):
        parts["model_state"] = rest.model_state
    if isinstance(state, AveragedState):
        parts["average"] = state.average
    return unboxed({name: part for name, part in parts.items() if part is not None})


def from_contents(weights: Tree, rest: Tree, state: Tree, leaves: Leaves) -> tuple[Tree, ...]:
    """Undoes `contents`, given trees like its arguments and the leaves of its result."""

    def part(name: str, tree: Tree) -> Tree:
        return filled_from(tree, below(name, leaves))

    own = rest_of_model(rest)
    is_nnx = nnx_structure(rest) is not None
    own = own._replace(values=part("nnx_state", own.values)) if is_nnx else part("params", own)
    if isinstance(rest, Stateful):
        own = Stateful(own, part("model_state", rest.model_state))
    state = with_own_state(state, part("opt_state", own_state(state)))
    state = map_instances(RoundedState, lambda x: x._replace(seed=part("rounding", x.seed)), state)
    if isinstance(state, AveragedState):
        state = state._replace(average=part("average", state.average))
    return part("params", weights), own, state


def below(name: str, leaves: Leaves) -> Leaves:
    return {LeafPath(path[1:]): x for path, x in leaves.items() if path[0] == name}


def shardings(leaves: Leaves) -> dict[LeafPath, Sharding]:
    """Where to restore each leaf of a checkpoint.

    A leaf whose path ends in a parameter's is divided as that is. The others are replicated.
    """
    params = below("params", leaves)
    placed: dict[LeafPath, Any] = {path: x for path, x in params.items() if _is_on_mesh(x)}
    if not placed:
        first = getattr(next(iter(params.values())), "sharding", None)
        is_device = isinstance(first, jax.sharding.SingleDeviceSharding)
        return dict.fromkeys(leaves, first if first and is_device else jnp.zeros(()).sharding)
    whole = NamedSharding(next(iter(placed.values())).sharding.mesh, PartitionSpec())

    def place(path: LeafPath, leaf: jax.Array) -> Sharding:
        owner = owner_of(path, placed)
        if owner is None:
            return leaf.sharding if _is_on_mesh(leaf) else whole
        param = placed[owner]
        shared = sum(itertools.takewhile(bool, map(operator.eq, leaf.shape, param.shape)))
        return param.sharding.update(spec=PartitionSpec(*param.sharding.spec[:shared]))

    return {path: place(path, leaf) for path, leaf in leaves.items()}


def _is_on_mesh(x: object) -> bool:
    return isinstance(getattr(getattr(x, "sharding", None), "mesh", None), Mesh)
