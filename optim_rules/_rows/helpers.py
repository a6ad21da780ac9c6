"""Gathering, scattering and summing rows by id, for people who build their own steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optim_rules._backends.movement import per_row, replicate, take_rows, write_rows
from optim_rules._rows.ids import checked_ids, is_stray
from optim_rules._rows.row_sparse import RowSparse, listing_of


def gather_rows(
    table: ArrayLike, indices: ArrayLike, *, padding_idx: int | None = None
) -> jax.Array:
    """Returns `table[indices]`, with zeros for padding, which lists no row in a sparse gradient.

    -1 and the table's length are padding. So is `padding_idx`, if given. Any other id outside the
    table raises, or under `jit` gives NaN, as in `jnp.take`.

    Examples:
        >>> gather_rows(jnp.array([10.0, 11.0, 12.0]), jnp.array([2, -1, 0])).tolist()
        [12.0, 0.0, 10.0]
    """
    table = jnp.asarray(table)
    ids = checked_ids(indices, len(table), padding_idx=padding_idx)
    rows = take_rows(table, ids)
    strays = per_row(is_stray(replicate(ids), len(table)), rows)
    if jnp.issubdtype(table.dtype, jnp.inexact):  # As a product, it can still be pooled.
        return rows * jnp.where(strays, jnp.nan, 1).astype(table.dtype)
    nothing = jnp.take(jnp.zeros(1, table.dtype), 1)
    return jnp.where(strays, nothing, rows)


def scatter_rows(table: ArrayLike, indices: ArrayLike, rows: ArrayLike) -> jax.Array:
    """Returns the table with the listed rows replaced. Ids other than padding must be distinct.

    Examples:
        >>> scatter_rows(jnp.zeros(3), jnp.array([2, -1]), jnp.array([5.0, 6.0])).tolist()
        [0.0, 0.0, 5.0]
    """
    table = jnp.asarray(table)
    rows = jnp.asarray(rows)
    ids = checked_ids(indices, len(table))
    if rows.shape != ids.shape + table.shape[1:]:
        raise ValueError(
            f"rows has shape {rows.shape}, but indices of shape {ids.shape} into a table of "
            f"shape {table.shape} need {ids.shape + table.shape[1:]}."
        )
    check_distinct(indices, len(table), "indices")
    return write_rows(table, ids, rows)


def segment_sum_rows(
    indices: ArrayLike, values: ArrayLike, num_rows: int
) -> tuple[jax.Array, jax.Array]:
    """Sums the rows that share an id.

    Returns `(unique_indices, summed_values)`, as long as the input. Ids come in order of first
    appearance, followed by padding: `num_rows` and zeros.

    Examples:
        >>> ids, sums = segment_sum_rows(jnp.array([3, 1, 3]), jnp.array([1.0, 2.0, 4.0]), 5)
        >>> ids.tolist(), sums.tolist()
        ([3, 1, 5], [5.0, 2.0, 0.0])
    """
    sums = RowSparse.from_rows(indices, values, num_rows)
    opens = listing_of(sums).groups.opens
    (picks,) = jnp.nonzero(opens, size=len(opens), fill_value=len(opens))
    ids = take_rows(sums.indices - num_rows, picks) + num_rows
    return ids, take_rows(sums.values, picks)


def check_distinct(indices: ArrayLike, num_rows: int, name: str) -> None:
    if not isinstance(indices, jax.core.Tracer):
        listed, counts = np.unique(np.asarray(indices), return_counts=True)
        repeated = listed[(counts > 1) & (listed != -1) & (listed != num_rows)]
        if repeated.size:
            raise ValueError(
                f"{name} lists row {repeated[0]} more than once. Keep one, or sum them with "
                "segment_sum_rows."
            )
