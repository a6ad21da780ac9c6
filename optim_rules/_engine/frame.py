"""A group's arrays while a step runs: which rows it lists, and what it reads and writes there."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._backends.division import Division
from optim_rules._backends.exchange import Shares
from optim_rules._backends.operations import IdGroups, Source
from optim_rules._catch_up.idle import Clock
from optim_rules._catch_up.replay import recorded_scalars
from optim_rules._engine.absence import Absence
from optim_rules._engine.accesses import Access, Write
from optim_rules._engine.commits import Commit, ListedRows, Undo
from optim_rules._engine.cutting import Expression, Scalars
from optim_rules._engine.entries import (
    Added,
    Part,
    added_by,
    entries_of,
    joined,
    lookup_of,
    spread_by,
)
from optim_rules._engine.families import Family
from optim_rules._engine.owing import (
    Current,
    Owing,
    fetch_members,
    needed_by_step,
    spoil,
)
from optim_rules._engine.planning import Group, Holding
from optim_rules._grad.lookups import Lookup
from optim_rules._program.graph import Node, Values, evaluate, ordered
from optim_rules._rows.ids import group as group_ids


class Listed(NamedTuple):
    """The rows that a step lists in one table, brought up to date.

    Attributes:
        ids: those of each part, in order, and under None those that are overdue.
    """

    ids: dict[Part | None, jax.Array]
    groups: IdGroups
    fetched: Current


@dataclasses.dataclass
class Frame:
    """What is known at one point of a step. The body of a loop works on a copy.

    Attributes:
        known: the values of nodes.
        arguments: those of the step that owe nothing, by position.
        ledgers: the arrays that owe steps.
        held: for each argument that is among them, where.
        divisions: for the families whose rows go between devices and their owners.
        lookups, added, listed: what has been worked out so far, to be shared.
        undos: for the groups whose loop of steps has run.
    """

    known: Values
    arguments: Mapping[int, jax.Array]
    ledgers: dict[int, Owing]
    held: Mapping[int, Holding]
    divisions: Mapping[Family, Division]
    lookups: dict[tuple[Access, Family], Lookup] = dataclasses.field(default_factory=dict)
    added: dict[Part, Added] = dataclasses.field(default_factory=dict)
    listed: dict[Family, Listed] = dataclasses.field(default_factory=dict)
    undos: dict[Group, Undo] = dataclasses.field(default_factory=dict)

    def copy(self) -> "Frame":
        names = "known", "ledgers", "lookups", "added", "listed"
        return dataclasses.replace(self, **{x: getattr(self, x).copy() for x in names})

    def lookup(self, family: Family, access: Access) -> Lookup:
        if (access, family) not in self.lookups:
            division = self.divisions.get(family)
            self.lookups[access, family] = lookup_of(access, family.axes, self.known, division)
        return self.lookups[access, family]

    def entries(self, family: Family, parts: Sequence[Part]) -> dict[Part, Added]:
        """Those of a loop are there once it has run."""
        for part in parts:
            if part not in self.added and isinstance(part, Write):
                lookup = self.lookup(family, part.access)
                if division := self.divisions.get(family):
                    self.added[part] = spread_by(part, lookup, self.known, division)
                else:
                    self.added[part] = added_by(part, lookup, self.known)
        return {part: self.added[part] for part in parts}

    def shares(self, family: Family, expression: Expression, *more: Added) -> Shares:
        """The spread entries of an expression that has one inflow."""
        division = self.divisions[family]
        ids, rows = joined([*self.entries(family, expression.parts).values(), *more], division)
        return Shares(ids, rows.array, division, family.extent)

    def list_rows(self, group: Group, families: Sequence[Family]) -> None:
        """Finds the distinct rows that the step of these families will write, and fetches them."""
        ids = {
            x: self._ids(x) for x in families if x not in self.listed and x not in self.divisions
        }
        ids = {family: own for family, own in ids.items() if own}
        if not ids:
            return
        vectors = (jnp.concatenate([*x.values()]) for x in ids.values())
        groups = group_ids(vectors, [x.num_rows for x in ids])
        owing = self.ledgers[self.held[families[0].arguments[0]].ledger]
        lagging = owing.lagging(group.kind, [*map(group.families.index, ids)])
        fetched = fetch_members(lagging, groups, needed_by_step(group.kind.catch_up))
        self.listed |= zip(ids, map(Listed, ids.values(), groups, fetched))

    def overdue(self, family: Family) -> list[jax.Array]:
        kind, ledger, table, _ = self.held[family.arguments[0]]
        lagging = self.ledgers[ledger].lagging(kind, [table])
        return lagging.overdue(*lagging.tables)

    def _ids(self, family: Family) -> dict[Part | None, jax.Array]:
        assert family.step is not None
        ids: dict[Part | None, jax.Array] = {}
        for part in family.step.parts:
            if isinstance(part, Write):
                ids[part] = self.lookup(family, part.access).read_ids.ravel()
            else:
                ids[part] = self.added[part].ids
        for overdue in self.overdue(family):
            ids[None] = overdue
        return ids


def finished(frame: Frame, group: Group, scalars: Scalars) -> tuple[Commit, Owing]:
    """The group's step, and its arrays with the clock that they will have once that is applied."""
    frame.list_rows(group, group.families)
    first, absence = group.families[0], group.absence
    assert first.step is not None
    owing = frame.ledgers[frame.held[first.arguments[0]].ledger]
    idle = absence.rule.idle
    wanted = [*recorded_scalars(idle), *(absence.unfolded or ())]
    wanted += [absence.gate.switch] if absence.gate else []
    used = set(ordered(wanted))
    known = {x: evaluate([y], frame.known)[0] for y, x in scalars.inputs.items() if x in used}

    now, offsets, ring = owing.clock
    is_made = jnp.bool_(True)
    if absence.gate:  # A skipped step is no step to catch up on.
        is_made = jnp.reshape(evaluate([absence.gate.switch], known)[0], ()) == bool(
            absence.gate.on
        )
    if ring is not None and (nodes := recorded_scalars(idle)):
        row = jnp.stack([jnp.astype(x, ring.dtype).reshape(()) for x in evaluate(nodes, known)])
        ring = ring.at[now % len(ring)].set(row)
    later = now + is_made.astype(now.dtype)
    spoiled = _spoiled(absence, owing.spoiled, known) if absence.unfolded else owing.spoiled

    work = [_work(frame, family) for family in group.families]
    commit = Commit(owing.lagging(group.kind), later, first.step.function(frame.known), work)
    return commit, Owing(owing.tables, Clock(later, offsets, ring), spoiled)


