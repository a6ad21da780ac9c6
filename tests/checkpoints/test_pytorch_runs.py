"""Runs that PyTorch saved and went on with. As a script, this records them again."""

import functools
import gzip
import io
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytorch_schedules import CASES, build_real
from recordings import DATA

import optim_rules as rules
from optim_rules.checkpoints import from_pytorch, to_pytorch
from optim_rules.dialects import pytorch

RECORDED, SAVED_AT, END = DATA / "pytorch/runs.json.gz", 7, 12
SGD = dict(momentum=0.9, dampening=0.25)
# `starts` gives the first step at which a parameter has a gradient.
RUNS = {
    **{name: dict(rule=name) for name in "Adam Adamax NAdam RAdam Adadelta RMSprop".split()},
    "AdamW": dict(rule="AdamW", kwargs=dict(amsgrad=True)),
    "late": dict(rule="Adam", starts={"a.bias": 4, "b.weight": 9}, scheduler="step"),
    "late NAdam": dict(rule="NAdam", starts={"a.bias": 4, "b.weight": 9}),
    "late Adagrad": dict(
        rule="Adagrad", kwargs=dict(lr_decay=0.1), starts={"a.bias": 4, "b.weight": 9}
    ),
    "late SGD": dict(rule="SGD", kwargs=SGD, starts={"b.weight": 9}),
    "not begun": dict(rule="Adam", starts=dict.fromkeys(["a.weight", "a.bias", "b.weight"], 7)),
    "by epoch": dict(rule="AdamW", scheduler="exponential", steps_per_epoch=3),
    "SGD by epoch": dict(rule="SGD", kwargs=SGD, scheduler="root", steps_per_epoch=2),
    "SGD cycle": dict(rule="SGD", scheduler="three phases", steps_per_epoch=1),
    "skipped updates": dict(rule="Adam", scheduler="exponential", steps_per_epoch=1, lead=2),
    **{f"Adam, {case}": dict(rule="Adam", scheduler=case) for case in CASES},
}
CARRIED_ON = [name for name in RUNS if "," not in name] + ["Adam, one cycle"]


def set_up(rule, kwargs=None, scheduler=None, **_):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = dict(a=torch.nn.Linear(2, 2), b=torch.nn.Linear(2, 2, bias=False))
    model = torch.nn.ModuleDict(layers).double()
    first, *others = model.named_parameters()
    groups = [dict(params=others, lr=0.05, weight_decay=0.1), dict(params=[first])]
    optimizer = getattr(torch.optim, rule)(groups, lr=0.1, **kwargs or {})
    return model, optimizer, scheduler and build_real(optimizer, *CASES[scheduler])


def advance(model, optimizer, scheduler, steps, starts=(), steps_per_epoch=1, **_):
    for t in steps:
        for name, p in model.named_parameters():
            p.grad = None if name in starts and t < starts[name] else (3 * p.detach() + t).cos()
        optimizer.step()
        if scheduler and (t + 1) % steps_per_epoch == 0:
            scheduler.step()


def record(run):
    torch = pytest.importorskip("torch")
    parts = model, optimizer, scheduler = set_up(**run)
    options = {key: value for key, value in run.items() if key != "scheduler"}
    for _ in range(run.get("lead", 0)):
        optimizer.step()  # No gradients, so no update.
        scheduler.step()
    advance(*parts, range(SAVED_AT), **options)
    named = zip(("net", "optim", "sched"), parts)
    torch.save({k: v.state_dict() for k, v in named if v} | {"epoch": 3}, file := io.BytesIO())
    advance(*parts, range(SAVED_AT, END), **options)
    return dict(
        file=torch.load(io.BytesIO(file.getvalue())),
        params=model.state_dict(),
        rates=[group["lr"] for group in optimizer.param_groups],
    )


def encode(x):
    if hasattr(x, "shape"):
        return {"array": x.tolist()}
    if isinstance(x, dict):
        return {"items": [[key, encode(value)] for key, value in x.items()]}
    return list(map(encode, x)) if isinstance(x, list | tuple) else x


