"""What is known at one point of a running step: values, entries, and the rows that it lists."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._backends.exchange import Shares
from optim_rules._backends.operations import IdGroups, Source
from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.tables import Fetched, Lagging
from optim_rules._engine.accesses import Access, Write
from optim_rules._engine.entries import (
    Added,
    Part,
    ids_of,
    joined,
    lookup_of,
    rows_of,
    spread_rows_of,
)
from optim_rules._engine.expressions import Expression
from optim_rules._engine.families import Family, Read
from optim_rules._engine.lookups import Lookup
from optim_rules._engine.planning import Group, Plan
from optim_rules._program.graph import Node, Values
from optim_rules._rows.ids import group as group_ids


class Listed(NamedTuple):
    """The rows that a step lists in one table, brought up to date.

    Attributes:
        ids: those of each part, in order, and under None those that are overdue.
    """

    ids: dict[Part | None, jax.Array]
    groups: IdGroups
    fetched: Fetched


@dataclasses.dataclass
class Frame:
    """The body of a loop works on a copy.

    Attributes:
        reads: the lookups in the plan's families.
        by_row: the arrays that are never computed whole.
        known: the values of nodes.
        arguments: those of the step that no `Lagging` holds, by position.
        laggings: the others, numbered as in the plan.
        lookups, ids, added, listed, sources: what has been worked out so far, to be shared.
        results: those of the lookups that have read a table itself, and not rows fetched for its
            step. The table's writes must wait for them.
        answers: likewise, the spread rows that have come from a family's owners.
    """

    plan: Plan
    reads: Mapping[Node, tuple[Family, Read]]
    by_row: Collection[Node]
    known: Values
    arguments: Mapping[int, jax.Array]
    laggings: dict[int, Lagging]
    lookups: dict[tuple[Family, Access], Lookup] = dataclasses.field(default_factory=dict)
    ids: dict[Part, jax.Array] = dataclasses.field(default_factory=dict)
    added: dict[Part, Added] = dataclasses.field(default_factory=dict)
    listed: dict[Family, Listed] = dataclasses.field(default_factory=dict)
    sources: dict[tuple[Family, Access, int], Source] = dataclasses.field(default_factory=dict)
    results: list[jax.Array] = dataclasses.field(default_factory=list)
    answers: dict[Family, list[jax.Array]] = dataclasses.field(default_factory=dict)

    def copy(self) -> "Frame":
        names = "known", "laggings", "lookups", "ids", "added", "listed", "sources"
        copies = {name: getattr(self, name).copy() for name in names}
        return dataclasses.replace(self, **copies, results=[], answers={})

    def lagging(self, family: Family, member: int) -> tuple[Lagging, int]:
        """The one table that has a family's member, and which of that table's members it is."""
        position = family.arguments[member]
        if position not in self.plan.held:
            return Lagging([Table([self.arguments[position]])], family.axes), 0
        held = self.plan.held[position]
        return self.laggings[held.lagging].among([held.table]), held.member

    def lookup(self, family: Family, access: Access) -> Lookup:
        if (family, access) not in self.lookups:
            division = self.plan.exchanged.get(family)
            self.lookups[family, access] = lookup_of(access, family.axes, self.known, division)
        return self.lookups[family, access]

    def written_ids(self, family: Family, part: Part) -> jax.Array:
        """Those of a loop are there once it has run."""
        if not isinstance(part, Write):
            return self.added[part].ids
        if part not in self.ids:
            lookup = self.lookup(family, part.access)
            self.ids[part] = ids_of(part, lookup, self.known, self.plan.exchanged.get(family))
        return self.ids[part]

    def entries(self, family: Family, parts: Sequence[Part]) -> dict[Part, Added]:
        division = self.plan.exchanged.get(family)
        for part in parts:
            if part not in self.added and isinstance(part, Write):
                lookup = self.lookup(family, part.access)
                if division:
                    rows = spread_rows_of(part, lookup, self.known, division)
                else:
                    rows = rows_of(part, lookup, self.known, self.by_row)
                self.added[part] = Added(self.written_ids(family, part), rows)
        return {part: self.added[part] for part in parts}

    def shares(self, family: Family, expression: Expression, *more: Added) -> Shares | None:
        """The spread entries, if there are any, of an expression that has at most one inflow."""
        division = self.plan.exchanged[family]
        parts = [*self.entries(family, expression.parts).values(), *more]
        if not parts:
            return None
        added = joined(parts, division)
        return Shares(added.ids, added.rows, division, family.extent)

    def list_rows(self, group: Group, families: Sequence[Family]) -> None:
        """Finds the distinct rows that the step of these families will write, and fetches them."""
        new = (x for x in families if x not in self.listed and x not in self.plan.exchanged)
        ids = {family: self._to_list(family, group) for family in new}
        ids = {family: own for family, own in ids.items() if own}
        if not ids:
            return
        vectors = (jnp.concatenate([*x.values()]) for x in ids.values())
        groups = group_ids(vectors, [x.num_rows for x in ids])
        lagging = self.laggings[self.plan.groups.index(group)].among(map(group.families.index, ids))
        self.listed |= zip(ids, map(Listed, ids.values(), groups, lagging.fetch_for_step(groups)))

    def _to_list(self, family: Family, group: Group) -> dict[Part | None, jax.Array]:
        assert family.step is not None
        ids: dict[Part | None, jax.Array] = {}
        for part in family.step.parts:
            may_share = group.absence.idle.moves and not group.absence.is_lazy
            if may_share and isinstance(part, Write) and not part.replaces:
                # The rows that the lookup reads are listed, so that it can share their fetch.
                ids[part] = self.lookup(family, part.access).read_ids.ravel()
            else:
                ids[part] = self.written_ids(family, part)
        overdue = self.lagging(family, 0)[0].overdue(family.num_rows)
        return ids if overdue is None else ids | {None: overdue}
