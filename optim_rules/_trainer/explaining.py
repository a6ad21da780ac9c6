"""What a compiled step does for each table and each large dense leaf, in words."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import jax

from optim_rules._backends.division import Division
from optim_rules._backends.exchange import capacity
from optim_rules._catch_up.tables import Lagging
from optim_rules._grad.survey import Reads, survey
from optim_rules._grad.traced import Leaves
from optim_rules._jax import on_one_device
from optim_rules._state import Run
from optim_rules._trainer.programs import Programs
from optim_rules._trainer.strategy import Strategy, not_tables
from optim_rules._tree.paths import LeafPath, Static, Tree, by_path

_Reads = Mapping[LeafPath, Reads]


def lines(programs: Programs, run: Run, batch: Tree, extra: Tree, code: str) -> list[str]:
    """`code` is the compiled step's text."""
    chain, leaves = programs.chain(run), by_path(run.stored)
    planned = jax.eval_shape(lambda *x: Static(programs.planned(*x)), run, batch, extra)
    traced, strategy = planned.value
    is_named = programs.tables is not None
    why = not_tables(chain, run.stored, traced)
    otherwise = "it is not in `tables`" if is_named else "it was no table for the example batch"
    others = leaves.keys() - strategy.entries.keys() - strategy.dense.keys()
    reasons = {path: why.get(path, otherwise) for path in leaves if path in others}
    lagging, reads = chain.update.lagging(run.stored, run.state), survey(traced)
    found = [*_tables(strategy, lagging, leaves, reads, code), *_others(reasons, leaves, reads)]
    return found or ["There is no table, and no large leaf."]


def _tables(
    strategy: Strategy, lagging: Sequence[Lagging], leaves: Leaves, reads: _Reads, code: str
) -> Iterator[str]:
    is_on_mesh = "num_partitions=" in code or not on_one_device(*leaves.values())
    groups = {path: group for group in lagging for path in group.tables}
    for path, entries in strategy.entries.items():
        array, group, costs = leaves[path], strategy.plan.group_of(path), []
        division, sharding = strategy.exchanged.get(path), getattr(array, "sharding", None)
        shard = (sharding or jax.typeof(array).sharding).shard_shape(array.shape)
        shape = re.escape(
            str(list(division.shard(array.shape) if division else shard)).replace(" ", "")
        )
        is_hidden = is_on_mesh and not (division or sharding)  # It was compiled for one device.
        is_kernel = not is_hidden and re.search(
            rf"{shape}.* custom-call\(.*optim_rules_step_rows", code
        )
        period = groups[path].period(path) if path in groups else None
        if group.catch_up and group.catch_up.description == "replay":
            costs += ["the replay, with dense training's arithmetic but not its memory traffic"]
        elif period:
            costs += [f"one row in {period:,} is listed to keep the gaps short"]
        if reads[path].whole:
            costs += [f"it is {reads[path].whole}"]
        if re.search(rf"{shape}\S* copy\(", code):
            costs += ["a copy of an array of its shape"]
        entries += -(-groups[path].tables[path].stamps.size // period) if period else 0
        together = len(group.leaves.keys() & strategy.entries.keys())
        mode = group.mode + (f", in a group of {together}" if together > 1 else "")
        yield (
            f"{_title(path, array)}, {mode}, {'generated kernel' if is_kernel else 'XLA'}, "
            f"{entries:,} rows listed a step; "
            + (f"table-sized: {'; '.join(costs)}" if costs else "nothing table-sized")
            + (f"; {_traffic(array, group.axes, entries, division, code)}" if is_on_mesh else "")
        )
    for path, reason in strategy.dense.items():
        yield f"{_title(path, leaves[path])}, takes a dense step, since {reason}"


def _traffic(
    table: jax.Array, axes: int, entries: int, division: Division | None, code: str
) -> str:
    if division is None or "optim_rules_rows" not in code:
        why = (
            "the chain needs its whole gradient"
            if division
            else "its sharding is not known, or does not keep the rows that are read whole"
        )
        return f"every device handles the whole batch, since {why}"
    own = -(-entries // division.mesh.size)
    size = capacity(own, math.prod(table.shape[:axes]), division)
    sent = size * division.owners * (math.prod(table.shape[axes:]) * table.dtype.itemsize + 4)
    if division.owners == 1:
        return (
            f"replicated on {division.mesh.size} devices, each of which sends the gradients of its "
            f"distinct rows to all, {size:,} ({sent / 1e6:.2g} MB) a round"
        )
    return (
        f"divided by row among {division.owners} devices along {', '.join(division.names)}, each "
        f"of which sends each owner {size:,} distinct ids a round: {sent / 1e6:.2g} MB to fetch "
        "the rows, and as much for their gradients"
    )


def _others(reasons: Mapping[LeafPath, str], leaves: Leaves, reads: _Reads) -> Iterator[str]:
    """Those that are large, or that have rows looked up."""
    large = min(max(sum(x.size for x in leaves.values()) // 100, 2**12), 2**20)
    for path, reason in reasons.items():
        if leaves[path].size >= large or reads[path].elements:
            yield f"{_title(path, leaves[path])}, trained densely, since {reason}"


def _title(path: LeafPath, array: jax.Array) -> str:
    return f"{path}: {' x '.join(f'{size:,}' for size in array.shape)}"
