"""Arrays that have a row for each id, computed inside the kernel that uses them and never stored.

A model that pools a bag multiplies its rows by weights and sums them. Its gradient spreads the
bag's row over the ids again. Each is some arithmetic on a few smaller arrays, which a kernel can
read through an index.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends.sources import Entries
from optim_rules._engine.accesses import as_read, fill_of
from optim_rules._engine.row_axis import resized
from optim_rules._program.graph import RESHAPES, UNCHANGED, Node, Values, applied, evaluate, ordered
from optim_rules._program.row_function import RowFunction
from optim_rules._rules.row import working_dtype
from optim_rules._tree.nodes import Shape

ARITHMETIC = UNCHANGED | frozenset(
    "add add_any and clamp convert_element_type eq max min mul ne neg not or select_n sub".split()
)
MOVES = RESHAPES | {"transpose"}


class Place(NamedTuple):
    """An array, and the axis along which its rows run. None if it has one number for each entry."""

    node: Node
    axis: int | None

    @property
    def entries(self) -> Shape:
        """Its shape, with a row counted as one element."""
        return tuple(1 if k == self.axis else n for k, n in enumerate(self.node.shape))


# An array that a fusion reads, and then the moves that lead from there to the fusion's result.
Path = tuple[Place, ...]


class Fusion:
    """One row of an array, as arithmetic on one row of each of some others.

    Args:
        root: the array.
        is_gathered: whether a gather's rows can be read from where it reads them.

    Attributes:
        output: the row, of shape `(1, width)`.
        leaves: the input for each array that it reads.
        gathers: those of the paths that start at such a gather.
    """

    def __init__(self, root: Place, is_gathered: Callable[[Node], bool]) -> None:
        self.root = root
        self.width = root.node.shape[root.axis or 0]
        self.leaves: dict[Path, Node] = {}
        self.gathers: set[Path] = set()
        self._is_gathered = is_gathered
        self.output = self._row(root, ())

    @property
    def needs(self) -> list[Node]:
        """The nodes that must be known first."""
        own = (x[0].node.operands if x in self.gathers else [x[0].node] for x in self.leaves)
        return [node for nodes in own for node in nodes]

    def entries(
        self, output: Node, order: Sequence[int], known: Values, gathered: Mapping[Node, Entries]
    ) -> Entries:
        """Rows of `output`, with the root's axes in this order. `gathered` has the tables' rows."""
        parts = []
        for path in self.leaves:
            node, axis = path[0]
            if path not in self.gathers:
                array = jnp.asarray(evaluate([node], known)[0])
                array = array[..., None] if axis is None else jnp.moveaxis(array, axis, -1)
                rows = Entries.stored(array.reshape(-1, array.shape[-1]))
            else:
                rows = gathered.get(node) or _plainly_gathered(node, known)
            parts.append(rows.reindexed(functools.partial(self._spread, path, order)))
        if output in self.leaves.values():
            return parts[0]
        return Entries.composed(RowFunction.of([*self.leaves.values()], [output], {}), parts)

    def _spread(self, path: Path, order: Sequence[int], index: jax.Array) -> jax.Array:
        """From a number for each of a leaf's rows, one for each of the root's."""
        index = index.reshape(path[0].entries)
        for move in path[1:]:
            (operand,) = move.node.operands
            index = jnp.broadcast_to(index, _operand_of(move).entries if operand.shape else ())
            if move.node.op == "broadcast_in_dim":
                axes = move.node.params["broadcast_dimensions"]
                index = lax.broadcast_in_dim(index, move.entries, axes)
            elif move.node.op == "transpose":
                index = index.transpose(move.node.params["permutation"])
            else:
                index = index.reshape(move.entries)
        return jnp.broadcast_to(index, self.root.entries).transpose(order).ravel()

    def _row(self, place: Place, moves: Path) -> Node:
        node, axis = place
        is_whole = node.size == self.root.node.size and axis is not None
        if is_whole and node.op in ARITHMETIC:
            rows = [self._row(Place(x, axis if x.shape else None), moves) for x in node.operands]
            return resized(node, (1, self.width), rows)
        if is_whole and node.op in MOVES:
            operand = _operand_of(place)
            if node.op == "broadcast_in_dim" or operand.axis is not None:
                return self._row(operand, (place, *moves))
        is_product = node.op == "dot_general" and node.is_float
        if is_whole and is_product and not node.params["dimension_numbers"][0][0]:
            product = applied(lambda x: x.astype(node.dtype), product_of(node))
            return self._row(Place(product, axis), moves)
        row = node
        if node.op != "literal" or node.shape:
            path = place, *moves
            shape = 1, 1 if axis is None else node.shape[axis]
            row = self.leaves.setdefault(
                path, Node("input", jax.core.ShapedArray(shape, node.dtype))
            )
            if is_whole and axis == len(node.shape) - 1 and self._is_gathered(node):
                self.gathers.add(path)
        return applied(lambda x: jnp.broadcast_to(x, (1, self.width)), row)


def can_fuse(node: Node) -> bool:
    """Whether an array is wide enough for it to pay, and each device has its own.

    Even on one device, a lookup on an Explicit mesh changes the mesh's type on the way.
    """
    mesh = node.aval.sharding.mesh
    is_wide = node.is_float and node.shape[-1:] > (1,)
    return is_wide and (mesh.empty or mesh.are_all_axes_manual)


def stored_sources(node: Node, is_gathered: Callable[[Node], bool]) -> int:
    """How many stored arrays of a node's own size its fusion would read."""

    def is_inside(x: Node) -> bool:
        return x.size == node.size and x.op in ARITHMETIC | MOVES

    sources = (x for x in ordered([node], is_inside) if x.size == node.size and not is_inside(x))
    return sum(not is_gathered(x) for x in sources)


