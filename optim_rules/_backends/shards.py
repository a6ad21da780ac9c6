"""Stepping tables that are divided by row among CPU devices, with a kernel on each shard.

Only an Explicit mesh says at trace time how a table is divided. Each device sees all the entries,
and takes the ids outside its shard for padding.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from optim_rules._backends import cpu
from optim_rules._backends.movement import keep_rows, replicate
from optim_rules._backends.operations import Operation, StepRows

_Tables = tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]


def division_of(op: Operation) -> NamedSharding | None:
    """How the rows are divided, if that is the same for all the operation's tables."""
    if not isinstance(op, StepRows):
        return None
    shardings = [jax.typeof(table).sharding for table in (*op.read, *op.tables)]
    if len({x.spec[0] for x in shardings}) != 1 or any(any(x.spec[1:]) for x in shardings):
        return None
    mesh = shardings[0].mesh
    names = shardings[0].spec[0]
    is_divided = names and mesh.explicit_axes == mesh.axis_names
    return NamedSharding(mesh, PartitionSpec(names)) if is_divided else None


def step_shards(division: NamedSharding, ops: Sequence[StepRows]) -> list[jax.Array]:
    """The results of operations for which there is a kernel."""
    (names,) = division.spec
    whole = PartitionSpec()

    def localized(op: StepRows, tables: _Tables) -> StepRows:
        size = math.prod(jax.tree.leaves(tables)[0].shape[: op.axes])
        start = lax.axis_index(names).astype(op.groups.ids.dtype) * size
        own = functools.partial(_within, start, size)
        groups = op.groups._replace(ids=own(op.groups.ids), rows=own(op.groups.rows))
        return dataclasses.replace(op, groups=groups, read=tables[0], tables=tables[1])

    def local(ops: list[StepRows], tables: list[_Tables]) -> list[Any]:
        ops = [*map(localized, ops, tables)]
        kernel = cpu.kernel_for(ops)
        structure = jax.tree.structure([op.results() for op in ops])
        assert kernel is not None
        results = jax.tree.unflatten(structure, kernel(*jax.tree.leaves(ops)))
        return [
            ([lax.psum(keep_rows(op.groups.ids >= 0, x), names) for x in outputs], new)
            for op, (outputs, new) in zip(ops, results)
        ]

    spec = (whole, division.spec)
    specs = [(whole, division.spec)] * len(ops)
    mesh = division.mesh
    call = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=specs, check_vma=False)
    rest = jax.tree.map(replicate, [dataclasses.replace(op, read=(), tables=()) for op in ops])
    return jax.tree.leaves(call(rest, [(op.read, op.tables) for op in ops]))


def _within(start: jax.Array, size: int, ids: jax.Array) -> jax.Array:
    return jnp.where((ids >= start) & (ids < start + size), ids - start, -1)
