"""Checking a batch, and cutting it into microbatches."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from optim_rules._backends.dispatch import operations_of
from optim_rules._backends.movement import explicit_sharding
from optim_rules._backends.operations import Bags, PoolRows
from optim_rules._engine.traced import Traced
from optim_rules._jax import ClosedJaxpr, raw_value
from optim_rules._program.graph import Graph, ordered
from optim_rules._tree.nodes import Shape, instances
from optim_rules._tree.paths import Tree

T = TypeVar("T")


def check_integers(batch: Tree, trace: Callable[[], ClosedJaxpr]) -> None:
    """Refuses 64-bit NumPy integers that `jit` would wrap around, if they are used.

    Args:
        batch: the last argument of a function.
        trace: returns that function's jaxpr.
    """
    leaves = jax.tree.leaves(batch)
    wrapped = [i for i, x in enumerate(leaves) if _wraps_around(x)]
    if not wrapped:
        return
    graph = Graph(trace())
    used = set(graph.needed)
    for i in wrapped:
        if graph.inputs[i - len(leaves)] in used:
            name = jax.tree_util.keystr(jax.tree.leaves_with_path(batch)[i][0])
            raise ValueError(
                f"batch{name} has {leaves[i].dtype} values beyond 32 bits, which JAX would cut "
                "off, so distinct ids could become one. Reduce them with NumPy first, or set "
                "jax_enable_x64."
            )


def _wraps_around(x: object) -> bool:
    if not isinstance(x, np.ndarray | np.generic) or x.dtype.kind not in "iu":
        return False
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return dtype != x.dtype and bool((x.astype(dtype) != x).any())


def with_changes(function: Callable[[], T], batch: Tree) -> tuple[T, dict[int, jax.Array]]:
    """Its result, and what it assigns to the batch's NNX variables, as a draw from `Rngs` does."""
    variables = _variables(batch)
    before = [raw_value(x) for x in variables]
    result = function()
    after = [raw_value(x) for x in variables]
    return result, {i: x for i, x in enumerate(after) if x is not before[i]}


def assign(batch: Tree, changes: Mapping[int, jax.Array]) -> None:
    """Carries out `with_changes`'s on the caller's own objects, as `nnx.jit` would."""
    variables = _variables(batch) if changes else []
    for i, value in changes.items():
        variables[i][...] = value


def _variables(batch: Tree) -> list[Any]:
    return instances(getattr(sys.modules.get("flax.nnx"), "Variable", ()), batch)


def is_raw_key(x: jax.Array) -> bool:
    return jnp.shape(x) == (2,) and x.dtype == np.uint32


def one_part(batch: Tree, count: int, raw_keys: bool) -> Tree:
    """The types of a microbatch. It has its share of each array, but a whole key or scalar."""

    def first(x: jax.Array) -> jax.Array:
        if not x.ndim or (raw_keys and is_raw_key(x)):
            return x
        if len(x) % count:
            raise ValueError(
                f"A batch's array of shape {x.shape} cannot make {count} microbatches."
            )
        return _cut(x, count, (len(x) // count, *x.shape[1:]))[0]

    return batch if count == 1 else jax.eval_shape(lambda x: jax.tree.map(first, x), batch)


def in_parts(batch: Tree, count: int, traced: Traced) -> Tree:
    """The batch with a new first axis of microbatches, each of which gets its own key.

    `traced` is the loss on `one_part`.
    """

    def cut(x: jax.Array, part: jax.core.ShapedArray) -> jax.Array:
        if x.shape != part.shape or not x.size:
            return _cut(x, count, part.shape)
        is_key = x.ndim or jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.split(x, count) if is_key else jnp.broadcast_to(x, count)

    leaves, structure = jax.tree.flatten(batch)
    return jax.tree.unflatten(structure, map(cut, leaves, traced.jaxpr.in_avals[-len(leaves) :]))


def _cut(x: jax.Array, count: int, shape: Shape) -> jax.Array:
    """Reshapes an array into `count` parts of this shape.

    On an Explicit mesh, each part is divided as the whole was, if it can be.
    """
    sharding = explicit_sharding(x)
    if sharding:
        first, *others = sharding.spec
        devices = len(x) // sharding.shard_shape(x.shape)[0] if len(x) else 1
        spec = PartitionSpec(None, None if shape[0] % devices else first, *others)
        sharding = sharding.update(spec=spec)
    return jax.lax.reshape(x, (count, *shape), out_sharding=sharding)


def offsets_in(traced: Traced, size: int) -> list[int]:
    """Which of its last `size` inputs, the batch's leaves, say where ragged bags start."""
    graph = Graph(traced.jaxpr)
    operations = (op for node in ordered(graph.outputs) for op in operations_of(node))
    bags = (op.bags for op in operations if isinstance(op, PoolRows))
    behind = set(ordered(x.bounds for x in bags if isinstance(x, Bags)))
    return [i for i, x in enumerate(graph.inputs[len(graph.inputs) - size :]) if x in behind]


def check_offsets(offsets: jax.Array, count: int) -> None:
    """Offsets can be cut into parts only if they start again from 0 in each."""
    if not isinstance(offsets, jax.core.Tracer) and np.ndim(offsets):
        parts = np.asarray(offsets).reshape(count, -1)
        if np.ndim(offsets) > 1 or (not parts[:, 0].any() and (np.diff(parts) >= 0).all()):
            return
    raise ValueError(
        f"With microbatches={count}, the ids and their offsets are each cut into equal parts, "
        "which would tear the bags apart. Pad the bags to one length with -1, in an array of (bag, "
        "id)."
    )
