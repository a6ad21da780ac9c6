"""Recognizing the operations that read rows of a table."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from optim_rules._rows.ids import id_dtype, widen_ids
from optim_rules._tree.nodes import Shape

Options = Mapping[str, Any]  # An equation's parameters.


class Lookup(NamedTuple):
    """An operation that equals `place(table[read_ids])`.

    Attributes:
        ids: where `jax.grad` sends each row's gradient. It drops some that the forward pass
            clamps, and those are -1.
        place: None if the result is the rows as they are.
        axes: the ids run through this many leading axes: 2 for a stacked table.
    """

    read_ids: jax.Array
    ids: jax.Array
    place: Callable[[jax.Array], jax.Array] | None = None
    axes: int = 1


def row_axes(name: str, options: Options, shape: Shape) -> int:
    """Along how many leading axes of a table an operation picks rows. It may be 0."""
    if name == "slice":
        return int(len(_sliced(options, shape)[0]) < shape[0])
    if name == "dynamic_slice":
        sizes = options["slice_sizes"]
        axes = 2 if len(shape) > 2 and sizes[1] == 1 < shape[1] else 1
    elif name == "gather":
        sizes = options["slice_sizes"]
        numbers = options["dimension_numbers"]
        mapped = numbers.start_index_map
        paired = numbers.operand_batching_dims
        axes = 2 if len(shape) > 2 and sizes[1] < shape[1] and 1 in (*mapped, *paired) else 1
        if min(mapped, default=axes) >= axes or max(paired, default=0) >= axes:
            return 0
    else:
        return 0
    return axes if sizes[:axes] != shape[:axes] or shape[0] == 1 else 0


def as_lookup(
    name: str, options: Options, shape: Shape, axes: int, operands: Sequence[jax.Array]
) -> Lookup:
    """Describes a gather or a slice of a table, by ids that run through so many leading axes."""
    if name == "gather":
        return _gather(options, shape, axes, jnp.asarray(operands[0]))
    dtype = id_dtype(math.prod(shape[:axes]))
    if name == "slice":
        listed, columns = _sliced(options, shape)
        rows = jnp.arange(listed.start, listed.stop, listed.step, dtype)
        ids = _flat([rows, *(jnp.arange(size, dtype=dtype) for size in shape[1:axes])], shape)
        return Lookup(ids, ids, lambda rows: rows[:, *columns], axes)
    sizes = options["slice_sizes"]
    starts = [*map(jnp.asarray, operands)]
    ids = _flat([_window(starts[a], sizes[a], shape[a], dtype) for a in range(axes)], shape)
    starts[:axes] = map(jnp.zeros_like, starts[:axes])
    return Lookup(ids, ids, lambda rows: lax.dynamic_slice_p.bind(rows, *starts, **options), axes)


def _sliced(options: Options, shape: Shape) -> tuple[range, list[slice]]:
    """The rows of a `slice`, and its other axes."""
    starts, limits, strides = (options[x] for x in ("start_indices", "limit_indices", "strides"))
    rows, *columns = map(slice, starts, limits, strides or (1,) * len(shape))
    return range(shape[0])[rows], columns


def _window(start: jax.Array, size: int, length: int, dtype: DTypeLike) -> jax.Array:
    """The `size` positions from each start, clamped into an axis as XLA does."""
    return _run(jnp.clip(widen_ids(start, length), 0, length - size).astype(dtype), size)


def _run(start: jax.Array, size: int) -> jax.Array:
    return start[..., None] + lax.broadcasted_iota(start.dtype, (*start.shape, size), start.ndim)


def _flat(windows: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """From a window along each leading axis, the ids of the rows that they span."""
    if len(windows) == 1:
        return windows[0]
    return windows[0][..., :, None] * shape[1] + windows[1][..., None, :]


def _gather(options: Options, shape: Shape, axes: int, indices: jax.Array) -> Lookup:
    numbers, sizes, mode = (options[key] for key in ("dimension_numbers", "slice_sizes", "mode"))
    batch = indices.shape[:-1]
    paired = numbers.operand_batching_dims
    read_ids, ids, starts = _gathered_ids(indices, numbers, sizes, mode, shape, axes)
    dropped = {*numbers.collapsed_slice_dims, *paired}

    def arrange(slices: jax.Array, rank: int) -> jax.Array:
        """From a slice for each index, of which `rank` axes are given, to the result's axes."""
        kept = [sizes[axis] for axis in range(rank) if axis not in dropped]
        sources = range(len(batch), len(batch) + len(kept))
        targets = numbers.offset_dims[: len(kept)]
        return jnp.moveaxis(slices.reshape(*batch, *kept), sources, targets)

    rank = len(batch) + len(numbers.offset_dims)
    row_rank = len(shape) - axes
    rows_last = set(range(rank - row_rank, rank)) <= set(numbers.offset_dims)
    if sizes[axes:] == shape[axes:] and rows_last and max(dropped, default=0) < axes:
        return Lookup(arrange(read_ids, axes), arrange(ids, axes), None, axes)

    def place(rows: jax.Array) -> jax.Array:
        within = [start.ravel() * int(a >= axes) for a, start in enumerate(starts)]
        cut = jax.vmap(lambda x, at: lax.dynamic_slice(x, at, sizes, allow_negative_indices=False))
        rows = rows.reshape(math.prod(batch), *rows.shape[len(batch) :])
        return arrange(cut(rows, within), len(shape))

    return Lookup(read_ids, ids, place, axes)


@functools.partial(jax.jit, static_argnums=range(1, 6))  # Equal lookups are traced once.
def _gathered_ids(
    indices: jax.Array,
    numbers: lax.GatherDimensionNumbers,
    sizes: Shape,
    mode: lax.GatherScatterMode,
    shape: Shape,
    axes: int,
) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    """A `Lookup`'s two kinds of ids, and where each slice starts along each axis."""
    mapped = numbers.start_index_map
    batch = indices.shape[:-1]
    num_rows = math.prod(shape[:axes])
    indices = widen_ids(indices, num_rows)
    starts = [jnp.zeros(batch, indices.dtype)] * len(shape)
    for k, axis in enumerate(mapped):
        starts[axis] = indices[..., k]
    for axis, along in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        starts[axis] = lax.broadcasted_iota(indices.dtype, batch, along)
    dtype = id_dtype(num_rows)
    clamped = _flat([_window(starts[a], sizes[a], shape[a], dtype) for a in range(axes)], shape)
    if mode == lax.GatherScatterMode.CLIP:
        return clamped, clamped, starts
    inside = jnp.ones_like(indices[..., 0], bool)
    for axis in mapped:
        inside &= (starts[axis] >= 0) & (starts[axis] <= shape[axis] - sizes[axis])
    # If these shared work with `clamped`, a GPU would take a launch for each table.
    unclamped = _flat([_run(starts[a].astype(dtype), sizes[a]) for a in range(axes)], shape)
    ids = jnp.where(inside.reshape(batch + (1,) * axes), unclamped, -1)
    return ids if mode == lax.GatherScatterMode.FILL_OR_DROP else clamped, ids, starts
