"""PyTorch's optimizers: fused where there is such a kernel, otherwise the faster of two paths."""

import time
from typing import Any

import torch
from workloads import DECAY, EPSILON, MOMENTUM, RATE, Runner, Work

VERSION = torch.__version__
PLATFORM = "gpu" if torch.cuda.is_available() else "cpu"
DEVICE = "cuda" if PLATFORM == "gpu" else "cpu"


def optimizer(work: Work, params: Any, **path: Any) -> Any:
    rms = dict(lr=RATE, alpha=DECAY, eps=EPSILON)
    adam = torch.optim.Adam if work.kind == "dense" else torch.optim.SparseAdam
    kind, options = {
        "momentum": (torch.optim.SGD, dict(lr=RATE, momentum=MOMENTUM)),
        "rmsprop": (torch.optim.RMSprop, rms),
        "centered_momentum": (torch.optim.RMSprop, rms | dict(momentum=MOMENTUM, centered=True)),
        "adadelta": (torch.optim.Adadelta, dict(lr=RATE, rho=DECAY, eps=EPSILON)),
        "adagrad": (torch.optim.Adagrad, dict(lr=RATE, eps=EPSILON)),
        "adam": (adam, dict(lr=RATE, eps=EPSILON)),
    }[work.rule]
    return kind(params, **options, **path)


def build_path(work: Work, **path: Any) -> Runner:
    params = [
        torch.nn.Parameter(torch.tensor(work.table(), device=DEVICE)) for _ in range(work.tables)
    ]
    gradient = torch.tensor(work.gradient(), device=DEVICE)
    opt = optimizer(work, params, **path)
    if work.kind == "dense":
        for param in params:
            param.grad = gradient.clone()
    else:
        batches = torch.tensor(work.batches(), device=DEVICE).long()

    def advance(i: int) -> None:
        if work.kind != "dense":
            for param, ids in zip(params, batches[i % len(batches)]):
                param.grad = torch.sparse_coo_tensor(
                    ids[None], gradient, param.shape, check_invariants=False
                )
        opt.step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return Runner(advance, lambda ids: params[0].detach()[ids].cpu().numpy(), {})


def build(side: str, work: Work) -> Runner:
    if work.kind != "dense":
        return build_path(work)
    if work.rule in ("momentum", "adam") or (work.rule == "adagrad" and DEVICE == "cpu"):
        return build_path(work, fused=True)

    def seconds(foreach: bool) -> float:
        runner, times = build_path(work, foreach=foreach), []
        for i in range(6):
            started = time.perf_counter()
            runner.step(i)
            times.append(time.perf_counter() - started)
        return min(times)

    return build_path(work, foreach=min((False, True), key=seconds))
