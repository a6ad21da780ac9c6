"""Whatever happens during a save, the newest whole checkpoint restores, and nothing is lost."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import third_format
from etils.epath import backend, gpath
from helpers import assert_close
from orbax.checkpoint._src.path import gcs_utils

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")
PARAMS = {"t": jnp.zeros((2_000, 64))}


def counting(tx=None):
    """After k steps, row 0 holds -k."""
    return sparse.Trainer(lambda p, row: p["t"][row].sum(), tx or optax.sgd(1.0), "t")


def steps_in(trainer, run):
    return -int(trainer.params(run)["t"][0, 0])


def save_next(trainer, folder):
    return trainer.save(folder, trainer.step(trainer.last_run or trainer.init(PARAMS), 0)[0])


def saved_steps(trainer, folder):
    return steps_in(trainer, trainer.restore(folder, PARAMS))


@pytest.mark.quick("6-1")
@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("moments", [6, 40])
def test_an_interrupt_at_any_moment(moments, presses, tmp_path, request):
    previous = signal.getsignal(signal.SIGINT)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    trainer, armed = counting(), threading.Event()

    def interrupt(*_):
        if armed.is_set():
            raise KeyboardInterrupt

    def press():
        for _ in range(presses):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.002)

    signal.signal(signal.SIGINT, interrupt)
    save_next(trainer, tmp_path)
    start = time.monotonic()
    save_next(trainer, tmp_path)
    interrupts = 0
    for delay in np.linspace(0.001, time.monotonic() - start, moments):
        timer, before = threading.Timer(delay, press), steps_in(trainer, trainer.last_run)
        try:
            try:
                armed.set()
                timer.start()
                save_next(trainer, tmp_path)
            finally:
                armed.clear()
        except KeyboardInterrupt:
            armed.clear()
            interrupts += 1
        timer.join()
        assert saved_steps(trainer, tmp_path) in (before, before + 1)
        run = save_next(trainer, tmp_path)
        assert saved_steps(trainer, tmp_path) == steps_in(trainer, run)
    assert interrupts


@pytest.mark.slow
def test_restoring_while_another_process_saves_and_after_it_is_killed(tmp_path):
    program = (
        "import sys, test_saving as t\n"
        "trainer = t.counting()\n"
        "while t.save_next(trainer, sys.argv[1]): print(flush=True)"
    )
    paths = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    command, trainer, seen = [sys.executable, "-c", program, tmp_path], counting(), []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": paths}
    ) as saver:
        try:
            saver.stdout.readline()
            while len(set(seen)) < 8 and saver.poll() is None:
                seen.append(saved_steps(trainer, tmp_path))
        finally:
            saver.kill()
    seen.append(saved_steps(trainer, tmp_path))
    assert len(set(seen)) >= 8 and seen == sorted(seen)
    save_next(trainer, tmp_path)
    assert saved_steps(trainer, tmp_path) == 1 and len(os.listdir(tmp_path)) == 1


def test_a_write_that_fails_says_how_to_go_on(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("The disk is full.")

    trainer = counting()
    save_next(trainer, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", fail)
        with pytest.raises(OSError, match=r"disk is full.*trainer\.last_run"):
            save_next(trainer, tmp_path)
    assert saved_steps(trainer, tmp_path) == 1 and os.listdir(tmp_path) == ["1"]
    trainer.save(tmp_path, trainer.last_run)
    assert saved_steps(trainer, tmp_path) == 2


def test_links_and_the_users_files_stay(tmp_path):
    link, target, trainer = tmp_path / "link", tmp_path / "target", counting()
    link.symlink_to(target)
    save_next(trainer, link)
    (target / "1/ocdbt.process_7").mkdir()  # As a save by more processes leaves.
    mine = [target / name for name in ("notes~", "1/notes", "d/notes", "40/notes")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    save_next(trainer, link)
    assert link.is_symlink() and saved_steps(trainer, link) == 2
    assert all(path.read_text() == "mine" for path in mine)
    assert os.listdir(target / "1") == ["notes"] and not [*target.rglob("ocdbt.process_7")]


def test_a_checkpoint_managers_folder_is_refused(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.StandardSave(PARAMS))
    with pytest.raises(FileExistsError, match="something other"):
        save_next(counting(), tmp_path)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Keeps gs://bucket in a local folder, in which nothing can be renamed."""

    def local(path):
        return path.replace("gs:/", str(tmp_path)) if isinstance(path, str) else path

    class Bucket:
        def __getattr__(self, name):
            assert name not in ("rename", "replace")
            method = getattr(backend.os_backend, name)
            return lambda path, *args, **kwargs: method(local(os.fspath(path)), *args, **kwargs)

    def store(path):
        return {"driver": "file", "path": local(os.fspath(path))}

    monkeypatch.setenv("EPATH_USE_TF", "false")
    monkeypatch.setitem(gpath._PREFIX_TO_BACKEND, "gs", Bucket())
    monkeypatch.setattr(gpath, "_is_zonal_gcs_bucket", lambda _: False)
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", store)
    monkeypatch.setattr(gcs_utils, "is_hierarchical_namespace_enabled", lambda _: False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "bucket"


def test_a_bucket(bucket):
    trainer, url = counting(), "gs://bucket/x"
    save_next(trainer, url)
    shutil.copytree(bucket / "x/1", bucket / "x/2")
    (bucket / "x/2/commit_success.txt").unlink()  # A save that was killed.
    shutil.rmtree(bucket / "x/2/ocdbt.process_0")
    assert saved_steps(trainer, url) == 1
    save_next(trainer, url)
    assert saved_steps(trainer, url) == 2
    assert os.listdir(bucket / "x") == ["3"] and os.listdir() == ["bucket"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whole", "other"),
    [("", None), ("new", ""), ("new", "old"), ("", "old"), ("", "new")],
)
def test_a_folder_of_the_third_format_even_in_mid_swap(whole, other, tmp_path):
    def place(suffix):
        return tmp_path / (f"run.optim-rules-{suffix}" if suffix else "run")

    shutil.copytree(third_format.FOLDER / "tree", place(whole))
    if other is not None:
        shutil.copytree(third_format.FOLDER / "tree", place(other))
        shutil.rmtree(place(other) / "ocdbt.process_0")
        shutil.rmtree(place(other) / "d")
    (place(whole) / "notes").write_text("mine")
    trainer, params, options = third_format.build("tree")
    for _ in range(2):
        run = trainer.restore(place(""), params, **options)
        expected = third_format.densely("tree", third_format.SAVED)
        assert_close(third_format.result("tree", trainer, run), expected, 1e-4, 1e-5)
        trainer.save(place(""), run)
    assert [*tmp_path.rglob("_METADATA")] == [place("") / "2/_METADATA"]
    assert (place(whole) / "notes").read_text() == "mine"


@pytest.mark.quick("optax")
@pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])
def test_slots_get_the_dtype_of_the_chain_that_restores_them(library, tmp_path):
    narrow, wide = (
        counting(library.sgd(1.0, 0.5, accumulator_dtype=x)) for x in ("bfloat16", None)
    )
    save_next(narrow, tmp_path)
    run = wide.save(tmp_path, wide.restore(tmp_path, PARAMS))
    slot = jax.tree.leaves(wide.opt_state(run))[-1]
    assert slot.dtype == np.float32 and slot[0, 0] == 1
    with pytest.raises(ValueError, match="is float32, but this chain keeps it as bfloat16"):
        narrow.restore(tmp_path, PARAMS)
