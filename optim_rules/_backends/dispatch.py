"""One JAX primitive for every operation. Lowering picks a kernel where one can serve."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optim_rules._backends import cpu, xla

SWITCH = "OPTIM_RULES_BACKEND"
operation_p = Primitive("optim_rules")
operation_p.multiple_results = True


def run(operation: Any) -> Any:
    """Carries out one of the `operations`."""
    backend = os.environ.get(SWITCH) or "auto"
    if backend not in ("auto", "xla"):
        raise ValueError(f'{SWITCH} must be "auto" or "xla", got {backend!r}.')
    operation = jax.tree.map(jnp.asarray, operation)
    operands, structure = jax.tree.flatten(operation)
    results = operation_p.bind(*operands, structure=structure, backend=backend)
    return jax.tree.unflatten(jax.tree.structure(operation.results()), results)


@jax.jit
@jax.numpy_dtype_promotion("standard")
def _through_xla(operation: Any) -> Any:
    return xla.run(operation)


def _flat_xla(*operands: Any, structure: Any, backend: str) -> list[Any]:
    return jax.tree.leaves(_through_xla(structure.unflatten(operands)))


@operation_p.def_abstract_eval
def _result_types(*avals: Any, structure: Any, backend: str) -> Any:
    operation = structure.unflatten(avals)
    if jax.sharding.get_abstract_mesh().empty and all(x.sharding.mesh.empty for x in avals):
        return jax.tree.leaves(operation.results())
    return _through_xla.trace(operation).jaxpr.out_avals  # It knows how they are sharded.


@operation_p.def_impl
def _eagerly(*operands: Any, structure: Any, backend: str) -> Any:
    with jax.disable_jit(False):
        return _compiled(structure, backend, *operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(structure: Any, backend: str, *operands: Any) -> Any:
    return operation_p.bind(*operands, structure=structure, backend=backend)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def of_moving(moved: dict[int, Any]) -> list[Any]:
        return _flat_xla(*(dict(enumerate(primals)) | moved).values(), **params)

    return jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])


def _batch(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_flat_xla, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


_lower_xla = mlir.lower_fun(_flat_xla, multiple_results=True)


def _lower_cpu(ctx: Any, *operands: Any, structure: Any, backend: str) -> Any:
    module = ctx.module_context
    on_one_device = getattr(module.axis_context, "num_devices", None) == 1
    # An exported program must run in a process that has not generated its kernels.
    if backend == "auto" and on_one_device and not module.lowering_parameters.for_export:
        call = cpu.kernel_for(structure, tuple(ctx.avals_in), tuple(ctx.avals_out))
        if call is not None:
            return mlir.lower_fun(call, multiple_results=True)(ctx, *operands)
    return _lower_xla(ctx, *operands, structure=structure, backend=backend)


ad.primitive_jvps[operation_p] = _jvp
batching.primitive_batchers[operation_p] = _batch
mlir.register_lowering(operation_p, _lower_xla)
mlir.register_lowering(operation_p, _lower_cpu, platform="cpu")
