"""A row function as LLVM code that works through a row block by block."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from llvmlite import binding

from optim_rules._backends.cpu.arithmetic import F64, Arithmetic, Untranslatable, vector
from optim_rules._backends.cpu.code import I32, I64, Code, Word
from optim_rules._backends.cpu.elementary import FUNCTIONS
from optim_rules._program.graph import REDUCTIONS, RESHAPES, SEVERAL, UNCHANGED
from optim_rules._program.row_function import Instruction, Program, program_of

BLOCK = 64
_LONG_PROGRAM = 45
_SIDE = 16  # Of a square that is transposed in registers.


class Block(NamedTuple):
    """Consecutive elements of a row, which are held as one vector."""

    start: Word | int
    lanes: int


WHOLE = Block(0, 1)  # For a value that a row has one of.
Input = Callable[[Block], Any]


def each_block(
    code: Code, width: int, body: Callable[..., Any], *carry: Any, lanes: int = BLOCK
) -> Sequence[Any]:
    """Runs `carry = body(block, *carry)` over a row. One that fits a block needs no loop."""
    if width <= lanes:
        return body(Block(0, width), *carry)
    rest = width % lanes
    new = code.loop(0, width - rest, lambda i, *c: body(Block(i, lanes), *c), *carry, step=lanes)
    return body(Block(width - rest, rest), *new) if rest else new


def width_of(*programs: Program) -> int:
    """The size of a row. Every value must have that many elements, or one."""
    sizes = {size for program in programs for size in _sizes(program)} - {1}
    if len(sizes) > 1 or 0 in sizes:
        raise Untranslatable(f"values of sizes {sizes}")
    return max(sizes, default=1)


def _sizes(program: Program) -> Iterator[int]:
    """Of all values but the arrays that are only indexed."""
    for instruction in program.instructions:
        if instruction.op == "while":
            yield from (size for part in _loop_programs(instruction) for size in _sizes(part))
        elif instruction.op != "input":
            operands = instruction.operands[instruction.op == "dynamic_slice" :]
            yield instruction.size
            yield from (program.instructions[i].size for i in operands if instruction.op != "pick")
    yield from (program.instructions[i].size for i in program.outputs)


@functools.lru_cache(maxsize=64)
def _loop_programs(loop: Instruction) -> list[Program]:
    programs = [program_of(dict(loop.params)[key]) for key in ("cond_jaxpr", "body_jaxpr")]
    condition = programs[0].instructions[programs[0].outputs[0]]
    has_reduction = any(i.op in REDUCTIONS for program in programs for i in program.instructions)
    if has_reduction or condition.size > 1:
        raise Untranslatable("a loop whose blocks are not independent")
    return programs


def has_loop(program: Program) -> bool:
    return any(instruction.op == "while" for instruction in program.instructions)


def widened(program: Program, num_rows: int, lanes: int) -> Program:
    """An elementwise program on rows of one element, as one on rows of `lanes`."""
    wide = set(range(num_rows))
    instructions = []
    for position, instruction in enumerate(program.instructions):
        if position in wide or not wide.isdisjoint(instruction.operands):
            wide.add(position)
            aval = jax.core.ShapedArray((lanes,), instruction.aval.dtype)
            instruction = dataclasses.replace(instruction, aval=aval)
        instructions.append(instruction)
    return program._replace(instructions=tuple(instructions))


@functools.cache
def _register_lanes() -> int:
    return 16 if binding.get_host_cpu_features().get("avx512f") else 8


@functools.cache
def _elementary(op: str, dtype: Any, lanes: int) -> Program:
    return program_of(jax.make_jaxpr(FUNCTIONS[op])(jax.ShapeDtypeStruct((lanes,), dtype)))


class Evaluation:
    """A program on one row. Values are emitted when first asked for.

    Those that the row has one of are emitted at once, so that they precede every loop, and every
    store that would change what they read. Each reduction is a pass over the row. `literal` emits a
    number of the program.
    """

    def __init__(
        self,
        code: Code,
        program: Program,
        inputs: Sequence[Input],
        literal: Any = Arithmetic.hyperparameter,
    ) -> None:
        self._code = code
        self._program = program
        self._inputs = inputs
        self._literal = literal
        self._values: dict[tuple[int, Block], Any] = {}
        self._columns: dict[Hashable, list[Any]] = {}
        for position in self._needed():
            if program.instructions[position].size == 1:
                self._value(position, WHOLE)

    def output(self, number: int, block: Block) -> Any:
        return self._value(self._program.outputs[number], block)

    @property
    def lanes(self) -> int:
        """How many elements to take at a time. A long program would run out of registers.

        A short loop takes more, so that not all its operations wait for each other.
        """
        length = len(self._program.instructions)
        if has_loop(self._program) and length < 2 * _LONG_PROGRAM:
            return 4 * _register_lanes()
        # AVX-512 has twice as many registers, too.
        return BLOCK if length < _LONG_PROGRAM or _register_lanes() == 16 else 16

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
        op = instruction.op
        params = dict(instruction.params)
        if op == "while":
            return self._loop(instruction, block)
        if op == "pick":
            return self._value(instruction.operands[0], block)[params["index"]]
        if op == "dynamic_slice":
            return self._element(instruction, block)
        if instruction.aval is SEVERAL:
            raise Untranslatable(op)
        result = Arithmetic(self._code, instruction.aval.dtype)
        if op == "literal":
            return self._literal(result, np.frombuffer(params["bytes"], result.dtype)[0])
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
        if op == "bitcast_convert_type" and all(x.stored == x.held for x in (result, kinds[0])):
            return self._code.builder.bitcast(values[0], vector(result.held, block.lanes))
        values = [kind.convert(x, kinds[0]) for kind, x in zip(kinds, values)]  # For `pow`.
        held = np.dtype("float64" if result.held == F64 else "float32")
        if op == "pow":
            base, exponent = map(self._number, positions)
            if exponent in (1, 2):
                op = "integer_pow"
                values = values[:1]
                params = {"y": int(exponent)}
            elif base is not None and 0 < base < math.inf and base != 1:
                log = self._literal(Arithmetic(self._code, held), math.log(base))
                op = "exp"
                values = [result.apply("mul", values[1], result.spread(log, block.lanes))]
        if op in FUNCTIONS:
            program = _elementary(op, held, block.lanes)
            inputs = [lambda _: values[0]]
            inner = Evaluation(self._code, program, inputs, Arithmetic.constant)
            return result.round(inner.output(0, block))
        return result.round(kinds[0].apply(op, *values, **params))

    def _number(self, position: int) -> float | None:
        """The value of a literal, perhaps spread or cast."""
        instruction = self._program.instructions[position]
        if instruction.op == "literal":
            stored = dict(instruction.params)["bytes"]
            return float(np.frombuffer(stored, instruction.aval.dtype)[0])
        if instruction.op not in RESHAPES | UNCHANGED | {"convert_element_type"}:
            return None
        number = self._number(instruction.operands[0])
        return number and float(np.asarray(number).astype(instruction.aval.dtype))

    def _element(self, instruction: Instruction, block: Block) -> Any:
        """One element of an input. As in XLA, the indices are clamped."""
        array, *indices = instruction.operands
        stored = self._program.instructions[array]
        place = self._code.word(0)
        if stored.op != "input" or set(dict(instruction.params)["slice_sizes"]) != {1}:
            raise Untranslatable("a slice")
        if block.lanes > 1:
            return self._element_for_each_lane(array, indices, block)
        for index, size in zip(indices, stored.aval.shape):
            index_value = Word(self._code, self._code.builder.sext(self._value(index, WHOLE), I64))
            place = place * size + index_value.at_least(0).at_most(size - 1)
        return self._inputs[array](Block(place, 1))

    def _element_for_each_lane(self, array: int, indices: list[int], block: Block) -> Any:
        """From a fixed column of a matrix. Loading whole rows and transposing beats a gather."""
        aval, rows = (self._program.instructions[i].aval for i in (array, indices[0]))
        column = self._number(indices[-1])
        if aval.ndim != 2 or rows.dtype != np.int32 or column is None:
            raise Untranslatable("a gather")
        length, width = aval.shape
        first = int(column) // _SIDE * _SIDE
        if not 0 <= first <= width - _SIDE or block.lanes % _SIDE:
            raise Untranslatable("a gather")
        key = (array, indices[0], block, first)
        if key not in self._columns:
            kind, index = (Arithmetic(self._code, x.dtype) for x in (aval, rows))
            numbers = self._value(indices[0], block)
            memory = self._code.stack(block.lanes)
            bounds = index.like(0, numbers), numbers, index.like(length - 1, numbers)
            index.store(memory, index.apply("clamp", *bounds))  # Lanes are sooner read from there.
            starts = ((memory + 4 * k).load(I32) * width + first for k in range(block.lanes))
            loaded = [self._inputs[array](Block(start, _SIDE)) for start in starts]
            squares = (kind.transposed(loaded[k : k + _SIDE]) for k in range(0, block.lanes, _SIDE))
            self._columns[key] = [kind.joined([*parts]) for parts in zip(*squares)]
        return self._columns[key][int(column) - first]

    def _loop(self, loop: Instruction, block: Block) -> list[Any]:
        """Runs a whole `while` on one block, which so stays in registers."""
        condition, body = _loop_programs(loop)
        params = dict(loop.params)
        split = params["cond_nconsts"]
        end = params["cond_nconsts"] + params["body_nconsts"]

        def given(position: int) -> Input:
            instruction = self._program.instructions[position]
            if instruction.op == "input" and instruction.size > 1:
                return self._inputs[position]
            value = self._value(position, block)
            return lambda _: value

        def run(program: Program, constants: Sequence[Input], carry: Sequence[Any]) -> Evaluation:
            return Evaluation(self._code, program, [*constants, *(lambda _, x=x: x for x in carry)])

        def step(*carry: Any) -> list[Any]:
            evaluation = run(body, constants[split:], carry)
            return [evaluation.output(k, block) for k in range(len(carry))]

        def goes_on(*carry: Any) -> Word:
            return Word(self._code, run(condition, constants[:split], carry).output(0, WHOLE))

        constants = [given(position) for position in loop.operands[:end]]
        start = [self._value(position, block) for position in loop.operands[end:]]
        return self._code.while_loop(goes_on, step, *start)

    def _reduce(self, kind: Arithmetic, op: str, position: int) -> Any:
        op = op.removeprefix("reduce_")
        width = self._program.instructions[position].size
        op = {"sum": "add", "prod": "mul"}.get(op, op)

        def over(block: Block) -> Any:
            return kind.reduce(op, self._value(position, block))

        def combine(block: Block, total: Any) -> list[Any]:
            return [kind.apply(op, total, over(block._replace(start=block.start + BLOCK)))]

        first = over(Block(0, min(width, BLOCK)))
        return each_block(self._code, width - BLOCK, combine, first)[0] if width > BLOCK else first


def _operands(instruction: Instruction) -> tuple[int, ...]:
    return instruction.operands[-1:] if instruction.op == "custom" else instruction.operands
