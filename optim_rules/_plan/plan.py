"""The plan: which leaves are stepped by row, in which groups, and with what arithmetic."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from optim_rules._catch_up.choice import CatchUp
from optim_rules._catch_up.idle import IdleStep
from optim_rules._plan.call import Key
from optim_rules._plan.trace import Trace
from optim_rules._program.graph import Node
from optim_rules._program.row_step import Gate, RowStep
from optim_rules._rules.rule import Duplicates
from optim_rules._tree.paths import LeafPath


@dataclasses.dataclass(frozen=True)
class LeafGroup:
    """Leaves that have one row step, with the same scalars, and so are stepped together.

    Their lengths may differ.

    Attributes:
        leaves: for each, the paths of its slots in the state, in the order of `step`.
        axes: how many leading axes number the rows: two for a stacked table, if the step allows.
        catch_up: in exact mode, how absent rows make up their steps. None is lazy.
    """

    leaves: dict[LeafPath, tuple[LeafPath, ...]]
    step: RowStep
    axes: int
    duplicates: Duplicates = Duplicates.SUMMED
    catch_up: CatchUp | None = None

    @functools.cached_property
    def idle(self) -> IdleStep:
        return IdleStep(self.step)

    @property
    def mode(self) -> str:
        return f"exact ({self.catch_up.description})" if self.catch_up else "lazy"


IS_DENSE = "its gradient is dense"


class Total(NamedTuple):
    """Equal reductions over the gradients of some tables, to which absent rows add nothing.

    Attributes:
        nodes: each reduction in the graph, with its table.
        term: what one row adds, as a function of the input `gradient`.
    """

    nodes: dict[Node, LeafPath]
    gradient: Node
    term: Node


@dataclasses.dataclass(frozen=True)
class Plan:
    """What one step does. It depends on the types of the step's arguments, and not their values.

    Attributes:
        groups: the tables. They are stepped on their listed rows, unless they are also in `dense`.
        dense: the leaves that are stepped on every row, each with the reason.
        inputs: where the scalars that the row steps share come from.
        totals: what must be reduced before any row steps, in order.
        elementwise: groups of dense leaves that a kernel steps. A row of theirs is one element.
        trace: for an Optax transformation, its whole `update`, the rest of which runs as it is.
    """

    groups: tuple[LeafGroup, ...]
    dense: Mapping[LeafPath, str]
    inputs: Mapping[Node, Key]
    totals: tuple[Total, ...] = ()
    gate: Gate | None = None
    elementwise: tuple[LeafGroup, ...] = ()
    trace: Trace | None = None

    @property
    def takes_entries(self) -> bool:
        """Whether it needs gradients whose duplicates have not been summed."""
        return any(group.duplicates is not Duplicates.SUMMED for group in self.groups)

    def group_of(self, path: LeafPath) -> LeafGroup:
        return next(group for group in self.groups if path in group.leaves)

    def listed(self, group: LeafGroup) -> list[LeafPath]:
        """The tables of a group that are stepped on their listed rows."""
        return [path for path in group.leaves if path not in self.dense]

    def __str__(self) -> str:
        """A line for each group, and one for each dense leaf."""
        lines = [f"{self.listed(x)}: listed rows, {x.mode}" for x in self.groups if self.listed(x)]
        lines += [f"{path!r}: every row, since {why}" for path, why in self.dense.items()]
        return "\n".join(lines)
