"""The Trainer gives dense training's result, and cannot be made to show a stale row."""

import pickle

import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import assert_close, assert_costs_rows, normal
from jax.sharding import AxisType
from models import Net, arrays
from training import BATCHES, CHAIN, ROWS, advance, changing, densely, loss, start

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import keras

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        CHAIN,
        optax.adamw(changing(0.05), weight_decay=0.1),
        keras.sgd(0.1, 0.9),
        optax.chain(optax.lion(0.01), optax.contrib.reduce_on_plateau(0.5, patience=2)),
    ],
)
def test_parameters_average_and_evaluation_are_dense_trainings(tx, x64):
    given, trainer = start(), sparse.Trainer(loss, tx, tables="embed", average=0.9)
    run = advance(trainer, trainer.init(given), BATCHES[:20])
    midway, score = trainer.params(run), trainer.apply(loss, run, BATCHES[0])
    run = advance(trainer, run, BATCHES[20:])
    expected, _, average = densely(tx, given)
    assert_close(
        (trainer.params(run), trainer.params(run, averaged=True)), (expected, average), 1e-8, 1e-8
    )
    assert_close(midway, densely(tx, given, BATCHES[:20])[0], 1e-8, 1e-8)
    assert_close(score, loss(midway, BATCHES[0]), 1e-10)


