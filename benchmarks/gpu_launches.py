"""Compiles AdamW steps for an H100, with no GPU, and counts what they are made of. Nothing is run.

It needs XLA's GPU compiler, about 600 MB, which is best kept in a virtual environment of its own:

    pip install . jax==0.10.2 jax-cuda12-plugin==0.10.2 nvidia-cuda-nvcc-cu12
    JAX_PLATFORMS=cpu python benchmarks/gpu_launches.py
"""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies

from optim_rules import sparse

_H100 = dict(
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    threads_per_warp=32,
    threads_per_block_limit=1024,
    threads_per_core_limit=2048,
    block_dim_limit_x=2**31 - 1,
    block_dim_limit_y=2**16 - 1,
    block_dim_limit_z=2**16 - 1,
    registers_per_block_limit=2**16,
    registers_per_core_limit=2**16,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=227 * 1024,
    shared_memory_per_core=228 * 1024,
    l2_cache_size=50 * 2**20,
    memory_bandwidth=3_352_320_000_000,
    device_memory_size=84_942_979_072,
)
_NO_LAUNCH = "bitcast call conditional constant get-tuple-element opt-barrier parameter tuple while"
_Pooled = list[jax.Array]
# Each table's number of rows and the shape of its ids; their width; a loss of the pooled rows.
_Work = tuple[list[tuple[int, tuple[int, int]]], int, Callable[[_Pooled], Any]]


def each(pooled: _Pooled) -> Any:
    return sum(jnp.sin(x).sum() for x in pooled)


def stacked(pooled: _Pooled) -> Any:
    return jnp.sin(jnp.stack(pooled)).sum()


_EQUAL = [(1_000_000, (2048, 4))] * 26
WORK: dict[str, _Work] = {
    "One table": ([(1_000_000, (8192, 1))], 64, each),
    "26 tables": (_EQUAL, 32, stacked),
    "26 tables, a loss for each": (_EQUAL, 32, each),
    "26 unequal tables": ([(10**5 * k, (2048, 2 + k % 5)) for k in range(1, 27)], 32, stacked),
}


def step_and_arguments(work: _Work, mode: str) -> tuple[Any, Any]:
    tables, width, loss_of = work
    params = {"tables": [jax.ShapeDtypeStruct((n, width), jnp.float32) for n, _ in tables]}
    ids = [jax.ShapeDtypeStruct(shape, jnp.int32) for _, shape in tables]
    tx = optax.adamw(optax.cosine_decay_schedule(1e-3, 10_000))

    def loss_fn(params: Any, ids: Any) -> Any:
        return loss_of([table[own].sum(1) for table, own in zip(params["tables"], ids)])

    def dense_step(run: Any, ids: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(run[0], ids)
        updates, state = tx.update(grads, run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), loss

    if mode in ("dense Optax", "sparse.jit"):
        return dense_step, ((params, jax.eval_shape(tx.init, params)), ids)
    trainer = sparse.Trainer(loss_fn, tx, "tables", exact=mode == "exact")
    return trainer.step, (jax.eval_shape(trainer.init, params), ids)


def counts(compiled: Any) -> list[int]:
    """Launches, with a loop's body counted once; sorts; loops of unknown length; MB of scratch."""
    text = compiled.as_text()
    fused = set(re.findall(r"(?:calls|to_apply)=(%[\w.-]+)", text))
    computations = re.findall(r"^(?:ENTRY )?(\S+) \(.*\{\n((?:  .*\n)+)", text, re.MULTILINE)
    lines = [x for name, body in computations if name not in fused for x in body.splitlines()]
    kinds = [re.findall(r" ([a-z][a-z-]*)\(", line)[0] for line in lines]
    return [
        sum(kind not in _NO_LAUNCH.split() for kind in kinds),
        text.count(" sort(") + text.count("DeviceRadixSort"),
        sum(kind == "while" and "known_trip_count" not in x for kind, x in zip(kinds, lines)),
        round(compiled.memory_analysis().temp_size_in_bytes / 1e6),
    ]


def main() -> None:
    facts = " ".join(f"{name}: {value}" for name, value in _H100.items())
    card = f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {facts} }}"
    card += ' platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
    topology = topologies.get_topology_desc(platform="cuda", target_config=card, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])

    print(f"JAX {jax.__version__}\n")
    print("| Work | Step | Launches | Sorts | Loops of unknown length | Scratch, MB |")
    print("|---|---|--:|--:|--:|--:|")
    for name, work in WORK.items():
        for mode in ("dense Optax", "lazy", "exact", "sparse.jit"):
            step, types = step_and_arguments(work, mode)
            jit: Any = sparse.jit if mode == "sparse.jit" else jax.jit
            compiled = jit(step, in_shardings=sharding, donate_argnums=0).lower(*types).compile()
            cells = " | ".join(f"{x:,}" for x in counts(compiled))
            print(f"| {name if mode == 'dense Optax' else ''} | {mode} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
