"""What a step costs each device as a CPU mesh grows, with the table and the batch growing too.

A device holds 16,384 rows of 64, and 1,024 bags of 4 skewed, shuffled ids. The rule is exact Adam.
Each row of the output comes from new processes, whose virtual devices share the cores.
"""

import argparse
import math
import multiprocessing
import re
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType

from optim_rules import sparse

ROWS, WIDTH, BAGS, BAG, STEPS = 16_384, 64, 1024, 4, 40
BY_ROW = jax.P("x")


def loss_fn(params: Any, ids: jax.Array) -> jax.Array:
    placement = BY_ROW if jax.sharding.get_abstract_mesh().explicit_axes else None
    return jnp.sin(sparse.embedding_bag(params["table"], ids, out_sharding=placement)).mean()


def collective_bytes(hlo: str) -> int:
    """What one device receives, with each loop's body counted once: so, for one round."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    results = "".join(re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", hlo))
    shapes = re.findall(r"\[([\d,]*)\]", results)
    return sum(4 * math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)


def measure(devices: int, kind: str, runs: bool, cluster: Any = None) -> str:
    """`cluster` is an address, the number of processes, and which one this is."""
    jax.config.update("jax_num_cpu_devices", devices // (cluster[1] if cluster else 1))
    if cluster:
        address, count, own = cluster
        jax.distributed.initialize(address, count, own, cluster_detection_method="deactivate")
    jax.set_mesh(mesh := jax.make_mesh((devices,), ("x",), (AxisType[kind],)))
    sharding, rows = jax.NamedSharding(mesh, BY_ROW), ROWS * devices
    trainer, rng = sparse.Trainer(loss_fn, optax.adam(1e-3), "table"), np.random.default_rng(0)
    ranks = (rows ** rng.random((STEPS if runs else 1, BAGS * devices, BAG))).astype(int) - 1
    batches = [
        jax.make_array_from_callback(ids.shape, sharding, ids.__getitem__)
        for ids in rng.permutation(rows).astype(np.int32)[ranks]
    ]
    if runs:
        run = trainer.init({"table": jnp.ones((rows, WIDTH), device=sharding)})
    else:
        table = jax.ShapeDtypeStruct((rows, WIDTH), jnp.float32, sharding=sharding)
        run = jax.eval_shape(trainer.init, {"table": table})
    compiled: Any = jax.jit(trainer.step, donate_argnums=0).lower(run, batches[0]).compile()
    sizes = collective_bytes(compiled.as_text()), compiled.memory_analysis().temp_size_in_bytes
    cells, times = [f"{size / 1e6:.2f}" for size in sizes], []
    for ids in batches if runs else ():
        started = time.process_time()
        run, _ = jax.block_until_ready(trainer.step(run, ids))
        times.append((time.process_time() - started) / jax.local_device_count())
    cells += [f"{1e3 * np.median(times[STEPS // 4 :]):.1f}" if runs else "compiled only"]
    return f"| {devices}{', in two processes' if cluster else ''} | {kind} | {' | '.join(cells)} |"


def in_new_processes(*calls: tuple[Any, ...]) -> str:
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(measure, *call) for call in calls]
        return futures[0].result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="*", default=[2, 4, 8, 16])
    parser.add_argument("--compiled", type=int, nargs="*", default=[64, 256], help="not run")
    args = parser.parse_args()
    print("| Devices | Mesh | Received, MB | Scratch, MB | CPU time, ms |\n|--:|---|--:|--:|--:|")
    for kind in ("Auto", "Explicit"):
        for devices in args.devices:
            print(in_new_processes((devices, kind, True)), flush=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    print(in_new_processes(*((2, "Auto", True, (address, 2, k)) for k in range(2))), flush=True)
    for devices in args.compiled:
        print(in_new_processes((devices, "Explicit", False)), flush=True)


if __name__ == "__main__":
    main()
