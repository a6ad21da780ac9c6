"""The optimizer's part of the dense step that a `Trainer` writes."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from optim_rules._grad.lazy import HELD_BACK
from optim_rules._jax import as_array
from optim_rules._rules.row import working_dtype
from optim_rules._state import AveragedState, RoundedState, RunState
from optim_rules._step.apply import apply_updates
from optim_rules._trainer.run import statistics
from optim_rules._tree.nodes import instances
from optim_rules._tree.paths import Paths, Tree, by_path, owner_of, replace_by_path

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
_WRAPPERS = RunState, AveragedState, RoundedState


class Chain:
    """A user's transformation, for one kind of model, with the moving average if there is one.

    Attributes:
        has_stamps: absent rows may owe steps. In lazy mode, only their average does.
    """

    def __init__(
        self, tx: Transformation, exact: bool, average: float | None, rounding: str = "nearest"
    ) -> None:
        self.rounds_stochastically = rounding == "stochastic"
        self.tx = _in_float32(tx) if self.rounds_stochastically else tx
        self.is_exact = exact
        self.has_stamps = exact or average is not None
        self._decay = average

    def as_trained(self, weights: Tree) -> Tree:
        """The weights that the loss and the step work on."""
        return jax.tree.map(_widened, weights) if self.rounds_stochastically else weights

    def init(self, weights: Tree) -> Tree:
        state = jax.tree.map(as_array, self.tx.init(weights))
        return (
            state if self._decay is None else AveragedState(state, jax.tree.map(_widened, weights))
        )

    def step(
        self, grads: Tree, state: Tree, weights: Tree, extra: Mapping[str, object]
    ) -> tuple[Tree, Tree]:
        """The new weights and state."""
        old = state if self._decay is None else state.inner
        updates, inner = self.tx.update(grads, old, weights, **extra)
        weights = apply_updates(
            weights, replace_by_path(updates, dict.fromkeys(statistics(weights)))
        )
        if self._decay is None:
            return weights, inner
        average = optax.incremental_update(
            jax.tree.map(_widened, weights), state.average, 1 - self._decay
        )
        before = by_path(state.average)
        after = by_path(average)
        for paths, was_made in _held_back(old, inner):
            after |= {path: jnp.where(was_made, after[path], before[path]) for path in paths}
        return weights, AveragedState(inner, replace_by_path(average, after))

    def resting(self, weights: Tree, state: Tree) -> range:
        """The positions of the leaves whose absent rows stand still, among the two trees'."""
        own = state if self._decay is None else state.inner
        return range(0 if self.is_exact else len(jax.tree.leaves((weights, own))))


def slots_of(tables: Paths, weights: Tree, state: Tree) -> dict[int, int]:
    """The table of each slot that is named as one, by their positions among both trees' leaves."""
    arrays = by_path(weights)
    positions = {path: i for i, path in enumerate(arrays)}
    found = {}
    for i, (path, x) in enumerate(by_path(state).items(), len(arrays)):
        owner = owner_of(path, arrays)
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        if owner is not None and owner in tables and is_float and x.shape == arrays[owner].shape:
            found[i] = positions[owner]
    return found


def dense_state(state: Tree) -> Tree:
    """A run's state without its stamps and clocks."""
    return state.inner if isinstance(state, RunState) else state


def own_state(state: Tree) -> Tree:
    """The state of the user's transformation, without all that a run keeps around it."""
    return own_state(state.inner) if isinstance(state, _WRAPPERS) else state


def with_own_state(state: Tree, own: Tree) -> Tree:
    is_wrapped = isinstance(state, _WRAPPERS)
    return state._replace(inner=with_own_state(state.inner, own)) if is_wrapped else own


def seed_of(state: Tree) -> jax.Array | None:
    """The seed of stochastic rounding, if the run has one."""
    return next((x.seed for x in instances(RoundedState, state)), None)


def _in_float32(tx: Transformation) -> Transformation:
    def init(weights: Tree) -> RoundedState:
        return RoundedState(tx.init(jax.tree.map(_widened, weights)), jnp.uint32(0))

    def update(grads: Tree, state: RoundedState, weights: Tree, **extra: object) -> Tree:
        grads, weights = jax.tree.map(_widened, (grads, weights))
        updates, inner = tx.update(grads, state.inner, weights, **extra)
        return updates, RoundedState(inner, state.seed + jnp.uint32(1))

    return Transformation(init, update)


def _widened(x: jax.Array) -> jax.Array:
    return jnp.astype(x, working_dtype(x.dtype))


def _held_back(old: Tree, new: Tree) -> Iterator[tuple[Paths, jax.Array]]:
    """For each stage that accumulates gradients: its leaves, and whether it has made an update."""
    for before, after in zip(instances(HELD_BACK, old), instances(HELD_BACK, new)):
        if isinstance(after, optax.ApplyEvery):
            yield by_path(after.grad_acc), after.count == 0
        else:
            yield by_path(after.acc_grads), after.gradient_step != before.gradient_step
