"""Programs at the edge of what the Trainer takes: each gets the right number, or an error."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, kernels_in
from recordings import DATA
from training import advance, densely

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import caffe2, pytorch

pytestmark = pytest.mark.usefixtures("standard_promotion")
ROWS, NONE = 50_000, np.zeros(0, int)


def total(params, ids):
    return params["t"][ids].astype(float).sum()


def trained(trainer, params, *batches):
    return trainer.params(advance(trainer, trainer.init(params, batch=batches[0]), batches))


def test_a_lazy_table_that_a_batch_does_not_read_stands_still():
    trainer = sparse.Trainer(total, optax.sgd(1.0, 0.5), exact=False)
    run = advance(trainer, trainer.init({"t": jnp.zeros(ROWS)}, batch=3), [3, NONE])
    assert trainer.params(run)["t"][3] == -1
    with pytest.raises(ValueError, match="name `tables`"):
        sparse.Trainer(total, optax.sgd(1.0, 0.5), exact=False).step(run, NONE)


def test_an_unread_table_leaves_its_group_on_the_kernel():
    trainer = sparse.Trainer(total, optax.sgd(1.0, 0.5), ["t", "u"], exact=False)
    run = trainer.init({"t": jnp.zeros((ROWS, 2)), "u": jnp.zeros((ROWS, 2))})
    assert "step_rows" in kernels_in(trainer.step, run, jnp.arange(4))


@pytest.mark.parametrize("rows", [2, ROWS])
@pytest.mark.parametrize(
    "wrap",
    [lambda tx: tx, lambda tx: optax.partition({"a": optax.chain(tx)}, {"t": "a"})],
    ids=["bare", "wrapped"],
)
def test_lazy_caffe2_takes_duplicates_in_turn(wrap, rows):
    trainer = sparse.Trainer(total, wrap(caffe2.adagrad(1.0)), exact=False)
    got = trained(trainer, {"t": jnp.zeros(rows)}, np.array([0, 0]))
    assert got["t"][0] == pytest.approx(-1 - 0.5**0.5, 1e-4)


@pytest.mark.quick("optax-bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("library", [optax, rules], ids=["optax", "ours"])
def test_a_16_bit_table_rounds_at_each_step(library, dtype):
    tx = library.adamw(0.01, eps=1e-3, weight_decay=0.1)
    params, batches = {"t": jnp.ones((300, 4), dtype)}, np.arange(1000) % 7
    trainer = sparse.Trainer(total, tx)
    got = trainer.params(jax.lax.scan(trainer.step, trainer.init(params, batch=0), batches)[0])
    expected = densely(tx, params, batches, total)[0]
    assert_close(got["t"][7:], expected["t"][7:], 0, 0)
    assert_close(got, expected, 0.05)


def test_a_short_16_bit_table_sums_its_entries_in_float32():
    trainer = sparse.Trainer(lambda p, ids: p["t"][ids].mean(), rules.sgd(1.0))
    assert trained(trainer, {"t": jnp.zeros(100, "bfloat16")}, np.zeros(4096, int))["t"][0] == -1


def test_microbatches_are_summed_in_float32():
    trainer = sparse.Trainer(lambda p, _: p.sum(), optax.sgd(1.0), microbatches=512)
    assert trained(trainer, jnp.zeros(1, "bfloat16"), np.zeros(512)) == -1


def test_integers_that_would_be_cut_off_raise_if_they_are_used():
    def of_ids(params, batch):
        return total(params, batch["ids"])

    trainer, large = sparse.Trainer(of_ids, optax.sgd(1.0), "t"), np.array([2**32 + 5])
    run, _ = trainer.step(trainer.init({"t": jnp.zeros(9)}), dict(ids=5, time=large))
    for call in (trainer.step, lambda *arguments: trainer.apply(of_ids, *arguments)):
        with pytest.raises(ValueError, match=r"batch\['ids'\] has int64 values beyond 32 bits"):
            call(run, dict(ids=large, time=5))
    assert trainer.params(run)["t"][5] == -1


def test_rngs_in_the_batch_advance():
    def draw(params, rngs):
        return params.sum() * 0 + rngs.normal(())

    trainer, rngs, fresh = sparse.Trainer(draw, optax.sgd(1.0), []), nnx.Rngs(0), nnx.Rngs(0)
    run, first = trainer.step(trainer.init(jnp.ones(1)), rngs)
    draws = first, trainer.apply(draw, run, rngs), trainer.step(run, rngs)[1]
    assert_close(draws, tuple(fresh.normal(()) for _ in range(3)))

    trainer = sparse.Trainer(draw, optax.sgd(1.0), [], microbatches=2)
    run, first = trainer.step(trainer.init(jnp.ones(1)), rngs)
    assert trainer.step(run, rngs)[1] != first


def test_arrays_and_floats_beside_a_module_are_trained(tmp_path):
    def loss(model, ids):
        return (model["embed"](ids).sum() + model["bias"].sum()) + model["gain"]

    model = dict(embed=nnx.Embed(5, 2, rngs=nnx.Rngs(0)), bias=jnp.zeros(2), gain=3.0)
    trainer = sparse.Trainer(loss, optax.sgd(1.0, 0.5))
    trainer.save(tmp_path, trainer.step(trainer.init(model, batch=np.arange(2)), np.arange(2))[0])
    got = trainer.params(trainer.restore(tmp_path, model, batch=np.arange(2)))
    assert (got["bias"].tolist(), got["gain"]) == ([-1, -1], 2)


def test_a_released_checkpoint_with_a_constant_beside_a_module_opens():
    """It was saved with the bare array `scale`, which was not trained."""
    model = dict(embed=nnx.Embed(5, 2, rngs=nnx.Rngs(0)), scale=nnx.Variable(jnp.zeros(2)))
    trainer = sparse.Trainer(lambda *_: 0.0, optax.sgd(1.0, 0.5), [])
    got = trainer.params(trainer.restore(DATA / "released/third/beside", model))
    assert got["scale"][...].tolist() == [3, 3]


@pytest.mark.quick("MultiSteps")
@pytest.mark.parametrize(
    "tx",
    [optax.MultiSteps(optax.sgd(1.0), 2), optax.chain(optax.apply_every(2), optax.sgd(0.5))],
    ids=["MultiSteps", "apply_every"],
)
def test_an_average_moves_once_for_each_update(tx, by_row):
    trainer = sparse.Trainer(total, tx, average=0.5)
    run = advance(trainer, trainer.init({"t": jnp.zeros(4)}, batch=0), [0] * 4)
    assert trainer.params(run, averaged=True)["t"][0] == -1.25


def test_a_released_ring_without_the_averages_column_opens(by_row):
    """Row 0 has had the gradient 1 twice, and then been absent for two calls."""
    run = pickle.loads((DATA / "released/third-multi-steps.pickle").read_bytes())
    trainer = sparse.Trainer(total, optax.MultiSteps(optax.sgd(1.0, 0.5), 2), "t", average=0.5)
    run = trainer.upgrade(run, run.stored)
    assert trainer.params(run)["t"][0] == -1.5
    assert trainer.params(run, averaged=True)["t"][0] == (-0.75 - 1.5) / 2


def test_an_average_is_handed_on_or_asked_for():
    trainer = sparse.Trainer(total, optax.sgd(1.0), "t", average=0.5)
    run = advance(trainer, trainer.init({"t": jnp.zeros(2)}), [0])
    params, state = trainer.params(run), trainer.opt_state(run)
    with pytest.raises(TypeError, match="average="):
        trainer.init(params, opt_state=state)
    run = trainer.init(params, opt_state=state, average=trainer.params(run, averaged=True))
    assert trainer.params(advance(trainer, run, [0]), averaged=True)["t"][0] == -1.25


def test_a_keyword_that_no_stage_takes_raises():
    trainer = sparse.Trainer(total, optax.chain(rules.adam(1.0), optax.clip(1.0)), "t")
    with pytest.raises(TypeError, match="key=, which no stage"):
        trainer.step(trainer.init({"t": jnp.zeros(2)}), 0, key=jax.random.key(0))


@pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])
def test_a_count_that_stops_while_a_schedule_still_changes(library, by_row):
    tx = library.sgd(lambda count: 0.1 + 0.1 * (count % 2), 0.9)
    params, batches = {"t": jnp.ones(9)}, np.array([0] + [1] * 7)
    state = jax.tree.map(lambda x: x if x.ndim else x + (2**31 - 4), tx.init(params))
    trainer = sparse.Trainer(total, tx, "t")
    got = trainer.params(advance(trainer, trainer.init(params, opt_state=state), batches))
    assert_close(got, densely(tx, params, batches, total, state)[0])


@pytest.mark.quick("False")
@pytest.mark.parametrize("injected", [False, True])
def test_absent_rows_rest_while_pytorchs_momentum_is_zero(injected, by_row):
    build = optax.inject_hyperparams(pytorch.sgd) if injected else pytorch.sgd
    trainer = sparse.Trainer(total, build(1.0, lambda count: 0.5 * (count != 1)))
    assert trained(trainer, {"t": jnp.zeros(9)}, 0, 1, 1)["t"][0] == -1.5


def test_explain_counts_a_lazy_stacked_tables_rows():
    def loss(params, ids):
        return params["t"][jnp.arange(4), ids].sum()

    trainer, ids = sparse.Trainer(loss, optax.sgd(1.0, 0.5), exact=False), np.zeros((64, 4), int)
    run = trainer.init({"t": jnp.zeros((4, ROWS, 2))}, batch=ids)
    assert "256 rows listed" in trainer.explain(run, ids)
