"""The `update` of one of our rules: its tables by the plan, and its other leaves one by one."""

import dataclasses
import functools
import warnings
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_rules._backends.movement import keep_rows
from optim_rules._jax import is_static
from optim_rules._plan.call import Call, Key, SparseType, of_kind
from optim_rules._plan.from_rule import COUNT, from_rule, slot_keys
from optim_rules._plan.plan import Plan
from optim_rules._program.graph import Graph, Values, ordered
from optim_rules._rows.row_sparse import RowSparse, listing_of, with_values
from optim_rules._rules.masks import primitives_by_leaf
from optim_rules._rules.numerics import wide_square
from optim_rules._rules.primitive import STEP
from optim_rules._rules.rule import Duplicates, Naming, Primitives, Rule, Slots
from optim_rules._rules.state import check_arguments, init_state
from optim_rules._state import RuleState
from optim_rules._step.listed_rows import Results, step_elements
from optim_rules._step.update import FrontEnd
from optim_rules._tree.paths import LeafPath, Tree, is_leaf

# The optimizers that have warned of their cost.
_warned: weakref.WeakSet[Naming] = weakref.WeakSet()


class RuleUpdate(FrontEnd):
    rule: Rule

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def init(self, params: Tree) -> RuleState:
        return init_state(self.rule, params)

    @jax.numpy_dtype_promotion("standard")
    def run(self, call: Call) -> tuple[Tree, Tree]:
        return super().run(call)

    @jax.numpy_dtype_promotion("standard")
    def prepare(self, call: Call) -> Call:
        check_arguments(self.rule, call.gradients, call.state, call.params)
        leaves, structure = jax.tree.flatten(call.gradients, is_leaf)
        leaves = [g if is_leaf(g) else jnp.asarray(g) for g in leaves]
        if self.rule.reading.clip:
            leaves = self.rule.reading.clip(leaves, call.state.count)
        return dataclasses.replace(call, gradients=jax.tree.unflatten(structure, leaves))

    def plan(self, call: Call) -> Plan:
        return from_rule(self.rule, call)

    @jax.numpy_dtype_promotion("standard")  # Real slots and rates meet complex gradients.
    def finish(self, plan: Plan, call: Call, known: Values, results: Results) -> tuple[Tree, Tree]:
        rule, count, gradients = self.rule, call.state.count, of_kind("gradient", call.leaves)
        results = results | step_elements(plan, call, known) | {COUNT: optax.safe_increment(count)}
        jitted = jax.jit(rule.step, static_argnums=0)  # Leaves of one type share a trace.
        enabled = primitives_by_leaf(rule, call.params, len(gradients))
        for (path, gradient), primitives in zip(gradients.items(), enabled):
            keys, key = slot_keys(rule, call, path), Key("gradient", path)
            slots = {name: call.leaves[x] for name, x in keys.items()}
            if gradient is None:
                self._check_own_count(path, primitives, slots)
                continue
            new = rule.numbers_after(primitives, count, slots)
            if key not in results:
                step = jitted if isinstance(gradient, jax.core.Tracer) else rule.step
                if isinstance(gradient, RowSparse):
                    self._warn_of_cost(path, gradient)
                    step = functools.partial(_on_all_rows, rule, call.tables[path])
                param = call.leaves[Key("param", path)]
                results[key], stepped = step(primitives, count, gradient, param, slots)
                new |= stepped
            results |= {keys[name]: x for name, x in new.items()}
        return call.trees(results)

    def _warn_of_cost(self, path: LeafPath, gradient: RowSparse) -> None:
        entries, rows = gradient.values.shape[0], listing_of(gradient).num_rows
        if self.rule.naming not in _warned and (not is_static(entries) or entries < rows):
            _warned.add(self.rule.naming)
            warnings.warn(
                f"A step of {self.rule.name} costs all {rows:,} rows of {path or 'the table'!r}: "
                "as in its framework, absent rows keep moving. sparse.Trainer or sparse.exact "
                "gives the same result at the cost of the rows read.",
                stacklevel=2,
            )

    def _check_own_count(self, path: LeafPath, primitives: Primitives, slots: Slots) -> None:
        """Refuses a leaf with no gradient, if its own step count would enter its arithmetic."""
        if not slots or STEP in slots or not self.rule.reading.none_is_no_step:
            return
        row = jax.ShapeDtypeStruct((1,), jnp.float32)

        def step(own: jax.Array, row: jax.Array) -> Tree:
            named = dict.fromkeys(self.rule.slots, row) | dict.fromkeys(self.rule.running, row[0])
            return self.rule.step(primitives, jnp.int32(0), row, row, named | {STEP: own})

        graph = Graph(jax.make_jaxpr(step)(jnp.int32(0), row))
        if graph.inputs[0] in ordered(graph.outputs):
            raise ValueError(
                f"The gradient at {path!r} is None. PyTorch would not advance its step count, but "
                f"{self.rule.name} has one for all parameters, so its later steps would differ. "
                "Wrap it in optim_rules.count_per_parameter, which counts as PyTorch does."
            )


def _on_all_rows(
    rule: Rule,
    table: SparseType,
    primitives: Primitives,
    count: jax.Array,
    gradient: RowSparse,
    param: jax.Array | None,
    slots: Slots,
) -> tuple[jax.Array, Slots]:
    """Spreads the gradient over the table, for a framework whose sparse step is dense."""
    like: Any = next((slots[name] for name in rule.slots), param)
    moves, values, squares = rule.reading.absent_rows_move, gradient.values, None

    def spread(values: jax.Array) -> jax.Array:
        return jnp.zeros_like(like, values.dtype) + with_values(gradient, values)

    if not table.summed and rule.reading.duplicates is Duplicates.SQUARED_FIRST:
        squares = spread(wide_square(values))
    summed = spread(values.astype(jnp.float32) if table.may_overflow else values)
    update, new = rule.step(primitives, count, summed, param, slots, squares)
    if table.may_overflow:
        update = update.astype((values if param is None else param).dtype)
    if moves is True:
        return update, new
    moves |= spread(jnp.ones_like(values)) != 0
    return keep_rows(moves, update), {k: jnp.where(moves, new[k], slots[k]) for k in new}
