"""Exact mode around our rules equals dense training."""

import re

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import FACTORIES, assert_close, assert_costs_rows, make, normal
from training import assert_equals_dense, changing, keeps_history, loss, skewed_ids, start, train

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import keras

pytestmark = pytest.mark.usefixtures("standard_dtypes", "by_row")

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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((c, "float64") for c in AGAINST_OPTAX), *((c, "float32") for c in IN_FLOAT32)],
)
def test_1000_steps_equal_dense_optax(case, dtype):
    name, kwargs = AGAINST_OPTAX[case]
    clip, batches = optax.clip_by_global_norm(1.0), skewed_ids(1000)
    with jax.enable_x64(dtype == "float64"):
        got, _ = train(optax.chain(clip, getattr(rules, name)(**kwargs)), start(), batches)
        expected, _ = train(
            optax.chain(clip, getattr(optax, name)(**kwargs)), start(), batches, tables=None
        )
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


@pytest.mark.quick("caffe2.rowwise_adagrad")
@pytest.mark.parametrize("case", DIALECTS)
def test_dialects_equal_their_own_dense_training(case, x64):
    name, kwargs = DIALECTS[case]
    assert_equals_dense(make(name, changing(0.01), **kwargs), start(), skewed_ids(200))


@pytest.mark.parametrize("name", [x for x in FACTORIES if not re.search("lion|adamax|nadam", x)])
def test_rules_with_a_closed_form_need_no_ring(name):
    assert not keeps_history(make(name, wavy))


def first_row(params, ids):
    return params["embed"][ids] * (ids == 0)


@pytest.mark.quick("rule0-0.0-batches0--1.9")
@pytest.mark.parametrize(
    ("rule", "first", "batches", "expected"),
    [(rules.sgd(1, 0.9), 0.0, [0, 1], -1.9), (rules.adamw(1, weight_decay=0.1), 1.0, [1, 1], 0.81)],
)
def test_worked_cases(rule, first, batches, expected):
    params, _ = train(rule, {"embed": jnp.full(2, first)}, jnp.array(batches), first_row)
    assert params["embed"][0] == pytest.approx(expected)


def after_a_gap(tx, params, slots, first, gap):
    """The parameters, when no row has been read in the last `gap` steps."""
    trainer = sparse.Trainer(first_row, tx, "embed")
    run = trainer.init(params, opt_state=rules.import_slots(tx, params, slots, first + gap))
    clock = jax.tree.map(lambda now: now + gap, run.state.clock)
    return trainer.params(run._replace(state=run.state._replace(clock=clock)))


def wavy(count):
    return 0.01 + 0.005 * jnp.sin(count.astype(float) / 1000) + 0.002 * (count % 3)


