"""Small cases with worked values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import every_kind, make, train, train_rows

import optim_rules as rules
from optim_rules.dialects import caffe2, keras, keras_legacy, paddle, pytorch, tf1
from optim_rules.sparse import RowSparse


def falling(count):
    return jnp.where(count == 0, 0.1, 0.01)


@pytest.mark.parametrize(
    ("tx", "gradients", "expected"),
    [
        (tf1.rmsprop(0.1, epsilon=0), [1.0], -0.1),
        (rules.rmsprop(0.1, eps=0), [1.0], -0.31623),
        (pytorch.rmsprop(1, 0.99, 0.01), [0.1], -5.0),
        (rules.rmsprop(1, 0.99, 0.01), [0.1], -0.99504),
        (tf1.adam(1, epsilon=1e-5), [1e-5], -0.030653),
        (pytorch.adam(1, eps=1e-5), [1e-5], -0.5),
        (pytorch.sgd(falling, 0.9), [1.0, 1.0], -0.119),
        (tf1.sgd(falling, 0.9), [1.0, 1.0], -0.119),
        (caffe2.sgd(falling, 0.9), [1.0, 1.0], -0.2),
        (keras.sgd(falling, 0.9), [1.0, 1.0], -0.2),
        (rules.rmsprop(1, 0, 0), [3 + 4j], -0.6 - 0.8j),
        (pytorch.rmsprop(1, 0, 0), [3 + 4j], -1 - 1j),
        (pytorch.adagrad(1, initial_accumulator_value=9), [4 + 4j], -0.8 - 0.8j),
        (paddle.sgd(1, rescale_grad=0.25), [2.0], -0.5),
        (rules.sgd(1, lambda count: 0.25 * count.astype(float)), [4.0, 0.0, 0.0], -5.5),
        (keras_legacy.sgd(lr=0.5), [1.0], -0.5),
        (keras_legacy.adagrad(1, 0, epsilon=0), [1e-7], -0.5),
        (keras.sgd(1, clipvalue=2), [-5.0], 2.0),
    ],
)
def test_rule(tx, gradients, expected):
    gradients = jnp.array(gradients)
    assert train(tx, jnp.zeros((), gradients.dtype), gradients)[0] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("dialect", [keras, keras_legacy])
def test_keras_clips_each_leaf_or_all_together(dialect):
    params, grads = [jnp.zeros(())] * 2, [jnp.array([3.0]), jnp.array([4.0])]
    assert train(dialect.sgd(1, clipnorm=3.5), params, grads)[0] == pytest.approx([-3, -3.5])
    assert train(dialect.sgd(1, global_clipnorm=1), params, grads)[0] == pytest.approx([-0.6, -0.8])
    tx = dialect.sgd(1, clipnorm=1)
    table, _ = train_rows(tx, jnp.zeros(2), [[1, 1]], [[3.0, 4.0]], sum_duplicates=False)
    assert table.tolist() == pytest.approx([0, -1.4])


def test_duplicates_are_summed_before_they_are_squared():
    tx = rules.adagrad(1, 0, 0)
    table, state = train_rows(tx, jnp.zeros(2), [[1, 1]], [[1.0, 1.0]], sum_duplicates=False)
    assert table.tolist() == [0, -1]
    assert rules.export_slots(tx, state)["sum_of_squares"].tolist() == [0, 4]


def test_lazy_rows_stop_while_absent():
    table, _ = train_rows(rules.sgd(1, 0.9), jnp.zeros(2), [[0], [1]], [[1.0], [0.0]])
    assert table[0] == -1
    table, _ = train_rows(rules.adamw(1, weight_decay=0.1), jnp.ones(2), [[1], [1]], [[0.0], [0.0]])
    assert table.tolist() == pytest.approx([1, 0.81])


def test_rowwise_adagrad_keeps_one_accumulator():
    tx = caffe2.rowwise_adagrad(1)
    _, state = train_rows(tx, jnp.zeros((1, 2)), [[0]], [[[3.0, 4.0]]])
    assert rules.export_slots(tx, state)["moment"].tolist() == [12.5]


def test_paddle_adam_is_lazy_only_when_asked():
    ids, values = [[0], [1]], [[1.0], [0.0]]
    options = dict(learning_rate=1, beta1=0.5, beta2=0.5, epsilon=0)
    assert train_rows(paddle.adam(**options, lazy_mode=True), jnp.zeros(2), ids, values)[0][0] == -1
    dense, _ = train_rows(paddle.adam(**options), jnp.zeros(2), ids, values)
    assert dense[0] == pytest.approx(-1 - 3**-0.5)


@every_kind
def test_nan_stays_in_its_row_and_padding_is_ignored(name):
    tx = make(name, weight_decay=0.0)
    ids, values = [[2, -1, 0]], [[1.0, np.nan, np.nan]]
    table, state = train_rows(tx, jnp.zeros(4), ids, values, sum_duplicates=False)
    assert np.isnan(table[0]) and table[2] < 0 and table[1] == table[3] == 0
    assert all(np.isfinite(slot[1:]).all() for slot in rules.export_slots(tx, state).values())


@every_kind
def test_an_empty_step_changes_no_row(name):
    tx = make(name, weight_decay=0.0)
    table, state = train_rows(tx, jnp.ones((3, 2)), np.zeros((1, 0), int), np.zeros((1, 0, 2)))
    assert (table == 1).all() and state.count == 1


@pytest.mark.parametrize("name", ["adamw", "rmsprop", "caffe2.sgd"])
def test_padding_gets_a_zero_update_so_that_later_norms_are_right(name):
    tx, table = make(name), jnp.ones(3)
    _, state = train(tx, table, jnp.ones((1, 3)))
    rows = RowSparse.from_rows([1, -1, 3], [1.0, 1.0, 1.0], 3, sum_duplicates=False)
    values = tx.update(rows, state, table)[0].values
    assert values[0] < 0 and values[1:].tolist() == [0, 0]


@pytest.mark.parametrize("injected", [False, True])
@pytest.mark.parametrize(
    ("momenta", "dampening", "expected"),
    [
        ([0, 0.5, 0.5], 0.0, -1 - 1 - 1.5),
        ([0.5, 0, 0.5], 0.0, -1 - 1 - 1.5),
        ([0, 0.5, 0.5], 0.75, -1 - 1 - 0.75),
        ([0.5, 0, 0.5], 0.75, -1 - 1 - 0.75),
    ],
)
def test_pytorch_has_no_buffer_while_its_momentum_is_zero(momenta, dampening, expected, injected):
    build = optax.inject_hyperparams(pytorch.sgd) if injected else pytorch.sgd
    tx = build(1.0, lambda count: jnp.array(momenta)[count], dampening)
    assert train(tx, jnp.zeros(1), jnp.ones((3, 1)))[0].tolist() == [expected]


def test_adadelta_without_a_rate_has_optaxs_sign():
    ours, theirs = (
        train(x.adadelta(None), jnp.zeros(1), jnp.ones((1, 1)))[0] for x in (rules, optax)
    )
    assert ours > 0 and np.allclose(ours, theirs)


@pytest.mark.parametrize("rho", [0.0, jnp.array(0.0)], ids=["number", "array"])
def test_adadeltas_derivative_at_a_zero_gradient(rho):
    tx = rules.adadelta(1.0, rho)
    assert jax.grad(lambda g: tx.update(g, tx.init(g))[0])(jnp.array(0.0)) == pytest.approx(-1)
