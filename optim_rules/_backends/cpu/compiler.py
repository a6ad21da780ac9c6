"""Compiling LLVM modules for the host, and handing their entry points to XLA."""

import ctypes
import functools
import hashlib
import os
import platform
import secrets
import threading
import warnings
from typing import Any

import jax
from llvmlite import binding, ir

from optim_rules._backends.cpu import ffi, pages, threads
from optim_rules._backends.cpu.code import I64, Code, Word

HANDLER = "handler"
_SEED = "optim_rules_seed"
_lock = threading.Lock()
_engines: dict[str, Any] = {}  # They own the machine code, so they live as long as the process.


def is_available() -> bool:
    if os.name != "posix" or platform.machine() not in ("x86_64", "aarch64", "arm64"):
        return False
    version = ffi.version()
    if version and version[0] == ffi.MAJOR_VERSION:
        return True
    warnings.warn(
        f"This jaxlib's foreign function interface has the version {version or 'unknown'}, so "
        "steps take the slower XLA path. Upgrade optim_rules, or use an earlier jaxlib.",
        stacklevel=1,
    )
    return False


def seed(code: Code) -> Word:
    """A number drawn once a process. It is no part of the code, and so of a kernel's name."""
    return code.address_of(ir.GlobalVariable(code.function.module, I64, _SEED)).load()


def register(module: Any, label: str) -> str:
    """Returns the name of the module's FFI target.

    The name follows from the code alone, so the persistent compilation cache holds across
    processes, and equal kernels are compiled once.
    """
    text = str(module)
    name = f"optim_rules_{label}_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    with _lock:
        if name not in _engines:
            _load_runtime()
            engine = _compile(text)
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p)(engine.get_function_address(HANDLER))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _engines[name] = engine
    return name


@functools.cache
def _load_runtime() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    module = ir.Module()
    threads.define(module)
    pages.define(module)
    engine = _compile(str(module))
    drawn = ctypes.c_uint64(secrets.randbits(64))
    for name in (threads.SHARE, pages.ADVISE):
        binding.add_symbol(name, engine.get_function_address(name))
    binding.add_symbol(_SEED, ctypes.addressof(drawn))
    return engine, drawn


def _compile(text: str) -> Any:
    host = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(*host, jit=True)
    # A context of its own keeps this apart from numba, which shares the library.
    module = binding.parse_assembly(text, binding.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
