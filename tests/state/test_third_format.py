"""Runs and states of format 3, whose long tables owe steps, are upgraded whole."""

import flax.serialization
import frozen_runs
import jax
import long_runs
import numpy as np
import optax
import pytest
import skipping_runs
from helpers import assert_close
from long_runs import BATCHES, LOOPS, RUNS, SAVED, loss, saved, weights
from training import advance, densely

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")
IN_EVERY_FILE = "momentum", "ring, injected", "lazy, average"
CASES = [(x, "pickle") for x in RUNS] + [
    (x, y) for x in IN_EVERY_FILE for y in ("orbax", "msgpack")
]
# Ten times as far as dense training itself ends, if it starts one unit in the last place away.
ROUNDING = {"amsgrad": 3e-4, "ring, injected rmsprop": 4e-2}


def expected(name):
    """The parameters after all the batches, and their moving average."""
    if "lazy" not in name:
        return densely(RUNS[name][0], weights(), BATCHES, loss)[::2]
    tx, params, average = sparse.lazy(RUNS[name][0]), weights(), weights()
    state = tx.init(params)
    for ids in BATCHES:
        params, state = rules.apply_gradients(
            tx, sparse.grad(loss, "t")(params, ids), state, params
        )
        average = optax.incremental_update(params, average, 0.1)
    return params, average


@pytest.mark.quick("ring, injected-orbax")
@pytest.mark.parametrize(("name", "library"), CASES)
def test_a_run_carries_on(name, library):
    trainer, (params, average) = long_runs.trainer(name), expected(name)
    run = advance(trainer, trainer.upgrade(saved(name, library), weights()), BATCHES[SAVED:])
    assert_close(trainer.params(run), params, 1e-4, ROUNDING.get(name, 1e-5))
    if "average" in RUNS[name][1]:
        assert_close(trainer.params(run, averaged=True), average, 1e-4, 1e-5)


@pytest.mark.quick("pickle-ring, injected")
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("library", ["pickle", "orbax", "msgpack"])
def test_a_state_of_sparse_exact_becomes_a_dense_loops(name, library):
    tx, pair = RUNS[name][0], saved(f"loop, {name}", library)
    params, state = pair.values() if isinstance(pair, dict) else pair
    dense = densely(tx, weights(), BATCHES[:SAVED], loss)[:2]
    assert not np.allclose(params["t"], dense[0]["t"], atol=1e-3)
    assert_close(sparse.upgrade(tx, params, state), dense, 1e-4, 1e-5)


def test_without_the_upgrade_the_error_names_it():
    trainer, (params, state) = long_runs.trainer("momentum"), saved("loop, momentum", "pickle")
    for use in (
        lambda: trainer.params(saved("momentum", "pickle")),
        lambda: flax.serialization.from_state_dict(
            trainer.init(params), saved("momentum", "msgpack")
        ),
        lambda: RUNS["momentum"][0].update(params, state),
        lambda: rules.export_slots(RUNS["momentum"][0], state),
        lambda: trainer.init(params, opt_state=state),
    ):
        with pytest.raises((TypeError, ValueError), match="upgrade"):
            use()


def test_another_optimizer_is_refused():
    params, state = saved("loop, ring, injected", "pickle")
    with pytest.raises(ValueError, match="not from this optimizer"):
        sparse.upgrade(optax.adam(0.1), params, state)


@pytest.mark.slow
def test_a_run_of_this_format_opens_with_no_target_and_keeps_its_fingerprint():
    trainer = long_runs.trainer("ring, scheduled")
    run = advance(trainer, trainer.init(weights()), BATCHES[:3])
    plain = flax.serialization.msgpack_restore(flax.serialization.to_bytes(run))
    assert_close(trainer.upgrade(plain, weights()), run, 0, 0)
    other = sparse.Trainer(loss, optax.sgd(long_runs.beta, 0.9), "t", average=0.9)
    with pytest.raises(ValueError, match="another chain"):
        other.upgrade(plain, weights())
    unmarked = run._replace(state=run.state._replace(fingerprint_else_upgrade=None))
    assert_close(trainer.upgrade(jax.device_get(unmarked), weights()), run, 0, 0)


def test_an_upgrade_that_cannot_be_made_names_the_cause():
    tx, old = RUNS["momentum"][0], saved("momentum", "pickle")
    exact, lazy = (sparse.Trainer(loss, tx, "t", exact=x) for x in (True, False))
    new = exact.init(weights())
    for run in (old, saved("momentum", "msgpack"), new):
        with pytest.raises(ValueError, match="saved in exact mode"):
            lazy.upgrade(run, weights())
    for unread in ("runs/42", b"bytes"):
        with pytest.raises(TypeError, match="Read a file first"):
            exact.upgrade(unread, weights())
    with pytest.raises(TypeError, match="the whole run"):
        sparse.upgrade(tx, new.stored, new.state)


@pytest.mark.slow
def test_the_parameters_may_be_only_their_types():
    trainer = long_runs.trainer("momentum")
    run = trainer.upgrade(saved("momentum", "pickle"), jax.eval_shape(weights))
    dense = densely(RUNS["momentum"][0], weights(), BATCHES[:SAVED], loss)[0]
    assert_close(trainer.params(run), dense, 1e-4, 1e-5)


def unpacked(name):
    data = (long_runs.FOLDER.parent / f"{name}.msgpack").read_bytes()
    return flax.serialization.msgpack_restore(data)


def after(model, tx, batches):
    """The parameters and the state of dense training."""
    stacked = jax.tree.map(lambda *x: np.stack(x), *batches)
    return densely(tx, model.weights(), stacked, model.loss)[:2]


def assert_upgrades_to_dense(model, old, tx, tables, batches):
    trainer = sparse.Trainer(model.loss, tx, tables)
    run = trainer.upgrade(old, model.weights())
    dense = after(model, tx, batches)
    assert_close((trainer.params(run), trainer.opt_state(run)), dense, 1e-4, 1e-6)


@pytest.mark.quick("frozen after adam")
@pytest.mark.parametrize("name", frozen_runs.RUNS)
def test_a_run_with_a_frozen_table(name):
    tx, batches = frozen_runs.RUNS[name]
    assert_upgrades_to_dense(frozen_runs, unpacked("third-frozen")[name], tx, ["a", "b"], batches)


@pytest.mark.quick("no table")
@pytest.mark.parametrize("name", skipping_runs.RUNS)
def test_a_run_that_skipped_steps_or_had_no_table(name):
    tx, tables, batches = skipping_runs.RUNS[name]
    assert_upgrades_to_dense(skipping_runs, unpacked("third-skips")[name], tx, tables, batches)


@pytest.mark.quick("both inside")
@pytest.mark.parametrize("name", skipping_runs.LOOPS)
def test_a_state_whose_clock_only_some_skipped_steps_stopped(name):
    tx = skipping_runs.LOOPS[name](lambda inner: inner)
    got = sparse.upgrade(tx, *unpacked("third-skips")[name].values())
    assert_close(got, after(skipping_runs, tx, skipping_runs.BATCHES), 1e-4, 1e-6)
