"""Generated kernels give what the XLA path gives, and are used wherever they can serve."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    KINDS,
    OTHER_RULES,
    assert_close,
    assert_paths_agree,
    kernels_in,
    make,
    normal,
    on_each_path,
)

import optim_rules as rules
from optim_rules import sparse
from optim_rules._backends.cpu import compiler, ffi
from optim_rules._rows.ids import group
from optim_rules.sparse import RowSparse

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="kernels are for CPUs")
TOLERANCE = dict(float64=1e-11, float32=2e-5, float16=4e-3, bfloat16=3e-2)


def two_steps(tx, summed=True, fused=False):
    def run(table, ids, values):
        def step(carry, entries):
            gradient = RowSparse.from_rows(*entries, len(table), sum_duplicates=summed)
            if fused:
                return rules.apply_gradients(tx, gradient, carry[1], carry[0]), None
            update, state = tx.update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], update), state), update.values

        return jax.lax.scan(step, (table, tx.init(table)), (ids, values))

    return run


def draw(seed, row, dtype="float32", rows=37, entries=90):
    """Ids include duplicates, padding, and strays on both sides."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(-3, rows + 3, (2, entries)).astype("int32")
    ids[:, :2] = -(2**31), 2**31 - 1
    return normal(seed, rows, *row, dtype=dtype), ids, normal(1, 2, entries, *row, dtype=dtype)


ROW_SHAPES = [(), (1,), (3,), (16,), (64,), (65,), (2, 5), (128,), (300,)]
LAZY_KINDS = [name for name in KINDS if name not in ("keras.adam", "paddle.sgd")]
LAZY_KINDS += ["keras.adagrad", "caffe2.adam", "caffe2.rowwise_adagrad"]


