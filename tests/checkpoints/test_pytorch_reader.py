"""What `from_pytorch` reads and what it refuses, on recorded files with one thing changed."""

import numpy as np
import optax
import pytest
from test_pytorch_runs import END, recorded

import optim_rules as rules
from optim_rules.checkpoints import from_pytorch
from optim_rules.dialects import pytorch_schedulers as schedulers

pytestmark = pytest.mark.filterwarnings("error")
A, B, C = np.zeros(2), np.zeros(2), np.zeros(3)


def parts(name):
    return [value for key, value in recorded(name)["file"].items() if key != "epoch"]


def sgd(*groups, **entries):
    """Each buffer is filled with its position, and has the size given; None leaves it out."""
    sizes, positions = [size for group in groups for size in group], iter(range(99))
    return {
        "state": {i: {"momentum_buffer": np.full(n, i)} for i, n in enumerate(sizes) if n},
        "param_groups": [
            {"params": [next(positions) for _ in group], "momentum": 0.9} | entries
            for group in groups
        ],
    }


def positions(saved):
    return {name: buffer[0] for name, buffer in saved.slots["momentum_buffer"].items()}


def test_equal_shapes_are_never_guessed_in_silence():
    model = {"a": A, "b": B}
    with pytest.raises(ValueError, match=r"\['a', 'b'\] apart.*in_order=True.*names="):
        from_pytorch(model, sgd([2, 2]))
    assert positions(from_pytorch(model, sgd([2, 2]), in_order=True)) == {"a": 0, "b": 1}
    assert positions(from_pytorch(model, sgd([2], [2]), ["b", "a"])) == {"b": 0, "a": 1}
    for unclear in (sgd([2], [2]), sgd([2])):
        with pytest.raises(ValueError, match="Pass names="):
            from_pytorch(model, unclear)


def test_state_keyed_by_name():
    optimizer = sgd([2, 2], params=["b", "a"])
    optimizer["state"] = dict(zip("ba", optimizer["state"].values()))
    assert positions(from_pytorch({"a": A, "b": B}, optimizer)) == {"b": 0, "a": 1}
    with pytest.raises(ValueError, match="the optimizer says"):
        from_pytorch({"a": A, "b": B}, optimizer, ["a", "b"])


def test_tied_weights_and_buffers():
    model = {"mask": np.ones(5), "c": C, "a": A, "ids": np.arange(2), "n.running_var": B, "tie": A}
    assert positions(from_pytorch(model, sgd([2], [3]))) == {"a": 0, "c": 1}


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module."])
def test_wrappers_on_either_side(prefix):
    wrapped = sgd([2, 2], param_names=[f"{prefix}b", f"{prefix}a"])
    assert positions(from_pytorch({"a": A, "b": B}, wrapped)) == {"b": 0, "a": 1}
    saved = from_pytorch({f"{prefix}a": A, f"{prefix}b": B}, sgd([2, 2], param_names=["b", "a"]))
    assert positions(saved) == {f"{prefix}b": 0, f"{prefix}a": 1}


def test_a_parameter_without_state_gets_the_name_that_is_left():
    saved = from_pytorch({"a": A, "c": C}, sgd([3, None]))
    assert saved.slots["step"] == {"c": 1, "a": 0} and saved.step is None


