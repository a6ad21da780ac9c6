"""Benchmark results as console lines, a page of tables, and a chart."""

from pathlib import Path
from typing import Any

TITLES = dict(
    headline="The README's figures",
    sparse="Sparse update",
    train="Lookup, gradient and update",
    exact="Dense training's result at long gaps",
    trainer="The Trainer on small, crowded and narrow tables",
    jit="A dense step under sparse.jit",
    gaps="Against lazy mode, at long gaps",
    patterns="Against our own standard step",
    scaling="Scaling: RMSProp with momentum",
    dense="Dense: one leaf of 16M elements",
    leaves="Dense: 400 leaves of 4,096",
)
PEERS = dict(
    optax="Optax",
    optax_loss="Optax",
    optax_given="Optax, gradient ready",
    optax_scheduled_loss="Optax, cosine schedule",
    tensorflow="TensorFlow",
    pytorch="PyTorch",
    fbgemm="FBGEMM",
    layers_fused="its dense layers alone",
    ours="ours",
    ours_fused="ours",
    in_turn="ours",
    trainer="the Trainer",
    trainer_scheduled="the Trainer",
    trainer_lazy="ours",
    trainer_lazy_scheduled="ours",
)


def number(x: float) -> str:
    return f"{x:.0f}" if x >= 100 else f"{x:.1f}" if x >= 10 else f"{x:.2f}"


def machine_line(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{PEERS.get(k, 'JAX')} {v}" for k, v in machine["versions"].items())
    return f"{machine['device']}; {versions}. Bandwidth: {machine['bytes_per_s'] / 1e9:.0f} GB/s."


def speedup(result: dict[str, Any]) -> str:
    low, middle, high = map(number, result["ratio"])
    return f"{middle}x ({low}-{high})"


def compile_times(result: dict[str, Any]) -> str:
    theirs = result["peer_facts"].get("compile_s")
    return f"{result['facts']['compile_s']:.1f}" + (f" / {theirs:.1f}" if theirs else "")


def console_line(result: dict[str, Any]) -> str:
    return (
        f"  {result['label']:42}{number(result['ms']):>6} ms  {PEERS[result['peer']]:23}"
        f"{number(result['peer_ms']):>6} ms  {speedup(result):20}"
        f"scratch {result['facts']['scratch_mb']:.1f} MB, compile {compile_times(result)} s"
    )


def table(results: Any, machine: dict[str, Any]) -> str:
    lines = [
        "| Work | Against | Ours, ms | Theirs, ms | Speed-up (quartiles) | Ours / floor "
        "| Scratch, MB | Peak, MB | Compile, s |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for r in results:
        floor_ms = 1e3 * (r["bytes_moved"] or 0) / machine["bytes_per_s"]
        peaks = [facts["peak_mb"] for facts in (r["facts"], r["peer_facts"]) if facts]
        cells = [
            r["label"],
            PEERS[r["peer"]],
            number(r["ms"]),
            number(r["peer_ms"]),
            speedup(r),
            f"{r['ms'] / floor_ms:.1f}" if floor_ms else "",
            f"{r['facts']['scratch_mb']:.1f}",
            " / ".join(f"{peak:,.0f}" for peak in peaks),
            compile_times(r),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(path: Any, machine: dict[str, Any], results: Any) -> None:
    import matplotlib.pyplot as plt

    shown = [
        r
        for section in ("sparse", "train")
        for r in results.get(section, ())
        if not r["label"].endswith("uniform") and r["peer"] != "optax_given"
    ]
    figure, axes = plt.subplots(figsize=(8.5, 1.2 + 0.42 * len(shown)), layout="constrained")
    for offset, key, color, name in (
        (-0.2, "peer_ms", "#b0b7bf", "theirs"),
        (0.2, "ms", "#1565c0", "optim_rules"),
    ):
        places = [i + offset for i in range(len(shown))]
        bars = axes.barh(places, [r[key] for r in shown], 0.38, color=color, label=name)
        notes = [f"  ({number(r['ratio'][1])}x)" if key == "ms" else "" for r in shown]
        axes.bar_label(bars, [number(r[key]) + n for r, n in zip(shown, notes)], padding=3, size=8)
    labels = [f"{r['label'].removesuffix(', skewed')}: {PEERS[r['peer']]}" for r in shown]
    axes.set_yticks(range(len(shown)), labels)
    axes.set(xscale="log", xlabel="ms a step (shorter is better)")
    axes.set_xlim(min(r["ms"] for r in shown) / 3, max(r["peer_ms"] for r in shown) * 2)
    axes.set_title(f"A sparse step on {machine['device']}", size=10)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=110)


def write(page: Path, machine: dict[str, Any], results: Any) -> None:
    parts = [
        f"# Results: {machine['device']}, JAX {machine['versions']['jax']}",
        "Written by `benchmarks/run.py`; [Performance](../performance.md) gives the method.",
        machine_line(machine),
    ]
    if "sparse" in results:
        chart(page.with_suffix(".png"), machine, results)
        parts.append(f"![Time a step, ours beside each peer's]({page.with_suffix('.png').name})")
    parts += [f"## {TITLES[name]}\n\n{table(rows, machine)}" for name, rows in results.items()]
    page.write_text("\n\n".join(parts) + "\n")
