"""Several devices and processes give what one device gives."""

import functools
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sharded_training
from helpers import assert_close, densify, normal
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from sharded_training import ROWS, RULES, moves_a_table, train, train_on_mesh

import optim_rules as rules
from optim_rules import sparse
from optim_rules._jax import vary

pytestmark = [
    pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices"),
    pytest.mark.usefixtures("standard_dtypes"),
]
SPECS = {"row": P("x", None), "column": P(None, "x"), "replicated": P()}


@functools.cache
def on_one_device(rule):
    return train(rule)[:2]


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("rule", "layout"),
    [
        *((rule, "row") for rule in RULES),
        ("lazy", "column"),
        ("lazy", "replicated"),
        ("in turn", "column"),
        ("exact momentum", "replicated"),
    ],
)
def test_sharded_tables(rule, layout, axis_type, by_row):
    params, state, hlo = train_on_mesh(rule, SPECS[layout], axis_type)
    assert_close((params, state), on_one_device(rule), 1e-4, 1e-5)
    assert not moves_a_table(hlo)
    if (layout, axis_type) == ("row", AxisType.Explicit) and rule != "dense dialect":
        assert ("optim_rules_step_rows" in hlo) == (jax.default_backend() == "cpu")
    shard = jax.NamedSharding(params["embed"].sharding.mesh, SPECS[layout]).shard_shape((ROWS, 8))
    for x in jax.tree.leaves((params, state)):
        if x.shape[:1] == (ROWS,):
            assert x.sharding.shard_shape(x.shape) == shard[: x.ndim]


def test_slots_follow_their_table_from_init_on():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))
    params = {"t": jax.device_put(jnp.ones((8, 4)), jax.NamedSharding(mesh, P("x")))}
    tx = rules.adagrad(0.1)
    imported = rules.import_slots(tx, params, {"sum_of_squares": {"t": np.ones((8, 4))}}, 3)
    trainer = sparse.Trainer(lambda p, row: p["t"][row].sum(), rules.sgd(0.1, 0.9), "t")
    runs = trainer.init(params), jax.jit(trainer.init)(params)
    for x in jax.tree.leaves([tx.init(params), jax.jit(tx.init)(params), imported, runs]):
        assert not x.ndim or x.sharding.shard_shape(x.shape)[0] == 2


def test_the_check_for_moved_tables_can_fail():
    mesh = jax.make_mesh((4,), ("x",))
    table = jax.device_put(jnp.ones((ROWS, 8)), jax.NamedSharding(mesh, P("x")))
    gather = jax.jit(lambda t: t, out_shardings=jax.NamedSharding(mesh, P()))
    assert moves_a_table(gather.lower(table).compile().as_text())


@pytest.mark.slow
def test_two_processes_on_loopback(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    outputs = [tmp_path / f"{i}.npy" for i in range(2)]
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, sharded_training.__file__, str(port)]
    workers = [
        subprocess.Popen([*command, str(i), path], env=env | {"JAX_PLATFORMS": "cpu"})
        for i, path in enumerate(outputs)
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    expected = on_one_device("exact momentum")[0]["embed"]
    assert_close(np.concatenate([np.load(path) for path in outputs]), expected, 1e-4, 1e-5)


PARAMS = {"t": normal(0, 9, 2), "w": normal(1, 2)}
IDS = jnp.array([[1, 4], [2, 4], [8, 8], [0, 1]])


def loss(params, ids):
    rows = jax.lax.map(lambda i: params["t"][i], ids.ravel()) * params["t"][3][None]
    return jnp.sin(rows @ params["w"]).sum()


def mapped(kind, function):
    """Runs `function(params, ids)` with the ids split four ways, and returns the first result."""
    if kind in ("pmap", "vmap"):
        transform = getattr(jax, kind)(function, axis_name="x", in_axes=(None, 0))
        return jax.tree.map(lambda x: np.asarray(x)[0], transform(PARAMS, IDS))

    def local(params, ids):
        varying = kind == "shard_map, varying"
        return function(
            jax.tree.map(lambda x: vary(x, frozenset("x")), params) if varying else params, ids
        )

    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))
    options = dict(in_specs=(P(), P("x")), out_specs=P(), check_vma=kind != "shard_map, unchecked")
    return jax.jit(jax.shard_map(local, mesh=mesh, **options))(PARAMS, IDS)


LOCAL = ["pmap", "vmap", "shard_map, varying", "shard_map, unchecked"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOCAL)
def test_sum_and_mean_across_devices(kind):
    tx = rules.adagrad(0.1)

    def step(params, ids):
        grads = sparse.grad(loss, "t")(params, ids)
        mean = sparse.pmean(grads, "x")
        return densify((sparse.psum(grads, "x"), tx.update(mean, tx.init(PARAMS))[0]))

    total = jax.grad(loss)(PARAMS, IDS)
    mean = jax.tree.map(lambda g: g / 4, total)
    assert_close(mapped(kind, step), (total, tx.update(mean, tx.init(PARAMS))[0]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOCAL)
def test_a_plain_psum_of_different_rows_raises(kind):
    with pytest.raises(TypeError, match=r"sparse\.psum"):
        mapped(kind, lambda p, ids: densify(jax.lax.psum(sparse.grad(loss, "t")(p, ids), "x")))


@pytest.mark.slow
def test_a_replicated_table_is_summed_as_by_jax_grad():
    def with_gradient(gradient):
        def step(params, ids):
            grads = gradient(params, ids)
            return densify([grads, jax.lax.psum(grads, "x"), sparse.pmean(grads, "x")])

        return mapped("shard_map", step)

    assert_close(with_gradient(sparse.grad(loss, "t")), with_gradient(jax.grad(loss)), atol=1e-5)


@pytest.mark.slow
def test_a_plain_psum_of_a_packed_gradient_is_nan():
    def step(params, ids):
        packed = sparse.pack(sparse.grad(loss, "t")(params, ids))
        return densify(sparse.unpack(jax.lax.psum(packed, "x")))

    assert np.isnan(mapped("vmap", step)["t"]).any()