@pytest.mark.parametrize(
    ("model", "optimizer", "names", "message"),
    [
        ({"a": A}, sgd([2, 2]), None, "both belong to 'a'"),
        ({"a": A, "b": A}, sgd([2, 2]), ["a", "b"], "tied to 'a'"),
        ({"a": A}, sgd([2], params=[0, 0]), None, "steps it twice"),
        ({"a": A}, sgd([2, 2], params=[0]), None, "no group lists"),
        ({"a": A}, sgd([4]), None, "sharded or flattened"),
        ({"a": A}, sgd([2]), ["b"], r"\['b'\] are not in the model"),
        ({"a": A, "c": C}, sgd([2, 3]), ["c", "a"], "has shape"),
        ({}, {}, None, "model must be a state dict"),
        ({"a": A}, {}, None, "optimizer must be a state dict"),
        ({}, None, None, "no optimizer's state"),
        ("run.pt", None, None, "torch.load"),
        (sgd([2]), {"a": A}, None, "first argument is an optimizer's"),
        ({"model": {"a": A}, "o": [sgd([2]), sgd([2])]}, None, None, r"'o\[0\]', 'o\[1\]'"),
        ({"net": {"a": A}, "ema": {"a": B}, "o": sgd([2])}, None, None, "more than one model"),
    ],
)
def test_bad_files(model, optimizer, names, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_pytorch(model, optimizer, names)


@pytest.mark.parametrize(
    ("written", "taken"),
    [("RAdam", "adam"), ("Adam", "radam"), ("Adam", "adamw"), ("Adam", "sparse_adam")],
)
def test_one_rules_file_is_not_taken_for_anothers(written, taken):
    model, optimizer = parts(written)
    optimizer["param_groups"][1]["weight_decay"] = 0.1
    saved = from_pytorch(model, optimizer)
    tx = getattr(rules.dialects.pytorch, taken)()
    with pytest.raises(ValueError, match=f"PyTorch's {written.lower()}"):
        rules.import_slots(tx, saved.params, saved.slots, saved.step)


def test_other_packages_rules_are_refused():
    model, optimizer = parts("Adam")
    optimizer["param_groups"][0]["correct_bias"] = False
    with pytest.raises(ValueError, match="'correct_bias': False"):
        from_pytorch(model, optimizer)
    assert from_pytorch(model, optimizer, ignore="correct_bias").step == 7
    model, optimizer = parts("Adam")
    optimizer["state"][0]["trust_ratio"] = 1.0
    with pytest.raises(ValueError, match=r"No rule.*trust_ratio"):
        from_pytorch(model, optimizer)


def test_a_group_with_only_the_arguments_of_any_adam_is_refused():
    model, optimizer = parts("Adam")
    kept = ("params", "param_names", "lr", "betas", "eps", "weight_decay")
    optimizer["param_groups"] = [{k: g[k] for k in kept} for g in optimizer["param_groups"]]
    with pytest.raises(ValueError, match="No rule"):
        from_pytorch(model, optimizer)


def test_a_users_own_keys_are_refused_unless_they_are_labels():
    optimizer = sgd([2], lr_scale=0.5, name="head")
    with pytest.raises(ValueError, match=r"ignore=\['lr_scale'\]"):
        from_pytorch({"a": A}, optimizer)
    saved = from_pytorch({"a": A}, optimizer, ignore=["lr_scale"])
    assert saved.groups == [(["a"], {"momentum": 0.9})]


def test_counts_are_shared_unless_they_differ():
    assert "step" not in from_pytorch(*parts("Adam")).slots
    saved = from_pytorch(recorded("late")["file"])
    assert saved.step == 7 and saved.slots["step"] == {"a.weight": 7, "a.bias": 3, "b.weight": 0}


def test_lightnings_count_includes_updates_that_were_skipped():
    file = recorded("Adam")["file"] | {"global_step": 9}
    assert from_pytorch(file).step == 7
    saved = from_pytorch(file | {"pytorch-lightning_version": "2.6.6"})
    assert saved.step == 9 and set(saved.slots["step"].values()) == {7}


def test_a_schedule_is_never_frozen_in_silence():
    model, optimizer, _ = parts("Adam, one cycle")
    keys = ["base_momentum", "initial_lr", "max_lr", "max_momentum", "min_lr"]
    with pytest.raises(ValueError, match=f"{', '.join(map(repr, keys))}.*scheduler="):
        from_pytorch(model, optimizer)
    saved = from_pytorch(model, optimizer, ignore=keys)
    assert saved.groups[0][1]["lr"] == optimizer["param_groups"][0]["lr"]
    with pytest.raises(ValueError, match=r"no `\.momentum`"):
        from_pytorch(model, optimizer, scheduler=optax.constant_schedule)


def test_a_function_serves_as_the_scheduler_if_it_gives_the_saved_rate():
    model, optimizer, _ = parts("by epoch")
    options = dict(scheduler=lambda lr: schedulers.exponential_lr(lr, 0.9))
    saved = from_pytorch(model, optimizer, steps_per_epoch=3, **options)
    rates = [kwargs["lr"](END) for _, kwargs in saved.groups]
    assert rates == pytest.approx(recorded("by epoch")["rates"])
    with pytest.raises(ValueError, match=r"but the file has 0\.0405"):
        from_pytorch(model, optimizer, **options)


@pytest.mark.parametrize(
    ("name", "period"),
    [("by epoch", None), ("by epoch", 1), ("by epoch", 2), ("SGD cycle", None)],
)
def test_the_schedulers_pace_is_never_guessed(name, period):
    with pytest.raises(ValueError, match=f"steps_per_epoch is {period}"):
        from_pytorch(recorded(name)["file"], steps_per_epoch=period)


def halving(position, step):
    """A run whose rate of 1 has been halved at each of the scheduler's steps."""
    model, optimizer, scheduler = parts("Adam, exponential")
    for group in optimizer["param_groups"]:
        group.update(initial_lr=1.0, lr=0.5**position)
    for state in optimizer["state"].values():
        state["step"] = np.array(step)
    return dict(m=model, o=optimizer, s=scheduler | dict(gamma=0.5, last_epoch=position))


def next_rates(saved, ahead=1):
    return float(saved.groups[0][1]["lr"](saved.step + ahead))


@pytest.mark.parametrize(
    ("position", "step", "options", "later"),
    [
        (99, 33, {}, 102),
        (99, 33, dict(steps_per_epoch=1), 102),
        (8, 4, dict(scheduler_steps=2), 10),
        (8, 4, dict(steps_per_epoch=1, scheduler_steps=1), 9),
        (10, 4, dict(steps_per_epoch=1, scheduler_steps=2), 12),
        (4, 5, dict(steps_per_epoch=2, scheduler_steps=2), 6),
    ],
)
def test_a_scheduler_that_makes_several_steps_a_call(position, step, options, later):
    saved = from_pytorch(halving(position, step), **options)
    assert next_rates(saved) == pytest.approx(0.5**later, rel=1e-4, abs=0)


@pytest.mark.parametrize(("position", "stride"), [(8, 2), (9, 1)])
def test_several_steps_and_skipped_updates_are_not_told_apart_by_a_guess(position, stride):
    with pytest.raises(ValueError, match=r"cannot show.*scheduler_steps="):
        from_pytorch(halving(position, 4), steps_per_epoch=1)
    saved = from_pytorch(halving(position, 4), steps_per_epoch=1, scheduler_steps=stride)
    assert next_rates(saved) == pytest.approx(0.5**10, rel=1e-4)


def test_a_lead_that_no_gradient_scaler_explains_is_refused():
    with pytest.raises(ValueError, match="390 steps in 100 updates"):
        from_pytorch(halving(390, 100), steps_per_epoch=1)


def test_sgd_counts_its_updates_by_the_scheduler():
    file = recorded("SGD cycle")["file"]
    with pytest.raises(ValueError, match=r"SGD saves no count.*scheduler_steps="):
        from_pytorch(file, steps_per_epoch=1)
    assert from_pytorch(file, steps_per_epoch=1, scheduler_steps=1).step == 7
    assert from_pytorch(file, steps_per_epoch=1, scheduler_steps=7).step == 1
    file = recorded("SGD by epoch")["file"]
    assert from_pytorch(file, steps_per_epoch=2, scheduler_steps=1).step is None


def test_a_parameter_that_is_in_no_slot_starts_afresh_only_if_the_caller_says_so():
    model, optimizer = parts("Adam")
    saved, tx = from_pytorch(model | {"frozen": C}, optimizer), rules.dialects.pytorch.adam(0.5)
    params = saved.params | {"frozen": C}
    with pytest.raises(ValueError, match=r"afresh=\['frozen'\]"):
        rules.import_slots(tx, params, saved.slots, saved.step)
    state = rules.import_slots(tx, params, saved.slots, saved.step, afresh=["frozen"])
    assert rules.export_slots(tx, state)["step"] == dict.fromkeys(model, 7) | {"frozen": 0}
    updates, _ = tx.update(dict.fromkeys(params) | {"frozen": np.ones(3, "float32")}, state)
    np.testing.assert_allclose(updates["frozen"], -0.5, 1e-4)  # Adam's first step is its rate.
    del saved.slots["exp_avg"]["a.bias"]
    with pytest.raises(ValueError, match=r"'exp_avg' is missing for 'a\.bias'"):
        rules.import_slots(tx, saved.params, saved.slots, saved.step)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(gamma=0.8), "Something else set the rate"),
        (dict(lr_lambdas=[None, None]), "LambdaLR"),
        (dict(patience=3), "reduce_on_plateau with patience=4"),
        (dict(T_cur=2.0), r"step\(epoch\)"),
        (dict(total_size=9), "cannot be rebuilt"),
    ],
)
def test_schedulers_that_cannot_be_rebuilt(change, message):
    model, optimizer, scheduler = parts("Adam, exponential")
    with pytest.raises(ValueError, match=message):
        from_pytorch(model, optimizer, scheduler=scheduler | change)
