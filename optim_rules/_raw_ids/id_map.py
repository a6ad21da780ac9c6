"""Giving a table's rows to raw ids. The fields and the hash are a file format."""

import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optim_rules._backends.dispatch import run
from optim_rules._backends.key_operations import PADDING, WAYS, FindKeys, Placed, PlaceKeys
from optim_rules._backends.movement import read_rows, replicate, write_rows
from optim_rules._jax import is_tracing
from optim_rules._jit import jit
from optim_rules._rows.hashing import mixed
from optim_rules._rows.ids import as_array

_SEEDS = np.array([[0x9E3779B9, 0x7F4A7C15]], np.uint32)  # One for each of a key's buckets.
_MOST_ROWS = 2**30 - 1


class Occupants(NamedTuple):
    """For each row of a hash table, its key, and the number of the call that last used it."""

    keys: jax.Array
    last_used: jax.Array

    @classmethod
    def none(cls, capacity: int) -> "Occupants":
        return cls(jnp.full((capacity, 2), PADDING), jnp.zeros(capacity, np.uint32))

    def search(self, keys: jax.Array) -> FindKeys:
        hashes = mixed(mixed(keys[:, :1] + _SEEDS) ^ keys[:, 1:])
        rows = (hashes % np.uint32(max(len(self.keys) - 1, 1))).astype(np.int32)
        return FindKeys(self.keys, keys, rows & -WAYS)

    def place(
        self, keys: jax.Array, now: jax.Array, found: jax.Array
    ) -> tuple["Occupants", Placed]:
        placed = run(PlaceKeys(self.search(keys), self.last_used, found, now))
        return Occupants(placed.stored, placed.last_used), placed


class Waiting(NamedTuple):
    """Ids that have no row yet, and how often each has been seen."""

    occupants: Occupants
    counts: jax.Array
    min_count: jax.Array

    def counted(self, keys: jax.Array, now: jax.Array) -> tuple["Waiting", jax.Array]:
        """Also returns whether each key has now been seen often enough."""
        occupants, placed = self.occupants.place(keys, now, run(self.occupants.search(keys)))
        counts = write_rows(self.counts, placed.fresh, jnp.zeros_like(placed.fresh))
        counts = counts.at[placed.rows].add(1, mode="drop", wrap_negative_indices=False)
        is_due = (placed.rows >= 0) & (read_rows(counts, placed.rows) >= self.min_count)
        return Waiting(occupants, counts, self.min_count), is_due


class _Fields(NamedTuple):
    occupants: Occupants
    waiting: Waiting | None
    calls: jax.Array


class IdMap(_Fields):
    """Gives the rows of a table to raw 64-bit ids. It is a tree of arrays, and is never changed.

    Two ids never share a row. An id may take one of 16 rows; if none is free, it takes the one that
    has gone unused for the most calls. The last row is never given out, so plain indexing by -1
    reads no id's row.

    Args:
        capacity: the table's number of rows. Allow twice the ids that should keep theirs.
        min_count: an id gets a row once it has been seen so often. The counts of twice `capacity`
            ids are kept, and the least recent are forgotten.

    Examples:
        >>> keys = sparse.id_keys([2**40, 7, 2**40, -1])
        >>> id_map, rows, fresh = IdMap(100, min_count=2).admit(keys)
        >>> (rows >= 0).tolist(), (fresh >= 0).tolist()
        ([True, False, True, False], [True, False, False, False])
    """

    __slots__ = ()

    def __new__(cls, *args: object, **kwargs: object) -> "IdMap":
        # JAX, Flax and pickle all rebuild a named tuple by calling its class with the fields.
        has_capacity = isinstance(next(iter(args), None), int)
        if len(args) + len(kwargs) == len(cls._fields) and not has_capacity:
            return super().__new__(cls, *args, **kwargs)  # type: ignore[arg-type]
        return super().__new__(cls, *_empty(*args, **kwargs))  # type: ignore[arg-type]

    @property
    def capacity(self) -> int:
        return len(self.occupants.keys)

    def admit(self, keys: ArrayLike) -> tuple["IdMap", jax.Array, jax.Array]:
        """Returns `(id_map, rows, fresh)` for keys from `id_keys`. Both have the raw ids' shape.

        `rows` is -1 for padding, and for an id that has no row. No row is taken from an id of the
        same call. `fresh` has each row that this call gave to a new id, once, and -1 elsewhere:
        pass it to `reset_rows` or `Trainer.set_rows`.
        """
        return (_admit if is_tracing() else _jitted_admit)(self, _checked(keys))

    def lookup(self, keys: ArrayLike) -> jax.Array:
        """The row of each key, or -1. It does not count as a use."""
        return (_lookup if is_tracing() else _jitted_lookup)(self, _checked(keys))


def _empty(capacity: int, min_count: int = 1) -> _Fields:
    for name, x in dict(capacity=capacity, min_count=min_count).items():
        if isinstance(x, bool) or not isinstance(x, int | np.integer):
            raise TypeError(f"{name} must be an integer, got {x!r}.")
        if not 0 < x <= _MOST_ROWS:
            raise ValueError(f"{name} must be positive, and at most {_MOST_ROWS:,}; got {x}.")
    waiting = None
    if min_count > 1:
        length = max(2 * int(capacity), 1024)
        waiting = Waiting(Occupants.none(length), jnp.zeros(length, np.int32), jnp.int32(min_count))
    return _Fields(Occupants.none(capacity), waiting, jnp.uint32(0))


IdMap.__signature__ = inspect.signature(_empty).replace(return_annotation=inspect.Signature.empty)  # type: ignore[attr-defined]


def _admit(id_map: IdMap, keys: jax.Array) -> tuple[IdMap, jax.Array, jax.Array]:
    occupants, waiting, calls = id_map
    shape = keys.shape[:-1]
    keys = replicate(jnp.asarray(keys)).reshape(-1, 2)
    now = calls + np.uint32(1)
    found = run(occupants.search(keys))
    if waiting is not None:
        waiting, is_due = waiting.counted(_only(found < 0, keys), now)
        keys = _only((found >= 0) | is_due, keys)
    occupants, placed = occupants.place(keys, now, found)
    return IdMap(occupants, waiting, now), placed.rows.reshape(shape), placed.fresh.reshape(shape)


def _lookup(id_map: IdMap, keys: jax.Array) -> jax.Array:
    flat = replicate(jnp.asarray(keys)).reshape(-1, 2)
    return run(id_map.occupants.search(flat)).reshape(keys.shape[:-1])


# Outside any `jit` they would copy the map at each call.
_jitted_admit = jit(_admit)
_jitted_lookup = jit(_lookup)


def _only(is_kept: jax.Array, keys: jax.Array) -> jax.Array:
    return jnp.where(is_kept[:, None], keys, PADDING)


def _checked(keys: ArrayLike) -> jax.Array:
    array = as_array(keys)
    if array.dtype != np.uint32 or array.shape[-1:] != (2,):
        raise TypeError(
            f"An IdMap takes keys, got {array.dtype}{[*array.shape]}. Make them from integer ids, "
            "outside jit, with sparse.id_keys(raw)."
        )
    return array
