"""Arrays that have a row for each id, computed inside the kernel that uses them and never stored.

A model that pools a bag multiplies its rows by weights and sums them. Its gradient spreads the
bag's row over the ids again. Each is some arithmetic on a few smaller arrays, which a kernel can
read through an index.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends.dispatch import operations_of
from optim_rules._backends.operations import Bags, Entries, MapRows, PoolRows
from optim_rules._engine.accesses import as_read, fill_of
from optim_rules._engine.row_axis import resized
from optim_rules._program.graph import RESHAPES, UNCHANGED, Node, Values, applied, evaluate
from optim_rules._program.row_function import RowFunction
from optim_rules._rules.row import working_dtype
from optim_rules._tree.nodes import Shape

_ARITHMETIC = UNCHANGED | frozenset(
    "add add_any and clamp convert_element_type eq max min mul ne neg not or select_n sub".split()
)
_LONG_BAG = 256
_MOVES = RESHAPES | {"transpose"}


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
        if is_whole and node.op in _ARITHMETIC:
            rows = [self._row(Place(x, axis if x.shape else None), moves) for x in node.operands]
            return resized(node, (1, self.width), rows)
        if is_whole and node.op in _MOVES:
            operand = _operand_of(place)
            if node.op == "broadcast_in_dim" or operand.axis is not None:
                return self._row(operand, (place, *moves))
        if is_whole and node.op == "dot_general" and not node.params["dimension_numbers"][0][0]:
            product = applied(lambda x: x.astype(node.aval.dtype), _product(node))
            return self._row(Place(product, axis), moves)
        row = node
        if node.op != "literal" or node.shape:
            path = place, *moves
            shape = 1, 1 if axis is None else node.shape[axis]
            row = self.leaves.setdefault(
                path, Node("input", jax.core.ShapedArray(shape, node.aval.dtype))
            )
            if is_whole and axis == len(node.shape) - 1 and self._is_gathered(node):
                self.gathers.add(path)
        return applied(lambda x: jnp.broadcast_to(x, (1, self.width)), row)


class Reduction(NamedTuple):
    """A sum or a maximum over some axes of a fusion.

    Attributes:
        bags: nodes that say which rows go together, if the bags are ragged.
    """

    fusion: Fusion
    axes: tuple[int, ...]
    maximum: bool = False
    bags: Bags | None = None

    @property
    def kept(self) -> list[int]:
        """The axes that number the bags."""
        node, axis = self.fusion.root
        return [k for k in range(len(node.shape)) if k != axis and k not in self.axes]

    @property
    def sizes(self) -> list[int]:
        return [self.fusion.root.node.shape[k] for k in self.kept]

    def operation(self, known: Values, gathered: Mapping[Node, Entries]) -> MapRows | PoolRows:
        root = self.fusion.root
        order = self.kept + [k for k in range(len(root.entries)) if k not in self.kept]
        row = applied(lambda x: x.astype(working_dtype(x.dtype)), self.fusion.output)
        if root.axis in self.axes:
            total = applied(lambda x: x.sum(1), row)
            return MapRows(self.fusion.entries(total, order, known, gathered))
        count = math.prod(self.sizes)
        bags = jax.tree.map(lambda x: evaluate([x], known)[0], self.bags)
        bags = bags or Bags.even(count, math.prod(root.entries) // count)
        return PoolRows(self.fusion.entries(row, order, known, gathered), bags, self.maximum)

    def finished(self, rows: jax.Array) -> jax.Array:
        """Its value, from the result of its operation."""
        axis = self.fusion.root.axis or 0
        if self.bags:
            return rows
        if axis in self.axes:
            return rows.reshape(*self.sizes, -1).sum(-1)
        return jnp.moveaxis(rows.reshape(*self.sizes, -1), -1, sum(k < axis for k in self.kept))


def reductions(
    lookups: Collection[Node], by_row: Collection[Node], users: Mapping[Node, Sequence[Node | None]]
) -> dict[Node, Reduction]:
    """The poolings that can read their lookups' rows directly, since nothing else uses them."""

    def is_gathered(node: Node) -> bool:
        return node in lookups or is_plain_gather(node, by_row)

    found: dict[Node, Reduction] = {}
    for lookup in lookups:
        own: dict[Node, Reduction] = {}
        for end in _ends(lookup, users):
            ways = _as_reduction(end, lookup, is_gathered) if end else iter(())
            reduction = next(
                (x for x in ways if lookup in (y[0].node for y in x.fusion.gathers)), None
            )
            if not (end and reduction):
                break
            own[end] = reduction
        else:
            found |= own
    return found


def can_fuse(node: Node) -> bool:
    """Whether an array is wide enough for it to pay, and lies whole on each device."""
    mesh = node.aval.sharding.mesh
    is_wide = jnp.issubdtype(node.aval.dtype, jnp.floating) and node.shape[-1:] > (1,)
    return is_wide and (mesh.size <= 1 or mesh.are_all_axes_manual)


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


def _ends(node: Node, users: Mapping[Node, Sequence[Node | None]]) -> Iterator[Node | None]:
    """The first users of an array that are not arithmetic on each of its elements."""
    for user in dict.fromkeys(users[node]):
        if user and user.op in _ARITHMETIC | _MOVES and user.size == node.size:
            yield from _ends(user, users)
        else:
            yield user


def _as_reduction(
    node: Node, lookup: Node, is_gathered: Callable[[Node], bool]
) -> Iterator[Reduction]:
    """Each way to read a node as a reduction of an array that is as large as a lookup."""
    for op in operations_of(node)[:1]:
        if isinstance(op, PoolRows) and node.aval is not None:
            fusion = Fusion(Place(op.entries.sources[0].array, 1), is_gathered)
            yield Reduction(fusion, (0,), op.maximum, op.bags)
        return
    if node.op == "dot_general":
        array = _product(node)
        axes = tuple(range(len(node.shape), len(array.shape)))
    elif node.op in ("reduce_sum", "reduce_max"):
        array = node.operands[0]
        axes = tuple(node.params["axes"])
    else:
        return
    if array.size != lookup.size or not jnp.issubdtype(array.aval.dtype, jnp.floating):
        return
    for axis, width in enumerate(array.shape):
        # One thread pools a bag, so a long one must not be the only one.
        is_usable = (
            node.op != "reduce_max"
            if axis in axes
            else node.size > width or array.size <= _LONG_BAG * width
        )
        if width == lookup.shape[-1] and is_usable:
            yield Reduction(Fusion(Place(array, axis), is_gathered), axes, node.op == "reduce_max")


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


def _product(dot: Node) -> Node:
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
            factors.append(x.astype(working_dtype(dot.aval.dtype)))
        return lax.mul(*jnp.broadcast_arrays(*factors))

    return applied(product, *dot.operands)
