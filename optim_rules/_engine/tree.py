"""One of our rules on a whole tree, with the checks that the trees agree."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules._core.arguments import value_at
from optim_rules._core.primitive import ROW_MASK, STEP, Slot
from optim_rules._core.row import working_dtype
from optim_rules._core.rule import Rule, Slots, advance_running
from optim_rules._engine.leaves import Leaves
from optim_rules._engine.masks import row_flags, stages_by_leaf
from optim_rules._engine.stepper import Stepper, Update
from optim_rules._rows.row_sparse import RowSparse
from optim_rules._state import RuleState, filled, find_states
from optim_rules._tree.paths import (
    Tree,
    check_shape,
    flatten,
    is_leaf,
    leaves_like,
    mismatch,
    shape_of,
    unboxed,
)


@dataclasses.dataclass(frozen=True, eq=False)
class RuleUpdate(Update):
    rule: Rule

    def run(
        self, gradients: Tree, state: Tree, params: Tree, extra: Mapping[str, Any], stepper: Stepper
    ) -> tuple[Tree, RuleState]:
        return _update_tree(self.rule, gradients, state, params, stepper)


def init_tree(rule: Rule, params: Tree) -> RuleState:
    for path, param in zip(*flatten(params)[:2]):
        if param is not None:
            _check_inexact(path, "parameter", param)
    count = jnp.zeros((), jnp.int32)

    def new_slot(slot: Slot, param: Any) -> jax.Array:
        dtype = working_dtype(jnp.result_type(param))
        if slot.dtype is not None:
            dtype = jnp.result_type(slot.dtype)
        elif slot.real and not rule.reading.complex_as_pairs:
            dtype = jnp.finfo(dtype).dtype
        initial = value_at(slot.initial, count)
        if rule.reading.complex_as_pairs and dtype.kind == "c":
            initial = jnp.asarray(initial, dtype) * (1 + 1j)
        return filled(param, initial, dtype, axes=1 if slot.per_row else None)

    slots = dict.fromkeys(rule.naming.inert)
    for name, slot in rule.slots.items():
        like = unboxed(params) if slot.per_row else params
        slots[rule.stored_name(name)] = jax.tree.map(functools.partial(new_slot, slot), like)
    for name, number in rule.running.items():

        def first(param: Any, initial: float = number.initial) -> jax.Array:
            return jnp.full((), initial, jnp.finfo(working_dtype(jnp.result_type(param))).dtype)

        slots[rule.stored_name(name)] = jax.tree.map(first, unboxed(params))
    if rule.naming.steps:
        slots[STEP] = jax.tree.map(lambda _: jnp.zeros((), jnp.int32), unboxed(params))
    if (flags := row_flags(rule, params)) is not None:
        slots[ROW_MASK] = flags
    return RuleState(count, {rule.name: slots})


@jax.numpy_dtype_promotion("standard")  # Real slots and rates meet complex gradients on purpose.
def _update_tree(
    rule: Rule, updates: Tree, state: RuleState, params: Tree, stepper: Stepper
) -> tuple[Tree, RuleState]:
    stored = _stored_slots(rule, updates, state)
    paths, gradients, structure = flatten(updates)
    columns, slot_structures = {}, {}
    for name in (*rule.slots, *rule.running, *sorted(stored.keys() & {ROW_MASK, STEP})):
        tree = stored[rule.stored_name(name)]
        slot_paths, columns[name], slot_structures[name] = flatten(tree)
        if slot_paths != paths:
            raise mismatch(updates, "the gradients", tree, "the state")
    if params is not None:
        param_leaves = leaves_like(updates, "the gradients", params, "the parameters")
    elif any(primitive.reads_param for primitive in rule.primitives):
        raise ValueError(f"{rule.name} has weight decay: call update(grads, state, params).")
    else:
        param_leaves = [None] * len(paths)

    active = [i for i, gradient in enumerate(gradients) if gradient is not None]
    for i in active:
        _check_leaf(
            rule, paths[i], gradients[i], {k: x[i] for k, x in columns.items()}, param_leaves[i]
        )
    gradients = [g if is_leaf(g) else jnp.asarray(g) for g in gradients]
    if rule.reading.clip:
        gradients = rule.reading.clip(gradients, state.count)
    stages = stages_by_leaf(rule, params, len(paths), state.count)
    if ROW_MASK not in columns and params is not None and row_flags(rule, params) is not None:
        raise ValueError(
            "The mask has flags for single rows, so the state must come from its init."
        )
    shared = Leaves(rule, state.count, stepper)
    for i, gradient in enumerate(gradients):
        slots = {name: column[i] for name, column in columns.items() if column[i] is not None}
        if gradient is None:
            if slots and STEP not in slots and rule.reading.none_is_no_step:
                shared.warn_of_shared_count(paths[i], stages[i])
            continue
        count, numbers = slots.pop(STEP, state.count), {k: slots.pop(k) for k in rule.running}
        own_stages, numbers = advance_running(stages[i], count, numbers)
        leaves = shared if count is state.count else Leaves(rule, count, stepper)
        gradients[i], slots = leaves.step(paths[i], own_stages, gradient, param_leaves[i], slots)
        counted = {STEP: optax.safe_increment(count)} if STEP in columns else {}
        for name, slot in (slots | numbers | counted).items():
            columns[name][i] = slot

    new = {
        rule.stored_name(name): slot_structures[name].unflatten(c) for name, c in columns.items()
    }
    new_state = RuleState(optax.safe_increment(state.count), {rule.name: {**stored, **new}})
    return structure.unflatten(gradients), new_state


def _stored_slots(rule: Rule, updates: Tree, state: Any) -> Mapping[str, Tree]:
    if find_states(updates):
        raise TypeError("update takes (grads, state, params), but its first argument is a state.")
    if not isinstance(state, RuleState):
        raise TypeError(
            f"{rule.name} needs the state that its own init returned, but got "
            f"{_describe(state)}. To restore a saved state, give init's result as the target."
        )
    expected = {*map(rule.stored_name, (*rule.slots, *rule.running)), *rule.naming.inert}
    expected |= {STEP} if rule.naming.steps else set()
    stored = state.slots.get(rule.name)
    if stored is None or not expected <= set(stored) <= expected | {ROW_MASK, STEP}:
        raise ValueError(
            f"The state is from another optimizer: it is {_describe(state)}, but this is "
            f"{rule.name} with slots {sorted(expected)}."
        )
    return stored


def _describe(state: Any) -> str:
    if isinstance(state, RuleState):
        return ", ".join(f"{name} with slots {sorted(s)}" for name, s in state.slots.items())
    if type(state) is tuple:
        return f"a chain's state ({', '.join(map(_describe, state))})"
    return type(state).__name__


def _check_leaf(rule: Rule, path: str, gradient: Any, slots: Slots, param: Any) -> None:
    _check_inexact(path, "gradient", gradient)
    if param is not None:
        check_shape(path, "gradient", gradient, "parameter", shape_of(param))
    for name, slot in slots.items():
        label = f"state's slot {rule.stored_name(name)!r}"
        if slot is None and name != ROW_MASK:
            raise ValueError(f"At {path!r}, there is a gradient, but the {label} is None.")
        shape = shape_of(gradient)
        shape = rule.slots[name].shape(shape) if name in rule.slots else shape[: name == ROW_MASK]
        if slot is not None:
            check_shape(path, label, slot, "gradient", shape)


def _check_inexact(path: str, name: str, leaf: Any) -> None:
    has_dtype = isinstance(
        leaf, RowSparse | jax.ShapeDtypeStruct | jax.Array | np.ndarray | np.generic
    )
    if isinstance(leaf, float | complex) or (has_dtype and jnp.issubdtype(leaf.dtype, jnp.inexact)):
        return
    raise TypeError(
        f"At {path!r}, the {name} is {leaf.dtype if has_dtype else type(leaf).__name__}, but only "
        "floating-point and complex leaves can be trained. Replace it with None, or leave it out "
        "with optax.masked."
    )