@pytest.mark.quick("0")
@pytest.mark.parametrize("seed", range(2 * len(LAZY_KINDS)))
def test_random_rules_shapes_and_dtypes(seed):
    name, row = LAZY_KINDS[seed % len(LAZY_KINDS)], ROW_SHAPES[seed * 4 % len(ROW_SHAPES)]
    dtype = list(TOLERANCE)[(seed + seed // 4) % 4]
    with jax.enable_x64(dtype == "float64"):
        run = two_steps(make(name), summed=seed % 3 == 0, fused=seed % 2 == 1)
        assert_paths_agree(run, draw(seed, row, dtype), *[TOLERANCE[dtype]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 5, 64, 100, 200])
@pytest.mark.parametrize("summed", [True, False])
def test_row_wise_slots_at_any_width(width, summed):
    run = two_steps(make("caffe2.rowwise_adagrad"), summed, fused=width > 64)
    assert_paths_agree(run, draw(0, (width,), entries=1500), 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHER_RULES)
def test_other_rules_on_a_wide_row(case):
    name, kwargs = OTHER_RULES[case]
    assert_paths_agree(two_steps(make(name, **kwargs), fused=True), draw(0, (70,)), 1e-4, 1e-4)


def by_element(function):
    return optax.stateless_with_tree_map(lambda g, p: function(g, p).astype(g.dtype))


STOCK = {
    **{name: getattr(optax, name)(0.1) for name in "adamax lion radam rprop yogi adan".split()},
    "powers": by_element(lambda g, p: g**3 + jnp.abs(p) ** 0.3 - (1 + p * p) ** -2),
    "functions": by_element(lambda g, p: jnp.exp(g) * jnp.sin(p) + jnp.log(1 + jax.nn.relu(g))),
    "integers": by_element(lambda g, p: (3 * g).astype("int8") * (p > 0) + jnp.floor(p)),
    "columns": by_element(lambda g, p: g * jnp.arange(7.0)[None]),
    "centred": by_element(lambda g, p: g - g.max(axis=1, keepdims=True)),
    "a cond": optax.conditionally_transform(optax.adam(0.1), lambda step: step > 0),
}


@pytest.mark.quick("integers")
@pytest.mark.parametrize("name", STOCK)
def test_stock_optax_gets_a_kernel(name):
    with jax.numpy_dtype_promotion("standard"):
        run = two_steps(sparse.lazy(STOCK[name]), fused=len(name) % 2 == 0)
        assert_paths_agree(run, draw(0, (7,)), 1e-4, 1e-5)


def slope_through(function):
    run = two_steps(sparse.lazy(by_element(lambda g, p: function(g))))
    total = lambda values: run(jnp.zeros(3), jnp.array([[1]]), values)[0][0].sum()  # noqa: E731
    return jax.grad(total)(jnp.ones((1, 1))).tolist()


def test_a_custom_derivative_in_a_stock_transformation_is_kept():
    for slope in (3, 5):  # The two have the same values, and must not share a trace.
        rounded = jax.custom_jvp(lambda g: jnp.round(g))
        rounded.defjvp(lambda g, t, slope=slope: (jnp.round(*g), slope * t[0]))
        assert slope_through(rounded) == [[slope]]


def test_a_custom_derivative_that_cannot_be_cut_to_a_row_raises():
    mixing = jax.custom_jvp(lambda g: jnp.round(g))
    mixing.defjvp(lambda g, t: (jnp.round(*g), t[0] - t[0].mean()))
    clipping = jax.custom_vjp(lambda g: jnp.round(g))
    clipping.defvjp(lambda g: (jnp.round(g), None), lambda _, t: (t.clip(-0.5, 0.5),))
    for function in (mixing, clipping):
        with pytest.raises(TypeError, match="custom derivative"):
            slope_through(function)


def test_an_operation_that_the_translator_lacks_takes_the_xla_path():
    run = two_steps(sparse.lazy(by_element(lambda g, p: jax.scipy.special.erf(g))))
    arguments = jnp.zeros(3), jnp.array([[1, 1], [2, -1]]), jnp.full((2, 2), 0.25)
    assert kernels_in(run, *arguments) == {"group_ids", "add_rows"}
    assert_close(run(*arguments)[0][0], np.array([0, 0.5204999, 0.2763264]))


@pytest.mark.quick("float16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_to_16_bits_is_numpys(dtype):
    halves = np.arange(2**16, dtype="uint16").view(jnp.dtype(dtype))
    nudges = np.abs(halves.astype("float32")) * float(jnp.finfo(dtype).eps) / 2
    usable = ~(np.abs(halves.astype("float32")) < 1e-30)  # XLA flushes denormals.
    got = jnp.asarray(halves) + RowSparse.from_rows(np.arange(2**16), nudges, 2**16)
    with np.errstate(all="ignore"):
        expected = (halves.astype("float32") + nudges).astype(halves.dtype)
    np.testing.assert_array_equal(
        np.asarray(got, "float32")[usable], expected.astype("float32")[usable]
    )


@pytest.mark.quick("2")
@pytest.mark.parametrize("seed", range(4))
def test_groups_are_equal_on_each_path(seed):
    rows = [1, 9, 500, 10_000][seed]
    _, ids, _ = draw(seed, (), rows=rows, entries=700)
    kernel, xla, by_id = on_each_path(lambda ids: group([ids], [rows])[0], ids[0])
    assert_close(xla, kernel, 0, 0)
    assert_close((by_id.ids, by_id.first, by_id.size), (xla.ids, xla.first, xla.size), 0, 0)
    assert by_id.rows.tolist() == sorted(xla.rows.tolist())
    assert by_id.order.tolist() == np.argsort(xla.ids, kind="stable").tolist()


def test_where_kernels_run_and_where_they_do_not(monkeypatch):
    run, arguments = two_steps(rules.adam(0.1), fused=True), draw(0, (4,), rows=36)
    tx, dense = rules.adam(0.1), jnp.ones(9)
    fused = lambda p: rules.apply_gradients(tx, p, tx.init(p), p)  # noqa: E731
    assert kernels_in(run, *arguments) == {"group_ids", "step_rows"}
    assert kernels_in(fused, dense) == {"step_elements"}
    assert "optim_rules_" not in jax.export.export(jax.jit(run))(*arguments).mlir_module()
    monkeypatch.setattr(ffi, "version", lambda: (1, 0))
    with pytest.warns(UserWarning, match=r"version \(1, 0\).*slower XLA path"):
        assert not kernels_in(run, *draw(0, (5,), entries=11))
    monkeypatch.undo()
    monkeypatch.setenv("OPTIM_RULES_BACKEND", "xla")
    assert not kernels_in(run, *arguments)
    monkeypatch.setenv("OPTIM_RULES_BACKEND", "fast")
    with pytest.raises(ValueError, match='OPTIM_RULES_BACKEND must be "auto" or "xla"'):
        run(*arguments)


def test_a_later_minor_version_of_the_interface_gets_kernels(monkeypatch):
    monkeypatch.setattr(ffi, "version", lambda: (0, 99))
    assert compiler.is_available()


def test_a_vmap_over_something_else_leaves_a_step_its_kernels():
    run, arguments = two_steps(rules.sgd(0.1), fused=True), draw(0, (4,))
    scaled = jax.vmap(lambda x, *rest: x * run(*rest)[0][0], (0, None, None, None))
    assert "group_ids" in kernels_in(scaled, jnp.ones(2), *arguments)


def test_tables_of_one_width_share_their_kernels():
    run = two_steps(rules.adagrad(0.123))
    kernels_in(run, *draw(0, (6,)))
    compiled = set(compiler._engines)
    assert kernels_in(run, *draw(0, (6,), rows=99, entries=13))
    assert set(compiler._engines) == compiled


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx", [rules.adam(0.1), sparse.lazy(optax.adam(0.1)), rules.dialects.caffe2.sgd(0.1, 0.9)]
)
def test_export_with_a_symbolic_batch_size(tx):
    def step(params, state, ids):
        loss = lambda p: jnp.sin(p["t"][ids]).sum(1).mean()  # noqa: E731
        grads = sparse.grad(loss, "t", sum_duplicates=False)(params)
        return rules.apply_gradients(tx, grads, state, params)

    params, ids = {"t": normal(0, 9, 2)}, jnp.array([[1, 4], [1, 8], [0, 1]])
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), "int32")
    with jax.numpy_dtype_promotion("standard"):
        exported = jax.export.export(jax.jit(step))(params, tx.init(params), batch)
        assert_close(
            exported.call(params, tx.init(params), ids), step(params, tx.init(params), ids)
        )


