"""Naming the line of the user's code at which a table is used."""

import inspect
import itertools
import os
import sys
import traceback
import warnings
from typing import Any

from jax.extend.core import JaxprEqn

from optim_rules._jax import ClosedJaxpr, open_jaxpr


def caller_of(call: JaxprEqn, outer: JaxprEqn | None) -> JaxprEqn | None:
    """For the inside of a `jit`: if the function is a library's, the user's call into that."""
    return (outer or call) if is_library(source_of(call.params["jaxpr"])) else None


def source_of(closed: ClosedJaxpr) -> str:
    """The file and line of the function that was traced."""
    return open_jaxpr(closed)[0].debug_info.func_src_info.partition(" at ")[2]


def is_library(file: str) -> bool:
    modules = map(sys.modules.get, ("jax", "flax", "equinox", "optax", "optim_rules"))
    return file.startswith(tuple(module.__path__[0] + os.sep for module in modules if module))


def warn_at_users_call(message: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = itertools.takewhile(lambda x: not _is_users(x.f_code.co_filename), frames)
    warnings.warn(message, stacklevel=len([*own]) + 1)


def _is_users(file: str) -> bool:
    return not is_library(file) and not file.endswith("contextlib.py")


def user_line(eqn: JaxprEqn) -> str:
    """The user's innermost line behind an equation, or else the one that is running now."""
    frames: Any = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    traced = ((x.file_name, x.line_num, x.function_name) for x in frames)
    stack = traceback.walk_stack(inspect.currentframe())
    running = ((x.f_code.co_filename, line, x.f_code.co_name) for x, line in stack)
    lines = (x for x in itertools.chain(traced, running) if _is_users(x[0]))
    return "{}:{} ({})".format(*next(lines, ("an unknown file", 0, "")))
