"""Times this library beside Optax and whichever of TensorFlow, PyTorch and FBGEMM are installed.

Each pair must first agree on the result. The two sides then take turns, so that a busy machine
slows both. JAX's sides share this process, since a TPU admits only one; each peer has its own.
"""

import argparse
import contextlib
import importlib
import importlib.util
import itertools
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import report
from comparisons import SECTIONS, Comparison
from workloads import Runner, Work

PEER_PACKAGES = dict(tensorflow="tensorflow", pytorch="torch", fbgemm="fbgemm_gpu")
_runners: dict[str, Runner] = {}
_batch_numbers: dict[str, Iterator[int]] = {}


def module_of(side: str) -> Any:
    return importlib.import_module(f"side_{side if side in PEER_PACKAGES else 'jax'}")


def identify(side: str) -> tuple[str, str]:
    return module_of(side).PLATFORM, module_of(side).VERSION


def prepare(key: str, side: str, work: Work, steps: int) -> tuple[dict[str, float], np.ndarray]:
    """Builds a side, and returns its facts and its probed rows after a few steps."""
    runner = _runners[key] = module_of(side).build(side, work)
    for i in range(steps):
        runner.step(i)
    rows = np.array(runner.read(work.probe()))
    _batch_numbers[key] = itertools.count(steps)
    for _ in range(work.cycle if side.startswith(("trainer", "jit")) else 4):
        runner.step(next(_batch_numbers[key]))
    return runner.facts, rows


def take_turn(key: str, seconds: float) -> float:
    """The median time of a step, in ms, leaving out the first."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        started = time.perf_counter()
        _runners[key].step(next(_batch_numbers[key]))
        times.append(time.perf_counter() - started)
    return 1e3 * float(np.median(times[1:]))


def release(key: str) -> None:
    del _runners[key]


def compare(comparison: Comparison, call: Callable[..., Any], rounds: int) -> dict[str, Any]:
    label, ours, work, peer, agree_for, peer_work = comparison
    facts, rows = prepare("ours", ours, work, agree_for)
    peer_facts, peer_rows = call(peer, prepare, "peer", peer, peer_work or work, agree_for)
    if agree_for:
        moved = np.abs(peer_rows - work.table()[work.probe()]).max()
        if not np.abs(rows - peer_rows).max() < 0.02 * moved:
            raise SystemExit(f"{label}: our result differs from that of {peer}.")
    turns = []
    for _ in range(rounds):
        time.sleep(0.05)  # Lets the other side's threads stop spinning.
        mine = take_turn("ours", 0.25)
        turns.append((mine, call(peer, take_turn, "peer", 0.25)))
    release("ours")
    call(peer, release, "peer")
    ratios = [theirs / mine for mine, theirs in turns]
    ms, peer_ms = np.median(turns, axis=0)
    return dict(
        label=label,
        peer=peer,
        ms=ms,
        peer_ms=peer_ms,
        ratio=np.percentile(ratios, [25, 50, 75]).tolist(),
        bytes_moved=work.bytes_moved() if work.kind in ("update", "dense") else None,
        facts=facts,
        peer_facts=peer_facts,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each side")
    parser.add_argument("--write", type=Path, metavar="PAGE.md", help="write tables and a chart")
    parser.add_argument("--json", type=Path, help="write the raw results")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    machine = module_of("ours").describe()
    results: dict[str, list[Any]] = {}
    with contextlib.ExitStack() as stack:
        workers: dict[str, ProcessPoolExecutor] = {}

        def call(side: str, function: Callable[..., Any], *args: Any) -> Any:
            if side not in PEER_PACKAGES:
                return function(*args)
            return workers[side].submit(function, *args).result()

        for peer, package in PEER_PACKAGES.items():
            if importlib.util.find_spec(package):
                worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                workers[peer] = stack.enter_context(worker)
                platform, version = call(peer, identify, peer)
                if platform == machine["platform"]:
                    machine["versions"][peer] = version
            if peer not in machine["versions"]:
                print(f"Skipping {peer}: it is not installed for this device.")
        print(report.machine_line(machine))
        for section in args.sections or SECTIONS:
            print(f"\n{report.TITLES[section]}")
            for comparison in SECTIONS[section]:
                if comparison.peer not in PEER_PACKAGES or comparison.peer in machine["versions"]:
                    result = compare(comparison, call, args.rounds)
                    results.setdefault(section, []).append(result)
                    print(report.console_line(result), flush=True)
    if args.json:
        args.json.write_text(json.dumps(dict(machine=machine, results=results)))
    if args.write:
        report.write(args.write, machine, results)


if __name__ == "__main__":
    main()
