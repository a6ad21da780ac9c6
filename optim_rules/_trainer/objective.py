"""The user's loss under the Trainer's conventions, and its gradient over a batch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._catch_up.tables import Lagging
from optim_rules._grad.survey import passed_through
from optim_rules._grad.traced import Leaves, Traced, as_loss
from optim_rules._grad.transport import accumulate_with_state
from optim_rules._program.graph import Graph, dependents, ordered
from optim_rules._state import Run, Stateful
from optim_rules._step.update import Paths
from optim_rules._trainer import batches
from optim_rules._trainer.run import arguments, nnx_structure, rest_of_model, split, statistics
from optim_rules._trainer.strategy import Strategy
from optim_rules._tree.paths import LeafPath, Tree, by_path, only, replace_by_path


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
    loss_fn: Callable[..., Any]
    has_aux: bool
    has_state: bool
    microbatches: int

    def trace(self, weights: Tree, rest: Tree, batch: Tree) -> Traced:
        """A function of the weights, the rest and one microbatch, which returns an `Outcome`."""

        def outcome(same: Paths, leaves: Leaves, rest: Tree, batch: Tree) -> Outcome:
            leaves = {**leaves, **{k: lax.stop_gradient(leaves[k]) for k in statistics(weights)}}
            model, *state = arguments(replace_by_path(weights, leaves), rest)
            call = functools.partial(self.loss_fn, model, *state, batch)
            result, changes = batches.with_changes(call, batch)
            loss, state, aux = self._parts(result)
            if nnx_structure(rest) is None:
                new, rest = leaves, rest_of_model(rest)
            else:
                new, rest = split(model, leaves)
                new = by_path(new)
            written = {
                path: x for path, x in new.items() if x is not leaves[path] and path not in same
            }
            rest = Stateful(rest, state) if self.has_state else rest
            return Outcome(as_loss(loss) / self.microbatches, rest, written, changes, aux)

        def traced(same: Paths, raw_keys: bool) -> Traced:
            part = batches.one_part(batch, self.microbatches, raw_keys)
            return Traced(functools.partial(outcome, same), by_path(weights), rest, part)

        try:
            first = traced((), raw_keys := False)
        except (TypeError, ValueError):
            # Only the loss can tell a `jax.random.PRNGKey` from two ids.
            if self.microbatches == 1 or not any(map(batches.is_raw_key, jax.tree.leaves(batch))):
                raise
            first = traced((), raw_keys := True)
        _check_statistics_stand_still(first, statistics(weights), len(jax.tree.leaves(batch)))
        # A transformation such as `nnx.remat` assigns each parameter its own value.
        sources = passed_through(first).written if first.types.written else {}
        same = [path for path, source in sources.items() if path == source]
        return traced(same, raw_keys) if same else first

    def gradient(
        self, traced: Traced, run: Run, batch: Tree, strategy: Strategy, lagging: Sequence[Lagging]
    ) -> tuple[Outcome, Tree]:
        leaves, tables = by_path(run.stored), [*strategy.entries, *strategy.scattered]
        gradient = functools.partial(
            traced.gradient,
            divisions=strategy.exchanged,
            summed=not strategy.plan.takes_entries,
            as_dense=strategy.scattered,
        )

        def part(state: tuple[Tree, Leaves], batch: Tree) -> tuple[Tree, Tree, Tree]:
            rest, written = state
            outcome, grads = gradient({**leaves, **written}, (rest, batch), tables, lagging)
            state = outcome.rest, outcome.written
            return state, (outcome.loss, only(run.stored, grads)), (outcome.changes, outcome.aux)

        state = run.rest, {path: leaves[path] for path in traced.types.written}
        if self.microbatches == 1:
            state, (loss, grads), (changes, aux) = part(state, batch)
        else:
            parts = batches.in_parts(batch, self.microbatches, traced)
            state, (loss, grads), (changes, aux) = accumulate_with_state(part, state, parts)
            changes = {i: _of_last_part(x) for i, x in changes.items()}
        return Outcome(loss, state[0], state[1], changes, aux), grads

    def _parts(self, result: Any) -> tuple[Tree, Tree, Tree]:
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
    """Each microbatch draws from its own key, and leaves the same count of draws."""
    if changes.ndim > 1 or not jnp.issubdtype(changes.dtype, jnp.integer):
        raise ValueError(
            "The loss assigns to an NNX variable in the batch, which is cut into microbatches. "
            "Keep that variable in the model."
        )
    return changes[-1]


def _check_statistics_stand_still(traced: Traced, paths: Paths, batch_leaves: int) -> None:
    """Refuses statistics among the parameters, unless the loss only reads them."""
    if not paths:
        return
    graph = Graph(traced.jaxpr)
    batch = graph.inputs[len(graph.inputs) - batch_leaves :]
    nodes = ordered([*graph.outputs, *graph.effects])
    behind_loss, after_batch = set(ordered(graph.outputs[:1])), dependents(nodes, batch)
    for path, leaf in zip(traced.paths, graph.inputs):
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


def _is_pair(x: object) -> bool:
    return isinstance(x, tuple | list) and len(x) == 2
