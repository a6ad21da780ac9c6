"""Exact mode around any elementwise transformation equals dense training with it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, normal
from jax.experimental import checkify
from training import assert_equals_dense, changing, keeps_history, loss, skewed_ids, start, train

import optim_rules as rules
from optim_rules import sparse
from optim_rules._catch_up.choice import CatchUp
from optim_rules.dialects import pytorch

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")

clip, plateau = optax.clip_by_global_norm(0.3), optax.contrib.reduce_on_plateau
cycle = optax.linear_onecycle_schedule(100, 0.95, div_factor=1.1, final_div_factor=1.1)


def pull_to_start(rate):
    def update(updates, origin, params):
        return jax.tree.map(
            lambda g, o, p: rate * jnp.tanh(o - p) - 0.1 * g, updates, origin, params
        ), origin

    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.sin, params), update)


CLOSED = {
    "adamw": lambda: optax.chain(clip, optax.adamw(changing(0.01), weight_decay=0.1)),
    "yogi": lambda: optax.yogi(0.01),
    "radam": lambda: optax.radam(0.01),
    "nadam": lambda: optax.nadam(0.01, eps_root=1e-6),
    "only an eps in the root": lambda: rules.adam(0.01, eps=0.0, eps_root=1e-6),
    "ours and theirs": lambda: optax.chain(clip, rules.scale_by_adam(), optax.scale(-0.01)),
    "two momenta": lambda: optax.chain(optax.sgd(0.1, 0.9), optax.ema(0.5, debias=False)),
    "momentum on adam": lambda: optax.chain(optax.adamw(0.01), optax.trace(0.5)),
    "scheduled momentum": lambda: pytorch.sgd(changing(0.1), cycle, weight_decay=0.01),
    "scheduled rmsprop": lambda: rules.rmsprop(0.01, decay=cycle, eps=1e-4),
    "b2 near b1 squared": lambda: rules.adam(0.01, b2=0.811, eps=1e-3),
    "decay that flips signs": lambda: rules.adamw(1.0, weight_decay=1.5, eps=1.0),
    "and on a schedule": lambda: optax.adamw(
        lambda c: 1 + 0.1 * (c % 5), weight_decay=1.2, eps=1.0
    ),
}
REPLAYED = {
    "lion": lambda: optax.lion(0.01, weight_decay=0.1),
    "coupled L2": lambda: pytorch.adam(0.01, weight_decay=0.1, eps=1e-3),
    "scheduled betas": lambda: pytorch.adamw(0.01, (cycle, 0.99)),
    "b1 above sqrt(b2)": lambda: rules.adam(0.01, b2=0.5, eps=1e-2),
    "injected": lambda: optax.inject_hyperparams(optax.adamw)(changing(0.01), b1=cycle),
    "injected, with another b2 and eps": lambda: optax.inject_hyperparams(optax.adam)(
        0.01, 0.5, lambda c: 0.3 + 0.69 * (c % 90 > 30), lambda c: 10.0 ** -(2 + c // 20 % 4)
    ),
    "injected, with eps in the root": lambda: optax.inject_hyperparams(optax.nadam)(
        0.01, eps_root=lambda c: 1e-4 * (c % 50 > 25)
    ),
    "ours, injected": lambda: optax.inject_hyperparams(rules.adam)(changing(0.01), eps=1e-3),
    "injected momentum": lambda: optax.inject_hyperparams(optax.sgd)(changing(0.1), 0.9),
    "plateau": lambda: optax.chain(clip, rules.sgd(0.1, 0.9), plateau(0.8, patience=2)),
    "amsgrad": lambda: optax.amsgrad(0.01),
    "own": lambda: pull_to_start(0.05),
    "multi steps": lambda: optax.MultiSteps(optax.adam(0.01), 3).gradient_transformation(),
}


@pytest.mark.quick("coupled L2")
@pytest.mark.parametrize("case", CLOSED | REPLAYED)
def test_equals_dense_training(case, x64):
    tx = (CLOSED | REPLAYED)[case]()
    assert_equals_dense(tx, start(), skewed_ids(320))
    assert keeps_history(tx) == (case in REPLAYED)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["adamw", "coupled L2", "plateau"])
def test_in_float32_on_each_path_with_bags(case, backend):
    def pooled(params, ids):
        bags = sparse.embedding_bag(params["embed"], ids.reshape(2, 4).at[0, 0].set(-1), mode="max")
        return (
            (params["embed"][ids.reshape(2, 4)].mean(1) * params["w"] - bags / 2 - 1) ** 2
        ).mean()

    assert_equals_dense((CLOSED | REPLAYED)[case](), start(), skewed_ids(30), pooled, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["adamw", "two momenta"])
def test_a_closed_form_equals_the_replay(case, x64, monkeypatch):
    tx = CLOSED[case]()
    expected = train(tx, start(), skewed_ids(300))
    monkeypatch.setattr(CatchUp, "_find_shortcut", lambda *_: False)
    got = train(tx, start(), skewed_ids(300))
    assert keeps_history(tx)
    assert_close(got, expected, 1e-8, 1e-8)


def counting(update, first=0, slots=lambda params: ()):
    """A user's own transformation: `update(g, p, count, *slots)` gives the update and the slots."""

    def step(updates, state, params):
        results = {
            k: update(g, params[k], state[0], *(s[k] for s in state[1])) for k, g in updates.items()
        }
        new = tuple({k: x[1 + i] for k, x in results.items()} for i in range(len(state[1])))
        return {k: x[0] for k, x in results.items()}, (state[0] + 1, new)

    return optax.GradientTransformation(lambda params: (jnp.int32(first), slots(params)), step)


