"""Pooled lookups and padding, against plain JAX on dense gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_costs_rows, densify, kernels_in, normal

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import pytorch

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS = jnp.array([[3, 1, 3, 8], [-1, 0, -1, 6], [-1, -1, -1, -1]])
FLAT, OFFSETS = IDS.ravel()[:8], np.array([0, 4, 8])


def by_hand(table, weights, mode):
    bags = []
    for ids, factors in zip(IDS.tolist(), weights):
        rows = [table[i] * w for i, w in zip(ids, factors) if i >= 0] or [0 * table[0]]
        bags.append(getattr(jnp.stack(rows), mode)(0))
    return jnp.stack(bags)


def scored(pooled):
    return jnp.sin(pooled + jnp.arange(pooled.size).reshape(pooled.shape)).sum()


def sparsely(loss, tables="t"):
    return jax.jit(lambda *args: densify(sparse.value_and_grad(loss, tables)(*args)))


@pytest.mark.quick("kernels-False-True-row0-sum")
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("ragged", "weighted", "row"), [(False, True, (5,)), (True, True, (70,)), (False, False, ())]
)
def test_embedding_bag_and_its_gradients(mode, ragged, weighted, row, backend):
    params = {"t": normal(0, 9, *row), "w": normal(1, 3, 4) if weighted else jnp.ones((3, 4))}

    def loss(p, offsets):
        weights = jnp.where(IDS < 0, jnp.nan, p["w"])
        ids, weights = (FLAT, weights.ravel()[:8]) if ragged else (IDS, weights)
        options = dict(weights=weights if weighted else None, offsets=offsets if ragged else None)
        return scored(sparse.embedding_bag(p["t"], ids, mode=mode, **options))

    expected = jax.jit(jax.value_and_grad(lambda p: scored(by_hand(p["t"], p["w"], mode))))(params)
    expected[1]["w"] *= weighted
    assert_close(sparsely(loss)(params, OFFSETS), expected, atol=1e-5)
    assert_close(jax.jit(jax.value_and_grad(loss))(params, OFFSETS), expected, atol=1e-5)


POOLED = {
    "sum": lambda t, i, w: t[i].sum(1),
    "mean of take": lambda t, i, w: jnp.take(t, i, axis=0).mean(-2),
    "first axis": lambda t, i, w: t[i].sum(0),
    "weights": lambda t, i, w: (w[..., None] * t[i] * (i >= 0)[..., None] * 2).mean(1),
    "einsum": lambda t, i, w: jnp.einsum("lb,bld->bd", w.T, t[i]),
    "matmul": lambda t, i, w: w[0] @ t[i],
    "reshaped": lambda t, i, w: t[i.ravel()].reshape(*i.shape, -1).sum(1),
    "vmap": lambda t, i, w: jax.vmap(lambda i, w: (t[i] * w[:, None]).sum(0))(i, w),
    "filled": lambda t, i, w: (t.at[i + 4].get(mode="fill", fill_value=2) * w[..., None]).sum(1),
    "clamped": lambda t, i, w: t[i * 4].sum(1),
    "twice, and plainly": lambda t, i, w: t[i].sum(1) * t[i[:, 0]] + t[i // 2].mean(1),
    "scan": lambda t, i, w: jax.lax.map(lambda i: jnp.cos(i) @ t[i], i),
    "scan of bags": lambda t, i, w: jax.lax.map(
        lambda x: sparse.embedding_bag(t, x[0], weights=x[1]), (i, w)
    ),
    "scan of max": lambda t, i, w: jax.lax.map(lambda i: sparse.embedding_bag(t, i, mode="max"), i),
    "cond": lambda t, i, w: jax.lax.cond(
        w[0, 0] > 0, lambda: t[i].sum(1), lambda: t[i + 1].mean(1)
    ),
    "bag": lambda t, i, w: sparse.embedding_bag(t, i, weights=w, mode="mean"),
    "max bag": lambda t, i, w: sparse.embedding_bag(t, i, mode="max"),
}
NOT_POOLED = {
    # The loop keeps its rows for the gradient of the weights.
    "weights in a scan": lambda t, i, w: jax.lax.map(lambda x: x[1] @ t[x[0]], (i, w)),
    "weights in a cond": lambda t, i, w: jax.lax.cond(
        w[0, 0] > 0, lambda: w[0] @ t[i], lambda: t[i[:, 0]]
    ),
    "used twice": lambda t, i, w: (lambda rows: rows.sum(1) * rows[:, 0])(t[i]),
    "weights by column": lambda t, i, w: (t[i] * w[..., None] * jnp.arange(t.shape[1])).sum(1),
    "product of rows": lambda t, i, w: (t[i] * t[i // 2]).sum(1),
    "over the width": lambda t, i, w: (t[i] * w[..., None]).sum((1, 2)),
    "vmapped bag": lambda t, i, w: jax.vmap(lambda i: sparse.embedding_bag(t, i))(i),
}


@pytest.mark.quick("clamped", "cond", "used twice")
@pytest.mark.parametrize("kind", POOLED | NOT_POOLED)
def test_a_model_that_pools_by_itself(kind):
    def loss(p, ids):
        return scored((POOLED | NOT_POOLED)[kind](p["t"], ids, p["w"]))

    params = {"t": normal(0, 9, 5), "w": normal(1, 3, 4)}
    assert_close(
        sparsely(loss)(params, IDS), jax.jit(jax.value_and_grad(loss))(params, IDS), atol=1e-5
    )
    tx, shapes = rules.adagrad(0.1), {"t": (100_003, 256), "w": (4, 64)}
    params = {k: jax.ShapeDtypeStruct(shape, "float32") for k, shape in shapes.items()}
    ids = jnp.zeros((64, 4) if kind == "first axis" else (4, 64), int)

    def step(params, state, ids):
        return rules.apply_gradients(tx, sparse.grad(loss, "t")(params, ids), state, params)

    # An array with a row for each id has 2**18 bytes.
    scratch = 2**16 if kind in POOLED and jax.default_backend() == "cpu" else 2**21
    assert_costs_rows(
        step, params, jax.eval_shape(tx.init, params), ids, rows=100_003, scratch=scratch
    )


def test_a_narrow_table_is_pooled_in_float32():
    table, ids = {"t": jnp.ones((3, 2), "bfloat16")}, jnp.ones((1, 1024), int)
    for pool in (lambda t: t[ids].sum(1), lambda t: sparse.embedding_bag(t, ids)):
        value, grads = sparsely(lambda p, pool=pool: pool(p["t"]).sum())(table)
        assert value == 2048 and grads["t"][1].tolist() == [1024] * 2 and value.dtype == "bfloat16"


@pytest.mark.slow
def test_second_derivatives_through_weighted_pooling():
    def loss(p):
        return scored((p["t"][IDS] * normal(1, 3, 4, 1)).sum(1))

    params = {"t": normal(0, 9, 2)}
    got = jax.jvp(lambda p: densify(sparse.grad(loss, "t")(p)), [params], [params])
    assert_close(got, jax.jvp(jax.grad(loss), [params], [params]), atol=1e-5)


@pytest.mark.quick("xla", "accelerator")
def test_a_maximum_goes_to_the_first_of_equals_and_keeps_nan(backend):
    table = jnp.array([[-1.0, -1.0], [-1.0, jnp.nan]])
    bag = lambda t: sparse.embedding_bag(t, jnp.array([-1, 0, 1]), mode="max")  # noqa: E731
    np.testing.assert_array_equal(bag(table), [-1, np.nan])
    assert sparsely(lambda p: bag(p["t"])[0])({"t": table})[1]["t"].tolist() == [[1, 0], [0, 0]]


PADDED = {
    "gather_rows": lambda t, i: sparse.gather_rows(t, i),
    "gather_rows, padding_idx": lambda t, i: sparse.gather_rows(
        t, jnp.where(i < 0, 2, 0), padding_idx=2
    ),
    **{
        mode: lambda t, i, mode=mode: sparse.embedding_bag(t, i, mode=mode)
        for mode in ("sum", "mean", "max")
    },
    "padding_idx": lambda t, i: sparse.embedding_bag(t, jnp.where(i < 0, 2, 0), padding_idx=-1),
}


@pytest.mark.quick("mean", "padding_idx")
@pytest.mark.parametrize("kind", PADDED)
def test_padding_lists_no_row(kind):
    tx, params = pytorch.sparse_adam(lr=1), {"t": jnp.zeros(3)}
    state = tx.init(params)
    for lookup, ids in ((sparse.gather_rows, [2, -1]), (PADDED[kind], [0, -1])):
        grads = sparse.grad(lambda p, f, i: f(p["t"], i).sum(), "t")(params, lookup, jnp.array(ids))
        params, state = rules.apply_gradients(tx, grads, state, params)
    assert params["t"][2] == pytest.approx(-1) and params["t"][0] < 0


@pytest.mark.quick("kernels-*")
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_an_id_past_the_end_makes_only_its_bag_nan(backend, mode):
    ids, expected = jnp.array([[0, 10], [1, -1], [3, 2], [-2, 0]]), [np.nan, 2, 3, np.nan]
    bag = jax.jit(
        lambda ids, **more: sparse.embedding_bag(jnp.arange(1.0, 4), ids, mode=mode, **more)
    )
    np.testing.assert_array_equal(bag(ids), expected)
    np.testing.assert_array_equal(bag(ids.ravel(), offsets=jnp.arange(0, 8, 2)), expected)


def test_stray_ids_and_offsets_under_jit(backend):
    bag = jax.jit(lambda ids, offsets: sparse.embedding_bag(jnp.ones(3), ids, offsets=offsets))
    ids = jnp.array([-(2**31), 1, 2**31 - 1, 4])
    assert np.isnan(bag(ids, jnp.array([0, 2]))).all()
    for offsets in ([0, 2**30], [3, 1], [-(2**30), 1]):
        assert np.isnan(bag(ids, jnp.array(offsets))).all()


def test_no_ids():
    table, none = jnp.ones((3, 2)), jnp.zeros((2, 0), int)
    for mode in ("sum", "mean", "max"):
        assert sparse.embedding_bag(table, none, mode=mode).tolist() == [[0, 0]] * 2
        assert sparse.embedding_bag(table, [], offsets=[0], mode=mode).tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(ids=[[0.0]]), "^ids must have an integer dtype"),
        (dict(ids=[[7]]), "^ids holds 7"),
        (dict(ids=1), "^ids must be"),
        (dict(offsets=[0]), "^ids must be.*offsets"),
        *(
            (dict(ids=[0, 1], offsets=x), "^offsets must start at 0")
            for x in ([0, 2, 1], [1], [0, 3], [])
        ),
        *((dict(ids=[0, 1], offsets=x), "^offsets must be a vector") for x in ([0.0], [[0]])),
        (dict(weights=[1.0, 1.0]), r"^weights must .*\(1, 2\)"),
        (dict(mode="avg"), "^mode must be"),
        (dict(padding_idx=3), "^padding_idx must be"),
        (dict(table=jnp.arange(3)), "^table must"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse.embedding_bag(**dict(table=jnp.ones((3, 2)), ids=[[0, 1]]) | arguments)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="kernels are for CPUs")
def test_lookups_and_bags_run_as_kernels():
    def gradient(params):
        return densify(
            sparse.grad(lambda p: scored(p["t"][IDS].sum(1) * p["t"][IDS[:, 0]]), "t")(params)
        )

    assert {"pool_rows", "map_rows"} <= kernels_in(gradient, {"t": normal(0, 9, 2)})


def test_a_maximum_with_offsets_that_are_constants():
    def loss(params, ids):
        return sparse.embedding_bag(params["t"], ids, offsets=np.array([0, 2, 2]), mode="max").sum()

    gradient = jax.jit(
        lambda ids: sparse.grad(loss, "t")({"t": jnp.arange(4.0)}, ids)["t"].todense()
    )
    assert gradient(jnp.array([1, 0, 2, 3])).tolist() == [0, 1, 0, 1]
