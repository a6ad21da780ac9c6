"""Reading and writing rows of a table, wherever the table is sharded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike


def gather_rows(table: ArrayLike, indices: ArrayLike) -> jax.Array:
    """Returns `table[indices]`, with zeros for padding.

    Ids follow the rules of `RowSparse.from_rows`.

    Examples:
        >>> gather_rows(jnp.array([10.0, 11.0, 12.0]), jnp.array([2, -1, 0])).tolist()
        [12.0, 0.0, 10.0]
    """
    table = jnp.asarray(table)
    ids = checked_ids(indices, len(table))
    return keep_rows(ids < len(table), read_rows(table, ids))


def scatter_rows(table: ArrayLike, indices: ArrayLike, rows: ArrayLike) -> jax.Array:
    """Returns the table with the listed rows replaced. Ids other than padding must be distinct.

    Examples:
        >>> scatter_rows(jnp.zeros(3), jnp.array([2, -1]), jnp.array([5.0, 6.0])).tolist()
        [0.0, 0.0, 5.0]
    """
    table, rows = jnp.asarray(table), jnp.asarray(rows)
    ids = checked_ids(indices, len(table))
    if rows.shape != ids.shape + table.shape[1:]:
        raise ValueError(
            f"rows has shape {rows.shape}, but indices of shape {ids.shape} into a table of "
            f"shape {table.shape} need {ids.shape + table.shape[1:]}."
        )
    if not isinstance(indices, jax.core.Tracer):
        listed, counts = np.unique(np.asarray(indices), return_counts=True)
        repeated = listed[(counts > 1) & (listed != -1) & (listed != len(table))]
        if repeated.size:
            raise ValueError(
                f"indices lists row {repeated[0]} more than once; sum duplicates with "
                "segment_sum_rows first."
            )
    return write_rows(table, ids, rows)


def check_indices(indices: ArrayLike, num_rows: int) -> None:
    """Under `checkify.checkify`, reports an id that is neither in the table nor padding.

    Elsewhere it does nothing, but it makes each call of a jitted step slower to dispatch.

    Examples:
        >>> step = checkify.checkify(jax.jit(lambda ids: check_indices(ids, 10)))
        >>> step(jnp.array([3, -1, 12]))[0].get()
        'id 12 is outside a table of 10 rows (`check` failed)'
    """
    ids = widen_ids(jnp.asarray(indices), num_rows)
    stray = jnp.where((ids > num_rows) | ((ids < 0) & (ids + 1 != 0)), ids, 0)
    low, high = stray.min(initial=0), stray.max(initial=0)
    message = f"id {{}} is outside a table of {num_rows} rows"
    checkify.debug_check(low == high, message, jnp.where(low < 0, low, high))


def read_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Gathers without masking: padding reads the last row."""
    table = jnp.asarray(table)
    return table.at[replicate(ids)].get(
        mode="clip", wrap_negative_indices=False, out_sharding=_replicated(table)
    )


def write_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    table = jnp.asarray(table)
    return table.at[replicate(ids)].set(replicate(rows.astype(table.dtype)), **_scatter(table))


def add_rows(table: jax.Array, ids: jax.Array, rows: jax.Array, *, unique: bool) -> jax.Array:
    options: dict[str, Any] = _scatter(table) | {"unique_indices": unique}
    return table.at[replicate(ids)].add(replicate(rows.astype(table.dtype)), **options)


def per_row(x: jax.Array, like: jax.Array) -> jax.Array:
    """Appends axes to one value a row, so that it broadcasts against whole rows."""
    return jnp.expand_dims(x, tuple(range(x.ndim, like.ndim)))


def keep_rows(keep: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(per_row(keep, rows), rows, jnp.zeros((), rows.dtype))


def checked_ids(indices: Any, num_rows: int) -> jax.Array:
    """Validates a user's ids, then normalizes them."""
    if isinstance(indices, list | tuple) and not indices:
        indices = np.zeros(0, np.int32)
    if not isinstance(indices, jax.Array):
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(indices))
        # NumPy keeps 64-bit ids whole until they have been checked.
        indices = jnp.asarray(indices) if traced else np.asarray(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"indices must have an integer dtype, got {indices.dtype}.")
    dtype = id_dtype(num_rows)
    if not isinstance(indices, jax.core.Tracer) and getattr(indices, "is_fully_addressable", True):
        concrete = np.asarray(indices)
        outside = concrete[(concrete < -1) | (concrete > num_rows)]
        if outside.size:
            raise ValueError(
                f"indices holds {outside[0]}, outside a table of {num_rows} rows. Ids must be in "
                f"[0, {num_rows}), or -1 or {num_rows} for padding."
            )
        indices = indices.astype(dtype)
    return normalize_ids(jnp.asarray(indices), num_rows)


def normalize_ids(ids: jax.Array, num_rows: int) -> jax.Array:
    """Turns every id outside the table into `num_rows`, the one form of padding used inside."""
    ids = widen_ids(ids, num_rows)
    inside = (ids >= 0) & (ids < num_rows)
    return jnp.where(inside, ids, num_rows).astype(id_dtype(num_rows))


def widen_ids(ids: jax.Array, num_rows: int) -> jax.Array:
    """Gives ids a dtype that can hold `num_rows`."""
    dtype = np.dtype(id_dtype(num_rows))
    return ids.astype(dtype) if ids.dtype.itemsize < dtype.itemsize else ids


def id_dtype(num_rows: int) -> type[np.signedinteger]:
    if not isinstance(num_rows, int | np.integer):
        raise TypeError(f"num_rows must be a Python integer, static under jit; got {num_rows!r}.")
    if num_rows < 1:
        raise ValueError(f"num_rows must be at least 1, got {num_rows}.")
    if num_rows <= np.iinfo(np.int32).max:
        return np.int32
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(
            f"A table of {num_rows} rows needs 64-bit ids, which JAX would truncate; "
            "set jax_enable_x64."
        )
    return np.int64


def replicate(x: jax.Array) -> jax.Array:
    """Gives every device all the entries of `x`, so that no device has to send a table."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):
        x = jax.sharding.reshard(x, _replicated(x))
    if (
        sharding.mesh.auto_axes
        and sharding.mesh.size > 1
        and x.ndim
        and isinstance(x, jax.core.Tracer)
    ):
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


def explicit_sharding(x: jax.Array) -> jax.sharding.NamedSharding | None:
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _replicated(x: jax.Array) -> jax.sharding.NamedSharding | None:
    sharding = explicit_sharding(x)
    return sharding and sharding.update(spec=PartitionSpec())


def _scatter(table: jax.Array) -> dict[str, Any]:
    return dict(
        mode="drop",
        unique_indices=True,
        wrap_negative_indices=False,
        out_sharding=explicit_sharding(table),
    )
