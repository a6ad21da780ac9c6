"""Rows go between devices and their owners, and the result is dense training's on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from on_a_mesh import (
    ADAMW,
    MARKS,
    PARAMS,
    RNG,
    ROWS,
    SKEWED,
    X,
    bag,
    both_meshes,
    lookup,
    make_mesh,
    placed,
    pooled,
    several,
    tables,
)
from training import changing, densely

import optim_rules as rules
from optim_rules import sparse

pytestmark = [*MARKS, pytest.mark.usefixtures("short_rounds")]


def check(
    kind,
    tx=ADAMW,
    loss=pooled,
    params=PARAMS,
    batches=SKEWED,
    *,
    shape=(4,),
    spec=X,
    batch=X,
    has_kernel=True,
    **options,
):
    """Trains on a mesh, and compares. Returns the Trainer, the run and the explanation."""
    expected, mesh = densely(tx, params, batches, loss), make_mesh(kind, shape)
    trainer = sparse.Trainer(loss, tx, **options)
    with jax.set_mesh(mesh):
        batches = [jax.device_put(x, NamedSharding(mesh, batch)) for x in batches]
        run = trainer.init(start := placed(mesh, params, spec), batch=batches[0])
        for ids in batches:
            run, _ = trainer.step(run, ids)
        got, explanation = trainer.params(run), trainer.explain(run, batches[0])
        assert_close((got, trainer.opt_state(run)), expected[:2], 1e-4, 1e-5)
        if "average" in options:
            assert_close(trainer.params(run, averaged=True), expected[2], 1e-4, 1e-5)
            score = trainer.apply(loss, run, batches[0], averaged=True)
    if "average" in options:
        assert_close(score, loss(expected[2], np.asarray(batches[0])), 1e-4)
    for x, old in zip(jax.tree.leaves(got["t"]), jax.tree.leaves(start["t"])):
        assert x.sharding.is_equivalent_to(old.sharding, x.ndim)
    assert "whole batch" not in explanation and ("XLA" not in explanation) == has_kernel
    return trainer, run, explanation


def poisoned(params, ids):
    return pooled(params, ids) * jnp.where(ids.sum() % 3 == 0, jnp.nan, 1)


RULES = {
    "adamw": dict(),
    "ours": dict(tx=rules.rmsprop(0.01, momentum=0.9, eps=1e-2)),
    "lazy": dict(tx=rules.adagrad(0.1), exact=False),
    "lazy stock": dict(tx=optax.adagrad(0.1), exact=False),
    "row-wise": dict(tx=rules.dialects.fbgemm.rowwise_adagrad(0.1)),
    "clipped": dict(tx=optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(5.0, 0.9))),
    "skipping": dict(tx=optax.apply_if_finite(ADAMW, 99), loss=poisoned),
    "replay": dict(tx=optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.01, eps=1e-2))),
    "overdue": dict(tx=optax.sgd(changing(0.5), 0.9)),
    "injected": dict(tx=optax.inject_hyperparams(optax.adam)(changing(0.05), eps=1e-2)),
    "average": dict(average=0.9),
    "lazy average": dict(tx=optax.sgd(1.0), average=0.9, exact=False),
    "microbatches": dict(microbatches=2),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kind"),
    [(x, "auto") for x in RULES]
    + [(x, "explicit") for x in ("clipped", "overdue", "microbatches")],
)
def test_each_kind_of_rule(case, kind):
    assert "divided by row among 4 devices" in check(kind, **RULES[case])[2]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "path"), [("auto", "accelerator"), ("explicit", "xla")])
def test_without_kernels(kind, path, monkeypatch):
    monkeypatch.setenv("OPTIM_RULES_BACKEND", path)
    monkeypatch.setattr(sparse.Trainer, "explain", lambda *_: "")
    check(kind, optax.chain(optax.clip_by_global_norm(0.01), ADAMW))


@pytest.mark.slow
def test_no_id_is_dropped():
    """By frequency; one owner; ranges that follow each other; one id; padding alone; strays."""
    ids = np.arange(64 * 3).reshape(64, 3)
    frequent = (ROWS ** RNG.random(ids.shape)).astype(int) - 1
    patterns = frequent, ids % 101 + 101, ids // 2, 0 * ids + 403, 0 * ids - 1, ids * 9 - 99
    check("auto", optax.sgd(9.0, 0.5), batches=np.array(patterns, "int32"))


@pytest.mark.slow
@both_meshes
@pytest.mark.parametrize("size", [1, 7])
def test_a_batch_that_does_not_divide_evenly(size, kind):
    check(kind, optax.sgd(1.0), batches=SKEWED[:, :size], batch=P())


LAYOUTS = {
    "rows and batch apart": dict(spec=P("y")),
    "both axes": dict(spec=P(("x", "y")), batch=P(("x", "y"))),
    "both axes, crossed": dict(spec=P(("y", "x"))),
    "replicated": dict(spec=P(), batch=P(("x", "y"))),
}


@pytest.mark.slow
@both_meshes
@pytest.mark.parametrize("case", LAYOUTS)
def test_a_mesh_of_two_axes(case, kind):
    tx = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(5.0, 0.9))
    explanation = check(kind, tx, shape=(2, 2), **LAYOUTS[case])[2]
    assert ("replicated on 4" in explanation) == (case == "replicated")


def by_scan(table, ids):
    return jax.lax.map(lambda own: lookup(table, own), ids.T).sum(0)


READS = {
    "mean": lambda t, i, w: bag(t, i - 1, mode="mean"),
    "max": lambda t, i, w: bag(t, i - 1, mode="max"),
    "weights": lambda t, i, w: bag(t, i - 1, weights=jnp.cos(i + w)),
    "ragged": lambda t, i, w: bag(t, i[:, 0], offsets=np.array([0, 5, 5, 6]), mode="mean"),
    "twice": lambda t, i, w: lookup(t, i[:, 0]) * lookup(t, i[:, 1] * 3 - 9),
    "frozen": lambda t, i, w: lookup(t, i[:, 0]) * lookup(jax.lax.stop_gradient(t), i[:, 1]),
    "cast": lambda t, i, w: lookup(t.astype("complex64"), i).real,
    "chained": lambda t, i, w: lookup(t, i[:, 1] + (lookup(t, i[:, 0])[:, 0] > 0)),
    "scan": lambda t, i, w: by_scan(t, i),
    "cond": lambda t, i, w: jax.lax.cond(i.sum() % 2, lookup, lambda t, i: lookup(t, i // 2), t, i),
    "remat": lambda t, i, w: jax.checkpoint(lambda t: jnp.tanh(lookup(t, i)))(t),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kind"), [(x, "explicit") for x in READS] + [(x, "auto") for x in ("max", "scan")]
)
def test_each_way_to_read(case, kind):
    def loss(params, ids):
        return jnp.sin(READS[case](params["t"], ids, params["w"]) * params["w"]).mean()

    check(kind, optax.sgd(2.0, 0.5), loss, has_kernel=case != "cast")  # No kernel is complex.


@pytest.mark.slow
@pytest.mark.parametrize("case", ["scan", "cond"])
def test_a_sparse_gradient_through_control_flow_on_an_explicit_mesh(case):
    def loss(params, ids):
        return jnp.sin(jax.jit(READS[case])(params["t"], ids, params["w"]) * params["w"]).mean()

    expected = jax.grad(loss)(PARAMS | {"t": jnp.array(PARAMS["t"])}, SKEWED[0])["t"]
    with jax.set_mesh(mesh := make_mesh("explicit")):
        dense = jax.jit(lambda *x: sparse.grad(loss, "t")(*x)["t"].todense())
        assert_close(dense(placed(mesh, PARAMS, X), jax.device_put(SKEWED[0], X)), expected, 1e-5)


@pytest.mark.slow
@both_meshes
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")])
def test_a_stacked_table(spec, kind):
    def loss(params, ids):
        placement = P("x") if jax.sharding.get_abstract_mesh().explicit_axes else None
        rows = params["t"].at[jnp.arange(3) + 1, ids % 20].get(out_sharding=placement)
        return jnp.sin(rows * params["w"]).mean()

    params = PARAMS | {"t": RNG.standard_normal((4, 20, 3), "float32")}
    check(
        kind,
        optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(2.0, 0.5)),
        loss,
        params,
        spec=spec,
    )


@pytest.mark.slow
@both_meshes
def test_a_group_of_unequal_tables(kind):
    assert "group of 3" in check(kind, ADAMW, several, tables(3))[2]


@pytest.mark.slow
@both_meshes
def test_in_a_scan_of_the_users_own_and_bit_for_bit(kind):
    trainer, mesh = sparse.Trainer(pooled, ADAMW, "t"), make_mesh(kind)
    with jax.set_mesh(mesh):
        run, ids = trainer.init(placed(mesh, PARAMS, P("x"))), placed(mesh, SKEWED, P(None, "x"))
        train = jax.jit(lambda run, ids: trainer.params(jax.lax.scan(trainer.step, run, ids)[0]))
        assert "all_to_all" in train.lower(run, ids).as_text()
        first, second = train(run, ids), train(run, ids)
    assert_close(first, second, 0, 0)
    assert_close(first, densely(ADAMW, PARAMS, SKEWED, pooled)[0], 1e-4, 1e-5)


@pytest.mark.slow
@both_meshes
def test_a_table_of_scalars(kind):
    def loss(params, ids):
        return jnp.sin(lookup(params["t"], ids) * params["w"]).mean()

    check(kind, optax.sgd(2.0, 0.5), loss, PARAMS | {"t": PARAMS["t"][:, 0]})


def own_step(tx, fused, params, state, ids):
    grads = sparse.grad(pooled, "t")(params, ids)
    if fused:
        return rules.apply_gradients(tx, grads, state, params), None
    updates, state = tx.update(grads, state, params)
    return (optax.apply_updates(params, updates), state), updates["t"].values.sum()


@pytest.mark.slow
@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_loop_of_the_users_own_on_an_explicit_mesh(fused, stock):
    tx = (optax if stock else rules).rmsprop(0.01, momentum=0.9, eps=1e-2)
    tx = sparse.lazy(tx) if stock else tx

    def train(params, batches):
        return jax.lax.scan(
            lambda x, ids: own_step(tx, fused, *x, ids), (params, tx.init(params)), batches
        )

    expected = train(PARAMS, SKEWED)
    with jax.set_mesh(mesh := make_mesh("explicit", (2, 2))):
        arguments = placed(mesh, PARAMS, P("y")), placed(mesh, SKEWED, P(None, "x"))
        text = jax.jit(lambda *x: train(*x)[0]).lower(*arguments).as_text()
        assert text.count('"stablehlo.all_to_all"') == (4 if fused else 7)
        assert_close(jax.jit(train)(*arguments), expected, 1e-4, 1e-5)


@pytest.mark.slow
def test_differentiating_through_a_step_on_an_explicit_mesh():
    step = jax.jit(functools.partial(own_step, tx := rules.rmsprop(0.01, eps=1e-3), True))

    def after_a_step(params, ids):
        return pooled(step(params, tx.init(params), ids)[0][0], ids)

    expected = jax.grad(after_a_step)(PARAMS, SKEWED[0])
    with jax.set_mesh(mesh := make_mesh("explicit")):
        got = jax.jit(jax.grad(after_a_step))(
            placed(mesh, PARAMS, P("x")), placed(mesh, SKEWED[0], P("x"))
        )
    assert_close(got, expected, 1e-4, 1e-6)
