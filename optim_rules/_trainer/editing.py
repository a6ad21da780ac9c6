"""Replacing and appending rows in mid-run."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optim_rules._backends.movement import replicate, write_rows
from optim_rules._rows.helpers import check_distinct
from optim_rules._rows.ids import checked_ids
from optim_rules._state import AnyExactState, ClockedState, Run
from optim_rules._step.ledger import tag_of, tagged
from optim_rules._trainer.run import own_buffers
from optim_rules._tree.nodes import shape_of
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

# From parameters to the state of dense training.
Init = Callable[[Tree], Tree]
Put = Callable[[jax.Array, jax.Array], jax.Array]


def set_rows(init: Init, run: Run, path: LeafPath, ids: ArrayLike, rows: ArrayLike) -> Run:
    table = by_path(run.stored)[path]
    checked = checked_ids(ids, len(table), "ids")
    check_distinct(ids, len(table), "ids")
    rows = _checked_rows(rows, checked.shape, table)
    new = _set_rows(init, path, run, checked.ravel(), rows) if len(rows) else run
    if isinstance(run.state, AnyExactState):  # jit returns the tag that it was traced with.
        return new._replace(state=tagged(new.state, tag_of(run.state)))
    return new


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _set_rows(init: Init, path: LeafPath, run: Run, ids: jax.Array, rows: jax.Array) -> Run:
    return _with_fresh_rows(init, run, path, rows, lambda old, new: write_rows(old, ids, new))


def grow(init: Init, whole_init: Init, run: Run, path: LeafPath, rows: ArrayLike) -> Run:
    """`run` must be flushed, and `whole_init` makes a state like its own."""

    def append(old: jax.Array, new: jax.Array) -> jax.Array:
        joined = jnp.concatenate([replicate(old), new.astype(old.dtype)])
        return jax.device_put(joined, old.sharding)

    rows = _checked_rows(rows, shape_of(jnp.asarray(rows))[:1], by_path(run.stored)[path])
    grown = _with_fresh_rows(init, jax.tree.map(jnp.copy, run), path, rows, append)
    if isinstance(grown.state, ClockedState):  # The length of a ring follows that of its table.
        history = jax.tree.map(jnp.zeros_like, jax.eval_shape(whole_init, grown.stored).history)
        grown = grown._replace(state=grown.state._replace(history=history))
    return own_buffers(grown)


def _with_fresh_rows(init: Init, run: Run, path: LeafPath, rows: jax.Array, put: Put) -> Run:
    """Uses `put(old, new)` on the table, and on each array that has a row for each of its rows."""
    table, is_exact = by_path(run.stored)[path], isinstance(run.state, AnyExactState)

    def for_table(table: jax.Array) -> Tree:
        return init(replace_by_path(run.stored, {path: table}))

    def renew(old: jax.Array, longer: jax.ShapeDtypeStruct, fresh: jax.Array) -> jax.Array:
        return old if shape_of(old) == longer.shape else put(old, fresh)

    one_more = jax.ShapeDtypeStruct((len(table) + 1, *table.shape[1:]), table.dtype)
    longer = jax.eval_shape(for_table, one_more)
    state = jax.tree.map(renew, run.state.inner if is_exact else run.state, longer, for_table(rows))
    if is_exact:
        stamps = by_path(run.state.stamps)[path]
        stamps = put(stamps, jnp.full((len(rows), *stamps.shape[1:]), run.state.now))
        stamps = replace_by_path(run.state.stamps, {path: stamps})
        state = run.state._replace(inner=state, stamps=stamps)
    return Run(replace_by_path(run.stored, {path: put(table, rows)}), run.rest, state)


def _checked_rows(rows: ArrayLike, leading: tuple[int, ...], table: jax.Array) -> jax.Array:
    rows, expected = jnp.asarray(rows, table.dtype), leading + table.shape[1:]
    if rows.shape != expected or (not rows.ndim and table.ndim > 1):
        raise ValueError(f"rows has shape {rows.shape}; a table of {table.shape} needs {expected}.")
    return rows.reshape(rows.size // max(table.size // len(table), 1), *table.shape[1:])
