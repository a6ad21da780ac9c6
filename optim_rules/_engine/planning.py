"""Deciding what a step does with each large array, and saying why."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from optim_rules._backends.division import Division
from optim_rules._catch_up.choice import CatchUp
from optim_rules._engine.absence import Absence, absence_of
from optim_rules._engine.cutting import Scalars, is_row
from optim_rules._engine.families import Family, Names, family_of
from optim_rules._engine.find import Component, Search
from optim_rules._engine.opening import StepGraph
from optim_rules._plan import costs
from optim_rules._plan.call import NotByRow
from optim_rules._program.graph import Node, dependents, ordered
from optim_rules._program.row_function import extract

LARGE = 2**14  # In elements. No smaller array is stepped sooner by row.
_WORTH_A_WARNING = 2**17


class Kind(NamedTuple):
    """How some arrays owe their steps. A step can go on from arrays of its own kind.

    Attributes:
        may_spoil: a scalar that is not finite may have reached their absent rows.
    """

    catch_up: CatchUp
    axes: int
    may_spoil: bool


class Holding(NamedTuple):
    """Where an argument that owes steps is kept.

    Attributes:
        ledger: a number that the arguments of one group share.
    """

    kind: Kind
    ledger: int
    table: int
    member: int


@dataclasses.dataclass(frozen=True)
class Group:
    """Families with the same arithmetic on the same scalars, which share a clock and a ring."""

    families: tuple[Family, ...]
    absence: Absence

    @functools.cached_property
    def kind(self) -> Kind:
        may_spoil = self.absence.unfolded is not None
        return Kind(self.absence.catch_up, self.families[0].axes, may_spoil)

    @functools.cached_property
    def arguments(self) -> list[int]:
        return [i for family in self.families for i in family.arguments]

    @property
    def ring(self) -> int | None:
        """The length of its ring, if it has one."""
        rows = max(x.num_rows for x in self.families)
        return costs.best_ring(self.absence.catch_up, rows, max(x.entries for x in self.families))

    @property
    def steps(self) -> int:
        """How many a call makes."""
        loop = self.families[0].loop
        return loop.length if loop else 1


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """What one call does.

    Attributes:
        groups: the families that it steps by row.
        readers: those that it does not change, and that owe steps to another function.
        held: the positions of the readers' members that do, and where they are kept. The groups
            have the first ledgers.
    """

    groups: tuple[Group, ...]
    readers: tuple[Family, ...]
    held: tuple[tuple[int, Holding], ...]
    reasons: Mapping[int, str] = dataclasses.field(compare=False)

    @property
    def families(self) -> list[Family]:
        return [*(x for group in self.groups for x in group.families), *self.readers]


class Analysis:
    """All that follows from a step's jaxpr alone.

    Attributes:
        families: each with its absence, if it can be stepped.
        refused: why each other large argument is in none.
        missed: those of the refused that are tables all the same, of which few rows are read.
    """

    def __init__(self, closed: Any, names: tuple[Names, Names]) -> None:
        large = [x for x in closed.in_avals if _is_large(x)]
        is_plain = all(isinstance(x, jax.core.ShapedArray) for x in closed.in_avals)
        self.families: dict[Family, Absence | None] = {}
        self.refused: dict[int, str] = {}
        self.missed: list[int] = []
        lengths = {x.shape[0] for x in large if is_plain}
        if lengths:
            self._search(closed, lengths, names)
        # Opening a call has a price, so in the end only those that hold a family are opened.
        useful = {x.extent[0] for x in self.families}
        if useful and useful != lengths:
            refused, missed = self.refused, self.missed
            self._search(closed, useful, names)
            self.refused, self.missed = refused, missed

    def _search(self, closed: Any, lengths: set[int], names: tuple[Names, Names]) -> None:
        self.graph = StepGraph(closed, lengths)
        self.scalars = Scalars()
        self.families, self.refused, self.missed = {}, {}, []
        search = Search(self.graph)
        self.users: Mapping[Node, Sequence[Node | None]] = search.users
        positions = {x: i for i, x in enumerate(self.graph.inputs)}
        absences: dict[Hashable, Absence] = {}
        for component in search.components():
            large = [positions[x] for x in component.nodes if x in positions and _is_large(x.aval)]
            if not large:
                continue
            try:
                family = family_of(self.graph, component, names, self.scalars)
                key = family.step and _arithmetic(family)
                if key and key not in absences and (family.changes or family.reads):
                    absences[key] = absence_of(self.graph, family, self.scalars)
                self.families[family] = absences.get(key)
            except NotByRow as reason:
                self.refused |= dict.fromkeys(large, str(reason))
                self.missed += _table_in(component, positions) if component.writes else []

    def plan(self, held: Mapping[int, Holding], divisions: Mapping[int, Division]) -> StepPlan:
        """For arguments of which some owe steps, and some lie on a mesh."""
        alike: dict[Absence, list[Family]] = collections.defaultdict(list)
        readers, reasons = [], dict(self.refused)
        for family, absence in self.families.items():
            own = [held[i] for i in family.arguments if i in held]
            is_known = absence and all(x.kind.catch_up is absence.catch_up for x in own)
            reason = None
            if not family.changes and own and not is_known:
                if all(x.kind.axes == family.axes for x in own) or not family.reads:
                    readers.append(family)
                else:
                    reason = "it is read along other axes than it was stepped"
            elif not (family.entries or own):
                reason = "the step looks no rows up in it"
            elif absence is None:
                reason = "it is only read, and owes no steps"
            elif _is_sooner_dense(self.graph, family, absence, divisions):
                reason = f"that is faster with {family.entries:,} rows listed"
            else:
                alike[absence].append(family)
            reasons |= dict.fromkeys(family.arguments if reason else (), reason or "")
        groups = tuple(Group(tuple(families), absence) for absence, families in alike.items())
        read = {i: held[i] for x in readers for i in x.arguments if i in held}
        ledgers = [*dict.fromkeys(x.ledger for x in read.values())]
        places = (
            (i, x._replace(ledger=len(groups) + ledgers.index(x.ledger))) for i, x in read.items()
        )
        return StepPlan(groups, tuple(readers), tuple(places), reasons)


def _is_large(aval: Any) -> bool:
    shape: Any = getattr(aval, "shape", ())
    return all(isinstance(x, int) for x in shape) and math.prod(shape) >= LARGE and shape[0] > 1


def _arithmetic(family: Family) -> Hashable:
    """Equal for families that can be stepped together."""
    step = family.step
    assert step is not None
    by_row = dependents(ordered(step.outputs, is_row), step.inputs)
    program, scalars = extract(step.inputs, step.outputs, by_row)
    masks = tuple(x.is_mask for x in step.inflows.values())
    return program, tuple(scalars), masks, family.axes, family.loop


def _table_in(component: Component, positions: Mapping[Node, int]) -> list[int]:
    """The argument behind a component's lookups, if they read a small part of a large table."""
    arrays = [x.operands[0] for x in component.lookups]
    behind = ordered(arrays, component.nodes.__contains__)
    behind += [loop.starts[k] for x, (loop, k) in component.carried.items() if x in behind]
    tables = [x for x in behind if x in positions and x in component.nodes]
    read = sum(x.size for x in component.lookups)
    return [positions[x] for x in tables[:1] if x.size >= max(_WORTH_A_WARNING, 8 * read)]


