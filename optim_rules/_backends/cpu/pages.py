"""Asking Linux to back a table with huge pages.

Scattered rows miss the TLB as well as the cache, and more so the larger the table. Moving a table
costs about as much as copying it, so it is done only for one that is stepped in place repeatedly.
"""

import functools
from pathlib import Path
from typing import Any

from llvmlite import ir

from optim_rules._backends.cpu.code import I64, Code, Word

ADVISE = "optim_rules_advise"
_HUGE_PAGE = 2**21
_MADV_HUGEPAGE = 14
_MADV_COLLAPSE = 25
# A new table may take an old one's address, so the advice is repeated. That costs next to nothing.
_FIRST_VISIT = 2
_PERIOD = 128
_COUNTERS = 4096


@functools.cache
def are_on_request() -> bool:
    """Under the other settings, the system gives huge pages always or never."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return setting.exists() and "[madvise]" in setting.read_text()


def advise_new(code: Code, address: Word, size: Word) -> None:
    """For a large result. XLA maps its memory anew at each step, and small pages fault often."""
    if are_on_request():
        with code.when(size > 4 * _HUGE_PAGE):
            start, stop = _whole_pages(address, size)
            code.call("madvise", start, stop - start, _MADV_HUGEPAGE)


def _whole_pages(address: Word, size: Word) -> tuple[Word, Word]:
    return (address + (_HUGE_PAGE - 1)) & -_HUGE_PAGE, (address + size) & -_HUGE_PAGE


def define(module: Any) -> None:
    """Defines `ADVISE(address, size)`, to be called at each step."""
    code = Code(module, ADVISE, 2)
    address, size = code.arguments
    with code.when(size < 2 * _HUGE_PAGE):
        code.finish()
    counters = ir.GlobalVariable(module, ir.ArrayType(I64, _COUNTERS), "visits")
    counters.initializer = ir.Constant(counters.value_type, None)
    counter = code.address_of(counters).field(address // _HUGE_PAGE & _COUNTERS - 1)
    visits = counter.fetch_add(1)
    with code.when((visits > 0) & (visits & _PERIOD - 1).equals(_FIRST_VISIT)):
        start, stop = _whole_pages(address, size)
        failed = code.call("madvise", start, stop - start, _MADV_COLLAPSE) & 1
        with code.when(failed.differs(0)):  # An old kernel, or no memory to spare: do not insist.
            counter.fetch_add(-(2**16))
    code.finish()
