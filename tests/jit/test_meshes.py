"""`sparse.jit` on tables that lie on several devices."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close
from jax import P, lax
from jax.sharding import AxisType
from steps import (
    ADAM,
    CLIPPED,
    MOMENTUM,
    assert_same,
    batches,
    deferred,
    optax_step,
    params,
    run,
    start,
)

from optim_rules import sparse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
on_each_mesh = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def mesh_of(kind):
    return jax.make_mesh((jax.device_count(),), ("x",), (kind,))


def loss(p, ids):
    mesh = jax.typeof(p["embed"]).sharding.mesh
    sharding = jax.NamedSharding(mesh, P("x")) if mesh.explicit_axes else None
    rows = p["embed"].at[ids].get(out_sharding=sharding)
    return jnp.sin(rows * p["w"]).mean()


def placed(mesh, tx=CLIPPED, spec=P("x"), rows=5_000):  # noqa: B008
    shardings = {"embed": jax.NamedSharding(mesh, spec), "w": jax.NamedSharding(mesh, P())}
    return start(tx, jax.device_put(params(rows), shardings))


@pytest.mark.quick("rows-auto")
@on_each_mesh
@pytest.mark.parametrize("spec", [P("x"), P(), P(None, "x")], ids=["rows", "replicated", "columns"])
def test_it_equals_jax_jit_and_keeps_the_shardings(spec, kind):
    with jax.set_mesh(mesh := mesh_of(kind)):
        inputs = [jax.device_put(x, P("x")) for x in batches()]
        _, state = assert_same(optax_step(CLIPPED, loss), lambda: placed(mesh, spec=spec), inputs)
    table = state[0]["embed"]
    assert table.sharding == table.value.sharding
    assert table.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 2)


@pytest.mark.slow
def test_a_table_on_one_device_stays_there_if_it_is_read_under_a_mesh():
    (weights, _), _ = run(sparse.jit(optax_step()), start(), batches(2))
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        divided = jax.device_put(weights["embed"], P("x"))
    assert divided.sharding.spec == P("x") and len(weights["embed"].value.devices()) == 1


@pytest.mark.slow
def test_a_divided_table_may_first_be_read_under_vmap():
    first = placed(mesh_of(AxisType.Auto))
    ours, dense = (
        run(jit(optax_step(CLIPPED)), first, batches(2))[0] for jit in (sparse.jit, jax.jit)
    )
    assert ours[0]["embed"].is_unread
    assert_close(*(jax.vmap(jnp.sum)(x[0]["embed"]) for x in (ours, dense)), 1e-5, 1e-6)


def microbatches(state, ids):
    def add(total, own):
        return optax.tree.add(total, jax.grad(loss)(state[0], own)), None

    total, _ = lax.scan(add, optax.tree.zeros_like(state[0]), jnp.stack([ids, ids + 1]))
    updates, opt_state = CLIPPED.update(total, state[1])
    return (optax.apply_updates(state[0], updates), opt_state), None


def bags(p, ids):
    return jnp.sin(
        sparse.embedding_bag(p["embed"], ids[:, None] + jnp.arange(-2, 2), mode="mean")
    ).sum()


def scaled(p, ids):
    return loss(p | {"embed": 2 * p["embed"].astype("float32")}, ids) + loss(p, ids + 1)


def reset(state, ids):
    (p, opt_state), log = optax_step(CLIPPED, loss)(state, ids)
    return (
        p
        | {
            "embed": p["embed"]
            .at[3]
            .set(
                0.0,
                out_sharding=jax.typeof(p["embed"]).sharding
                if jax.typeof(ids).sharding.mesh.explicit_axes
                else None,
            )
        },
        opt_state,
    ), log


STEPS = {
    "adam": (optax_step(ADAM, loss), ADAM),
    "lion": (optax_step(optax.lion(0.01), loss), optax.lion(0.01)),
    "bags": (optax_step(MOMENTUM, bags), MOMENTUM),
    "scaled": (optax_step(MOMENTUM, scaled), MOMENTUM),
    "reset": (reset, CLIPPED),
    "microbatches": (microbatches, CLIPPED),
    "steps": (
        lambda s, ids: lax.scan(optax_step(CLIPPED, loss), s, jnp.stack([ids, ids + 1])),
        CLIPPED,
    ),
}


@pytest.mark.slow
@on_each_mesh
@pytest.mark.parametrize("name", STEPS)
def test_other_steps(name, kind):
    step, tx = STEPS[name]
    with jax.set_mesh(mesh := mesh_of(kind)):
        inputs = [jax.device_put(x, P("x")) for x in batches()]
        assert_same(step, lambda: placed(mesh, tx), inputs, tolerance=1e-6)


@pytest.mark.quick("adam-True-explicit")
@on_each_mesh
@pytest.mark.parametrize("is_in_force", [True, False])
@pytest.mark.parametrize("name", ["adam", "steps"])
def test_a_mesh_of_one_device(name, is_in_force, kind):
    mesh = jax.make_mesh((1,), ("x",), (kind,))
    inputs = [jax.device_put(x, jax.NamedSharding(mesh, P("x"))) for x in batches()]
    step, tx = STEPS[name]
    with jax.set_mesh(mesh) if is_in_force else contextlib.nullcontext():
        assert_same(step, lambda: placed(mesh, tx), inputs, tolerance=1e-6)


@pytest.mark.slow
def test_a_table_that_is_only_passed_through_gets_its_out_sharding():
    wanted = jax.NamedSharding(mesh_of(AxisType.Auto), P("x"))
    state, _ = run(sparse.jit(optax_step()), start(), batches())
    read = sparse.jit(lambda table, ids: (table, table[ids]), out_shardings=wanted)
    table, _ = read(state[0]["embed"], batches()[0])
    assert table.sharding == wanted
    assert_close(table, run(jax.jit(optax_step()), start(), batches())[0][0]["embed"], 1e-8, 1e-8)


@pytest.mark.slow
def test_shardings_as_arguments_with_no_mesh_in_force():
    mesh = mesh_of(AxisType.Auto)
    shardings = jax.tree.map(
        lambda x: jax.NamedSharding(mesh, P("x") if x.ndim > 1 else P()), start()
    )
    options = dict(
        in_shardings=(shardings, jax.NamedSharding(mesh, P("x"))), out_shardings=(shardings, None)
    )
    step = optax_step(MOMENTUM, loss)
    state, _ = run(sparse.jit(step, **options), start(), batches())
    assert deferred(state)
    assert_close(state, run(jax.jit(step), start(), batches())[0], 1e-8, 1e-8)
    assert jax.tree.map(lambda x: x.sharding, state) == shardings


@pytest.mark.slow
@on_each_mesh
def test_rows_go_through_the_exchange(kind):
    with jax.set_mesh(mesh := mesh_of(kind)):
        state, ids = placed(mesh, rows=400_000), jax.device_put(batches(1, 64)[0], P("x"))
        compiled = sparse.jit(optax_step(CLIPPED, loss)).lower(state, ids).compile()
    assert "all-to-all" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000
    assert not re.search(r"\[100000[,\]]\S* copy\(", compiled.as_text())


@pytest.mark.slow
def test_two_processes_of_which_one_keeps_old_states():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    }
    processes = [
        subprocess.Popen([sys.executable, __file__, address, str(rank)], env=environment)
        for rank in (0, 1)
    ]
    try:
        assert [x.wait(200) for x in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def one_process(address, rank):
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    mesh, step = mesh_of(AxisType.Auto), optax_step(CLIPPED, loss)
    inputs = [jax.device_put(x, jax.NamedSharding(mesh, P("x"))) for x in batches()]
    ours, state, kept = sparse.jit(step), placed(mesh, rows=50_000), []
    for i, ids in enumerate(inputs):
        state, _ = ours(state, ids)
        if i == 2 or rank == 0:
            kept.append((i, state))
    assert "by row" in ours.explain(state, inputs[0])
    for got, count in ((state, len(inputs)), (dict(kept)[2], 3)):
        expected, _ = run(jax.jit(step), placed(mesh, rows=50_000), inputs[:count])
        assert_close(*jax.tree.map(lambda x: x.addressable_data(0), (got, expected)))


if __name__ == "__main__":
    one_process(sys.argv[1], int(sys.argv[2]))
