"""Every workaround for a JAX version or an XLA quirk, each with its reason."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.export  # JAX 0.7 does not import it by itself.
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

# For what only older versions have.
_lax: Any = lax
_core: Any = jax.core


def bind(eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Runs one equation of a jaxpr."""
    params: Any = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # A pair in JAX 0.7.
    outputs = eqn.primitive.bind(*functions, *inputs, **params)
    return outputs if eqn.primitive.multiple_results else [outputs]


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Which parameters hold closed jaxprs differs by version."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def varying_axes(x: Any) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which an array, or one of this type, may differ."""
    aval: Any = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def vary(x: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    if not (missing := tuple(axes - varying_axes(x))):
        return x
    return lax.pcast(x, missing, to="varying") if hasattr(lax, "pcast") else _lax.pvary(x, missing)


def never(x: jax.Array) -> jax.Array:
    """False, in a form that makes the compiler see a dependency on `x`.

    On CPU, XLA copies a whole array before a write that no dependency orders after a read.
    """
    x = x.real.astype(jnp.float32)
    return (x > 1) & (x < -1)


def is_static(size: Any) -> bool:
    """Whether a size is a number, and not a symbol of `jax.export`."""
    return not jax.export.is_symbolic_dim(size)


def is_empty(x: Any) -> bool:
    return any(is_static(size) and size == 0 for size in x.shape)


def on_one_device(*arrays: Any) -> bool:
    """Whether no mesh shows in their types. A jit's `in_shardings` may still divide them."""
    return all(jax.typeof(x).sharding.mesh.size <= 1 for x in arrays)


def producer(x: Any) -> str | None:
    """The primitive or jitted function that a traced value came from, where JAX still knows it."""
    while not hasattr(x, "parent") and hasattr(x, "val"):  # Under vmap.
        x = x.val
    eqn = getattr(x, "parent", None)
    return eqn and eqn.params.get("name", eqn.primitive.name)


def all_gather_invariant(x: jax.Array, axis: Hashable) -> jax.Array:
    if hasattr(lax, "pcast"):
        return lax.all_gather(x, axis, tiled=True, to="invarying")
    return _lax.all_gather_invariant(x, axis, tiled=True)


def manual_axes() -> frozenset[Hashable]:
    """The axes of the `shard_map` or `pmap` around this call."""
    if not hasattr(lax, "pcast"):  # In JAX 0.7, a pmap has no mesh.
        return frozenset(_core.trace_ctx.axis_env.axis_names())
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def raw_value(variable: Any) -> Any:
    """What an NNX variable holds. Flax 0.11 has it as an attribute."""
    return (
        variable.get_raw_value() if hasattr(type(variable), "get_raw_value") else variable.raw_value
    )
