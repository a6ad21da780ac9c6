"""The operations as CPU kernels, generated from their row functions with llvmlite."""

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
# By operation and types, less the sizes that kernels read at run time: the target and its aliases.
_generated: dict[Any, tuple[str, dict[int, int]] | None] = {}


def kernel_for(structure: Any, operands: Any, results: Any) -> Callable[..., Any] | None:
    """A function from operands of these types to the results, or None if no kernel can serve."""
    if not compiler.is_available() or not all(aval.size for aval in (*operands, *results)):
        return None
    op = structure.unflatten(operands)
    scratch = _KERNELS[type(op)][1].scratch(op)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*results, *scratch)]
    key = structure, *((x.dtype, x.ndim, x.shape[1:]) for x in (*operands, *results))
    if key not in _generated:
        try:
            _generated[key] = _generate(type(op), structure, operands, shapes)
        except Untranslatable:
            _generated[key] = None
    if (generated := _generated[key]) is None:
        return None
    call = jax.ffi.ffi_call(generated[0], shapes, input_output_aliases=generated[1])
    return lambda *arrays: call(*arrays)[: len(results)]


def _generate(
    kind: type, structure: Any, operands: Any, results: Any
) -> tuple[str, dict[int, int]]:
    label, writer = _KERNELS[kind]

    def begin(code: Code) -> tuple[Kernel, list[ffi.Buffer]]:
        inputs, outputs = ffi.buffers(code, code.arguments[0], operands, results)
        return writer(code, structure.unflatten(inputs), outputs), inputs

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
    return compiler.register(module, label), aliases
