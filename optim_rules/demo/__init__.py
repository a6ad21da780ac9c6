"""Learns word vectors by skip-gram, in a table of a million hashed subwords."""

import argparse
import io
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optim_rules as rules
from optim_rules import sparse
from optim_rules.demo._corpus import NEGATIVES, Batch, Corpus, read_text

BUCKETS, WIDTH, BATCH_SIZE = 2**20, 64, 512
# optax and optim_rules take the same arguments.
OPTIMIZERS: dict[str, dict[str, float]] = {
    "rmsprop": dict(learning_rate=1e-3, momentum=0.9),
    "adadelta": dict(learning_rate=3.0),
    "sgd": dict(learning_rate=0.02, momentum=0.9),
    "adagrad": dict(learning_rate=0.1),
    "adam": dict(learning_rate=5e-3),
    "adamw": dict(learning_rate=5e-3),
}
Params = dict[str, jax.Array]


def init_params(buckets: int, words: int) -> Params:
    table = np.random.default_rng(0).random((buckets, WIDTH), np.float32)
    return {"subwords": (jnp.asarray(table) - 0.5) / 4, "contexts": jnp.zeros((words, WIDTH))}


def loss_fn(params: Params, batch: Batch) -> jax.Array:
    """Tells each word's true neighbour from random words. It is ordinary JAX."""
    vectors = params["subwords"][batch.subwords].mean(axis=1)
    logits = jnp.einsum("bd,bcd->bc", vectors, params["contexts"][batch.candidates])
    logits -= jnp.log(NEGATIVES)  # The prior odds, so that any fall in the loss is learning.
    return -jax.nn.log_sigmoid(logits.at[:, 1:].multiply(-1)).sum()


def make_step(tx: optax.GradientTransformation, value_and_grad: Callable[..., Any]) -> Any:
    @jax.jit(donate_argnums=(0, 1))  # Donation lets the rows be updated in place.
    def step(params: Params, state: Any, batch: Batch) -> tuple[Params, Any, jax.Array]:
        loss, grads = value_and_grad(params, batch)
        return *rules.apply_gradients(tx, grads, state, params), loss

    return step


def train(
    params: Params, tx: Any, value_and_grad: Any, corpus: Corpus, steps: int
) -> tuple[Params, float]:
    """Returns the trained parameters and the median time of a step, in ms."""
    step, state = make_step(tx, value_and_grad), tx.init(params)
    rng, times = np.random.default_rng(1), []
    lowered = step.lower(params, state, corpus.batch(rng, BATCH_SIZE))
    if steps >= 10:
        on_kernels = "optim_rules_step_rows" in lowered.as_text()
        print(f"Path: {'generated CPU kernels' if on_kernels else 'XLA'}")
    for i in range(1, steps + 1):
        batch, started = corpus.batch(rng, BATCH_SIZE), time.perf_counter()
        params, state, loss = jax.block_until_ready(step(params, state, batch))
        times.append(time.perf_counter() - started)
        if steps >= 10 and i % (steps // 10) == 0:
            print(f"  step {i:>5}/{steps}  loss {loss / BATCH_SIZE:.3f}", flush=True)
    return params, 1e3 * float(np.median(times[1:]))  # The first step compiles.


def show_neighbours(params: Params, corpus: Corpus) -> None:
    words = corpus.vocabulary[:5000]
    vectors = np.asarray(params["subwords"][corpus.subwords[:5000]]).mean(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for i in range(len(words) // 50, len(words) // 4, len(words) // 25 + 1):
        nearest = [words[j] for j in np.argsort(-vectors @ vectors[i]) if j != i]
        print(f"  {words[i]}: {', '.join(nearest[:6])}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m optim_rules.demo", description=__doc__)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="plain or gzip; default: Python's manual"
    )
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="rmsprop")
    parser.add_argument("--steps", type=int, help="default: by the length of the text, up to 3000")
    args = parser.parse_args(argv)
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be at least 2")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every console can show every script.
    try:
        corpus = Corpus(read_text(args.text), BUCKETS)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"Cannot use {args.text}: {getattr(error, 'strerror', None) or error}.")

    print(f"Device: {jax.devices()[0].device_kind}")
    print(f"Text: {corpus.size:,} words. Table: {BUCKETS:,} x {WIDTH}. Rule: {args.optimizer}.")
    params = init_params(BUCKETS, len(corpus.vocabulary))
    held_out = corpus.batch(np.random.default_rng(2), 8192, held_out=True)
    print(f"Held-out loss before: {loss_fn(params, held_out) / 8192:.3f}")

    # These two lines are all that differs from dense training.
    tx = getattr(rules, args.optimizer)(**OPTIMIZERS[args.optimizer])
    value_and_grad = sparse.value_and_grad(loss_fn, tables=["subwords", "contexts"])
    steps = args.steps or int(np.clip(corpus.size // 120, 20, 3000))
    params, sparse_ms = train(params, tx, value_and_grad, corpus, steps)
    print(f"Held-out loss after: {loss_fn(params, held_out) / 8192:.3f}\nNearest neighbours:")
    show_neighbours(params, corpus)

    tx = getattr(optax, args.optimizer)(**OPTIMIZERS[args.optimizer])
    _, dense_ms = train(params, tx, jax.value_and_grad(loss_fn), corpus, 6)
    ratio = dense_ms / sparse_ms
    print(f"Time a step: {sparse_ms:.2f} ms; dense Optax {dense_ms:.2f} ms ({ratio:.1f}x).")
