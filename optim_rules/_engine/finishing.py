"""The end of a group's step: its clock moves on, and its writes are worked out."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.division import Division
from optim_rules._backends.exchange import Shares
from optim_rules._backends.sources import Entries
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.absence import Absence
from optim_rules._engine.commits import Commit, ListedRows, Work
from optim_rules._engine.derivatives import refusing_derivatives
from optim_rules._engine.entries import Added, concatenated, entries_of
from optim_rules._engine.families import Family
from optim_rules._engine.frame import Frame
from optim_rules._engine.made_up_row import has_scalar_to_blame, made_up_row
from optim_rules._engine.planning import Group
from optim_rules._engine.scalars import Scalars
from optim_rules._jax import false_after, never
from optim_rules._program.graph import Node, Values, evaluate, ordered


def finished(frame: Frame, group: Group, scalars: Scalars) -> tuple[Commit, Lagging]:
    """The group's step, and its arrays with the clock that they will have once that is applied."""
    frame.list_rows(group, group.families)
    absence = group.absence
    lagging = frame.laggings[frame.plan.groups.index(group)]
    switch = [absence.gate.switch] if absence.gate else []
    used = set(ordered([*absence.idle.recorded, *(absence.nan_check or ()), *switch]))
    known = {x: evaluate([y], frame.known)[0] for y, x in scalars.inputs.items() if x in used}

    is_made = jnp.bool_(True)
    if absence.gate:  # A skipped step is no step to catch up on.
        is_made = jnp.reshape(evaluate(switch, known)[0], ()) == absence.gate.on
    after = lagging
    if lagging.clock:
        clock = lagging.clock.ticked(is_made, evaluate(absence.idle.recorded, known))
        after = dataclasses.replace(after, clock=clock)
    to_spoil = None
    if absence.nan_check and lagging.spoiled is not None:
        spoiled = jnp.where(is_made, _spoiled(absence, lagging, known), lagging.spoiled)
        if group.families[0].sets_rows:  # A row that is set later must not read as NaN.
            to_spoil = spoiled
            spoiled = jnp.zeros_like(spoiled)
        after = dataclasses.replace(after, spoiled=spoiled)

    step = group.families[0].step
    assert step is not None
    function = step.function(frame.known)
    function = refusing_derivatives(function) if absence.catch_up else function
    delay = false_after(frame.results) if frame.results else None
    work = [_work(frame, families, delay) for families in group.tables]
    later = after.clock.now if after.clock else None
    return Commit(lagging.among([]), later, function, work, to_spoil), after


def _work(frame: Frame, families: Sequence[Family], delay: jax.Array | None) -> Work:
    """What to step in the table that has these families."""
    first = families[0]
    if first in frame.plan.exchanged:
        return _shares(frame, first, frame.plan.exchanged[first])
    if first not in frame.listed:
        return None
    parts = []
    for family in families:
        assert family.step is not None
        added = frame.entries(family, family.step.parts)
        parts.append(entries_of(family.step, frame.listed[family].ids, added))
    entries = concatenated([x for x in parts if x]) if any(parts) else None
    work = ListedRows(frame.listed[first].groups, entries, frame.listed[first].fetched)
    return work if delay is None else work.after(delay)


def _shares(frame: Frame, family: Family, division: Division) -> Shares | None:
    assert family.step is not None
    ids = frame.lagging(family, 0)[0].overdue(family.num_rows)
    overdue = [] if ids is None else [_spread_zeros(ids, family.step.inputs[0], family, division)]
    shares = frame.shares(family, family.step, *overdue)

    def delayed(
        _: None, __: None, own: tuple[jax.Array, Sequence[jax.Array]]
    ) -> tuple[None, jax.Array]:
        """Each device orders its own writes after its reads."""
        ids, answers = own
        return None, ids + sum(never(x.ravel()[0]).astype(ids.dtype) for x in answers)

    if shares is None or family not in frame.answers:
        return shares
    _, ids = division.on_devices(delayed, None, None, (shares.ids, frame.answers[family]))
    return dataclasses.replace(shares, ids=ids)


def _spread_zeros(ids: jax.Array, like: Node, family: Family, division: Division) -> Added:
    """Entries that only list some overdue rows, spread over the mesh.

    Every device gets low ids and high ones, so that the exchange's rounds are full.
    """
    size = division.mesh.size
    ids = jnp.pad(ids, (0, -len(ids) % size), constant_values=-1).reshape(-1, size).T.ravel()
    return Added(ids, Entries.stored(jnp.zeros(ids.shape + like.shape[family.axes :], like.dtype)))


def _spoiled(absence: Absence, lagging: Lagging, known: Values) -> jax.Array:
    """For each member, NaN if this step makes it so in every absent row, as 0 / NaN would.

    The catch-up takes such a product for zero. Where it gives NaN too, no flag is needed.
    """
    assert absence.nan_check is not None and lagging.spoiled is not None
    members = absence.idle.inputs
    row = made_up_row(members, [x for x in ordered(absence.nan_check) if x.op == "zeros"])
    as_spoiled = {x: lagging.spoil(k, row[x]) for k, x in enumerate(members)}
    true = evaluate(absence.nan_check, known | row | as_spoiled)
    idle = evaluate(absence.idle.results, known | row)
    is_nan = jnp.stack([jnp.isnan(x).all() & ~jnp.isnan(y).any() for x, y in zip(true, idle)])
    is_real = has_scalar_to_blame(absence.nan_check, row, known) | jnp.isnan(lagging.spoiled).any()
    return jnp.where(is_nan & is_real, np.float32("nan"), np.float32(0))
