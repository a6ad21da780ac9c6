"""Models in which some tables go by row, and others take a dense step or are frozen."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, normal
from training import advance, densely

from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")
MOMENTUM = optax.sgd(0.1, 0.9)
IDS = np.array([[1, 1, 2], [3, 4, 4], [1, 5, 0]])


def tables(**rows):
    return {name: normal(k, n, 4).astype("float32") for k, (name, n) in enumerate(rows.items())}


def loss(params, batch):
    return sum(jnp.sin(params[name][ids]).sum() for name, ids in batch.items())


def test_a_later_group_catches_up_though_an_earlier_one_is_partly_dense(monkeypatch):
    monkeypatch.setattr(
        "optim_rules._engine.costs.dense_is_faster", lambda _, rows, *rest: rows < 4 * rest[-1]
    )
    first = tables(a=200, b=8, c=30)
    tx = optax.chain(optax.add_decayed_weights(0.1, dict(a=True, b=True, c=False)), MOMENTUM)
    batches = [dict.fromkeys(first, ids) for ids in (*IDS, IDS.ravel())]
    trainer = sparse.Trainer(loss, tx)
    run = advance(trainer, trainer.init(first, batch=batches[0]), batches[:3])
    whole = trainer.apply(lambda p, _: p["b"].sum() + p["c"], run, None)
    before, state, _ = densely(tx, first, dict.fromkeys(first, IDS), loss)
    assert_close(whole, before["b"].sum() + before["c"], 1e-5, 1e-5)
    assert trainer.explain(run, batches[3]).count("takes a dense step") == 2
    run, _ = trainer.step(run, batches[3])
    after = densely(tx, before, dict.fromkeys(first, IDS.reshape(1, -1)), loss, state)[0]
    assert_close(trainer.params(run), after, 1e-5, 1e-5)


def test_a_large_matrix_beside_a_table(backend, by_row):
    def both(params, ids):
        return jnp.sin(params["t"][ids]).sum() + jnp.sin(params["w"]).sum()

    first = tables(t=8) | {"w": jnp.ones((256, 128))}
    trainer = sparse.Trainer(both, MOMENTUM, "t")
    run = advance(trainer, trainer.init(first), IDS)
    assert_close(trainer.params(run), densely(MOMENTUM, first, IDS, both)[0], 1e-5, 1e-5)
    runs = jax.tree.map(lambda x: jnp.stack([x, x]), run)
    assert jax.eval_shape(jax.vmap(trainer.step), runs, IDS[:2])[0].stored["w"].shape[1:] == (
        256,
        128,
    )


@pytest.mark.slow
def test_a_frozen_table_has_lazy_slots_and_counts_in_a_norm():
    def linear(params, ids):
        return 2 * params["t"][ids].sum() + params["w"]

    freeze = optax.masked(optax.set_to_zero(), dict(t=True, w=False))
    first = dict(t=jnp.ones(4), w=jnp.zeros(()))
    clipped = sparse.lazy(optax.chain(optax.clip_by_global_norm(1.0), freeze))
    updates, _ = clipped.update(sparse.grad(linear, "t")(first, IDS[0]), clipped.init(first), first)
    assert_close(updates["w"], np.float32(1 / np.sqrt(4**2 + 2**2 + 1)))

    trainer = sparse.Trainer(linear, optax.chain(optax.trace(0.5), freeze), "t", exact=False)
    run = advance(trainer, trainer.init(first), np.array([[1], [2], [2]]))
    assert trainer.opt_state(run)[0].trace["t"].tolist() == [0, 2, 3, 0]


@pytest.mark.slow
def test_a_lazy_rule_that_ignores_the_gradient_steps_the_listed_rows():
    decay = optax.stateless_with_tree_map(lambda _, p: -0.5 * p)
    trainer = sparse.Trainer(lambda p, row: p["t"][row], decay, exact=False)
    run = advance(trainer, trainer.init({"t": jnp.ones(3)}, batch=0), [0, 0, 1])
    assert trainer.params(run)["t"].tolist() == [0.25, 0.5, 1]


def test_lazy_mode_drops_no_gradient_of_an_absent_row():
    def penalized(params, ids):
        return jnp.sin(params["t"][ids]).sum() + 0.1 * params["t"].sum()

    first = tables(t=8)
    trainer = sparse.Trainer(penalized, MOMENTUM, exact=False)
    run = advance(trainer, trainer.init(first, batch=IDS[0]), IDS)
    assert_close(trainer.params(run), densely(MOMENTUM, first, IDS, penalized)[0], 1e-5, 1e-5)
    assert "trained densely" in trainer.explain(run, IDS[0])


@pytest.mark.slow
def test_a_table_that_a_later_batch_shows_stands_still_in_a_step_compiled_before():
    trainer = sparse.Trainer(loss, MOMENTUM, exact=False)
    without = dict(a=IDS[0])
    run = trainer.init(tables(a=8, b=8), batch=without)
    run = advance(trainer, run, [without, dict(a=IDS[0], b=IDS[0])])
    before = trainer.params(run)["b"]
    assert_close(trainer.params(advance(trainer, run, [without]))["b"], before, 0, 0)


@pytest.mark.slow
def test_rows_that_are_set_after_a_nan_are_numbers(by_row):
    tx = optax.chain(optax.clip_by_global_norm(1.0), MOMENTUM)
    trainer = sparse.Trainer(lambda p, x: x * p["t"][1].sum(), tx, "t")
    run, _ = trainer.step(trainer.init(tables(t=8)), np.nan)
    table = trainer.params(trainer.set_rows(run, "t", [2], np.ones((1, 4))))["t"]
    assert (table[2] == 1).all() and np.isnan(table[3:]).all()


def stage(first, update):
    return optax.GradientTransformationExtraArgs(lambda _: first, update)


STAGES = {
    "a Python count": stage(0, lambda g, count, _, **extra: (g, count + 1)),
    "a state that appears": stage(None, lambda g, *_, **extra: (g, optax.tree.norm(g))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STAGES)
def test_a_state_that_does_not_start_as_arrays(name):
    tx = optax.chain(STAGES[name], optax.sgd(1.0))
    trainer = sparse.Trainer(lambda p, row: p["t"][row], tx, "t", exact=False)
    run = advance(trainer, trainer.init({"t": jnp.zeros(3)}), [0, 0, 1])
    assert trainer.params(run)["t"].tolist() == [-2, -1, 0]


@pytest.mark.slow
def test_a_stage_that_takes_a_keyword_from_a_dict():
    tx = stage((), lambda g, state, _, **extra: (optax.tree.scale(extra["k"], g), state))
    trainer = sparse.Trainer(lambda p, row: p["t"][row], tx, "t", exact=False)
    run, _ = trainer.step(trainer.init({"t": jnp.zeros(2)}), 1, k=3.0)
    assert trainer.params(run)["t"].tolist() == [0, 3]


@pytest.mark.quick("exact-*")
@pytest.mark.parametrize("names", [None, "a"])
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "lazy"])
def test_a_leaf_that_is_added_to_a_table_before_its_lookup(exact, names, by_row):
    def summed(params, ids):
        return jnp.sin((params["a"] + jax.lax.stop_gradient(params["b"]))[ids]).sum()

    first = tables(a=8, b=8)
    decay = optax.add_decayed_weights(0.1, dict(a=False, b=not exact))
    tx = optax.chain(decay, optax.adagrad(0.1))
    trainer = sparse.Trainer(summed, tx, names, exact=exact)
    run = advance(trainer, trainer.init(first, batch=IDS[0]), IDS)
    assert_close(trainer.params(run), densely(tx, first, IDS, summed)[0], 1e-5, 1e-5)


@pytest.mark.slow
def test_a_loss_that_divides_a_table_by_zero(by_row):
    trainer = sparse.Trainer(lambda p, x: (p["t"] / x)[1].sum(), MOMENTUM)
    run, _ = trainer.step(trainer.init(tables(t=8), batch=0.0), 0.0)
    assert np.isnan(trainer.params(run)["t"][2:]).all()


ONE_CYCLE = optax.cosine_onecycle_schedule(1000, 0.1)
BY_ROW = {
    "clipped momentum": (optax.chain(optax.clip_by_global_norm(0.1), MOMENTUM), "closed form"),
    "clipped radam": (optax.chain(optax.clip_by_global_norm(0.1), optax.radam(0.1)), "closed form"),
    "one cycle": (optax.sgd(ONE_CYCLE), "no catch-up"),
}


@pytest.mark.quick("clipped momentum")
@pytest.mark.parametrize("name", BY_ROW)
def test_a_long_table_beside_a_short_one_costs_its_rows(name):
    tx, catch_up = BY_ROW[name]
    first = tables(long=100_000, short=16)
    batch = {"long": IDS[0], "short": IDS[1]}
    trainer = sparse.Trainer(loss, tx)
    lines = trainer.explain(trainer.init(first, batch=batch), batch).splitlines()
    assert f"exact ({catch_up})" in lines[0] and "nothing table-sized" in lines[0]


@pytest.mark.slow
def test_explain_says_why_a_lazy_chain_that_accumulates_has_no_table():
    trainer = sparse.Trainer(loss, optax.MultiSteps(MOMENTUM, 2), exact=False)
    batch = {"t": IDS[0]}
    run = trainer.init(tables(t=5000), batch=batch)
    assert "holds gradients back" in trainer.explain(run, batch)