def own_amsgrad(g, p, count, v, most):
    v = 0.9 * v + 0.1 * g * g
    most = jnp.maximum(most, v)
    return -0.1 * g / jnp.sqrt(most + 1e-3), v, most


def own_adam(g, p, t, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
    return -0.1 * m / (jnp.sqrt(v / (1 - 0.99**t)) + 1e-3), m, v


ones, zeros = optax.tree.ones_like, optax.tree.zeros_like
UNUSUAL = {
    "an idle first step": pytorch.sgd(lambda c: jnp.where(c == 0, 0, 0.2), weight_decay=0.5),
    "a maximum that starts low": counting(own_amsgrad, slots=lambda p: (ones(p), zeros(p))),
    "a count from 1": counting(own_adam, 1, lambda p: (zeros(p), zeros(p))),
    "a count from below 0": counting(lambda g, p, c: [-0.1 * g - 0.05 * jnp.cos(1.0 * c) * p], -25),
    "a callback": optax.adamw(
        lambda c: jax.pure_callback(lambda c: np.float32(0.1), jnp.float32(0), c)
    ),
}


@pytest.mark.quick("an idle first step")
@pytest.mark.parametrize("case", UNUSUAL)
def test_unusual_transformations(case):
    assert_equals_dense(UNUSUAL[case], start(), skewed_ids(40), tolerance=1e-4)


@pytest.mark.slow
def test_tables_whose_steps_differ_only_by_an_index_keep_their_own_plans():
    def scaled(i):
        return optax.chain(
            optax.trace(0.9), optax.stateless_with_tree_map(lambda u, _: -rates[i] * u)
        )

    def both(params, ids):
        return jnp.sin(params["a"][ids] + params["b"][ids]).sum()

    rates, params = jnp.array([0.01, 0.1]), {"a": normal(0, 300, 2), "b": normal(1, 300, 2)}
    dense = optax.partition(dict(a=scaled(0), b=scaled(1)), dict(a="a", b="b"))
    got = train(dense, params, skewed_ids(9), both, ["a", "b"])[0]
    assert_close(got, train(dense, params, skewed_ids(9), both, None)[0], 1e-4, 1e-5)


@pytest.mark.slow
def test_a_cut_on_a_plateau():
    tx = optax.chain(optax.sgd(1.0, 0.9), plateau(factor=0.5, patience=1))
    trainer = sparse.Trainer(lambda p, row: p["t"][row], tx, "t")
    run = trainer.init({"t": jnp.zeros(2)})
    for row in (0, 1, 1, 1, 0):
        run, _ = trainer.step(run, row, value=1.0)
    assert_close(trainer.params(run)["t"], np.array([-1.85, -1.47]), atol=0.005)


@pytest.mark.slow
def test_skipped_steps_are_no_gap(x64):
    def poisoned(params, ids):
        return loss(params, ids) * jnp.where(ids[0] % 5 == 3, jnp.nan, 1)

    tx = optax.apply_if_finite(optax.chain(clip, optax.adamw(changing(0.01))), 99)
    assert_equals_dense(tx, start(), skewed_ids(100), poisoned)
    assert not keeps_history(tx)


@pytest.mark.slow
def test_several_rules_under_partition(x64):
    def two(params, ids):
        return loss(params, ids) + jnp.sin(params["other"][ids // 2]).mean()

    params, labels = start() | {"other": normal(5, 200)}, dict(embed="a", other="b", w="b")
    tx = optax.partition(dict(a=rules.adam(0.01), b=optax.lion(0.01)), labels)
    got = train(tx, params, skewed_ids(50), two, ["embed", "other"])
    assert_close(got, train(tx, params, skewed_ids(50), two, None), 1e-8, 1e-8)


@pytest.mark.quick("tx2")
@pytest.mark.parametrize("tx", [rules.sgd(0.1, 0.9), optax.sgd(0.1, 0.9), optax.lion(0.1)])
def test_idle_rows_keep_moving_at_the_last_count(tx):
    batches, trainer = skewed_ids(12), sparse.Trainer(loss, tx, "embed")
    run = jax.tree.map(
        lambda x: x + (2**31 - 5) if x.dtype == "int32" else x, trainer.init(start())
    )
    got = trainer.params(jax.lax.scan(trainer.step, run, batches)[0])
    assert_close(got, train(tx, start(), batches, tables=None)[0], 1e-4, 1e-5)


@pytest.mark.slow
def test_debugging_modes_raise_no_false_alarm(backend):
    tx = rules.adamw(lambda count: 0.1 * (1 - count / 1000) ** 0.9)
    trainer = sparse.Trainer(loss, tx, "embed")
    with jax.debug_nans(True), jax.debug_infs(True):
        run = trainer.init(start())
        for ids in skewed_ids(4):
            run, _ = trainer.step(run, ids)
        trainer.params(run)
    error, _ = jax.jit(checkify.checkify(trainer.step, checkify.float_checks))(run, ids)
    assert error.get() is None


def test_a_statistic_of_the_table_is_current(x64):
    def scaled(params, ids):
        return loss(params, ids) / jnp.abs(jax.lax.stop_gradient(params["embed"])).mean()

    assert_equals_dense(rules.sgd(0.1, 0.9), start(), skewed_ids(20), scaled)


@pytest.mark.usefixtures("standard_promotion", "by_row")
def test_a_slot_with_one_column_in_exact_mode(x64):
    def init(params):
        return jax.tree.map(lambda p: jnp.ones_like(p.mean(-1, keepdims=True)), params)

    def update(grads, sizes, _):
        sizes = jax.tree.map(lambda g, s: 0.9 * s + (g * g).mean(-1, keepdims=True), grads, sizes)
        return jax.tree.map(lambda g, s: -0.01 * g / jnp.sqrt(s + 1e-3), grads, sizes), sizes

    assert_equals_dense(optax.GradientTransformation(init, update), start(), skewed_ids(30))


@pytest.mark.usefixtures("standard_promotion", "by_row")
@pytest.mark.slow
def test_adamw_and_twenty_traces(x64):
    tx = optax.chain(optax.adamw(1e-6, eps=1e-3), *[optax.trace(0.3)] * 20)
    assert_equals_dense(tx, start(), skewed_ids(30))
