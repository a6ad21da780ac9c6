"""Runs that Accelerate trains on two processes, and saves. As a script, this is each process."""

import os
import subprocess
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.frameworks
SAVED_AT, END = 5, 9
# The optimizer, the scheduler, the updates between its calls, and the batches to an update.
RUNS = {
    "cosine": ("Adam", lambda s, o: s.CosineAnnealingLR(o, 20), 1, 1),
    "accumulated": ("Adam", lambda s, o: s.CosineAnnealingLR(o, 20), 1, 3),
    "by epoch": ("Adam", lambda s, o: s.ExponentialLR(o, 0.9), 2, 1),
    "sgd": ("SGD", lambda s, o: s.LinearLR(o, total_iters=15), 1, 1),
    "cycle": ("Adam", lambda s, o: s.OneCycleLR(o, 0.1, 20), 1, 2),
}


def train(folder, rule, build, period, batches):
    import accelerate
    import torch

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=batches)
    model, rates = torch.nn.Linear(2, 3), []
    optimizer = getattr(torch.optim, rule)(model.parameters(), 0.1)
    scheduler = build(torch.optim.lr_scheduler, optimizer)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for step in range(END):
        if step == SAVED_AT:
            accelerator.save_state(folder, safe_serialization=False)
        rates.append(optimizer.param_groups[0]["lr"])
        for _ in range(batches):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.ones(2)).sum())
                optimizer.step()
                if (step + 1) % period == 0:
                    scheduler.step()
                optimizer.zero_grad()
    if accelerator.is_main_process:
        np.save(f"{folder}/rates.npy", rates)


def test_the_rates_go_on_as_they_did_on_two_processes(tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("accelerate")
    from optim_rules.checkpoints import from_pytorch

    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([sys.executable, *launch, __file__, tmp_path], check=True, timeout=300)

    def check(name, **options):
        files = ("pytorch_model.bin", "optimizer.bin", "scheduler.bin")
        model, optimizer, scheduler = (torch.load(tmp_path / name / x) for x in files)
        saved = from_pytorch(model, optimizer, ["weight", "bias"], scheduler=scheduler, **options)
        rates = [saved.groups[0][1]["lr"](step) for step in range(saved.step, END)]
        np.testing.assert_allclose(rates, np.load(tmp_path / name / "rates.npy")[SAVED_AT:], 1e-5)

    for name in ("cosine", "accumulated", "cycle"):
        with pytest.raises(ValueError, match="scheduler_steps="):
            check(name, steps_per_epoch=1)
        check(name, steps_per_epoch=1, scheduler_steps=2)
    check("by epoch", steps_per_epoch=2, scheduler_steps=2)
    check("sgd", steps_per_epoch=1, scheduler_steps=2)
    with pytest.raises(ValueError, match="pass scheduler_steps="):
        check("by epoch", steps_per_epoch=2)


if __name__ == "__main__":
    for name, run in RUNS.items():
        train(os.path.join(sys.argv[1], name), *run)