def _work(frame: Frame, family: Family) -> ListedRows | Shares | None:
    assert family.step is not None
    if division := frame.divisions.get(family):
        (inflow,) = family.step.inflows
        overdue = (_spread_zeros(x, inflow, family.axes, division) for x in frame.overdue(family))
        return frame.shares(family, family.step, *overdue)
    if family not in frame.listed:
        return None
    ids, groups, fetched = frame.listed[family]
    added = frame.entries(family, family.step.parts)
    return ListedRows(groups, entries_of(family.step, ids, added), fetched)


def _spread_zeros(ids: jax.Array, like: Node, axes: int, division: Division) -> Added:
    """Every device gets low ids and high ones, so that the exchange's rounds are full."""
    size = division.mesh.size
    ids = jnp.pad(ids, (0, -len(ids) % size), constant_values=-1).reshape(-1, size).T.ravel()
    return Added(ids, Source(jnp.zeros(ids.shape + like.shape[axes:], like.aval.dtype)))


def _spoiled(absence: Absence, spoiled: jax.Array, known: Values) -> jax.Array:
    """Steps one absent row of ones, to see whether a scalar makes it NaN, as 0 / NaN would.

    The catch-up takes such a product for zero. Where it gives NaN too, the ones are to blame.
    """
    step = absence.rule.step
    zeros = {x: jnp.zeros(x.shape, x.aval.dtype) for x in absence.zeros}
    ones = {x: jnp.ones(x.shape, x.aval.dtype) for x in step.stored}
    rows = {x: spoil(ones[x], spoiled[k]) for k, x in enumerate(step.stored)}
    assert absence.unfolded is not None
    true = evaluate(absence.unfolded, known | zeros | rows)
    idle = evaluate(step.outputs, known | ones)
    is_spoiled = [jnp.isnan(x).all() & ~jnp.isnan(y).any() for x, y in zip(true, idle)]
    return jnp.where(jnp.stack(is_spoiled), jnp.nan, jnp.zeros_like(spoiled))
