"""Exact mode's plans, made from types alone, since `init`, lookups and a flush have no gradient."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules._catch_up.choice import CatchUp
from optim_rules._catch_up.replay import recorded_scalars
from optim_rules._plan.call import Call, NotByRow, Refusal, SparseType
from optim_rules._plan.plan import LeafGroup, Plan
from optim_rules._plan.trace import Trace
from optim_rules._step.lazy import OptaxUpdate
from optim_rules._step.ledger import Arrays, Ledger
from optim_rules._step.update import FrontEnd
from optim_rules._tree.checks import check_shape
from optim_rules._tree.nodes import has_type, instances, unboxed
from optim_rules._tree.paths import LeafPath, Static, Tree, by_path, flatten, replace_by_path

T = TypeVar("T")


class ExactPlanner:
    """Keeps a plan for each type of parameters, and a catch-up for each idle step."""

    def __init__(self, front_end: FrontEnd) -> None:
        self.front_end = front_end
        self._plans: dict[Hashable, tuple[Plan, set[LeafPath]]] = {}
        self._catch_ups: dict[Hashable, CatchUp] = {}

    def first_plan(self, params: Tree, tables: Arrays, step: FrontEnd) -> Plan:
        """A stacked table, (field, id, ...), goes by field and id if every table's `step` can."""
        axes = {k: 2 if x.ndim > 2 and x.shape[0] < x.shape[1] else 1 for k, x in tables.items()}
        plans = [self._planned(params, axes)[0]]
        if step is not self.front_end and 2 in axes.values():
            plans += [ExactPlanner(OptaxUpdate(step.transformation()))._planned(params, axes)[0]]
        if all(x.axes == axes[path] for plan in plans for x in plan.groups for path in x.leaves):
            return plans[0]
        return self._planned(params, dict.fromkeys(axes, 1))[0]

    def plan(self, params: Tree, state: Tree) -> Plan:
        """The plan that goes with a state. `params` may have more leaves than it has seen."""
        ledger, masked = Ledger.of(state), unboxed(state.stamps)
        if instances(optax.MaskedNode, masked):  # A wrapper has hidden some leaves.
            params = jax.tree.map(_unless_masked, masked, params, is_leaf=_is_absent)
        arrays, rule = by_path(params), self.front_end.rule
        if missing := [path for path in ledger.stamps if path not in arrays]:
            raise ValueError(f"The state has the tables {missing}, the parameters {[*arrays]}.")
        if rule and rule.name not in getattr(ledger.inner, "slots", ()):
            raise ValueError(f"The state is from another optimizer than {rule.name}.")
        plan, names = self._planned(params, {path: x.ndim for path, x in ledger.stamps.items()})
        if plan.groups and names != by_path(ledger.inner).keys():
            raise ValueError(
                "The state is from another optimizer, or from other parameters. One with a step "
                "count for each parameter needs count_per_parameter inside sparse.exact."
            )
        for path, stamps in ledger.stamps.items():
            expected = arrays[path].shape[: plan.group_of(path).axes]
            check_shape(path, "stamp array", stamps, "parameter", expected)
        return plan

    def _planned(self, params: Tree, axes: Mapping[LeafPath, int]) -> tuple[Plan, set[LeafPath]]:
        """The plan, and the paths of the state's leaves."""
        _, leaves, structure = flatten(params)
        types = tuple(map(_type_if_trained, leaves))
        context = jax.sharding.get_abstract_mesh(), jax.dtypes.canonicalize_dtype(float)
        key = structure, types, tuple(axes.items()), context

        if key not in self._plans:
            with explained():
                plan, names = plan_from_types(self.front_end, params, axes, {})
                groups = tuple(self._with_catch_up(group, context) for group in plan.groups)
            self._plans[key] = dataclasses.replace(plan, groups=groups), names
        return self._plans[key]

    def _with_catch_up(self, group: LeafGroup, context: Hashable) -> LeafGroup:
        """Groups that share a catch-up share its traces and kernels."""
        if any(node.size != 1 for node in recorded_scalars(group.idle)):
            raise NotByRow("it scales a table's columns by an array that changes from step to step")
        key = group.idle.structure, context
        if key not in self._catch_ups or group.idle.is_traced:
            self._catch_ups[key] = CatchUp(group.idle)
        return dataclasses.replace(group, catch_up=self._catch_ups[key])


def plan_from_types(
    front_end: FrontEnd,
    params: Tree,
    axes: Mapping[LeafPath, int],
    extra: Mapping[str, Tree],
    summed: bool = True,
) -> tuple[Plan, set[LeafPath]]:
    """The lazy plan for tables whose rows have these numbers of axes, and the state's paths."""
    if not axes:
        return Plan((), {}, {}), set()

    def make(params: Tree, extra: Tree) -> Static:
        arrays, state = by_path(params), front_end.init(params)
        tables = {
            k: SparseType(arrays[k].shape, arrays[k].dtype, n, summed) for k, n in axes.items()
        }
        call = Call(replace_by_path(params, tables), state, params, extra)
        return Static((_with_extra_args(front_end.plan, call), set(by_path(state))))

    return jax.eval_shape(make, jax.tree.map(_type_if_trained, params), extra).value


@jax.numpy_dtype_promotion("standard")
def update_trace(tx: optax.GradientTransformation, params: Tree) -> Trace:
    """A first dense `update`, from types alone."""
    tx = optax.with_extra_args_support(tx)

    def make(params: Tree) -> Static:
        call = Call(params, tx.init(params), params)
        return Static(_with_extra_args(lambda call: Trace(tx, call, {}, {}), call))

    return jax.eval_shape(make, jax.tree.map(_type_if_trained, params)).value


def _with_extra_args(function: Callable[[Call], T], call: Call) -> T:
    """Adds a scalar for each required extra argument, such as `reduce_on_plateau`'s."""
    try:
        return function(call)
    except TypeError as error:
        # A chain hides its stages' signatures, so only Python's own error has their names.
        missing = re.search(r"missing \d+ required keyword-only arguments?: (.*)", str(error))
        names = set(re.findall(r"'(\w+)'", missing[1])) - call.extra.keys() if missing else ()
        if not names:
            raise
    if "value_fn" in names:
        raise NotByRow("it evaluates the loss again, on whole parameters")
    extra = {**call.extra, **dict.fromkeys(names, jnp.zeros(()))}
    try:
        return _with_extra_args(function, dataclasses.replace(call, extra=extra))
    except Refusal:
        raise
    except (IndexError, TypeError, ValueError) as error:
        raise NotByRow(f"its extra arguments {sorted(names)} are not all scalars") from error


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except NotByRow as reason:
        raise Refusal.of(
            reason,
            "Exact mode needs a transformation that treats each row by itself, and this one mixes "
            "rows: {}. Give the tables another rule with optax.partition, or train densely.",
        ) from None


def _is_absent(stamps: object) -> bool:
    return isinstance(stamps, optax.MaskedNode | None)


def _unless_masked(stamps: object, param: Tree) -> Tree:
    return stamps if isinstance(stamps, optax.MaskedNode) else param


def _type_if_trained(x: Tree) -> jax.ShapeDtypeStruct | None:
    if not (has_type(x) or isinstance(x, float)):
        return None
    dtype = jnp.result_type(x)
    return jax.ShapeDtypeStruct(np.shape(x), dtype) if jnp.issubdtype(dtype, jnp.inexact) else None
