"""Replacing and appending rows in mid-run."""

import copy
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optim_rules._backends.movement import replicate, take_rows, write_rows
from optim_rules._rows.helpers import check_distinct
from optim_rules._rows.ids import as_array, checked_ids
from optim_rules._rules.primitive import ROW_MASK
from optim_rules._state import Run, RunState, Stateful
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
    values = _checked_rows(xp.asarray(rows, table.dtype), given.shape, table)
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
    """Under `jit`, where only these rows of a fresh state are ever computed."""
    table = write_rows(by_path(run.stored)[path], ids, rows)
    weights = replace_by_path(run.stored, {path: table})
    state = dense_state(run.state)
    fresh = by_path(chain.init(weights))
    old = by_path(state)
    names = (name for name in _slots_by_row(chain, weights, path) if ROW_MASK not in name)
    slots = {name: write_rows(old[name], ids, take_rows(fresh[name], ids)) for name in names}
    state = replace_by_path(state, slots)
    if isinstance(run.state, RunState):
        state = run.state._replace(inner=state)
    held = ledger.tables.get(path)
    if held and held.kind.fingerprint:
        old = by_path(state.stamps)[path]
        now = jnp.full(ids.shape + old.shape[1:], ledger.opened(run)[held.lagging].clock.now)
        state = state._replace(
            stamps=replace_by_path(state.stamps, {path: write_rows(old, ids, now)})
        )
    return Run(weights, run.rest, state)


def _slots_by_row(chain: Chain, weights: Tree, path: LeafPath) -> list[LeafPath]:
    """The leaves of the state that have a row for each of a table's."""
    table = by_path(weights)[path]
    one_more = jax.ShapeDtypeStruct((len(table) + 1, *table.shape[1:]), table.dtype)
    trees = weights, replace_by_path(weights, {path: one_more})
    now, longer = (by_path(jax.eval_shape(chain.init, x)) for x in trees)
    names = [name for name, x in now.items() if longer.get(name, x).shape != x.shape]
    odd = [
        x for x in names if now[x].shape[0] != len(table) or longer[x].shape[0] != len(table) + 1
    ]
    if odd:
        raise ValueError(
            f"Rows of {path!r} cannot be edited: the chain's {odd[0]!r} does not keep them apart."
        )
    return names


def grow(chain: Chain, path: LeafPath, run: Run, rows: ArrayLike) -> tuple[Tree, Tree, Tree]:
    """The weights, the rest and the dense state of a flushed run, with more rows."""

    def append(old: jax.Array, new: jax.Array) -> jax.Array:
        joined = jnp.concatenate([replicate(old), replicate(new).astype(old.dtype)])
        return jax.device_put(joined, old.sharding)

    table = by_path(run.stored)[path]
    state = dense_state(run.state)
    rows = jnp.asarray(rows, table.dtype)
    weights = replace_by_path(
        run.stored, {path: append(table, _checked_rows(rows, rows.shape[:1], table))}
    )
    weights, rest = _resized(weights, run.rest, len(table))
    new_state = chain.init(weights)
    fresh = by_path(new_state)
    slots = by_path(state)
    by_row = _slots_by_row(chain, run.stored, path)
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


def _checked_rows(rows: Any, leading: tuple[int, ...], table: jax.Array) -> Any:
    expected = leading + table.shape[1:]
    if rows.shape != expected or (not rows.ndim and table.ndim > 1):
        raise ValueError(f"rows has shape {rows.shape}; a table of {table.shape} needs {expected}.")
    return rows.reshape(math.prod(leading), *table.shape[1:])
