"""Exact mode around our rules equals dense training."""

import re

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import FACTORIES, assert_close, assert_costs_rows, densify, make, normal
from training import changing, loss, skewed_ids, start

import optim_rules as rules
from optim_rules import sparse
from optim_rules._state import ExactState
from optim_rules.dialects import keras

pytestmark = pytest.mark.usefixtures("standard_dtypes")


def run(tx, params, batches, state=None, exact=None, loss=loss):
    def step(carry, ids):
        params, state = carry
        if exact:
            grads = sparse.grad(loss, "embed", read=sparse.catch_up(exact, state))(params, ids)
        else:
            grads = jax.grad(loss)(params, ids)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, tx.init(params) if state is None else state), batches)[0]


AGAINST_OPTAX = {
    "momentum": ("sgd", dict(learning_rate=changing(0.1), momentum=0.9)),
    "momentum 0.99": ("sgd", dict(learning_rate=changing(0.01), momentum=0.99)),
    "nesterov": ("sgd", dict(learning_rate=changing(0.1), momentum=0.9, nesterov=True)),
    "constant nesterov": ("sgd", dict(learning_rate=0.01, momentum=0.99, nesterov=True)),
    "rmsprop": ("rmsprop", dict(learning_rate=changing(1e-3), eps=1e-4)),
    "rmsprop, all on": (
        "rmsprop",
        dict(
            learning_rate=changing(3e-4),
            eps=1e-4,
            centered=True,
            momentum=0.9,
            bias_correction=True,
        ),
    ),
    "adadelta": ("adadelta", dict(learning_rate=changing(1.0))),
    "adagrad": ("adagrad", dict(learning_rate=changing(0.3))),
    "adam": ("adam", dict(learning_rate=changing(0.01))),
    "adam, large eps": ("adam", dict(learning_rate=0.01, b2=0.9, eps=0.01, nesterov=True)),
    "adam, eps_root": ("adam", dict(learning_rate=0.01, b2=0.95, eps_root=1e-4)),
    "adamw": ("adamw", dict(learning_rate=changing(0.01), weight_decay=0.2)),
    "masked adamw": ("adamw", dict(learning_rate=0.01, weight_decay=0.2, mask=sparse.labels("w"))),
}


IN_FLOAT32 = "momentum 0.99", "rmsprop, all on", "adadelta", "adagrad", "adamw"


@pytest.mark.quick("adamw-float64", "constant nesterov-float64")
@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((c, "float64") for c in AGAINST_OPTAX), *((c, "float32") for c in IN_FLOAT32)],
)
def test_1000_steps_equal_dense_optax(case, dtype):
    name, kwargs = AGAINST_OPTAX[case]
    clip, batches = optax.clip_by_global_norm(1.0), skewed_ids(1000)
    with jax.enable_x64(dtype == "float64"):
        tx = sparse.exact(getattr(rules, name)(**kwargs), "embed")
        got, _ = sparse.flush(tx, *run(optax.chain(clip, tx), start(), batches, exact=tx))
        expected, _ = run(optax.chain(clip, getattr(optax, name)(**kwargs)), start(), batches)
        assert_close(got, expected, 0, 1e-8 if dtype == "float64" else 1e-4)


# The other dialects repeat these chains under other names.
DISTINCT = "caffe2.rowwise_adagrad", "caffe2.sgd", "keras.adamw", "pytorch.rmsprop", "tf1.adam"
DIALECTS = {name: (name, {}) for name in DISTINCT} | {
    "L2 and dampening": ("pytorch.sgd", dict(lr=0.05, weight_decay=0.1, dampening=0.5)),
    "L2 and nesterov": (
        "paddle.sgd",
        dict(learning_rate=0.05, weight_decay=0.1, use_nesterov=True),
    ),
    "L2 alone": ("pytorch.sgd", dict(momentum=0, weight_decay=0.1)),
    "decoupled momentum": ("keras.rmsprop", dict(weight_decay=0.1, clipnorm=1.0)),
    "constant decoupled": ("keras.sgd", dict(learning_rate=0.05, weight_decay=0.1)),
    "constant adamw": ("pytorch.adamw", dict(lr=0.01, weight_decay=0.5, amsgrad=False, eps=0.01)),
    "fading adagrad": ("caffe2.adagrad", dict(decay=0.9)),
}


