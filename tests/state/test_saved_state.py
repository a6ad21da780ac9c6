"""Saved state resumes bit for bit, and what was released keeps working."""

import pickle

import first_format
import flax.serialization
import jax
import optax
import orbax.checkpoint as ocp
import pytest
import released
from helpers import assert_close
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from sharded_training import BATCHES, PARAMS, loss

import optim_rules as rules
from optim_rules import sparse

TX = optax.chain(
    rules.scale_by_learning_rate(0.5, flip_sign=False),
    rules.dialects.paddle.rmsprop(0.01, momentum=0.9),
)
TRAINER = sparse.Trainer(loss, TX, "embed")
pytestmark = pytest.mark.usefixtures("standard_dtypes", "by_row")


def advance(run, batches):
    return jax.lax.scan(TRAINER.step, run, batches)[0]


def fresh(devices):
    mesh = jax.make_mesh((devices,), ("x",), (AxisType.Auto,), devices=jax.devices()[:devices])
    run = TRAINER.init(PARAMS)
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.NamedSharding(mesh, P("x") if x.size > 8 else P())), run
    )


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("library", ["orbax", "flax", "pickle"])
def test_a_resumed_run_equals_an_unbroken_one(library, devices, tmp_path):
    if devices > jax.device_count():
        pytest.skip("needs two devices")
    stopped, target = advance(fresh(1), BATCHES[:2]), fresh(devices)
    if library == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "run", stopped)
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(tmp_path / "run", target)
    else:
        restored = (
            flax.serialization.from_bytes(target, flax.serialization.to_bytes(stopped))
            if library == "flax"
            else pickle.loads(pickle.dumps(stopped))
        )
        restored = jax.tree.map(lambda x, like: jax.device_put(x, like.sharding), restored, target)
    assert len(restored.stored["embed"].devices()) == devices
    moved = jax.tree.map(lambda x, like: jax.device_put(x, like.sharding), stopped, target)
    assert_close(advance(restored, BATCHES[2:]), advance(moved, BATCHES[2:]), 0, 0)
    assert_close(advance(restored, BATCHES[2:]), advance(stopped, BATCHES[2:]), 1e-6, 1e-7)


def test_released_states_open_whole_and_carry_on():
    saved = flax.serialization.msgpack_restore(released.STATES.read_bytes())
    assert saved.keys() == (released.OPTIMIZERS | released.EXACT).keys(), (
        "run python tests/released.py"
    )
    runs = {}
    for name, entry in saved.items():
        if name in released.EXACT:
            runs[name] = sparse.upgrade(released.EXACT[name], entry["params"], entry["state"])
            continue
        target = released.OPTIMIZERS[name].init(released.PARAMS)
        state = flax.serialization.from_state_dict(target, entry["state"])
        assert_close(flax.serialization.to_state_dict(state), entry["state"], 0, 0)
        assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, target)
        runs[name] = entry["params"], state

    @jax.jit  # One compilation for all is much quicker.
    def carry_on(runs):
        return {name: released.advance(name, *run)[0] for name, run in runs.items()}

    assert_close(carry_on(runs), {name: entry["later"] for name, entry in saved.items()})


@pytest.mark.quick("replay and average", "lazy")
@pytest.mark.parametrize("name", released.TRAINERS)
def test_released_runs_open_whole_and_carry_on(name):
    trainer, saved = (
        released.TRAINERS[name],
        flax.serialization.msgpack_restore(released.RUNS.read_bytes())[name],
    )
    with jax.numpy_dtype_promotion("standard"):
        run = trainer.upgrade(saved["run"], released.PARAMS)
        if name == "lazy":  # Its tree is as it was.
            assert_close(flax.serialization.to_state_dict(run), saved["run"], 0, 0)
        assert_close(trainer.params(released.advance_run(name, run)), saved["later"])


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pickle", "orbax"])
def test_files_that_the_first_release_wrote_carry_on(library):
    saved = pickle.loads((first_format.FOLDER / "first.pickle").read_bytes())
    runs = saved["runs"]
    if library == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            runs = checkpointer.restore(first_format.FOLDER.resolve() / "first.orbax")
    for name, run in runs.items():
        run = sparse.upgrade(first_format.OPTIMIZERS[name], *run)
        assert_close(
            first_format.advance(name, run, first_format.BATCHES[3:]), saved["later"][name]
        )


def test_pickles_find_the_state_classes():
    for kind in ("RuleState", "ExactState", "ClockedState", "RunState", "AveragedState", "Run"):
        assert pickle.loads(f"coptim_rules._state\n{kind}\n.".encode())._fields
