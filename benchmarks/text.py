"""Held-out loss on real text, against steps and seconds, for dense, lazy and exact training.

The model is the demo's. All three modes get the same rate, start and batches.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import optim_rules as rules
from optim_rules import demo, sparse
from optim_rules.demo._corpus import Corpus, read_text

TABLES = ["subwords", "contexts"]
STYLES: dict[str, Any] = dict(
    dense=dict(color="#9aa3ad", linewidth=5),
    lazy=dict(color="#e65100"),
    exact=dict(color="#1565c0", linestyle="--"),
)


def curve(
    mode: str, rule: str, params: Any, batches: Any, held_out: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of (steps, their seconds, held-out loss), and the last parameters."""
    tx = getattr(rules if mode == "lazy" else optax, rule)(**demo.OPTIMIZERS[rule])
    gradient = sparse.grad(demo.loss_fn, TABLES) if mode == "lazy" else jax.grad(demo.loss_fn)
    jit: Any = sparse.jit if mode == "exact" else jax.jit

    def step(params: Any, state: Any, batch: Any) -> Any:
        return rules.apply_gradients(tx, gradient(params, batch), state, params)

    loss = jit(demo.loss_fn)

    def evaluate() -> float:
        return float(loss(params, held_out)) / len(held_out.subwords)

    state = tx.init(params)
    compiled = jit(step, donate_argnums=(0, 1))
    compiled(*jax.tree.map(jnp.copy, (params, state)), batches[0])
    points, seconds = [(0, 0.0, evaluate())], 0.0
    for i, batch in enumerate(batches, 1):
        started = time.perf_counter()
        params, state = jax.block_until_ready(compiled(params, state, batch))
        seconds += time.perf_counter() - started
        if i % (len(batches) // 10) == 0:
            points.append((i, seconds, evaluate()))
    return np.array(points), np.concatenate(jax.tree.leaves(params))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="for instance Debian's gcide.dict.dz")
    parser.add_argument("--chart", type=Path, default="text.png")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--buckets", type=int, default=2**18)
    parser.add_argument("--encoding", default="utf-8")
    args = parser.parse_args()
    corpus, rng = (
        Corpus(read_text(args.text, args.encoding), args.buckets),
        np.random.default_rng(1),
    )
    batches = [corpus.batch(rng, demo.BATCH_SIZE) for _ in range(args.steps)]
    held_out = corpus.batch(rng, 65_536, held_out=True)

    figure, axes = plt.subplots(2, 2, figsize=(8.5, 5.5), sharey=True, layout="constrained")
    print("| Rule | Mode | Held-out loss | Seconds | Max, rms from dense |\n|---|---|--:|--:|--:|")
    for (by_steps, by_time), rule, title in zip(axes, ("sgd", "adam"), ("Momentum", "Adam")):
        last = {}
        for mode, style in STYLES.items():
            params = demo.init_params(args.buckets, len(corpus.vocabulary))
            points, last[mode] = curve(mode, rule, params, batches, held_out)
            (steps, seconds, loss), error = points.T, np.abs(last[mode] - last["dense"])
            errors = f"{error.max():.1e}, {np.sqrt(np.mean(error**2)):.1e}"
            print(
                f"| {title} | {mode} | {loss[-1]:.4f} | {seconds[-1]:.1f} | {errors} |", flush=True
            )
            by_steps.plot(steps, loss, label=mode, **style)
            by_time.semilogx(seconds[1:], loss[1:], **style)
        by_steps.set(title=title, xlabel="steps", ylabel="held-out loss")
        by_time.set(title=title, xlabel="seconds")
    axes[0, 0].legend(frameon=False)
    figure.savefig(args.chart, dpi=110)


if __name__ == "__main__":
    main()
