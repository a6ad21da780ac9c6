"""One JAX primitive for all the operations. Lowering picks a kernel where one can serve."""

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optim_rules._alike import distinct, map_alike
from optim_rules._backends import accelerator, cpu, shards, xla
from optim_rules._backends.operations import MapRows, Operand, Operation
from optim_rules._backends.sources import Entries, Source, unchanged
from optim_rules._jax import PyTreeDef, as_array, is_empty
from optim_rules._program.graph import Node
from optim_rules._program.row_function import Program, RowFunction

SWITCH = "OPTIM_RULES_BACKEND"
operation_p = Primitive("optim_rules")
operation_p.multiple_results = True


class _Choice(NamedTuple):
    """What is known at trace time of where an operation may run."""

    backend: str
    division: jax.sharding.NamedSharding | None


class _Layout(NamedTuple):
    """How operations are made from a list of operands, which holds a shared array once."""

    tree: PyTreeDef
    places: tuple[int, ...]

    def unflatten(self, operands: Sequence[Any]) -> list[Any]:
        return self.tree.unflatten(operands[i] for i in self.places)


def run(operation: Operation) -> Any:
    """Carries out an operation, and returns what its `results` describes."""
    return run_all([operation])[0]


def run_all(operations: Iterable[Operation]) -> list[Any]:
    """Carries out operations. Those that differ only in their lengths become one call."""
    as_arrays = (jax.tree.map(as_array, op) for op in operations)
    return map_alike(_in_one_call, as_arrays, _kind)


def _kind(op: Operation) -> Hashable:
    # No kernel takes an empty array, and such an operation must not take the others with it.
    rows = ((x.dtype, x.ndim, x.shape[1:], is_empty(x)) for x in jax.tree.leaves(op))
    return jax.tree.structure(op), shards.division_of(op), *rows


def _in_one_call(ops: list[Operation]) -> list[Any]:
    leaves, tree = jax.tree.flatten(ops)
    operands, places = distinct(leaves)
    choice = _Choice(_backend(), shards.division_of(ops[0]))
    arrays = operation_p.bind(*operands, structure=_Layout(tree, places), choice=choice)
    return jax.tree.unflatten(jax.tree.structure([op.results() for op in ops]), arrays)


def operations_of(node: Node) -> list[Operation]:
    """Those that a node of a graph carries out, with nodes for their operands."""
    is_ours = node.op == operation_p.name
    return node.params["structure"].unflatten(node.operands) if is_ours else []


def expects_kernels() -> bool:
    """A guess, by which to pick between programs that have the same result."""
    return _backend() == "auto" and jax.default_backend() == "cpu"


def has_kernel(program: Program, num_scalars: int) -> bool:
    """Whether this machine would run a row function as a kernel."""
    types: list[Operand] = [x.aval for x in program.instructions if x.op == "input"]
    num_rows = len(types) - num_scalars
    function = RowFunction(program, tuple(types[num_rows:]))
    entries = Entries(function, tuple(map(Source, types[:num_rows])))
    return expects_kernels() and cpu.kernel_for([MapRows(entries)]) is not None


def _backend() -> str:
    backend = os.environ.get(SWITCH) or "auto"
    if backend not in ("auto", "xla", "accelerator"):
        raise ValueError(f'{SWITCH} must be "auto" or "xla", or "accelerator"; got {backend!r}.')
    return backend


def gather(sources: Iterable[Source]) -> list[jax.Array]:
    return [x for (x,) in run_all(MapRows(Entries.of(unchanged, x)) for x in sources)]


@jax.jit
@jax.numpy_dtype_promotion("standard")
def _through_xla(operation: Operation) -> Any:
    return xla.run(operation)


def _all_through_xla(ops: Sequence[Operation]) -> list[Any]:
    return jax.tree.leaves([*map(_through_xla, ops)])


@jax.numpy_dtype_promotion("standard")
def _on_accelerator(ops: Sequence[Operation]) -> list[Any]:
    return jax.tree.leaves(accelerator.run_all(ops))


@jax.numpy_dtype_promotion("standard")
def _plain(*operands: Any, structure: _Layout, choice: _Choice) -> list[Any]:
    """The operations in a form that JAX can transform. Either form runs on any platform.

    It takes no cached trace, since equal programs may have other custom derivatives.
    """
    ops = structure.unflatten(operands)
    is_cpu = jax.default_backend() == "cpu" and choice.backend != "accelerator"
    return jax.tree.leaves([*map(xla.run, ops)] if is_cpu else accelerator.run_all(ops))


@operation_p.def_abstract_eval
def _result_types(*avals: Any, structure: Any, choice: _Choice) -> Any:
    ops = structure.unflatten(avals)
    if jax.sharding.get_abstract_mesh().empty and all(x.sharding.mesh.empty for x in avals):
        return jax.tree.leaves([op.results() for op in ops])
    # The XLA path knows how they are sharded.
    return [aval for op in ops for aval in _through_xla.trace(op).jaxpr.out_avals]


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
        return _plain(*(dict(enumerate(primals)) | moved).values(), **params)

    _, results = jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])
    return operation_p.bind(*primals, **params), results


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    if all(axis is None for axis in axes):
        results = operation_p.bind(*operands, **params)
        return results, [None] * len(results)
    results = jax.vmap(functools.partial(_plain, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


def _lowering(function: Callable[[Sequence[Operation]], list[Any]]) -> Any:
    def flat(*operands: Any, structure: _Layout, choice: _Choice) -> list[Any]:
        return function(structure.unflatten(operands))

    return mlir.lower_fun(flat, multiple_results=True)


_lower_xla = _lowering(_all_through_xla)
_lower_accelerator = _lowering(_on_accelerator)


def _lower_cpu(ctx: Any, *operands: Any, structure: Any, choice: _Choice) -> Any:
    if choice.backend == "accelerator":
        return _lower_accelerator(ctx, *operands, structure=structure, choice=choice)
    axes = ctx.module_context.axis_context
    division = choice.division
    # Inside a shard_map over the whole mesh, a device has its arrays to itself.
    is_manual = hasattr(axes, "manual_axes") and set(axes.manual_axes) == set(axes.mesh.axis_names)
    is_local = is_manual or getattr(axes, "num_devices", None) == 1
    # An exported program must run in a process that has not generated its kernels.
    allowed = choice.backend == "auto" and not ctx.module_context.lowering_parameters.for_export
    ops = structure.unflatten(ctx.avals_in)
    kernel = allowed and (is_local or division) and cpu.kernel_for(ops)
    if not kernel:
        return _lower_xla(ctx, *operands, structure=structure, choice=choice)

    def call(*arrays: jax.Array) -> list[jax.Array]:
        if division and not is_local:
            return shards.step_shards(division, structure.unflatten(arrays))
        return kernel(*jax.tree.leaves(structure.unflatten(arrays)))

    return mlir.lower_fun(call, multiple_results=True)(ctx, *operands)


ad.primitive_jvps[operation_p] = _jvp
batching.fancy_primitive_batchers[operation_p] = _batch
mlir.register_lowering(operation_p, _lower_accelerator)
mlir.register_lowering(operation_p, _lower_cpu, platform="cpu")
