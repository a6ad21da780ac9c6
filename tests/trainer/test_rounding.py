"""`rounding="stochastic"`: 16-bit tables follow float32 training on average."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close
from training import advance

import optim_rules as rules
from optim_rules import sparse
from optim_rules._rows.rounding import rounded_at_random

pytestmark = pytest.mark.usefixtures("standard_promotion")
BATCHES = np.random.default_rng(0).integers(64, size=(40, 32))
TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-4, weight_decay=0.5, eps=1e-12))


def weights(dtype):
    return {"t": jnp.full((2000, 64), 1.5, dtype), "w": jnp.full((50, 64), 1.5, dtype)}


def loss(params, ids):
    """Its gradient is too small for float16, and a step too small for either dtype."""
    return 1e-9 * (params["t"][ids].sum() + params["w"].sum())


def trainer_for(tx=TX, **options):
    return sparse.Trainer(loss, tx, "t", rounding="stochastic", **options)


@pytest.mark.quick("float16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_number_goes_to_a_neighbour_and_keeps_its_mean(dtype):
    x = np.array([1.001, -1.999, 0.3, 3e-7, -7e-6, 1000.3], np.float32)
    special = np.array([0, 1, -0.5, np.inf, -np.inf, np.nan], np.float32)
    rows = np.tile(np.concatenate([x, special]), (2**16, 1))
    got = rounded_at_random(rows, dtype, jnp.arange(2**16), jnp.uint32(3)).astype(np.float32)
    np.testing.assert_array_equal(got[:, 6:], rows[:, 6:])
    for exact, column in zip(x, np.asarray(got, np.float64).T):
        low, high = np.unique(column)
        assert low < exact < high == jnp.nextafter(jnp.array(low, dtype), jnp.array(np.inf, dtype))
        assert abs(column.mean() - exact) < 0.01 * (high - low)


@pytest.mark.quick("lazy-float16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("mode", ["exact", "lazy"])
def test_it_follows_float32_on_average(mode, dtype):
    plain = sparse.Trainer(loss, TX, "t", exact=mode == "exact")
    expected = plain.params(advance(plain, plain.init(weights("float32")), BATCHES))
    trainer = trainer_for(exact=mode == "exact")
    run = advance(trainer, trainer.init(weights(dtype)), BATCHES)
    got = trainer.params(run)
    assert "replay" not in trainer.explain(run, BATCHES[0])
    assert "generated kernel" in trainer.explain(run, BATCHES[0])
    for name, part in ("t", slice(64)), ("t", slice(64, None)), ("w", slice(None)):
        assert got[name].dtype == dtype
        moved = [np.asarray(x[name], np.float64)[part].mean() - 1.5 for x in (got, expected)]
        assert moved[0] == pytest.approx(moved[1], rel=0.05)
    seen = trainer.apply(lambda p, ids: p["t"][ids], run, np.arange(128))
    assert_close(seen, got["t"][:128].astype(np.float32), 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
def test_it_repeats_across_a_resume(exact, tmp_path):
    trainer, other = (trainer_for(exact=exact, average=0.5) for _ in range(2))
    run = advance(trainer, trainer.init(weights("bfloat16")), BATCHES[:3])
    unpickled = pickle.loads(pickle.dumps(run))
    run = advance(trainer, run, BATCHES[3:6])
    assert_close(advance(other, unpickled, BATCHES[3:6]), run, 0, 0)
    run = trainer.save(tmp_path / "run", run)
    restored = other.restore(tmp_path / "run", weights("bfloat16"))
    ends = (x.params(advance(x, y, BATCHES[6:9])) for x, y in ((trainer, run), (other, restored)))
    assert_close(*ends, 0, 0)


@pytest.mark.slow
def test_its_state_is_a_float32_loops():
    trainer = trainer_for()
    run = advance(trainer, trainer.init(weights("bfloat16")), BATCHES[:2])
    state = trainer.opt_state(run)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, TX.init(weights("float32")))
    run = trainer.init(trainer.params(run), opt_state=state)
    run = trainer.set_rows(run, "t", [5], jnp.zeros((1, 64)))
    assert (
        not trainer.params(run)["t"][5].any() and not trainer.opt_state(run)[1][0].mu["t"][5].any()
    )


@pytest.mark.slow
@pytest.mark.parametrize("path", ["xla", "accelerator"])
def test_each_back_end_rounds_alike(path, monkeypatch):
    def trained():
        trainer = trainer_for(optax.sgd(2e5, 0.5))
        return trainer.params(advance(trainer, trainer.init(weights("bfloat16")), BATCHES[:6]))["t"]

    by_kernels = trained()
    monkeypatch.setenv("OPTIM_RULES_BACKEND", path)
    assert (by_kernels != 1.5).sum() > 100 and (trained() != by_kernels).sum() < 3


@pytest.mark.slow
def test_on_a_mesh():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    trainer, params = trainer_for(), weights("bfloat16")
    ends = []
    for first in (
        params,
        jax.device_put(
            params,
            {"t": jax.NamedSharding(mesh, jax.P("x")), "w": jax.NamedSharding(mesh, jax.P())},
        ),
    ):
        table = trainer.params(advance(trainer, trainer.init(first), BATCHES))["t"]
        ends.append(np.asarray(table, np.float64)[:64].mean() - 1.5)
    assert ends[1] == pytest.approx(ends[0], rel=0.05)


@pytest.mark.quick("nearest")
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_step_and_set_rows_hold_nothing_of_the_tables_size(rounding):
    trainer = sparse.Trainer(loss, TX, "t", rounding=rounding)
    table = jax.ShapeDtypeStruct((10**6, 64), jnp.bfloat16)
    run = jax.eval_shape(trainer.init, weights("bfloat16") | {"t": table})

    def set_rows(run, ids):
        return trainer.set_rows(run, "t", ids, jnp.ones((len(ids), 64)))

    for function in set_rows, trainer.step:
        compiled = jax.jit(function, donate_argnums=0).lower(run, np.arange(8)).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 3e6


def test_an_nnx_embedding_does_not_narrow_the_gradients_again():
    def tiny(model, ids):
        return 1e-9 * model(ids).astype(np.float32).sum()

    ones = nnx.initializers.ones
    model = nnx.Embed(100, 64, param_dtype=jnp.float16, embedding_init=ones, rngs=nnx.Rngs(0))
    trainer = sparse.Trainer(tiny, optax.sgd(1e8), "embedding", rounding="stochastic")
    run, _ = trainer.step(trainer.init(model), np.array([3]))
    assert_close(trainer.params(run).embedding[3].astype(np.float32).mean(), np.float32(0.9), 1e-3)
    assert model.dtype == jnp.float16


def test_a_16_bit_model_state_stays_so():
    def with_mean(params, mean, ids):
        return loss(params, ids), 0.5 * mean + 0.5 * params["t"][ids].mean()

    options = dict(has_state=True, microbatches=2, rounding="stochastic")
    trainer = sparse.Trainer(with_mean, optax.sgd(0.1), "t", **options)
    run = trainer.init(weights("bfloat16"), model_state=jnp.zeros((), "bfloat16"))
    mean = trainer.model_state(trainer.step(run, BATCHES[0])[0])
    assert mean.dtype == "bfloat16" and mean == 1.125


def test_absent_rows_do_not_flicker_between_reads():
    trainer = trainer_for(optax.chain(optax.add_decayed_weights(1e-3), optax.sgd(0.1)))
    run, tables = trainer.init(weights("bfloat16")), []
    for ids in BATCHES[:12]:
        run, _ = trainer.step(run, ids)
        tables.append(np.asarray(trainer.params(run)["t"][64:], np.float32))
    assert (np.diff(tables, axis=0) <= 0).all() and (tables[-1] < 1.5).any()


def test_bad_input():
    with pytest.raises(ValueError, match='"nearest" or "stochastic"'):
        sparse.Trainer(loss, TX, rounding="random")
    trainer = trainer_for(rules.dialects.caffe2.sgd(0.1, 0.9), exact=False)
    with pytest.raises(ValueError, match="once for each of a row's entries"):
        trainer.step(trainer.init(weights("bfloat16")), BATCHES[0])
