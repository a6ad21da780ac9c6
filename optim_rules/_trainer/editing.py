"""Replacing and appending rows in mid-run."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optim_rules._backends.xla.movement import replicate, write_rows
from optim_rules._exact.update import Exact
from optim_rules._rows.helpers import check_distinct
from optim_rules._rows.ids import checked_ids
from optim_rules._state import ClockedState, Run
from optim_rules._trainer.run import own_buffers
from optim_rules._tree.paths import Tree, by_path, replace_by_path, shape_of


def set_rows(tx: Any, run: Run, path: str, ids: Any, rows: Any) -> Run:
    table = by_path(run.stored)[path]
    checked = checked_ids(ids, len(table), "ids")
    check_distinct(ids, len(table), "ids")
    rows = _checked_rows(rows, checked.shape, table)
    return _set_rows(tx, path, run, checked.ravel(), rows) if len(rows) else run


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _set_rows(tx: Any, path: str, run: Run, ids: jax.Array, rows: jax.Array) -> Run:
    return _with_fresh_rows(tx, run, path, rows, lambda old, new: write_rows(old, ids, new))


def grow(tx: Any, run: Run, path: str, rows: Any) -> Run:
    """`run` must be flushed."""

    def append(old: jax.Array, new: jax.Array) -> jax.Array:
        return jax.device_put(
            jnp.concatenate([replicate(old), new.astype(old.dtype)]), old.sharding
        )

    rows = _checked_rows(rows, shape_of(jnp.asarray(rows))[:1], by_path(run.stored)[path])
    grown = _with_fresh_rows(tx, jax.tree.map(jnp.copy, run), path, rows, append)
    if isinstance(grown.state, ClockedState):  # The length of a history follows that of its table.
        history = jax.eval_shape(tx.init, grown.stored).history
        grown = grown._replace(
            state=grown.state._replace(history=jax.tree.map(jnp.zeros_like, history))
        )
    return own_buffers(grown)


def _with_fresh_rows(tx: Any, run: Run, path: str, rows: jax.Array, put: Any) -> Run:
    """Uses `put(old, new)` on the table, and on each array that has a row for each of its rows."""
    table, is_exact = by_path(run.stored)[path], isinstance(tx.update, Exact)
    init = tx.update.tx.init if is_exact else tx.init

    def for_table(table: jax.Array) -> Tree:
        return init(replace_by_path(run.stored, {path: table}))

    def renew(old: Any, longer: Any, fresh: Any) -> Any:
        return old if shape_of(old) == longer.shape else put(old, fresh)

    longer = jax.eval_shape(
        for_table, jax.ShapeDtypeStruct((len(table) + 1, *table.shape[1:]), table.dtype)
    )
    state = jax.tree.map(renew, run.state.inner if is_exact else run.state, longer, for_table(rows))
    if is_exact:
        stamps = by_path(run.state.stamps)[path]
        stamps = put(stamps, jnp.full((len(rows), *stamps.shape[1:]), run.state.now))
        state = run.state._replace(
            inner=state, stamps=replace_by_path(run.state.stamps, {path: stamps})
        )
    return Run(replace_by_path(run.stored, {path: put(table, rows)}), run.rest, state)


def _checked_rows(rows: Any, leading: tuple[int, ...], table: jax.Array) -> jax.Array:
    rows, expected = jnp.asarray(rows, table.dtype), leading + table.shape[1:]
    if rows.shape != expected or (not rows.ndim and table.ndim > 1):
        raise ValueError(
            f"rows has shape {rows.shape}, but a table of {table.shape} needs {expected}."
        )
    return rows.reshape(rows.size // max(table.size // len(table), 1), *table.shape[1:])
