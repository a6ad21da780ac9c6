"""Learns word vectors by skip-gram, in a table of a million hashed subwords."""

import argparse
import functools
import io
import sys
import textwrap
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules import sparse
from optim_rules.demo._corpus import NEGATIVES, Batch, Corpus, read_text

BUCKETS = 2**20
WIDTH = 64
BATCH_SIZE = 512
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


def train(step: Callable[..., Any], run: Any, corpus: Corpus, steps: int) -> tuple[Any, float]:
    """Returns the last run and the median time of a step, in ms."""
    rng = np.random.default_rng(1)
    times = []
    for i in range(1, steps + 1):
        batch = corpus.batch(rng, BATCH_SIZE)
        started = time.perf_counter()
        run, loss = jax.block_until_ready(step(run, batch))
        times.append(time.perf_counter() - started)
        if steps >= 10 and i % (steps // 10) == 0:
            print(f"  step {i:>5}/{steps}  loss {loss / BATCH_SIZE:.3f}", flush=True)
    return run, 1e3 * float(np.median(times[1:]))  # The first step compiles.


def dense_step(tx: optax.GradientTransformation, run: tuple[Params, Any], batch: Batch) -> Any:
    """A plain Optax step. Only the jit around it decides what it costs."""
    params, state = run
    loss, grads = jax.value_and_grad(loss_fn)(params, batch)
    updates, state = tx.update(grads, state, params)
    return (optax.apply_updates(params, updates), state), loss


def learn(
    tx: optax.GradientTransformation, corpus: Corpus, steps: int, example: Batch
) -> tuple[Params, float]:
    """Returns dense training's parameters, and the time of a step."""
    step = sparse.jit(functools.partial(dense_step, tx), donate_argnums=0)
    params = init_params(BUCKETS, len(corpus.vocabulary))
    run = params, tx.init(params)
    print(f"Path:\n{textwrap.indent(step.explain(run, example), '  ')}")
    run, ms = train(step, run, corpus, steps)
    return run[0], ms


def learn_lazily(
    tx: optax.GradientTransformation, corpus: Corpus, steps: int, example: Batch
) -> tuple[Params, float]:
    """Like `learn`, but absent rows stand still, which no dense step says."""
    trainer = sparse.Trainer(loss_fn, tx, tables=["subwords", "contexts"], exact=False)
    run = trainer.init(init_params(BUCKETS, len(corpus.vocabulary)))
    print(f"Path:\n{textwrap.indent(trainer.explain(run, example), '  ')}")
    run, ms = train(trainer.step, run, corpus, steps)
    return trainer.params(run), ms


def time_dense_training(tx: optax.GradientTransformation, params: Params, corpus: Corpus) -> float:
    step = jax.jit(functools.partial(dense_step, tx), donate_argnums=0)
    return train(step, (params, tx.init(params)), corpus, 6)[1]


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
    parser.add_argument("--encoding", default="utf-8", help="that of the text; default: utf-8")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="rmsprop")
    parser.add_argument("--steps", type=int, help="default: by the length of the text, up to 3000")
    parser.add_argument("--lazy", action="store_true", help="leave absent rows alone")
    args = parser.parse_args(argv)
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be at least 2")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every console can show every script.
    try:
        corpus = Corpus(read_text(args.text, args.encoding), BUCKETS)
    except (OSError, EOFError, LookupError, ValueError, zlib.error) as error:
        sys.exit(f"Cannot use {args.text}: {getattr(error, 'strerror', None) or error}.")

    print(f"Device: {jax.devices()[0].device_kind}")
    print(f"Text: {corpus.size:,} words. Table: {BUCKETS:,} x {WIDTH}. Rule: {args.optimizer}.")
    tx = getattr(optax, args.optimizer)(**OPTIMIZERS[args.optimizer])
    rng = np.random.default_rng(2)
    held_out = corpus.batch(rng, 8192, held_out=True)
    evaluate = jax.jit(lambda params: loss_fn(params, held_out) / 8192)
    print(f"Held-out loss before: {evaluate(init_params(BUCKETS, len(corpus.vocabulary))):.3f}")

    steps = args.steps or int(np.clip(corpus.size // 120, 20, 3000))
    learner = learn_lazily if args.lazy else learn
    params, sparse_ms = learner(tx, corpus, steps, corpus.batch(rng, BATCH_SIZE))
    print(f"Held-out loss after: {evaluate(params):.3f}")
    print("Nearest neighbours:")
    show_neighbours(params, corpus)

    dense_ms = time_dense_training(tx, params, corpus)
    ratio = dense_ms / sparse_ms
    print(f"Time a step: {sparse_ms:.2f} ms; dense Optax {dense_ms:.2f} ms ({ratio:.1f}x).")
