"""Runs that the second release saved, which owe real steps, open whole and carry on."""

import functools
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import second_format
from helpers import assert_close
from second_format import BATCHES, FOLDER, LOOPS, RUNS, SAVED, advance, advance_loop, loss, weights

from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")
STEMS = sorted(path.with_suffix("") for path in FOLDER.resolve().glob("second-optax-*.pickle"))
trainer_of = functools.cache(second_format.trainer)


@functools.cache
def fresh(name):
    if name in RUNS:
        return second_format.fresh(name, trainer_of(name))
    name = name.removeprefix("loop, ")
    return weights(name), sparse.exact(RUNS[name][0], ["t", "u"]).init(weights(name))


@functools.cache
def pickled(stem):
    return pickle.loads(stem.with_name(f"{stem.name}.pickle").read_bytes())


@functools.cache
def from_orbax(stem):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(f"{stem}.orbax", {x: fresh(x) for x in (*pickled(stem), "nnx")})


def dense_training(name):
    """The parameters after all the batches, and their moving average."""
    tx = optax.with_extra_args_support(RUNS[name][0])

    def step(carry, ids):
        params, state, average = carry
        value, grads = jax.value_and_grad(loss)(params, ids)
        updates, state = tx.update(grads, state, params, value=value)
        params = optax.apply_updates(params, updates)
        return (params, state, optax.incremental_update(params, average, 0.1)), None

    start = weights(name)
    return jax.lax.scan(step, (start, tx.init(start), start), BATCHES)[0][::2]


@pytest.mark.parametrize("stem", STEMS, ids=lambda stem: stem.name)
def test_each_way_of_saving_fits_todays_tree(stem):
    targets = {name: fresh(name) for name in pickled(stem)}
    assert targets.keys() == {*RUNS, *(f"loop, {name}" for name in LOOPS)} - {"nnx"}
    assert jax.tree.map(jax.typeof, targets) == jax.tree.map(jax.typeof, pickled(stem))
    saved = stem.with_name(f"{stem.name}.msgpack").read_bytes()
    assert_close(flax.serialization.from_bytes(targets, saved), pickled(stem), 0, 0)
    assert_close({name: from_orbax(stem)[name] for name in targets}, pickled(stem), 0, 0)


@pytest.mark.quick("series*", "ring, ours", "ring, injected")
@pytest.mark.parametrize("name", [name for name in RUNS if name != "nnx"])
def test_a_saved_run_is_todays_and_carries_on(name):
    trainer, (params, average) = trainer_of(name), dense_training(name)
    today = advance(trainer, second_format.fresh(name, trainer), BATCHES[:SAVED])
    for saved in (pickled(stem)[name] for stem in STEMS):
        assert (saved.state.stamps["t"] < SAVED - 3).any()
        # This holds each ring to its shape and its order of columns.
        if name != "many slots":  # Now replayed, which brings more rows up to date in a step.
            assert_close(today, saved, 1e-4, 1e-5)
        if "ring" in name.replace("without a ring", ""):
            assert np.ptp(saved.state.history["t"], axis=0).any()
        run = advance(trainer, jax.tree.map(jnp.array, saved), BATCHES[SAVED:])
        assert_close(trainer.params(run), params, 1e-4, 1e-5)
        if "average" in name:
            assert_close(trainer.params(run, averaged=True), average, 1e-4, 1e-5)


@pytest.mark.quick("matrix power")
@pytest.mark.parametrize("name", LOOPS)
def test_a_saved_state_carries_on_in_a_loop_of_ones_own(name):
    tx = sparse.exact(RUNS[name][0], ["t", "u"])
    carry_on = jax.jit(lambda run: sparse.flush(tx, *advance_loop(tx, run, BATCHES[SAVED:]))[0])
    for stem in STEMS:
        assert_close(carry_on(pickled(stem)[f"loop, {name}"]), dense_training(name)[0], 1e-4, 1e-5)


def test_a_saved_nnx_run_carries_on():
    runs = [jax.tree.map(jnp.array, from_orbax(stem)["nnx"]) for stem in STEMS]
    for path in FOLDER.glob(f"second-flax-{flax.__version__}.pickle"):
        runs.append(jax.tree.map(jnp.array, pickle.loads(path.read_bytes())))
    for run in runs:
        model = trainer_of("nnx").params(advance(trainer_of("nnx"), run, BATCHES[SAVED:]))
        got = {k: getattr(model, k)[...] for k in "tuw"}
        assert_close(got, dense_training("nnx")[0], 1e-4, 1e-5)
        assert model.calls[...] == len(BATCHES)


def test_pickles_find_the_classes_of_a_modules_run():
    for module, kind in (("_tree.paths", "Static"), ("_trainer.run", "_OtherState")):
        assert pickle.loads(f"coptim_rules.{module}\n{kind}\n.".encode()).__name__ == kind
