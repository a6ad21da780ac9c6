"""From the transformation of dense training to the one that a `Trainer` runs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optim_rules._plan.call import Refusal
from optim_rules._plan.plan import Plan
from optim_rules._rules.row import working_dtype
from optim_rules._state import AnyExactState, AveragedState
from optim_rules._step import exact_mode
from optim_rules._step.exact import Exact
from optim_rules._step.exact_plans import plan_from_types
from optim_rules._step.lazy import LazyUpdate, OptaxUpdate, lazy
from optim_rules._step.update import Paths, Update, rule_of
from optim_rules._tree.nodes import instances
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
HELD_BACK = optax.MultiStepsState | optax.ApplyEvery  # The states of stages that accumulate.


class Chain:
    """A user's transformation, for one kind of model.

    Attributes:
        dense: the transformation, with the moving average if there is one.
        update: `dense`, by row.
    """

    def __init__(self, tx: Transformation, exact: bool, average: float | None) -> None:
        self.is_exact = exact
        self.dense = tx if average is None else _averaged(tx, average)
        self.update: Update
        if exact:
            self.update = exact_mode.exact(self.dense, ()).update
        elif average is not None:  # An absent row stands still, but its average goes on towards it.
            idle = OptaxUpdate(_averaged(_frozen(tx), average))
            self.update = Exact(LazyUpdate(self.dense), (), idle)
        else:
            is_lazy = (rule := rule_of(tx)) and rule.reading.absent_rows_move is False
            self.update = (tx if is_lazy else lazy(tx)).update

    def plan(self, weights: Tree, axes: Mapping[LeafPath, int], extra: Mapping[str, Tree]) -> Plan:
        """What listed rows of some tables would go through. It may raise a `Refusal`.

        Args:
            weights: the parameters.
            axes: for each table, through how many leading axes its ids run.
            extra: the extra arguments of `update`.
        """
        if self.is_exact:
            assert isinstance(self.update, Exact)
            return self.update.first_plan(weights, axes)
        front_end: Any = self.update.front_end if isinstance(self.update, Exact) else self.update
        plan, _ = plan_from_types(front_end, weights, axes, extra, summed=False)
        if plan.takes_entries and isinstance(self.update, Exact):
            raise ValueError(
                "This optimizer steps once for each of a row's entries, which a moving average "
                "cannot follow. Leave average= out, or use exact=True, which sums the entries."
            )
        return plan

    def refusals(self, weights: Tree, tables: list[LeafPath]) -> dict[LeafPath, str]:
        """Those of some leaves whose rows it does not treat separately, each with the reason."""
        try:
            self.plan(weights, dict.fromkeys(tables, 1), {})
            return {}
        except Refusal as refusal:
            reason, found = refusal.reason, dict[LeafPath, str]()
        for half in (tables[::2], tables[1::2]) if len(tables) > 1 else ():
            found |= self.refusals(weights, half)
        return found or dict.fromkeys(tables, reason)


def dense_state(state: Tree) -> Tree:
    """A run's state without its stamps and rings."""
    return state.inner if isinstance(state, AnyExactState) else state


@contextlib.contextmanager
def with_own_remedies() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise ValueError(
            f"A table in `tables` cannot be trained by row, since the chain mixes rows: "
            f"{refusal.reason}. Leave `tables` out, and the Trainer trains such a leaf densely; or "
            "give it another rule with optax.partition. To accumulate gradients, use microbatches."
        ) from None


def _averaged(tx: Transformation, decay: float) -> Transformation:
    """Keeps the average as one more slot, which exact mode brings up to date like any other."""

    def widened(x: jax.Array) -> jax.Array:
        return jnp.astype(x, working_dtype(x.dtype))

    def init(params: Tree) -> AveragedState:
        return AveragedState(tx.init(params), jax.tree.map(widened, params))

    def update(grads: Tree, state: AveragedState, params: Tree, **extra: object) -> Tree:
        updates, inner = tx.update(grads, state.inner, params, **extra)
        new = jax.tree.map(widened, optax.apply_updates(params, updates))
        average = optax.incremental_update(new, state.average, 1 - decay)
        old, new = by_path(state.average), by_path(average)
        for paths, was_made in _held_back(state.inner, inner):
            new |= {path: jnp.where(was_made, new[path], old[path]) for path in paths}
        return updates, AveragedState(inner, replace_by_path(average, new))

    return Transformation(init, update)


def _held_back(old: Tree, new: Tree) -> Iterator[tuple[Paths, jax.Array]]:
    """For each stage that accumulates gradients: its leaves, and whether it has made an update."""
    for before, after in zip(instances(HELD_BACK, old), instances(HELD_BACK, new)):
        if isinstance(after, optax.ApplyEvery):
            yield by_path(after.grad_acc), after.count == 0
        else:
            yield by_path(after.acc_grads), after.gradient_step != before.gradient_step


def _frozen(tx: Transformation) -> Transformation:
    return Transformation(tx.init, lambda g, state, _, **__: (optax.tree.zeros_like(g), state))
