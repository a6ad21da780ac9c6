"""The operations that read or write some rows of an array, each described as a lookup."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from optim_rules._engine.lookups import Lookup, as_lookup, row_axes
from optim_rules._program.folding import fold, number_of
from optim_rules._program.graph import RESHAPES, UNCHANGED, Condition, Node
from optim_rules._tree.nodes import Shape


@dataclasses.dataclass(frozen=True)
class Access:
    """Which elements of an array a gather or a slice takes. A lookup's gradient has an equal one.

    Attributes:
        shape: that of the array.
        indices: the operands that say where.
    """

    op: str
    options: tuple[tuple[str, Any], ...]
    shape: Shape
    indices: tuple[Node, ...]

    @property
    def axes(self) -> int:
        """Along how many leading axes it picks rows. It may be 0."""
        return row_axes(self.op, dict(self.options), self.shape)

    @property
    def window(self) -> Shape:
        """The shape of what one index takes."""
        options = dict(self.options)
        if self.op != "slice":
            return options["slice_sizes"]
        bounds = options["start_indices"], options["limit_indices"], options["strides"]
        return tuple(len(range(*x)) for x in zip(*bounds))

    def count(self, axes: int) -> int:
        """How many rows it lists."""
        indices = math.prod(self.indices[0].shape[:-1]) if self.op == "gather" else 1
        return indices * math.prod(self.window[:axes])

    @property
    def takes_vectors(self) -> bool:
        """Whether it is a gather that gives each index a whole row, along its last axis."""
        if self.op != "gather" or len(self.shape) != self.axes + 1:
            return False
        offsets = dict(self.options)["dimension_numbers"].offset_dims
        is_last = tuple(offsets) == (len(self.indices[0].shape) - 1,)
        return is_last and self.window == (1,) * self.axes + self.shape[-1:]

    def lookup(self, axes: int, indices: Sequence[jax.Array]) -> Lookup:
        return as_lookup(self.op, dict(self.options), self.shape, axes, indices)


@dataclasses.dataclass(frozen=True, eq=False)
class Write:
    """Rows that are added to an array, or that replace its own.

    Attributes:
        conditions: unless they hold, it lists no row.
    """

    access: Access
    rows: Node
    replaces: bool = False
    conditions: tuple[Condition, ...] = ()


def as_read(node: Node) -> Access | None:
    """The access of a node that looks rows up in its first operand. None for any other node."""
    if node.op not in ("gather", "dynamic_slice", "slice") or not node.size:
        return None
    array, *indices = node.operands
    options = node.params
    if node.op == "gather":
        numbers = options["dimension_numbers"]
        access = _gather(numbers, options["slice_sizes"], options["mode"], array.shape, indices[0])
    elif node.op == "dynamic_slice":
        access = _dynamic_slice(node.shape, array.shape, indices)
    else:
        strides = options["strides"] or [1] * len(array.shape)
        access = _slice(options["start_indices"], node.shape, strides, array.shape)
    return access if access.axes else None


def fill_of(lookup: Node) -> ArrayLike | None:
    """What a lookup gives for an id outside the array. None if it reads the nearest row."""
    may_miss = lookup.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    return (lookup.params["fill_value"] or 0) if may_miss else None


def as_write(node: Node) -> Write | None:
    """The write of a node that changes some rows of its first operand, or for `pad` of zeros."""
    # `.at[ids].apply(f)` is a scatter too, with `f` for its `update_jaxpr`.
    is_set = node.op == "scatter" and node.params["update_jaxpr"] is None
    if is_set or node.op == "scatter-add":
        _, indices, rows = node.operands
        write = Write(_scatter(node, indices, rows), rows, is_set)
    elif node.op == "dynamic_update_slice":
        array, rows, *starts = node.operands
        write = Write(_dynamic_slice(rows.shape, node.shape, starts), rows, not is_zero(array))
    elif node.op == "pad" and is_zero(node.operands[1]):
        rows = node.operands[0]
        lows, highs, gaps = zip(*node.params["padding_config"])
        if min(*lows, *highs) < 0:
            return None
        write = Write(_slice(lows, rows.shape, [x + 1 for x in gaps], node.shape), rows)
    else:
        return None
    return write if write.rows.size and write.access.axes else None


def is_zero(node: Node) -> bool:
    while node.op in RESHAPES | UNCHANGED | {"convert_element_type"}:
        node = node.operands[0]
    return not node.operands and number_of(*fold([node], {})) == 0


def _scatter(node: Node, indices: Node, rows: Node) -> Access:
    """The gather of the elements that a scatter writes."""
    numbers = node.params["dimension_numbers"]
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    kept = (rows.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in dropped else next(kept) for axis in range(len(node.shape))]
    numbers = lax.GatherDimensionNumbers(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    return _gather(numbers, sizes, node.params["mode"], node.shape, indices)


def _gather(
    numbers: lax.GatherDimensionNumbers,
    sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    shape: Shape,
    indices: Node,
) -> Access:
    options = dict(dimension_numbers=numbers, slice_sizes=tuple(sizes), mode=mode)
    return Access("gather", tuple(options.items()), shape, (indices,))


def _dynamic_slice(sizes: Shape, shape: Shape, starts: Sequence[Node]) -> Access:
    return Access("dynamic_slice", (("slice_sizes", sizes),), shape, tuple(starts))


def _slice(starts: Sequence[int], sizes: Shape, strides: Sequence[int], shape: Shape) -> Access:
    limits = (
        start + (size - 1) * stride + 1 for start, size, stride in zip(starts, sizes, strides)
    )
    options = dict(start_indices=tuple(starts), limit_indices=tuple(limits), strides=tuple(strides))
    return Access("slice", tuple(options.items()), shape, ())