def _is_sooner_dense(
    graph: StepGraph, family: Family, absence: Absence, divisions: Mapping[int, Division]
) -> bool:
    division = divisions.get(family.arguments[0])
    if division and division.owners > 1:  # A dense step would send the whole gradient.
        return False
    shape = graph.inputs[family.arguments[0]].shape
    return costs.dense_is_faster(
        absence.rule, shape, family.entries, Group((family,), absence).ring
    )


def explanation(plan: StepPlan, types: Sequence[Any], names: Sequence[str]) -> str:
    """A line for each large argument."""
    lines = {i: f"dense, since {reason}" for i, reason in plan.reasons.items()}
    for group in plan.groups:
        for family in group.families:
            first, *slots = family.arguments
            how = group.absence.catch_up.description
            lines[first] = f"by row ({how}), {family.entries:,} rows listed a step"
            lines |= dict.fromkeys(slots, f"by row, with {names[first]}")
    for family in plan.readers:
        lines |= dict.fromkeys(
            family.arguments, f"by row, {family.entries:,} rows read and none changed"
        )
    shapes = {i: " x ".join(f"{size:,}" for size in types[i].shape) for i in lines}
    text = "\n".join(f"{names[i]}: {shapes[i]}, {lines[i]}" for i in sorted(lines))
    return text or "No argument is large."
