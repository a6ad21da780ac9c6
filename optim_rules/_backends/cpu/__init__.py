"""The operations as CPU kernels, generated from their row functions with llvmlite."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from llvmlite import ir

from optim_rules._backends import operations
from optim_rules._backends.cpu import compiler, ffi, threads
from optim_rules._backends.cpu.arithmetic import Untranslatable
from optim_rules._backends.cpu.code import Code
from optim_rules._backends.cpu.grouping import Grouping
from optim_rules._backends.cpu.kernel import Kernel
from optim_rules._backends.cpu.reading import Mapping, Pooling
from optim_rules._backends.cpu.stepping import ElementStepping, RowStepping

_KERNELS: dict[type, tuple[str, type[Kernel]]] = {
    operations.GroupIds: ("group_ids", Grouping),
    operations.StepRows: ("step_rows", RowStepping),
    operations.AddRows: ("add_rows", RowStepping),
    operations.StepElements: ("step_elements", ElementStepping),
    operations.MapRows: ("map_rows", Mapping),
    operations.PoolRows: ("pool_rows", Pooling),
}


def kernel_for(structure: Any, operands: Any, results: Any) -> Callable[..., Any] | None:
    """A function from operands of these types to the results, or None if no kernel can serve."""
    if not compiler.is_available() or not all(aval.size for aval in (*operands, *results)):
        return None
    try:
        return _generate(structure, operands, results)
    except Untranslatable:
        return None


@functools.lru_cache(maxsize=1024)
def _generate(structure: Any, operands: Any, results: Any) -> Callable[..., Any]:
    op = structure.unflatten(operands)
    label, kind = _KERNELS[type(op)]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*results, *kind.scratch(op))]

    def begin(code: Code) -> tuple[Kernel, list[ffi.Buffer]]:
        inputs, outputs = ffi.buffers(code, code.arguments[0], operands, shapes)
        return kind(code, structure.unflatten(inputs), outputs), inputs

    module = ir.Module()
    body = Code(module, "body", 3)
    begin(body)[0].work(*body.arguments[1:])
    body.finish()

    handler = Code(module, compiler.HANDLER, 1)
    (frame,) = handler.arguments
    ffi.answer_metadata(handler, frame)
    kernel, inputs = begin(handler)
    handler.call(
        threads.SHARE, frame, handler.address_of(body.function), kernel.start(), kernel.chunk
    )
    handler.finish()

    overwritten = [inputs.index(buffer) for buffer in kernel.overwritten()]
    aliases = dict(zip(overwritten, range(len(results) - len(overwritten), len(results))))
    target = compiler.register(module, label)

    def call(*arrays: jax.Array) -> Any:
        return jax.ffi.ffi_call(target, shapes, input_output_aliases=aliases)(*arrays)[
            : len(results)
        ]

    return call
