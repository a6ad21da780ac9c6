"""Files that PyTorch, Lightning and Hugging Face's Trainer write, read as they come."""

import dataclasses
import io
import re

import jax
import numpy as np
import optax
import pytest
from test_pytorch_runs import optimizer_of

import optim_rules as rules
from optim_rules.checkpoints import from_pytorch, to_pytorch
from optim_rules.dialects import pytorch_schedulers as schedulers

pytestmark = pytest.mark.frameworks
SMALL = dict(hidden_size=4, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def written(torch, value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def take_step(model, optimizer):
    for p in model.parameters():
        p.grad = (3 * p.detach()).cos()
    optimizer.step()


def assert_owners(saved, model, optimizer):
    expected = {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters()}
    assert saved.params.keys() == saved.slots["exp_avg"].keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(saved.slots["exp_avg"][name], value)


def gradients_seen(model, optimizer, seen):
    def note(*_):
        named = model.named_parameters()
        seen.append({k: None if p.grad is None else p.grad.numpy().copy() for k, p in named})

    optimizer.register_step_pre_hook(note)


def assert_carries_on(saved, rule, gradients, model, afresh=()):
    tx, params = optimizer_of(saved, rule), saved.params
    state = rules.import_slots(tx, params, saved.slots, saved.step, afresh=afresh)
    update = jax.jit(tx.update)
    for grads in gradients[saved.step :]:
        updates, state = update(grads, state, params)
        params = rules.apply_updates(params, updates)
    assert 0 < saved.step < len(gradients)
    for name, p in model.named_parameters():
        np.testing.assert_allclose(params[name], p.detach(), 1e-5, 1e-6)


def test_two_tables_in_the_other_order(torch):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = torch.nn.ModuleDict({name: torch.nn.Embedding(3, 2) for name in "ab"})
    optimizer = torch.optim.Adam([model.b.weight, model.a.weight])
    take_step(model, optimizer)
    files = written(torch, [model.state_dict(), optimizer.state_dict()])
    with pytest.raises(ValueError, match="names="):
        from_pytorch(*files)
    assert_owners(from_pytorch(*files, ["b.weight", "a.weight"]), model, optimizer)
    assert_owners(from_pytorch(*written(torch, get_state_dict(model, optimizer))), model, optimizer)


@pytest.mark.filterwarnings("error::UserWarning")
def test_tied_weights_and_buffers(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(5, 2), nn.BatchNorm1d(5, affine=False), nn.Linear(2, 5))
    model[2].weight = model[0].weight
    model.register_buffer("mask", torch.ones(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    take_step(model, optimizer)
    file = written(torch, dict(model=model.state_dict(), optimizer=optimizer.state_dict()))
    assert_owners(from_pytorch(file), model, optimizer)


def test_a_compiled_parallel_model(torch):
    model = torch.nn.Linear(2, 2)
    wrapped = torch.compile(torch.nn.DataParallel(model), backend="eager")
    optimizer = torch.optim.Adam(wrapped.named_parameters(), lr=torch.tensor(0.5))
    take_step(model, optimizer)
    saved = from_pytorch(*written(torch, [model.state_dict(), optimizer.state_dict()]))
    assert_owners(saved, model, optimizer)
    assert type(saved.groups[0][1]["lr"]) is float
    fresh = torch.optim.Adam(wrapped.named_parameters())
    to_pytorch(fresh, saved.slots, saved.step)
    assert_owners(saved, model, fresh)


@pytest.mark.parametrize("name", ["ASGD", "Rprop", "Adafactor", "Muon"])
def test_rules_without_a_dialect_are_refused(torch, name):
    model = torch.nn.Linear(2, 3, bias=False)
    optimizer = getattr(torch.optim, name)(model.parameters())
    take_step(model, optimizer)
    with pytest.raises(ValueError, match="cannot be carried over"):
        from_pytorch(model.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s, o: s.CyclicLR(o, 0.1, 0.2), "cannot be rebuilt"),
        (lambda s, o: s.ChainedScheduler([s.StepLR(o, 2), s.LinearLR(o)]), "cannot be rebuilt"),
        (lambda s, o: s.MultiplicativeLR(o, lambda _: 0.5), "not saved"),
        (lambda s, o: s.ReduceLROnPlateau(o), "reduce_on_plateau"),
    ],
)
def test_schedulers_without_a_schedule_are_refused(torch, build, message):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = build(torch.optim.lr_scheduler, optimizer)
    with pytest.raises(ValueError, match=message):
        from_pytorch(model.state_dict(), optimizer.state_dict(), scheduler=scheduler.state_dict())


@pytest.mark.parametrize(("patience", "cooldown"), [(0, 0), (2, 0), (2, 3)])
def test_the_advice_for_a_plateau_gives_pytorchs_rates(torch, patience, cooldown):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters(), 1.0)
    options = dict(factor=0.5, cooldown=cooldown)
    real = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience, **options)
    with pytest.raises(ValueError, match="patience=") as error:
        from_pytorch(model.state_dict(), optimizer.state_dict(), scheduler=real.state_dict())
    advised = int(re.search(r"patience=(\d+)", str(error.value))[1])
    tx, one = optax.contrib.reduce_on_plateau(patience=advised, **options), jax.numpy.ones(())
    state = tx.init(one)
    for value in [3.0, 2.0, *[2.5] * 7, 1.0, *[1.5] * 9]:
        real.step(value)
        with jax.numpy_dtype_promotion("standard"):
            rate, state = tx.update(one, state, value=value)
        assert rate == optimizer.param_groups[0]["lr"]
    assert rate < 0.5