def is_plain_gather(node: Node, by_row: Collection[Node]) -> bool:
    """Whether it takes whole rows from an ordinary array, and zeros for any that is missing."""
    access = as_read(node)
    is_plain = access and access.axes == 1 and node.operands[0] not in by_row
    return bool(is_plain and access and access.takes_vectors) and fill_of(node) in (0, None)


def _plainly_gathered(gather: Node, known: Values) -> Entries:
    access = as_read(gather)
    assert access is not None
    array, *indices = map(jnp.asarray, evaluate(gather.operands, known))
    ids = access.lookup(1, indices).read_ids.ravel()
    return Entries.stored(array).reindexed(lambda _: ids)


def _operand_of(move: Place) -> Place:
    """Its axis is None if a broadcast adds the rows' axis, or a reshape does not keep it whole."""
    node, axis = move
    (operand,) = node.operands
    if node.op == "transpose":
        return Place(operand, node.params["permutation"][axis])
    if node.op == "broadcast_in_dim":
        axes = [*node.params["broadcast_dimensions"]]
        return Place(operand, axes.index(axis) if axis in axes else None)
    if node.op == "reshape" and node.params["dimensions"] is not None:
        return Place(operand, None)
    tails = [(n, math.prod(operand.shape[k:])) for k, n in enumerate(operand.shape)]
    tail = node.shape[axis or 0], math.prod(node.shape[axis:])
    return Place(operand, tails.index(tail) if tail in tails else None)


def product_of(dot: Node) -> Node:
    """What a `dot_general` sums. It has the result's axes, and then the contracted ones."""
    contracted, batch = dot.params["dimension_numbers"]

    def product(*arrays: jax.Array) -> jax.Array:
        free = [x.ndim - len(batch[0]) - len(contracted[0]) for x in arrays]
        factors = []
        for side, x in enumerate(arrays):
            own = [k for k in range(x.ndim) if k not in (*batch[side], *contracted[side])]
            x = x.transpose(*batch[side], *own, *contracted[side])
            first = len(batch[side]) + (0 if side else free[0])
            x = jnp.expand_dims(x, range(first, first + free[1 - side]))
            factors.append(x.astype(working_dtype(dot.dtype)))
        return lax.mul(*jnp.broadcast_arrays(*factors))

    return applied(product, *dot.operands)
