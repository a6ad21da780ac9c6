"""From the transformation of dense training to the one that a `Trainer` runs."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optim_rules._core.row import working_dtype
from optim_rules._engine.tree import RuleUpdate
from optim_rules._exact import mode
from optim_rules._exact.update import Exact
from optim_rules._lazy import lazy
from optim_rules._state import AveragedState
from optim_rules._tree.paths import Tree
from optim_rules._tree.selection import Tables

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


def for_tables(tx: Any, tables: Tables, *, exact: bool, average: float | None) -> Transformation:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"tx must be an Optax transformation, got {type(tx).__name__}.")
    if isinstance(tx.update, Exact):
        raise TypeError("tx must be that of dense training: the Trainer adds sparse.exact itself.")
    if average is not None and not (isinstance(average, int | float) and 0 <= average < 1):
        raise ValueError(f"average must be a decay in [0, 1), such as 0.999; got {average!r}.")
    tx = optax.with_extra_args_support(tx)
    if exact:
        return mode.exact(tx if average is None else _averaged(tx, average), tables)
    if average is not None:  # An absent row stands still, but its average goes on towards it.
        update = Exact(_averaged(tx, average), tables, idle_tx=_averaged(_frozen(tx), average))
        return Transformation(update.init, update)
    is_lazy = isinstance(tx.update, RuleUpdate) and tx.update.rule.reading.absent_rows_move is False
    return tx if is_lazy else lazy(tx)


def _averaged(tx: Transformation, decay: float) -> Transformation:
    """Keeps the average as one more slot, which exact mode brings up to date like any other."""

    def widened(x: jax.Array) -> jax.Array:
        return jnp.astype(x, working_dtype(x.dtype))

    def init(params: Tree) -> AveragedState:
        return AveragedState(tx.init(params), jax.tree.map(widened, params))

    def update(updates: Tree, state: AveragedState, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        updates, inner = tx.update(updates, state.inner, params, **extra)
        new = jax.tree.map(widened, optax.apply_updates(params, updates))
        return updates, AveragedState(
            inner, optax.incremental_update(new, state.average, 1 - decay)
        )

    return Transformation(init, update)


def _frozen(tx: Transformation) -> Transformation:
    return Transformation(
        tx.init, lambda updates, state, _, **__: (optax.tree.zeros_like(updates), state)
    )