PROCESS = """
import hashlib, os, sys
if hasattr(os, "sched_setaffinity") and sys.argv[1] == "one":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, optim_rules as rules

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
rng, tx = np.random.default_rng(0), rules.rmsprop(0.1, momentum=0.9)
ids = (5000 ** rng.random(30_000)).astype("int32")
values = (rng.standard_normal((30_000, 24)) * np.logspace(-24, 0, 24)).astype("float32")

def step(table, ids, values):
    gradient = rules.sparse.RowSparse.from_rows(ids, values, 5000)
    return rules.apply_gradients(tx, gradient, tx.init(table), table)

results = jax.tree.leaves(jax.jit(step)(np.ones((5000, 24), "float32"), ids, values))
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in results)).hexdigest(), any(hits))
"""


@pytest.mark.slow
def test_a_new_process_with_one_thread_hits_the_cache_and_gets_the_same_bits(tmp_path):
    env = os.environ | dict(
        JAX_COMPILATION_CACHE_DIR=str(tmp_path),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        PYTHONPATH=str(Path(rules.__file__).parents[1]),
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", PROCESS, cores], env=env, text=True).split()
        for cores in ("all", "one")
    )
    assert first[0] == second[0] and (first[1], second[1]) == ("False", "True")


def test_values_or_slots_of_another_length_raise_before_any_kernel_runs():
    rows = jax.tree.map(lambda x: x.sum(0), RowSparse.from_rows([0, 1, 2], jnp.ones((3, 2)), 5))
    with pytest.raises(ValueError, match=r"3 ids has values of shape \(2,\)"):
        rows.todense()
    trainer = sparse.Trainer(lambda p, row: p["t"][row].sum(), rules.sgd(0.1, 0.9), "t")
    run = trainer.init({"t": jnp.ones((5, 2))})
    state = jax.tree.map(lambda x: x[:3] if x.ndim == 2 else x, run.state)
    with pytest.raises(ValueError, match=r"has shape \(3, 2\)"):
        trainer.flush(run._replace(state=state))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p"])
def test_the_kernels_own_functions_are_numpys(name, dtype):
    sizes = np.geomspace(1e-30, 1e30, 3001)
    x = np.r_[sizes, -sizes, np.linspace(-80, 80, 999), 0, 1, -1, np.inf, -np.inf, np.nan].astype(
        dtype
    )
    tx = sparse.lazy(optax.stateless_with_tree_map(lambda g, _: getattr(jnp, name)(g)))
    with jax.enable_x64(dtype == "float64"), np.errstate(all="ignore"):
        got = tx.update(sparse.RowSparse.from_rows([0], x[None], 1), optax.EmptyState())[0].values[
            0
        ]
        np.testing.assert_allclose(
            got, getattr(np, name)(x), 6 * np.finfo(dtype).eps, np.finfo(dtype).tiny
        )


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_every_rate_has_the_same_kernels(wrap):
    def step(rate):
        tx, table = rules.sgd(rate, rate / 2), jnp.zeros((3, 5))
        gradient = RowSparse.from_rows(jnp.array([1]), jnp.ones((1, 5)), 3)
        return rules.apply_gradients(tx, gradient, tx.init(table), table)[0][1, 0]

    wrap(lambda: step(0.1))()
    kernels = set(compiler._engines)
    for rate in (0.25, 0.3):
        assert_close(wrap(lambda rate=rate: step(rate))(), np.float32(-rate))
    assert set(compiler._engines) == kernels
