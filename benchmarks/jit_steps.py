"""Times kinds of step under `sparse.jit`, which does not donate, and under `jax.jit`, which does.

The two sides take turns. It needs Flax and Equinox, and Keras for its row.
"""

import argparse
import functools
import importlib.util
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax

from optim_rules import dialects, sparse

ROWS, WIDTH, IDS = 1_000_000, 16, 64
ADAM = optax.adam(1e-3)
BATCHES = jnp.array((ROWS ** np.random.default_rng(0).random((256, IDS))).astype(np.int32) - 1)
Jit = Callable[..., Any]
# From a jit, a function that makes one step on some ids and returns something to wait for.
Kind = Callable[[Jit], Callable[[jax.Array], Any]]


def table(*shape: int) -> jax.Array:
    return jnp.full(shape or (ROWS, WIDTH), 0.1, jnp.float32)


def looping(step: Callable[..., Any], first: Callable[[], Any]) -> Kind:
    def build(jit: Jit) -> Callable[[jax.Array], Any]:
        jitted, live = jit(step), [first()]

        def advance(ids: jax.Array) -> Any:
            live[0], result = jitted(live[0], ids)
            return live[0], result

        return advance

    return build


def loss_of(read: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda params, ids: jnp.sin(read(params["embed"], ids) @ params["w"]).mean()


PLAIN = loss_of(lambda t, ids: t[ids])


def updated(tx: Any, state: Any, grads: Any) -> Any:
    updates, opt_state = tx.update(grads, state[1], state[0])
    return optax.apply_updates(state[0], updates), opt_state


def optax_step(tx: Any, loss: Callable[..., jax.Array], state: Any, ids: jax.Array) -> Any:
    value, grads = jax.value_and_grad(loss)(state[0], ids)
    return updated(tx, state, grads), value


def start(tx: Any = ADAM, shape: tuple[int, ...] = ()) -> Any:
    params = {"embed": table(*shape), "w": jnp.ones(WIDTH)}
    return params, tx.init(params)


def chain(
    tx: Any = ADAM, loss: Callable[..., jax.Array] = PLAIN, shape: tuple[int, ...] = ()
) -> Kind:
    return looping(functools.partial(optax_step, tx, loss), lambda: start(tx, shape))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = nn.BatchNorm(False)(nn.Embed(ROWS, WIDTH)(ids))
        return jnp.sin(nn.Dropout(0.1, deterministic=False)(x)).mean()


def linen_step(both: Any, ids: jax.Array) -> Any:
    state, statistics = both

    def loss(params: Any) -> Any:
        rngs = {"dropout": jax.random.key(state.step)}
        return state.apply_fn(
            {"params": params, **statistics}, ids, rngs=rngs, mutable="batch_stats"
        )

    (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
    return (state.apply_gradients(grads=grads), statistics), value


def linen_start() -> Any:
    variables = dict(LinenNet().init(jax.random.key(0), BATCHES[0]))
    return TrainState.create(
        apply_fn=LinenNet().apply, params=variables.pop("params"), tx=ADAM
    ), variables


def nnx_objects() -> tuple[Any, Any]:
    model = nnx.Embed(ROWS, WIDTH, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)


def nnx_step(objects: tuple[Any, Any], ids: jax.Array) -> jax.Array:
    model, optimizer = objects
    value, grads = nnx.value_and_grad(lambda m: jnp.sin(m(ids)).mean())(model)
    optimizer.update(model, grads)
    return value


def nnx_in_place(jit: Jit) -> Callable[[jax.Array], Any]:
    jitted = jit(nnx_step) if jit is sparse.jit else nnx.jit(nnx_step, donate_argnums=0)
    return functools.partial(jitted, nnx_objects())


def nnx_merged(both: Any, ids: jax.Array) -> Any:
    objects = nnx.merge(*both)
    value = nnx_step(objects, ids)
    return nnx.split(objects), value


def equinox_start() -> Any:
    model = eqx.nn.Embedding(weight=table())
    return model, ADAM.init(model)


def by_hand(state: Any, ids: jax.Array) -> Any:
    embed, momentum, average = state
    momentum = 0.9 * momentum + jax.grad(lambda t: jnp.sin(t[ids]).mean())(embed)
    embed = embed - 0.01 * momentum
    return (embed, momentum, 0.99 * average + 0.01 * embed), None


def with_rate(state: Any, ids: jax.Array) -> Any:
    return optax_step(optax.adam(1e-3 + 1e-9 * ids[0]), PLAIN, state, ids)


def with_norm(state: Any, ids: jax.Array) -> Any:
    grads = jax.grad(PLAIN)(state[0], ids)
    return updated(ADAM, state, grads), optax.tree.norm(grads)


def scaled(both: Any, ids: jax.Array) -> Any:
    state, scale = both
    grads = jax.grad(lambda params: scale * PLAIN(params, ids))(state[0])
    is_finite = jnp.stack([jnp.isfinite(g).all() for g in grads.values()]).all()
    new = updated(ADAM, state, jax.tree.map(lambda g: g / scale, grads))
    return (optax.tree.where(is_finite, new, state), jnp.where(is_finite, scale, scale / 2)), None


def recurrence(embed: jax.Array, ids: jax.Array) -> jax.Array:
    first = jnp.zeros((IDS // 8, WIDTH))
    return lax.scan(lambda h, own: (jnp.tanh(h + embed[own]), None), first, ids.reshape(8, -1))[0]


def microbatches(state: Any, ids: jax.Array) -> Any:
    def add(total: Any, own: jax.Array) -> tuple[Any, None]:
        return optax.tree.add(total, jax.grad(PLAIN)(state[0], own)), None

    total, _ = lax.scan(add, optax.tree.zeros_like(state[0]), ids.reshape(4, -1))
    return updated(ADAM, state, total), None


def several_steps(state: Any, ids: jax.Array) -> Any:
    each = jnp.stack([ids + k for k in range(4)])
    return lax.scan(functools.partial(optax_step, ADAM, PLAIN), state, each)


def with_set(state: Any, ids: jax.Array) -> Any:
    (params, opt_state), value = optax_step(ADAM, PLAIN, state, ids)
    return (params | {"embed": params["embed"].at[ids[:4]].set(0.1)}, opt_state), value


def on_a_mesh() -> Any:
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    specs = jax.tree.map(lambda x: jax.P("x") if x.ndim > 1 else jax.P(), jax.eval_shape(start))
    return jax.device_put(start(), jax.tree.map(lambda x: jax.NamedSharding(mesh, x), specs))


def keras_fit(steps_per_execution: int, jit: Jit) -> Callable[[jax.Array], Any]:
    """A call is an epoch of 256 batches."""
    os.environ["KERAS_BACKEND"] = "jax"
    keras = importlib.import_module("keras")
    layers = (
        keras.Input((), dtype="int32"),
        keras.layers.Embedding(ROWS, WIDTH),
        keras.layers.Dense(1),
    )
    model, ids = keras.Sequential(layers), np.asarray(BATCHES).ravel()
    model.compile("adam", "mse", steps_per_execution=steps_per_execution)
    if jit is sparse.jit:
        sparse.jit_keras(model)
    return lambda _: model.fit(ids, ids % 2, IDS, verbose=0).history


def many_leaves() -> Any:
    params = {
        "embed": table(100, WIDTH),
        "w": jnp.ones(WIDTH),
        "more": [table(64) for _ in range(50)],
    }
    return params, ADAM.init(params)


SCHEDULE = optax.cosine_decay_schedule(1e-3, 100_000)
KINDS: dict[str, Kind] = {
    "Adam": chain(),
    "Linen, with BatchNorm and dropout": looping(linen_step, linen_start),
    "NNX objects": nnx_in_place,
    "NNX, split and merged": looping(nnx_merged, lambda: nnx.split(nnx_objects())),
    "Equinox under vmap": looping(
        functools.partial(optax_step, ADAM, lambda m, ids: jnp.sin(jax.vmap(m)(ids)).mean()),
        equinox_start,
    ),
    "Clipped, scheduled AdamW": chain(
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(SCHEDULE))
    ),
    "Plain SGD": chain(optax.sgd(0.1)),
    "Lion, replayed": chain(optax.lion(1e-4)),
    "optax.partition": chain(
        optax.partition({"a": optax.adagrad(0.1), "b": ADAM}, {"embed": "a", "w": "b"})
    ),
    "PyTorch's RMSProp": chain(dialects.pytorch.rmsprop(momentum=0.9)),
    "By hand, with a moving average": looping(by_hand, lambda: (table(), table(), table())),
    "A rate that is traced": looping(with_rate, start),
    "A logged gradient norm": looping(with_norm, start),
    "Loss scaling": looping(scaled, lambda: (start(), jnp.float32(1024))),
    "Lookups and slices": chain(loss=loss_of(lambda t, ids: t[ids] + t[ids + 1] + t[:IDS])),
    "A cast and a scale": chain(loss=loss_of(lambda t, ids: (4 * t.astype(jnp.bfloat16))[ids])),
    "remat": chain(loss=jax.checkpoint(PLAIN)),
    "Bags": chain(loss=loss_of(lambda t, ids: t[ids.reshape(-1, 4)].mean(1))),
    "embedding_bag": chain(
        loss=loss_of(lambda t, ids: sparse.embedding_bag(t, ids.reshape(-1, 4)))
    ),
    "gather_rows": chain(loss=loss_of(sparse.gather_rows)),
    "Stacked": chain(
        loss=loss_of(lambda t, ids: t[jnp.arange(4), ids.reshape(-1, 4) // 4]),
        shape=(4, ROWS // 4, WIDTH),
    ),
    "A recurrence": chain(loss=loss_of(recurrence)),
    "Microbatches in a scan": looping(microbatches, start),
    "Four steps in a scan": looping(several_steps, start),
    "Rows that are set": looping(with_set, start),
    "No gain: tied weights": chain(
        loss=loss_of(lambda t, ids: t[ids] @ t.T @ t), shape=(2_000, WIDTH)
    ),
    "No gain: 150 small leaves": looping(functools.partial(optax_step, ADAM, PLAIN), many_leaves),
    "No gain: a short table": chain(shape=(2_000, WIDTH)),
}
if jax.device_count() > 1:
    KINDS["Divided by row"] = looping(functools.partial(optax_step, ADAM, PLAIN), on_a_mesh)
if importlib.util.find_spec("keras"):
    KINDS["Keras's fit"] = functools.partial(keras_fit, 1)
    KINDS["Keras's fit, 8 steps a call"] = functools.partial(keras_fit, 8)


def take_turn(advance: Callable[[jax.Array], Any], batches: Any, seconds: float) -> float:
    """The mean time of a step, in ms."""
    started, count = time.perf_counter(), 0
    while time.perf_counter() < started + seconds:
        jax.block_until_ready(advance(next(batches)))
        count += 1
    return 1e3 * (time.perf_counter() - started) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="parts of their names; default: all")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each side")
    args = parser.parse_args()
    print("| Step | `sparse.jit`, ms | `jax.jit`, ms | Speed-up |\n|---|--:|--:|--:|")
    for name, kind in KINDS.items():
        if args.kinds and not any(part in name for part in args.kinds):
            continue
        donating = functools.partial(jax.jit, donate_argnums=0)
        # Where no table gains, both sides run the same program.
        ours = functools.partial(sparse.jit, donate_argnums=0) if "No gain" in name else sparse.jit
        sides = [(kind(jit), itertools.cycle([*BATCHES])) for jit in (ours, donating)]
        for (advance, batches), steps in zip(sides, (1 if "Keras" in name else 300, 3)):
            for _ in range(steps):  # Gaps grow to their steady length.
                jax.block_until_ready(advance(next(batches)))
        turns = np.array([[take_turn(*side, 0.2) for side in sides] for _ in range(args.rounds)])
        mine, theirs = np.median(turns, axis=0)
        ratio = np.median(turns[:, 1] / turns[:, 0])
        print(f"| {name} | {mine:.3g} | {theirs:.3g} | {ratio:.3g} |", flush=True)


if __name__ == "__main__":
    main()
