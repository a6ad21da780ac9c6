"""All that depends on a version of JAX or Flax, an undocumented attribute, or a quirk of XLA."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.export  # JAX 0.7 does not import it by itself.
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import mlir, xla

PyTreeDef = Any  # JAX ships no type for it.
Device = Any  # Likewise.
Jitting = Any  # Likewise, for what `jax.jit` returns.
JitOptions = dict[str, Any]  # Likewise, for its keywords.
ClosedJaxpr = Any  # Newer versions have merged it with Jaxpr.
# For what only older versions have.
_lax: Any = lax
_core: Any = jax.core
_extended: Any = jax.extend.core


T = TypeVar("T")
STATIC = {"static": True}
NO_MESH = jax.sharding.Mesh(np.empty((), object), ())  # JAX 0.7's `set_mesh` does not take None.
FAILS_ON_EXPLICIT_RESIDUALS = jax.__version_info__ < (0, 8)  # See `_grad/control_flow.py`.


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree(cls: type[T]) -> type[T]:
    """A frozen dataclass that is a tree of its fields, but for those whose metadata is `STATIC`."""
    # The class is a static field too, or `jit` may take one's trace for another's. See `tree_key`.
    tag = dataclasses.field(default=cls.__qualname__, kw_only=True, repr=False, metadata=STATIC)
    setattr(cls, "_class", tag)  # noqa: B010
    cls.__annotations__ = {**cls.__annotations__, "_class": str}
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def tree_key(structure: PyTreeDef) -> Hashable:
    """On JAX 0.10 and 0.12, two dataclasses with as many fields differ only in a tree's hash."""
    return structure, hash(structure)


