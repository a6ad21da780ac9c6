"""The values that all of a table's rows share in a step."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from optim_rules._engine.expressions import is_row
from optim_rules._engine.opening import is_small, names_inside
from optim_rules._program.folding import fold, is_known
from optim_rules._program.graph import (
    ELEMENTWISE,
    RESHAPES,
    Node,
    ordered,
)


class Scalars:
    """Parts a row's arithmetic from the model, so that it can be simplified and kept by itself.

    Plain arithmetic on scalars stays, and so does all of a schedule. Any other value becomes an
    input.

    Attributes:
        inputs: that input, for each such value.
    """

    def __init__(self) -> None:
        self.inputs: dict[Node, Node] = {}
        self._folded: dict[Node, Node] = {}
        self._scheduled: dict[Node, bool] = {}

    def parted(self, outputs: Sequence[Node], rows: Mapping[Node, Node]) -> list[Node]:
        """The outputs, simplified, with the row's inputs replaced as `rows` says."""
        operands = (x for node in ordered(outputs, is_row) if is_row(node) for x in node.operands)
        shared = [x for x in (*operands, *outputs) if not is_row(x)]
        for node in ordered(shared, lambda x: x not in self._folded and self._stays(x)):
            if node in self._folded:
                continue
            if self._stays(node):
                operands_known = {x: self._folded[x] for x in node.operands}
                (self._folded[node],) = fold([node], operands_known)
            else:
                self._folded[node] = self.inputs[node] = Node("input", node.aval)
        return fold(outputs, {**{x: self._folded[x] for x in shared}, **rows})

    def _stays(self, node: Node) -> bool:
        if _is_plain(node):
            return True
        for x in ordered([node], lambda x: x not in self._scheduled and _may_schedule(x)):
            if x not in self._scheduled:
                is_count = x.op == "input" and not x.shape and x.dtype in (np.int32, np.int64)
                follows = _may_schedule(x) and all(self._scheduled[y] for y in x.operands)
                self._scheduled[x] = is_count or follows
        return self._scheduled[node] and node.op != "input"


def _may_schedule(node: Node) -> bool:
    """Whether it is a constant, or a small operation that gives the same whenever it is run."""
    if not node.operands and node.op != "iota":
        return _is_plain(node)
    names = [node.op, *names_inside(node.params)]
    is_pure = not any("call" in x or "rng" in x for x in names)
    return is_pure and is_small(node.aval) and not _draws_by_batch(node)


def _draws_by_batch(node: Node) -> bool:
    """Whether it is a random key that draws otherwise under `vmap`, as all but Threefry's do."""
    return jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key) and node.dtype.name != "key<fry>"


def _is_plain(node: Node) -> bool:
    if node.op in ("literal", "captured"):
        return is_known(node)
    is_scalar = all(x.size == 1 for x in (node, *node.operands))
    return is_scalar and node.op in ELEMENTWISE | RESHAPES