def test_a_frozen_parameter_that_the_optimizer_never_got(torch):
    model, seen = torch.nn.Linear(2, 3), []
    model.bias.requires_grad_(False)
    optimizer = torch.optim.Adam([model.weight], 0.1)
    gradients_seen(model, optimizer, seen)
    for step in range(5):
        if step == 2:
            file = written(torch, [model.state_dict(), optimizer.state_dict()])
        model.weight.grad = (3 * model.weight.detach()).cos()
        optimizer.step()
    saved = from_pytorch(*file)
    whole = {name: tensor.numpy() for name, tensor in file[0].items()}
    groups = [([*whole], saved.groups[0][1])]
    saved = dataclasses.replace(saved, params=whole, groups=groups)
    assert_carries_on(saved, "Adam", seen, model, afresh=["bias"])


def test_slots_go_only_to_an_optimizer_that_keeps_them(torch):
    model = torch.nn.Linear(2, 3, bias=False)
    slots = {"square_avg": {"weight": np.ones((3, 2))}}
    for build in (torch.optim.SGD, torch.optim.RMSprop):
        with pytest.raises(ValueError, match=r"keeps \['momentum_buffer'"):
            to_pytorch(build(model.named_parameters(), momentum=0.9), slots, 3)


@pytest.mark.parametrize(
    ("rule", "interval", "averaged"), [("SGD", "epoch", False), ("AdamW", "step", True)]
)
def test_a_lightning_checkpoint(torch, tmp_path, rule, interval, averaged):
    lightning, seen = pytest.importorskip("lightning"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            if rule == "SGD":
                optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
                scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
            else:
                optimizer = torch.optim.AdamW(self.parameters())
                scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
            return [optimizer], [dict(scheduler=scheduler, interval=interval)]

        def on_before_optimizer_step(self, optimizer):
            seen.append({k: p.grad.numpy().copy() for k, p in self.named_parameters()})

    keep = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    callbacks = [keep, lightning.pytorch.callbacks.WeightAveraging()] if averaged else [keep]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, logger=False, callbacks=callbacks)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.randn(6, 3), batch_size=2))
    options = dict(steps_per_epoch=3) if interval == "epoch" else {}
    saved = from_pytorch(torch.load(tmp_path / "step=6.ckpt"), **options)
    last = torch.load(tmp_path / "step=12.ckpt")
    model.load_state_dict(last["current_model_state" if averaged else "state_dict"])
    assert_carries_on(saved, rule, seen, model)
    assert from_pytorch(last, **options).step == 12


def gpt2(transformers, torch):
    sizes = dict(vocab_size=11, n_positions=5, n_embd=4, n_layer=1, n_head=1)
    data = [dict(input_ids=ids, labels=ids) for ids in torch.randint(11, (16, 5))]
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), data


def vit(transformers, torch):
    config = transformers.ViTConfig(**SMALL, image_size=4, patch_size=2)
    data = [dict(pixel_values=x, labels=i % 2) for i, x in enumerate(torch.randn(16, 3, 4, 4))]
    return transformers.ViTForImageClassification(config), data


def mixtral(transformers, torch):
    config = transformers.MixtralConfig(
        **SMALL, vocab_size=11, num_key_value_heads=1, num_local_experts=2
    )
    return transformers.MixtralForCausalLM(config), gpt2(transformers, torch)[1]


@pytest.mark.parametrize("build", [gpt2, vit, mixtral])
def test_a_hugging_face_trainer_checkpoint(torch, tmp_path, build):
    transformers, seen = pytest.importorskip("transformers"), []
    model, data = build(transformers, torch)
    recipe = dict(max_steps=9, warmup_steps=2, learning_rate=0.01, weight_decay=0.1)
    arguments = transformers.TrainingArguments(
        tmp_path, save_steps=4, use_cpu=True, report_to="none", **recipe
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.create_optimizer()
    name_of = {p: name for name, p in model.named_parameters()}
    names = [name_of[p] for group in trainer.optimizer.param_groups for p in group["params"]]
    gradients_seen(model, trainer.optimizer, seen)
    trainer.train()

    folder = tmp_path / "checkpoint-4"
    files = type(model).from_pretrained(folder).state_dict(), torch.load(folder / "optimizer.pt")

    def linear(lr):
        phases = [schedulers.linear_lr(lr, 0.0, 1.0, 2), schedulers.linear_lr(lr, 1.0, 0.0, 7)]
        return schedulers.sequential_lr(phases, [2])

    with pytest.raises(ValueError, match="Pass names="):
        from_pytorch(*files, scheduler=linear)
    with pytest.raises(ValueError, match="LambdaLR"):
        from_pytorch(*files, names, scheduler=torch.load(folder / "scheduler.pt"))
    assert_carries_on(from_pytorch(*files, names, scheduler=linear), "AdamW", seen, model)
