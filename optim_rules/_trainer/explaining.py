"""What a compiled step does for each table, in words."""

import re
from collections.abc import Mapping
from typing import Any

from optim_rules._exact.update import Exact
from optim_rules._state import Run
from optim_rules._tree.paths import by_path


def describe(tx: Any, run: Run, listed: Mapping[str, int], compiled: Any, *, exact: bool) -> str:
    """`listed` is the number of rows that each table's gradient lists."""
    code, scratch, lines = compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, []
    tables = tx.update.open(run.stored, run.state) if isinstance(tx.update, Exact) else {}
    for path, count in listed.items():
        array, table = by_path(run.stored)[path], tables.get(path)
        shape = re.escape(str(list(array.sharding.shard_shape(array.shape))).replace(" ", ""))
        is_kernel = re.search(rf"= [^=]*{shape}[^=]* custom-call\(.*optim_rules_step_rows", code)
        costs = []
        if table and table.plan.keeps_history:
            costs += [
                "the replay, which has dense training's arithmetic but not its memory traffic"
            ]
        elif table and table.overdue:
            costs += [f"one row in {table.period:,} is listed to keep the gaps short"]
        if re.search(rf"{shape}\S* copy\(", code):
            costs += ["a copy of an array of its shape"]
        if scratch >= array.nbytes:
            costs += [f"the step's scratch, {scratch / 1e6:,.1f} MB"]
        mode = f"exact ({table.plan.description})" if exact and table else "lazy"
        lines += [
            f"{path}: {' x '.join(f'{size:,}' for size in array.shape)}, {mode}, "
            f"{'generated kernel' if is_kernel else 'XLA'}, {count:,} rows listed a step; "
            + (f"table-sized: {'; '.join(costs)}" if costs else "nothing table-sized")
        ]
    return "\n".join(lines)
