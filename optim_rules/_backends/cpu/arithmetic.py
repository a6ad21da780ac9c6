"""JAX's elementwise primitives as LLVM instructions, on scalars or vectors.

Sixteen-bit floats are held as float32, and rounded after each operation. Nothing is contracted or
reordered, so a result depends on neither the vector length nor the host.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from llvmlite import binding, ir

from optim_rules._backends.cpu.code import I1, I8, I16, I32, Code, Word

F16 = ir.HalfType()
F32 = ir.FloatType()
F64 = ir.DoubleType()
_FLOATS = dict(bfloat16=(I16, F32), float16=(F16, F32), float32=(F32, F32), float64=(F64, F64))


class Untranslatable(Exception):
    """No kernel can be generated, so the XLA path is taken."""


@functools.cache
def stored_and_held(dtype: Any) -> tuple[Any, Any]:
    """The LLVM types of an element in memory, and in a register."""
    if dtype.name == "float16" and not binding.get_host_cpu_features().get("f16c", True):
        raise Untranslatable("float16 on an x86-64 that cannot convert it")
    if dtype.name in _FLOATS:
        return _FLOATS[dtype.name]
    if dtype.name == "bool":
        return I8, I1
    if dtype.name.startswith(("int", "uint")) and jnp.iinfo(dtype).bits >= 8:
        return (ir.IntType(8 * dtype.itemsize),) * 2
    raise Untranslatable(dtype.name)


def kind_of(dtype: Any) -> str:
    """One of "f", "i", and "u", which includes bool."""
    return "f" if dtype.name in _FLOATS else "i" if dtype.kind == "i" else "u"


def lanes_of(value: Any) -> int:
    return getattr(value.type, "count", 1)


def vector(kind: Any, lanes: int) -> Any:
    return kind if lanes == 1 else ir.VectorType(kind, lanes)


class Arithmetic:
    """Emits operations on values of one dtype."""

    def __init__(self, code: Code, dtype: Any) -> None:
        self.code = code
        self.builder = code.builder
        self.dtype = dtype
        self.stored, self.held = stored_and_held(dtype)
        self.kind = kind_of(dtype)

    def constant(self, number: Any, lanes: int = 1) -> Any:
        number = float(number) if self.kind == "f" else int(number)
        return self.spread(ir.Constant(self.held, number), lanes)

    def hyperparameter(self, number: Any) -> Any:
        """A constant that is read at run time, unless it is a small whole number."""
        if abs(float(number)) <= 64 and float(number).is_integer():
            return self.constant(number)
        self.code.constants.append(np.asarray(number, self.dtype).tobytes().ljust(8, b"\0"))
        return self.load(self.code.constants_at.field(len(self.code.constants) - 1), 1)

    def spread(self, value: Any, lanes: int) -> Any:
        if lanes_of(value) == lanes:
            return value
        empty = ir.Constant(ir.VectorType(value.type, 1), ir.Undefined)
        one = self.builder.insert_element(empty, value, ir.Constant(I32, 0))
        return self.builder.shuffle_vector(one, empty, ir.Constant(ir.VectorType(I32, lanes), None))

    def load(self, address: Word, lanes: int) -> Any:
        pointer = address.pointer(vector(self.stored, lanes))
        return self._widen(self.builder.load(pointer, align=self.dtype.itemsize))

    def transposed(self, rows: list[Any]) -> list[Any]:
        """The columns of a square of vectors, whose side is a power of two."""
        size = len(rows)
        for bit in (1 << k for k in range(size.bit_length() - 1)):
            low = [size + j - bit if j & bit else j for j in range(size)]
            high = [size + j if j & bit else j + bit for j in range(size)]
            pairs = ((rows[i & ~bit], rows[i | bit], high if i & bit else low) for i in range(size))
            rows = [self._shuffle(*pair) for pair in pairs]
        return rows

    def joined(self, vectors: list[Any]) -> Any:
        """One vector from a power of two of them."""
        while len(vectors) > 1:
            both = list(range(2 * lanes_of(vectors[0])))
            vectors = [self._shuffle(x, y, both) for x, y in zip(vectors[::2], vectors[1::2])]
        return vectors[0]

    def store(self, address: Word, value: Any) -> None:
        value = self._narrow(value)
        self.builder.store(value, address.pointer(value.type), align=self.dtype.itemsize)

    def round(self, value: Any) -> Any:
        return self._widen(self._narrow(value)) if self.kind == "f" else value

    def apply(self, op: str, *operands: Any, **params: Any) -> Any:
        """Runs a primitive on operands of this dtype and of one length. It does not round."""
        translation = (_FLOAT if self.kind == "f" else _INTEGER).get(op) or _ANY.get(op)
        if translation is None:
            raise Untranslatable(op)
        return translation(self, *operands, **params)

    def like(self, number: Any, x: Any) -> Any:
        return self.constant(number, lanes_of(x))

    def compare(self, relation: str, x: Any, y: Any) -> Any:
        if self.kind == "f":
            test = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        else:
            test = self.builder.icmp_signed if self.kind == "i" else self.builder.icmp_unsigned
        return test(relation, x, y)

    def convert(self, x: Any, to: "Arithmetic") -> Any:
        builder = self.builder
        target = vector(to.held, lanes_of(x))
        if to.held == I1:
            return self.compare("!=", x, self.like(0, x))
        if self.kind == "f" and to.kind != "f":
            cast = "fptosi" if to.kind == "i" else "fptoui"
            name = f"llvm.{cast}.sat.{_suffix(target)}.{_suffix(x.type)}"
            return self.code.intrinsic(name, target, x)
        if self.held == to.held:
            return x
        if self.kind == "f":
            return (builder.fpext if to.held == F64 else builder.fptrunc)(x, target)
        if to.kind == "f":
            return (builder.sitofp if self.kind == "i" else builder.uitofp)(x, target)
        widen = builder.sext if self.kind == "i" else builder.zext
        return (widen if to.held.width > self.held.width else builder.trunc)(x, target)

    def reduce(self, op: str, x: Any) -> Any:
        """Combines a vector's lanes pairwise."""
        builder = self.builder
        lanes = lanes_of(x)

        def part(start: int, stop: int) -> Any:
            if stop - start == 1:
                return builder.extract_element(x, ir.Constant(I32, start))
            return self._shuffle(x, x, list(range(start, stop)))

        if lanes == 1:
            return x
        half = 1 << (lanes - 1).bit_length() - 1
        if 2 * half == lanes:
            return self.reduce(op, self.apply(op, part(0, half), part(half, lanes)))
        return self.apply(op, self.reduce(op, part(0, half)), self.reduce(op, part(half, lanes)))

    def _shuffle(self, x: Any, y: Any, picks: list[int]) -> Any:
        return self.builder.shuffle_vector(x, y, ir.Constant(vector(I32, len(picks)), picks))

    def _widen(self, x: Any) -> Any:
        builder = self.builder
        held = vector(self.held, lanes_of(x))
        if self.dtype.name == "bfloat16":
            bits = builder.zext(x, vector(I32, lanes_of(x)))
            return builder.bitcast(builder.shl(bits, self._bits.like(16, x)), held)
        if self.stored == self.held:
            return x
        return builder.fpext(x, held) if self.kind == "f" else builder.trunc(x, held)

    def _narrow(self, x: Any) -> Any:
        builder = self.builder
        stored = vector(self.stored, lanes_of(x))
        if self.dtype.name == "bfloat16":  # To the nearest, and ties to even.
            bits = builder.bitcast(x, vector(I32, lanes_of(x)))
            number = self._bits.like
            odd = builder.and_(builder.lshr(bits, number(16, x)), number(1, x))
            bits = builder.add(builder.add(bits, odd), number(0x7FFF, x))
            bits = builder.lshr(bits, number(16, x))
            is_nan = self.compare("!=", x, x)
            return builder.trunc(builder.select(is_nan, number(0x7FC0, x), bits), stored)
        if self.stored == self.held:
            return x
        return builder.fptrunc(x, stored) if self.kind == "f" else builder.zext(x, stored)

    @property
    def _bits(self) -> "Arithmetic":
        return Arithmetic(self.code, np.dtype("int32"))


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def _instruction(name: str) -> Callable[..., Any]:
    return lambda a, *operands, **_: getattr(a.builder, name)(*operands)


