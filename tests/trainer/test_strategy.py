"""The Trainer finds its tables, and takes a dense step where that is faster."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, kernels_in, normal
from training import BATCHES, CHAIN, ROWS, advance, changing, densely, loss, start

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import pytorch

pytestmark = pytest.mark.usefixtures("standard_promotion")


def explained(trainer, run, batch):
    return dict(line.split(": ", 1) for line in trainer.explain(run, batch).splitlines())


@pytest.mark.slow
def test_a_table_is_a_leaf_that_is_read_only_by_row(by_row):
    def model(p, ids):
        rows = jax.lax.map(lambda i: p["scanned"][i], ids) + p["cast"].astype("float16")[ids]
        rows += sparse.embedding_bag(p["bagged"], ids[:, None]) + p["tied"][ids]
        return jax.nn.logsumexp(rows @ p["tied"].T) + p["w"].sum()

    params = {k: normal(len(k), ROWS, 3) for k in ("scanned", "cast", "bagged", "tied")}
    params |= {"w": jnp.ones(3), "unused": jnp.ones((5000, 2))}
    trainer = sparse.Trainer(model, tx := optax.sgd(0.1, 0.9))
    run = advance(trainer, trainer.init(params, batch=BATCHES[0]), BATCHES[:8])
    assert_close(trainer.params(run), densely(tx, params, BATCHES[:8], model)[0], 1e-3, 1e-4)
    lines = explained(trainer, run, BATCHES[0])
    assert all("exact (closed form)" in lines.pop(k) for k in ("scanned", "cast", "bagged"))
    assert f"densely, since it is used by `transpose` at {__file__}" in lines.pop("tied")
    assert lines == {"unused": "5,000 x 2, trained densely, since the loss looks no rows up in it"}


KEEP = np.arange(ROWS)[:, None] > 1
MIXING = {
    "lamb": (optax.lamb(0.01), "not elementwise"),
    "adafactor": (optax.adafactor(0.01, min_dim_size_to_factor=2), "not elementwise"),
    "noise": (optax.noisy_sgd(0.01, key=0), "noise"),
    "flatten": (optax.flatten(optax.adam(0.01)), "(not elementwise|another array)"),
    "frozen rows": (
        optax.stateless_with_tree_map(lambda g, _: -0.1 * (g * KEEP if g.ndim == 2 else g)),
        "another array that has a value for each row",
    ),
}


@pytest.mark.quick("False-frozen rows")
@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("exact", [True, False])
def test_a_chain_that_mixes_rows_trains_densely_unless_the_table_is_named(name, exact, x64):
    (tx, reason), batches = MIXING[name], BATCHES[:5]
    trainer = sparse.Trainer(loss, tx, exact=exact)
    run = advance(trainer, trainer.init(start(), batch=batches[0]), batches)
    assert_close(trainer.params(run), densely(tx, start(), batches)[0], 1e-9, 1e-9)
    assert re.search(reason, explained(trainer, run, batches[0])["embed"])
    named = sparse.Trainer(loss, tx, "embed", exact=exact)
    with pytest.raises(ValueError, match=f"{reason}.*Leave `tables` out"):
        named.step(named.init(start()), batches[0])


@pytest.mark.quick("False")
@pytest.mark.parametrize("exact", [True, False])
def test_labels_by_length_and_a_rule_that_mixes_only_one_tables_rows(exact, by_row):
    def labels(params):
        return jax.tree.map(lambda x: len(x) > 100, params)

    def model(p, ids):
        return loss(p, ids) + (p["small"][ids % 5] ** 2).sum()

    tx = optax.partition({True: optax.adagrad(0.1), False: optax.lamb(0.1)}, labels)
    params, trainer = start() | {"small": jnp.ones((5, 3))}, sparse.Trainer(model, tx, exact=exact)
    run = advance(trainer, trainer.init(params, batch=BATCHES[0]), BATCHES[:4])
    assert_close(trainer.params(run), densely(tx, params, BATCHES[:4], model)[0], 1e-4)
    lines = explained(trainer, run, BATCHES[0])
    assert "8 rows listed" in lines["embed"] and "mixes its rows" in lines["small"]


def test_no_tables_no_example_and_a_named_table_that_is_not_one():
    trainer = sparse.Trainer(loss, CHAIN, tables=[])
    run = advance(trainer, trainer.init(start()), BATCHES[:3])
    assert_close(trainer.params(run), densely(CHAIN, start(), BATCHES[:3])[0], 1e-4)
    assert explained(trainer, run, BATCHES[0])["embed"].endswith("it is not in `tables`")
    with pytest.raises(TypeError, match="pass batch="):
        sparse.Trainer(loss, CHAIN).init(start())
    with pytest.raises(ValueError, match=r"'w' is used by .* not a lookup"):
        (named := sparse.Trainer(loss, CHAIN, "w")).step(named.init(start()), BATCHES[0])


@pytest.mark.slow
def test_a_found_table_that_a_later_batch_reads_whole(by_row):
    def model(p, x):
        return jnp.sin(p["position"][: len(x)] * x).sum()

    trainer, params = sparse.Trainer(model, tx := optax.sgd(0.1, 0.9)), {"position": jnp.ones(6)}
    run, state = trainer.init(params, batch=jnp.ones(2)), None
    for length in (4, 2, 6, 2):
        run, _ = trainer.step(run, jnp.ones(length))
        params, state, _ = densely(tx, params, jnp.ones((1, length)), model, state)
    assert_close(trainer.params(run), params)


CHANGING = {
    "closed form": CHAIN,
    "ours": rules.adam(0.05, eps=1e-3),
    "ring, ours": pytorch.adam(changing(0.05), eps=1e-3, weight_decay=0.1),
    "skips and a ring": optax.apply_if_finite(
        optax.inject_hyperparams(optax.sgd)(changing(0.1), 0.9), 9
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGING)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_dense_and_sparse_steps_in_turn(name, is_mixed, monkeypatch, x64):
    """Large batches take a dense step. If `is_mixed`, a second table never does."""

    def is_dense(catch_up, rows, width, members, entries):
        return entries > 8 and not (is_mixed and rows == 50)

    def model(p, ids):
        poison = jnp.where(("skips" in name) & (ids.sum() % 4 == 0), jnp.nan, 1)
        return (loss(p, ids) + jnp.sin(p["other"][ids % 50]).mean()) * poison

    monkeypatch.setattr("optim_rules._engine.costs.dense_is_faster", is_dense)
    tx, params = CHANGING[name], start() | {"other": normal(3, 50, 3)}
    trainer = sparse.Trainer(model, tx, ["embed", "other"])
    run, state = trainer.init(params), None
    dense = jax.jit(lambda params, state, ids: densely(tx, params, ids[None], model, state)[:2])
    for k, ids in enumerate(BATCHES):
        ids = np.tile(ids, 2) + 1 if k % 13 in (0, 5, 6) else ids
        (run, _), (params, state) = trainer.step(run, ids), dense(params, state, ids)
    assert_close((trainer.params(run), trainer.opt_state(run)), (params, state), 1e-8, 1e-8)


L2 = optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1))


@pytest.mark.quick("*-1000-*", "*-1048576-*")
@pytest.mark.parametrize(
    ("tx", "rows", "width", "ids", "exact", "expected"),
    [
        (CHAIN, 1000, 64, 8192, True, "takes a dense step"),
        (CHAIN, 1000, 64, 8192, False, "lazy"),
        (optax.adagrad(0.1), 100, 4, 8192, False, "takes a dense step"),
        (CHAIN, 2**22, 2, 2**21, True, "takes a dense step"),
        (CHAIN, 2**22, 2, 2**13, True, "closed form"),
        (L2, 2**20, 1, 8192, True, "takes a dense step"),
        (L2, 2**18, 64, 8192, True, "replay"),
    ],
)
def test_the_choice_follows_the_rows_width_ids_and_catch_up(tx, rows, width, ids, exact, expected):
    trainer = sparse.Trainer(lambda p, ids: p["t"][ids].sum(), tx, "t", exact=exact)
    run = trainer.init({"t": jnp.zeros((rows, width))})
    assert expected in trainer.explain(run, jnp.zeros(ids, int))


@pytest.mark.quick("adamw")
@pytest.mark.parametrize("name", ["adamw", "lamb", "rmsprop", "adabelief"])
def test_large_dense_leaves_of_a_stock_chain_are_stepped_by_a_kernel(name, x64):
    def model(p, x):
        return jnp.tanh(jnp.tanh(x @ p["a"]) @ p["b"]).mean()

    tx = optax.chain(optax.clip_by_global_norm(0.1), getattr(optax, name)(changing(0.01)))
    params, batches = {"a": normal(0, 4, 2**13), "b": normal(1, 2**13, 5) / 99}, normal(2, 3, 2, 4)
    trainer = sparse.Trainer(model, tx, [], average=0.9)
    run = advance(trainer, trainer.init(params), batches)
    got = trainer.params(run), trainer.opt_state(run), trainer.params(run, averaged=True)
    assert_close(got, densely(tx, params, batches, model), 1e-7, 1e-9)
    text = jax.jit(trainer.step).lower(run, batches[0]).as_text()
    assert ("step_elements" in text) == (name != "lamb" and jax.default_backend() == "cpu")


def test_a_16_bit_table_whose_absent_rows_move_takes_no_dense_step():
    trainer = sparse.Trainer(lambda p, row: p[row].astype(float), optax.sgd(0.1, 0.9), "*")
    assert "exact (replay)" in trainer.explain(trainer.init(jnp.ones(4, "bfloat16")), 0)


def test_an_extra_argument_that_is_a_tree():
    def update(grads, state, params=None, *, scales, **_):
        return jax.tree.map(jnp.multiply, grads, scales), state

    tx, params = optax.GradientTransformationExtraArgs(lambda _: (), update), {"t": jnp.zeros(2)}
    trainer = sparse.Trainer(lambda p, row: p["t"][row], tx)
    run, _ = trainer.step(trainer.init(params, batch=0), 1, scales={"t": jnp.full(2, 3.0)})
    assert trainer.params(run)["t"].tolist() == [0, 3]
    with pytest.raises(ValueError, match=r"\['scales'\] are not all scalars"):
        sparse.Trainer(lambda p, row: p["t"][row], tx, "t").init(params)


@pytest.mark.parametrize("exact", [True, False])
def test_a_logged_norm_of_the_update_warns_once_with_the_users_line(exact):
    tx = optax.chain(optax.adamw(0.1), optax.snapshot("u", optax.tree.norm))
    trainer = sparse.Trainer(lambda p, ids: p["t"][ids].sum(), tx, exact=exact)
    with pytest.warns(UserWarning, match=f"^t is trained densely.*{__file__}:") as caught:
        run = trainer.init({"t": jnp.zeros((50_000, 4))}, batch=BATCHES[0])
        advance(trainer, run, BATCHES[:2])
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_required_extra_argument_and_an_optional_one_that_moves_absent_rows(by_row):
    def update(updates, state, params, *, rate, decay=0.0, **_):
        return jax.tree.map(lambda g, p: -rate * (g + decay * p), updates, params), state

    tx = optax.chain(optax.trace(0.5), optax.GradientTransformationExtraArgs(lambda _: (), update))
    trainer = sparse.Trainer(lambda p, row: p["t"][row], tx)
    run = trainer.init({"t": jnp.zeros(3)}, batch=0)
    for row, rate in ((0, 1.0), (1, 2.0)):
        run, _ = trainer.step(run, row, rate=rate)
    assert "rows listed" in trainer.explain(run, 0, rate=1.0)
    assert "dense step" in trainer.explain(run, 0, rate=1.0, decay=0.5)
    run, _ = trainer.step(run, 2, rate=1.0, decay=0.5)
    assert trainer.params(run)["t"].tolist() == [-2 - 0.25 + 1, -2 - 0.5 + 1, -1]


def test_explain_calls_only_a_table_sized_cost_so():
    def model(p, x):
        return jnp.tanh((x[:, None] + p["kind"][x.astype(int)]) @ p["w"]).sum()

    trainer = sparse.Trainer(model, optax.adam(0.1), "kind", exact=False)
    run = trainer.init({"kind": jnp.ones((2, 8)), "w": jnp.ones((8, 99))})
    assert explained(trainer, run, jnp.ones(999))["kind"].endswith("nothing table-sized")


def test_a_dense_step_on_many_ids_gets_its_gradient_from_kernels():
    def pooled(params, ids):
        return jnp.sin(params["t"][ids].sum(1)).mean()

    params, batches = {"t": normal(0, 40, 48)}, np.arange(3 * 8192).reshape(3, -1, 2) ** 2 % 39
    trainer = sparse.Trainer(pooled, optax.sgd(0.5, 0.9))
    run = trainer.init(params, batch=batches[0])
    assert "takes a dense step" in trainer.explain(run, batches[0])
    assert "sum_rows" in kernels_in(trainer.step, run, batches[0])
    expected = densely(optax.sgd(0.5, 0.9), params, batches, pooled)[0]
    assert_close(trainer.params(advance(trainer, run, batches)), expected)
