"""Naming the line of the user's code at which a table is used."""

import os
import sys
from typing import Any

from jax.extend.core import JaxprEqn

from optim_rules._jax import open_jaxpr


def caller_of(call: JaxprEqn, outer: JaxprEqn | None) -> JaxprEqn | None:
    """For the inside of a `jit`: if the function is a library's, the user's call into that."""
    origin = open_jaxpr(call.params["jaxpr"])[0].debug_info.func_src_info.partition(" at ")[2]
    return (outer or call) if is_library(origin) else None


def use_of(eqn: JaxprEqn, caller: JaxprEqn | None) -> str:
    where = user_line(caller or eqn)
    return f"used by `{eqn.primitive.name}` at {where}, which is not a lookup of rows"


def is_library(file: str) -> bool:
    modules = map(sys.modules.get, ("jax", "flax", "equinox", "optax", "optim_rules"))
    return file.startswith(tuple(module.__path__[0] + os.sep for module in modules if module))


def user_line(eqn: JaxprEqn) -> str:
    frames: Any = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    for frame in frames:
        if not is_library(frame.file_name) and not frame.file_name.endswith("contextlib.py"):
            return f"{frame.file_name}:{frame.line_num} ({frame.function_name})"
    return "an unknown line"
