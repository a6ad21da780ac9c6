"""Which leaves are tables, and which of those take a dense step for a batch."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp

from optim_rules._backends.dispatch import expects_kernels
from optim_rules._catch_up.tables import Divisions
from optim_rules._grad.survey import survey
from optim_rules._grad.traced import Traced
from optim_rules._jax import on_one_device
from optim_rules._plan.costs import dense_is_faster, scatter_is_faster
from optim_rules._plan.plan import Plan
from optim_rules._rules.rule import Duplicates
from optim_rules._state import Run
from optim_rules._step.ledger import stamps_of
from optim_rules._trainer.optimizer import Chain
from optim_rules._trainer.run import statistics
from optim_rules._tree.paths import LeafPath, Tree, by_path

_NOT_READ = "the loss looks no rows up in it"


class Strategy(NamedTuple):
    """What one step does with each table.

    Attributes:
        entries: the tables that are stepped on their listed rows, and how many they list.
        dense: the others, each with the reason.
        scattered: those of the others whose gradient is still taken by row, and summed by a kernel.
        exchanged: those of the first whose rows go between devices and their owners.
    """

    plan: Plan
    entries: dict[LeafPath, int]
    dense: dict[LeafPath, str]
    scattered: list[LeafPath]
    exchanged: Divisions


def found_tables(chain: Chain, weights: Tree, traced: Traced) -> list[LeafPath]:
    others = not_tables(chain, weights, traced)
    return [path for path in traced.paths if path not in others]


def not_tables(chain: Chain, weights: Tree, traced: Traced) -> dict[LeafPath, str]:
    """The leaves that cannot be tables, each with the reason."""
    leaves, reasons, state = by_path(weights), {}, statistics(weights)
    for path, reads in survey(traced).items():
        if path in traced.types.written:
            reasons[path] = "the loss assigns to it"
        elif reads.misuse:
            reasons[path] = f"it is {reads.misuse}"
        elif not reads.elements or path in state:
            reasons[path] = _NOT_READ
        elif jnp.iscomplexobj(leaves[path]):
            reasons[path] = "it is complex"
    rest = [path for path in leaves if path not in reasons]
    refused = chain.refusals(weights, rest) if rest else {}
    return reasons | {path: f"the chain mixes its rows: {why}" for path, why in refused.items()}


def choose(
    plan: Plan, run: Run, traced: Traced, are_named: bool, parts: int, divisions: Divisions
) -> Strategy:
    """For a loss that runs on so many `parts`. A misused table goes dense, unless it is named."""
    leaves, reads, strategy = by_path(run.stored), survey(traced), Strategy(plan, {}, {}, [], {})
    for group in plan.groups:
        # A lazy step is the dense one only if absent rows would stand still anyway.
        is_same = group.catch_up or (group.idle.is_still and not stamps_of(run.state))
        # A dense gradient would sum a row's entries, and those of a narrow table in its own dtype.
        is_narrow = any(leaves[path].dtype.itemsize < 4 for path in group.leaves)
        is_same = is_same and not is_narrow and group.duplicates is Duplicates.SUMMED
        for path in group.leaves:
            shape, (elements, whole, misuse, _) = (
                leaves[path].shape,
                dataclasses.astuple(reads[path]),
            )
            entries = parts * elements // max(math.prod(shape[group.axes :]), 1)
            is_divided = path in divisions and divisions[path].owners > 1
            if path in traced.types.written and are_named:
                raise ValueError(f"The loss assigns to {path!r}, so leave it out of `tables`.")
            if path in traced.types.written or (misuse and not are_named):
                strategy.dense[path] = f"it is {misuse or 'assigned to'}"
            elif is_same and whole and not misuse:
                strategy.dense[path] = f"it is {whole}"
            elif is_same and not (misuse or is_divided) and dense_is_faster(group, shape, entries):
                strategy.dense[path] = f"that is faster with {entries:,} listed"
                has_kernels = expects_kernels() and on_one_device(leaves[path])
                if has_kernels and not scatter_is_faster(elements):
                    strategy.scattered.append(path)
            else:
                strategy.entries[path] = entries
    listed = {path: x for path, x in divisions.items() if path in strategy.entries}
    return strategy._replace(exchanged=listed)


def near_ceiling(strategy: Strategy) -> Strategy:
    """With dense steps for the tables whose idle steps may still change with their counts."""
    dense = dict(strategy.dense)
    for group in strategy.plan.groups:
        if group.catch_up and not group.idle.is_constant_from(group.idle.scalars, 2**30):
            dense |= dict.fromkeys(group.leaves, "a count is about to stop, at 2**31 - 1")
    entries = {path: x for path, x in strategy.entries.items() if path not in dense}
    exchanged = {path: x for path, x in strategy.exchanged.items() if path not in dense}
    return strategy._replace(entries=entries, dense=dense, exchanged=exchanged)
