"""Putting an interrupt off while the only copy of some arrays changes hands."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Ctrl-C and a notebook's stop button; a scheduler's notice; a timer.
_SIGNALS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, x)]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts a signal's Python handler off until the block ends. A second signal gets through."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {x: f for x in _SIGNALS if is_main and callable(f := signal.getsignal(x))}
    held: list[tuple[int, FrameType | None]] = []

    def hold(number: int, frame: FrameType | None) -> None:
        held.append((number, frame))
        if len(held) > 1:
            deliver()

    def deliver() -> None:
        while held:
            number, frame = held.pop(0)
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        deliver()
