"""Deciding what a step does with each family. Nothing else decides."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax

from optim_rules._backends.dispatch import expects_kernels
from optim_rules._backends.division import Division
from optim_rules._catch_up.choice import CatchUp, Table
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine import costs
from optim_rules._engine.absence import Absence
from optim_rules._engine.analysis import Analysis
from optim_rules._engine.elementwise import ElementStep, element_steps
from optim_rules._engine.families import Family


class Kind(NamedTuple):
    """How some arrays owe their steps. A step can go on from arrays of its own kind.

    Attributes:
        fingerprint: that of the idle step. None if it changes nothing.
    """

    fingerprint: str | None
    axes: int

    @classmethod
    def of(cls, catch_up: CatchUp | None, axes: int) -> "Kind":
        return cls(catch_up.idle.fingerprint if catch_up else None, axes)


class Holding(NamedTuple):
    """Where an argument that owes steps is kept: in which table of which `Lagging`, by number.

    Attributes:
        start: its first row, if that table has those of several families, end to end.
    """

    kind: Kind
    lagging: int
    table: int
    member: int
    start: int | None = None

    @property
    def place(self) -> tuple[int, int, int | None]:
        """Where it is in its `Lagging`."""
        return self.table, self.member, self.start

    @property
    def is_as_stored(self) -> bool:
        """Whether its buffer is the array itself, with no steps owed and no other rows."""
        return self.kind.fingerprint is None and self.start is None


class Terms(NamedTuple):
    """Limits on the plan, for a caller that is itself under `jit`, and so can make no new stamps.

    Attributes:
        tables: the arguments that are tables even if the step lists none of their rows.
        required: those that go by row whatever it costs.
        overwritten: so many of the first arguments are donated, and replaced by the first results.
        flagged: those that have a place to note that they have become NaN.
        has_stamps: False while it is still deciding which stamps to make.
    """

    tables: Collection[int] = ()
    required: Collection[int] = ()
    overwritten: int = 0
    flagged: Collection[int] = ()
    has_stamps: bool = True


@dataclasses.dataclass(frozen=True)
class Group:
    """Families with the same arithmetic on the same scalars, which share a clock and a ring.

    Attributes:
        is_joined: they are kept end to end, as one table.
    """

    families: tuple[Family, ...]
    absence: Absence
    is_joined: bool = False

    @functools.cached_property
    def tables(self) -> list[tuple[Family, ...]]:
        """For each table of its `Lagging`, the families whose rows that has."""
        return [self.families] if self.is_joined else [(x,) for x in self.families]

    @functools.cached_property
    def lengths(self) -> list[int]:
        """Those of the first axes of its `tables`."""
        return [sum(x.extent[0] for x in families) for families in self.tables]

    @functools.cached_property
    def kind(self) -> Kind:
        return Kind.of(self.absence.catch_up, self.families[0].axes)

    @functools.cached_property
    def arguments(self) -> list[int]:
        return [i for family in self.families for i in family.arguments]

    @property
    def steps(self) -> int:
        """How many a call makes."""
        loop = self.families[0].loop
        return loop.length if loop else 1

    @property
    def must_write(self) -> bool:
        """Whether a call reads what it has written, and so cannot leave its writes for later."""
        return self.families[0].loop is not None or self.families[0].is_hash_table

    def owing_nothing(self, arguments: Sequence[jax.Array]) -> Lagging:
        """Its arrays among a step's arguments, if its absent rows never change."""
        tables = [Table([arguments[i] for i in x.arguments]) for x in self.families]
        return Lagging(tables, self.kind.axes)

    def holdings(self, number: int) -> dict[int, Holding]:
        """Where its arguments are kept, in a `Lagging` that has this number."""
        held: dict[int, Holding] = {}
        for table, families in enumerate(self.tables):
            starts = itertools.accumulate((x.num_rows for x in families), initial=0)
            for family, start in zip(families, starts):
                first = Holding(self.kind, number, table, 0, start if self.is_joined else None)
                held |= {i: first._replace(member=k) for k, i in enumerate(family.arguments)}
        return held


@dataclasses.dataclass(frozen=True)
class Plan:
    """What one call does.

    Attributes:
        groups: the families that it steps by row.
        readers: those that it does not change, and of which it reads only some rows.
        read: the caller's numbers of the `Lagging`s that hold any of the readers.
        held: where the arguments of both are kept. The groups come first, and then `read`.
        exchanged: those whose rows go between devices and their owners.
        crowded: those that take a dense step, but whose lookups and gradients use kernels.
        element_steps: other arguments that a kernel steps in one pass.
        reasons: why each other candidate is dense.
    """

    groups: tuple[Group, ...]
    readers: tuple[Family, ...]
    read: tuple[int, ...]
    held: Mapping[int, Holding]
    exchanged: Mapping[Family, Division]
    crowded: tuple[Family, ...]
    element_steps: tuple[ElementStep, ...]
    reasons: Mapping[int, str] = dataclasses.field(compare=False)

    @property
    def families(self) -> list[Family]:
        return [*(x for group in self.groups for x in group.families), *self.readers]


