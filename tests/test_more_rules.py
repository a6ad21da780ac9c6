"""FTRL and its neighbours in every mode, masks by row, and parameters that start late."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make, normal, on_both_paths
from test_exact import changing, skewed_ids, start
from test_exact_any import assert_equals_dense, plan_of, train
from test_kernels import draw, two_steps

import optim_rules as rules
from optim_rules import sparse
from optim_rules.checkpoints._common import of_rule
from optim_rules.dialects import fbgemm, pytorch

PENALTIES = dict(l1_regularization_strength=0.02, l2_regularization_strength=0.01, beta=0.5)
RULES = {
    "ftrl": ("ftrl", PENALTIES),
    "shrinking ftrl": (
        "tf1.ftrl",
        dict(l2_shrinkage_regularization_strength=0.1, learning_rate_power=-0.7),
    ),
    "keras.ftrl": ("keras.ftrl", PENALTIES | dict(weight_decay=0.1)),
    "lion": ("keras.lion", dict(weight_decay=0.1)),
    "adamax": ("pytorch.adamax", {}),
    "nadam": ("pytorch.nadam", {}),
    "radam": ("pytorch.radam", dict(weight_decay=0.1, decoupled_weight_decay=True)),
    **{
        x: ("fbgemm.rowwise_adagrad", dict(weight_decay=0.1, weight_decay_mode=x))
        for x in ("l2", "decouple")
    },
}


@pytest.fixture(autouse=True)
def _promotion_as_optax_expects():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("case", RULES)
def test_exact_mode_equals_dense_training(case, x64):
    name, kwargs = RULES[case]
    exact = assert_equals_dense(make(name, changing(0.05), **kwargs), start(), skewed_ids(60))
    assert plan_of(exact, start()).keeps_history == (
        case not in ("ftrl", "keras.ftrl", "radam", "decouple")
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="kernels are for CPUs")
@pytest.mark.parametrize("case", RULES)
def test_kernels(case):
    name, kwargs = RULES[case]
    assert_close(
        *on_both_paths(two_steps(make(name, **kwargs), fused=True), *draw(0, (70,))), 1e-4, 1e-4
    )


@pytest.mark.parametrize("exact", [True, False])
def test_l1_gives_exact_zeros(exact):
    def objective(params, ids):
        return ((params["embed"][ids] - jnp.array([3.0, 0.01, -0.01])) ** 2).mean()

    trainer = sparse.Trainer(
        objective, rules.ftrl(0.5, l1_regularization_strength=0.5), "embed", exact=exact
    )
    run = trainer.init({"embed": normal(0, 300, 3) / 100})
    for ids in skewed_ids(50):
        run, _ = trainer.step(run, ids)
    seen = trainer.params(run)["embed"][np.unique(skewed_ids(50))]
    assert seen[0, 0] > 1 and not seen[:, 1:].any()


@pytest.mark.parametrize("mode", ["l2", "decouple"])
def test_fbgemms_documented_weight_decay(mode):
    p, g, rate, decay = np.array([[1.0, -2.0]]), np.array([[0.5, 3.0]]), 0.1, 0.25
    multiplier = rate / (np.sqrt(np.mean((g + decay * p * (mode == "l2")) ** 2)) + 1e-8)
    expected = (1 - decay * (multiplier if mode == "l2" else rate)) * p - multiplier * g
    tx = fbgemm.rowwise_adagrad(rate, weight_decay=decay, weight_decay_mode=mode)
    assert_close(rules.apply_gradients(tx, jnp.array(g), tx.init(p), p)[0], expected)
    with pytest.raises(ValueError, match="weight_decay_mode must be"):
        fbgemm.rowwise_adagrad(weight_decay_mode="counter")


def test_radam_in_float32_follows_float64():
    def run():
        tx, p = pytorch.radam(1.0), jnp.zeros(1)
        return jax.lax.scan(
            lambda state, g: tx.update(g, state)[::-1], tx.init(p), jnp.ones((200, 1))
        )[1]

    with jax.enable_x64():
        expected = np.asarray(run())
    assert_close(run(), expected, 1e-5, 0)


FLAGS = np.array([False, False, True])


@pytest.mark.parametrize(
    "mask", [{"t": FLAGS, "w": 0}, lambda p: {"t": FLAGS[:, None], "w": np.False_}]
)
@pytest.mark.parametrize("mode", ["dense", "lazy", "exact", "chained"])
def test_a_mask_with_a_flag_for_each_row(mask, mode):
    def objective(p, row):
        return jax.lax.stop_gradient(p["t"][0]).sum() * p["t"][0].sum() * 0 + p["t"][row].sum()

    tx, params = (
        rules.adamw(0.1, weight_decay=1, mask=mask),
        {"t": jnp.ones((3, 2)), "w": jnp.ones(2)},
    )
    if mode == "dense":
        got = train(tx, params, jnp.array([2]), objective, None)[0]
    else:
        trainer = sparse.Trainer(
            objective, optax.chain(tx) if mode == "chained" else tx, "t", exact=mode != "lazy"
        )
        got = trainer.params(trainer.step(trainer.init(params), 2)[0])
    assert_close(got, {"t": np.array([[1, 1], [1, 1], [0.8, 0.8]]), "w": np.ones(2)}, 1e-4)


def test_masked_rows_over_many_steps_and_through_slots(x64):
    tx = rules.adamw(0.05, weight_decay=0.5, mask={"embed": np.arange(300) % 3 > 0, "w": True})
    assert_equals_dense(tx, start(), skewed_ids(30))
    state = train(tx, start(), skewed_ids(3), tables=None)[1]
    assert_close(rules.import_slots(tx, start(), rules.export_slots(tx, state), 3), state)
    short = start() | {"embed": jnp.ones((9, 3))}
    with pytest.raises(ValueError, match=r"row_mask' has shape \(300,\).*\(9,\)"):
        tx.update(short, tx.init(short), short)


@pytest.mark.parametrize(
    "build",
    [
        pytorch.adam,
        pytorch.nadam,
        lambda: pytorch.adagrad(lr_decay=0.5),
        lambda: pytorch.sgd(0.1, 0.9, 0.5),
    ],
)
def test_a_late_parameter_starts_at_its_own_first_step(build):
    def late_update(tx, steps):
        state = tx.init(params)
        for _ in range(steps):
            state = tx.update({"early": params["early"], "late": None}, state)[1]
        return tx.update(params, state)[0]["late"], state

    params = {"early": jnp.ones(2), "late": jnp.ones(2)}
    expected = late_update(build(), 0)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got, state = late_update(rules.count_per_parameter(build()), 3)
    with pytest.warns(UserWarning, match="'late' is None.*step count"):
        assert (late_update(build(), 3)[0] != expected).all()
    assert_close(got, expected)
    slots = rules.export_slots(build(), state)
    assert slots["step"] == {"early": 3, "late": 0}
    given = {k: x if k == "step" else {"early": x["early"]} for k, x in slots.items()}
    assert_close(rules.import_slots(build(), params, given, 3), state)


def test_counts_of_single_parameters_in_exact_mode(x64):
    assert_equals_dense(rules.count_per_parameter(pytorch.adamw(0.05)), start(), skewed_ids(30))


def test_a_rule_that_does_not_count_gives_no_warning():
    tx, params = pytorch.rmsprop(), {"w": jnp.ones(2)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tx.update({"w": None}, tx.init(params))[0] == {"w": None}


def test_dotted_names_match_a_nested_tree_and_slots_know_their_rule():
    params, slots = (
        {"fc": {"weight": jnp.ones(2)}},
        {"momentum_buffer": {"fc.weight": np.full(2, 3.0)}},
    )
    state = rules.import_slots(
        pytorch.sgd(momentum=0.5), params, of_rule(slots, "SGD", ["pytorch.sgd"]), 1
    )
    assert state.slots["pytorch.sgd"]["momentum_buffer"]["fc"]["weight"].tolist() == [3, 3]
    with pytest.raises(ValueError, match=r"from LARS, which no optimizer here resumes"):
        rules.import_slots(
            pytorch.sgd(momentum=0.5),
            params,
            jax.tree.map(np.transpose, of_rule(slots, "LARS", [])),
            1,
        )