def _intrinsic(name: str) -> Callable[..., Any]:
    def call(a: Arithmetic, x: Any, *rest: Any, **_: Any) -> Any:
        return a.code.intrinsic(f"llvm.{name}.{_suffix(x.type)}", x.type, x, *rest)

    return call


def _comparison(relation: str) -> Callable[..., Any]:
    return lambda a, x, y: a.compare(relation, x, y)


def _extreme(relation: str, a: Arithmetic, x: Any, y: Any) -> Any:
    """As in XLA, a NaN in either operand is the result."""
    chosen = a.builder.select(a.compare(relation, x, y), x, y)
    return a.builder.select(a.compare("!=", x, x), x, chosen)


def _power(a: Arithmetic, x: Any, *, y: int) -> Any:
    if y < 0:
        return a.apply("div", a.like(1, x), _power(a, x, y=-y))
    if y < 2:
        return x if y else a.like(1, x)
    square = _power(a, a.apply("mul", x, x), y=y // 2)
    return a.apply("mul", square, x) if y % 2 else square


def _sign(a: Arithmetic, x: Any) -> Any:
    zero = a.like(0, x)
    select = a.builder.select
    unless_positive = select(a.compare("<", x, zero), a.like(-1, x), x)
    return select(a.compare(">", x, zero), a.like(1, x), unless_positive)


def _divide(op: str, a: Arithmetic, x: Any, y: Any) -> Any:
    """Where the processor would trap, this gives what XLA does."""
    if a.kind != "i":
        raise Untranslatable(op)
    select = a.builder.select
    by_zero = a.compare("==", y, a.like(0, y))
    by_minus_one = a.compare("==", y, a.like(-1, y))
    safe = select(a.builder.or_(by_zero, by_minus_one), a.like(1, y), y)
    if op == "rem":
        return select(by_zero, x, a.builder.srem(x, safe))
    quotient = select(by_minus_one, a.builder.neg(x), a.builder.sdiv(x, safe))
    return select(by_zero, a.like(-1, x), quotient)


def _shift(name: str, a: Arithmetic, x: Any, y: Any) -> Any:
    limit = a.like(a.held.width - 1, y)
    in_range = a.builder.icmp_unsigned("<=", y, limit)
    shifted = getattr(a.builder, name)(x, a.builder.select(in_range, y, limit))
    return shifted if name == "ashr" else a.builder.select(in_range, shifted, a.like(0, x))


_RELATIONS = dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=")
_ANY: dict[str, Callable[..., Any]] = {
    **{op: _comparison(relation) for op, relation in _RELATIONS.items()},
    "max": functools.partial(_extreme, ">"),
    "min": functools.partial(_extreme, "<"),
    "clamp": lambda a, low, x, high: a.apply("min", high, a.apply("max", low, x)),
    "add_any": lambda a, x, y: a.apply("add", x, y),
    "square": lambda a, x: a.apply("mul", x, x),
    "integer_pow": _power,
    "sign": _sign,
}
_INTEGER: dict[str, Callable[..., Any]] = {
    **{op: _instruction(op) for op in ("add", "sub", "mul", "neg", "xor")},
    **{op: _instruction(f"{op}_") for op in ("and", "or", "not")},
    "abs": lambda a, x: a.apply("mul", x, a.apply("sign", x)),
    "div": functools.partial(_divide, "div"),
    "rem": functools.partial(_divide, "rem"),
    "shift_left": functools.partial(_shift, "shl"),
    "shift_right_logical": functools.partial(_shift, "lshr"),
    "shift_right_arithmetic": functools.partial(_shift, "ashr"),
}
_FLOAT: dict[str, Callable[..., Any]] = {
    **{op: _instruction(f"f{op}") for op in ("add", "sub", "mul", "div", "neg")},
    **{op: _intrinsic(op) for op in ("sqrt", "floor", "ceil", "pow", "sin", "cos")},
    "abs": _intrinsic("fabs"),
    "rsqrt": lambda a, x, **_: a.apply("div", a.like(1, x), a.apply("sqrt", x)),
    "is_finite": lambda a, x: a.compare("<", a.apply("abs", x), a.like(np.inf, x)),
}
