"""Steps as people write them go by row, and give what `jax.jit` gives."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from jax import lax
from steps import (
    ADAM,
    CLIPPED,
    MOMENTUM,
    ROWS,
    WIDTH,
    assert_same,
    batches,
    deferred,
    loss,
    optax_step,
    params,
    run,
    start,
)

import optim_rules as rules
from optim_rules import dialects, sparse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COSINE = optax.cosine_decay_schedule(0.05, 100)
CHAINS = {
    "sgd": optax.sgd(0.1),
    "adam": ADAM,
    "adamw": optax.adamw(COSINE, eps=1e-3, weight_decay=0.1),
    "clipped": CLIPPED,
    "block rms": optax.chain(optax.clip_by_block_rms(1e-3), MOMENTUM),
    "injected": optax.inject_hyperparams(optax.adam)(0.05, eps=1e-3),
    "plateau": optax.chain(MOMENTUM, optax.contrib.reduce_on_plateau(0.5, 1)),
    "lion": optax.lion(0.01),
    "amsgrad": optax.amsgrad(0.01, eps=1e-3),
    "multi-steps": optax.MultiSteps(MOMENTUM, 2),
    "ema": optax.chain(MOMENTUM, optax.ema(0.9)),
    "schedule-free": optax.contrib.schedule_free_adamw(0.1, eps=1e-3),
    "frozen": optax.partition({"a": optax.set_to_zero(), "b": ADAM}, {"embed": "a", "w": "b"}),
    "partition": optax.partition({"a": optax.adagrad(0.1), "b": ADAM}, {"embed": "a", "w": "b"}),
    "row mask": rules.adamw(0.05, eps=1e-3, mask={"embed": np.arange(ROWS) % 2 == 0, "w": True}),
    "ftrl": rules.ftrl(0.1, l1_regularization_strength=0.01),
    "pytorch": dialects.pytorch.rmsprop(momentum=0.9, eps=1e-3),
    "nadam": dialects.pytorch.nadam(eps=1e-3),
    "keras": dialects.keras.adam(0.01, global_clipnorm=1.0),
    "caffe2": dialects.caffe2.adagrad(0.1),
    "row-wise": dialects.fbgemm.rowwise_adagrad(0.1),
}


@pytest.mark.quick("adam")
@pytest.mark.parametrize("name", CHAINS)
def test_chains(name):
    assert_same(optax_step(CHAINS[name]), lambda: start(CHAINS[name]))


def recurrence(p, ids):
    def cell(h, own):
        return jnp.tanh(h + p["embed"][own].sum(0) * p["w"]), None

    return lax.scan(cell, jnp.zeros(WIDTH), ids.reshape(4, -1))[0].sum()


def many_forms(p, ids):
    table = p["embed"]
    parts = table[:5], table[9:20:3, 1:], table[ids[0]], table[ids, 1], table[ids + 1]
    return sum(jnp.sin(x).sum() for x in parts)


def of_rows(read):
    return lambda p, ids: jnp.sin(read(p["embed"], ids) @ p["w"]).sum()


LOSSES = {
    "take": of_rows(lambda t, ids: jnp.take(t, ids, 0)),
    "strays": of_rows(lambda t, ids: t[ids * 300 - 900] + t.at[ids * 300].get(mode="clip")),
    "filled": of_rows(lambda t, ids: (t + 1).at[ids * 300].get(mode="fill", fill_value=2.0)),
    "many forms": many_forms,
    "cast": of_rows(lambda t, ids: (t.astype("float32") * 2)[ids]),
    "normalized": of_rows(lambda t, ids: (t / jnp.linalg.norm(t, axis=1, keepdims=True))[ids]),
    "remat": jax.checkpoint(loss),
    "bags": of_rows(lambda t, ids: t[ids.reshape(2, 4)].mean(1)),
    "embedding_bag": of_rows(lambda t, ids: sparse.embedding_bag(t, ids.reshape(2, 4) - 2)),
    "ragged": of_rows(lambda t, ids: sparse.embedding_bag(t, ids, offsets=[0, 3], mode="max")),
    "gather_rows": of_rows(lambda t, ids: sparse.gather_rows(t, ids - 2)),
    "equinox": of_rows(lambda t, ids: jax.vmap(eqx.nn.Embedding(weight=t))(ids)),
    "stopped": of_rows(lambda t, ids: t[ids] * lax.stop_gradient(t)[ids + 1]),
    "recurrence": recurrence,
    "fori_loop": lambda p, ids: lax.fori_loop(0, 3, lambda k, x: x + loss(p, ids + k), 0.0),
    "cond": lambda p, ids: lax.cond(ids[0] % 2 == 0, loss, lambda p, i: loss(p, i + 2), p, ids),
    "chosen ids": lambda p, ids: loss(p, ids) + loss(p, jnp.argmax(p["embed"][ids], 1)),
}


@pytest.mark.quick("remat")
@pytest.mark.parametrize("name", LOSSES)
def test_lookups(name):
    tolerance = 1e-6 if name == "cast" else 1e-8
    assert_same(optax_step(MOMENTUM, LOSSES[name]), start, tolerance=tolerance)


@pytest.mark.slow
def test_each_back_end(backend):
    assert_same(optax_step(CLIPPED, many_forms), lambda: start(CLIPPED))


@pytest.mark.slow
def test_stacked_and_unequal_tables():
    def objective(p, ids):
        fields = p["stacked"][jnp.arange(4), ids.reshape(2, 4)]
        return (
            jnp.sin(fields).sum()
            + loss(p, ids)
            + jnp.sin(p["long"][ids]).sum()
            + p["bias"][ids].sum()
        )

    first = params() | dict(
        stacked=jnp.ones((4, ROWS, 2)), long=params(7_000)["embed"], bias=jnp.ones(20_000)
    )
    _, state = assert_same(optax_step(MOMENTUM, objective), lambda: start(MOMENTUM, first))
    assert len(deferred(state)) == 8


def in_microbatches(each=lambda g: g):
    def step(state, ids):
        p, opt_state = state

        def add(total, own):
            return jax.tree.map(lambda t, g: sum([t, each(g)]), total, jax.grad(loss)(p, own)), None

        total, _ = lax.scan(add, optax.tree.zeros_like(p), ids.reshape(4, 2))
        updates, opt_state = CLIPPED.update(jax.tree.map(lambda g: g / 4, total), opt_state)
        p = optax.apply_updates(p, updates)
        return (p, opt_state), loss(p, ids)

    return step


def in_a_scan(step, **options):
    return lambda state, ids: lax.scan(step, state, jnp.stack([ids, ids + 1, ids]), **options)


ONE = optax_step(CLIPPED)
STRUCTURES = {
    "microbatches": in_microbatches(),
    "clipped microbatches": in_microbatches(lambda g: g / (1 + jnp.linalg.norm(g.ravel()))),
    "steps": in_a_scan(ONE),
    "steps in reverse": in_a_scan(ONE, reverse=True),
    "steps of microbatches": in_a_scan(in_microbatches()),
    "unrolled": lambda state, ids: ONE(ONE(state, ids)[0], ids + 1),
    "nested": jax.jit(ONE),
}


@pytest.mark.slow
@pytest.mark.parametrize("donated", [(), 0], ids=["kept", "donated"])
@pytest.mark.parametrize("name", STRUCTURES)
def test_loops(name, donated):
    assert_same(STRUCTURES[name], lambda: start(CLIPPED), donate_argnums=donated)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "injected"])
def test_steps_in_a_scan_follow_their_counts(name):
    assert_same(in_a_scan(optax_step(CHAINS[name])), lambda: start(CHAINS[name]))


@pytest.mark.slow
def test_a_rule_by_hand_with_a_rate_an_average_and_rows_that_are_set():
    def step(state, batch):
        (table, momentum, average), (ids, rate) = state, batch
        gradient = jax.grad(lambda t: jnp.sin(t[ids]).sum())(table)
        momentum = 0.9 * momentum + gradient
        table = (table - rate * momentum).at[ids[:4] % 3].set(jnp.arange(16.0).reshape(4, 4))
        return (table, momentum, 0.9 * average + 0.1 * table), jnp.vdot(gradient, gradient)

    table = params()["embed"]
    inputs = [(ids, 0.1 / (1 + k)) for k, ids in enumerate(batches(20))]
    assert_same(step, lambda: (table, jnp.zeros_like(table), table), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["where", "apply_if_finite"])
def test_loss_scaling_that_skips_steps(form):
    tx = ADAM if form == "where" else optax.apply_if_finite(ADAM, 9)

    def step(state, batch):
        (p, opt_state, scale), (ids, factor) = state, batch
        grads = jax.grad(lambda p: scale * factor * loss(p, ids))(p)
        grads = jax.tree.map(lambda g: g / scale, grads)
        is_finite = jnp.stack([jnp.isfinite(g).all() for g in grads.values()]).all()
        updates, new_state = tx.update(grads, opt_state)
        new = optax.apply_updates(p, updates), new_state
        if form == "where":
            new = optax.tree.where(is_finite, new, (p, opt_state))
        return (*new, jnp.where(is_finite, 2 * scale, scale / 2)), is_finite

    inputs = [*zip(batches(), [1, 1, np.inf, 1, np.nan, np.inf, 1, 1.0])]
    ours, state = assert_same(step, lambda: (*start(tx), 4.0), [(i, float(x)) for i, x in inputs])
    assert "closed form" in ours.explain(state, inputs[0])


def test_a_norm_that_is_nan_reaches_absent_rows_as_it_does_densely():
    def objective(p, batch):
        return batch[1] * jnp.sin(p["embed"][batch[0]]).sum()

    step, inputs = optax_step(CLIPPED, objective), [(1, 1.0), (2, np.nan), (3, 1.0)]
    got, expected = (run(jit(step), start(CLIPPED), inputs) for jit in (sparse.jit, jax.jit))
    assert deferred(got) and np.isnan(expected[0][0]["embed"]).all()
    jax.tree.map(np.testing.assert_allclose, got, expected)


@pytest.mark.quick("bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_table_rounds_at_each_step(dtype):
    tx = optax.chain(optax.add_decayed_weights(0.05), optax.sgd(0.1))
    step = optax_step(tx, lambda p, ids: p[ids].astype(float).sum())
    first = params()["embed"].astype(dtype)
    got, expected = (
        run(jit(step), start(tx, first), range(40))[0][0] for jit in (sparse.jit, jax.jit)
    )
    assert deferred(got) and (got == expected).mean() > 0.999
    assert_close(got, expected, 0.02, 0.01)


def noisy(state, ids):
    (p, opt_state), log = optax_step()(state, ids)
    noise = jax.random.normal(jax.random.key(ids[0]), (ROWS, WIDTH))
    return (p | {"embed": p["embed"] + noise}, opt_state), log


DENSE = {
    "tied": optax_step(MOMENTUM, lambda p, ids: jax.nn.logsumexp(p["embed"][ids] @ p["embed"].T)),
    "l2": optax_step(MOMENTUM, lambda p, ids: loss(p, ids) + (p["embed"] ** 2).sum()),
    "noise": noisy,
    "weight norm": lambda s, ids: (optax_step()(s, ids)[0], optax.tree.norm(s[0])),
    "slot": lambda s, ids: (optax_step()(s, ids)[0], 2 * s[1][0].trace["embed"]),
}


@pytest.mark.quick("tied", "noise")
@pytest.mark.parametrize("name", DENSE)
def test_a_table_that_stays_dense_warns_once_with_the_users_line(name, monkeypatch):
    monkeypatch.setattr("optim_rules._engine.analysis._WORTH_A_WARNING", 0)
    with pytest.warns(UserWarning, match=r"0/embed is trained densely.*steps\.py:\d+") as caught:
        ours, state = assert_same(DENSE[name], start, by_row=False)
    assert len(caught) == 1
    assert re.search(r"0/embed: 5,000 x 4, dense, since", ours.explain(state, batches()[0]))


WITHOUT_EPSILON = {
    "adam": optax.adam(0.1, eps=0.0),
    "rmsprop": optax.rmsprop(0.1, eps=0.0),
    "injected adam": optax.inject_hyperparams(optax.adam)(0.1, eps=0.0),
    "injected rmsprop": optax.inject_hyperparams(optax.rmsprop)(0.1, eps=0.0),
    "adadelta": optax.adadelta(0.1, eps=0.0),
    "squares that underflow": optax.rmsprop(0.1, decay=1e-60, eps=0.0, initial_scale=1.0),
}


@pytest.mark.quick("injected rmsprop")
@pytest.mark.parametrize("name", WITHOUT_EPSILON)
def test_zero_over_zero_in_an_absent_row_is_nan_as_in_dense_training(name):
    tx = WITHOUT_EPSILON[name]
    got, expected = (
        run(jit(optax_step(tx)), start(tx), batches()) for jit in (sparse.jit, jax.jit)
    )
    assert deferred(got) and np.isnan(expected[0][0]["embed"][-1]).all()
    jax.tree.map(np.testing.assert_allclose, got, expected)
