"""The row-sparse leaf.

The values are its only pytree child, so stock Optax scales and clips them without taking the
ids for numbers. The ids ride in the node's static data, compared by identity.
"""

import dataclasses
import functools
import math
import traceback
import warnings
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from optim_rules._backends.dispatch import run
from optim_rules._backends.division import Division
from optim_rules._backends.exchange import Arrival, Shares, exchange
from optim_rules._backends.movement import keep_rows, replicate
from optim_rules._backends.operations import AddRows, IdGroups, StepRows, Take
from optim_rules._backends.sources import Entries, Source, unchanged
from optim_rules._program.row_function import RowType, one_row, trace_rows
from optim_rules._rows import scope
from optim_rules._rows.ids import checked_ids, flatten_entries, group, split_fields
from optim_rules._rows.listing import Listing, Recipe


class _NamesTheWayOut(type):
    def __repr__(cls) -> str:
        # When stock Optax meets a sparse leaf, this is all of ours that JAX's error prints.
        return (
            "<class RowSparse, a sparse gradient. Wrap a stock Optax optimizer in sparse.lazy, or "
            "take dense gradients under sparse.jit. For optax.MultiSteps use "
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
            raise TypeError("Build one with RowSparse.from_rows(indices, values, num_rows).")
        self._listing = listing
        self._values = values
        self._recipe = recipe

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
    def values(self) -> jax.Array:
        return self._values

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
            x = relisted(self, axes)
            y = relisted(other, axes)
            ids = jnp.append(x.indices, y.indices)
            values = jnp.concatenate([x.values, y.values])
            return listed_like(x._listing.and_of(y._listing), ids, values)
        table = jnp.asarray(other)
        entries, take, shares = recipe_of(self)
        if shares and Division.of(table) == shares.division:
            return exchange(functools.partial(_add_arrival, take), [shares], None, written=table)[0]
        groups = listing_of(self).groups
        axes = self._listing.axes
        step = trace_rows(_added, None, (one_row(self.values), one_row(table, axes)))
        return run(AddRows(step, groups, entries, tables=(table,), take=take, axes=axes))[1][0]

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"RowSparse({self._listing.ids}, {self.values}, num_rows={self._listing.num_rows})"

    def tree_flatten(self) -> tuple[tuple[jax.Array], Listing]:
        scope.check_same_rows(self._listing.ids, self._listing.local_axes)
        return (self.values,), self._listing

    @classmethod
    def tree_unflatten(cls, listing: Listing, children: tuple[jax.Array]) -> "RowSparse":
        (values,) = children
        _check_treats_rows_alone(values)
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
    ids: jax.Array | IdGroups,
    entries: Entries,
    extent: tuple[int, ...],
    *,
    summed: bool,
    local_axes: frozenset[Hashable] | None = None,
) -> RowSparse:
    """Builds a leaf from a vector of ids, or from their groups. See `Listing` for the rest."""
    num_rows = math.prod(extent)
    groups = ids if isinstance(ids, IdGroups) else group([ids], [num_rows])[0]
    local_axes = scope.axes_that_may_vary(groups.ids) if local_axes is None else local_axes
    own = scope.traceable(groups.ids)
    listing = Listing(own, groups, extent, False, local_axes)
    recipe = Recipe(entries, Take.SUM)
    if summed:
        return _sum(listing, recipe)
    return RowSparse(listing, keep_rows(groups.ids < num_rows, *entries.computed()), recipe)


def from_shares(shares: Shares, *, summed: bool) -> RowSparse:
    """Its ids and values are those of all the devices, and `jit` drops them if nothing looks."""
    assert shares.rows is not None
    ids = replicate(shares.ids)
    entries = Entries.stored(shares.rows)
    rows = from_entries(ids, entries, shares.extent, summed=summed)
    return RowSparse(rows._listing, rows.values, recipe_of(rows)._replace(shares=shares))


def from_arrival(arrival: Arrival, take: Take) -> RowSparse:
    """What has reached an owner, as a leaf of its shard."""
    _, groups, values, extent = arrival
    assert values is not None
    listing = Listing(groups.ids, groups, extent, False, frozenset())
    return RowSparse(listing, values, Recipe(Entries.stored(values), take))


def listing_of(rows: RowSparse) -> Listing:
    scope.check_in_scope(rows._listing.ids)
    return rows._listing


def recipe_of(rows: RowSparse) -> Recipe:
    if rows._recipe:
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
    listing = listing_of(rows)
    shape = rows.shape
    if listing.axes == axes:
        return rows
    if axes == 2:
        ids = split_fields(listing.ids, *shape[:2])
        values = lax.collapse(rows.values, 0, 2)
    elif listing.ids.size < shape[0]:
        ids, places = jnp.divmod(listing.ids, shape[1])
        values = keep_rows(jax.nn.one_hot(places, shape[1], dtype=bool), rows.values[:, None])
    else:
        fields = listing.ids // shape[1]
        ids = jnp.full(shape[0], -1, fields.dtype).at[fields].set(fields, mode="drop")
        values = rows.todense()
    return listed_like(dataclasses.replace(listing, extent=shape[:axes]), ids, values)


def listed_like(listing: Listing, ids: jax.Array, values: jax.Array) -> RowSparse:
    """Other entries, of which all that `listing` says holds too."""
    entries = Entries.stored(values)
    return from_entries(
        ids, entries, listing.extent, summed=listing.summed, local_axes=listing.local_axes
    )


def with_values(rows: RowSparse, values: jax.Array) -> RowSparse:
    """The same rows, and so the same tree structure, with other values."""
    return RowSparse(rows._listing, values)


def _check_treats_rows_alone(values: object) -> None:
    """Refuses the stock transformations that would take the listed rows for the whole table."""
    dtype = getattr(values, "dtype", None)
    is_key = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if is_key or (dtype == np.uint32 and getattr(values, "shape", None) == (2,)):
        raise TypeError(
            "A RowSparse was given a random key, as by optax.add_noise. Noise on only the listed "
            "rows would show which were read. Call its todense() first, or use sparse.Trainer."
        )
    # Nothing in its arithmetic tells this one from clipping by a norm, which is right.
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
    if any(name.startswith("clip_by_block_rms.") for name in callers):
        raise TypeError(
            "optax.clip_by_block_rms would average over only the listed rows of a RowSparse. Call "
            "its todense() first, or use sparse.Trainer."
        )


def _sum(listing: Listing, recipe: Recipe) -> RowSparse:
    groups = listing.groups
    (row,) = recipe.entries.function.results
    step = trace_rows(unchanged, None, [RowType(row.shape, row.dtype)])
    (sums,), _ = run(StepRows(step, groups, recipe.entries))
    ids = scope.traceable(jnp.where(groups.opens, groups.ids, listing.num_rows))
    return RowSparse(dataclasses.replace(listing, ids=ids, summed=True), sums, recipe)


def _add_arrival(
    take: Take, _: None, __: None, table: jax.Array, arrivals: list[Arrival]
) -> tuple[jax.Array, list[Source]]:
    return table + from_arrival(arrivals[0], take), []


@jax.numpy_dtype_promotion("standard")
def _added(_: None, rows: tuple[jax.Array, jax.Array]) -> jax.Array:
    update, row = rows
    return (row + update).astype(row.dtype)  # Rounded once, as a dense sum is.
