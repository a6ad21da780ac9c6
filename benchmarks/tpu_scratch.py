"""Compiles sparse steps for a TPU v5e, with no TPU, and reports their scratch memory.

libtpu asks a cloud metadata address unless told not to. So give `jax[tpu]` a virtual environment
of its own, and run this with no network:

    TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost \\
        JAX_PLATFORMS=cpu unshare -n python benchmarks/tpu_scratch.py
"""

import os
import sys
from pathlib import Path

ROWS, IDS = 1_000_000, 8192


def check_isolation():
    """Runs before JAX is imported, since that can load libtpu."""
    needed = ["TPU_SKIP_MDS_QUERY", "TPU_ACCELERATOR_TYPE", "TPU_WORKER_HOSTNAMES", "JAX_PLATFORMS"]
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if routes or not all(name in os.environ for name in needed):
        sys.exit(__doc__)


def main():
    import jax
    import jax.numpy as jnp
    import optax
    from jax.experimental import topologies
    from jax.experimental.layout import Format, Layout

    import optim_rules as rules
    from optim_rules import sparse

    device = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    sharding = jax.sharding.SingleDeviceSharding(device)
    row_major = Format(Layout((0, 1)), sharding)

    def scratch_mb(mode, width, table_format):
        exact = sparse.exact(rules.adam(0.01), "t")
        tx = dict(dense=optax.rmsprop, lazy=rules.rmsprop).get(mode, lambda *_, **__: exact)(
            0.01, momentum=0.9
        )

        def step(params, state, ids):
            def loss(p):
                return jnp.sin(p["t"][ids]).sum()

            read = sparse.catch_up(tx, state) if mode == "exact" else None
            grads = (jax.grad(loss) if mode == "dense" else sparse.grad(loss, "t", read=read))(
                params
            )
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        params = {"t": jax.ShapeDtypeStruct((ROWS, width), jnp.float32)}
        run = params, jax.eval_shape(tx.init, params)
        formats = jax.tree.map(lambda x: table_format if x.ndim == 2 else sharding, run)
        step = jax.jit(
            step, in_shardings=(*formats, sharding), out_shardings=formats, donate_argnums=(0, 1)
        )
        memory = (
            step.lower(*run, jax.ShapeDtypeStruct((IDS,), jnp.int32)).compile().memory_analysis()
        )
        return f"{memory.temp_size_in_bytes / 1e6:,.1f}"

    print(f"Scratch in MB, JAX {jax.__version__}\n")
    print(
        "| Width | Dense Optax | Lazy | Lazy, row-major | Exact Adam, row-major |\n"
        + "|--:" * 5
        + "|"
    )
    for width in (32, 64, 128, 300):
        columns = ("dense", sharding), ("lazy", sharding), ("lazy", row_major), ("exact", row_major)
        print(
            f"| {width} | {' | '.join(scratch_mb(m, width, f) for m, f in columns)} |", flush=True
        )


if __name__ == "__main__":
    check_isolation()
    main()
