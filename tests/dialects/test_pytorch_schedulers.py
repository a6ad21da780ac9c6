"""Schedules against PyTorch's schedulers. As a script, this records them again."""

import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import train
from pytorch_schedules import CASES, CLASSES, STEPS, build_real
from recordings import DATA

from optim_rules.dialects import pytorch
from optim_rules.dialects import pytorch_schedulers as ours

RECORDED, RATE = DATA / "pytorch/schedulers.json", 0.3


def build(name, kwargs):
    if name == "sequential_lr":
        return ours.sequential_lr([build(*s) for s in kwargs["schedulers"]], kwargs["milestones"])
    return getattr(ours, name)(RATE, **kwargs)


def record(name, kwargs):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1)], RATE)
    scheduler, values = build_real(optimizer, name, kwargs), []
    for step in range(STEPS):
        if step:
            scheduler.step()
        values.append([optimizer.param_groups[0][key] for key in ("lr", "momentum")])
        optimizer.step()
    rates, momenta = map(list, zip(*values))
    return {"lr": rates} | ({"momentum": momenta} if any(momenta) else {})


@pytest.mark.parametrize(("wide", "rtol", "atol"), [(True, 1e-12, 1e-16), (False, 2e-6, 3e-8)])
@pytest.mark.parametrize("case", CASES)
def test_schedules_give_the_recorded_values(case, wide, rtol, atol):
    recorded, schedule = json.loads(RECORDED.read_text())[case], build(*CASES[case])
    assert hasattr(schedule, "momentum") == ("momentum" in recorded)
    with jax.enable_x64(wide):
        for key, expected in recorded.items():
            function = schedule if key == "lr" else schedule.momentum
            got = jax.jit(jax.vmap(function))(np.arange(STEPS, dtype="int32"))
            np.testing.assert_allclose(got, expected, rtol, atol)


@pytest.mark.frameworks
@pytest.mark.parametrize("case", CASES)
def test_pytorch_gives_the_recorded_values(case):
    assert record(*CASES[case]) == json.loads(RECORDED.read_text())[case]


@pytest.mark.frameworks
@pytest.mark.parametrize("name", CLASSES)
def test_signatures_match(name):
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.name not in ("optimizer", "lr")]

    real = getattr(pytest.importorskip("torch").optim.lr_scheduler, CLASSES[name])
    assert described(getattr(ours, name)) == described(real)


def test_late_counts_keep_their_precision():
    assert ours.exponential_lr(1.0, 0.999999)(10**6) == pytest.approx(0.999999**10**6, 1e-6)
    late = 2**30 + 1  # float32 cannot tell it from its neighbours.
    assert [ours.multi_step_lr(1.0, [late], 0.5)(t) for t in (late - 1, late)] == [1, 0.5]
    restart = 10 * (3**15 - 1) // 2
    restarts = ours.cosine_annealing_warm_restarts(1.0, 10, 3)
    assert restarts(restart - 1) < 1e-9 and restarts(restart) == 1


def test_a_finished_cycle_keeps_its_last_values():
    cycle = ours.one_cycle_lr(1.0, 10, anneal_strategy="linear")
    assert [cycle.momentum(99), cycle(99)] == pytest.approx([0.95, 1 / 25 / 1e4])


def test_a_schedule_that_has_not_begun_does_not_overflow():
    rate = ours.sequential_lr([ours.constant_lr(1.0, 0.5), ours.exponential_lr(1.0, 0.1)], [1000])
    with jax.debug_infs():
        assert rate(0) == 0.5


def test_a_cycle_overwrites_the_momentum_or_raises():
    def cycle():
        return ours.one_cycle_lr(1, total_steps=10, anneal_strategy="linear")

    def two_steps(tx):
        return train(tx, jnp.zeros(1), jnp.ones((2, 1)))[0].item()

    # The rates are 0.04 and 0.52, and the second momentum is 0.9.
    assert two_steps(pytorch.sgd(cycle(), momentum=0.5)) == pytest.approx(-1.028)
    assert two_steps(pytorch.sgd(cycle())) == pytest.approx(-1.028)
    assert cycle()(1) == pytest.approx(0.52)
    with pytest.raises(ValueError, match=r"`\.momentum`"):
        two_steps(pytorch.sgd(ours.per_epoch(cycle(), 2), momentum=0.5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.step_lr(pytorch.sgd(), 3), "base rate in place of the optimizer"),
        (lambda: ours.step_lr(-1.0, 3), r"lr must be in \[0"),
        (lambda: ours.step_lr(1.0, 0), "step_size must be a whole number from 1"),
        (lambda: ours.step_lr(1.0, 3, last_epoch=5), "import_slots"),
        (lambda: ours.multi_step_lr(1.0, 30), "list of steps"),
        (lambda: ours.multi_step_lr(1.0, [7.5]), "milestones must be a whole number"),
        (lambda: ours.linear_lr(1.0, start_factor=2), "start_factor must be in"),
        (lambda: ours.cosine_annealing_lr(1.0, None), "T_max must be a whole number"),
        (lambda: ours.one_cycle_lr([0.1, 0.2], 10), "one parameter group"),
        (lambda: ours.one_cycle_lr(0.1, epochs=3), "both epochs and steps_per_epoch"),
        (lambda: ours.one_cycle_lr(0.1, 10, pct_start=0.1), "no length"),
        (lambda: ours.one_cycle_lr(0.1, 10, anneal_strategy="cosine"), "'cos' or 'linear'"),
        (lambda: ours.sequential_lr([abs, abs], []), "one fewer"),
        (lambda: ours.sequential_lr([abs, abs, abs], [5, 2]), "in order"),
        (lambda: ours.sequential_lr([0.1], []), "list of schedules"),
        (lambda: ours.per_epoch(0.1, 5), "function of the epoch"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


if __name__ == "__main__":
    lines = [f"{json.dumps(k)}: {json.dumps(record(*case))}" for k, case in CASES.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
