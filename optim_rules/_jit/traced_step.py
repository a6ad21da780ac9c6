"""A function that has been traced for arguments of one type, and what to do for each call of it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence

import jax

from optim_rules._backends.division import Division
from optim_rules._engine.analysis import Analysis
from optim_rules._engine.costs import LARGE, longest_gap
from optim_rules._engine.explaining import dense_table_warning, described, title
from optim_rules._engine.families import Hints
from optim_rules._engine.opening import may_raise
from optim_rules._engine.planning import Holding, Plan, plan_of
from optim_rules._jax import is_static
from optim_rules._jit.compiled_plan import CompiledPlan
from optim_rules._jit.deferred import DeferredArray, stand_in_for
from optim_rules._jit.signature import Signature
from optim_rules._jit.versions import LOCK
from optim_rules._tree.nodes import Shape


class TracedStep:
    """The plan also depends on which arguments owe steps, and on how they lie on their devices.

    Args:
        signature: the trace.
        warn: is told why a large table stays dense.
    """

    def __init__(self, signature: Signature, warn: Callable[[str], None]) -> None:
        types = signature.jaxpr.in_avals
        is_plain = all(isinstance(x, jax.core.ShapedArray) for x in types)
        large = [i for i, x in enumerate(types) if is_plain and _is_large(x.shape)]
        self.analysis = Analysis(signature.jaxpr, Hints(dict.fromkeys(large), signature.names))
        self.signature = _placed_as_returned(signature, self.analysis)
        # Another thread must not take the buffers meanwhile. But a callback may itself read some.
        self.lock = contextlib.nullcontext() if may_raise(signature.jaxpr) else LOCK
        self._warn = warn
        self._members = [i for family in self.analysis.families for i in family.arguments]
        self._by_call: dict[Hashable, CompiledPlan | None] = {}
        self._by_plan: dict[Hashable, CompiledPlan | None] = {}

    @property
    def may_gain(self) -> bool:
        """Whether a table may be stepped by row. On a mesh, even a short one is."""
        on_a_mesh = jax.device_count() > 1 and any(self.analysis.families.values())
        return on_a_mesh or bool(plan_of(self.analysis, {}, {}).groups)

    def compiled(self, leaves: Sequence[object]) -> CompiledPlan | None:
        """The program for a call with these leaves. None if the call runs as it was written."""
        shardings = (getattr(stand_in_for(leaves[i]), "sharding", None) for i in self._members)
        key = *self._places(leaves).items(), *shardings
        if key not in self._by_call:
            plan = self._plan(leaves)
            divisions = self._divisions(leaves)
            same = plan.groups, plan.readers, *plan.held.items(), *divisions.items()
            if same not in self._by_plan:
                self._by_plan[same] = self._compile(plan, divisions, leaves)
            self._by_call[key] = self._by_plan[same]
        return self._by_call[key]

    def explain(self, leaves: Sequence[object]) -> str:
        """A line for each large argument."""
        plan = self._plan(leaves)
        labels = self.signature.labels
        is_on_mesh = any(len(x.devices()) > 1 for x in leaves if isinstance(x, jax.Array))
        lines = {i: f"dense, since {reason}" for i, reason in plan.reasons.items()}
        for group in plan.groups:
            catch_up = group.absence.catch_up
            for family in group.families:
                first, *slots = family.arguments
                period = (
                    longest_gap(catch_up, family.num_rows, family.entries) if catch_up else None
                )
                how = described(
                    plan, group, family, "exact", period, is_on_mesh or bool(plan.exchanged)
                )
                lines[first] = f"by row, {how}"
                lines |= dict.fromkeys(slots, f"by row, with {labels[first]}")
        for family in plan.readers:
            line = f"by row, {family.entries:,} rows read and none changed"
            lines |= dict.fromkeys(family.arguments, line)
        types = self.signature.jaxpr.in_avals
        text = "\n".join(f"{title(labels[i], types[i].shape)}, {lines[i]}" for i in sorted(lines))
        return text or "No argument is large."

    def warn_of_dense_tables(self) -> None:
        for i in sorted(self.analysis.missed):
            self._warn(dense_table_warning(self.signature.labels[i], self.analysis.refused[i]))

    def _compile(
        self, plan: Plan, divisions: dict[int, Division], leaves: Sequence[object]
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

    def _plan(self, leaves: Sequence[object]) -> Plan:
        platform = self.signature.platform(leaves)
        return plan_of(self.analysis, self._places(leaves), self._divisions(leaves), None, platform)

    def _places(self, leaves: Sequence[object]) -> dict[int, Holding]:
        laggings: dict[object, int] = {}
        places = {}
        for i in self._members:
            x = leaves[i]
            if type(x) is DeferredArray and x.is_lagging and x.version:
                number = laggings.setdefault(x.version, len(laggings))
                places[i] = x.held._replace(lagging=number)
        return places

    def _divisions(self, leaves: Sequence[object]) -> dict[int, Division]:
        found: dict[int, Division] = {}
        for family in self.analysis.families:
            types = {i: self.signature.placed(i, leaves[i]) for i in family.arguments}
            found |= {i: division for i, x in types.items() if (division := Division.of(x))}
        return found


def _is_large(shape: Shape) -> bool:
    has_rows = all(map(is_static, shape)) and math.prod(shape[: 1 + (len(shape) > 2)]) > 1
    return has_rows and math.prod(shape) >= LARGE


def _placed_as_returned(signature: Signature, analysis: Analysis) -> Signature:
    """A table keeps its buffers, so they must lie as its result is told to."""
    shardings = list(signature.in_shardings)
    for family in analysis.families:
        for i, member in family.results.items():
            if signature.out_shardings[i] is not None:
                shardings[family.arguments[member]] = signature.out_shardings[i]
    return dataclasses.replace(signature, buffer_shardings=shardings)
