"""An optimizer's step on one row of a table, as a graph that can be simplified or run."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from optim_rules._program.graph import Node, Values, dependents, ordered
from optim_rules._program.row_function import RowFunction


class Gate(NamedTuple):
    """A choice between a step and none at all, as `optax.apply_if_finite` makes.

    Attributes:
        switch: a scalar, which has the value `on` when the step is made.
    """

    switch: Node
    on: int


@dataclasses.dataclass(frozen=True, eq=False)
class RowStep:
    """A row keeps its table's leading axes, at length 1. Other inputs are shared by all rows.

    Attributes:
        gradients: the row's gradient and, for a rule that squares duplicates first, its square.
        stored: the row's parameter, then its slots.
        outputs: the update, then the new slots.
        counters: the scalar inputs that go up by one at each step, with their names in the state.
        totals: scalars that are reductions over whole gradients, such as their norm.
        is_ours: it is one of our rules, whose count starts at 0 and whose maxima hold.
        is_injected: traced values that it closes over may change from step to step.
    """

    gradients: Sequence[Node]
    stored: Sequence[Node]
    outputs: Sequence[Node]
    counters: Mapping[Node, Any]
    gate: Gate | None = None
    totals: Sequence[Node] = ()
    is_ours: bool = False
    is_injected: bool = True

    @functools.cached_property
    def fits_any_mesh(self) -> bool:
        """A custom derivative keeps the mesh that it was traced on. Ours are traced on none."""
        by_row = dependents(ordered(self.outputs), [*self.gradients, *self.stored])
        return self.is_ours or all(node.op != "custom" for node in by_row)

    def function(self, known: Values) -> RowFunction:
        """From `(*gradients, *stored)` to the outputs, given the scalar inputs and the totals."""
        return RowFunction.of([*self.gradients, *self.stored], self.outputs, known)
