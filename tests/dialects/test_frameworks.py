"""Checks against the real frameworks. Run with `pytest -m frameworks`."""

import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from continuation import CHECKPOINTS, carry_on
from frameworks import PACKAGES, optimizer_class, record
from helpers import assert_close
from recordings import DATA, TARGETS, factory
from test_recordings import replay

import optim_rules as rules
from optim_rules import checkpoints
from optim_rules.dialects import pytorch

pytestmark = pytest.mark.frameworks
INSTALLABLE = [case for case in TARGETS if case["dialect"] in PACKAGES]


def need(dialect):
    return pytest.importorskip(PACKAGES[dialect])


@pytest.mark.parametrize("case", INSTALLABLE, ids=lambda case: case["id"])
def test_the_framework_gives_the_stored_numbers(case):
    need(case["dialect"])
    for got, stored in zip(record(case)["steps"], case["steps"], strict=True):
        for key in ("params", "slots"):
            assert_close(got[key], stored[key], case["rtol"], case["atol"])


@pytest.mark.parametrize(
    ("dialect", "name"),
    sorted(
        {
            (case["dialect"], case["optimizer"])
            for case in INSTALLABLE
            if case["dialect"] != "fbgemm"
        }
    ),
)
def test_signatures_match(dialect, name):
    need(dialect)

    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            (p.name, p.kind, p.default)
            for p in parameters
            if p.name not in ("self", "params", "kwargs")
        ]

    theirs, ours = (
        described(optimizer_class(dialect, name).__init__),
        described(factory(dialect, name)),
    )
    assert ours[: len(theirs)] == theirs
    # Legacy Keras hides some in **kwargs, and PyTorch's AdamW saves one that it does not take.
    assert (
        len(ours) == len(theirs) + ((dialect, name) == ("torch", "AdamW"))
        or dialect == "keras_legacy"
    )


@pytest.mark.parametrize("clip", ["clipnorm", "clipvalue", "global_clipnorm"])
@pytest.mark.parametrize("pattern", ["dense", "duplicates"])
@pytest.mark.parametrize("dialect", ["keras", "keras_legacy"])
def test_keras_clipping(dialect, pattern, clip, x64):
    need(dialect)
    case = next(c for c in TARGETS if c["id"] == f"{dialect}-Adam-{pattern}-varying_lr")
    case = record(case | {"kwargs": case["kwargs"] | {clip: 0.75}})
    for (params, *_), step in zip(replay(case), case["steps"]):
        np.testing.assert_allclose(params, step["params"], 1e-10)


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_real_checkpoints_carry_on(folder):
    run = json.loads((folder / "continuation.json").read_text())
    framework = need(run["dialect"])
    if run["dialect"] == "torch":
        files = framework.load(folder / "checkpoint.pt")
        saved = checkpoints.from_pytorch(files["model"], files["optimizer"])
    elif run["dialect"] == "tf1":
        saved = checkpoints.from_tensorflow(framework.train.load_checkpoint(str(folder)))
    elif run["dialect"] == "keras":
        saved = checkpoints.from_keras(framework.saving.load_model(folder / "model.keras"))
    else:
        files = [framework.load(str(folder / f"model.{kind}")) for kind in ("pdparams", "pdopt")]
        saved = checkpoints.from_paddle(*files)
    carry_on(run, saved)


def test_a_centered_tensorflow_1_checkpoint_under_its_own_name(tmp_path):
    tf = need("tf1").compat.v1
    with tf.Graph().as_default(), tf.Session() as session:
        w = tf.Variable([1.0, 2.0], name="w")
        optimizer = tf.train.RMSPropOptimizer(0.1, momentum=0.5, centered=True, name="opt")
        step = optimizer.minimize(tf.reduce_sum(w**2), tf.train.get_or_create_global_step())
        session.run(tf.global_variables_initializer())
        session.run(step)
        expected = {
            k: {"w": session.run(optimizer.get_slot(w, k))} for k in optimizer.get_slot_names()
        }
        reader = tf.train.load_checkpoint(tf.train.Saver().save(session, str(tmp_path / "run")))
    with pytest.raises(ValueError, match="renamed="):
        checkpoints.from_tensorflow(reader)
    saved = checkpoints.from_tensorflow(reader, {"opt": "RMSProp"})
    assert_close(saved.slots, expected, 0, 0)
    assert saved.step == 1 and list(saved.params) == ["w"]