@pytest.mark.quick("sgd-kwargs0-5-1000000")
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
    ones = {"embed": jnp.ones(2)}
    slots = {"trace": ones} if name == "sgd" else {"mu": ones, "nu": ones}
    got = after_a_gap(getattr(rules, name)(**kwargs), params, slots, first, gap)

    def idle(_, carry):
        updates, state = dense.update(optax.tree.zeros_like(params), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    dense_state = jax.tree.map(lambda x: x + (1 if x.ndim else first), dense.init(params))
    expected, _ = jax.lax.fori_loop(0, gap, idle, (params, dense_state))
    assert_close(got, expected, 1e-9, 1e-9)


def test_scheduled_decay_stays_precise_late_in_a_float32_run():
    tx = keras.sgd(lambda count: 0.1, weight_decay=0.1)
    got = after_a_gap(tx, {"embed": jnp.ones(2)}, {}, 4_000_000, 100)
    assert got["embed"][0] == pytest.approx(0.99**100, 1e-5)


DECAYS = {
    "constant": keras.sgd(0.1, weight_decay=0.5),
    "scheduled": keras.sgd(lambda count: 0.1 + 0 * count, weight_decay=0.5),
    "series": keras.sgd(lambda count: 0.1 + 0 * count, 0.99, weight_decay=0.5),
    "injected": optax.inject_hyperparams(keras.sgd)(0.1, weight_decay=0.5),
}


@pytest.mark.quick("constant", "series")
@pytest.mark.parametrize("case", DECAYS)
def test_a_row_that_decays_for_long_keeps_its_digits(case):
    params = {"embed": jnp.ones(2)}
    got, _ = train(DECAYS[case], params, jnp.zeros(600, int), first_row)
    assert got["embed"][1] / 0.95**600 == pytest.approx(1, 1e-3)


@pytest.mark.slow
def test_flushing_and_saving_in_mid_run_change_nothing(x64):
    kwargs, batches = dict(learning_rate=changing(0.01), weight_decay=0.1), skewed_ids(300)
    trainer = sparse.Trainer(loss, rules.adamw(**kwargs), "embed")
    advance = jax.jit(lambda run, batches: jax.lax.scan(trainer.step, run, batches)[0])
    once = trainer.flush(advance(trainer.init(start()), batches[:100]))
    twice = trainer.flush(jax.tree.map(jnp.copy, once))
    assert_close(twice, once, 0, 0)
    saved = flax.serialization.to_bytes(advance(twice, batches[100:200]))
    restored = flax.serialization.from_bytes(trainer.init(start()), saved)
    got = trainer.params(advance(restored, batches[200:]))
    assert_close(got, train(optax.adamw(**kwargs), start(), batches, tables=None)[0], 0, 1e-8)


def test_inside_partition_and_apply_if_finite(x64):
    def wrap(tx):
        groups = optax.partition({True: tx, False: optax.sgd(0.1)}, sparse.labels("embed"))
        return optax.apply_if_finite(groups, 9)

    def poisoned(params, ids):
        return loss(params, ids) * jnp.where(ids[0] == 3, jnp.nan, 1)

    got, state = train(wrap(rules.sgd(0.1, 0.9)), start(), skewed_ids(100), poisoned)
    assert state.total_notfinite > 0
    expected, _ = train(wrap(optax.sgd(0.1, 0.9)), start(), skewed_ids(100), poisoned, None)
    assert_close(got, expected, 0, 1e-10)


@pytest.mark.slow
def test_reads_are_current_under_control_flow_and_stop_gradient(x64):
    def tangled(params, ids):
        table = params["embed"]
        rows = jax.lax.map(lambda i: table[i] * jax.lax.stop_gradient(table)[i // 2], ids)
        stray = table.at[ids * 40].get(mode="fill", fill_value=0.5) + table[ids + 290]
        return jnp.sin(rows + stray + table[ids, 1:2]).mean()

    assert_equals_dense(rules.sgd(0.1, 0.9), start(), skewed_ids(30), tangled, 1e-10)


@pytest.mark.slow
def test_an_injected_rate_under_a_rule_whose_rows_stand_still():
    tx = optax.inject_hyperparams(rules.rmsprop)(changing(0.1))
    assert_equals_dense(tx, start(), skewed_ids(20), tolerance=1e-4)


@pytest.mark.quick("kernels-adagrad")
@pytest.mark.parametrize("case", ["momentum", "rmsprop, all on", "adadelta", "adagrad", "adamw"])
def test_costs_one_integer_a_row_and_no_scratch(case, cpu_backend):
    name, kwargs = AGAINST_OPTAX[case]
    tx, rows, ids = getattr(rules, name)(**kwargs), 100_003, jnp.zeros(16, int)
    params = {"embed": jax.ShapeDtypeStruct((rows, 8), "float32")}
    trainer = sparse.Trainer(lambda p, ids: p["embed"][ids].sum(), tx, "embed")
    run = jax.eval_shape(trainer.init, params)
    ours, dense = (
        sum(x.size for x in jax.tree.leaves(s))
        for s in (run.state, jax.eval_shape(tx.init, params))
    )
    flags = sum(x.size for x in jax.tree.leaves(run.state.clock["spoiled"]))
    assert flags < 5 and ours - dense - flags == 2 + (0 if case == "adagrad" else rows)
    assert_costs_rows(lambda run, _, ids: trainer.step(run, ids), run, (), ids, rows=rows)
    assert jax.export.export(jax.jit(trainer.step), platforms=["tpu", "cuda"])(run, ids).out_avals
