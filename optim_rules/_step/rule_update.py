"""The `update` of one of our rules, on dense and on sparse gradients."""

import functools
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_rules._backends.movement import keep_rows
from optim_rules._jax import is_static
from optim_rules._program.graph import Graph, ordered
from optim_rules._rows.row_sparse import RowSparse, listing_of, with_values
from optim_rules._rules.masks import primitives_by_leaf
from optim_rules._rules.numerics import wide_square
from optim_rules._rules.primitive import ROW_MASK, STEP
from optim_rules._rules.rule import Duplicates, Naming, Primitives, Rule, Slots
from optim_rules._rules.state import check_arguments
from optim_rules._state import RuleState
from optim_rules._step.listed_rows import may_overflow
from optim_rules._step.rule_kernels import Leaf, step_by_kernels
from optim_rules._step.update import Update
from optim_rules._tree.paths import LeafPath, Tree, flatten, is_leaf

# The optimizers that have warned of their cost.
_warned: weakref.WeakSet[Naming] = weakref.WeakSet()


class RuleUpdate(Update):
    rule: Rule

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    @jax.numpy_dtype_promotion("standard")  # Real slots and rates meet complex gradients.
    def run(
        self, gradients: Tree, state: Tree, params: Tree, extra: Mapping[str, object], fused: bool
    ) -> tuple[Tree, Tree]:
        rule = self.rule
        check_arguments(rule, gradients, state, params)
        paths, updates, structure = flatten(gradients)
        updates = [g if is_leaf(g) else jnp.asarray(g) for g in updates]
        if rule.reading.clip:
            updates = rule.reading.clip(updates, state.count)
        stored = state.slots[rule.name]
        trees = {x: stored.get(rule.stored_name(x)) for x in (*rule.slots, *rule.numbers, ROW_MASK)}
        columns = {name: flatten(x)[1] for name, x in trees.items() if x is not None}
        own = [None] * len(paths) if params is None else flatten(params)[1]
        leaves = []
        for i, primitives in enumerate(primitives_by_leaf(rule, params, len(paths))):
            slots = {name: x[i] for name, x in columns.items() if x[i] is not None}
            leaves.append(Leaf(primitives, updates[i], own[i], slots))

        stepped: dict[int, tuple[Tree, Slots]] = step_by_kernels(rule, state.count, leaves, fused)
        jitted = jax.jit(rule.step, static_argnums=0, inline=True)  # Equal leaves share a trace.
        for i, (primitives, gradient, param, slots) in enumerate(leaves):
            if gradient is None:
                self._check_own_count(paths[i], primitives, slots)
                continue
            if i not in stepped:
                step = jitted if isinstance(gradient, jax.core.Tracer) else rule.step
                if isinstance(gradient, RowSparse):
                    self._warn_of_cost(paths[i], gradient)
                    step = functools.partial(_on_all_rows, rule)
                stepped[i] = step(primitives, state.count, gradient, param, slots)
            updates[i], new = stepped[i]
            for name, x in (new | rule.numbers_after(primitives, state.count, slots)).items():
                columns[name][i] = x
        new = {rule.stored_name(k): flatten(trees[k])[2].unflatten(x) for k, x in columns.items()}
        later = RuleState(optax.safe_increment(state.count), {rule.name: stored | new})
        return structure.unflatten(updates), later

    def _warn_of_cost(self, path: LeafPath, gradient: RowSparse) -> None:
        entries = gradient.values.shape[0]
        rows = listing_of(gradient).num_rows
        if self.rule.naming not in _warned and (not is_static(entries) or entries < rows):
            _warned.add(self.rule.naming)
            warnings.warn(
                f"A step of {self.rule.name} costs all {rows:,} rows of {path or 'the table'!r}: "
                "as in its framework, absent rows keep moving. A dense step under sparse.jit "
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
    primitives: Primitives,
    count: jax.Array,
    gradient: RowSparse,
    param: jax.Array | None,
    slots: Slots,
) -> tuple[jax.Array, Slots]:
    """Spreads the gradient over the table, for a framework whose sparse step is dense."""
    like: Any = next((slots[name] for name in rule.slots), param)
    moves = rule.reading.absent_rows_move
    values = gradient.values
    squares = None

    def spread(values: jax.Array) -> jax.Array:
        return jnp.zeros_like(like, values.dtype) + with_values(gradient, values)

    if not listing_of(gradient).summed and rule.reading.duplicates is Duplicates.SQUARED_FIRST:
        squares = spread(wide_square(values))
    summed = spread(values.astype(jnp.float32) if may_overflow(gradient) else values)
    update, new = rule.step(primitives, count, summed, param, slots, squares)
    if may_overflow(gradient):
        update = update.astype((values if param is None else param).dtype)
    if moves is True:
        return update, new
    moves |= spread(jnp.ones_like(values)) != 0
    return keep_rows(moves, update), {k: jnp.where(moves, new[k], slots[k]) for k in new}
