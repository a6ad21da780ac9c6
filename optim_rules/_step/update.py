"""The `update` of this library's transformations, which has more to offer than being called."""

import abc
from collections.abc import Collection

import optax

from optim_rules._catch_up.tables import Divisions, Lagging
from optim_rules._plan.call import Call
from optim_rules._plan.plan import Plan
from optim_rules._program.graph import Values
from optim_rules._rules.rule import Rule
from optim_rules._step.listed_rows import Results, shared_values, step_group, step_rows, work_of
from optim_rules._tree.paths import LeafPath, Tree

Paths = Collection[LeafPath]


class Update(abc.ABC):
    """The defaults are those of a transformation whose rows never owe steps."""

    rule: Rule | None = None

    def __call__(
        self, updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        return self.run(Call(updates, state, params, extra_args))

    @abc.abstractmethod
    def init(self, params: Tree) -> Tree: ...

    @abc.abstractmethod
    def plan(self, call: Call) -> Plan: ...

    @abc.abstractmethod
    def run(self, call: Call) -> tuple[Tree, Tree]:
        """The updates and the new state. In a fused call, an update may be `Applied` already."""

    def lagging(self, params: Tree, state: Tree) -> list[Lagging]:
        """The tables whose rows may owe steps."""
        return []

    def flush(
        self, params: Tree, state: Tree, divisions: Divisions, paths: Paths | None = None
    ) -> tuple[Tree, Tree]:
        """Brings all tables up to date, or only some."""
        return params, state

    def settled(self, params: Tree, state: Tree, divisions: Divisions) -> tuple[Tree, Tree]:
        """`flush`, and a clock is set back to 0. That shows at a glance that nothing is owed."""
        return params, state

    def resumed(self, params: Tree, state: Tree, tables: Paths) -> Tree:
        """Its state, from that of dense training."""
        return state

    def owes_another(self, params: Tree, state: Tree) -> bool:
        """Whether a state that owes steps owes them to a transformation with other arithmetic."""
        return True

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self)


class FrontEnd(Update):
    """Turns a dense transformation into a plan. By itself, it steps tables lazily."""

    @abc.abstractmethod
    def prepare(self, call: Call) -> Call:
        """Checks the arguments, and does what must come before the plan."""

    @abc.abstractmethod
    def finish(self, plan: Plan, call: Call, known: Values, results: Results) -> tuple[Tree, Tree]:
        """Steps all that is in no group, given the groups' results."""

    def run(self, call: Call) -> tuple[Tree, Tree]:
        call = self.prepare(call)
        plan, results = self.plan(call), Results()
        known = shared_values(plan, call)
        for group in plan.groups:
            work = [work_of(group, path, call) for path in group.leaves]
            function = group.step.function(known)
            results |= step_group(step_rows, function, work, call.fused, not group.idle.is_still)
        return self.finish(plan, call, known, results)


def ours(tx: optax.GradientTransformation) -> Update | None:
    """A transformation's `update`, if it is one of this library's and nothing is around it."""
    update = getattr(tx, "update", None)
    return update if isinstance(update, Update) else None


def rule_of(tx: optax.GradientTransformation) -> Rule | None:
    return update.rule if (update := ours(tx)) else None
