"""`StepRows` for a group: one sum of duplicates, one row function, and a scatter an array."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends import xla
from optim_rules._backends.accelerator import runs, sorting
from optim_rules._backends.movement import keep_rows, read_rows, replicate, take_rows, write_rows
from optim_rules._backends.operations import Take
from optim_rules._backends.sources import Source


def step_rows(ops: Sequence[Any]) -> list[tuple[list[jax.Array], list[jax.Array]]]:
    op = ops[0]
    sizes = [len(x.groups.ids) for x in ops]
    scalars = (jax.tree.leaves((x.step, x.entries and x.entries.function)) for x in ops)
    if not all(map(_is_one_array, zip(*scalars))):
        return [result for x in ops for result in step_rows([x])]
    starts = sorting.starts_of(sizes)
    ids = jnp.concatenate([replicate(x.groups.ids) for x in ops])
    order = jnp.concatenate([replicate(x.groups.order) for x in ops]) + starts
    # Rows that are only read need no order: each entry works its own out.
    is_sorted = bool(op.tables or op.entries)

    def ordered(x: jax.Array) -> jax.Array:
        return read_rows(x, order) if is_sorted else x

    ids = ordered(ids)
    opening = runs.opens(starts, ids)
    own_ids = lax.split(ids, sizes)

    def gathered(sources: Sequence[Source]) -> jax.Array:
        """One source of each operation, in sorted order. None of them is a table."""
        arrays = [x.array for x in sources]
        axes = sources[0].axes
        if sources[0].index is None:
            return ordered(jnp.concatenate([*map(replicate, arrays)]))
        index = ordered(jnp.concatenate([replicate(x.index) for x in sources]))
        if _is_one_array(arrays):
            return take_rows(arrays[0], index, axes)
        lengths = [math.prod(x.shape[:axes]) for x in arrays]
        inside = (index >= 0) & (index < sorting.spread(lengths, sizes, index.dtype))
        index += sorting.spread(itertools.accumulate([0, *lengths]), sizes, index.dtype)
        joined = jnp.concatenate([lax.collapse(replicate(x), 0, axes) for x in arrays])
        return take_rows(joined, jnp.where(inside, index, -1))

    def stored(tables: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate([read_rows(x, i, op.axes) for x, i in zip(tables, own_ids)])

    taken = []
    if op.entries:
        taken = op.entries.function.map(*map(gathered, zip(*(x.entries.sources for x in ops))))
    if op.take is Take.SUM:
        taken = [runs.sums((starts, ids), x) for x in taken]
    fixed = [*taken, *map(gathered, zip(*(x.sources for x in ops)))]
    fixed += map(stored, zip(*(x.read for x in ops)))
    rows = [*map(stored, zip(*(x.tables for x in ops)))]
    steps = opening
    writes = opening
    if op.take is Take.EACH:
        rows = xla.rows_before_each_entry(
            op, fixed, rows, functools.partial(runs.before_each, opening)
        )
        steps = jnp.ones_like(opening)
        writes = jnp.roll(opening, -1)
    results = op.step.map(*fixed, *rows)

    first = jnp.concatenate([replicate(x.groups.first) < size for x, size in zip(ops, sizes)])
    steps = ordered(first) & (steps if is_sorted else True)  # Padding makes no step.
    outputs = [keep_rows(steps, x) if op.cleared else x for x in results[: op.num_outputs]]
    if is_sorted:
        outputs = [jnp.zeros_like(x).at[order].set(x, unique_indices=True) for x in outputs]
    written = jnp.where(writes, ids, -1)
    new = results[op.num_outputs :]
    # The barrier keeps XLA from running the row function again for each table.
    parts = lax.optimization_barrier((outputs, written, new) if new else (outputs, None, new))
    outputs, written, new = jax.tree.map(lambda x: lax.split(x, sizes), parts)
    return [
        (
            [x[k] for x in outputs],
            [write_rows(table, written[k], x[k], op.axes) for table, x in zip(own.tables, new)],
        )
        for k, own in enumerate(ops)
    ]


def _is_one_array(arrays: Sequence[jax.Array]) -> bool:
    return all(x is arrays[0] for x in arrays)
