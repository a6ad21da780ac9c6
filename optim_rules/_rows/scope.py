"""Where a `RowSparse` may be used: inside the trace that built it, and among equal rows."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from optim_rules._jax import all_gather_invariant, manual_axes, varying_axes

PACK = "Pass sparse.pack(tree) across the boundary, and call sparse.unpack on the other side."
# No type says whether ids differ along a named vmap, but a batching rule is told.
_same_rows_p = Primitive("same_rows")
_same_rows_p.multiple_results = True
_same_rows_p.def_impl(lambda ids: [])
_same_rows_p.def_abstract_eval(lambda ids: [])
mlir.register_lowering(_same_rows_p, lambda ctx, ids: [])


def _under_vmap(axis: Any, operands: Any, dimensions: Any) -> Any:
    is_named = type(axis.name) is not object
    if is_named and dimensions[0] is not None:
        raise _different_rows({axis.name})
    return _same_rows_p.bind(*operands), []


batching.fancy_primitive_batchers[_same_rows_p] = _under_vmap


def check_same_rows(ids: jax.Array, local_axes: frozenset[Hashable]) -> None:
    if local_axes:
        raise _different_rows(set(local_axes))
    if isinstance(ids, jax.core.Tracer):
        check_in_scope(ids)
        _same_rows_p.bind(ids)


def check_in_scope(ids: jax.Array) -> None:
    if isinstance(ids, jax.core.Tracer):
        try:
            lax.neg(ids)
        except jax.errors.UnexpectedTracerError:
            raise TypeError(
                "A RowSparse cannot leave the jit, scan or other transformation that built it. "
                + PACK
            ) from None


def _return_a_row_sparse_through_sparse_pack(ids: jax.Array) -> jax.Array:
    # `check_in_scope` cannot see a leak into an enclosing jit. JAX then reports it, and names
    # the function that made the leaked array.
    return jnp.copy(ids)


traceable = _return_a_row_sparse_through_sparse_pack


def is_tracked(axis: Hashable) -> bool:
    """Whether types say if a value varies along `axis`, as they do under `check_vma`."""
    return axis in varying_axes(lax.axis_index(axis))


def axes_that_may_vary(ids: jax.Array) -> frozenset[Hashable]:
    return varying_axes(ids) | {axis for axis in manual_axes() if not is_tracked(axis)}


def _different_rows(axes: set[Hashable]) -> TypeError:
    return TypeError(
        f"This RowSparse may list different rows along the mapped axes {axes}, so "
        "lax.psum and other functions of a tree would mix rows of different ids. "
        "Combine the gradients with sparse.psum or sparse.pmean first; for independent "
        "models, use vmap with no axis_name."
    )


def gather_entries(x: jax.Array, axis: Hashable) -> jax.Array:
    if is_tracked(axis):
        return all_gather_invariant(x, axis)
    return lax.all_gather(x, axis, tiled=True)
