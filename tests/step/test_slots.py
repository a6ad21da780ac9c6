"""Carrying a run over in mid-training."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from continuation import CHECKPOINTS, carry_on
from helpers import assert_close, every_optimizer, make, normal, train

import optim_rules as rules
from optim_rules import checkpoints, sparse
from optim_rules._step.slots import SavedSlots
from optim_rules.dialects import paddle, pytorch, tf1

PARAMS = {"dense": {"kernel": normal(0, 3, 2)}, "bias": normal(1, 2)}
GRADS = {"dense": {"kernel": normal(2, 3, 3, 2)}, "bias": normal(3, 3, 2)}
SCHEDULE = optax.linear_schedule(0.5, 0.1, 9)


def assert_resumes(tx):
    advance = jax.jit(lambda params, state: train(tx, params, GRADS, state=state))
    params, state = advance(PARAMS, tx.init(PARAMS))
    slots = jax.tree.map(np.asarray, rules.export_slots(tx, state))
    resumed = rules.import_slots(tx, params, slots, step=3)
    assert jax.tree.map(jax.typeof, resumed) == jax.tree.map(jax.typeof, state)
    assert_close(advance(params, resumed), advance(params, state), 0, 0)


@pytest.mark.quick("*adam", "*rmsprop")
@every_optimizer
def test_export_then_import_resumes_inside_a_chain(name):
    assert_resumes(optax.chain(optax.scale_by_schedule(SCHEDULE), make(name, SCHEDULE)))


def test_groups_and_injected_schedules_resume():
    groups = {True: pytorch.rmsprop(momentum=0.5), False: pytorch.rmsprop(centered=True)}
    assert_resumes(optax.partition(groups, sparse.labels("dense")))
    assert_resumes(optax.inject_hyperparams(rules.adam)(SCHEDULE))


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_recorded_slots_carry_on(folder):
    run = json.loads((folder / "continuation.json").read_text())
    slots = {}
    for name, entries in run["slots"].items():
        for slot, value in entries.items():
            slots.setdefault(slot, {})[name] = np.array(value)
    params = {name: np.array(value, "float32") for name, value in run["params"].items()}
    carry_on(run, checkpoints.Checkpoint(params, slots, run["step"]))


def test_flat_names_serve_for_a_nested_tree_and_are_copied():
    flat = {"dense/kernel": jnp.ones((3, 2)), "bias": jnp.ones(2)}
    state = rules.import_slots(rules.sgd(0.1, 0.9), PARAMS, {"trace": flat}, 1)
    trace = state.slots["sgd"]["trace"]
    assert_close(trace, optax.tree.ones_like(PARAMS))
    assert trace["bias"].unsafe_buffer_pointer() != flat["bias"].unsafe_buffer_pointer()


def test_inert_slots_are_accepted():
    slots = dict.fromkeys(["mean_square", "mean_grad", "momentum"], PARAMS)
    tx = paddle.rmsprop(0.1)
    assert rules.export_slots(tx, rules.import_slots(tx, PARAMS, slots, 1)).keys() == {
        "mean_square"
    }


@pytest.mark.parametrize(
    ("slots", "step", "message"),
    [
        ({}, 1, "'square_avg' is missing"),
        ({"square_avg": {"bias": np.ones(2)}}, 1, "missing for 'dense/kernel'"),
        (
            {"square_avg": PARAMS, "momentum_buffer": PARAMS},
            1,
            r"Unknown slots \['momentum_buffer'\]",
        ),
        ({"square_avg": PARAMS | {"other": np.ones(2)}}, 1, r"has \['other'\]"),
        ({"square_avg": PARAMS | {"bias": np.ones(1)}}, 1, r"'bias' has shape \(1,\).*\(2,\)\.$"),
        ({"square_avg": jax.tree.map(np.transpose, PARAMS)}, 1, "looks transposed"),
        *(({"square_avg": PARAMS}, step, "step must be") for step in (None, -1, 1.5)),
    ],
)
def test_bad_slots(slots, step, message):
    with pytest.raises(ValueError, match=message):
        rules.import_slots(pytorch.rmsprop(), PARAMS, slots, step)


def test_bad_states():
    twice = optax.chain(rules.trace(0.5), rules.trace(0.9))
    with pytest.raises(ValueError, match="Two stages"):
        rules.import_slots(twice, PARAMS, {"trace": PARAMS}, 1)
    with pytest.raises(ValueError, match=r"but tx is tf1\.adam"):
        rules.export_slots(tf1.adam(), rules.adam(0.1).init(PARAMS))
    with pytest.raises(TypeError, match="no optim_rules optimizer"):
        rules.export_slots(optax.adam(0.1), optax.adam(0.1).init(PARAMS))


def test_paddles_step_is_right_late_in_a_run():
    power = np.cumprod(np.full(50_001, 0.999, "float32"))[-1:]
    model = {"w": np.zeros(1), "StructuredToParameterName@@": {"w": "p"}}
    optimizer = {"p_moment1_0": np.zeros(1), "p_beta2_pow_acc_0": power}
    assert checkpoints.from_paddle(model, optimizer, beta2=0.999).step == 50_000


def test_dotted_names_match_a_nested_tree_and_slots_know_their_rule():
    params, slots = (
        {"fc": {"weight": jnp.ones(2)}},
        {"momentum_buffer": {"fc.weight": np.full(2, 3.0)}},
    )
    state = rules.import_slots(
        pytorch.sgd(momentum=0.5), params, SavedSlots(slots, "SGD", ["pytorch.sgd"]), 1
    )
    assert state.slots["pytorch.sgd"]["momentum_buffer"]["fc"]["weight"].tolist() == [3, 3]
    with pytest.raises(ValueError, match=r"from LARS, which no optimizer here resumes"):
        rules.import_slots(
            pytorch.sgd(momentum=0.5),
            params,
            jax.tree.map(np.transpose, SavedSlots(slots, "LARS", [])),
            1,
        )


def test_only_counts_of_the_optimizers_steps_are_set():
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=100)
    rest = optax.apply_if_finite(optax.scale_by_schedule(lambda _: 1.0), 3), optax.apply_every(4)
    tx = optax.chain(rules.sgd(1.0, 0.5), plateau, *rest)
    state = rules.import_slots(tx, jnp.zeros(2), {"trace": jnp.ones(2)}, step=10)
    counts = state[0].count, state[1].count, state[2].inner_state.count, state[3].count
    assert counts == (10, 0, 10, 0)
