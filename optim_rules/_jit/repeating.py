"""The short way for a call that goes on from the last one, as nearly all in a training loop do.

Working a call's plan out costs a third as much as a step on some thousand rows. Here the last plan
is tried, and `jax.jit`'s own cache tells whether the types and the configuration are still its.
"""

from collections.abc import Mapping, Sequence

import jax

from optim_rules._jax import PyTreeDef, tree_key
from optim_rules._jit.calls import call_by_row, continued, keep_apart
from optim_rules._jit.compiled_plan import CompiledPlan, OtherTypes
from optim_rules._jit.packing import static_key
from optim_rules._jit.versions import LOCK
from optim_rules._tree.paths import Tree

_Static = Mapping[int | str, object]


class Repeat:
    """A call of plain arguments that has gone by row, and that the next one may be like."""

    def __init__(
        self, plan: CompiledPlan, structure: PyTreeDef, leaves: Sequence[object], static: _Static
    ) -> None:
        self._plan = plan
        self._likeness = self._likeness_of(structure, leaves, static)

    @staticmethod
    def suits(plan: CompiledPlan) -> bool:
        """Whether it steps all that it holds, in place. A weak type does not show in a buffer."""
        is_stepped = plan.held.keys() == {i for group in plan.groups for i in group.arguments}
        is_weak = any(plan.signature.jaxpr.in_avals[i].weak_type for i in plan.held)
        return bool(plan.in_place) and is_stepped and not is_weak

    def __call__(self, tree: Tree, static: _Static) -> list[Tree]:
        """A list of the result. It is empty, with nothing done, if this call is of another kind."""
        plan = self._plan
        leaves, structure = jax.tree.flatten(tree)
        if self._likeness_of(structure, leaves, static) != self._likeness:
            return []
        with LOCK:
            keep_apart(leaves)
            found = continued(plan, leaves)
            if None in found or any(leaves[i].weak_type for i in plan.held):
                return []
            plan.may_trace = False
            try:
                return [plan.signature.structure.unflatten(call_by_row(plan, leaves, found))]
            except OtherTypes:
                return []
            finally:
                plan.may_trace = True

    def _likeness_of(self, structure: PyTreeDef, leaves: Sequence[object], static: _Static) -> Tree:
        """What must be equal in a call like this. A new shape is sooner seen here than by JAX."""
        others = (x for i, x in enumerate(leaves) if i not in self._plan.held)
        types = [(type(x), getattr(x, "shape", None)) for x in others]
        return tree_key(structure), types, static_key(static)
