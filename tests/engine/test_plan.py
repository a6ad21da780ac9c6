"""The plan groups tables, and `explain` prints it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, normal, on_each_path
from training import train

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")
SHAPES = dict(a=(90, 4), b=(70, 4), c=(90, 4), narrow=(90, 2), w=(4,))
PARAMS = {name: jnp.zeros(shape) for name, shape in SHAPES.items()}
TABLES = ["a", "b", "c", "narrow"]
both_libraries = pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])


def reading_all(params, ids):
    return sum(params[name][ids].sum() for name in TABLES) + params["w"].sum()


def modes(tx, **options):
    trainer = sparse.Trainer(reading_all, tx, TABLES, **options)
    lines = trainer.explain(trainer.init(PARAMS), jnp.arange(3)).splitlines()
    return [line.partition(", ")[2].partition(", generated")[0] for line in lines]


@pytest.mark.quick("optax")
@both_libraries
def test_tables_with_one_step_form_a_group_whatever_their_lengths(library):
    tx = library.adamw(0.1, mask={name: name != "c" for name in SHAPES})
    assert modes(tx) == ["exact (closed form), in a group of 2"] * 2 + ["exact (closed form)"] * 2
    assert modes(tx, exact=False) == ["lazy, in a group of 2"] * 2 + ["lazy"] * 2


def test_other_constants_make_another_group():
    rates = optax.partition({0: optax.adagrad(0.1), 1: optax.lion(0.1)}, sparse.labels("b", 1, 0))
    assert modes(rates)[:2] == ["exact (no catch-up), in a group of 2", "exact (replay)"]


@pytest.mark.quick("2")
@pytest.mark.parametrize("traces", [2, 20])
def test_a_large_closed_form_gives_way_to_a_replay_with_no_ring(traces):
    tx = optax.chain(optax.adamw(0.1), *[optax.trace(0.5)] * traces)
    assert modes(tx)[-1].endswith("(replay)" if traces == 20 else "(closed form)")
    assert not jax.tree.leaves(sparse.Trainer(reading_all, tx, TABLES).init(PARAMS).state.history)


def many_tables(count):
    """Lengths and numbers of ids differ."""
    params = {"t": [normal(k, 20 + k, 3) for k in range(count)]}
    batch = [np.random.default_rng(k).integers(0, 20, (3, 2 + k % 3)) for k in range(count)]
    return params, batch, lambda p, ids: sum(jnp.sin(t[i]).sum() for t, i in zip(p["t"], ids))


@pytest.mark.slow
def test_a_groups_calls_do_not_grow_with_its_tables():
    def calls(count):
        params, batch, loss = many_tables(count)
        trainer = sparse.Trainer(loss, optax.adam(0.1), "t")
        text = jax.jit(trainer.step).lower(trainer.init(params), batch).as_text()
        return [text.count(f"@optim_rules_{name}") for name in ("group_ids", "step_rows")]

    params, batch, loss = many_tables(3)
    trainer = sparse.Trainer(loss, optax.adam(0.1), "t")
    assert trainer.explain(trainer.init(params), batch).count("group of 3, generated kernel") == 3
    assert calls(2) == calls(7) == [1, 2]  # The ids; the fetch and the step.


@pytest.mark.slow
@both_libraries
def test_a_group_of_more_tables_than_one_call_takes_equals_dense_training(library):
    params, batch, loss = many_tables(9)
    expected = train(optax.sgd(0.1, 0.9), params, batch, loss, None)[0]
    for got in on_each_path(lambda: train(library.sgd(0.1, 0.9), params, batch, loss, "t")[0]):
        assert_close(got, expected)


def test_a_gradient_that_many_tables_share_is_not_computed_again_for_each():
    def equations(count):
        def loss(tables, ids):
            return jnp.square(sum(table[ids] for table in tables)).mean()

        trainer = sparse.Trainer(loss, optax.sgd(0.1), "*")
        tables = [jax.ShapeDtypeStruct((90_000, 8), jnp.float32)] * count
        text = str(jax.make_jaxpr(trainer.step)(jax.eval_shape(trainer.init, tables), np.arange(8)))
        return text.count(" = ")

    assert equations(16) < 2.2 * equations(8)
