"""Recognizing the operations that read rows of a table."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from optim_rules._backends.xla.movement import read_rows, replicate
from optim_rules._rows.ids import id_dtype, widen_ids


class Lookup(NamedTuple):
    """An operation that equals `place(table[read_ids])`.

    Attributes:
        ids: where `jax.grad` sends each row's gradient. It drops some that the forward pass clamps.
    """

    read_ids: jax.Array
    ids: jax.Array
    place: Callable[[jax.Array], jax.Array]


def as_lookup(
    eqn: JaxprEqn, shape: tuple[int, ...], operands: Sequence[jax.Array]
) -> Lookup | None:
    """Describes `eqn`, whose first input is a table, or returns None if it reads every row."""
    name, options = eqn.primitive.name, eqn.params
    if name == "gather":
        return _gather(eqn, shape, replicate(jnp.asarray(operands[0])))
    if name == "dynamic_slice" and options["slice_sizes"][0] < shape[0]:
        size = options["slice_sizes"][0]
        ids = _window(jnp.asarray(operands[0]), size, shape[0])
        starts = [jnp.zeros_like(operands[0]), *operands[1:]]
        return Lookup(ids, ids, lambda rows: eqn.primitive.bind(rows, *starts, **options))
    if name == "slice":
        starts, limits = options["start_indices"], options["limit_indices"]
        rows_at, *columns = map(slice, starts, limits, options["strides"] or (1,) * len(shape))
        listed = range(shape[0])[rows_at]
        if len(listed) < shape[0]:
            ids = jnp.arange(listed.start, listed.stop, listed.step, id_dtype(shape[0]))
            return Lookup(ids, ids, lambda rows: rows[:, *columns])
    return None


def read_once(eqn: JaxprEqn, lookup: Lookup, table: jax.Array) -> jax.Array:
    """The result of a slice or a one-row gather, computed by a gather of one more row.

    XLA repeats a slice inside each of its users, where nothing orders it before the table's
    update, and then copies the table. It does a gather once.
    """
    ids = lookup.read_ids
    rows = read_rows(table, jnp.append(ids, jnp.zeros(1, ids.dtype)))[:-1]
    rows = lookup.place(rows.reshape(ids.shape + table.shape[1:]))
    if eqn.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
        return jnp.where(
            ids.max() < len(table), rows, jnp.asarray(eqn.params["fill_value"], rows.dtype)
        )
    return rows


def _window(start: jax.Array, size: int, num_rows: int) -> jax.Array:
    """The ids of `size` rows from each start, clamped into the table as XLA does."""
    start = jnp.clip(widen_ids(start, num_rows), 0, num_rows - size).astype(id_dtype(num_rows))
    return start[..., None] + lax.broadcasted_iota(start.dtype, (*start.shape, size), start.ndim)


def _gather(eqn: JaxprEqn, shape: tuple[int, ...], indices: jax.Array) -> Lookup | None:
    numbers, sizes, mode = (eqn.params[key] for key in ("dimension_numbers", "slice_sizes", "mode"))
    if 0 not in numbers.start_index_map or numbers.operand_batching_dims or sizes[0] == shape[0]:
        return None
    indices = widen_ids(indices, shape[0])
    component = numbers.start_index_map.index(0)
    read_ids = ids = _window(indices[..., component], sizes[0], shape[0])
    if mode != lax.GatherScatterMode.CLIP:
        inside = jnp.ones_like(indices[..., 0], bool)
        for i, axis in enumerate(numbers.start_index_map):
            inside &= (indices[..., i] >= 0) & (indices[..., i] <= shape[axis] - sizes[axis])
        ids = jnp.where(inside[..., None], ids, shape[0])
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        read_ids = ids

    batch, out_shape = indices.shape[:-1], eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    rows_last = numbers.offset_dims == tuple(range(len(batch), len(out_shape)))
    if sizes[1:] == shape[1:] and rows_last:
        return Lookup(read_ids, ids, lambda rows: rows.reshape(out_shape))

    def place(rows: jax.Array) -> jax.Array:
        # The same gather, from a small table that has a window for each lookup.
        starts = jnp.arange(0, ids.size, sizes[0], indices.dtype).reshape(batch)
        local = indices.at[..., component].set(starts)
        return lax.gather(rows.reshape(ids.size, *shape[1:]), local, numbers, sizes, mode="clip")

    return Lookup(
        read_ids, ids, place if ids.size else lambda rows: jnp.zeros(out_shape, rows.dtype)
    )
