"""Running a stock Optax optimizer on the listed rows only."""

import dataclasses
from collections.abc import Hashable

import jax
import numpy as np
import optax

from optim_rules._plan.call import Call, Key, NotByRow, Refusal
from optim_rules._plan.from_optax import from_optax
from optim_rules._plan.plan import LeafGroup, Plan
from optim_rules._plan.trace import BY_LENGTH, SlotPaths, Trace, at_other_lengths, find_slots
from optim_rules._program.graph import Values, ordered
from optim_rules._rows.row_sparse import RowSparse, with_values
from optim_rules._rules.rule import IN_TURN, Duplicates
from optim_rules._step.listed_rows import Results, step_elements
from optim_rules._step.update import FrontEnd
from optim_rules._tree.checks import check_shape, leaves_like
from optim_rules._tree.nodes import instances, shape_of
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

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
        return plan.trace.finish(known, results | step_elements(plan, call, known))


class LazyUpdate(OptaxUpdate):
    """Also refuses what would be wrong if absent rows stood still."""

    def run(self, call: Call) -> tuple[Tree, Tree]:
        if not call.tables:
            return self.tx.update(call.gradients, call.state, call.params, **call.extra)
        narrow = [path for path, table in call.tables.items() if table.may_overflow]
        if not narrow or instances(optax.ApplyIfFiniteState, call.state):
            return super().run(call)
        # An `apply_if_finite` on the outside has seen only the entries, so their sum must be wide.
        widened = _cast_rows(call.gradients, narrow, np.float32)
        with jax.numpy_dtype_promotion("standard"):
            updates, state = super().run(dataclasses.replace(call, gradients=widened))
        return _cast_rows(updates, narrow, np.float16), optax.tree.cast_like(state, call.state)

    def plan(self, call: Call) -> Plan:
        try:
            if instances(optax.MultiStepsState | optax.ApplyEvery, call.state):
                raise NotByRow(_DEFERS)
            plan = super().plan(call)
        except NotByRow as reason:
            raise _refusal(str(reason)) from None
        groups = tuple(_with_duplicates(group, call) for group in plan.groups)
        return dataclasses.replace(plan, groups=groups)


def _with_duplicates(group: LeafGroup, call: Call) -> LeafGroup:
    """A rule that takes duplicates in turn does so inside a wrapper too."""
    names = (node.params.get("name") for node in ordered(group.step.outputs))
    if all(call.tables[path].summed for path in group.leaves) or IN_TURN not in names:
        return group
    return dataclasses.replace(group, duplicates=Duplicates.IN_TURN)


def _cast_rows(tree: Tree, paths: list[LeafPath], dtype: type) -> Tree:
    leaves = by_path(tree)
    sparse = (path for path in paths if isinstance(leaves[path], RowSparse))
    cast = {k: with_values(leaves[k], leaves[k].values.astype(dtype)) for k in sparse}
    return replace_by_path(tree, cast)


def _refusal(reason: str) -> ValueError:
    return Refusal.of(
        reason,
        "sparse.lazy cannot run this transformation on the listed rows only: {}. Accumulate "
        "with sparse.accumulate or the Trainer's microbatches, or give the tables another "
        "rule with optax.partition.",
    )
