"""A row function as LLVM code that works through a row block by block."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optim_rules._backends.cpu.arithmetic import Arithmetic, Untranslatable
from optim_rules._backends.cpu.code import Code, Word
from optim_rules._program.graph import REDUCTIONS, RESHAPES, UNCHANGED
from optim_rules._program.row_function import Instruction, Program

BLOCK = 64


class Block(NamedTuple):
    """Consecutive elements of a row, which are held as one vector."""

    start: Word | int
    lanes: int


WHOLE = Block(0, 1)  # For a value that a row has one of.
Input = Callable[[Block], Any]


def each_block(code: Code, width: int, body: Callable[..., Any], *carry: Any) -> Sequence[Any]:
    """Runs `carry = body(block, *carry)` over a row. One that fits a block needs no loop."""
    if width <= BLOCK:
        return body(Block(0, width), *carry)
    rest = width % BLOCK
    new = code.loop(0, width - rest, lambda i, *c: body(Block(i, BLOCK), *c), *carry, step=BLOCK)
    return body(Block(width - rest, rest), *new) if rest else new


def width_of(*programs: Program) -> int:
    """The size of a row. Every value must have that many elements, or one."""
    if any(i.aval is None for program in programs for i in program.instructions):
        raise Untranslatable("an operation with several results")
    sizes = {i.size for program in programs for i in program.instructions} - {1}
    if len(sizes) > 1 or 0 in sizes:
        raise Untranslatable(f"values of sizes {sizes}")
    return max(sizes, default=1)


class Evaluation:
    """A program on one row. Values are emitted when first asked for.

    Those that the row has one of are emitted at once, so that they precede every loop, and every
    store that would change what they read. Each reduction is a pass over the row.
    """

    def __init__(self, code: Code, program: Program, inputs: Sequence[Input]) -> None:
        self._code, self._program, self._inputs = code, program, inputs
        self._values: dict[tuple[int, Block], Any] = {}
        for position in self._needed():
            if program.instructions[position].size == 1:
                self._value(position, WHOLE)

    def output(self, number: int, block: Block) -> Any:
        return self._value(self._program.outputs[number], block)

    def _needed(self) -> list[int]:
        needed = set(self._program.outputs)
        for position, instruction in reversed(list(enumerate(self._program.instructions))):
            if position in needed:
                needed.update(_operands(instruction))
        return sorted(needed)

    def _value(self, position: int, block: Block) -> Any:
        instruction = self._program.instructions[position]
        key = position, (WHOLE if instruction.size == 1 else block)
        if key not in self._values:
            is_input = instruction.op == "input"
            emit = self._inputs[position] if is_input else lambda b: self._emit(instruction, b)
            self._values[key] = emit(key[1])
        return self._values[key]

    def _emit(self, instruction: Instruction, block: Block) -> Any:
        op, params = instruction.op, dict(instruction.params)
        result = Arithmetic(self._code, instruction.aval.dtype)
        if op == "literal":
            return result.constant(np.frombuffer(params["bytes"], result.dtype)[0])
        positions = _operands(instruction)
        operands = [self._program.instructions[i] for i in positions]
        if not operands or params.get("dimensions" if op == "reshape" else "out_dtype"):
            raise Untranslatable(op)
        if op in REDUCTIONS and instruction.size != operands[0].size:
            return result.round(self._reduce(result, op, positions[0]))
        kinds = [Arithmetic(self._code, operand.aval.dtype) for operand in operands]
        values = [result.spread(self._value(i, block), block.lanes) for i in positions]
        if op in UNCHANGED | RESHAPES | REDUCTIONS or op == "custom":
            return values[0]
        if op == "convert_element_type":
            return result.round(kinds[0].convert(values[0], result))
        if op == "select_n":
            which, chosen, *others = values
            for k, other in enumerate(others, 1):
                is_k = kinds[0].compare("==", which, kinds[0].like(k, which))
                chosen = self._code.builder.select(is_k, other, chosen)
            return chosen
        values = [kind.convert(x, kinds[0]) for kind, x in zip(kinds, values)]  # For `pow`.
        return result.round(kinds[0].apply(op, *values, **params))

    def _reduce(self, kind: Arithmetic, op: str, position: int) -> Any:
        op, width = op.removeprefix("reduce_"), self._program.instructions[position].size
        op = {"sum": "add", "prod": "mul"}.get(op, op)

        def over(block: Block) -> Any:
            return kind.reduce(op, self._value(position, block))

        def combine(block: Block, total: Any) -> list[Any]:
            return [kind.apply(op, total, over(block._replace(start=block.start + BLOCK)))]

        first = over(Block(0, min(width, BLOCK)))
        return each_block(self._code, width - BLOCK, combine, first)[0] if width > BLOCK else first


def _operands(instruction: Instruction) -> tuple[int, ...]:
    return instruction.operands[-1:] if instruction.op == "custom" else instruction.operands
