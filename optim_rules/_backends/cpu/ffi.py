"""XLA's foreign function interface, as laid out in jaxlib's `xla/ffi/api/c_api.h`.

Every field that is used starts on a word, so structures are addressed by word number.
"""

import functools
import math
import re
from pathlib import Path

import jax

from optim_rules._backends.cpu.arithmetic import Arithmetic
from optim_rules._backends.cpu.code import I32, Code, Word

# While it lasts, the header promises that fields keep their places, and structures only grow.
MAJOR_VERSION = 0
_FRAME_EXTENSION, _FRAME_API, _FRAME_CONTEXT = 1, 2, 3
_FRAME_NUM_OPERANDS, _FRAME_OPERANDS, _FRAME_RESULTS = 7, 9, 14
_BUFFER_DATA, _BUFFER_DIMENSIONS = 3, 5
_EXTENSION_TYPE, _EXTENSION_METADATA, _IS_METADATA = 1, 3, 1
_METADATA_VERSION_SIZE, _METADATA_VERSION, _METADATA_TRAITS = 1, 3, 4
_API_DESTROY_ERROR, API_SCHEDULE, API_COUNT_THREADS = 8, 17, 18
Types = tuple[jax.ShapeDtypeStruct, ...]


@functools.cache
def version() -> tuple[int, ...] | None:
    """The version that the installed jaxlib speaks, or None if it does not say."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text("utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M..OR (\d+)", text))) or None


def answer_metadata(code: Code, frame: Word) -> None:
    """Returns from the handler if XLA has only called to ask for its version."""
    extension = frame.field(_FRAME_EXTENSION).load()
    major, minor = version() or ()
    with (
        code.when(extension.differs(0)),
        code.when(extension.field(_EXTENSION_TYPE).load(I32).equals(_IS_METADATA)),
    ):
        metadata = extension.field(_EXTENSION_METADATA).load()
        metadata.field(_METADATA_VERSION_SIZE).store(3 * 8)
        metadata.field(_METADATA_VERSION_SIZE + 1).store(0)
        metadata.field(_METADATA_VERSION).store(major, I32)
        (metadata.field(_METADATA_VERSION) + 4).store(minor, I32)
        metadata.field(_METADATA_TRAITS).store(0, I32)
        code.finish()


def call_api(code: Code, frame: Word, function: int, *arguments: Word) -> Word:
    """Calls XLA with the context and `arguments`, and returns whether that failed."""
    api = frame.field(_FRAME_API).load()

    def call(function: int, *fields: Word) -> Word:
        structure = code.stack(2 + len(fields))
        for i, value in enumerate([code.word(8 * (2 + len(fields))), code.word(0), *fields]):
            structure.field(i).store(value)
        return code.call(api.field(function).load(), structure)

    error = call(function, frame.field(_FRAME_CONTEXT).load(), *arguments)
    with code.when(error.differs(0)):
        call(_API_DESTROY_ERROR, error)
    return error.differs(0)


class Buffer:
    """An operand or result. Its leading sizes are read at run time, so kernels are shared."""

    def __init__(self, structure: Word, aval: jax.ShapeDtypeStruct) -> None:
        self.code = structure.code
        self.shape = aval.shape
        self.dtype = aval.dtype
        self.arithmetic = Arithmetic(self.code, aval.dtype)
        self.data = structure.field(_BUFFER_DATA).load()
        self._structure = structure

    def length(self, axes: int = 1) -> Word:
        dimensions = self._structure.field(_BUFFER_DIMENSIONS).load()
        sizes = (dimensions.field(axis).load() for axis in range(axes))
        return math.prod(sizes, start=self.code.word(1))

    def __getitem__(self, i: Word | int) -> Word:
        """An element of an integer array."""
        return (self.data + i * self.dtype.itemsize).load(self.arithmetic.stored)

    def __setitem__(self, i: Word | int, value: Word | int) -> None:
        (self.data + i * self.dtype.itemsize).store(value, self.arithmetic.stored)


def num_operands(frame: Word) -> Word:
    return frame.field(_FRAME_NUM_OPERANDS).load()


def last_operand(frame: Word) -> Word:
    """The address of its data."""
    structure = frame.field(_FRAME_OPERANDS).load().field(num_operands(frame) - 1).load()
    return structure.field(_BUFFER_DATA).load()


def buffers(frame: Word, member: Word, operands: Types, results: Types) -> list[list[Buffer]]:
    """Those of one of several operations, whose operands and results come in equal runs."""

    def run(field: int, types: Types) -> list[Buffer]:
        pointers = frame.field(field).load().field(member * len(types))
        return [Buffer(pointers.field(i).load(), x) for i, x in enumerate(types)]

    return [run(_FRAME_OPERANDS, operands), run(_FRAME_RESULTS, results)]
