"""Fine-tunes a multilingual MiniLM with one training step, under `jax.jit` and `sparse.jit`.

It downloads the model, about 480 MB, and needs `pip install ".[minilm]"`. The task is to tell which
sentence of Python's manual follows which.
"""

import argparse
import functools
import json
import re
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from optim_rules import demo, sparse

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
Params = dict[str, jax.Array]


def encode(config: Any, params: Params, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """BERT without dropout, and then the mean of each sentence's tokens, at unit length."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_eps"])
        return x * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]

    x = params["embeddings.word_embeddings.weight"][ids]
    x += params["embeddings.position_embeddings.weight"][: ids.shape[1]]
    x = norm("embeddings", x + params["embeddings.token_type_embeddings.weight"][0])
    for layer in (f"encoder.layer.{k}" for k in range(config["num_hidden_layers"])):
        heads = *ids.shape, config["num_attention_heads"], -1
        q, k, v = (
            linear(f"{layer}.attention.self.{name}", x).reshape(heads)
            for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None]).reshape(x.shape)
        x = norm(
            f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", attended)
        )
        hidden = jax.nn.gelu(linear(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", hidden))
    pooled = (x * mask[..., None]).sum(1)
    return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True)


def pair_loss(config: Any, params: Params, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Each sentence of the first half must pick its own from the second."""
    first, second = jnp.split(encode(config, params, *batch), 2)
    logits = 20 * first @ second.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(first))).mean()


def batches(model: str, count: int, pairs: int, length: int) -> list[tuple[np.ndarray, np.ndarray]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.padding = None
    sentences = re.findall(r"[A-Z][^.]{30,}\.", " ".join(demo.read_text(None).split()))
    ids = np.full((len(sentences), length), -1)
    for row, encoded in zip(ids, tokenizer.compile().encode_batch(sentences)):
        row[: len(encoded.ids)] = encoded.ids[:length]
    ids, mask = np.maximum(ids, 0), ids >= 0
    starts = np.random.default_rng(0).permutation(len(ids) - 1)[: count * pairs].reshape(count, -1)
    return [(ids[np.r_[x, x + 1]], mask[np.r_[x, x + 1]]) for x in starts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--pairs", type=int, default=4, help="pairs of sentences in a batch")
    parser.add_argument("--length", type=int, default=32, help="tokens in a sentence")
    args = parser.parse_args()
    config = json.loads(Path(hf_hub_download(args.model, "config.json")).read_bytes())
    saved = load_file(hf_hub_download(args.model, "model.safetensors"))
    params = {k: jnp.array(x) for k, x in saved.items() if k.endswith(("weight", "bias"))}
    data = batches(args.model, args.steps + 50, args.pairs, args.length)
    data, held_out = data[:-50], data[-50:]

    loss_fn = functools.partial(pair_loss, config)
    rate = optax.warmup_cosine_decay_schedule(0, 2e-5, args.steps // 10 + 1, args.steps + 1)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.01))

    def train_step(run: tuple[Params, Any], batch: Any) -> tuple[Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(run[0], batch)
        updates, state = tx.update(grads, run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), loss

    def score(params: Params) -> float:
        return statistics.mean(float(evaluate(params, batch)) for batch in held_out)

    steps: dict[str, Any] = {
        "sparse.jit": sparse.jit(train_step, donate_argnums=0),
        "jax.jit": jax.jit(train_step, donate_argnums=0),
    }
    evaluate = jax.jit(loss_fn)
    print(f"Held-out loss before: {score(params):.4f}")
    runs = {side: (jax.tree.map(jnp.copy, params), tx.init(params)) for side in steps}
    times: dict[str, list[float]] = {side: [] for side in steps}
    for batch in data:  # The sides take turns, so that a busy machine slows both.
        for side, step in steps.items():
            started = time.perf_counter()
            runs[side], _ = jax.block_until_ready(step(runs[side], batch))
            times[side].append(time.perf_counter() - started)

    print(steps["sparse.jit"].explain(runs["sparse.jit"], data[0]))
    results = {side: run[0] for side, run in runs.items()}
    for side, (first, *later) in times.items():
        print(
            f"{side}: first step {first:.1f} s, then {1e3 * statistics.median(later):.0f} ms; "
            f"held-out loss {score(results[side]):.4f}"
        )
    ratio = statistics.median(b / a for a, b in list(zip(*times.values()))[1:])
    gaps = jax.tree.map(lambda a, b: float(jnp.abs(a - b).max()), *results.values())
    table = gaps["embeddings.word_embeddings.weight"]
    largest = max(gaps.values())
    print(f"Speed-up {ratio:.2f}x. The tables differ by {table:.1e}, any weight by {largest:.1e}.")


if __name__ == "__main__":
    main()
