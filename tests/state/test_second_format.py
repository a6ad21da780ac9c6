"""Runs that the second release saved, which owe real steps, open whole and carry on."""

import functools
import pickle

import flax.serialization
import numpy as np
import orbax.checkpoint as ocp
import pytest
import second_format
from helpers import assert_close
from second_format import BATCHES, FOLDER, LOOPS, RUNS, SAVED, advance, loss, weights
from training import densely

from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")
STEMS = sorted(path.with_suffix("") for path in FOLDER.resolve().glob("second-optax-*.pickle"))
trainer_of = functools.cache(second_format.trainer)


@functools.cache
def pickled(stem):
    return pickle.loads(stem.with_name(f"{stem.name}.pickle").read_bytes())


@functools.cache
def from_orbax(stem):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(f"{stem}.orbax")


def from_msgpack(stem):
    return flax.serialization.msgpack_restore(stem.with_name(f"{stem.name}.msgpack").read_bytes())


def each_file(name):
    """Each version of Optax, and each kind of file."""
    return [
        *(pickled(stem)[name] for stem in STEMS),
        from_orbax(STEMS[0])[name],
        from_msgpack(STEMS[-1])[name],
    ]


def dense_training(name):
    """The parameters after all the batches, and their moving average."""
    return densely(RUNS[name][0], weights(name), BATCHES, loss)[::2]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RUNS if name != "nnx"])
def test_a_saved_run_carries_on(name):
    trainer, (params, average) = trainer_of(name), dense_training(name)
    for old in (pickled(stem)[name] for stem in STEMS):
        assert (old.state.stamps["t"] < SAVED - 3).any()
        if "ring" in name.replace("without a ring", ""):
            assert np.ptp(old.state.history["t"], axis=0).any()
        with pytest.raises(TypeError, match=r"trainer\.upgrade"):
            trainer.step(old, BATCHES[0])
    for saved in each_file(name):
        run = advance(trainer, trainer.upgrade(saved, weights(name)), BATCHES[SAVED:])
        assert_close(trainer.params(run), params, 1e-4, 1e-5)
        if "average" in name:
            assert_close(trainer.params(run, averaged=True), average, 1e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_a_saved_state_carries_on_in_a_loop_of_ones_own(name):
    tx = RUNS[name][0]
    for saved in each_file(f"loop, {name}"):
        params, state = sparse.upgrade(tx, *(saved.values() if isinstance(saved, dict) else saved))
        got = densely(tx, params, BATCHES[SAVED:], loss, state)[0]
        assert_close(got, dense_training(name)[0], 1e-4, 1e-5)


@pytest.mark.slow
def test_a_saved_nnx_run_carries_on():
    runs = [from_orbax(stem)["nnx"] for stem in STEMS]
    for path in FOLDER.glob(f"second-flax-{flax.__version__}.pickle"):
        runs.append(pickle.loads(path.read_bytes()))
    for saved in runs:
        run = trainer_of("nnx").upgrade(saved, second_format.Model(weights("nnx")))
        model = trainer_of("nnx").params(advance(trainer_of("nnx"), run, BATCHES[SAVED:]))
        got = {k: getattr(model, k)[...] for k in "tuw"}
        assert_close(got, dense_training("nnx")[0], 1e-4, 1e-5)
        assert model.calls[...] == len(BATCHES)


def test_pickles_find_the_classes_of_a_modules_run():
    for module, kind in (("_tree.paths", "Static"), ("_trainer.run", "_OtherState")):
        assert pickle.loads(f"coptim_rules.{module}\n{kind}\n.".encode()).__name__ == kind
