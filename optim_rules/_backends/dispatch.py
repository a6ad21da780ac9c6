"""One JAX primitive for every operation. Lowering picks a kernel where one can serve."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optim_rules._backends import cpu, shards, xla

SWITCH = "OPTIM_RULES_BACKEND"
operation_p = Primitive("optim_rules")
operation_p.multiple_results = True


class _Choice(NamedTuple):
    """What is known at trace time of where an operation may run."""

    kernels: bool
    division: shards.Division | None


def run(operation: Any) -> Any:
    """Carries out one of the `operations`."""
    backend = os.environ.get(SWITCH) or "auto"
    if backend not in ("auto", "xla"):
        raise ValueError(f'{SWITCH} must be "auto" or "xla", got {backend!r}.')
    operation = jax.tree.map(jnp.asarray, operation)
    operands, structure = jax.tree.flatten(operation)
    choice = _Choice(backend == "auto", shards.division_of(operation))
    results = operation_p.bind(*operands, structure=structure, choice=choice)
    return jax.tree.unflatten(jax.tree.structure(operation.results()), results)


@jax.jit
@jax.numpy_dtype_promotion("standard")
def _through_xla(operation: Any) -> Any:
    return xla.run(operation)


def _flat_xla(*operands: Any, structure: Any, choice: _Choice) -> list[Any]:
    return jax.tree.leaves(_through_xla(structure.unflatten(operands)))


@operation_p.def_abstract_eval
def _result_types(*avals: Any, structure: Any, choice: _Choice) -> Any:
    operation = structure.unflatten(avals)
    if jax.sharding.get_abstract_mesh().empty and all(x.sharding.mesh.empty for x in avals):
        return jax.tree.leaves(operation.results())
    return _through_xla.trace(operation).jaxpr.out_avals  # It knows how they are sharded.


@operation_p.def_impl
def _eagerly(*operands: Any, structure: Any, choice: _Choice) -> Any:
    with jax.disable_jit(False):
        return _compiled(structure, choice, *operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(structure: Any, choice: _Choice, *operands: Any) -> Any:
    return operation_p.bind(*operands, structure=structure, choice=choice)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def of_moving(moved: dict[int, Any]) -> list[Any]:
        return _flat_xla(*(dict(enumerate(primals)) | moved).values(), **params)

    return jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])


def _batch(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_flat_xla, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


_lower_xla = mlir.lower_fun(_flat_xla, multiple_results=True)


def _lower_cpu(ctx: Any, *operands: Any, structure: Any, choice: _Choice) -> Any:
    axes, types = ctx.module_context.axis_context, (structure, ctx.avals_in, ctx.avals_out)
    # Inside a shard_map over the whole mesh, a device has its arrays to itself.
    is_manual = hasattr(axes, "manual_axes") and set(axes.manual_axes) == set(axes.mesh.axis_names)
    call = None
    # An exported program must run in a process that has not generated its kernels.
    if choice.kernels and not ctx.module_context.lowering_parameters.for_export:
        if is_manual or getattr(axes, "num_devices", None) == 1:
            call = cpu.kernel_for(*types)
        elif choice.division:
            call = shards.kernel_for(choice.division, *types)
    if call is not None:
        return mlir.lower_fun(call, multiple_results=True)(ctx, *operands)
    return _lower_xla(ctx, *operands, structure=structure, choice=choice)


ad.primitive_jvps[operation_p] = _jvp
batching.primitive_batchers[operation_p] = _batch
mlir.register_lowering(operation_p, _lower_xla)
mlir.register_lowering(operation_p, _lower_cpu, platform="cpu")