def bind(eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Runs one equation of a jaxpr."""
    params: Any = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # A pair in JAX 0.7.
    outputs = eqn.primitive.bind(*functions, *inputs, **params)
    return outputs if eqn.primitive.multiple_results else [outputs]


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Which parameters hold closed jaxprs differs by version."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def jaxprs_in(params: Mapping[str, object]) -> Iterator[tuple[Any, Sequence[Any]]]:
    """Each jaxpr among an equation's parameters, at any depth, with its constants."""
    for value in params.values():
        for jaxpr, consts in map(open_jaxpr, value if isinstance(value, tuple) else [value]):
            if hasattr(jaxpr, "eqns"):
                yield jaxpr, consts
                for eqn in jaxpr.eqns:
                    yield from jaxprs_in(eqn.params)


def has_effects(code: JaxprEqn | ClosedJaxpr) -> bool:
    """Whether it prints, checks or writes. To JAX, using a mesh's axis is an effect too."""
    return any(type(x).__name__ != "NamedAxisEffect" for x in code.effects)


def scan_parts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many more are carried."""

    # Versions disagree on scan's parameters, but scanned values always have one more axis.
    def count_unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner))

    body, _ = open_jaxpr(eqn.params["jaxpr"])
    num_carry = count_unscanned(eqn.outvars, body.outvars)
    return count_unscanned(eqn.invars, body.invars) - num_carry, num_carry


def varying_axes(x: Any) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which an array, or one of this type, may differ."""
    aval: Any = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def vary(x: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    missing = tuple(axes - varying_axes(x))
    if not missing:
        return x
    return lax.pcast(x, missing, to="varying") if hasattr(lax, "pcast") else _lax.pvary(x, missing)


@jax.jit
def never(x: jax.Array) -> jax.Array:
    """False, in a form that makes the compiler see a dependency on `x`.

    On CPU, XLA copies a whole array before a write that no dependency orders after a read.
    """
    x = x.real.astype(jnp.float32)
    return (x > 1) & (x < -1)


def false_after(arrays: Iterable[jax.Array]) -> jax.Array:
    """`never`, for those of some arrays that lie on one device. It reads one element of each."""
    usable = (x for x in arrays if on_one_device(x) and not is_empty(x))
    firsts = (lax.slice(x, [0] * x.ndim, [1] * x.ndim).reshape(()) for x in usable)
    return never(sum((x.real.astype(jnp.float32) for x in firsts), jnp.float32(0)))


def is_static(size: Any) -> bool:
    """Whether a size is a number, and not a symbol of `jax.export`."""
    return not jax.export.is_symbolic_dim(size)


def is_empty(x: Any) -> bool:
    return any(is_static(size) and size == 0 for size in x.shape)


def on_no_mesh() -> AbstractContextManager[Any]:
    """For tracing a program that may run on any mesh. Inside a `shard_map` it does nothing."""
    here = jax.sharding.get_abstract_mesh()
    return jax.sharding.use_abstract_mesh(
        here if here.manual_axes else jax.sharding.AbstractMesh((), ())
    )


def on_explicit_mesh(avals: Iterable[Any]) -> AbstractContextManager[Any]:
    """Puts the Explicit mesh of these types in force, unless a mesh is in force already."""
    here = jax.sharding.get_abstract_mesh()
    meshes = (x.sharding.mesh for x in avals if isinstance(x, jax.core.ShapedArray) and here.empty)
    return jax.sharding.use_abstract_mesh(next((x for x in meshes if x.explicit_axes), here))


def on_one_device(*arrays: Any) -> bool:
    """Whether no mesh shows in their types. A jit's `in_shardings` may still divide them."""
    return all(jax.typeof(x).sharding.mesh.size <= 1 for x in arrays)


def all_gather_invariant(x: jax.Array, axis: Hashable) -> jax.Array:
    if hasattr(lax, "pcast"):
        return lax.all_gather(x, axis, tiled=True, to="invarying")
    return _lax.all_gather_invariant(x, axis, tiled=True)


def manual_axes() -> frozenset[Hashable]:
    """The axes of the `shard_map` or `pmap` around this call."""
    if not hasattr(lax, "pcast"):  # In JAX 0.7, a pmap has no mesh.
        return frozenset(_core.trace_ctx.axis_env.axis_names())
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


@contextlib.contextmanager
def outside_any_trace(mesh: jax.sharding.Mesh) -> Iterator[None]:
    """Runs operations at once and on this mesh, whatever `jit`, `vmap` or mesh is around."""
    with jax.core.eval_context(), contextlib.ExitStack() as stack:
        if not hasattr(lax, "pcast"):  # JAX 0.7 sets no mesh under the axis of a `vmap`.
            stack.callback(_core.trace_ctx.set_axis_env, _core.trace_ctx.axis_env)
            _core.trace_ctx.reset()
            _core.trace_ctx.update_thread_local_jit_state()
        if not (mesh.empty and jax.sharding.get_abstract_mesh().empty):
            stack.enter_context(jax.set_mesh(mesh))
        yield


def register_array_class(cls: type, value: Callable[[Any], jax.Array]) -> None:
    """Lets JAX take a class for an array. An instance has an `aval`, and `value` makes it real."""
    # This is the only private name that the library uses: the public one is deprecated.
    from jax._src.core import pytype_aval_mappings

    pytype_aval_mappings[cls] = operator.attrgetter("aval")
    xla.canonicalize_dtype_handlers[cls] = value
    mlir.register_constant_handler(cls, lambda x, aval: mlir.ir_constant(value(x), aval=aval))


def weakly_typed(x: jax.Array) -> jax.Array:
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def as_array(x: Any) -> jax.Array:
    """JAX 0.7 refuses even `jnp.asarray` on a tracer whose mesh is not the one in force."""
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def is_tracing() -> bool:
    """Whether operations are staged or transformed here, as under `jit`, and not simply run."""
    return _trace_state() != _eager_state()


def _trace_state() -> object:
    if hasattr(jax.extend.core, "get_opaque_trace_state"):
        return _extended.get_opaque_trace_state()
    return _core.get_opaque_trace_state(convention="nnx")


@functools.cache
def _eager_state() -> object:
    with jax.core.eval_context():
        return _trace_state()


def is_debugging() -> bool:
    """Whether JAX runs a step operation by operation, or looks for NaN in all that it returns."""
    config: Any = jax.config
    return config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs


def with_x64(is_on: bool) -> AbstractContextManager[Any]:
    module: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return module.enable_x64(is_on)


def raw_value(variable: Any) -> Any:
    """What an NNX variable holds. Flax 0.11 has it as an attribute."""
    has_getter = hasattr(type(variable), "get_raw_value")
    return variable.get_raw_value() if has_getter else variable.raw_value


def types_of(variables: Iterable[Any]) -> list[jax.core.ShapedArray]:
    """Those of a jaxpr's variables. The few that are not arrays, such as tokens, are passed on."""
    return [x.aval for x in variables]
