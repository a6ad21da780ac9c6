"""Writing an LLVM function: integer arithmetic by operators, memory, and loops in JAX's style."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
CACHE_LINE = 64


def _operator(
    method: str, *leading: str, neutral: int | None = None
) -> Callable[["Word", "Word | int"], "Word"]:
    def apply(self: "Word", other: "Word | int") -> "Word":
        if other == neutral:  # Writing an instruction takes longer than compiling it.
            return self
        emit = getattr(self.code.builder, method)
        return Word(self.code, emit(*leading, self.value, self.code.word(other).value))

    return apply


@dataclasses.dataclass(frozen=True, eq=False)
class Word:
    """A 64-bit integer or address, or the result of comparing two."""

    code: "Code"
    value: Any

    __add__ = _operator("add", neutral=0)
    __sub__ = _operator("sub")
    __mul__ = _operator("mul", neutral=1)
    __floordiv__ = _operator("sdiv")
    __rshift__ = _operator("lshr")
    __xor__ = _operator("xor")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lt__ = _operator("icmp_signed", "<")
    __gt__ = _operator("icmp_signed", ">")
    equals = _operator("icmp_signed", "==")
    differs = _operator("icmp_signed", "!=")
    within = _operator("icmp_unsigned", "<")  # 0 <= self < other

    def choose(self, if_true: "Word | int", if_false: "Word | int") -> "Word":
        values = (self.code.word(x).value for x in (if_true, if_false))
        return Word(self.code, self.code.builder.select(self.value, *values))

    def at_most(self, limit: "Word | int") -> "Word":
        return (self < limit).choose(self, limit)

    def at_least(self, limit: "Word | int") -> "Word":
        return (self > limit).choose(self, limit)

    def pointer(self, kind: Any) -> Any:
        return self.code.builder.inttoptr(self.value, kind.as_pointer())

    def load(self, kind: Any = I64) -> "Word":
        value = self.code.builder.load(self.pointer(kind))
        return Word(self.code, self.code.builder.sext(value, I64))

    def store(self, value: "Word | int", kind: Any = I64) -> None:
        narrowed = self.code.builder.trunc(self.code.word(value).value, kind)
        self.code.builder.store(narrowed, self.pointer(kind))

    def field(self, number: "Word | int") -> "Word":
        """The address of a word in the structure at this address."""
        return self + number * 8

    def fetch_add(self, amount: int) -> "Word":
        change = self.code.word(amount).value
        builder = self.code.builder
        return Word(self.code, builder.atomic_rmw("add", self.pointer(I64), change, "acq_rel"))


Number = Word | int


class Code:
    """A function from words to a word, while it is being written.

    Attributes:
        constants: numbers that the function reads from a table, eight bytes to each. Being no part
            of the code, they let one kernel serve every learning rate.
        constants_at: that table's address, which the caller sets.
    """

    constants_at: Word

    def __init__(self, module: Any, name: str, num_arguments: int) -> None:
        self.function = ir.Function(module, _signature(num_arguments), name)
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Word(self, argument) for argument in self.function.args]
        self.constants: list[bytes] = []

    def word(self, x: Word | int) -> Word:
        return x if isinstance(x, Word) else Word(self, ir.Constant(I64, x))

    def finish(self, result: Word | int = 0) -> None:
        self.builder.ret(self.word(result).value)

    def when(self, condition: Word) -> Any:
        return self.builder.if_then(condition.value)

    def stack(self, words: int) -> Word:
        with self.builder.goto_entry_block():
            return self.address_of(self.builder.alloca(I64, words))

    def address_of(self, pointer: Any) -> Word:
        return Word(self, self.builder.ptrtoint(pointer, I64))

    def call(self, target: Word | str, *arguments: Word | int) -> Word:
        """Calls an address, or a function of this process by name."""
        values = [self.word(x).value for x in arguments]
        if isinstance(target, str):
            return Word(self, self.intrinsic(target, I64, *values))
        return Word(self, self.builder.call(target.pointer(_signature(len(values))), values))

    def intrinsic(self, name: str, result: Any, *values: Any) -> Any:
        module = self.function.module
        signature = ir.FunctionType(result, [x.type for x in values])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(function, values)

    def prefetch(self, address: Word, size: int) -> None:
        offsets = range(0, size, CACHE_LINE)
        read_soon = ir.Constant(I32, 0), ir.Constant(I32, 3), ir.Constant(I32, 1)
        # Unless its size divides a line, or a line its size, a row may end in one more.
        for offset in [*offsets, size - 1] if size % CACHE_LINE and CACHE_LINE % size else offsets:
            pointer = (address + offset).pointer(I8)
            self.intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, *read_soon)

    def while_loop(
        self, condition: Callable[..., Word], body: Callable[..., Sequence[Any]], *carry: Any
    ) -> list[Any]:
        """The carry holds words and LLVM values."""
        builder = self.builder
        before = self.builder.block
        head, inside, after = (self.function.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        phis = [builder.phi(_unwrap(x).type) for x in carry]
        current = [Word(self, phi) if isinstance(x, Word) else phi for x, phi in zip(carry, phis)]
        builder.cbranch(condition(*current).value, inside, after)
        builder.position_at_end(inside)
        for phi, first, later in zip(phis, carry, body(*current), strict=True):
            phi.add_incoming(_unwrap(first), before)
            phi.add_incoming(_unwrap(later), builder.block)
        builder.branch(head)
        builder.position_at_end(after)
        return current

    def loop(
        self, start: Number, stop: Number, body: Callable[..., Any], *carry: Any, step: int = 1
    ) -> list[Any]:
        """Runs `carry = body(i, *carry)` for i in `range(start, stop, step)`."""

        def advance(i: Word, *carry: Any) -> list[Any]:
            new = body(i, *carry) or ()
            return [i + step, *new]

        return self.while_loop(lambda i, *_: i < stop, advance, self.word(start), *carry)[1:]


def _signature(num_arguments: int) -> Any:
    return ir.FunctionType(I64, [I64] * num_arguments)


def _unwrap(x: Any) -> Any:
    return x.value if isinstance(x, Word) else x