def plan_of(
    analysis: Analysis,
    held: Mapping[int, Holding],
    divisions: Mapping[int, Division],
    terms: Terms | None = None,
    platform: str | None = None,
) -> Plan:
    """One call's plan.

    Args:
        analysis: that of the step.
        held: the arguments that owe steps.
        divisions: those that lie on a mesh.
        terms: given by a caller that is itself under `jit`.
        platform: that of the one device, if the caller can lay the buffers out in any way there.
    """
    alike: dict[tuple[Absence, Hashable], list[Family]] = collections.defaultdict(list)
    readers = []
    crowded = []
    reasons = dict(analysis.refused)
    for family, absence in analysis.families.items():
        own = [held[i] for i in family.arguments if i in held]
        fits = absence and all(x.kind == Kind.of(absence.catch_up, family.axes) for x in own)
        is_table = family.entries or own or (terms and family.arguments[0] in terms.tables)
        reason = None
        if not is_table:
            reason = "the loss looks no rows up in it"
        elif absence is None or not (fits or family.changes):
            if family.reads and any(x.kind.axes != family.axes for x in own):
                reason = "it is read along other axes than it was stepped"
            elif family.is_hash_table and not all(x.is_as_stored for x in own):
                reason = "it is searched, but owes steps"
            elif own or terms:
                readers.append(family)
            else:
                reason = "it is only read, and owes no steps"
        elif terms and terms.has_stamps and absence.catch_up and not own:
            reason = "it was no table for the example batch"
        elif terms and not (fits and _keeps_books(family, absence, own, terms)):
            reason = "this step would do other things to its absent rows than the optimizer alone"
        elif _is_sooner_dense(family, absence, divisions, terms):
            reason = f"that is faster with {family.entries:,} rows listed"
            crowded += [family] if terms and _gains_from_kernels(family, divisions) else []
        else:
            alike[absence, (terms and own and own[0].lagging) or None].append(family)
        reasons |= dict.fromkeys(family.arguments, reason) if reason else {}

    groups = tuple(
        Group(tuple(families), absence, _is_joined(families, held, platform))
        for (absence, _), families in alike.items()
    )
    owing = {i: held[i] for family in readers for i in family.arguments if i in held}
    read = tuple(dict.fromkeys(x.lagging for x in owing.values()))
    places = {i: x._replace(lagging=len(groups) + read.index(x.lagging)) for i, x in owing.items()}
    for number, group in enumerate(groups):
        places |= group.holdings(number)
    by_row = [*readers, *(family for group in groups for family in group.families)]
    joined = {i for i, x in places.items() if x.start is not None}
    apart = (x for x in by_row if joined.isdisjoint(x.arguments))
    exchanged = {x: divisions[x.arguments[0]] for x in apart if _can_exchange(x, divisions)}
    dense = [i for i in range(terms.overwritten if terms else 0) if i not in places]
    steps = element_steps(analysis.graph, analysis.users, dense) if not divisions else ()
    return Plan(groups, tuple(readers), read, places, exchanged, tuple(crowded), steps, reasons)


def _keeps_books(family: Family, absence: Absence, own: Sequence[Holding], terms: Terms) -> bool:
    """Whether the caller's bookkeeping for a family, if it has any, is all that the step needs."""
    if not own:
        return True
    places = [own[0]._replace(member=k) for k in range(len(family.arguments))]
    return own == places and (absence.nan_check is None or family.arguments[0] in terms.flagged)


def _is_joined(
    families: Sequence[Family], held: Mapping[int, Holding], platform: str | None
) -> bool:
    first = families[0]
    can_join = len(families) > 1 and first.axes == 1 and not first.is_hash_table
    if not (platform and can_join) or sum(x.num_rows for x in families) >= 2**31:
        return False
    own = [held[x.arguments[0]] for x in families if x.arguments[0] in held]
    if len(own) == len(families) and len({x.lagging for x in own}) == 1:
        return own[0].start is not None  # A new shape of batch must not cost the tables.
    has_kernels = platform == "cpu" and expects_kernels()
    return not has_kernels or costs.joined_is_faster([x.entries for x in families])


def _is_sooner_dense(
    family: Family, absence: Absence, divisions: Mapping[int, Division], terms: Terms | None
) -> bool:
    first = family.arguments[0]
    if absence.is_lazy or family.is_hash_table or (terms and first in terms.required):
        return False
    if first in divisions and divisions[first].owners > 1:  # It would send the whole gradient.
        return False
    width = absence.idle.inputs[0].size
    members = len(family.arguments)
    return costs.dense_is_faster(absence.catch_up, family.num_rows, width, members, family.entries)


def _gains_from_kernels(family: Family, divisions: Mapping[int, Division]) -> bool:
    elements = sum(read.node.size for read in family.reads)
    return expects_kernels() and not divisions and not costs.scatter_is_faster(elements)


def _can_exchange(family: Family, divisions: Mapping[int, Division]) -> bool:
    """Whether the owners of its rows can do all that the step asks of it."""
    division = divisions.get(family.arguments[0])
    if division is None or division.axis >= family.axes or family.is_hash_table:
        return False
    # On an Auto mesh, the compiler moves any slot that lies otherwise.
    lie_alike = division.mesh.auto_axes or {*map(divisions.get, family.arguments)} == {division}
    sums = [*(x.term for x in family.totals.values()), *(x.term for x in family.accumulations)]
    return (
        bool(lie_alike)
        and all(len(x.inflows) == 1 and not x.members for x in sums)
        and not (family.step and len(family.step.inflows) > 1)
        and not family.sets_rows
        and all(x.term.is_input for x in family.accumulations)
        and all(len(x.rows.members) == 1 and not x.rows.inflows for x in family.reads)
    )
