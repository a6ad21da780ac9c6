"""Sums and maxima over looked-up rows, which a kernel takes without storing a row for each id."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._backends.dispatch import operations_of
from optim_rules._backends.operations import Bags, EvenBags, MapRows, PoolRows
from optim_rules._backends.sources import Entries
from optim_rules._engine.fusing import ARITHMETIC, MOVES, Fusion, Place, is_plain_gather, product_of
from optim_rules._program.graph import Node, Values, applied, evaluate
from optim_rules._rules.row import working_dtype
from optim_rules._tree.nodes import Shape

_LONG_BAG = 256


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
        entries = self.fusion.entries(row, order, known, gathered)
        if self.bags:
            bags = jax.tree.map(lambda x: evaluate([x], known)[0], self.bags)
            return PoolRows(entries, bags, self.maximum)
        size = math.prod(root.entries) // math.prod(self.sizes)
        return MapRows(entries) if size == 1 else PoolRows(entries, EvenBags(size), self.maximum)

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

    @functools.cache  # Many lookups may end in one sum.
    def ways_to_read(end: Node, shape: Shape) -> list[Reduction]:
        return [*_as_reduction(end, shape, is_gathered)]

    found: dict[Node, Reduction] = {}
    for lookup in lookups:
        own: dict[Node, Reduction] = {}
        for end in _ends(lookup, users):
            ways = ways_to_read(end, lookup.shape) if end else []
            reduction = next(
                (x for x in ways if lookup in (y[0].node for y in x.fusion.gathers)), None
            )
            if not (end and reduction):
                break
            own[end] = reduction
        else:
            found |= own
    return found


def _ends(node: Node, users: Mapping[Node, Sequence[Node | None]]) -> Iterator[Node | None]:
    """The first users of an array that are not arithmetic on each of its elements."""
    for user in dict.fromkeys(users[node]):
        if user and user.op in ARITHMETIC | MOVES and user.size == node.size:
            yield from _ends(user, users)
        else:
            yield user


def _as_reduction(
    node: Node, shape: Shape, is_gathered: Callable[[Node], bool]
) -> Iterator[Reduction]:
    """Each way to read a node as a reduction of an array that is as large as a lookup's rows."""
    match operations_of(node):
        # The ragged bags of `embedding_bag`. Those that an inner step has fused are not stored.
        case [PoolRows(entries, Bags() as bags, maximum)] if entries.is_stored:
            fusion = Fusion(Place(entries.sources[0].array, 1), is_gathered)
            yield Reduction(fusion, (0,), maximum, bags)
    if node.op == "dot_general":
        array = product_of(node)
        axes = tuple(range(len(node.shape), len(array.shape)))
    elif node.op in ("reduce_sum", "reduce_max"):
        array = node.operands[0]
        axes = tuple(node.params["axes"])
    else:
        return
    if array.size != math.prod(shape) or not node.is_float:
        return
    for axis, width in enumerate(array.shape):
        # One thread pools a bag, so a long one must not be the only one.
        is_usable = (
            node.op != "reduce_max"
            if axis in axes
            else node.size > width or array.size <= _LONG_BAG * width
        )
        if width == shape[-1] and is_usable:
            yield Reduction(Fusion(Place(array, axis), is_gathered), axes, node.op == "reduce_max")
