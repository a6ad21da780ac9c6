"""A run, and taking a model apart into its arrays and back."""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._grad.gradients import trainable
from optim_rules._state import Run
from optim_rules._tree.nodes import is_array, unboxed
from optim_rules._tree.paths import Static, Tree, by_path, is_leaf, only


class _OtherState(NamedTuple):
    """All of an NNX module but its parameters' values."""

    skeleton: Static
    values: Tree


def split(model: Tree, *, warn: bool = False) -> tuple[Tree, Tree]:
    """The trained arrays, and the rest. In the rest, whatever is not an array is static."""
    nnx: Any = sys.modules.get("flax.nnx")
    if nnx and isinstance(model, nnx.Module):
        graph, *states = nnx.split(model, nnx.Param, ...)
        weights, values = (nnx.to_pure_dict(state, unboxed) for state in states)
        return weights, _OtherState(Static((graph, jax.tree.structure(states))), values or None)
    trained, leaves = trainable(model, warn=warn), by_path(model)
    rest = {k: x if is_array(x) else Static(x) for k, x in leaves.items() if k not in trained}
    return only(model, trained), only(model, rest) if rest else None


def merge(weights: Tree, rest: Tree) -> Tree:
    if isinstance(rest, _OtherState):
        graph, structure = rest.skeleton.value
        states = structure.unflatten(jax.tree.leaves([weights, rest.values]))
        return sys.modules["flax.nnx"].merge(graph, *states)
    if rest is None:
        return weights

    def either(weight: Tree, other: Tree) -> Tree:
        return weight if other is None else other.value if isinstance(other, Static) else other

    return jax.tree.map(either, weights, rest, is_leaf=is_leaf)


def own_buffers(run: Run) -> Run:
    """Copies any array that the run holds twice, since a buffer can only be donated once."""
    seen: set[int] = set()

    def own(x: jax.Array) -> jax.Array:
        is_own = isinstance(x, jax.Array) and id(x) not in seen and not jax.typeof(x).weak_type
        seen.add(id(x))
        return x if is_own else jnp.array(x, jax.typeof(x).dtype)

    return jax.tree.map(own, run)


def check_usable(run: object) -> Run:
    if not isinstance(run, Run):
        raise TypeError(
            f"Expected a run from trainer.init or trainer.step, got {type(run).__name__}. step "
            "returns (run, loss). To restore a saved run, give init's result as the target."
        )
    arrays = (x for x in jax.tree.leaves(run.stored) if not isinstance(x, jax.core.Tracer))
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in arrays):
        raise RuntimeError(
            "This run was donated to trainer.step or trainer.set_rows, which reuse its memory. Go "
            "on with the run that they returned: `run, loss = trainer.step(run, batch)`. To keep "
            "an old one, copy it first, with jax.tree.map(jnp.copy, run)."
        )
    return run
