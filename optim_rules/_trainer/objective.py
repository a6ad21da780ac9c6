"""The user's loss under the Trainer's conventions, and its gradient over a batch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from optim_rules._catch_up.tables import Lagging
from optim_rules._grad.survey import passed_through
from optim_rules._grad.traced import Leaves, Traced, as_loss
from optim_rules._grad.transport import accumulate_with_state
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
    """

    loss: jax.Array
    rest: Tree
    written: dict[LeafPath, jax.Array]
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
            with batches.unchanged(batch):
                loss, state, aux = self._parts(self.loss_fn(model, *state, batch))
            if nnx_structure(rest) is None:
                new, rest = leaves, rest_of_model(rest)
            else:
                new, rest = split(model)
                new = by_path(new)
            written = {
                path: x for path, x in new.items() if x is not leaves[path] and path not in same
            }
            rest = Stateful(rest, state) if self.has_state else rest
            return Outcome(as_loss(loss) / self.microbatches, rest, written, aux)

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
        # A transformation such as `nnx.remat` assigns each parameter its own value.
        sources = passed_through(first).written if first.types.written else {}
        same = [path for path, source in sources.items() if path == source]
        return traced(same, raw_keys) if same else first

    def gradient(
        self, traced: Traced, run: Run, batch: Tree, strategy: Strategy, lagging: Sequence[Lagging]
    ) -> tuple[Outcome, Tree]:
        leaves, tables = by_path(run.stored), [*strategy.entries, *strategy.scattered]
        gradient = functools.partial(
            traced.gradient, divisions=strategy.exchanged, as_dense=strategy.scattered
        )

        def part(state: tuple[Tree, Leaves], batch: Tree) -> tuple[Tree, Tree, Tree]:
            rest, written = state
            outcome, grads = gradient({**leaves, **written}, (rest, batch), tables, lagging)
            state = outcome.rest, outcome.written
            return state, (outcome.loss, only(run.stored, grads)), outcome.aux

        state = run.rest, {path: leaves[path] for path in traced.types.written}
        if self.microbatches == 1:
            state, (loss, grads), aux = part(state, batch)
        else:
            parts = batches.in_parts(batch, self.microbatches, traced)
            state, (loss, grads), aux = accumulate_with_state(part, state, parts)
        return Outcome(loss, state[0], state[1], aux), grads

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


def _is_pair(x: object) -> bool:
    return isinstance(x, tuple | list) and len(x) == 2
