"""A dense loop's state goes into a run and comes out again; checkpoints; interrupts."""

import os
import pickle
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import third_format
from flax import nnx
from helpers import assert_close
from jax.sharding import AxisType
from models import Net, arrays
from training import BATCHES, CHAIN, ROWS, advance, densely, loss, start

import optim_rules as rules
from optim_rules import sparse
from optim_rules._state import ClockedState
from optim_rules.dialects import pytorch

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")


def cosine(steps):
    return optax.sgd(optax.cosine_decay_schedule(0.3, steps), 0.9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        CHAIN,
        rules.adam(0.05, eps=1e-3),
        pytorch.nadam(0.01),
        optax.contrib.schedule_free_adamw(0.1),
    ],
    ids=["stock", "ours", "ring", "schedule-free"],
)
def test_it_takes_a_dense_loop_over_and_hands_it_back(tx, x64):
    params, state, _ = densely(tx, start(), BATCHES[:15])
    trainer = sparse.Trainer(loss, tx)
    run = advance(trainer, trainer.init(params, batch=BATCHES[0], opt_state=state), BATCHES[15:])
    expected = densely(tx, params, BATCHES[15:], state=state)[:2]  # So they were not donated.
    assert_close((trainer.params(run), trainer.opt_state(run)), expected, 1e-8, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["bare", "chain"])
def test_imported_slots_with_a_count_for_each_parameter(wrap, tmp_path):
    tx, params = wrap(pytorch.adam(0.05, eps=1e-3)), start()
    slots = {name: jax.tree.map(jnp.abs, params) for name in ("exp_avg", "exp_avg_sq")}
    state = rules.import_slots(tx, params, slots | {"step": {"embed": 2, "w": 7}}, step=7)
    trainer = sparse.Trainer(loss, tx, "embed")
    trainer.save(tmp_path, advance(trainer, trainer.init(params, opt_state=state), BATCHES[:3]))
    run = advance(trainer, trainer.restore(tmp_path, params), BATCHES[3:6])
    assert_close(trainer.params(run), densely(tx, params, BATCHES[:6], state=state)[0], 1e-4)


@pytest.mark.slow
def test_it_takes_an_nnx_optimizer_over_and_hands_it_back():
    @nnx.jit
    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(Net.__call__)(model, ids))

    tx, model, (first, second, third) = optax.sgd(0.01, 0.9), Net(), BATCHES[:3] % 9
    step(model, optimizer := nnx.Optimizer(model, tx, wrt=nnx.Param), first)
    trainer = sparse.Trainer(Net.__call__, tx)
    run, _ = trainer.step(trainer.init(model, batch=first, opt_state=optimizer.opt_state), second)
    step(model, optimizer, second)
    resumed = nnx.Optimizer(other := trainer.params(run), tx, wrt=nnx.Param)
    resumed.opt_state = trainer.opt_state(run)
    assert_close(resumed.opt_state, optimizer.opt_state, 1e-4)
    step(model, optimizer, third), step(other, resumed, third)
    assert_close(arrays(other), arrays(model), 1e-4)


