"""What a compiled step does for each table, in words."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from optim_rules._catch_up.tables import Lagging
from optim_rules._plan.plan import Plan
from optim_rules._tree.paths import LeafPath


def describe(
    plan: Plan,
    lagging: Sequence[Lagging],
    tables: Mapping[LeafPath, tuple[jax.Array, int]],
    compiled: jax.stages.Compiled,
    *,
    exact: bool,
) -> str:
    """`tables` has each table's array, and the number of rows that its gradient lists."""
    memory: Any = compiled.memory_analysis()
    code, scratch, lines = compiled.as_text() or "", memory.temp_size_in_bytes, []
    periods = {path: group.period(path) for group in lagging for path in group.tables}
    for path, (array, count) in tables.items():
        group = plan.group_of(path)
        shape = re.escape(str(list(array.sharding.shard_shape(array.shape))).replace(" ", ""))
        is_kernel = re.search(rf"= [^=]*{shape}[^=]* custom-call\(.*optim_rules_step_rows", code)
        costs = []
        if group.catch_up and group.catch_up.description == "replay":
            costs += ["the replay, with dense training's arithmetic but not its memory traffic"]
        elif periods.get(path):
            costs += [f"one row in {periods[path]:,} is listed to keep the gaps short"]
        if re.search(rf"{shape}\S* copy\(", code):
            costs += ["a copy of an array of its shape"]
        if scratch >= array.nbytes:
            costs += [f"the step's scratch, {scratch / 1e6:,.1f} MB"]
        mode = group.mode if exact else "lazy"
        mode += f", in a group of {len(group.leaves)}" if len(group.leaves) > 1 else ""
        lines += [
            f"{path}: {' x '.join(f'{size:,}' for size in array.shape)}, {mode}, "
            f"{'generated kernel' if is_kernel else 'XLA'}, {count:,} rows listed a step; "
            + (f"table-sized: {'; '.join(costs)}" if costs else "nothing table-sized")
        ]
    return "\n".join(lines)
