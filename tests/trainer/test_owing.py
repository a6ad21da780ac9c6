"""A run's rows owe steps to one chain, and no other chain may make them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import assert_close
from training import BATCHES, advance, densely, loss, start

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")


def cosine(steps):
    return optax.sgd(optax.cosine_decay_schedule(0.3, steps), 0.9)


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