def test_a_state_that_does_not_fit_is_named():
    trainer = sparse.Trainer(loss, optax.adam(0.1), "embed")
    for state, message in [
        (optax.sgd(0.1, 0.9).init(start()), "lacks '0/count'.*also has '0/trace/embed'"),
        (
            optax.adam(0.1).init(start() | {"w": jnp.ones(4)}),
            r"'0/mu/w' has shape \(4,\), not \(3,",
        ),
        (ClockedState(optax.adam(0.1).init(start()), None, {}, None), "sparse.upgrade"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            trainer.init(start(), opt_state=state)


@pytest.mark.slow
def test_a_run_goes_on_under_other_constants_once_it_owes_nothing(tmp_path):
    short, long = (sparse.Trainer(loss, cosine(steps), "embed") for steps in (25, 1000))
    params, state, _ = densely(cosine(25), start(), BATCHES[:20])
    expected = densely(cosine(1000), params, BATCHES[20:], state=state)[0]
    run = advance(short, short.init(start()), BATCHES[:20])
    unflushed = pickle.dumps(run)
    with pytest.raises(ValueError, match=r"another chain.*flush"):
        long.params(run)
    run = short.save(tmp_path, run)
    for resumed in (pickle.loads(pickle.dumps(run)), long.restore(tmp_path, start()), run):
        assert_close(long.params(advance(long, resumed, BATCHES[20:])), expected, 1e-4, 1e-5)
    with pytest.raises(ValueError, match=r"another chain.*flush"):
        long.step(pickle.loads(unflushed), BATCHES[0])


@pytest.mark.quick("array")
@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param(lambda count: jnp.array([0.1, 0.05, 0.01])[count // 4], id="array"),
        pytest.param(
            lambda count: jax.lax.fori_loop(0, count, lambda _, x: x * 0.9, 0.1), id="loop"
        ),
    ],
)
def test_a_schedule_of_ones_own_goes_by_row_and_resumes_unflushed(schedule):
    tx = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(schedule, 0.9))
    first, second = (sparse.Trainer(loss, tx, "embed") for _ in range(2))
    run = advance(first, first.init(start()), BATCHES[:6])
    assert "dense step" not in first.explain(run, BATCHES[0])
    run = advance(second, pickle.loads(pickle.dumps(run)), BATCHES[6:20])
    assert_close(second.params(run), densely(tx, start(), BATCHES[:20])[0], 1e-4, 1e-5)


def test_under_a_users_jit_a_run_that_owes_another_chain_gives_nan_and_then_raises():
    fast, slow = (sparse.Trainer(loss, optax.sgd(rate, 0.9), "embed") for rate in (1.0, 0.1))
    run = advance(fast, fast.init(start()), BATCHES[:2])
    assert np.isnan(jax.jit(slow.params)(run)["embed"]).all()
    run, value = jax.jit(slow.step)(run, BATCHES[0])
    assert np.isnan(value)
    for trainer in (fast, slow):
        with pytest.raises(ValueError, match="another chain"):
            trainer.params(run)


@pytest.mark.slow
def test_a_scalar_of_the_optimizers_state_costs_no_table():
    def buffers_alive():
        return {x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.shape == (10_001, 3)}

    first = start() | {"embed": jnp.ones((10_001, 3))}
    trainer = sparse.Trainer(loss, optax.adam(0.1), "embed")
    run = advance(trainer, trainer.init(first), BATCHES[:3])
    before = buffers_alive()
    assert trainer.opt_state(run)[0].count == 3
    run = advance(trainer, run, BATCHES[3:4])
    state = trainer.opt_state(run)
    assert buffers_alive() == before
    in_own_jit = trainer.opt_state(advance(trainer, run, BATCHES[4:5]))
    double = jax.jit(lambda run: jax.tree.map(lambda x: x + x, run), donate_argnums=0)
    jax.block_until_ready(double(trainer.last_run))
    for got, steps in ((state, 4), (in_own_jit, 5)):
        assert_close(got, densely(optax.adam(0.1), first, BATCHES[:steps])[1], 1e-4)


def test_donating_the_optimizers_state_leaves_the_run_alone():
    trainer = sparse.Trainer(lambda params, x: (x * params["w"]).sum(), optax.sgd(1.0, 0.5), ())
    run, _ = trainer.step(trainer.init({"w": jnp.zeros(50_000)}), 2.0)
    add_one = jax.jit(lambda x: x + 1, donate_argnums=0)
    assert (add_one(trainer.opt_state(run)[0].trace["w"]) == 3).all()
    assert (trainer.opt_state(run)[0].trace["w"] == 2).all()


@pytest.mark.slow
def test_a_flushed_run_gets_the_ring_of_another_chain(x64):
    closed, ringed = (optax.adam(0.05, 0.9, b2, 1e-3) for b2 in (0.999, 0.5))
    first, second = (sparse.Trainer(loss, tx, "embed") for tx in (closed, ringed))
    run = advance(second, first.flush(advance(first, first.init(start()))))
    params, state, _ = densely(closed, start())
    assert run.state.history["embed"] is not None
    assert_close(second.params(run), densely(ringed, params, state=state)[0], 1e-8, 1e-8)
    with pytest.raises(ValueError, match=r"other slots.*init"):
        sparse.Trainer(loss, optax.sgd(0.1, 0.9), "embed").params(second.flush(run))


@pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])
def test_a_restore_that_drops_a_tables_stamps_raises(library, tmp_path):
    both, one = (
        sparse.Trainer(lambda p, i: p["e"][i] + p["pos"][i], library.sgd(1.0, 0.5), tables)
        for tables in (["e", "pos"], "e")
    )
    params = {"e": jnp.zeros(2), "pos": jnp.zeros(2)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", advance(both, both.init(params), [0, 1]))
        checkpointer.wait_until_finished()
        run = checkpointer.restore(tmp_path / "run", one.init(params))
    with pytest.raises(ValueError, match="other tables"):
        one.params(run)
    with pytest.raises(ValueError, match="restore that with Orbax"):
        one.restore(tmp_path / "run", params)


@pytest.mark.slow
def test_a_run_at_a_rate_under_vmap_is_not_taken_for_a_restored_one():
    def train(rate):
        trainer = sparse.Trainer(lambda p, row: p["t"][row], optax.sgd(rate, 0.5), "t")
        run, _ = jax.lax.scan(trainer.step, trainer.init({"t": jnp.zeros(2)}), jnp.arange(2))
        return trainer.params(run)["t"]

    assert_close(jax.vmap(train)(jnp.array([1.0, 2.0])), np.array([[-1.5, -1], [-3, -2]]))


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


@pytest.mark.parametrize("prints", [False, True])
def test_an_interrupt_loses_nothing(prints, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def model(params, ids):
        if prints:
            jax.debug.callback(lambda _: None, ids)
        return params["t"][ids].sum()

    trainer, ids = sparse.Trainer(model, optax.sgd(1.0), "t"), np.zeros(1, int)
    assert trainer.last_run is None
    run, steps = trainer.step(trainer.init({"t": jnp.zeros(2)}), ids)[0], 1
    interrupts = 0
    for delay in np.linspace(0.002, 0.01, 20):
        try:
            (timer := threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))).start()
            while timer.is_alive():  # Python drops an interrupt that lands in a finalizer.
                run, _ = trainer.step(run, ids)
                steps += 1
            timer.join()
        except KeyboardInterrupt:
            interrupts += 1
        run = trainer.last_run
        made = -int(trainer.params(run)["t"][0])
        assert made in (steps, steps + 1)
        steps = made
    assert interrupts > 10
    jax.jit(trainer.step)(run, ids)
    assert trainer.last_run is run
    trainer.step(run, ids)
    with pytest.raises(RuntimeError, match=r"trainer\.last_run"):
        trainer.step(run, ids)


@pytest.mark.parametrize("library", [rules, optax])
def test_a_jit_of_the_users_own_may_close_over_a_fresh_run(library):
    trainer = sparse.Trainer(lambda p, ids: p["t"][ids].sum(), library.sgd(0.1, 0.9), "t")
    run = trainer.init({"t": jnp.arange(4.0)})
    assert jax.jit(lambda ids: trainer.params(run)["t"][ids].sum())(jnp.array([1, 3])) == 4


@pytest.mark.usefixtures("standard_promotion", "by_row")
@pytest.mark.quick("optax")
@pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])
def test_a_compiled_trainer_refuses_a_run_that_owes_steps_to_another(library):
    first, second, twin = (
        sparse.Trainer(lambda p, i: p["t"][i], library.sgd(rate, 0.5), "t") for rate in (1, 2, 1)
    )
    runs = [x.step(x.init({"t": jnp.zeros(2)}), 0)[0] for x in (first, second)]
    second.params(runs[1])
    for use in (lambda run: second.step(run, 1), second.params):
        with pytest.raises(ValueError, match="To change chains"):
            use(runs[0])
    assert twin.params(twin.step(runs[0], 1)[0])["t"].tolist() == [-1.5, -1]
