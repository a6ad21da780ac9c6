"""The operations for a GPU or TPU, where a launch costs more than its work.

A group's entries are laid end to end, sorted once, and stay in that order. So only the writes to
the tables take a launch each.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from optim_rules._backends import operations, xla
from optim_rules._backends.accelerator import runs, sorting, stacked
from optim_rules._backends.movement import keep_rows, take_rows
from optim_rules._backends.operations import Operation
from optim_rules._jax import is_static, open_jaxpr, vary, varying_axes
from optim_rules._program.row_function import Instruction, RowFunction, program_of

# A loop of at most so many operations in all is written out. Any other makes so many turns a pass.
_OPERATIONS = 5000
_UNROLL = 6


def run_all(ops: Sequence[Operation]) -> list[Any]:
    """The results of operations that differ only in their lengths."""
    first: Any = ops[0]
    if not all(is_static(x.size) and x.size for x in jax.tree.leaves(ops)):
        return [*map(xla.run, ops)]
    if isinstance(first, operations.GroupIds):
        return sorting.group_ids(ops)
    if isinstance(first, operations.NumberIds):
        return [*map(sorting.number_apart, ops)]
    if isinstance(first, operations.StepRows):
        return stacked.step_rows(ops)
    is_ragged = isinstance(first, operations.PoolRows) and isinstance(first.bags, operations.Bags)
    if is_ragged and not first.maximum:
        return [*map(_sum_ragged_bags, ops)]
    if isinstance(first, operations.MapRows) and first.turns is not None:
        return [*map(_map_with_fixed_loops, ops)]
    if isinstance(first, operations.MapRows | operations.PoolRows) and len(ops) > 1:
        return _in_one_array([*map(xla.run, _with_one_index(ops))])
    return [*map(xla.run, ops)]


def _with_one_index(ops: Sequence[Any]) -> Iterator[Any]:
    """Otherwise each lookup's ids take a launch of their own."""
    indices = [op.entries.sources[0].index for op in ops]
    for op, index in zip(ops, indices if indices[0] is None else _in_one_array(indices)):
        first, *others = op.entries.sources
        sources = dataclasses.replace(first, index=index), *others
        yield dataclasses.replace(op, entries=op.entries._replace(sources=sources))


def _in_one_array(results: list[Any]) -> list[Any]:
    """The same, as parts of one array, which one launch writes and XLA's next ones can share."""
    sizes = [len(jax.tree.leaves(x)[0]) for x in results]
    joined = lax.optimization_barrier(jax.tree.map(lambda *x: jnp.concatenate(x), *results))
    # XLA does not merge the users of distinct slices, unless it cannot see where they start.
    # It would spend a launch on computing numbers that rise evenly, so a 0 follows them.
    starts = lax.optimization_barrier(jnp.array([0, *itertools.accumulate(sizes), 0], np.int32))
    part = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return [
        jax.tree.map(lambda x, k=k: part(x, starts[k], sizes[k]), joined) for k in range(len(sizes))
    ]


def _sum_ragged_bags(op: Any) -> jax.Array:
    """A scatter would add in an order that differs from run to run."""
    (rows,) = op.entries.computed()
    starts = op.bags.bounds[:-1]
    stops = op.bags.bounds[1:]
    return keep_rows(starts < stops, take_rows(runs.sums([op.bags.owners], rows), starts))


def _map_with_fixed_loops(op: Any) -> list[jax.Array]:
    """The host has to wait at each turn of a loop whose length it does not know."""

    def fixed(instruction: Instruction) -> Instruction:
        if instruction.op != "while":
            return instruction
        loop = functools.partial(_turns, op.turns, dict(instruction.params))
        return dataclasses.replace(instruction, compute=loop)

    program = op.entries.function.program
    scalars = op.entries.function.scalars
    program = program._replace(instructions=tuple(map(fixed, program.instructions)))
    return op.entries._replace(function=RowFunction(program, scalars)).computed()


def _turns(count: int, loop: dict[str, Any], *operands: jax.Array) -> list[jax.Array]:
    start = loop["cond_nconsts"]
    end = loop["cond_nconsts"] + loop["body_nconsts"]
    jaxpr, constants = open_jaxpr(loop["body_jaxpr"])
    counter, *carry = operands[end:]

    def turns(first: ArrayLike, count: int, carry: list[jax.Array]) -> list[jax.Array]:
        for k in range(count):
            turn = vary(jnp.asarray(first + k, counter.dtype), varying_axes(counter))
            _, *carry = jax.core.eval_jaxpr(jaxpr, constants, *operands[start:end], turn, *carry)
        return carry

    is_short = count * len(program_of(loop["body_jaxpr"]).instructions) <= _OPERATIONS
    # Some turns come before the loop, which spares it a copy of each of its first values.
    passes, before = (0, count) if is_short else ((count - 1) // _UNROLL, (count - 1) % _UNROLL + 1)
    carry = turns(0, before, carry)
    if passes:
        carry = lax.fori_loop(
            0, passes, lambda k, x: turns(before + k * _UNROLL, _UNROLL, x), carry
        )
    return [counter, *carry]
