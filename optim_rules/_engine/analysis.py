"""Finding the families of a step, from its jaxpr alone."""

import math
from collections.abc import Hashable, Mapping, Sequence

from optim_rules._engine.absence import Absence, absence_of
from optim_rules._engine.families import Family, Hints, family_of
from optim_rules._engine.find import Component, Search
from optim_rules._engine.hash_tables import hash_tables
from optim_rules._engine.opening import StepGraph
from optim_rules._engine.row_axis import NotByRow
from optim_rules._engine.scalars import Scalars
from optim_rules._jax import ClosedJaxpr
from optim_rules._program.graph import Node, ordered

_WORTH_A_WARNING = 2**17  # In elements.


class Analysis:
    """All that follows from a step's jaxpr and the caller's hints.

    Attributes:
        families: each with its absence, if it can be stepped.
        refused: why each other candidate is in none.
        listed: the candidates of which some rows are looked up or written, refused or not.
        missed: those of the refused that are large tables all the same, of which few rows are read.
        users: for each node that the results need, those that use it. None stands for a result.
    """

    def __init__(self, closed: ClosedJaxpr, hints: Hints) -> None:
        lengths = {closed.in_avals[i].shape[0] for i in hints.candidates}
        self.refused: dict[int, str] = {}
        self.missed: set[int] = set()
        self.listed: set[int] = set()
        self._search(closed, lengths, hints)
        # Opening a call has a price, so in the end only those that hold a family are opened.
        useful = {x.extent[0] for x in self.families}
        if useful and useful != lengths:
            self._search(closed, useful, hints)

    def family_at(self, position: int) -> Family | None:
        """The family whose table is the argument in this position."""
        return next((x for x in self.families if x.arguments[0] == position), None)

    def _search(self, closed: ClosedJaxpr, lengths: set[int], hints: Hints) -> None:
        self.graph = StepGraph(closed, lengths)
        self.scalars = Scalars()
        self.families: dict[Family, Absence | None] = {}
        search = Search(self.graph, hints.slots)
        self.users: Mapping[Node, Sequence[Node | None]] = search.users
        positions = {self.graph.inputs[i]: i for i in hints.candidates}
        absences: dict[Hashable, Absence] = {}
        for table in hash_tables(self.graph):
            absence = absence_of(self.graph, table, hints, self.scalars) if table.step else None
            if not hints.candidates.keys().isdisjoint(table.arguments):
                self.families[table] = absence
                positions = {x: i for x, i in positions.items() if i not in table.arguments}
        for component in search.components():
            candidates = [positions[x] for x in component.nodes if x in positions]
            if not candidates:
                continue
            self.listed.update(candidates if component.lookups or component.writes else ())
            try:
                family = family_of(self.graph, component, hints, self.scalars)
                key = family.step and _arithmetic(family, hints)
                may_step = family.changes or family.reads or not hints.names
                if key and key not in absences and may_step:
                    absences[key] = absence_of(self.graph, family, hints, self.scalars)
                self.families[family] = absences.get(key)
            except NotByRow as reason:
                self.refused |= dict.fromkeys(candidates, str(reason))
                self.missed.update(positions[x] for x in self._trained_table(component, positions))

    def _trained_table(self, component: Component, candidates: Mapping[Node, int]) -> list[Node]:
        """The argument of a component that the step changes, if it lists few of its many rows."""
        arrays = [x.operands[0] for x in component.lookups]
        behind = ordered(arrays or component.nodes, component.nodes.__contains__)
        behind += [loop.starts[k] for x, (loop, k) in component.carried.items() if x in behind]
        accesses = [*component.lookups.values()] or [x.access for x in component.writes.values()]
        listed = sum(x.count(x.axes) * math.prod(x.shape[x.axes :]) for x in accesses)
        is_changed = any(x in component.nodes and x.op != "input" for x in self.graph.outputs)
        tables = [x for x in behind if x in candidates and x in component.nodes]
        least = max(_WORTH_A_WARNING, 8 * listed)
        return [x for x in tables[:1] if listed and is_changed and x.size >= least]


def _arithmetic(family: Family, hints: Hints) -> Hashable:
    """A key that is equal for families that can be stepped together."""
    step = family.step
    assert step is not None
    program, scalars = step.program
    masks = tuple(x.is_mask for x in step.inflows.values())
    resting = tuple(i in hints.resting for i in family.arguments)
    return program, tuple(scalars), masks, resting, family.axes, family.loop
