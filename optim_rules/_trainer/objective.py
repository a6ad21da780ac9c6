"""The user's loss under the Trainer's conventions, and its gradient over a batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from optim_rules._engine.traced import Traced, kept
from optim_rules._grad.control_flow import differentiable
from optim_rules._grad.gradients import as_loss
from optim_rules._grad.transport import summed_in_turn
from optim_rules._program.graph import Graph, dependents, ordered
from optim_rules._state import Stateful
from optim_rules._trainer import batches
from optim_rules._trainer.run import arguments, nnx_structure, rest_of_model, split, statistics
from optim_rules._tree.paths import LeafPath, Leaves, Paths, Tree, by_path, replace_by_path


class Outcome(NamedTuple):
    """What a call of the loss leaves behind.

    Attributes:
        rest: the run's, as the loss has changed it.
        written: the parameters that it has assigned to, as `nnx.SpectralNorm` does.
        changes: what it has assigned to the batch's variables.
    """

    loss: jax.Array
    rest: Tree
    written: dict[LeafPath, jax.Array]
    changes: dict[int, jax.Array]
    aux: Tree


@dataclasses.dataclass(frozen=True)
class Objective:
    loss_fn: Callable[..., Tree]
    has_aux: bool
    has_state: bool
    microbatches: int
    is_widened: bool  # The loss gets 16-bit weights as float32.

    def trace(self, weights: Tree, rest: Tree, batch: Tree) -> Traced:
        """A function of the weights, the rest and one microbatch, which returns an `Outcome`."""

        def outcome(same: Paths, weights: Tree, rest: Tree, batch: Tree) -> Outcome:
            narrow = _narrow_dtypes(rest) if self.is_widened else {}
            leaves = by_path(weights)
            leaves |= {k: lax.stop_gradient(leaves[k]) for k in statistics(weights)}
            model, *state = arguments(replace_by_path(weights, leaves), rest)
            call = functools.partial(self.loss_fn, model, *state, batch)
            result, changes = batches.with_changes(call, batch)
            loss, state, aux = self._parts(result)
            if nnx_structure(rest) is None:
                new = leaves
                rest = rest_of_model(rest)
            else:
                new, rest = split(model, leaves)
                new = by_path(new)
            written = {
                path: x for path, x in new.items() if x is not leaves[path] and path not in same
            }
            rest = Stateful(rest, state) if self.has_state else rest
            if narrow:  # The widened weights would widen the model's state too.
                own = {k: x.astype(narrow[k]) for k, x in by_path(rest).items() if k in narrow}
                rest = replace_by_path(rest, own)
            return Outcome(as_loss(loss) / self.microbatches, rest, written, changes, aux)

        def traced(same: Paths, raw_keys: bool) -> Traced:
            part = batches.one_part(batch, self.microbatches, raw_keys)
            return Traced(functools.partial(outcome, same), weights, rest, part)

        try:
            first = traced((), raw_keys := False)
        except (TypeError, ValueError):
            # Only the loss can tell a `jax.random.PRNGKey` from two ids.
            if self.microbatches == 1 or not any(map(batches.is_raw_key, jax.tree.leaves(batch))):
                raise
            first = traced((), raw_keys := True)
        _check_statistics_stand_still(first, weights, len(jax.tree.leaves(batch)))
        same = _assigned_their_own_values(first, weights)
        return traced(same, raw_keys) if same else first

    def gradient(
        self, traced: Traced, weights: Tree, rest: Tree, batch: Tree
    ) -> tuple[Outcome, Tree]:
        """The dense gradient of a loss from `trace`, over all the microbatches."""

        def loss(weights: Tree, rest: Tree, batch: Tree) -> tuple[jax.Array, Outcome]:
            outcome = traced(weights, rest, batch)
            return outcome.loss, kept(outcome)

        def part(state: tuple[Tree, Leaves], batch: Tree) -> tuple[Tree, Tree, Tree]:
            rest, written = state
            grads, outcome = jax.grad(differentiable(loss), has_aux=True)(
                replace_by_path(weights, written), rest, batch
            )
            state = outcome.rest, outcome.written
            return state, (outcome.loss, grads), (outcome.changes, outcome.aux)

        state = rest, {path: by_path(weights)[path] for path in traced.types.written}
        if self.microbatches == 1:
            state, (value, grads), (changes, aux) = part(state, batch)
        else:
            parts = batches.in_parts(batch, self.microbatches, traced)
            state, (value, grads), (changes, aux) = summed_in_turn(part, state, parts)
            changes = {i: _of_last_part(x) for i, x in changes.items()}
        return Outcome(value, state[0], state[1], changes, aux), grads

    def _parts(self, result: Tree) -> tuple[Tree, Tree, Tree]:
        """The loss, the model's state and the auxiliary results."""
        names = ["model_state"] * self.has_state + ["aux"] * self.has_aux
        if not names and not isinstance(result, tuple | list):
            return result, None, None
        if names and _is_pair(result) and (len(names) == 1 or _is_pair(result[1])):
            named = dict(zip(names, result[1] if len(names) == 2 else result[1:]))
            return result[0], named.get("model_state"), named.get("aux")
        raise TypeError(
            "loss_fn must return a scalar; (loss, aux) if has_aux=True; (loss, model_state) if "
            "has_state=True; and (loss, (model_state, aux)) with both."
        )


def _of_last_part(changes: jax.Array) -> jax.Array:
    """What the microbatches have assigned to a variable of the batch.

    Each microbatch draws from its own key, and leaves the same count of draws.
    """
    if changes.ndim > 1 or not jnp.issubdtype(changes.dtype, jnp.integer):
        raise ValueError(
            "The loss assigns to an NNX variable in the batch, which is cut into microbatches. "
            "Keep that variable in the model."
        )
    return changes[-1]


def _assigned_their_own_values(traced: Traced, weights: Tree) -> list[LeafPath]:
    """The parameters that the loss assigns to without changing them, as `nnx.remat` does to all."""
    if not traced.types.written:
        return []
    graph = Graph(traced.jaxpr)
    written = traced.result(graph.outputs).written
    return [path for path, x in zip(by_path(weights), graph.inputs) if written.get(path) is x]


def _check_statistics_stand_still(traced: Traced, weights: Tree, batch_leaves: int) -> None:
    """Refuses statistics among the parameters, unless the loss only reads them."""
    paths = statistics(weights)
    if not paths:
        return
    graph = Graph(traced.jaxpr)
    batch = graph.inputs[len(graph.inputs) - batch_leaves :]
    nodes = graph.needed
    behind_loss = set(ordered(graph.outputs[:1]))
    after_batch = dependents(nodes, batch)
    for path, leaf in zip(by_path(weights), graph.inputs):
        if path not in paths:
            continue
        # A layer in training mode leaves them out of the loss, or blends the batch's own in.
        alike = dependents((x for x in nodes if x.shape == leaf.shape), [leaf])
        if leaf not in behind_loss or not alike.isdisjoint(after_batch):
            raise ValueError(
                f"The parameters hold {path!r}, which is a model's state, like Linen's "
                "batch_stats, and would never be updated. Build the Trainer with has_state=True, "
                "and give it as model_state."
            )


def _narrow_dtypes(tree: Tree) -> dict[LeafPath, DTypeLike]:
    return {k: x.dtype for k, x in by_path(tree).items() if x.dtype in (jnp.bfloat16, jnp.float16)}


def _is_pair(x: object) -> bool:
    return isinstance(x, tuple | list) and len(x) == 2
