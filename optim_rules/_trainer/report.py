"""What a step does for each table and each large dense leaf, in words."""

from collections.abc import Iterator, Mapping

from optim_rules._engine.explaining import described, title
from optim_rules._jax import on_one_device
from optim_rules._state import Run
from optim_rules._trainer.dense_step import Analysed
from optim_rules._trainer.finding import HELD_BACK_LAZILY, holds_gradients_back
from optim_rules._trainer.optimizer import dense_state
from optim_rules._trainer.programs import Programs
from optim_rules._tree.paths import Tree, by_path


def lines(programs: Programs, run: Run, batch: Tree, extra: Mapping[str, object]) -> Iterator[str]:
    """The plan of a step on this batch."""
    chain = programs.chain(run)
    ledger = programs.ledger(run)
    laggings = ledger.unpack(run)
    step, analysed, plan, _ = programs.planned(run, batch, extra)
    everything, _ = programs.finder.find(chain, step, run)
    leaves = by_path(run.stored)
    by_row = {x.arguments[0]: (group, x) for group in plan.groups for x in group.families}
    read_whole = {i: everything.analysis.refused.get(twin) for twin, i in everything.twins.items()}
    listed = {everything.twins.get(i, i) for i in everything.analysis.listed}
    mode = "exact" if chain.is_exact else "lazy"
    large = min(max(sum(x.size for x in leaves.values()) // 100, 2**12), 2**20)
    for i, (path, array) in enumerate(leaves.items()):
        held = ledger.held.get(i)
        if i in by_row:
            group, family = by_row[i]
            period = laggings[held.lagging].period(family.num_rows) if held else None
            is_on_mesh = not on_one_device(array)
            text = described(plan, group, family, mode, period, is_on_mesh, read_whole.get(i))
        elif held or (analysed.is_listed(i) and not chain.has_stamps):
            text = f"takes a dense step, since {plan.reasons[i]}"
        elif path in step.loss.types.written:
            text = "trained densely, since the loss assigns to it"
        elif array.size >= large or i in listed:
            text = f"trained densely, since {_why_no_table(programs, run, everything, i)}"
        else:
            continue
        yield f"{title(path, array.shape)}, {text}"


def _why_no_table(programs: Programs, run: Run, everything: Analysed, position: int) -> str:
    chain = programs.chain(run)
    if holds_gradients_back(chain, run):
        return HELD_BACK_LAZILY
    if everything.is_listed(position):
        is_named = programs.finder.tables is not None
        return "it is not in `tables`" if is_named else "it was no table for the example batch"
    reason = everything.reason(position)
    if reason is None:
        return "the loss looks no rows up in it"
    axes = {[*by_path(run.stored)][position]: 1}
    alone = programs.finder.ledger(chain, run.stored, dense_state(run.state), axes)
    return f"the chain mixes its rows: {reason}" if alone.refused else reason
