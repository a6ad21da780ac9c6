"""Stepping a table that is divided by row among CPU devices, with a kernel on each shard.

Only an Explicit mesh says at trace time how a table is divided. Each device sees all the entries,
and takes the ids outside its shard for padding.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from optim_rules._backends import cpu
from optim_rules._backends.operations import StepRows
from optim_rules._backends.xla.movement import keep_rows, replicate


class Division(NamedTuple):
    """The mesh axes that divide the rows, and which operands are tables and which hold ids."""

    mesh: Any
    names: Any
    tables: tuple[int, ...]
    ids: tuple[int, ...]


def division_of(op: Any) -> Division | None:
    if not isinstance(op, StepRows):
        return None
    sources = [x for x in (*op.entries.sources, *op.sources) if x.index is op.groups.ids]
    tables = [*op.tables, *(source.array for source in sources if source.array.shape[0] > 1)]
    shardings = [jax.typeof(table).sharding for table in tables]
    if len({x.spec[0] for x in shardings}) != 1 or any(any(x.spec[1:]) for x in shardings):
        return None
    mesh, names, operands = shardings[0].mesh, shardings[0].spec[0], jax.tree.leaves(op)
    if not names or mesh.explicit_axes != mesh.axis_names:
        return None

    def positions(*arrays: Any) -> tuple[int, ...]:
        return tuple(i for i, x in enumerate(operands) if any(x is array for array in arrays))

    return Division(mesh, names, positions(*tables), positions(op.groups.ids, op.groups.rows))


def kernel_for(
    division: Division, structure: Any, operands: Any, results: Any
) -> Callable[..., Any] | None:
    if cpu.kernel_for(structure, operands, results) is None:
        return None
    op, (mesh, names, tables, ids) = structure.unflatten(operands), division

    def local(*arrays: jax.Array) -> list[jax.Array]:
        size = math.prod(arrays[tables[0]].shape[: op.axes])
        start = lax.axis_index(names).astype(op.groups.ids.dtype) * size
        own = [
            jnp.where((x >= start) & (x < start + size), x - start, size) if i in ids else x
            for i, x in enumerate(arrays)
        ]
        shard = structure.unflatten(own)
        kernel: Any = cpu.kernel_for(
            structure, [*map(jax.typeof, own)], jax.tree.leaves(shard.results())
        )
        new = kernel(*own)
        outputs = [keep_rows(shard.groups.ids < size, x) for x in new[: op.num_outputs]]
        return [*lax.psum(outputs, names), *new[op.num_outputs :]]

    whole, divided = PartitionSpec(), PartitionSpec(names)
    call = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=tuple(divided if i in tables else whole for i in range(len(operands))),
        out_specs=[whole] * op.num_outputs + [divided] * len(op.tables),
        check_vma=False,
    )
    return lambda *arrays: call(*(x if i in tables else replicate(x) for i, x in enumerate(arrays)))
