"""A dense loop's state goes into a run and comes out again."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import assert_close
from models import Net, arrays
from training import BATCHES, CHAIN, advance, densely, loss, start

import optim_rules as rules
from optim_rules import sparse
from optim_rules._state import ClockedState
from optim_rules.dialects import pytorch

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")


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
