"""Models keep their own conventions, and batches their meaning."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close
from models import Net, arrays
from training import BATCHES, CHAIN, advance, loss, start

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")
DECAYING, IDS = optax.adamw(0.1, weight_decay=1.0), jnp.array([2, 6])


class Normed(nn.Module):
    @nn.compact
    def __call__(self, ids):
        table = self.param("table", lambda _: jnp.arange(8.0)[:, None])
        return nn.BatchNorm(False, momentum=0.5, name="norm")(table[ids]).sum()


def linen_loss(params, state, ids):
    return Normed().apply({"params": params, **state}, ids, mutable="batch_stats")


@pytest.mark.slow
def test_linens_batch_stats():
    variables = Normed().init(jax.random.key(0), IDS)
    params, state = variables["params"], {"batch_stats": variables["batch_stats"]}
    trainer = sparse.Trainer(linen_loss, DECAYING, has_state=True)
    run, _ = trainer.step(trainer.init(params, batch=IDS, model_state=state), IDS)
    got = trainer.model_state(run)["batch_stats"]["norm"]
    assert_close(got, {"mean": np.array([2.0]), "var": np.array([2.5])})
    assert_close(trainer.apply(lambda _, state, __: state, run, IDS), trainer.model_state(run))
    with pytest.raises(TypeError, match="model_state="):
        trainer.init(params, batch=IDS)

    def of_variables(variables, ids):
        return Normed().apply(variables, ids, mutable="batch_stats")[0]

    trainer = sparse.Trainer(of_variables, DECAYING, "*/table", average=0.5)
    with pytest.raises(ValueError, match=r"batch_stats.*has_state"):
        trainer.step(trainer.init(variables), IDS)

    def frozen(variables, ids):
        norm = {
            "batch_stats": variables["batch_stats"]["norm"],
            "params": variables["params"]["norm"],
        }
        rows = variables["params"]["table"][ids]
        return nn.BatchNorm(use_running_average=True).apply(norm, rows).sum()

    trainer = sparse.Trainer(frozen, DECAYING, "*/table", average=0.5)
    run, _ = trainer.step(trainer.init(variables), IDS)
    assert "batch_stats" in run.stored and "batch_stats" in run.state.inner.inner[0].mu
    for averaged in (False, True):
        assert_close(trainer.params(run, averaged=averaged)["batch_stats"], state["batch_stats"])


class Counting(eqx.Module):
    table: jax.Array
    total: eqx.nn.StateIndex

    def __init__(self):
        self.table, self.total = jnp.arange(8.0), eqx.nn.StateIndex(jnp.ones(()))

    def __call__(self, state, ids):
        rows = self.table[ids].sum()
        return rows, (state.set(self.total, state.get(self.total) + rows), ids.sum())


def test_equinoxs_state_with_aux_and_microbatches():
    model, state = eqx.nn.make_with_state(Counting)()
    options = dict(has_state=True, has_aux=True, microbatches=2)
    trainer = sparse.Trainer(Counting.__call__, DECAYING, **options)
    run, (value, aux) = trainer.step(trainer.init(model, batch=IDS, model_state=state), IDS)
    assert (value, aux.tolist(), trainer.model_state(run).get(model.total)) == (4, [2, 6], 9)

    trainer = sparse.Trainer(lambda both, ids: both[0](both[1], ids)[0], DECAYING)
    with pytest.raises(ValueError, match="has_state"):
        trainer.step(trainer.init((model, state), batch=IDS), IDS)


def assert_equals_nnx_optimizer(model, objective, tx, batches):
    @nnx.jit
    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(objective)(model, ids))

    trainer, optimizer = sparse.Trainer(objective, tx), nnx.Optimizer(model, tx, wrt=nnx.Param)
    run = advance(trainer, trainer.init(model, batch=batches[0]), batches)
    for ids in batches:
        step(model, optimizer, ids)
    assert_close(arrays(trainer.params(run)), arrays(model), 1e-3, 1e-4)
    assert_close(trainer.opt_state(run), optimizer.opt_state, 1e-3, 1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(nnx, "SpectralNorm"), reason="needs Flax 0.12")
def test_a_param_that_the_forward_pass_assigns_to():
    rngs = nnx.Rngs(0)
    layers = nnx.Embed(9, 4, rngs=rngs), nnx.SpectralNorm(nnx.Linear(4, 3, rngs=rngs), rngs=rngs)
    model, tx = nnx.Sequential(*layers), optax.adamw(0.05, weight_decay=0.5)
    assert_equals_nnx_optimizer(model, lambda m, i: jnp.sin(m(i)).sum(), tx, BATCHES[:20] % 9)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [nnx.remat, nnx.jit], ids=["remat", "jit"])
def test_a_lifted_transformation_assigns_nothing(wrap):
    def objective(model, ids):
        return wrap(lambda model, ids: jnp.sin(model(ids)).sum())(model, ids)

    model, tx = nnx.Embed(9, 2, rngs=nnx.Rngs(0)), optax.sgd(0.1, 0.9)
    assert_equals_nnx_optimizer(model, objective, tx, BATCHES[:3] % 9)
    trainer = sparse.Trainer(objective, tx, "embedding")
    assert "exact (closed form)" in trainer.explain(trainer.init(model), IDS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mask", "labels", "function", "ours", "two modules"])
def test_masks_and_labels_that_are_nnx_states(kind):
    def flags(params):
        return nnx.map_state(lambda path, _: "embedding" in path, params)

    model, objective, rule = Net(), Net.__call__, optax.sgd(0.01, 0.9)
    mask = flags(nnx.state(model, nnx.Param))
    if kind == "two modules":
        model, objective, tx = (model, Net()), lambda both, i: both[0](i) * both[1](i), rule
    elif kind == "labels":
        tx = optax.partition({True: rule, False: optax.sgd(0.001)}, mask)
    else:
        library, mask = rules if kind == "ours" else optax, flags if kind == "function" else mask
        tx = optax.chain(library.add_decayed_weights(0.5, mask), rule)
    assert_equals_nnx_optimizer(model, objective, tx, BATCHES[:4] % 9)


@pytest.mark.slow
def test_a_mask_that_is_a_dict_of_a_modules_parameters():
    model = nnx.Embed(4, 1, rngs=nnx.Rngs(0))
    tx = optax.add_decayed_weights(-0.5, {"embedding": True})
    trainer = sparse.Trainer(lambda m, ids: 0 * m(ids).sum(), tx, "embedding")
    run, _ = trainer.step(trainer.init(model), IDS // 2)
    assert_close(trainer.params(run).embedding[...], model.embedding[...] / 2)


@pytest.mark.slow
def test_evaluation_of_the_average_and_with_dropout_off():
    def evaluated(model, ids):
        model.eval()
        return model(ids)

    trainer = sparse.Trainer(Net.__call__, optax.sgd(0.01, 0.9), "embed", average=0.5)
    run = advance(trainer, trainer.init(Net()), BATCHES[:6] % 9)
    ids = jnp.arange(9)
    got = trainer.apply(evaluated, run, ids, averaged=True)
    assert_close(got, evaluated(trainer.params(run, averaged=True), ids), 1e-4)


@pytest.mark.quick("bare")
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["bare", "chain"])
def test_flags_stay_with_their_rows_through_every_edit(wrap):
    tx = rules.add_decayed_weights(-0.5, lambda p: {"t": jnp.arange(len(p["t"])) > 0})
    trainer = sparse.Trainer(lambda p, row: 0 * p["t"][row], wrap(tx), "t")
    run = trainer.set_rows(trainer.init({"t": jnp.ones(3)}), "t", [2, 0], [4.0, 8.0])
    run = trainer.grow(trainer.set_rows(run, "t", [1], [2.0]), "t", [16.0])
    assert trainer.params(trainer.step(run, 1)[0])["t"].tolist() == [8, 1, 2, 8]
    fixed = sparse.Trainer(loss, wrap(rules.add_decayed_weights(0.5, jnp.arange(3) > 0)), "*")
    with pytest.raises(ValueError, match="none for new rows"):
        fixed.grow(fixed.init(jnp.ones(3)), "*", [1.0])


@pytest.mark.slow
def test_a_grown_embedding_knows_its_length():
    trainer = sparse.Trainer(lambda m, ids: m(ids).sum(), optax.sgd(1.0), "embedding")
    run = trainer.grow(trainer.init(nnx.Embed(3, 2, rngs=nnx.Rngs(0))), "*", np.ones((2, 2)))
    model = trainer.params(trainer.step(run, jnp.array([4]))[0])
    assert model.num_embeddings == 5 and model.embedding[3:].tolist() == [[1, 1], [0, 0]]
    trainer = sparse.Trainer(lambda m, row: m(row).sum(), optax.sgd(1.0, 0.5), "weight")
    run = trainer.init(eqx.nn.Embedding(weight=jnp.ones((3, 2))))
    model = trainer.params(trainer.step(trainer.grow(run, "*", np.ones((1, 2))), 3)[0])
    assert model.num_embeddings == 4 and model.weight[2:].tolist() == [[1, 1], [0, 0]]


def test_rows_are_set_at_their_own_cost_with_one_compilation():
    trainer = sparse.Trainer(loss, CHAIN, "embed", average=0.9)
    run = trainer.init({"embed": jnp.zeros((100_003, 3)), "w": jnp.ones(3)})
    edit = jax.jit(
        lambda run: trainer.set_rows(run, "embed", [1], np.ones((1, 3))), donate_argnums=0
    )
    assert edit.lower(run).compile().memory_analysis().temp_size_in_bytes < 400_000
    run, events = trainer.set_rows(run, "embed", [0], np.ones((1, 3))), []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for count in (2, 3, 12_000):
        run = trainer.set_rows(run, "embed", np.arange(count), np.ones((count, 3)))
    assert not [name for name in events if "backend_compile" in name]
    assert trainer.params(run)["embed"].sum() == 36_000


def test_microbatches_get_a_key_each_and_any_scalar():
    def model(params, batch):
        ids, key, scale = batch
        return params["t"][ids].sum() * scale, jax.random.uniform(key)

    trainer = sparse.Trainer(model, optax.sgd(1.0), "t", has_aux=True, microbatches=2)
    for key in (jax.random.key(0), jax.random.PRNGKey(0)):
        run, (_, draws) = trainer.step(trainer.init({"t": jnp.zeros(4)}), (jnp.arange(4), key, 6.0))
        assert trainer.params(run)["t"].tolist() == [-3] * 4 and draws[0] != draws[1]


def test_two_unsigned_ids_are_not_taken_for_a_key():
    trainer = sparse.Trainer(
        lambda p, x: p[x[0]].sum() * x[1].sum(), optax.sgd(1.0), [], microbatches=2
    )
    run, _ = trainer.step(trainer.init(jnp.zeros(3)), (np.uint32([0, 2]), jnp.ones(4)))
    assert trainer.params(run).tolist() == [-1, 0, -1]


def test_rows_that_the_state_does_not_keep_apart_cannot_be_edited():
    trainer = sparse.Trainer(loss, optax.flatten(optax.adam(0.1)), [])
    run, rows = trainer.init(start()), np.ones((1, 3))
    for edit in (
        lambda: trainer.grow(run, "embed", rows),
        lambda: trainer.set_rows(run, "embed", [0], rows),
    ):
        with pytest.raises(ValueError, match="does not keep them apart"):
            edit()


def test_microbatches_do_not_tear_bags_apart():
    def model(params, batch):
        return sparse.embedding_bag(params["t"], batch[0], offsets=batch[1], mode="mean").sum()

    trainer, ids = sparse.Trainer(model, optax.sgd(4.0), "t", microbatches=2), np.arange(6)
    run, _ = trainer.step(trainer.init({"t": jnp.zeros(6)}), (ids, np.array([0, 1, 0, 2])))
    with pytest.raises(ValueError, match="microbatches=2"):
        trainer.step(run, (ids, np.array([0, 1, 2, 5])))
    assert trainer.params(run)["t"].tolist() == [-2, -1, -1, -1, -1, -2]


def test_a_new_function_at_each_call_of_apply_warns():
    trainer = sparse.Trainer(lambda p, ids: p["t"][ids].sum(), optax.sgd(1.0), [])
    run = trainer.init({"t": jnp.zeros(9)})
    with pytest.warns(UserWarning, match="compiles each time"):
        for _ in range(3):
            trainer.apply(lambda p, ids: p["t"][ids], run, 0)


@pytest.mark.usefixtures("standard_promotion", "by_row")
@pytest.mark.parametrize("library", [rules, optax], ids=["ours", "optax"])
def test_leaves_whose_paths_print_alike_are_both_trained(library):
    trainer = sparse.Trainer(
        lambda p, i: p["a/b"][i] + 2 * p["a"]["b"][i], library.sgd(1.0, 0.5), "a/b"
    )
    run = trainer.init({"a/b": jnp.zeros(2), "a": {"b": jnp.ones(2)}})
    for row in (0, 1):
        run, _ = trainer.step(run, row)
    expected = {"a/b": np.array([-1.5, -1]), "a": {"b": np.array([-2, -1])}}
    assert_close(trainer.params(run), expected)


@pytest.mark.usefixtures("standard_promotion", "by_row")
def test_a_python_float_is_trained_whatever_is_beside_it():
    trainer = sparse.Trainer(lambda p, i: p["t"][i] * p["gain"], optax.sgd(1.0), "t")
    params = {"t": jnp.ones(2), "gain": 3.0}
    assert trainer.params(trainer.step(trainer.init(params), 0)[0])["gain"] == 2
    params |= {"order": jnp.arange(2)}
    assert trainer.params(trainer.step(trainer.init(params), 0)[0])["gain"] == 2
