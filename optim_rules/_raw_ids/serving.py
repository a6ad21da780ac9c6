"""What a server needs in order to follow a table."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from numpy.typing import NDArray

from optim_rules._backends.movement import take_rows
from optim_rules._jit import jit
from optim_rules._raw_ids.id_map import IdMap
from optim_rules._raw_ids.keys import id_keys, raw_ids
from optim_rules._rows.ids import id_dtype
from optim_rules._rules.row import working_dtype
from optim_rules._tree.nodes import Typed, is_array

_CHUNK = 2**21  # So many elements are on the device at a time.
_read = jit(take_rows)


class Delta(NamedTuple):
    """The server drops the `removed` ids, and stores `rows` under `ids`."""

    ids: NDArray[np.int64]
    rows: np.ndarray
    removed: NDArray[np.int64]


class Sent(NamedTuple):
    """For each of a table's rows, the id and the values that the server has.

    The ids are kept as keys, which JAX cannot cut short.
    """

    keys: NDArray[np.uint32]
    rows: np.ndarray


def changes(
    table: jax.Array, sent: Sent | None, id_map: IdMap | None = None, atol: float = 0.0
) -> tuple[Delta, Sent]:
    """Returns `(delta, sent)`: what brings a server up to date, and the record for the next call.

    The server drops `delta.removed`, and stores `delta.rows` under `delta.ids`. It then has every
    row to within `atol`, also one that has only decayed, however many calls there have been. The
    table is read a part at a time. All results are NumPy arrays.

    Args:
        table: as `sparse.jit` has returned it, or any other array. For a run, see
            `Trainer.changes`.
        sent: from the last call whose delta the server took, or None at first. It is a tree, with
            a copy of the table in the host's memory.
        id_map: with it the ids are raw ones, and without it they are the rows' numbers. They are
            int64, so for unsigned ones take `.view(np.uint64)`.
        atol: a row is sent if any element differs from the server's by more.

    Examples:
        >>> _, sent = changes(jnp.zeros(3), None)
        >>> changes(jnp.array([0.0, 0.1, 2.0]), sent, atol=0.5)[0].ids.tolist()
        [2]
    """
    if not is_array(table) or isinstance(table, jax.core.Tracer) or not table.ndim:
        raise TypeError(f"changes takes one table, outside jit; got {type(table).__name__}.")
    if isinstance(table, jax.Array):
        return changes_of(table, lambda ids: _read(table, ids), sent, id_map, atol)
    return changes_of(table, table.__getitem__, sent, id_map, atol)


def changes_of(
    table: Typed,
    read: Callable[[np.ndarray], jax.Array],
    sent: Sent | None,
    id_map: IdMap | None,
    atol: float,
) -> tuple[Delta, Sent]:
    """`changes`, for a table of this type whose current rows `read` gives."""
    length, *row = table.shape
    if not atol >= 0:
        raise ValueError(f"atol must not be negative, got {atol!r}.")
    if not isinstance(id_map, IdMap | None) or not isinstance(sent, Sent | dict | None):
        raise TypeError(
            "After the table, changes takes (sent, id_map, atol), where `sent` is None or the "
            f"second result of its last call. Got {type(sent).__name__}, {type(id_map).__name__}."
        )
    if id_map is not None and id_map.capacity != length:
        raise ValueError(
            f"The table has {length:,} rows, but the IdMap's capacity is {id_map.capacity:,}."
        )
    ids = np.arange(length) if id_map is None else raw_ids(_on_host(id_map.occupants.keys))
    held = np.zeros(table.shape, table.dtype)
    old_ids = np.zeros(0, np.int64)
    is_sent = np.ones(length, bool)
    if sent is not None:
        old_ids, old_rows = _opened(sent, table)
        shared = min(length, len(old_ids))
        held[:shared] = old_rows[:shared]
        is_sent[:shared] = ids[:shared] != old_ids[:shared]

    size = min(max(_CHUNK // max(math.prod(row), 1), 1), length)
    for start in range(0, length, size or 1):
        first = min(start, length - size)  # One shape serves, so the last part overlaps.
        rows = _on_host(read(np.arange(first, first + size, dtype=id_dtype(length))))[
            start - first :
        ]
        part = slice(start, start + size)
        is_sent[part] = (is_sent[part] | _have_moved(held[part], rows, atol)) & (ids[part] != -1)
        held[part][is_sent[part]] = rows[is_sent[part]]
    removed = np.setdiff1d(old_ids[old_ids != -1], ids)
    return Delta(ids[is_sent], held[is_sent], removed), Sent(id_keys(ids), held)


def _opened(sent: Sent, table: Typed) -> tuple[NDArray[np.int64], np.ndarray]:
    """Its ids and rows. A checkpoint with no target gives it as a dict."""
    keys, rows = Sent(**sent) if isinstance(sent, dict) else sent
    if (rows.shape[1:], rows.dtype) != (table.shape[1:], table.dtype):
        raise ValueError(
            f"`sent` is the record of a table of {rows.dtype}{[*rows.shape]}, and this one is "
            f"{table.dtype}{[*table.shape]}. To send it all, pass None."
        )
    return raw_ids(keys), np.asarray(rows)


def _have_moved(old: np.ndarray, new: np.ndarray, atol: float) -> NDArray[np.bool_]:
    """Whether each row differs by more than `atol`. A NaN equals only a NaN."""
    differs = (old != new) & ((old == old) | (new == new))
    if atol:
        dtype = working_dtype(new.dtype) if jnp.issubdtype(new.dtype, jnp.inexact) else float
        with np.errstate(invalid="ignore", over="ignore"):
            differs &= ~(np.abs(new.astype(dtype) - old.astype(dtype)) <= np.float64(atol))
    return differs.reshape(len(new), -1).any(1)


def _on_host(x: jax.Array) -> np.ndarray:
    is_local = getattr(x, "is_fully_addressable", True)
    return np.asarray(x if is_local else process_allgather(x[...], tiled=True))
