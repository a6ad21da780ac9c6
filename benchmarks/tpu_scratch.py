"""Compiles sparse steps for a TPU v5e, with no TPU, and reports their scratch memory.

libtpu asks a cloud metadata address unless told not to. So give `jax[tpu]` a virtual environment
of its own, and run this with no network:

    TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost \\
        JAX_PLATFORMS=cpu unshare -n python benchmarks/tpu_scratch.py
"""

import os
import sys
from pathlib import Path
from typing import Any

ROWS, IDS = 1_000_000, 8192


def check_isolation() -> None:
    """Runs before JAX is imported, since that can load libtpu."""
    needed = ["TPU_SKIP_MDS_QUERY", "TPU_ACCELERATOR_TYPE", "TPU_WORKER_HOSTNAMES", "JAX_PLATFORMS"]
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if routes or not all(name in os.environ for name in needed):
        sys.exit(__doc__)


def main() -> None:
    import jax
    import jax.numpy as jnp
    import optax
    from jax.experimental import topologies

    import optim_rules as rules
    from optim_rules import sparse

    device = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "x"), jax.P())
    optimizers = dict(
        dense=optax.rmsprop(0.01, momentum=0.9),
        lazy=rules.rmsprop(0.01, momentum=0.9),
        exact=optax.adam(0.01),
    )

    def scratch_mb(mode: str, width: int, stored_width: int) -> str:
        tx = optimizers[mode]

        def step(params: Any, state: Any, ids: Any) -> Any:
            def loss(p: Any) -> Any:
                return jnp.sin(p["t"][ids][..., :width]).sum()

            gradient = sparse.grad(loss, "t") if mode == "lazy" else jax.grad(loss)
            updates, state = tx.update(gradient(params), state, params)
            return optax.apply_updates(params, updates), state

        params = {"t": jax.ShapeDtypeStruct((ROWS, stored_width), jnp.float32)}
        inputs = params, jax.eval_shape(tx.init, params), jax.ShapeDtypeStruct((IDS,), jnp.int32)
        jit: Any = sparse.jit if mode == "exact" else jax.jit
        compiled = jit(step, in_shardings=sharding, donate_argnums=(0, 1)).lower(*inputs).compile()
        return f"{compiled.memory_analysis().temp_size_in_bytes / 1e6:,.1f}"

    print(f"Scratch in MB, JAX {jax.__version__}\n")
    print("| Width | Dense Optax | Lazy | Lazy, padded | Exact Adam, padded |\n" + "|--:" * 5 + "|")
    for width in (16, 32, 64, 128, 300):
        padded = -(-width // 128) * 128
        columns = ("dense", width), ("lazy", width), ("lazy", padded), ("exact", padded)
        print(
            f"| {width} | {' | '.join(scratch_mb(m, width, w) for m, w in columns)} |", flush=True
        )


if __name__ == "__main__":
    check_isolation()
    main()