def test_a_legacy_keras_checkpoint(tmp_path):
    tf, optimizer = need("tf1"), need("keras_legacy").optimizers.legacy.Adam()
    w = tf.Variable([1.0, 2.0])
    optimizer.apply_gradients([(w * 1, w)])
    path = tf.train.Checkpoint(w=w, optimizer=optimizer).save(str(tmp_path / "run"))
    saved = checkpoints.from_tensorflow(tf.train.load_checkpoint(path))
    assert_close(saved.slots, {k: {"w": optimizer.get_slot(w, k).numpy()} for k in "mv"}, 0, 0)
    assert saved.step == 1 and list(saved.params) == ["w"]


def test_paddles_step_follows_from_the_power_of_beta2():
    paddle = need("paddle")
    layer = paddle.nn.Linear(2, 3)
    optimizer = paddle.optimizer.Adam(parameters=layer.parameters(), amsgrad=True)
    for _ in range(7):
        layer(paddle.ones([1, 2])).sum().backward()
        optimizer.step()
    saved = checkpoints.from_paddle(layer.state_dict(), optimizer.state_dict(), beta2=0.999)
    assert saved.step == 7 and saved.slots.keys() == {"moment1", "moment2", "moment2_max"}


@pytest.mark.parametrize("name", ["torch_adam", "torch_rmsprop", "torch_sgd_two_groups"])
def test_pytorch_resumes_from_our_state(name):
    torch = need("torch")
    run = json.loads((DATA / "checkpoints" / name / "continuation.json").read_text())
    files = torch.load(DATA / "checkpoints" / name / "checkpoint.pt")
    saved = checkpoints.from_pytorch(files["model"], files["optimizer"])
    names, kwargs = saved.groups[0]
    tx, params = factory("torch", run["optimizer"])(**kwargs), {k: saved.params[k] for k in names}
    slots = {slot: {k: tree[k] for k in names} for slot, tree in saved.slots.items()}
    state = rules.import_slots(tx, params, slots, 4)
    for step in run["steps"][:2]:
        updates, state = tx.update({k: jnp.array(step["grads"][k]) for k in names}, state, params)
        params = rules.apply_updates(params, updates)

    tensors = {k: torch.nn.Parameter(torch.tensor(np.array(params[k]))) for k in names}
    optimizer = optimizer_class("torch", run["optimizer"])(tensors.items(), **kwargs)
    checkpoints.to_pytorch(optimizer, rules.export_slots(tx, state), step=6)
    for step in run["steps"][2:]:
        for key, tensor in tensors.items():
            tensor.grad = torch.tensor(step["grads"][key])
        optimizer.step()
    for key, tensor in tensors.items():
        np.testing.assert_allclose(tensor.detach(), step["params"][key], run["rtol"], run["atol"])


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("RMSprop", dict(lr=1e-3, momentum=0.5, centered=True, eps=1e-6)),
        ("Adadelta", dict(lr=1.0, weight_decay=1e-3)),
        ("SGD", dict(lr=0.05, momentum=0.9, nesterov=True)),
    ],
)
def test_500_steps_on_digits_agree_with_pytorch(name, kwargs, x64):
    torch = need("torch")
    images, digits = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    images, batches = images / 16, np.random.default_rng(0).integers(len(images), size=(500, 64))
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10)
    ).double()
    params = {key: jnp.array(value.numpy()) for key, value in model.state_dict().items()}

    optimizer = getattr(torch.optim, name)(model.parameters(), **kwargs)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100, 0.5)
    for batch in batches:
        optimizer.zero_grad()
        logits = model(torch.tensor(images[batch]))
        torch.nn.functional.cross_entropy(logits, torch.tensor(digits[batch])).backward()
        optimizer.step()
        schedule.step()

    def loss(p, x, y):
        logits = (
            jnp.tanh(x @ p["0.weight"].T + p["0.bias"][None]) @ p["2.weight"].T + p["2.bias"][None]
        )
        return -jax.nn.log_softmax(logits)[jnp.arange(len(y)), y].mean()

    def rate(count):
        return kwargs["lr"] * 0.5 ** (count // 100).astype(float)

    def step(carry, batch):
        updates, state = tx.update(jax.grad(loss)(carry[0], *batch), carry[1], carry[0])
        return (rules.apply_updates(carry[0], updates), state), None

    tx = getattr(pytorch, name.lower())(**kwargs | {"lr": rate})
    (params, _), _ = jax.lax.scan(
        step, (params, tx.init(params)), (images[batches], digits[batches])
    )
    gap = max(np.abs(params[k] - v.numpy()).max() for k, v in model.state_dict().items())
    print(f"{name}: largest difference {gap:.1e}")
    assert gap < 1e-8 and loss(params, images, digits) < 0.5
