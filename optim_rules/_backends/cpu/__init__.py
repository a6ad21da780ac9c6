"""The operations as CPU kernels, generated from their row functions with llvmlite."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from optim_rules._backends import operations
from optim_rules._backends.cpu import compiler, ffi, pages, threads
from optim_rules._backends.cpu.arithmetic import Untranslatable
from optim_rules._backends.cpu.code import I64, Code, Word
from optim_rules._backends.cpu.gathering import Pooling, RowMapping
from optim_rules._backends.cpu.grouping import Grouping, Numbering
from optim_rules._backends.cpu.kernel import Kernel
from optim_rules._backends.cpu.placing import Finding, Placing
from optim_rules._backends.cpu.stepping import ElementStepping, RowStepping
from optim_rules._backends.cpu.summing import Summing
from optim_rules._backends.key_operations import FindKeys, PlaceKeys

_KERNELS: dict[type, tuple[str, type[Kernel]]] = {
    operations.GroupIds: ("group_ids", Grouping),
    operations.NumberIds: ("number_ids", Numbering),
    operations.StepRows: ("step_rows", RowStepping),
    operations.AddRows: ("add_rows", RowStepping),
    operations.SumRows: ("sum_rows", Summing),
    operations.StepElements: ("step_elements", ElementStepping),
    operations.MapRows: ("map_rows", RowMapping),
    operations.PoolRows: ("pool_rows", Pooling),
    FindKeys: ("find_keys", Finding),
    PlaceKeys: ("place_keys", Placing),
}
_MOST_AT_ONCE = 8  # XLA takes very long to compile a call with hundreds of results.


def kernel_for(ops: Sequence[operations.Operation]) -> Callable[..., list[jax.Array]] | None:
    """One call for operations that differ only in their lengths, or None if no kernel can serve.

    It takes all their operands in turn, and returns all their results.
    """
    results = [jax.tree.leaves(op.results()) for op in ops]
    if not compiler.is_available() or not all(x.size for x in jax.tree.leaves((ops, results))):
        return None
    scratch = _KERNELS[type(ops[0])][1].scratch
    shapes = [_types([own, scratch(op)]) for op, own in zip(ops, results)]
    operands = _types(ops[0])
    size = len(shapes[0])
    try:
        name, aliases, constants = _generate(jax.tree.structure(ops[0]), operands, shapes[0])
    except Untranslatable:
        return None

    def call(*arrays: jax.Array) -> list[jax.Array]:
        outputs: list[jax.Array] = []
        for first in range(0, len(ops), _MOST_AT_ONCE):
            own = shapes[first : first + _MOST_AT_ONCE]
            taken = len(operands)
            bases = [(k * taken, k * size) for k in range(len(own))]
            pairs = {a + i: b + j for a, b in bases for i, j in aliases.items()}
            kernel = jax.ffi.ffi_call(name, sum(own, ()), input_output_aliases=pairs)
            outputs += kernel(*arrays[first * taken : (first + len(own)) * taken], constants)
        return [x for i, x in enumerate(outputs) if i % size < len(results[0])]

    return call


@functools.lru_cache(maxsize=64)
def _generate(
    structure: Any, operands: ffi.Types, results: ffi.Types
) -> tuple[str, dict[int, int], np.ndarray]:
    """The kernel's name, the operands that it overwrites with which results, and its constants."""
    label, writer = _KERNELS[type(structure.unflatten(operands))]
    module = ir.Module()
    body = Code(module, "body", 4)
    handler = Code(module, compiler.HANDLER, 1)
    started: list[Kernel] = []

    def begin(frame: Word, member: Word) -> Kernel:
        inputs, outputs = ffi.buffers(frame, member, operands, results)
        frame.code.constants_at = ffi.last_operand(frame)
        return writer(frame.code, structure.unflatten(inputs), outputs)

    # The items of all the operations are numbered as one sequence, in which each has its `first`.
    def work(member: Word) -> None:
        frame, firsts, start, stop = body.arguments
        first, end = (firsts.field(k).load() for k in (member, member + 1))
        with body.when(start.at_least(first) < stop.at_most(end)):
            begin(frame, member).work(start.at_least(first) - first, stop.at_most(end) - first)

    def count(member: Word, total: Word) -> list[Word]:
        kernel = begin(frame, member)
        started.append(kernel)
        for x in kernel.results[: len(results) - len(kernel.overwritten())]:
            pages.advise_new(handler, x.data, x.length(len(x.shape)) * x.dtype.itemsize)
        total += kernel.start()
        firsts.field(member + 1).store(total)
        return [total]

    body.loop(0, (ffi.num_operands(body.arguments[0]) - 1) // len(operands), work)
    body.finish()

    (frame,) = handler.arguments
    ffi.answer_metadata(handler, frame)
    members = (ffi.num_operands(frame) - 1) // len(operands)
    firsts = handler.address_of(handler.builder.alloca(I64, (members + 1).value))
    firsts.store(0)
    (items,) = handler.loop(0, members, count, handler.word(0))
    (kernel,) = started  # A loop's body is written once.
    function = handler.address_of(body.function)
    handler.call(threads.SHARE, frame, function, firsts, items, kernel.chunk)
    handler.finish()

    overwritten = [jax.tree.leaves(kernel.op).index(x) for x in kernel.overwritten()]
    aliases = dict(zip(overwritten, range(len(results) - len(overwritten), len(results))))
    constants = np.frombuffer(b"".join(body.constants) or bytes(4), np.uint32)
    return compiler.register(module, label), aliases, constants


def _types(tree: Any) -> ffi.Types:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(tree))
