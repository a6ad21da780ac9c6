"""A plan is a value: made from types alone, by either front end, and printed without any step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, normal, on_each_path

import optim_rules as rules
from optim_rules import sparse
from optim_rules._plan.call import Call, SparseType
from optim_rules._step.lazy import OptaxUpdate
from optim_rules.dialects import keras

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")
SHAPES = dict(a=(90, 4), b=(70, 4), c=(90, 4), narrow=(90, 2), w=(4,))
PARAMS = {name: jnp.zeros(shape) for name, shape in SHAPES.items()}
TABLES = ["a", "b", "c", "narrow"]
GRADIENTS = PARAMS | {name: SparseType(SHAPES[name], np.dtype("float32")) for name in TABLES}
both_front_ends = pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])


def printed(update):
    return str(update.plan(Call(GRADIENTS, update.init(PARAMS), PARAMS))).splitlines()


@both_front_ends
def test_tables_with_one_step_form_a_group_whatever_their_lengths(library):
    tx = library.adamw(0.1, mask={name: name != "c" for name in SHAPES})
    for update, mode in [
        (tx.update if library is rules else OptaxUpdate(tx), "lazy"),
        (sparse.exact(tx, TABLES).update, "exact (closed form)"),
    ]:
        assert printed(update) == [
            f"['a', 'b']: listed rows, {mode}",
            f"['c']: listed rows, {mode}",
            f"['narrow']: listed rows, {mode}",
            "'w': every row, since its gradient is dense",
        ]


def test_other_constants_make_another_group():
    rates = optax.partition({0: optax.adagrad(0.1), 1: optax.lion(0.1)}, sparse.labels("b", 1, 0))
    assert printed(sparse.exact(rates, TABLES).update)[:2] == [
        "['a', 'c']: listed rows, exact (no catch-up)",
        "['b']: listed rows, exact (replay)",
    ]


def test_a_table_that_is_stepped_densely_has_the_reason():
    assert "'a': every row, since in its framework absent rows keep moving" in printed(
        keras.adam().update
    )


@pytest.mark.parametrize("traces", [2, 20])
def test_a_large_closed_form_gives_way_to_a_replay_with_no_ring(traces):
    tx = sparse.exact(optax.chain(optax.adamw(0.1), *[optax.trace(0.5)] * traces), TABLES)
    assert printed(tx.update)[0].endswith("(replay)" if traces == 20 else "(closed form)")
    assert not jax.tree.leaves(tx.init(PARAMS).history)


def many_tables(count):
    """Lengths and numbers of ids differ."""
    params = {"t": [normal(k, 20 + k, 3) for k in range(count)]}
    batch = [np.random.default_rng(k).integers(0, 20, (3, 2 + k % 3)) for k in range(count)]
    return params, batch, lambda p, ids: sum(jnp.sin(t[i]).sum() for t, i in zip(p["t"], ids))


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
@both_front_ends
def test_a_group_of_more_tables_than_one_call_takes_equals_dense_training(library):
    (params, batch, loss), dense = many_tables(9), optax.sgd(0.1, 0.9)

    def train(tx, gradient):
        def step(carry, ids):
            return rules.apply_gradients(tx, gradient(*carry, ids), *carry[::-1]), None

        return jax.lax.scan(step, (params, tx.init(params)), batch)[0]

    def exactly():
        tx = sparse.exact(library.sgd(0.1, 0.9), "t")

        def gradient(params, state, ids):
            return sparse.grad(loss, "t", read=sparse.catch_up(tx, state))(params, ids)

        return sparse.current_params(tx, *train(tx, gradient))

    expected = train(dense, lambda params, _, ids: jax.grad(loss)(params, ids))[0]
    for got in on_each_path(exactly):
        assert_close(got, expected)