@pytest.mark.quick("caffe2.rowwise_adagrad", "L2 and dampening")
@pytest.mark.parametrize("case", DIALECTS)
def test_dialects_equal_their_own_dense_training(case, x64):
    name, kwargs = DIALECTS[case]
    dense, batches = make(name, changing(0.01), **kwargs), skewed_ids(200)
    tx = sparse.exact(dense, "embed")
    params, state = sparse.flush(tx, *run(tx, start(), batches, exact=tx))
    assert isinstance(state, ExactState)  # As released.
    assert_close((params, state.inner), run(dense, start(), batches), 1e-8, 1e-8)


@pytest.mark.parametrize("name", [x for x in FACTORIES if not re.search("lion|adamax|nadam", x)])
def test_rules_with_a_closed_form_keep_the_first_format(name):
    tx = sparse.exact(make(name, wavy), "embed")
    assert isinstance(jax.eval_shape(tx.init, start()), ExactState)


def test_keras_still_squares_duplicates_first():
    dense, p = keras.rmsprop(0.1), {"t": jnp.zeros(2)}
    tx = sparse.exact(dense, "t")
    grads = {"t": sparse.RowSparse.from_rows([1, 1], [3.0, 4.0], 2, sum_duplicates=False)}
    assert_close(densify(tx.update(grads, tx.init(p))[0]), dense.update(grads, dense.init(p))[0])


def first_row(params, ids):
    return params["embed"][ids] * (ids == 0)


@pytest.mark.parametrize(
    ("rule", "first", "batches", "expected"),
    [(rules.sgd(1, 0.9), 0.0, [0, 1], -1.9), (rules.adamw(1, weight_decay=0.1), 1.0, [1, 1], 0.81)],
)
def test_worked_cases(rule, first, batches, expected):
    tx, params = sparse.exact(rule, "embed"), {"embed": jnp.full(2, first)}
    params, _ = sparse.flush(tx, *run(tx, params, jnp.array(batches), exact=tx, loss=first_row))
    assert params["embed"][0] == pytest.approx(expected)


def wavy(count):
    return 0.01 + 0.005 * jnp.sin(count.astype(float) / 1000) + 0.002 * (count % 3)


