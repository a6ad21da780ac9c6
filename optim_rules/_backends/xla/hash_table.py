"""The hash table of keys, in plain JAX."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.key_operations import OLDEST, PADDING, WAYS, FindKeys, Placed, PlaceKeys
from optim_rules._backends.movement import keep_rows, read_rows, write_rows
from optim_rules._backends.xla.duplicates import first_entries


def find(op: FindKeys) -> jax.Array:
    rows = _candidates(op)
    matches = (read_rows(op.stored, rows) == op.keys[:, None, None]).all(-1)
    found = jnp.where(matches & (rows < len(op.stored)), rows, -1).max((1, 2))
    return jnp.where(_is_padding(op.keys), -1, found)


def place(op: PlaceKeys) -> Placed:
    """In each round, a key that is the first to wait for both its buckets takes its row.

    No earlier key can change what such a key sees, so the result is that of taking them in turn.
    """
    keys = op.find.keys
    positions = jnp.arange(len(keys), dtype=np.int32)
    none = jnp.full_like(op.found, -1)

    def used(placed: Placed, rows: jax.Array) -> Placed:
        """Some keys use these distinct rows for the first time. The others have -1."""
        old_keys = placed.old_keys + keep_rows(rows >= 0, read_rows(placed.stored, rows))
        old_times = placed.old_times + keep_rows(rows >= 0, read_rows(placed.last_used, rows))
        return placed._replace(
            changed=jnp.maximum(placed.changed, rows),
            old_keys=old_keys,
            old_times=old_times,
            stored=write_rows(placed.stored, rows, keys),
            last_used=write_rows(placed.last_used, rows, jnp.full(len(keys), op.now)),
        )

    def one_round(carry: tuple[Placed, jax.Array]) -> tuple[Placed, jax.Array]:
        placed, waits = carry
        search = dataclasses.replace(op.find, stored=placed.stored)
        again = find(search)  # An earlier occurrence may have got a row.
        best = _best_rows(search, placed.last_used, op.now)
        rows = jnp.where(waits, again, placed.rows)
        waits &= (again < 0) & (best >= 0)
        wanted = jnp.where(waits[:, None], search.buckets, -1).ravel()
        leads = waits & (first_entries(wanted).reshape(-1, 2) // 2 == positions[:, None]).all(1)
        taken = jnp.where(leads, best, -1)
        placed = placed._replace(
            rows=jnp.maximum(rows, taken), fresh=jnp.maximum(placed.fresh, taken)
        )
        return used(placed, taken), waits & ~leads

    times = jnp.zeros_like(op.found, op.last_used.dtype)
    start = Placed(op.found, none, none, jnp.zeros_like(keys), times, *op.arrays)
    is_first = (first_entries(op.found) == positions) & (
        read_rows(op.last_used, op.found) != op.now
    )
    start = used(start, jnp.where(is_first, op.found, -1))
    waits = (op.found < 0) & ~_is_padding(keys)
    return lax.while_loop(lambda carry: carry[1].any(), one_round, (start, waits))[0]


def _best_rows(op: FindKeys, last_used: jax.Array, now: jax.Array) -> jax.Array:
    """For each key the row that it would take, or -1."""
    rows = _candidates(op)
    is_usable = rows < len(last_used) - 1
    is_free = is_usable & _is_padding(read_rows(op.stored, rows))
    ages = jnp.minimum(now - read_rows(last_used, rows), np.uint32(OLDEST)).astype(np.int32)
    emptiness = OLDEST + is_free.sum(2, np.int32, keepdims=True)
    scores = lax.collapse(jnp.where(is_free, emptiness, jnp.where(is_usable, ages, 0)), 1, 3)
    is_best = jax.nn.one_hot(scores.argmax(1), 2 * WAYS, dtype=bool) & (scores > 0)
    return jnp.where(is_best, lax.collapse(rows, 1, 3), -1).max(1)


def _candidates(op: FindKeys) -> jax.Array:
    """For each key and each of its buckets, the rows."""
    return op.buckets[..., None] + np.arange(WAYS, dtype=np.int32)[None, None]


def _is_padding(keys: jax.Array) -> jax.Array:
    return (keys == PADDING).all(-1)
