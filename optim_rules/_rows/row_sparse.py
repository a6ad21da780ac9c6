"""The row-sparse leaf.

The values are its only pytree child, so stock Optax scales and clips them without taking the
ids for numbers. The ids ride in the node's static data, compared by identity.
"""

import dataclasses
import math
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from optim_rules._backends.dispatch import run
from optim_rules._backends.operations import (
    AddRows,
    Entries,
    Groups,
    Source,
    StepRows,
    Take,
    unchanged,
)
from optim_rules._backends.xla import compute
from optim_rules._backends.xla.movement import keep_rows
from optim_rules._program.row_function import RowType, one_row, trace_rows
from optim_rules._rows import scope
from optim_rules._rows.ids import checked_ids, flatten_entries, group, split_fields


class RowsRead(NamedTuple):
    """The up-to-date row of each entry, and the arrays that it was worked out from."""

    rows: Source
    table: jax.Array
    stamps: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Listing:
    """Which rows a `RowSparse` lists, and what is known about them.

    Attributes:
        ids: those of `groups`; if `summed`, with padding in place of every repeat.
        extent: the leading axes of the table that the ids run through: two if it is stacked.
        caught_up: the gradient was taken at rows read through `catch_up`.
        read: those rows, if at hand, which spares the update a second catch-up.
        local_axes: axes of the mesh along which the ids may differ.
        stepped_lazily: a lazy rule has skipped the absent rows.
        seal: set if the values make up missed steps, which would not follow a change to them.
    """

    ids: jax.Array
    groups: Groups
    extent: tuple[int, ...]
    summed: bool
    caught_up: bool
    local_axes: frozenset[Hashable]
    read: RowsRead | None = None
    stepped_lazily: bool = False
    seal: scope.Seal | None = None

    @property
    def num_rows(self) -> int:
        return math.prod(self.extent)

    @property
    def axes(self) -> int:
        return len(self.extent)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listing) and self.ids is other.ids

    def __hash__(self) -> int:
        return id(self.ids)

    def __repr__(self) -> str:
        # JAX prints this when two trees do not match.
        return (
            f"<{self.ids.size} ids of {self.num_rows} rows. To add two sparse gradients use "
            "sparse.add; to run a stock Optax optimizer on one, sparse.lazy; for a mask, "
            "sparse.labels>"
        )


class Recipe(NamedTuple):
    """How a kernel gets a `RowSparse`'s summed rows."""

    entries: Entries
    take: Take


class _NamesTheWayOut(type):
    def __repr__(cls) -> str:
        # When stock Optax meets a sparse leaf, this is all of ours that JAX's error prints.
        return (
            "<class RowSparse, a sparse gradient. Give a stock Optax optimizer to sparse.Trainer, "
            "or wrap it in sparse.lazy or sparse.exact. For optax.MultiSteps use "
            "sparse.accumulate, and for the labels of optax.partition or a mask, sparse.labels>"
        )


@jax.tree_util.register_pytree_node_class
class RowSparse(metaclass=_NamesTheWayOut):
    """A gradient or update of a table that is zero outside a few listed rows.

    `table + sparse` adds the rows to a dense array. `sparse + sparse` lists the rows of both.

    Attributes:
        indices: a vector of ids. Padding is `num_rows`, and may stand anywhere. For a
            stacked table that was read by field and id, an id is `field * shape[1] + id`.
        values: one row for each id; zeros for padding.
    """

    __array_ufunc__ = None  # Makes NumPy leave `array + self` to __radd__.

    def __init__(self, listing: Listing, values: jax.Array, recipe: Recipe | None = None) -> None:
        if not isinstance(listing, Listing):
            raise TypeError(
                "Build a RowSparse with RowSparse.from_rows(indices, values, num_rows)."
            )
        self._listing = listing
        self.values = values
        # While the values are the ones made from it, kernels work from the recipe. If nothing
        # else looks at the values, jit then never computes them.
        self._recipe, self._made = recipe, values

    @classmethod
    def from_rows(
        cls, indices: ArrayLike, values: ArrayLike, num_rows: int, *, sum_duplicates: bool = True
    ) -> "RowSparse":
        """Builds a leaf from ids and their rows.

        Args:
            indices: ids of any shape and integer dtype. -1 and `num_rows` mark padding. Any other
                id outside the table raises if it is concrete, and is dropped under `jit`, where
                `check_indices` can report it.
            values: the shape of `indices` followed by that of a row.
            num_rows: the length of the table.
            sum_duplicates: False keeps the entries and their order, for the dialects that
                treat duplicates one by one.

        Examples:
            >>> g = RowSparse.from_rows(jnp.array([2, 0, 2]), jnp.array([1.0, 2.0, 4.0]), 4)
            >>> g.todense().tolist()
            [2.0, 0.0, 5.0, 0.0]
        """
        ids, values = flatten_entries(checked_ids(indices, num_rows), values)
        return from_entries(ids, Entries.stored(values), (int(num_rows),), summed=sum_duplicates)

    @property
    def indices(self) -> jax.Array:
        return listing_of(self).ids

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        return (*self._listing.extent, *self.values.shape[1:])

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    def todense(self) -> jax.Array:
        """Returns the whole table, at the cost of the whole table."""
        return jnp.zeros(self.shape, self.dtype) + self

    def __add__(self, other: Any) -> Any:
        if np.shape(other) != self.shape:
            raise ValueError(
                f"Cannot add a RowSparse of shape {self.shape} and an array of shape "
                f"{np.shape(other)}: the shapes must be equal."
            )
        if isinstance(other, RowSparse):
            axes = max(self._listing.axes, other._listing.axes)
            (a, x), (b, y) = (
                (r._listing, r.values) for r in (relisted(self, axes), relisted(other, axes))
            )
            return from_entries(
                jnp.concatenate([a.ids, b.ids]),
                Entries.stored(jnp.concatenate([x, y])),
                a.extent,
                summed=a.summed and b.summed,
                caught_up=a.caught_up and b.caught_up,
                local_axes=a.local_axes | b.local_axes,
            )
        if self._listing.seal:
            self._listing.seal.check(self.values)
        table, (entries, take) = jnp.asarray(other), recipe_of(self)
        groups, axes = listing_of(self).groups, self._listing.axes
        step = trace_rows(_added, None, (one_row(self.values), one_row(table, axes)))
        return run(AddRows(step, groups, entries, (), (table,), take, axes))[1][0]

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"RowSparse({self._listing.ids}, {self.values}, num_rows={self._listing.num_rows})"

    def tree_flatten(self) -> tuple[tuple[jax.Array], Listing]:
        scope.check_same_rows(self._listing.ids, self._listing.local_axes)
        return (self.values,), self._listing

    @classmethod
    def tree_unflatten(cls, listing: Listing, children: tuple[jax.Array]) -> "RowSparse":
        (values,) = children
        if isinstance(values, jax.Array):
            scope.check_in_scope(listing.ids)
        if isinstance(values, jax.core.Tracer) and not isinstance(listing.ids, jax.core.Tracer):
            warnings.warn(
                "A RowSparse built outside jit was passed in, which compiles anew for each one. "
                + scope.PACK,
                stacklevel=2,
            )
        return cls(listing, values)