@pytest.mark.quick("sgd-kwargs0-*", "*-300")
@pytest.mark.parametrize(
    ("name", "kwargs", "first", "gap"),
    [
        ("sgd", dict(learning_rate=0.01, momentum=0.99999), 5, 10**6),
        ("sgd", dict(learning_rate=wavy, momentum=0.99), 5, 10**6),
        ("adamw", dict(learning_rate=wavy, weight_decay=1e-4), 5, 10**6),
        ("adamw", dict(learning_rate=wavy, weight_decay=0.1), 2**22 - 100, 300),
    ],
)
def test_long_gaps(name, kwargs, first, gap, x64):
    dense, params = getattr(optax, name)(**kwargs), {"embed": normal(0, 2)}
    tx = sparse.exact(getattr(rules, name)(**kwargs), "embed")
    ones = {"embed": jnp.ones(2)}
    slots = {"trace": ones} if name == "sgd" else {"mu": ones, "nu": ones}
    state = rules.import_slots(tx, params, slots, first)
    state = state._replace(inner=state.inner._replace(count=state.inner.count + gap))

    def idle(_, carry):
        updates, state = dense.update(optax.tree.zeros_like(params), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    dense_state = jax.tree.map(lambda x: x + (1 if x.ndim else first), dense.init(params))
    expected, _ = jax.lax.fori_loop(0, gap, idle, (params, dense_state))
    assert_close(sparse.flush(tx, params, state)[0], expected, 1e-9, 1e-9)


def test_scheduled_decay_stays_precise_late_in_a_float32_run():
    tx = sparse.exact(keras.sgd(lambda count: 0.1, weight_decay=0.1), "embed")
    params = {"embed": jnp.ones(1)}
    state = rules.import_slots(tx, params, {}, 4_000_000)
    state = state._replace(inner=state.inner._replace(count=state.inner.count + 100))
    assert sparse.flush(tx, params, state)[0]["embed"][0] == pytest.approx(0.99**100, 1e-5)


@pytest.mark.slow
def test_flushing_and_saving_in_mid_run_change_nothing(x64):
    kwargs, batches = dict(learning_rate=changing(0.01), weight_decay=0.1), skewed_ids(300)
    tx = sparse.exact(rules.adamw(**kwargs), "embed")
    advance = jax.jit(lambda params, state, batches: run(tx, params, batches, state, tx))
    once = sparse.flush(tx, *advance(start(), tx.init(start()), batches[:100]))
    twice = sparse.flush(tx, *once)
    assert_close(twice, once, 0, 0)
    saved = flax.serialization.to_bytes(advance(*twice, batches[100:200]))
    restored = flax.serialization.from_bytes((start(), tx.init(start())), saved)
    got, _ = sparse.flush(tx, *advance(*restored, batches[200:]))
    assert_close(got, run(optax.adamw(**kwargs), start(), batches)[0], 0, 1e-8)


def test_inside_partition_and_apply_if_finite(x64):
    def wrap(tx):
        groups = optax.partition({True: tx, False: optax.sgd(0.1)}, sparse.labels("embed"))
        return optax.apply_if_finite(groups, 9)

    def poisoned(params, ids):
        return loss(params, ids) * jnp.where(ids[0] == 3, jnp.nan, 1)

    tx, batches = sparse.exact(rules.sgd(0.1, 0.9), "embed"), skewed_ids(100)
    got, state = sparse.flush(tx, *run(wrap(tx), start(), batches, exact=tx, loss=poisoned))
    assert state.total_notfinite > 0
    assert_close(got, run(wrap(optax.sgd(0.1, 0.9)), start(), batches, loss=poisoned)[0], 0, 1e-10)


def test_reads_are_current_under_control_flow_and_stop_gradient(x64):
    def tangled(params, ids):
        table = params["embed"]
        rows = jax.lax.map(lambda i: table[i] * jax.lax.stop_gradient(table)[i // 2], ids)
        stray = table.at[ids * 40].get(mode="fill", fill_value=0.5) + table[ids + 290]
        return jnp.sin(rows + stray + table[ids, 1:2]).mean()

    tx, batches = sparse.exact(rules.sgd(0.1, 0.9), "embed"), skewed_ids(30)
    got, _ = sparse.flush(tx, *run(tx, start(), batches, exact=tx, loss=tangled))
    assert_close(got, run(optax.sgd(0.1, 0.9), start(), batches, loss=tangled)[0], 0, 1e-10)


def test_rules_that_stand_still_need_no_read_and_allow_an_injected_rate():
    def build(learning_rate):
        return sparse.exact(rules.rmsprop(learning_rate), "embed")

    def two_steps(factory, gradient):
        tx, params = (
            optax.inject_hyperparams(factory, ("decay", "eps")[: 2 * (factory is optax.rmsprop)])(
                0.1
            ),
            start(),
        )
        state = tx.init(params)
        step = jax.jit(lambda p, s, ids: (densify((r := tx.update(gradient(p, ids), s))[0]), r[1]))
        for rate, ids in ((0.1, [0, 1]), (0.2, [2, 2]), (0.3, [0, 2])):
            state.hyperparams["learning_rate"] = jnp.float32(rate)
            updates, state = step(params, state, jnp.array(ids))
            params = optax.apply_updates(params, updates)
        return params

    assert_close(
        two_steps(build, sparse.grad(loss, "embed")), two_steps(optax.rmsprop, jax.grad(loss))
    )


def test_a_dense_gradient_catches_up_a_table_that_stands_still():
    tx, params, ids = sparse.exact(rules.rmsprop(0.01), "embed"), start(), skewed_ids(20)
    params, state = run(tx, params, ids[:10], exact=tx)
    got, _ = sparse.flush(tx, *run(tx, params, ids[10:], state))
    assert_close(got, run(optax.rmsprop(0.01), start(), ids)[0], 1e-4, 1e-5)


@pytest.mark.quick("kernels-ada[mg]*")
@pytest.mark.parametrize("case", ["momentum", "rmsprop, all on", "adadelta", "adagrad", "adamw"])
def test_costs_one_integer_a_row_and_no_scratch(case, cpu_backend):
    name, kwargs = AGAINST_OPTAX[case]
    lazy, rows = getattr(rules, name)(**kwargs), 100_003
    tx, params = sparse.exact(lazy, "embed"), {"embed": jax.ShapeDtypeStruct((rows, 8), "float32")}

    def step(params, state, ids):
        read = sparse.catch_up(tx, state)
        value, grads = sparse.value_and_grad(lambda p: p["embed"][ids].sum(), "embed", read=read)(
            params
        )
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, ids = jax.eval_shape(tx.init, params), jnp.zeros(16, int)
    sizes = [
        sum(x.size for x in jax.tree.leaves(s)) for s in (state, jax.eval_shape(lazy.init, params))
    ]
    assert sizes[0] == sizes[1] + rows
    assert_costs_rows(step, params, state, ids, rows=rows)
    assert jax.export.export(jax.jit(step), platforms=["tpu", "cuda"])(params, state, ids).out_avals
