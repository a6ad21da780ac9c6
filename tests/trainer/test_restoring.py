"""What `save` writes, and what `restore` makes of it."""

import os

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
import third_format
from helpers import assert_close
from jax.sharding import AxisType
from training import BATCHES, CHAIN, ROWS, advance, densely, loss, start

from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")


@pytest.mark.slow
def test_a_checkpoint_is_a_dense_loops_and_resumes_bit_for_bit(tmp_path):
    tx, folder = optax.lion(0.01), tmp_path / "runs/last"
    trainer = sparse.Trainer(loss, tx, average=0.9)
    run = advance(trainer, trainer.init(start(), batch=BATCHES[0]), BATCHES[:5])
    address = run.stored["embed"].unsafe_buffer_pointer()
    run = trainer.save(folder, run)
    (folder / "notes.txt").write_text("mine")
    run = trainer.save(folder, advance(trainer, run, BATCHES[5:9]))
    assert run.stored["embed"].unsafe_buffer_pointer() == address
    assert sorted(os.listdir(folder)) == ["2", "notes.txt"]

    expected = dict(zip(("params", "opt_state", "average"), densely(tx, start(), BATCHES[:9])))
    with ocp.StandardCheckpointer() as checkpointer:
        newest = folder / str(max(ocp.utils.checkpoint_steps(folder)))
        got = checkpointer.restore(newest, expected | {"version": 0})
    assert_close(got, expected | {"version": 3}, 1e-4, 1e-5)
    restored = trainer.restore(folder, jax.eval_shape(start), batch=BATCHES[0])
    ends = [advance(trainer, x, BATCHES[9:]) for x in (run, restored)]
    assert_close(*map(trainer.params, ends), 0, 0)


def test_a_mismatch_is_named(tmp_path):
    trainer, folder = sparse.Trainer(loss, optax.sgd(0.1, 0.9), []), tmp_path / "run"
    trainer.save(folder, trainer.init(start()))
    for other, params, message in [
        (
            trainer,
            start() | {"w": jnp.ones(4)},
            r"'params/w' has shape \(3,\), not \(4,\). Restore",
        ),
        (
            trainer,
            start() | {"w": jnp.ones(3, "float16")},
            "'params/w' is float32, not float16. Restore",
        ),
        (trainer, {"w": jnp.ones(3)}, "also has '.*embed'"),
        (sparse.Trainer(loss, optax.adam(0.1), []), start(), "lacks 'opt_state/0/count'"),
        (sparse.Trainer(loss, optax.sgd(0.1, 0.9), [], average=0.9), start(), "lacks 'average/"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.restore(folder, params)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        trainer.restore(tmp_path / "typo", start())


def test_odd_trees_and_folders(tmp_path, monkeypatch):
    trainer, folder = (
        sparse.Trainer(lambda p, _: p["a"]["b"].sum(), optax.sgd(1.0), []),
        tmp_path / "run",
    )
    params = {"a": {"b": jnp.ones(2)}, "none": jnp.zeros((0, 4))}
    run = trainer.save(folder, trainer.init(params))
    assert_close(trainer.params(trainer.restore(folder, params)), params)
    with pytest.raises(ValueError, match=r"two leaves as 'params\.a\.b'"):
        trainer.save(folder, trainer.init(params | {"a.b": jnp.zeros(2)}))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "theirs", {"version": 7, "params": params["a"], "epoch": 5})
    with pytest.raises(FileExistsError, match="something other"):
        trainer.save(tmp_path / "theirs", run)
    monkeypatch.chdir(folder)
    trainer.save(".", run)
    assert os.listdir() == ["2"]


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_checkpoint_resumes_on_another_mesh(axis_type, tmp_path):
    def model(params, ids):
        return jnp.sin(sparse.gather_rows(params["embed"], ids) * params["w"]).mean()

    trainer = sparse.Trainer(model, CHAIN, "embed")
    trainer.save(tmp_path, advance(trainer, trainer.init(start()), BATCHES[:5]))
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,))):
        params = jax.device_put(start(), {"embed": jax.P("x"), "w": jax.P()})
        run = trainer.restore(tmp_path, params)
        tables = [x for x in jax.tree.leaves(run) if x.shape[:1] == (ROWS,)]
        assert [x.sharding.shard_shape(x.shape)[0] for x in tables] == [ROWS // 4] * 4
        got = trainer.params(trainer.save(tmp_path, advance(trainer, run, BATCHES[5:9])))
    assert_close(got, densely(CHAIN, start(), BATCHES[:9], model)[0], 1e-4, 1e-5)


@pytest.mark.quick("tree")
@pytest.mark.parametrize("name", third_format.RUNS)
def test_checkpoints_of_the_third_format_carry_on(name):
    trainer, params, options = third_format.build(name)
    run = trainer.restore(third_format.FOLDER / name, params, **options)
    run = advance(trainer, run, BATCHES[third_format.SAVED : 12])
    assert_close(
        third_format.result(name, trainer, run), third_format.densely(name, 12), 1e-4, 1e-5
    )
