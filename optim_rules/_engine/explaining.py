"""A plan in words."""

from optim_rules._backends.dispatch import has_kernel
from optim_rules._backends.division import Division
from optim_rules._backends.exchange import capacity
from optim_rules._engine.families import Family
from optim_rules._engine.planning import Group, Plan
from optim_rules._tree.nodes import Shape


def dense_table_warning(label: object, reason: str) -> str:
    return f"{label} is trained densely, at the cost of the table, since {reason}."


def title(label: object, shape: Shape) -> str:
    return f"{label}: {' x '.join(f'{size:,}' for size in shape)}"


def described(
    plan: Plan,
    group: Group,
    family: Family,
    mode: str,
    period: int | None,
    is_on_mesh: bool,
    whole: str | None = None,
) -> str:
    """How a table is stepped by row.

    Args:
        plan: the call's.
        group: the table's.
        family: the table's.
        mode: "exact" or "lazy".
        period: the number of steps in which each of its rows is listed once, if that is needed.
        is_on_mesh: the step runs on several devices.
        whole: how the loss reads all its rows, if it does.
    """
    assert family.step is not None
    catch_up = group.absence.catch_up
    division = plan.exchanged.get(family)
    entries = family.entries + (-(-family.num_rows // period) if period else 0)
    facts = [mode]
    if catch_up or mode == "exact":
        facts[0] += f" ({catch_up.description if catch_up else 'no catch-up'})"
    if len(group.families) > 1:
        layout = " that is kept as one table" if group.is_joined else ""
        facts.append(f"in a group of {len(group.families)}{layout}")
    program, scalars = family.step.program
    is_kernel = has_kernel(program, len(scalars))
    facts.append("generated kernel" if is_kernel and (division or not is_on_mesh) else "XLA")
    facts.append(f"{entries:,} rows listed a step")
    cost = "nothing table-sized"
    if whole:
        cost = f"table-sized: {whole}"
    elif catch_up and catch_up.description == "replay":
        cost = (
            "table-sized: the replay, with dense training's arithmetic but not its memory traffic"
        )
    elif period:
        cost = f"table-sized: one row in {period:,} is listed to keep the gaps short"
    row = group.absence.idle.inputs[0].aval
    traffic = [_traffic(family, row.size * row.dtype.itemsize, entries, division)] * is_on_mesh
    return "; ".join([", ".join(facts), cost, *traffic])


def _traffic(family: Family, row_bytes: int, entries: int, division: Division | None) -> str:
    if division is None:
        return (
            "every device handles the whole batch, since its sharding is not known, or its owners "
            "cannot do all that the step asks"
        )
    size = capacity(-(-entries // division.mesh.size), family.num_rows, division)
    sent = size * division.owners * (row_bytes + 4)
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
