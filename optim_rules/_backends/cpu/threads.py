"""Sharing a kernel's items among XLA's own threads.

Threads take chunks from a counter. The caller works too, so a busy pool cannot block it. A helper
may start after the call has returned, so the job is on the heap and its last user frees it.
"""

from typing import Any

from optim_rules._backends.cpu import ffi
from optim_rules._backends.cpu.code import I64, Code, Word

SHARE = "optim_rules_share"
_USERS, _NEXT, _DONE, _ITEMS, _CHUNK, _BODY, _FRAME, _DATA = range(8)
# Waking a thread takes about as long as this many chunks. An item that goes alone is larger.
_CHUNKS_A_THREAD = 2


def define(module: Any) -> None:
    """Defines `SHARE(frame, body, data, items, chunk)`, to run `body(frame, data, start, stop)`."""
    helper = Code(module, "optim_rules_help", 1)
    _work(helper, *helper.arguments)
    _release(helper, *helper.arguments)
    helper.finish()

    code = Code(module, SHARE, 5)
    frame, body, data, items, chunk = code.arguments
    threads = code.stack(1)
    threads.store(1)
    wanted = chunk.equals(1).choose(items, items // (chunk * _CHUNKS_A_THREAD))
    with code.when(wanted > 1):
        ffi.call_api(code, frame, ffi.API_COUNT_THREADS, threads)
    helpers = threads.load().at_most(wanted) - 1

    def alone() -> None:
        code.call(body, frame, data, 0, items)
        code.finish()

    with code.when(helpers < 1):
        alone()
    job = code.call("malloc", 8 * 8)
    with code.when(job.equals(0)):
        alone()
    zero = code.word(0)
    for field, value in enumerate([helpers + 1, zero, zero, items, chunk, body, frame, data]):
        job.field(field).store(value)

    def schedule(_: Word) -> None:
        task = code.address_of(helper.function)
        with code.when(ffi.call_api(code, frame, ffi.API_SCHEDULE, task, job)):
            job.field(_USERS).fetch_add(-1)

    code.loop(0, helpers, schedule)
    _work(code, job)

    def unfinished() -> Word:
        done = code.builder.load_atomic(job.field(_DONE).pointer(I64), "acquire", 8)
        return Word(code, done) * chunk < items

    def wait() -> list[Word]:
        code.call("sched_yield")
        return []

    code.while_loop(unfinished, wait)
    _release(code, job)
    code.finish()


def _work(code: Code, job: Word) -> None:
    items, chunk, body, frame, data = (job.field(i).load() for i in range(_ITEMS, _DATA + 1))

    def take() -> Word:
        return job.field(_NEXT).fetch_add(1) * chunk

    def run(start: Word) -> list[Word]:
        code.call(body, frame, data, start, (start + chunk).at_most(items))
        job.field(_DONE).fetch_add(1)
        return [take()]

    code.while_loop(lambda start: start < items, run, take())


def _release(code: Code, job: Word) -> None:
    with code.when(job.field(_USERS).fetch_add(-1).equals(1)):
        code.call("free", job)
