"""Replacing and appending rows in mid-run."""

import copy
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optim_rules._backends import dispatch
from optim_rules._backends.movement import replicate, write_rows
from optim_rules._backends.operations import StepRows, Take
from optim_rules._backends.sources import Entries
from optim_rules._program.row_function import one_row, trace_rows
from optim_rules._rows.helpers import check_distinct
from optim_rules._rows.ids import as_array, checked_ids, group
from optim_rules._rules.primitive import ROW_MASK
from optim_rules._state import Run, RunState, Stateful
from optim_rules._step.resetting import check_rows, slots_by_row, with_rows
from optim_rules._trainer.ledger import Ledger
from optim_rules._trainer.optimizer import Chain, dense_state
from optim_rules._trainer.run import merge, nnx_structure, split
from optim_rules._tree.checks import differences
from optim_rules._tree.nodes import map_instances
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

# Rows are set about this many elements at a time, so that any number needs one compilation.
_CHUNK = 2**14


def chunks(table: jax.Array, ids: ArrayLike, rows: ArrayLike) -> list[tuple[jax.Array, ArrayLike]]:
    """Checks a user's ids and rows, and returns them in parts of one shape."""
    given = as_array(ids)
    parts = []
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((given, rows)))
    xp: Any = jnp if is_traced else np  # JAX would compile even a copy for each length.
    values = xp.asarray(rows, table.dtype)
    check_rows(values, given.shape, table)
    values = values.reshape(given.size, *table.shape[1:])
    given = xp.asarray(given).ravel()
    size = len(given) if is_traced else max(_CHUNK // max(math.prod(table.shape[1:]), 1), 1)
    for start in range(0, len(given), size or 1):
        own = given[start : start + size]
        part = values[start : start + size]
        padding = [(0, size - len(own))] + [(0, 0)] * (table.ndim - 1)
        checked = checked_ids(xp.pad(own, padding[:1]), len(table), "ids")
        parts += [(jnp.where(np.arange(size) < len(own), checked, -1), xp.pad(part, padding))]
    check_distinct(ids, len(table), "ids")
    return parts


def set_rows(
    chain: Chain, ledger: Ledger, path: LeafPath, run: Run, ids: jax.Array, rows: jax.Array
) -> Run:
    run = ledger.repack(run, [x.with_nans_written() for x in ledger.unpack(run)])
    old = dense_state(run.state)
    table, state = with_rows(chain.init, run.stored, old, path, ids, rows, _written)
    weights = replace_by_path(run.stored, {path: table})
    if isinstance(run.state, RunState):
        state = run.state._replace(inner=state)
    held = ledger.tables.get(path)
    if held and held.kind.fingerprint:
        old = by_path(state.stamps)[path]
        _, clock = ledger.unpack(run)[held.lagging].owed
        now = jnp.full(ids.shape + old.shape[1:], clock.now)
        state = state._replace(
            stamps=replace_by_path(state.stamps, {path: write_rows(old, ids, now)})
        )
    return Run(weights, run.rest, state)


def _written(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Replaces distinct rows, by a kernel.

    On a CPU, XLA's own scatter converts all of a 16-bit table to float32 and back.
    """
    entries = Entries.stored(rows.astype(table.dtype))
    step = trace_rows(_replaced, None, [one_row(table)] * 2)
    (groups,) = group([ids], [len(table)])
    _, (table,) = dispatch.run(StepRows(step, groups, entries, tables=(table,), take=Take.FIRST))
    return table


def _replaced(_: None, rows: list[jax.Array]) -> list[jax.Array]:
    return rows[:1]


def grow(chain: Chain, path: LeafPath, run: Run, rows: ArrayLike) -> tuple[Tree, Tree, Tree]:
    """The weights, the rest and the dense state of a flushed run, with more rows."""

    def append(old: jax.Array, new: jax.Array) -> jax.Array:
        joined = jnp.concatenate([replicate(old), replicate(new).astype(old.dtype)])
        return jax.device_put(joined, old.sharding)

    table = by_path(run.stored)[path]
    state = dense_state(run.state)
    rows = jnp.asarray(rows, table.dtype)
    check_rows(rows, rows.shape[:1], table)
    weights = replace_by_path(run.stored, {path: append(table, rows.reshape(-1, *table.shape[1:]))})
    weights, rest = _resized(weights, run.rest, len(table))
    new_state = chain.init(weights)
    fresh = by_path(new_state)
    slots = by_path(state)
    by_row = slots_by_row(chain.init, run.stored, path)
    for name, old in slots.items():
        if name in by_row and name in fresh:
            slots[name] = append(old, replicate(fresh[name])[len(old) :])
        elif rows.size and ROW_MASK in name and name[name.index(ROW_MASK) + 1 :] == path:
            raise ValueError(
                f"The chain's mask has {len(old)} flags for {path!r}, and none for new rows. Make "
                "it a function of the parameters."
            )
    problems = differences(fresh, slots)
    if problems:
        raise ValueError(
            f"The chain would treat a longer {path!r} otherwise. In its state, {problems}."
        )
    return weights, rest, replace_by_path(new_state, slots)


def _resized(weights: Tree, rest: Tree, length: int) -> tuple[Tree, Tree]:
    """Corrects the number of rows that a module records, for a table that had so many."""
    model = merge(weights, rest)
    if nnx_structure(rest) is not None:
        nnx = sys.modules["flax.nnx"]
        for _, module in nnx.iter_graph(model):
            if isinstance(module, nnx.Embed):
                module.num_embeddings = module.embedding.shape[0]
    elif equinox := sys.modules.get("equinox"):

        def resized(layer: Any) -> Any:
            if layer.num_embeddings == length:
                layer = copy.copy(layer)
                object.__setattr__(layer, "num_embeddings", len(layer.weight))  # It is frozen.
            return layer

        model = map_instances(equinox.nn.Embedding, resized, model)
    weights, own = split(model, by_path(weights))
    return weights, rest._replace(rest=own) if isinstance(rest, Stateful) else own
