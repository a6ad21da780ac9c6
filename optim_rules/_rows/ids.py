"""Checking ids, and bringing them into the form that the back ends take."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.typing import ArrayLike

from optim_rules._backends.dispatch import run_all
from optim_rules._backends.movement import replicate
from optim_rules._backends.operations import GroupIds, IdGroups, MapRows
from optim_rules._backends.sources import Entries, Source
from optim_rules._program.row_function import RowFunction


def check_indices(indices: ArrayLike, num_rows: int) -> None:
    """Under `checkify.checkify`, reports an id that is neither in the table nor padding.

    Elsewhere it does nothing, but it makes each call of a jitted step slower to dispatch.

    Examples:
        >>> step = checkify.checkify(jax.jit(lambda ids: check_indices(ids, 10)))
        >>> step(jnp.array([3, -1, 12]))[0].get()
        'id 12 is outside a table of 10 rows (`check` failed)'
    """
    ids = widen_ids(jnp.asarray(indices), num_rows)
    stray = jnp.where(is_stray(ids, num_rows), ids, 0)
    low = stray.min(initial=0)
    high = stray.max(initial=0)
    message = f"id {{}} is outside a table of {num_rows} rows"
    checkify.debug_check(low == high, message, jnp.where(low < 0, low, high))


def as_array(integers: Any) -> Any:
    """A JAX array, or a NumPy one, which keeps 64-bit values whole until they have been checked."""
    if isinstance(integers, list | tuple) and not integers:
        return np.zeros(0, np.int32)
    if isinstance(integers, jax.Array):
        return integers
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(integers))
    return jnp.asarray(integers) if traced else np.asarray(integers)


def checked_ids(
    indices: Any, num_rows: int, name: str = "indices", padding_idx: int | None = None
) -> jax.Array:
    """Validates a user's ids, and gives them `id_dtype`. Padding is any id outside the table."""
    if padding_idx is not None:
        if not isinstance(padding_idx, int | np.integer) or not -num_rows <= padding_idx < num_rows:
            raise ValueError(
                f"padding_idx must be a row of a table of {num_rows}, got {padding_idx!r}."
            )
        ids = checked_ids(indices, num_rows, name)
        return jnp.where(ids == int(padding_idx) % num_rows, -1, ids)
    indices = as_array(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {indices.dtype}.")
    dtype = id_dtype(num_rows)
    if not isinstance(indices, jax.core.Tracer) and getattr(indices, "is_fully_addressable", True):
        concrete = np.asarray(indices)
        outside = concrete[(concrete < -1) | (concrete > num_rows)]
        if outside.size:
            raise ValueError(
                f"{name} holds {outside[0]}, outside a table of {num_rows} rows. Ids must be in "
                f"[0, {num_rows}), or -1 or {num_rows} for padding."
            )
        indices = indices.astype(dtype)
    ids = widen_ids(jnp.asarray(indices), num_rows)
    if ids.dtype == dtype:
        return ids
    return jnp.where(is_stray(ids, num_rows), -2, ids.astype(dtype))


def is_stray(ids: jax.Array, num_rows: int) -> jax.Array:
    """Whether each id is neither in the table nor padding."""
    return (ids > num_rows) | ((ids < 0) & (ids + 1 != 0))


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


def flatten_entries(ids: jax.Array, values: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Reshapes ids to a vector, and values to one row for each."""
    ids = jnp.asarray(ids)
    values = jnp.asarray(values)
    if values.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"values has shape {values.shape}, but must hold one row for each of the indices, "
            f"whose shape is {ids.shape}."
        )
    return replicate(ids).ravel(), replicate(values).reshape(ids.size, *values.shape[ids.ndim :])


def split_fields(ids: jax.Array, fields: int, size: int) -> jax.Array:
    """From ids of whole fields of a stacked table, (field, id, ...), those of their rows."""
    ids = ids.astype(id_dtype(fields * size))[:, None]
    rows = ids * size + jnp.arange(size, dtype=ids.dtype)[None]
    return jnp.where((ids >= 0) & (ids < fields), rows, -1).ravel()


def group(ids: Iterable[jax.Array], lengths: Iterable[ArrayLike]) -> list[IdGroups]:
    """For vectors of ids into tables of these lengths, the entries that share a row."""
    known = (n if isinstance(n, jax.Array) else np.asarray(n) for n in lengths)
    return run_all(GroupIds(x, n.astype(x.dtype)) for x, n in zip(ids, known))


def joined_ids(ids: Sequence[jax.Array], rows: Sequence[range]) -> jax.Array:
    """One vector from vectors of ids, each into some rows of a long table. Padding becomes -1."""
    # XLA would compile each vector's arithmetic by itself, since the constants differ.
    sizes = [len(x) for x in ids]
    unit = math.gcd(*sizes) or 1
    joined = jnp.concatenate(ids)

    def for_each_id(numbers: Sequence[int]) -> jax.Array:
        for_each_unit = np.repeat(np.array(numbers, joined.dtype), np.array(sizes) // unit)
        return lax.broadcast_in_dim(for_each_unit, (len(for_each_unit), unit), [0]).ravel()

    is_inside = (joined >= 0) & (joined < for_each_id([*map(len, rows)]))
    return jnp.where(is_inside, joined + for_each_id([x.start for x in rows]), -1)


def split(vector: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """A vector's first parts. XLA would compile each slice by itself, so a kernel copies them."""
    if len(sizes) == 1:
        return [vector[: sizes[0]]]
    places = {size: Source(jnp.arange(size, dtype=np.int32)) for size in sizes}
    part = Entries.of(_element_after, places[sizes[0]], shared=(vector, np.int32(0))).function
    starts = map(jnp.int32, itertools.accumulate([0, *sizes]))
    scalars = (tuple(x if x.ndim else start for x in part.scalars) for start in starts)
    parts = (Entries(RowFunction(part.program, x), (places[n],)) for x, n in zip(scalars, sizes))
    return [x for (x,) in run_all(map(MapRows, parts))]


def _element_after(shared: tuple[jax.Array, jax.Array], rows: list[jax.Array]) -> list[jax.Array]:
    vector = shared[0]
    place = shared[1] + rows[0].reshape(())
    return [lax.dynamic_slice(vector, [place], [1], allow_negative_indices=False)]