@pytest.mark.slow
def test_a_metric_may_use_a_table_in_any_way():
    def metric(params, ids):
        table = params["embed"]
        pooled = sparse.embedding_bag(table, ids, mode="mean") + table[ids].sum(0)
        return {"all": table @ pooled, "scanned": jax.lax.map(jnp.sum, table), "table": table}

    trainer = sparse.Trainer(loss, CHAIN, "embed")
    run = advance(trainer, trainer.init(start()))
    assert_close(
        trainer.apply(metric, run, BATCHES[0]), metric(trainer.params(run), BATCHES[0]), atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("tx", [CHAIN, keras.adam(0.05)], ids=["stock", "dense dialect"])
def test_lazy_leaves_absent_rows_but_not_their_average(tx):
    plain, averaging = (
        sparse.Trainer(loss, tx, "embed", exact=False, average=x) for x in (None, 0.9)
    )
    run, average = plain.init(start()), start()
    for batch in BATCHES[:10]:
        before, (run, _) = plain.params(run), plain.step(run, batch)
        moved = (plain.params(run)["embed"] != before["embed"]).any(1)
        assert set(np.flatnonzero(moved)) == set(batch)
        average = optax.incremental_update(plain.params(run), average, 0.1)
    other = advance(averaging, averaging.init(start()), BATCHES[:10])
    assert_close(
        (averaging.params(other), averaging.params(other, averaged=True)),
        (plain.params(run), average),
    )


@pytest.mark.quick("options2")
@pytest.mark.parametrize(
    "options", [{}, dict(average=0.999), dict(exact=False), dict(microbatches=2)]
)
def test_a_step_that_may_be_skipped_and_an_evaluation_cost_the_rows(options):
    tx = CHAIN if "average" in options else optax.apply_if_finite(CHAIN, 5)
    trainer, rows = sparse.Trainer(loss, tx, "embed", **options), 100_003
    run = trainer.init({"embed": jnp.zeros((rows, 3)), "w": jnp.ones(3)})
    assert_costs_rows(lambda run, _, ids: trainer.step(run, ids), run, (), BATCHES[0], rows=rows)
    evaluation = jax.jit(lambda run: trainer.apply(loss, run, BATCHES[0])).lower(run).compile()
    assert evaluation.memory_analysis().temp_size_in_bytes < 4 * rows
    mode = r"exact (closed form)" if options.get("exact", True) else "lazy"
    path = "generated kernel" if jax.default_backend() == "cpu" else "XLA"
    expected = f"embed: 100,003 x 3, {mode}, {path}, 8 rows listed a step; nothing table-sized"
    assert trainer.explain(run, BATCHES[0]) == expected


def test_explain_names_what_costs_the_table(monkeypatch):
    def scaled(params, ids):
        return loss(params, ids) / jnp.abs(jax.lax.stop_gradient(params["embed"])).max()

    monkeypatch.setenv("OPTIM_RULES_BACKEND", "xla")
    for objective, exact, expected in [
        (loss, True, "exact (replay), XLA, 46 rows listed a step; table-sized: the replay"),
        (scaled, True, "takes a dense step, since it is used by `reduce_max`"),
        (scaled, False, "table-sized: it is used by `reduce_max`"),
    ]:
        trainer = sparse.Trainer(objective, optax.lion(0.1), "embed", exact=exact)
        assert expected in trainer.explain(trainer.init(start()), BATCHES[0])


@pytest.mark.quick("False")
@pytest.mark.parametrize("exact", [True, False])
def test_duplicates_whose_sum_overflows_skip_the_step(exact):
    def linear(params, scale):
        return (params["t"][jnp.array([1, 1])] * scale).sum()

    trainer = sparse.Trainer(
        linear, optax.apply_if_finite(optax.sgd(1.0, 0.5), 5), "t", exact=exact
    )
    run = advance(trainer, trainer.init({"t": jnp.zeros(2)}), [1.0, 3e38, 1.0])
    assert trainer.params(run)["t"].tolist() == [0, -5]


@pytest.mark.slow
def test_microbatches_and_aux():
    trainer = sparse.Trainer(
        lambda p, i: (loss(p, i), i.sum()), CHAIN, "embed", has_aux=True, microbatches=4
    )
    run, (value, aux) = trainer.step(trainer.init(start()), BATCHES[0])
    assert_close((value, aux), (loss(start(), BATCHES[0]), BATCHES[0].reshape(4, 2).sum(1)))
    assert_close(
        trainer.params(advance(trainer, run, BATCHES[1:])), densely(CHAIN, start())[0], 1e-4, 1e-5
    )
    with pytest.raises(ValueError, match=r"\(7,\) cannot make 4 microbatches"):
        trainer.step(trainer.init(start()), BATCHES[0, :7])


@pytest.mark.slow
@pytest.mark.parametrize("tx", [rules.adamw(0.05), optax.lion(0.01)], ids=["closed", "replay"])
def test_rows_that_are_replaced_or_appended_start_afresh(tx, x64):
    ids, rows, trainer = np.array([0, 50]), normal(7, 2, 3), sparse.Trainer(loss, tx, "embed")
    first = start() | {"embed": start()["embed"][: ROWS - 41]}
    run = advance(trainer, trainer.init(first), BATCHES[:10])
    run = advance(trainer, trainer.set_rows(run, "embed", ids, rows), BATCHES[10:20])
    run = advance(trainer, trainer.grow(run, "embed", normal(8, 41, 3)), BATCHES[20:])

    def edited(params, state, edit, new):
        state = jax.tree.map(lambda x: edit(x, 0 * new) if x.ndim == 2 else x, state)
        return dict(params=params | {"embed": edit(params["embed"], new)}, state=state)

    now = edited(*densely(tx, first, BATCHES[:10])[:2], lambda x, new: x.at[ids].set(new), rows)
    now = edited(
        *densely(tx, batches=BATCHES[10:20], **now)[:2], lambda *x: jnp.vstack(x), normal(8, 41, 3)
    )
    assert_close(trainer.params(run), densely(tx, batches=BATCHES[20:], **now)[0], 1e-8, 1e-8)


@pytest.mark.slow
def test_nnx_with_batch_norm_and_dropout(tmp_path):
    trainer, model, batches = sparse.Trainer(Net.__call__, CHAIN, "embed"), Net(), BATCHES[:6] % 9
    run = advance(trainer, trainer.init(model), batches[:3])
    trainer.save(tmp_path, run)
    run = trainer.restore(tmp_path, Net())
    run, optimizer = advance(trainer, run, batches[3:]), nnx.Optimizer(model, CHAIN, wrt=nnx.Param)
    step = nnx.jit(
        lambda model, optimizer, ids: optimizer.update(model, nnx.grad(Net.__call__)(model, ids))
    )
    for ids in batches:
        step(model, optimizer, ids)
    assert_close(arrays(trainer.params(run)), arrays(model), 1e-3, 1e-4)
    assert_close(trainer.apply(Net.__call__, run, ids), model(ids), 1e-3)


@pytest.mark.slow
def test_linen_and_equinox():
    key, net = jax.random.key(0), nn.Sequential([nn.Embed(ROWS, 3), nn.Dense(1), jnp.sin, jnp.mean])
    trainer, variables = sparse.Trainer(net.apply, CHAIN, "*/embedding"), net.init(key, BATCHES[0])
    got = trainer.params(advance(trainer, trainer.init(variables)))
    assert_close(got, densely(CHAIN, variables, objective=net.apply)[0], 1e-4, 1e-5)

    model = eqx.nn.Sequential(
        [eqx.nn.Embedding(ROWS, 3, key=key), eqx.nn.MLP(3, 1, 4, 1, jnp.tanh, key=key)]
    )
    weights, static = eqx.partition(model, eqx.is_array)
    objective = lambda model, ids: jnp.sin(jax.vmap(model)(ids)).mean()  # noqa: E731
    trainer = sparse.Trainer(objective, CHAIN, "layers/0")
    got = trainer.params(advance(trainer, trainer.init(model)))
    expected = densely(CHAIN, weights, objective=lambda w, i: objective(eqx.combine(w, static), i))[
        0
    ]
    assert_close(eqx.filter(got, eqx.is_array), expected, 1e-4, 1e-5)
    assert got.layers[1].activation is jnp.tanh


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_sharded_table_with_bags(axis_type):
    def pooled(params, ids):
        return jnp.sin(
            sparse.embedding_bag(params["embed"], ids.reshape(2, 4)) * params["w"]
        ).mean()

    mesh, trainer = (
        jax.make_mesh((4,), ("x",), (axis_type,)),
        sparse.Trainer(pooled, CHAIN, "embed", average=0.9),
    )
    expected = densely(CHAIN, start(), BATCHES[:5], pooled)[::2]
    with jax.set_mesh(mesh):
        params = jax.device_put(start(), {"embed": jax.P("x"), "w": jax.P()})
        run = advance(trainer, trainer.init(params), BATCHES[:5])
        assert_close(
            (trainer.params(run), trainer.params(run, averaged=True)), expected, 1e-4, 1e-5
        )
        run = trainer.set_rows(
            trainer.grow(run, "embed", np.ones((4, 3))), "embed", [1], np.ones((1, 3))
        )
        run = advance(trainer, run, BATCHES[:1])
    lengths = {
        x.sharding.shard_shape(x.shape)[0]
        for x in jax.tree.leaves(run)
        if x.shape[:1] == (ROWS + 4,)
    }
    assert lengths == {(ROWS + 4) // 4}


@pytest.mark.quick("orbax")
@pytest.mark.filterwarnings("error:.*flush")
@pytest.mark.parametrize("library", ["orbax", "flax", "pickle"])
def test_a_saved_run_resumes_bit_for_bit(library, tmp_path):
    def build():
        return sparse.Trainer(
            loss, optax.lion(0.01) if library == "orbax" else CHAIN, "embed", average=0.9
        )

    trainer, resumer = build(), build()
    run = advance(trainer, trainer.init(start()), BATCHES[:5])
    if library == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "run", run)
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(tmp_path / "run", resumer.init(start()))
    elif library == "flax":
        restored = flax.serialization.from_bytes(
            resumer.init(start()), flax.serialization.to_bytes(run)
        )
    else:
        restored = pickle.loads(pickle.dumps(run))
    assert_close(advance(resumer, restored), advance(trainer, run), 0, 0)


def test_misuse_names_the_way_out():
    trainer = sparse.Trainer(loss, rules.sgd(0.1), "embed")
    old = trainer.init(start())
    pair = trainer.step(old, BATCHES[0])
    for use, message in [
        (lambda: trainer.step(old, BATCHES[0]), "donated.*run, loss = trainer.step"),
        (lambda: trainer.params(old), "donated"),
        (lambda: trainer.step(pair, BATCHES[0]), r"returns \(run, loss\)"),
        (lambda: trainer.params(pair[0], averaged=True), "average=0.999"),
        (lambda: trainer.set_rows(pair[0], "w", [0], [1.0]), r"one of \['embed'\]"),
        (
            lambda: trainer.set_rows(pair[0], "embed", [1, 1], np.ones((2, 3))),
            "ids lists row 1 more",
        ),
        (lambda: trainer.set_rows(pair[0], "embed", [ROWS + 1], np.ones((1, 3))), "ids holds 301"),
        (lambda: trainer.grow(pair[0], "embed", np.ones((2, 4))), r"rows has shape \(2, 4\)"),
        (lambda: sparse.Trainer(loss, CHAIN, "embed", average=1.0), "average must be"),
        (lambda: sparse.Trainer(loss, CHAIN, "typo", exact=False).init(start()), "selects nothing"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            use()
    assert trainer.params(pair[0])["embed"].shape == (ROWS, 3)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.add_noise(1.0, 0.0, key=0), CHAIN),
        optax.contrib.dpsgd(0.1, 1.0, 1.0, 0),
    ],
)
def test_noise_raises(tx, exact):
    trainer = sparse.Trainer(loss, tx, "embed", exact=exact)
    with pytest.raises(ValueError, match=r"noise|batch dimension"):
        trainer.step(trainer.init(start()), BATCHES[0])
