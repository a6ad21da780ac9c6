"""Reading and writing rows of a table, wherever the table is sharded.

Ids run through the first `axes` axes of a table as if they were one.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optim_rules._jax import is_empty, vary, varying_axes


def read_rows(table: jax.Array, ids: jax.Array, axes: int = 1) -> jax.Array:
    """Gathers without masking: padding reads some row."""
    return _at(table, ids, axes).get(mode="clip", **_gather(table))


def take_rows(table: jax.Array, ids: jax.Array, axes: int = 1) -> jax.Array:
    """Gathers, with zeros and no gradient for ids outside the table."""
    if is_empty(table):
        return jnp.zeros(ids.shape + table.shape[axes:], table.dtype)
    return _at(table, ids, axes).get(mode="fill", fill_value=0, **_gather(table))


def write_rows(table: jax.Array, ids: jax.Array, rows: jax.Array, axes: int = 1) -> jax.Array:
    """Scatters distinct rows, and drops padding."""
    return _at(table, _distinct(table, ids, axes), axes).set(
        replicate(rows.astype(table.dtype)), **_scatter(table)
    )


def add_rows(table: jax.Array, ids: jax.Array, rows: jax.Array, axes: int = 1) -> jax.Array:
    return _at(table, _distinct(table, ids, axes), axes).add(replicate(rows), **_scatter(table))


def per_row(x: jax.Array, like: jax.Array) -> jax.Array:
    """Appends axes to one value a row, so that it broadcasts against whole rows."""
    return jnp.expand_dims(x, tuple(range(x.ndim, like.ndim)))


def keep_rows(keep: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(per_row(keep, rows), rows, jnp.zeros((), rows.dtype))


def replicate(x: jax.Array) -> jax.Array:
    """Gives every device all the entries of `x`, so that no device has to send a table."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):
        x = jax.sharding.reshard(x, _replicated(x))
    is_auto = sharding.mesh.auto_axes and sharding.mesh.size > 1
    if is_auto and x.ndim and isinstance(x, jax.core.Tracer):
        spec = PartitionSpec(None, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        x = jax.lax.with_sharding_constraint(x, sharding.update(spec=spec))
    return x


def to_mesh(x: jax.Array, mesh: Any) -> jax.Array:
    """Moves `x` to the same devices under other axis types."""
    own = jax.typeof(x).sharding.mesh
    if own.empty or mesh.empty or own == mesh:
        return x
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(x, jax.NamedSharding(mesh, PartitionSpec()))


def typed_as(x: jax.Array, aval: jax.core.ShapedArray) -> jax.Array:
    """Gives an array the sharding of a type that other code was traced with."""
    sharding = aval.sharding
    x = vary(x, varying_axes(aval))
    if not sharding.mesh.explicit_axes:
        return to_mesh(x, sharding.mesh) if explicit_sharding(x) else x
    return jax.sharding.reshard(x, sharding)


def explicit_sharding(x: jax.Array) -> jax.sharding.NamedSharding | None:
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _distinct(table: jax.Array, ids: jax.Array, axes: int) -> jax.Array:
    """A scatter that is promised unique indices needs them even of the entries that it drops."""
    ids = replicate(ids)
    own = -1 - jnp.arange(ids.size, dtype=ids.dtype).reshape(ids.shape)
    return jnp.where((ids >= 0) & (ids < math.prod(table.shape[:axes])), ids, own)


def _at(table: jax.Array, ids: jax.Array, axes: int) -> Any:
    ids = replicate(ids)
    coordinates = []
    for axis in range(1, axes):
        major, ids = jnp.divmod(ids, math.prod(table.shape[axis:axes]))
        coordinates.append(major)
    return jnp.asarray(table).at[*coordinates, ids]


def _gather(table: jax.Array) -> dict[str, Any]:
    return dict(wrap_negative_indices=False, out_sharding=_replicated(table))


def _scatter(table: jax.Array) -> dict[str, Any]:
    placement = dict(out_sharding=explicit_sharding(table))
    return dict(mode="drop", unique_indices=True, wrap_negative_indices=False, **placement)


def _replicated(x: jax.Array) -> jax.sharding.NamedSharding | None:
    sharding = explicit_sharding(x)
    return sharding and sharding.update(spec=PartitionSpec())
