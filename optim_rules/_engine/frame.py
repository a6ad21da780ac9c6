"""The values that a step has computed so far, while the engine evaluates its graph.

A family is a table with its slots, which are its members. A `Lagging` holds some tables with what
they need in order to catch up, if anything. A `Part` is one source of a table's gradient: a write,
such as a scatter, or all the writes of a loop.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._backends.exchange import Shares
from optim_rules._backends.operations import IdGroups
from optim_rules._backends.sources import Source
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
from optim_rules._rows.ids import joined_ids, split


class Listed(NamedTuple):
    """The rows that a step lists in one table, brought up to date.

    Attributes:
        ids: those of each write, in order. Under None are rows that the batch need not have
            touched, but that must not fall further behind.
        groups: the duplicates among all those ids, and among those of any joined tables.
        fetched: the distinct rows' current values.
        holder: the part of `groups.holder` that is for its own ids.
    """

    ids: dict[Part | None, jax.Array]
    groups: IdGroups
    fetched: Fetched
    holder: jax.Array


@dataclasses.dataclass
class Frame:
    """The environment of one evaluation, with caches so that lookups and the step share work.

    Attributes:
        reads: the lookups in the plan's families.
        by_row: the nodes of table size, which are never computed.
        known: the values of the other nodes, so far.
        laggings: the plan's tables with their stamps and clocks, in its order.
        arguments: the step's other arguments, by position.
        lookups: the ids of each gather or scatter.
        ids: for each write, the rows that it changes.
        added: for each write, those ids with the rows that it adds.
        listed: for each family, what its step lists.
        sources: the rows that a lookup has read, by the member's number in the family.
        results: the values of lookups that have read a table itself. Its writes are made to depend
            on them, since XLA would otherwise copy the table.
        answers: the same for a table on a mesh: the rows that have come from other devices.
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
        """A frame for a loop's body, which reports its own reads of tables, so those are empty."""
        names = "known", "laggings", "lookups", "ids", "added", "listed", "sources"
        copies = {name: getattr(self, name).copy() for name in names}
        return dataclasses.replace(self, **copies, results=[], answers={})

    def lagging(self, family: Family, member: int) -> tuple[Lagging, int]:
        """A `Lagging` of just the table that has a family's member, and its number there."""
        position = family.arguments[member]
        if position not in self.plan.held:
            return Lagging([Table([self.arguments[position]])], family.axes), 0
        held = self.plan.held[position]
        return self.laggings[held.lagging].among([held.table]), held.member

    def joined_rows(self, family: Family, member: int = 0) -> range | None:
        """Where a member lies in a table that it shares with other families, if it does."""
        held = self.plan.held.get(family.arguments[member])
        if held is None or held.start is None:
            return None
        return range(held.start, held.start + family.num_rows)

    def lookup(self, family: Family, access: Access) -> Lookup:
        """The ids that a gather or a scatter uses, as numbers of the family's rows."""
        if (family, access) not in self.lookups:
            division = self.plan.exchanged.get(family)
            self.lookups[family, access] = lookup_of(access, family.axes, self.known, division)
        return self.lookups[family, access]

    def written_ids(self, family: Family, part: Part) -> jax.Array:
        """The rows that a part changes. For a loop, they are known once it has run."""
        if not isinstance(part, Write):
            return self.added[part].ids
        if part not in self.ids:
            lookup = self.lookup(family, part.access)
            self.ids[part] = ids_of(part, lookup, self.known, self.plan.exchanged.get(family))
        return self.ids[part]

    def entries(self, family: Family, parts: Sequence[Part]) -> dict[Part, Added]:
        """Each part's ids, with the rows that it adds."""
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
        """For a table on a mesh: the entries of an expression and `more`, each on its own device.

        The plan sees to it that the expression has at most one inflow. None if there are no
        entries.
        """
        division = self.plan.exchanged[family]
        parts = [*self.entries(family, expression.parts).values(), *more]
        if not parts:
            return None
        added = joined(parts, division)
        return Shares(added.ids, added.rows, division, family.extent)

    def list_rows(self, group: Group, families: Collection[Family]) -> None:
        """Finds the distinct rows that the step of these families will write, and fetches them.

        Joined families are listed together, or not yet.
        """
        new = {x for x in families if x not in self.listed and x not in self.plan.exchanged}
        tables = {k: own for k, own in enumerate(group.tables) if new.issuperset(own)}
        ids = {x: self._to_list(x, group) for own in tables.values() for x in own}
        tables = {k: own for k, own in tables.items() if any(ids[x] for x in own)}
        if not tables:
            return
        vectors = (self._in_table({x: ids[x] for x in own}) for own in tables.values())
        groups = group_ids(vectors, [sum(x.num_rows for x in own) for own in tables.values()])
        lagging = self.laggings[self.plan.groups.index(group)].among(tables)
        for own, own_groups, rows in zip(tables.values(), groups, lagging.fetch_for_step(groups)):
            sizes = [sum(x.shape[0] for x in ids[family].values()) for family in own]
            for family, holder in zip(own, split(own_groups.holder, sizes)):
                self.listed[family] = Listed(ids[family], own_groups, rows, holder)

    def _in_table(self, ids: Mapping[Family, Mapping[Part | None, jax.Array]]) -> jax.Array:
        """One vector, from the ids of the families that one table has."""
        vectors = [x for own in ids.values() for x in own.values()]
        rows = [x for family, own in ids.items() for _ in own if (x := self.joined_rows(family))]
        return joined_ids(vectors, rows) if rows else jnp.concatenate(vectors)

    def _to_list(self, family: Family, group: Group) -> dict[Part | None, jax.Array]:
        """The ids that a family's step lists: each part's, and under None the overdue ones."""
        assert family.step is not None
        ids: dict[Part | None, jax.Array] = {}
        for part in family.step.parts:
            may_share = group.absence.idle.moves and not group.absence.is_lazy
            if may_share and isinstance(part, Write) and not part.replaces:
                # The lookup needs these rows brought up to date too, so one fetch serves both.
                # Its ids differ from its gradient's only where it clamps one.
                ids[part] = self.lookup(family, part.access).read_ids.ravel()
            else:
                ids[part] = self.written_ids(family, part)
        overdue = self.lagging(family, 0)[0].overdue(family.num_rows)
        return ids if overdue is None else ids | {None: overdue}
