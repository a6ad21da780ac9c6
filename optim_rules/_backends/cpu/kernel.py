"""What a kernel declares."""

from collections.abc import Sequence
from typing import Any

from optim_rules._backends.cpu.code import Code, Word
from optim_rules._backends.cpu.ffi import Buffer


class Kernel:
    """Generates the code for one operation, whose arrays have been replaced by `Buffer`s.

    Its items are independent, and each is computed by one thread, so results do not depend on the
    number of threads.

    Attributes:
        results: the operation's, then the scratch.
        chunk: the number of items that a thread takes at a time.
    """

    chunk = 1

    def __init__(self, code: Code, op: Any, results: Sequence[Buffer]) -> None:
        self.code = code
        self.op = op
        self.results = results

    @staticmethod
    def scratch(op: Any) -> list[Any]:
        """From the types of the operands, those of further results to work in."""
        return []

    def overwritten(self) -> Sequence[Buffer]:
        """The operands that the operation's last results overwrite."""
        return ()

    def start(self) -> Word:
        """Emits what runs once, on the calling thread, and returns the number of items."""
        return self.code.word(1)

    def work(self, start: Word, stop: Word) -> None:
        raise NotImplementedError