@functools.cache
def _text():
    return json.loads(gzip.decompress(RECORDED.read_bytes()))


def recorded(name):
    def decode(x):
        return np.array(x["array"]) if "array" in x else dict(x["items"])

    return json.loads(_text()[name], object_hook=decode)


def optimizer_of(saved, rule):
    build = getattr(pytorch, rule.lower())
    groups = {str(i): build(**kwargs) for i, (_, kwargs) in enumerate(saved.groups)}
    labels = {name: str(i) for i, (names, _) in enumerate(saved.groups) for name in names}
    return optax.partition(groups, labels)


def carry_on(file, run, end=END):
    period = run.get("steps_per_epoch")
    saved = from_pytorch(file, steps_per_epoch=period, scheduler_steps=period and 1)
    tx, starts = optimizer_of(saved, run["rule"]), run.get("starts", {})
    step = SAVED_AT if saved.step is None else saved.step
    params, state = saved.params, rules.import_slots(tx, saved.params, saved.slots, step)

    @jax.jit
    def update(grads, params, state):
        updates, state = tx.update(grads, state, params)
        return rules.apply_updates(params, updates), state

    for t in range(SAVED_AT, end):
        grads = {
            k: None if t < starts.get(k, 0) else np.cos(3 * np.array(p) + t)
            for k, p in params.items()
        }
        params, state = update(jax.tree.map(jnp.asarray, grads), params, state)
    return params, rules.export_slots(tx, state)


def assert_same(params, expected, run):
    assert params.keys() == expected.keys()
    for key, value in expected.items():  # PyTorch keeps NAdam's product in float32.
        np.testing.assert_allclose(params[key], value, 0, 1e-6 if run["rule"] == "NAdam" else 1e-11)


@pytest.mark.quick("Adam*", "SGD*", "late")
@pytest.mark.parametrize("name", CARRIED_ON)
def test_a_recorded_run_carries_on(name, x64):
    run = recorded(name)
    assert_same(carry_on(run["file"], RUNS[name])[0], run["params"], RUNS[name])


@pytest.mark.parametrize("case", CASES)
def test_each_scheduler_is_rebuilt_for_each_group(case):
    run = recorded(f"Adam, {case}")
    rates = [kwargs["lr"](END) for _, kwargs in from_pytorch(run["file"]).groups]
    np.testing.assert_allclose(rates, run["rates"], 1e-5, 1e-9)


@pytest.mark.frameworks
@pytest.mark.parametrize("name", RUNS)
def test_a_live_run_carries_on(name, x64):
    run = record(RUNS[name])
    assert_same(run["params"], recorded(name)["params"], RUNS[name])
    assert_same(carry_on(run["file"], RUNS[name])[0], run["params"], RUNS[name])


@pytest.mark.frameworks
@pytest.mark.parametrize("handed_back", [8, 10])
@pytest.mark.parametrize("name", [k for k, run in RUNS.items() if "scheduler" not in run])
def test_pytorch_takes_the_run_back(name, handed_back, x64):
    torch, run, real = pytest.importorskip("torch"), RUNS[name], recorded(name)
    params, slots = carry_on(real["file"], run, handed_back)
    model, optimizer, _ = set_up(**run)
    model.load_state_dict({key: torch.tensor(np.array(value)) for key, value in params.items()})
    nested = {slot: {"a": {}, "b": {}} for slot in slots}
    for slot, tree in slots.items():
        for key, value in tree.items():
            nested[slot][key[0]][key[2:]] = value
    to_pytorch(optimizer, nested, handed_back)
    advance(model, optimizer, None, range(handed_back, END), **run)
    assert_same(model.state_dict(), real["params"], run)


if __name__ == "__main__":
    runs = {name: json.dumps(encode(record(run))) for name, run in RUNS.items()}
    RECORDED.write_bytes(gzip.compress(json.dumps(runs).encode(), mtime=0))
