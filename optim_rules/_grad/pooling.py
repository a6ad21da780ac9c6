"""Lookups that are put off, in case the model goes on to pool the rows.

`table[ids]` can be reshaped, widened and weighted, and then summed or contracted over axes of the
ids. That is an embedding bag. Anything else makes the lookup happen as it was written.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from optim_rules._backends.movement import per_row
from optim_rules._grad.bags import even_bags
from optim_rules._grad.lookups import Lookup
from optim_rules._grad.reading import Site, TableReader, TableRef, Tap
from optim_rules._jax import bind, is_empty
from optim_rules._rules.row import working_dtype

Settle = Callable[[Tap | None], tuple[jax.Array, Site]]


@dataclasses.dataclass(frozen=True)
class Pending:
    """Rows, not yet read, of shape `lookup.ids.shape` followed by that of a row.

    Attributes:
        settle: from a tap to the rows and their site.
        weights: like the ids.
    """

    reader: TableReader
    table: TableRef
    lookup: Lookup
    settle: Settle
    weights: jax.Array | None = None

    def through(self, eqn: JaxprEqn, inputs: Sequence[Any]) -> "Pending | Settle | None":
        """The result of `eqn`: still pending, or pooled by a function of the tap. Else None."""
        position, shape = [x is self for x in inputs].index(True), self.lookup.ids.shape
        name, params = eqn.primitive.name, eqn.params
        before, after = (v.aval for v in (eqn.invars[position], eqn.outvars[0]))  # type: Any, Any
        row, other = before.shape[len(shape) :], inputs[-1 - position]
        if not jnp.issubdtype(after.dtype, jnp.floating) or is_empty(before):
            return None
        is_sum = name == "reduce_sum" and after.size < before.size  # Bags of one are just rows.
        if is_sum and max(params["axes"]) < len(shape):
            kept = [axis for axis in range(len(shape)) if axis not in params["axes"]]
            return self._pooling(kept, params["axes"], after)
        if name == "dot_general":
            return self._contraction(params["dimension_numbers"], position, other, after)
        new = None
        if name == "convert_element_type" and after.dtype.itemsize > before.dtype.itemsize:
            new = self if after.dtype == working_dtype(before.dtype) else None
        elif name == "mul" and after.shape == before.shape:
            if math.prod(jnp.shape(other)[len(shape) :]) == 1:
                new = self._weighted(jnp.reshape(other, jnp.shape(other)[: len(shape)]))
        elif name == "reshape" and params["dimensions"] is None:
            leading = after.shape[: max(after.ndim - len(row), 0)]
            new = self._with(lambda x: x.reshape(leading)) if leading + row == after.shape else None
        if new is None:
            return None

        def settle(tap: Tap | None) -> tuple[jax.Array, Site]:
            rows, site = self.settle(tap)
            return bind(eqn, [rows if x is self else x for x in inputs])[0], site

        return dataclasses.replace(new, settle=settle)

    def _with(self, rearrange: Callable[[jax.Array], jax.Array]) -> "Pending":
        read_ids, ids = map(rearrange, self.lookup[:2])
        lookup = self.lookup._replace(read_ids=read_ids, ids=ids)
        weights = jax.tree.map(rearrange, self.weights)
        return dataclasses.replace(self, lookup=lookup, weights=weights)

    @jax.numpy_dtype_promotion("standard")
    def _weighted(self, weights: jax.Array) -> "Pending":
        stored = self.reader.tables[self.table.number].array.dtype
        weights = weights.astype(working_dtype(weights.dtype, stored))
        weights = jnp.broadcast_to(weights, self.lookup.ids.shape)
        weights = weights if self.weights is None else weights * self.weights
        return dataclasses.replace(self, weights=weights)

    def _contraction(
        self, numbers: Any, position: int, weights: jax.Array, result: ShapedArray
    ) -> Settle | None:
        sides = position, 1 - position
        (summed, batch), theirs = ([part[side] for part in numbers] for side in sides)
        paired, rank = [*summed, *batch], self.lookup.ids.ndim
        if not summed or max(paired) >= rank or jnp.ndim(weights) != len(paired):
            return None
        order = [axis for _, axis in sorted(zip(paired, [*theirs[0], *theirs[1]]))]
        free = [axis for axis in range(rank) if axis not in paired]
        weighted = self._weighted(jnp.expand_dims(jnp.transpose(weights, order), free))
        return weighted._pooling([*batch, *free], summed, result)

    def _pooling(self, kept: Sequence[int], summed: Sequence[int], result: ShapedArray) -> Settle:
        sizes = [math.prod(self.lookup.ids.shape[a] for a in axes) for axes in (kept, summed)]
        flat = self._with(lambda x: x.transpose(*kept, *summed).ravel())
        bags = dataclasses.replace(even_bags(tuple(sizes)), weights=flat.weights)

        @jax.numpy_dtype_promotion("standard")
        def pooled(tap: Tap | None) -> tuple[jax.Array, Site]:
            rows, site = self.reader.pooled(self.table, flat.lookup, bags, tap)
            if (fill := flat.lookup.fill) != 0:
                shape = self.reader.tables[self.table.number].array.shape
                outside = flat.lookup.read_ids == math.prod(shape[: flat.lookup.axes])
                weights = 1 if flat.weights is None else flat.weights
                filled = jnp.where(outside, fill, 0).astype(rows.dtype) * weights
                rows += per_row(filled.reshape(sizes).sum(1), rows)
            return rows.astype(result.dtype).reshape(result.shape), site

        return pooled
