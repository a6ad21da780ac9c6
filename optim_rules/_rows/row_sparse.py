"""The row-sparse leaf.

The values are its only pytree child, so stock Optax scales and clips them without taking the
ids for numbers. The ids ride in the node's static data, compared by identity.
"""

import dataclasses
import warnings
from collections.abc import Hashable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from optim_rules._rows.rows import add_rows, checked_ids, keep_rows, read_rows, write_rows
from optim_rules._rows.segments import flatten_entries, sum_entries

_PACK = "Pass sparse.pack(tree) across the boundary, and call sparse.unpack on the other side."


@dataclasses.dataclass(frozen=True, eq=False)
class Listing:
    """Which rows a `RowSparse` lists, and what is known about them."""

    ids: jax.Array
    num_rows: int
    summed: bool
    # Whether the gradient was taken at rows read through `catch_up`.
    caught_up: bool
    # Mapped axes along which the ids may differ.
    local_axes: frozenset[Hashable]
    # Whether a lazy rule has skipped the absent rows. It is no part of the tree's structure.
    stepped_lazily: bool = False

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


@jax.tree_util.register_pytree_node_class
class RowSparse:
    """A gradient or update of a table that is zero outside a few listed rows.

    `table + sparse` adds the rows to a dense array. `sparse + sparse` lists the rows of both.

    Attributes:
        indices: a vector of ids. Padding is `num_rows`, and may stand anywhere.
        values: one row for each id; zeros for padding.
    """

    __array_ufunc__ = None  # Makes NumPy leave `array + self` to __radd__.

    def __init__(self, listing: Listing, values: jax.Array) -> None:
        if not isinstance(listing, Listing):
            raise TypeError(
                "Build a RowSparse with RowSparse.from_rows(indices, values, num_rows)."
            )
        self._listing = listing
        self.values = values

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
        return from_entries(ids, values, int(num_rows), sum_duplicates=sum_duplicates)

    @property
    def indices(self) -> jax.Array:
        _check_in_scope(self._listing)
        return self._listing.ids

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        return (self._listing.num_rows, *self.values.shape[1:])

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    def todense(self) -> jax.Array:
        """Returns the whole table, at the cost of the whole table."""
        return jnp.zeros(self.shape, self.dtype) + self

    def __add__(self, other: Any) -> Any:
        if jnp.shape(other) != self.shape:
            raise ValueError(
                f"Cannot add a RowSparse of shape {self.shape} and an array of shape "
                f"{jnp.shape(other)}: the shapes must be equal."
            )
        if isinstance(other, RowSparse):
            a, b = self._listing, other._listing
            return from_entries(
                jnp.concatenate([self.indices, other.indices]),
                jnp.concatenate([self.values, other.values]),
                a.num_rows,
                sum_duplicates=a.summed and b.summed,
                caught_up=a.caught_up and b.caught_up,
                local_axes=a.local_axes | b.local_axes,
            )
        table = jnp.asarray(other)
        if table.dtype == self.dtype and table.dtype.itemsize >= 4:
            return add_rows(table, self.indices, self.values, unique=self._listing.summed)
        # Narrow tables are rounded once, after the addition, as dense ones are.
        rows = summed(self)
        with jax.numpy_dtype_promotion("standard"):
            return write_rows(table, rows.indices, read_rows(table, rows.indices) + rows.values)

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"RowSparse({self._listing.ids}, {self.values}, num_rows={self._listing.num_rows})"

    def tree_flatten(self) -> tuple[tuple[jax.Array], Listing]:
        if axes := self._listing.local_axes:
            raise TypeError(
                f"This RowSparse may list different rows along the mapped axes {set(axes)}, so "
                "lax.psum and other functions of a tree would mix rows of different ids. "
                "Combine the gradients with sparse.psum or sparse.pmean first; for independent "
                "models, use vmap with no axis_name."
            )
        return (self.values,), self._listing

    @classmethod
    def tree_unflatten(cls, listing: Listing, children: tuple[jax.Array]) -> "RowSparse":
        (values,) = children
        if isinstance(values, jax.Array):
            _check_in_scope(listing)
        if isinstance(values, jax.core.Tracer) and not isinstance(listing.ids, jax.core.Tracer):
            warnings.warn(
                "A RowSparse built outside jit was passed in, which compiles anew for each one. "
                + _PACK,
                stacklevel=2,
            )
        return cls(listing, values)


def from_entries(
    ids: jax.Array,
    values: jax.Array,
    num_rows: int,
    *,
    sum_duplicates: bool,
    caught_up: bool = False,
    local_axes: frozenset[Hashable] | None = None,
) -> RowSparse:
    """Builds a leaf from a vector of normalized ids."""
    if local_axes is None:
        local_axes = _axes_that_may_vary(ids)
    if sum_duplicates:
        ids, values = sum_entries(ids, values, num_rows)
    else:
        values = keep_rows(ids < num_rows, values)
    ids = _return_a_row_sparse_through_sparse_pack(ids)
    return RowSparse(Listing(ids, num_rows, sum_duplicates, caught_up, local_axes), values)


def listing_of(rows: RowSparse) -> Listing:
    _check_in_scope(rows._listing)
    return rows._listing


def summed(rows: RowSparse) -> RowSparse:
    """Sums duplicates into their first entries, so that the result lines up with `rows`."""
    listing = listing_of(rows)
    if listing.summed:
        return rows
    ids, values = sum_entries(listing.ids, rows.values, listing.num_rows)
    return RowSparse(dataclasses.replace(listing, ids=ids, summed=True), values)


def with_values(rows: RowSparse, values: jax.Array, *, lazily: bool = False) -> RowSparse:
    """The same rows, and so the same tree structure, with other values."""
    listing = dataclasses.replace(rows._listing, stepped_lazily=True) if lazily else rows._listing
    return RowSparse(listing, values)


def mapped_axes() -> frozenset[Hashable]:
    """The axis names that a collective could use here."""
    # The mesh knows the axes of shard_map and pmap; only this function knows those of vmap.
    return frozenset(jax.extend.core.unsafe_get_axis_names_DO_NOT_USE())


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def is_tracked(axis: Hashable) -> bool:
    """Whether types say if a value varies along `axis`, as they do under `check_vma`."""
    return axis in varying_axes(lax.axis_index(axis))


def _axes_that_may_vary(ids: jax.Array) -> frozenset[Hashable]:
    return varying_axes(ids) | {axis for axis in mapped_axes() if not is_tracked(axis)}


def _return_a_row_sparse_through_sparse_pack(ids: jax.Array) -> jax.Array:
    # `_check_in_scope` cannot see a leak into an enclosing jit. JAX then reports it, and names
    # the function that made the leaked array.
    return jnp.copy(ids)


def _check_in_scope(listing: Listing) -> None:
    if isinstance(listing.ids, jax.core.Tracer):
        try:
            lax.neg(listing.ids)
        except jax.errors.UnexpectedTracerError:
            raise TypeError(
                "A RowSparse cannot leave the jit, scan or other transformation that built it. "
                + _PACK
            ) from None
