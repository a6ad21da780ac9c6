"""The operations in plain JAX: their definition, and the path of a CPU that has no kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends import operations
from optim_rules._backends.key_operations import FindKeys, PlaceKeys
from optim_rules._backends.movement import add_rows, keep_rows, read_rows, replicate, write_rows
from optim_rules._backends.operations import IdGroups, StepRows, Take
from optim_rules._backends.xla import duplicates, hash_table
from optim_rules._jax import is_empty


@functools.singledispatch
def run(operation: Any) -> Any:
    raise TypeError(f"{type(operation).__name__} is not an operation.")


run.register(FindKeys, hash_table.find)
run.register(PlaceKeys, hash_table.place)


@run.register
def _group_ids(op: operations.GroupIds) -> IdGroups:
    ids = replicate(op.ids)
    size = ids.shape[0]
    listed = (ids >= 0) & (ids < op.num_rows)
    ids = jnp.where(listed, ids, op.num_rows)
    positions = jnp.arange(size, dtype=np.int32)
    first = jnp.where(listed, duplicates.first_entries(ids), size).astype(np.int32)
    opens = first == positions
    number = jnp.where(opens, jnp.cumsum(opens.astype(np.int32), dtype=np.int32) - 1, size)
    lengths = jnp.zeros_like(first).at[first].add(1, mode="drop")
    lengths = jnp.zeros_like(first).at[number].set(lengths, mode="drop")
    return IdGroups(
        ids,
        first,
        number=jnp.where(listed, read_rows(number, first), size) if not is_empty(ids) else first,
        rows=jnp.full_like(ids, op.num_rows).at[number].set(ids, mode="drop"),
        order=jnp.argsort(first, stable=True).astype(np.int32),
        bounds=jnp.pad(jnp.cumsum(lengths, dtype=np.int32), (1, 0)),
        size=opens.sum(dtype=np.int32),
        holder=first,
    )


@run.register
def _number_ids(op: operations.NumberIds) -> tuple[jax.Array, jax.Array]:
    groups = _group_ids(operations.GroupIds(op.ids, op.num_rows))
    return groups.rows, groups.number


@run.register
def _step_rows(op: StepRows) -> tuple[list[jax.Array], list[jax.Array]]:
    ids = op.groups.ids
    first = op.groups.first
    if is_empty(ids):
        return [jnp.zeros(x.shape, x.dtype) for x in op.results()[0]], list(op.tables)
    taken = op.entries.computed() if op.entries else []
    if op.take is Take.SUM:
        taken = [duplicates.sum_to_first(first, x) for x in taken]
    fixed = [*taken, *(source.gathered() for source in op.sources)]
    fixed += [read_rows(table, ids, op.axes) for table in op.read]
    rows = [read_rows(table, ids, op.axes) for table in op.tables]
    if op.take is Take.EACH:
        steps = first < first.shape[0]
        previous, is_last = duplicates.links(first)
        before = functools.partial(duplicates.before_each_entry, first, previous)
        rows = rows_before_each_entry(op, fixed, rows, before)
        writes = steps & is_last
    else:
        steps = writes = op.groups.opens
    results = op.step.map(*fixed, *rows)
    outputs = [keep_rows(steps, x) for x in results[: op.num_outputs]]
    written = jnp.where(writes, ids, -1)
    new = results[op.num_outputs :]
    return outputs, [write_rows(table, written, x, op.axes) for table, x in zip(op.tables, new)]


@run.register
def _add_rows(op: operations.AddRows) -> tuple[list[jax.Array], list[jax.Array]]:
    assert op.entries is not None
    (table,) = op.tables
    (row,) = op.entries.function.results
    ids = op.groups.ids
    if op.take is not Take.FIRST or table.dtype != row.dtype or table.dtype.itemsize < 4:
        return _step_rows(op)
    ids = jnp.where(op.groups.opens, ids, -1)
    return [], [add_rows(table, ids, op.entries.computed()[0], op.axes)]


@run.register
def _sum_rows(op: operations.SumRows) -> jax.Array:
    (rows,) = op.entries.computed()
    return jax.ops.segment_sum(rows, op.ids, math.prod(op.extent)).reshape(op.results().shape)


def rows_before_each_entry(
    op: StepRows, fixed: list[jax.Array], rows: list[jax.Array], before: Callable[..., jax.Array]
) -> list[jax.Array]:
    """For `Take.EACH`. `before(start, keep, add)` runs one table's affine recurrence."""
    rows = list(rows)
    for k, start in enumerate(rows):

        def stepped(row: jax.Array, k: int = k) -> jax.Array:
            return op.step.map(*fixed, *rows[:k], row, *rows[k + 1 :])[op.num_outputs + k]

        add, keep = jax.jvp(stepped, (jnp.zeros_like(start),), (jnp.ones_like(start),))
        rows[k] = before(start, keep, add)
    return rows


@run.register
def _step_elements(op: operations.StepElements) -> list[jax.Array]:
    def step(*elements: jax.Array) -> list[jax.Array]:
        return [x.reshape(()) for x in op.step(*elements)]

    for _ in op.arrays[0].shape:  # Not by flattening, which would move a sharded array.
        step = jax.vmap(step)
    return step(*op.read, *op.arrays)


@run.register
def _map_rows(op: operations.MapRows) -> list[jax.Array]:
    return op.entries.computed()


@run.register
def _pool_rows(op: operations.PoolRows) -> jax.Array:
    (rows,) = op.entries.computed()
    bags = op.bags
    count = op.results().shape[0]

    def pooled(maximum: bool, x: jax.Array) -> jax.Array:
        if isinstance(bags, operations.Bags):
            reduce = jax.ops.segment_max if maximum else jax.ops.segment_sum
            return reduce(x, bags.owners, count, indices_are_sorted=True)
        x = x.reshape(count, bags.size, *x.shape[1:])
        return x.max(1, initial=-jnp.inf) if maximum else x.sum(1)

    if not op.maximum:
        return pooled(False, rows)
    # XLA's maximum may skip a NaN.
    return jnp.where(
        pooled(True, jnp.isnan(rows).astype(rows.dtype)) > 0, jnp.nan, pooled(True, rows)
    )
