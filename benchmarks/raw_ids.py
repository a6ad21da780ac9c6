"""What an `IdMap` costs: alone, beside TensorFlow's hash table if that is installed, and in a step.

The table has 2^20 rows of 64. Ids are log-uniform in rank among 4 million, and no batch repeats
before 64 steps, so that each brings new ids.
"""

import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from turns import Side, in_turns, row

from optim_rules import sparse

CAPACITY, WIDTH, EVERYONE, BATCHES = 2**20, 64, 4_000_000, 64
TX = optax.adam(1e-3)


def batches(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each id as a row of a fixed table, and as 64 bits."""
    rng = np.random.default_rng(0)
    ranks = (EVERYONE ** rng.random((BATCHES, size))).astype(np.int64) - 1
    return rng.permutation(EVERYONE)[ranks] % CAPACITY, rng.integers(0, 2**63, EVERYONE)[ranks]


def shifted(raw: np.ndarray, i: int) -> np.ndarray:
    """One id in 50 is new at each step, also once the batches repeat."""
    batch = raw[i % BATCHES].copy()
    batch[::50] += i
    return batch


def ours(raw: np.ndarray) -> Side:
    live = [sparse.IdMap(CAPACITY)]

    def admit(i: int) -> jax.Array:
        live[0], rows, _ = live[0].admit(sparse.id_keys(shifted(raw, i)))
        return rows

    return admit


def tensorflow(raw: np.ndarray) -> Side:
    """It numbers new ids in order, and never evicts."""
    import tensorflow as tf

    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, -1, -2, 4 * CAPACITY)

    @tf.function
    def admit(ids: Any) -> Any:
        rows = table.lookup(ids)
        missing = tf.where(rows < 0)
        new, places = tf.unique(tf.gather_nd(ids, missing))
        given = table.size() + tf.range(tf.size(new, tf.int64))
        table.insert(new, given)
        return tf.tensor_scatter_nd_update(rows, missing, tf.gather(given, places))

    return lambda i: admit(shifted(raw, i)).numpy()


def training(ids: np.ndarray, has_map: bool) -> Side:
    def step(params: Any, state: Any, id_map: Any, ids: jax.Array, initial: jax.Array) -> Any:
        if has_map:
            id_map, ids, fresh = id_map.admit(ids)
            params, state = sparse.reset_rows(TX, params, state, "item", fresh, initial)
        loss, grads = jax.value_and_grad(loss_fn)(params, ids)
        updates, state = TX.update(grads, state, params)
        return optax.apply_updates(params, updates), state, id_map, loss

    params = {"item": jnp.ones((CAPACITY, WIDTH)), "w": jnp.ones(WIDTH) / WIDTH}
    live = [params, TX.init(params), sparse.IdMap(CAPACITY) if has_map else None]
    jitted = sparse.jit(step)
    initial = jnp.ones((ids.shape[1], WIDTH))

    def advance(i: int) -> jax.Array:
        batch = sparse.id_keys(shifted(ids, i)) if has_map else shifted(ids, i) % CAPACITY
        *live[:], loss = jitted(*live, batch, initial)
        return loss

    return advance


def loss_fn(params: Any, rows: jax.Array) -> jax.Array:
    return jnp.square(sparse.gather_rows(params["item"], rows) @ params["w"]).mean()


def main() -> None:
    print("| Work | With an IdMap, ms | Other, ms | Ratio |\n|---|--:|--:|--:|")
    for size in 8192, 131_072:
        rows, raw = batches(size)
        if importlib.util.find_spec("tensorflow"):
            turns = in_turns(ours(raw), tensorflow(raw), warm=BATCHES)
            print(row(f"{size:,} ids, over TensorFlow's DenseHashTable", turns), flush=True)
        turns = in_turns(training(raw, True), training(rows, False), warm=BATCHES, rounds=9)
        print(row(f"{size:,} ids, a step of Adam over a fixed table's", turns), flush=True)


if __name__ == "__main__":
    main()
