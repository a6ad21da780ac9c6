"""`sparse.lazy` runs a stock Optax transformation on the listed rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, densify, normal, train, train_rows

import optim_rules as rules
from optim_rules import sparse
from optim_rules.sparse import RowSparse

pytestmark = pytest.mark.usefixtures("standard_promotion")


PARAMS = {"embed": normal(0, 7, 3), "w": normal(1, 3)}

BATCHES = jnp.array([[1, 4, 1, 6], [2, 2, 0, 4], [5, 1, 3, 3], [0, 0, 0, 6]])


def loss(params, ids):
    return jnp.sin(params["embed"][ids] @ params["w"]).sum()


def run(tx, gradient):
    def step(carry, ids):
        updates, state = tx.update(gradient(carry[0], ids), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), BATCHES)[0][0]


@pytest.mark.quick("adamw", "lion")
@pytest.mark.parametrize(
    "name", ["adamw", "amsgrad", "lion", "nadam", "radam", "rmsprop", "rprop", "yogi", "adabelief"]
)
def test_lazy_equals_the_optimizer_on_each_steps_rows(name):
    tx, table = (
        getattr(optax, name)(optax.constant_schedule(0.1) if name != "rprop" else 0.1),
        PARAMS["embed"],
    )
    ids, values = np.array([[4, 1, -1, 4], [1, 2, 2, 7]]), normal(2, 2, 4, 3)
    got, got_state = train_rows(sparse.lazy(tx), table, ids, values, sum_duplicates=False)

    @jax.jit
    def reference(table):
        state = tx.init(table)
        for step_ids, step_values in zip(ids, values):
            selects = step_ids[None] == np.arange(7)[:, None]
            updates, new = tx.update((selects[..., None] * step_values).sum(1), state, table)
            listed = selects.any(1, keepdims=True)
            table, state = jax.tree.map(
                lambda a, b, listed=listed: jnp.where(listed, a, b) if a.ndim else a,
                (table + updates, new),
                (table, state),
            )
        return table, state

    assert_close((got, got_state), reference(table))


def test_lazy_with_dense_leaves_and_tables_of_one_length():
    params = {"a": jnp.ones((3, 2)), "b": jnp.ones((3, 2)), "w": jnp.ones((3, 2))}
    tx = sparse.lazy(optax.sgd(1.0, 0.5))

    def build(ids):
        a, b = (RowSparse.from_rows(i, jnp.ones(2), 3) for i in ids)
        return {"a": a, "b": b, "w": params["w"]}

    got, _ = train(tx, params, jnp.array([[0, 1], [0, 2]]), build)
    assert [got[k][:, 0].tolist() for k in "abw"] == [[-1.5, 1, 1], [1, 0, 0], [-1.5] * 3]


@pytest.mark.parametrize(
    "tx",
    [
        optax.adafactor(0.1),
        optax.lamb(0.1),
        optax.sm3(0.1),
        optax.adaptive_grad_clip(0.1),
        optax.noisy_sgd(0.1, key=0),
        optax.apply_every(2),
        optax.MultiSteps(optax.sgd(0.1), 2),
        optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(),
    ],
)
def test_lazy_refuses_what_it_would_get_wrong(tx):
    with pytest.raises(ValueError, match=r"sparse\.lazy cannot run"):
        run(sparse.lazy(tx), sparse.grad(loss, "embed"))


def test_lazy_may_depend_on_the_number_of_rows():
    by_size = optax.stateless_with_tree_map(lambda g, p: g / g.size)
    for tx in (by_size, optax.clip_by_block_rms(0.01)):
        assert_close(run(sparse.lazy(tx), sparse.grad(loss, "embed")), run(tx, jax.grad(loss)))


def test_a_mask_sees_a_tables_own_length():
    def trained(mask):
        return run(
            sparse.lazy(optax.adamw(0.1, weight_decay=1.0, mask=mask)), sparse.grad(loss, "embed")
        )

    by_length = trained(lambda p: jax.tree.map(lambda x: len(x) >= len(PARAMS["embed"]), p))
    assert_close(by_length, trained(sparse.labels("embed")))


@pytest.mark.slow
def test_lazy_takes_a_global_norm_of_the_gradient():
    tx = optax.chain(optax.clip_by_global_norm(0.3), optax.adagrad(0.1))
    grads = sparse.grad(loss, "embed", sum_duplicates=False)(PARAMS, BATCHES[0])
    got, expected = (
        t.update(g, tx.init(PARAMS))[0] for t, g in ((sparse.lazy(tx), grads), (tx, densify(grads)))
    )
    assert_close(densify(got), expected)


def overflowing_step(tx):
    @jax.jit
    def step(table, ids, entries):
        gradient = RowSparse.from_rows(ids, entries, 2, sum_duplicates=False)
        return rules.apply_gradients(tx, gradient, tx.init(table), table)[0]

    return step(jnp.zeros(2, "float16"), jnp.ones(2, int), jnp.full(2, 4e4, "float16")).tolist()


@pytest.mark.usefixtures("standard_promotion")
def test_float16_entries_whose_sum_overflows():
    assert overflowing_step(optax.apply_if_finite(rules.adam(0.5), 3)) == [0, -0.5]
    stock = optax.adam(0.5, eps=1e-3)
    assert overflowing_step(sparse.lazy(optax.apply_if_finite(stock, 3))) == [0, 0]
    assert overflowing_step(optax.apply_if_finite(sparse.lazy(stock), 3)) == [0, -0.5]
    assert overflowing_step(optax.apply_if_finite(sparse.lazy(optax.sgd(2.0**-10)), 3)) == [
        0,
        -78.125,
    ]


@pytest.mark.parametrize(("is_listed", "expected"), [(False, 0.0), (True, -0.5)])
def test_a_row_that_is_read_without_a_gradient_stands_still(is_listed, expected):
    def loss(params, ids):
        trained, target = params["t"][ids[0]], params["t"][ids[1]]
        return (trained * jax.lax.stop_gradient(target)).sum() + (
            0 * target.sum() if is_listed else 0
        )

    trainer = sparse.Trainer(loss, optax.sgd(1.0, 0.5), "t", exact=False)
    run = trainer.init({"t": jnp.ones((8, 2))})
    for ids in ([3, 5], [5, 3]):
        run, _ = trainer.step(run, jnp.array(ids))
    assert trainer.params(run)["t"][3, 0] == expected
