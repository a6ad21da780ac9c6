"""A function that has been traced for arguments of one type, and what to do for each call of it."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from optim_rules._backends.division import Division
from optim_rules._engine.planning import Analysis, Holding, StepPlan, explanation
from optim_rules._jit.compiled_plan import CompiledPlan
from optim_rules._jit.deferred import DeferredArray, stand_in_for
from optim_rules._jit.signature import Signature


class TracedStep:
    """The plan also depends on which arguments owe steps, and on how they lie on their devices.

    Args:
        signature: the trace.
        warn: is told why a large table stays dense.
    """

    def __init__(self, signature: Signature, warn: Callable[[str], None]) -> None:
        self.analysis = Analysis(signature.jaxpr, signature.names)
        self.signature = _placed_as_returned(signature, self.analysis)
        self._warn = warn
        self._members = [i for family in self.analysis.families for i in family.arguments]
        self._by_call: dict[Hashable, CompiledPlan | None] = {}
        self._by_plan: dict[Hashable, CompiledPlan | None] = {}

    @property
    def may_gain(self) -> bool:
        """Whether a table may be stepped by row. On a mesh, even a short one is."""
        on_a_mesh = jax.device_count() > 1 and any(self.analysis.families.values())
        return on_a_mesh or bool(self.analysis.plan({}, {}).groups)

    def compiled(self, leaves: Sequence[Any]) -> CompiledPlan | None:
        """None if the call runs as it was written."""
        shardings = (getattr(stand_in_for(leaves[i]), "sharding", None) for i in self._members)
        key = *self._places(leaves).items(), *shardings
        if key not in self._by_call:
            plan, divisions = self._plan(leaves), self._divisions(leaves)
            same = plan, *divisions.items()
            if same not in self._by_plan:
                self._by_plan[same] = self._compile(plan, divisions, leaves)
            self._by_call[key] = self._by_plan[same]
        return self._by_call[key]

    def explain(self, leaves: Sequence[Any]) -> str:
        return explanation(self._plan(leaves), self.signature.jaxpr.in_avals, self.signature.labels)

    def warn_of_dense_tables(self) -> None:
        for i in self.analysis.missed:
            label, reason = self.signature.labels[i], self.analysis.refused[i]
            self._warn(f"{label} is trained densely, at the cost of the table, since {reason}.")

    def _compile(
        self, plan: StepPlan, divisions: dict[int, Division], leaves: Sequence[Any]
    ) -> CompiledPlan | None:
        if not plan.families:
            return None
        compiled = CompiledPlan(self.signature, self.analysis, plan, divisions)
        try:
            compiled.check(leaves)
        except Exception as error:  # The function itself has been traced, so the fault is ours.
            self._warn(
                "The step runs densely, at the cost of its tables, since sparse.jit could not "
                f"trace it by row. Please report this: {error!r}"
            )
            return None
        return compiled

    def _plan(self, leaves: Sequence[Any]) -> StepPlan:
        return self.analysis.plan(self._places(leaves), self._divisions(leaves))

    def _places(self, leaves: Sequence[Any]) -> dict[int, Holding]:
        ledgers: dict[object, int] = {}
        places = {}
        for i in self._members:
            x = leaves[i]
            if type(x) is DeferredArray and x.is_lagging and x.version:
                ledger = ledgers.setdefault(x.version, len(ledgers))
                places[i] = Holding(x.version.kind, ledger, x.table, x.member)
        return places

    def _divisions(self, leaves: Sequence[Any]) -> dict[int, Division]:
        found: dict[int, Division] = {}
        for family in self.analysis.families:
            types = {i: self.signature.placed(i, leaves[i]) for i in family.arguments}
            own = {i: division for i, x in types.items() if (division := Division.of(x))}
            first = own.get(family.arguments[0])
            # On an Auto mesh, the compiler moves any slot that lies otherwise.
            found |= dict.fromkeys(types, first) if first and first.mesh.auto_axes else own
        return found


def _placed_as_returned(signature: Signature, analysis: Analysis) -> Signature:
    """A table keeps its buffers, so they must lie as its result is told to."""
    shardings = list(signature.in_shardings)
    for family in analysis.families:
        for i, member in family.results.items():
            if signature.out_shardings[i] is not None:
                shardings[family.arguments[member]] = signature.out_shardings[i]
    return dataclasses.replace(signature, buffer_shardings=shardings)
