"""sparse.grad equals jax.grad, without building the table's gradient."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_costs_rows, densify, normal
from jax import lax

import optim_rules as rules
from optim_rules import sparse

IDS = jnp.array([[3, 1, 3], [-1, 0, 6]])
STRAY = jnp.array([2, 9, 12, -9, -10, -25, 8])


def scanned(t, ids):
    def body(carry, i):
        carry = jnp.tanh(carry + t[i].sum(0))
        return carry, carry * t[i[0]]

    return lax.scan(body, t[0], ids, reverse=True)[1]


def branched(t, ids):
    def one(i):
        return lax.switch(i[0] % 3, [lambda: t[i[1]], lambda: t[i].sum(0), lambda: jnp.ones(4)])

    return lax.map(one, jnp.concatenate([ids, ids + 1]))


LOOKUPS = {
    "index": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, axis=0),
    "twice": lambda t, i: t[i[0]] * t[i[1]],
    "scalar": lambda t, i: t[i[1, 0]] * t[2],
    "slices": lambda t, i: t[1:4] * t[2:8:2] + lax.dynamic_slice_in_dim(t, i[1, 2] + 1, 3),
    "columns": lambda t, i: t[i, 1:3].sum(-1) * t[i, i % 4] * t[5, 2],
    "computed ids": lambda t, i: t[(jnp.argmax(t[i], -1) * 7 + i) % 9],
    "take_along_axis": lambda t, i: jnp.take_along_axis(t, i[0][:, None], axis=0),
    "vmap": lambda t, i: jax.vmap(jax.vmap(lambda k: t[k]))(i),
    "vmapped window": lambda t, i: jax.vmap(lambda k: lax.dynamic_slice_in_dim(t, k, 2))(i[1]),
    "jit": lambda t, i: jax.jit(lambda t, i: jax.jit(lambda: t[i])() * t[0])(t, i),
    "scan": scanned,
    "table in a carry": lambda t, i: lax.fori_loop(
        0, 3, lambda k, c: (c[0], c[1] * c[0][k]), (t, t[0])
    )[1],
    "cond": branched,
    "remat": lambda t, i: (
        jax.checkpoint(lambda t: (jnp.sin(t[i]), t))(t)[1][i]
        * jax.checkpoint(scanned)(t, i)[:, None]
    ),
    "cast": lambda t, i: t.astype(jnp.float16)[i[1]].astype(float),
    "scaled": lambda t, i: (t * 4)[i],
    "custom_jvp": lambda t, i: jax.nn.relu(t)[i],
    "stop_gradient": lambda t, i: t[i] * lax.stop_gradient(t)[i],
    "no ids": lambda t, i: t[i[:0]],
    "unused": lambda t, i: jnp.ones(3),
    "stray index": lambda t, i: t[STRAY],
    "stray scalar": lambda t, i: t[i[0, 0] + 20] * jax.vmap(lambda k: t[k])(STRAY),
    **{
        f"stray {mode}": lambda t, i, mode=mode: t.at[STRAY].get(mode=mode, fill_value=0.5)
        for mode in ("fill", "clip")
    },
    "one stray id": lambda t, i: sum(
        t.at[k].get(mode="fill", fill_value=0.5) for k in (i[0, :1], i[0, :1] + 9)
    ),
    "stray wrap": lambda t, i: jnp.take(t, STRAY, axis=0, mode="wrap"),
    "stray column": lambda t, i: t.at[i, i + 1].get(mode="fill", fill_value=0.5),
}


def loss_of(lookup):
    def loss(params, ids):
        with jax.numpy_rank_promotion("allow"):
            x = lookup(params["t"], ids)
        return jnp.sin(x * params["w"] + jnp.arange(x.size, dtype=float).reshape(x.shape)).sum()

    return loss


def sparse_as_dense(loss, tables, **options):
    return jax.jit(lambda *args: densify(sparse.value_and_grad(loss, tables, **options)(*args)))


@pytest.mark.quick("index", "slices", "computed ids", "stray fill")
@pytest.mark.parametrize("kind", LOOKUPS)
def test_equals_jax_grad_at_the_cost_of_the_rows(kind):
    loss, params = loss_of(LOOKUPS[kind]), {"t": normal(0, 9, 4), "w": normal(1)}
    expected = jax.jit(jax.value_and_grad(loss))(params, IDS)
    atol = 3e-3 if kind == "cast" else 1e-5  # A GPU may skip a rounding to float16.
    assert_close(sparse_as_dense(loss, "t")(params, IDS), expected, atol=atol)

    def step(params, _, ids):
        value, grads = sparse.value_and_grad(loss, "t")(params, ids)
        return rules.apply_updates(params, grads), value

    big = params | {"t": jax.ShapeDtypeStruct((100_003, 4), "float32")}
    assert_costs_rows(step, big, (), IDS, rows=100_003)


def test_a_linear_loss_does_not_copy_the_table():
    def step(params, _, ids):
        loss = lambda p: (p["t"][ids].sum(), p["t"][ids + 1] * 2)  # noqa: E731
        value, grads = sparse.value_and_grad(loss, "t", has_aux=True)(params)
        return rules.apply_updates(params, grads), value

    assert_costs_rows(
        step, {"t": jax.ShapeDtypeStruct((100_003, 4), "float32")}, (), IDS, rows=100_003
    )


@pytest.mark.quick("tables/[*]")
@pytest.mark.parametrize(
    "tables",
    ["tables", "tables/*", ["tables/[ab]*", "*/cube", "tables/one"], lambda path, x: "es/" in path],
)
def test_several_tables_of_any_rank(tables):
    shapes = dict(a=(9, 4), bias=(9,), cube=(9, 2, 2), one=(1, 4))
    params = {"tables": {k: normal(0, *s) for k, s in shapes.items()}, "tables2": normal(1, 4)}

    def loss(p, ids):
        t = p["tables"]
        x = t["a"][ids] @ (p["tables2"] * t["one"].sum(0)) + t["bias"][ids]
        return jnp.sin(x * t["cube"][ids].sum((2, 3))).sum()

    @jax.jit
    def gradient(params):
        grads = sparse.grad(loss, tables)(params, IDS)
        assert all(isinstance(g, sparse.RowSparse) for g in grads["tables"].values())
        assert isinstance(grads["tables2"], jax.Array)
        return densify(grads)

    assert_close(gradient(params), jax.jit(jax.grad(loss))(params, IDS), atol=1e-5)


def test_aux_keywords_and_non_array_leaves():
    params = {"t": jnp.ones(3), "activation": jnp.square, "size": 3, "steps": jnp.arange(2)}

    def loss(p, ids, mode, *, scale):
        assert mode == "train" and p["size"] == 3
        return scale * p["activation"](p["t"][ids]).sum(), {"mode": mode, "table": p["t"]}

    grads, aux = sparse.grad(loss, "t", has_aux=True)(params, np.array([1, 1]), "train", scale=2)
    assert grads.pop("t").todense().tolist() == [0, 8, 0]
    assert grads == dict(activation=None, size=None, steps=None)
    assert aux["mode"] == "train" and aux["table"].tolist() == [1, 1, 1]


def test_python_floats_are_trained_in_a_plain_tree():
    assert (
        sparse.grad(lambda p: p["t"][0] * p["w"], "t")({"t": jnp.full(2, 3.0), "w": 1.0})["w"] == 3
    )


def test_unsummed_entries_come_in_the_order_of_the_lookups():
    def loss(p):
        return p["t"][jnp.array([2, 0, 2])] @ jnp.array([1.0, 2.0, 3.0]) + 4 * p["t"][0]

    rows = sparse.grad(loss, "t", sum_duplicates=False)({"t": jnp.zeros(3)})["t"]
    assert (rows.indices.tolist(), rows.values.tolist()) == ([2, 0, 2, 0], [1, 2, 3, 4])


@pytest.mark.slow
def test_under_vmap_and_grad():
    loss, params = loss_of(LOOKUPS["scan"]), {"t": normal(0, 9, 4), "w": normal(1)}

    def norm(gradient):
        def inner(p, ids):
            return (densify(gradient(p, ids))["t"] ** 2).sum()

        return jax.jit(jax.vmap(jax.grad(inner), (None, 0)))(params, jnp.stack([IDS, IDS[::-1]]))

    assert_close(norm(sparse.grad(loss, "t")), norm(jax.grad(loss)), 1e-4, 1e-5)


MISUSES = {
    "tied": lambda t, i: t[i[0]] @ t.T,
    "l2": lambda t, i: jnp.linalg.norm(t),
    "column": lambda t, i: t[:, 0],
    "other axis": lambda t, i: jnp.take(t, i, axis=1),
    "scanned": lambda t, i: lax.map(jnp.sum, t),
}


@pytest.mark.parametrize("kind", MISUSES)
def test_other_uses_raise_with_the_path_the_line_and_the_way_out(kind):
    line = inspect.getsourcelines(MISUSES[kind])[1]
    jax.jit(MISUSES["l2"])(normal(0, 9, 4), IDS)
    with pytest.raises(ValueError, match=rf"'t' is used .*test_gradients.py:{line} .*leave it out"):
        sparse.grad(loss_of(MISUSES[kind]), "t")({"t": normal(0, 9, 4), "w": 1.0}, IDS)


def test_a_lookup_in_a_while_loop_raises_as_under_jax_grad():
    def loss(params):
        return lax.while_loop(lambda x: x < 0, lambda x: x + params["t"][0], 0.0)

    with pytest.raises(ValueError, match="while_loop"):
        sparse.grad(loss, "t")({"t": jnp.ones(3)})


def test_bad_selectors_and_losses():
    params = {"a": {"embed": jnp.ones(3)}, "w": jnp.ones(())}
    for tables, message in [
        ("embed", r"selects nothing.*\['a/embed', 'w'\]"),
        (["a", "typo"], "'typo' selects nothing"),
        (lambda path, leaf: False, "selects nothing"),
        ("w", "A table needs rows"),
        (None, "must be a path"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            sparse.grad(lambda p: p["w"], tables)(params)
    with pytest.raises(TypeError, match=r"scalar.*has_aux"):
        sparse.grad(lambda p: (p["w"], 1), "a")(params)
    with pytest.raises(TypeError, match="must return a pair"):
        sparse.grad(lambda p: p["w"], "a", has_aux=True)(params)
