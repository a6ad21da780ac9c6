"""Running a stock Optax optimizer on the listed rows only."""

import warnings
from collections.abc import Hashable

import optax

from optim_rules._plan.call import Call, Key, NotByRow, Refusal
from optim_rules._plan.from_optax import from_optax
from optim_rules._plan.plan import Plan
from optim_rules._plan.trace import BY_LENGTH, SlotPaths, Trace, at_other_lengths, find_slots
from optim_rules._program.graph import Values
from optim_rules._step.listed_rows import Results, step_elements
from optim_rules._step.update import FrontEnd
from optim_rules._tree.checks import check_shape, leaves_like
from optim_rules._tree.nodes import instances, shape_of
from optim_rules._tree.paths import Tree

_DEFERS = "it holds gradients back for a later step, which may not list the same rows"


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an elementwise Optax transformation on the listed rows of each sparse leaf.

    Other rows keep their parameters and slots. Dense leaves, and the state, are those of `tx`.
    A transformation that is not elementwise raises when it first meets a sparse leaf.

    Examples:
        >>> tx, table = lazy(optax.lion(0.5, weight_decay=0.0)), jnp.zeros(3)
        >>> g = RowSparse.from_rows([2], [7.0], 3)
        >>> tx.update(g, tx.init(table), table)[0].todense().tolist()
        [0.0, 0.0, -0.5]
    """
    if isinstance(tx, optax.MultiSteps):
        raise _refusal(_DEFERS)
    return LazyUpdate(tx).transformation()


class OptaxUpdate(FrontEnd):
    """The front end for any transformation. Its `plan` raises `NotByRow` if there is none."""

    def __init__(self, tx: optax.GradientTransformation) -> None:
        self.tx = optax.with_extra_args_support(tx)
        # By the shapes of a call, once it has passed the slow checks.
        self._slots: dict[Hashable, SlotPaths] = {}

    def init(self, params: Tree) -> Tree:
        return self.tx.init(params)

    def prepare(self, call: Call) -> Call:
        if call.params is not None:
            leaves_like(call.gradients, "the gradients", call.params, "the parameters")
            for path, table in call.tables.items():
                param = call.leaves[Key("param", path)]
                check_shape(path, "gradient", table, "parameter", shape_of(param))
        return call

    def plan(self, call: Call) -> Plan:
        kinds = "gradient", "state"
        shapes = ((key, shape_of(x)) for key, x in call.leaves.items() if key.kind in kinds)
        slots = self._slots.get(kind := (*shapes, *call.tables)) or find_slots(self.tx, call)
        plan = from_optax(trace := Trace(self.tx, call, slots, {}), call, slots)
        if kind not in self._slots:
            with at_other_lengths():
                lengths = {path: table.shape[0] + 1 for path, table in call.tables.items()}
                longer = Trace(self.tx, call, slots, lengths) if lengths else trace
            if longer.arithmetic() != trace.arithmetic():
                raise NotByRow(BY_LENGTH)
            self._slots[kind] = slots
        return plan

    def finish(self, plan: Plan, call: Call, known: Values, results: Results) -> tuple[Tree, Tree]:
        assert plan.trace is not None
        if plan.gate is None and any(x.may_overflow for x in call.tables.values()):
            warnings.warn(
                "This transformation sums a float16 gradient's duplicates in float16, and an "
                "optax.apply_if_finite around it cannot see such a sum overflow. Put that inside "
                "sparse.lazy or sparse.exact, or leave sum_duplicates=True.",
                stacklevel=2,
            )
        return plan.trace.finish(known, results | step_elements(plan, call, known))


class LazyUpdate(OptaxUpdate):
    """Also refuses what would be wrong if absent rows stood still."""

    def run(self, call: Call) -> tuple[Tree, Tree]:
        if not call.tables:
            return self.tx.update(call.gradients, call.state, call.params, **call.extra)
        return super().run(call)

    def plan(self, call: Call) -> Plan:
        try:
            if instances(optax.MultiStepsState | optax.ApplyEvery, call.state):
                raise NotByRow(_DEFERS)
            plan = super().plan(call)
        except NotByRow as reason:
            raise _refusal(str(reason)) from None
        # A custom derivative has its shapes built in, so to keep it takes a trace on one row.
        is_plain = not (plan.totals or call.current) and all(
            x.axes == 1 for x in call.tables.values()
        )
        if plan.trace and is_plain and any(node.op == "custom" for node in plan.trace.nodes):
            slots = {path: x for group in plan.groups for path, x in group.leaves.items()}
            short = Trace(self.tx, call, slots, dict.fromkeys(slots, 1))
            if short.arithmetic() == plan.trace.arithmetic():
                return from_optax(short, call, slots)
        return plan


def _refusal(reason: str) -> ValueError:
    return Refusal.of(
        reason,
        "sparse.lazy cannot run this transformation on the listed rows only: {}. Accumulate "
        "with sparse.accumulate or the Trainer's microbatches, or give the tables another "
        "rule with optax.partition.",
    )