def from_entries(
    ids: jax.Array,
    entries: Entries,
    extent: tuple[int, ...],
    *,
    summed: bool,
    caught_up: bool = False,
    local_axes: frozenset[Hashable] | None = None,
    after: jax.Array | None = None,
    read: RowsRead | None = None,
) -> RowSparse:
    """Builds a leaf from a vector of ids, of which any outside the table is padding.

    Whatever writes the rows waits for `after`, a False. Grouping the ids does not.
    """
    num_rows = math.prod(extent)
    groups = group(ids, num_rows)
    if after is not None:
        groups = groups._replace(ids=groups.ids + after.astype(ids.dtype))
    local_axes = scope.axes_that_may_vary(ids) if local_axes is None else local_axes
    listing = Listing(
        scope.traceable(groups.ids), groups, extent, False, caught_up, local_axes, read
    )
    recipe = Recipe(entries, Take.SUM)
    if summed:
        return _sum(listing, recipe)
    return RowSparse(listing, keep_rows(groups.ids < num_rows, *compute(entries)), recipe)


def listing_of(rows: RowSparse) -> Listing:
    scope.check_in_scope(rows._listing.ids)
    return rows._listing


def recipe_of(rows: RowSparse) -> Recipe:
    if rows._recipe is not None and rows.values is rows._made:
        return rows._recipe
    if rows.values.shape[:1] != rows._listing.ids.shape:
        raise ValueError(
            f"A RowSparse with {rows._listing.ids.size} ids has values of shape "
            f"{rows.values.shape}: a transformation has combined its rows."
        )
    return Recipe(Entries.stored(rows.values), Take.FIRST if rows._listing.summed else Take.SUM)


def summed(rows: RowSparse) -> RowSparse:
    """Sums duplicates into their first entries, so that the result lines up with `rows`."""
    return rows if rows._listing.summed else _sum(listing_of(rows), recipe_of(rows))


def relisted(rows: RowSparse, axes: int) -> RowSparse:
    """A stacked table's gradient, by whole fields if `axes` is 1, and by their rows if it is 2."""
    listing, shape = listing_of(rows), rows.shape
    if listing.axes == axes:
        return rows
    if axes == 2:
        ids, values = split_fields(listing.ids, *shape[:2]), lax.collapse(rows.values, 0, 2)
    elif listing.ids.size < shape[0]:
        ids, places = jnp.divmod(listing.ids, shape[1])
        values = keep_rows(jax.nn.one_hot(places, shape[1], dtype=bool), rows.values[:, None])
    else:
        fields = listing.ids // shape[1]
        ids = jnp.full(shape[0], -1, fields.dtype).at[fields].set(fields, mode="drop")
        values = rows.todense()
    options: Any = dict(
        summed=listing.summed, caught_up=listing.caught_up, local_axes=listing.local_axes
    )
    return from_entries(ids, Entries.stored(values), shape[:axes], **options)


def with_values(rows: RowSparse, values: jax.Array) -> RowSparse:
    """The same rows, and so the same tree structure, with other values."""
    return RowSparse(rows._listing, values)


def sealed(rows: RowSparse) -> RowSparse:
    listing = dataclasses.replace(rows._listing, seal=scope.Seal(rows.values))
    return RowSparse(listing, rows.values, recipe_of(rows))


def opens_group(groups: Groups) -> jax.Array:
    """Whether each entry is the first of its row."""
    return groups.first == jnp.arange(groups.first.shape[0], dtype=np.int32)


def _sum(listing: Listing, recipe: Recipe) -> RowSparse:
    groups, (row,) = listing.groups, recipe.entries.function.results
    step = trace_rows(unchanged, None, [RowType(row.shape, row.dtype)])
    (sums,), _ = run(StepRows(step, groups, recipe.entries))
    ids = scope.traceable(jnp.where(opens_group(groups), groups.ids, listing.num_rows))
    return RowSparse(dataclasses.replace(listing, ids=ids, summed=True), sums, recipe)


@jax.numpy_dtype_promotion("standard")
def _added(_: None, rows: tuple[jax.Array, jax.Array]) -> jax.Array:
    update, row = rows
    return (row + update).astype(row.dtype)  # Rounded once, as a dense sum is.
