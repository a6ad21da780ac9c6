"""What a device sends and stores in an exchange, and where there is none."""

import math
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import assert_close
from jax.sharding import PartitionSpec as P
from on_a_mesh import (
    ADAMW,
    MARKS,
    PARAMS,
    ROWS,
    SKEWED,
    X,
    bag,
    both_meshes,
    make_mesh,
    placed,
    pooled,
    several,
    tables,
)
from test_manual import ROOT, blocks
from training import densely

from optim_rules import sparse

pytestmark = MARKS


def collective_bytes(hlo):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", hlo)
    shapes = re.findall(r"\[([\d,]*)\]", "".join(results))
    return sum(4 * math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)


def lowered(kind, params, loss, ids, tx=ADAMW, devices=4, spec=X):
    axis_types = make_mesh(kind).axis_types
    mesh = jax.make_mesh((devices,), ("x",), axis_types, devices=jax.devices()[:devices])
    with jax.set_mesh(mesh):
        trainer = sparse.Trainer(loss, tx, "t")
        run, ids = trainer.init(placed(mesh, params, spec)), placed(mesh, ids, P("x"))
        return jax.jit(trainer.step, donate_argnums=0).lower(run, ids)


@pytest.mark.slow
def test_a_group_shares_its_exchanges():
    texts = (
        lowered("auto", tables(n), several, SKEWED[0], optax.sgd(1.0)).as_text() for n in (1, 4)
    )
    assert [text.count('"stablehlo.all_to_all"') for text in texts] == [4, 4]


@pytest.mark.slow
@both_meshes
def test_a_devices_traffic_and_scratch_do_not_grow_with_the_mesh(kind):
    def costs(devices):
        params = {"t": np.zeros((30_000 * devices, 16), "float32"), "w": np.ones(16, "float32")}
        ids = np.zeros((256 * devices, 4), "int32")
        loss = lambda p, ids: jnp.sin(bag(p["t"], ids) * p["w"]).mean()  # noqa: E731
        compiled = lowered(kind, params, loss, ids, optax.sgd(1.0, 0.5), devices).compile()
        return collective_bytes(compiled.as_text()), compiled.memory_analysis().temp_size_in_bytes

    two, four = costs(2), costs(4)
    assert four[0] < 1.05 * two[0] < 4 * 1024 * 16 * 4 and four[1] < 1.1 * two[1] < 30_000 * 16 * 4


@pytest.mark.slow
def test_where_the_division_is_not_known_every_device_handles_the_batch():
    trainer, mesh = sparse.Trainer(pooled, ADAMW, "t"), make_mesh("auto")
    run = jax.jit(trainer.init)(placed(mesh, PARAMS, P("x")))
    ids, lines = placed(mesh, SKEWED, P(None, "x")), []

    @jax.jit
    def train(run, ids):
        lines.append(trainer.explain(run, ids[0]))
        return trainer.params(jax.lax.scan(trainer.step, run, ids)[0])

    assert_close(train(run, ids), densely(ADAMW, PARAMS, SKEWED, pooled)[0], 1e-4, 1e-5)
    assert "every device handles the whole batch, since its sharding is not known" in lines[0]


@pytest.mark.quick("auto")
@both_meshes
def test_reading_a_run_sends_no_rows(kind):
    trainer, mesh = sparse.Trainer(pooled, optax.sgd(1.0, 0.5), "t"), make_mesh(kind)
    with jax.set_mesh(mesh):
        run = trainer.init(placed(mesh, PARAMS, P("x")))
        assert all(
            x.sharding.shard_shape(x.shape)[0] == 101
            for x in jax.tree.leaves(run)
            if ROWS in x.shape
        )
        for function in (trainer.params, trainer.opt_state, trainer.flush):
            assert not collective_bytes(jax.jit(function).lower(run).compile().as_text())


@pytest.mark.slow
def test_the_manuals_example_in_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= dict(ADDRESS=address, FOLDER=str(tmp_path / "last"), JAX_PLATFORMS="cpu")
    command = [sys.executable, "-c", blocks(ROOT / "docs/devices.md")[0]]
    options = dict(stdout=subprocess.PIPE, text=True, cwd=ROOT)
    workers = [subprocess.Popen(command, env=env | {"RANK": rank}, **options) for rank in "01"]
    try:
        outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert all("divided by row among 2 devices" in output for output in outputs)

    def loss(params, ids):
        return ((params["embed"][ids].sum(1) - 1) ** 2).mean()

    parts = [np.random.default_rng(rank).zipf(1.5, (20, 256, 4)) % 2**16 for rank in (0, 1)]
    params, tx = {"embed": jnp.zeros((2**16, 32))}, optax.adam(0.01)
    expected = [*densely(tx, params, np.hstack(parts), loss)[:2]]
    with ocp.StandardCheckpointer() as checkpointer:
        assert_close(checkpointer.restore(tmp_path / "last", expected), expected, 1e-3, 1e-5)
