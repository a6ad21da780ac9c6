"""From the transformation of dense training to the one that a `Trainer` runs."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from optim_rules._rules.row import working_dtype
from optim_rules._state import AveragedState
from optim_rules._step import exact_mode
from optim_rules._step.exact import Exact
from optim_rules._step.lazy import LazyUpdate, OptaxUpdate, lazy
from optim_rules._step.update import Update, ours, rule_of
from optim_rules._tree.paths import Tree
from optim_rules._tree.selection import Tables

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


def for_tables(
    tx: optax.GradientTransformation, tables: Tables, *, exact: bool, average: float | None
) -> tuple[Update, Callable[[Tree], Tree]]:
    """The update to run, and what makes its state but for exact mode's stamps and rings."""
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"tx must be an Optax transformation, got {type(tx).__name__}.")
    if isinstance(ours(tx), Exact):
        raise TypeError("tx must be that of dense training: the Trainer adds sparse.exact itself.")
    if average is not None and not (isinstance(average, int | float) and 0 <= average < 1):
        raise ValueError(f"average must be a decay in [0, 1), such as 0.999; got {average!r}.")
    tx = optax.with_extra_args_support(tx)
    dense = tx if average is None else _averaged(tx, average)
    if exact:
        return exact_mode.exact(dense, tables).update, dense.init
    if average is not None:  # An absent row stands still, but its average goes on towards it.
        idle = OptaxUpdate(_averaged(_frozen(tx), average))
        return Exact(LazyUpdate(dense), tables, idle), dense.init
    is_lazy = (rule := rule_of(tx)) and rule.reading.absent_rows_move is False
    return (tx if is_lazy else lazy(tx)).update, dense.init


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
        return updates, AveragedState(inner, average)

    return Transformation(init, update)


def _frozen(tx: Transformation) -> Transformation:
    return Transformation(tx.init, lambda g, state, _, **__: (optax.tree.zeros_like(g), state))
