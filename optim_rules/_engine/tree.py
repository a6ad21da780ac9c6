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
from optim_rules._core.primitive import Slot
from optim_rules._core.row import working_dtype
from optim_rules._core.rule import Rule, Slots, Stages, stages_at
from optim_rules._engine.leaves import Leaves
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
    return RuleState(count, {rule.name: slots})


@jax.numpy_dtype_promotion("standard")  # Real slots and rates meet complex gradients on purpose.
def _update_tree(
    rule: Rule, updates: Tree, state: RuleState, params: Tree, stepper: Stepper
) -> tuple[Tree, RuleState]:
    stored = _stored_slots(rule, updates, state)
    paths, gradients, structure = flatten(updates)
    columns, slot_structures = {}, {}
    for name in rule.slots:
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
        slots = {name: column[i] for name, column in columns.items()}
        _check_leaf(rule, paths[i], gradients[i], slots, param_leaves[i])
    gradients = [g if is_leaf(g) else jnp.asarray(g) for g in gradients]
    if rule.reading.clip:
        gradients = rule.reading.clip(gradients, state.count)
    stages = stages_by_leaf(rule, params, len(paths), state.count)
    leaves = Leaves(rule, state.count, stepper)
    for i in active:
        slots = {name: column[i] for name, column in columns.items()}
        gradients[i], slots = leaves.step(paths[i], stages[i], gradients[i], param_leaves[i], slots)
        for name, slot in slots.items():
            columns[name][i] = slot

    new = {
        rule.stored_name(name): slot_structures[name].unflatten(c) for name, c in columns.items()
    }
    new_state = RuleState(optax.safe_increment(state.count), {rule.name: {**stored, **new}})
    return structure.unflatten(gradients), new_state


def stages_by_leaf(rule: Rule, params: Tree, size: int, count: jax.Array) -> list[Stages]:
    """For each leaf, the primitives that its masks leave on, with this step's values."""
    stages = stages_at(rule.primitives, count)
    applies = {}
    for primitive, mask in ((p, p.mask) for p in rule.primitives if p.mask is not None):
        # A tree of booleans can itself be callable, as an Equinox module is.
        is_tree = all(isinstance(leaf, bool | np.bool_) for leaf in jax.tree.leaves(mask))
        applies[primitive] = jax.tree.leaves(
            jax.tree.map(
                lambda on, subtree: [bool(on)] * len(jax.tree.leaves(subtree, is_leaf)),
                mask if is_tree else mask(params),
                params,
                is_leaf=is_leaf,
            )
        )
    return [
        tuple(s for s in stages if s.primitive not in applies or applies[s.primitive][i])
        for i in range(size)
    ]


def _stored_slots(rule: Rule, updates: Tree, state: Any) -> Mapping[str, Tree]:
    if find_states(updates):
        raise TypeError("update takes (grads, state, params), but its first argument is a state.")
    if not isinstance(state, RuleState):
        raise TypeError(
            f"{rule.name} needs the state that its own init returned, but got "
            f"{_describe(state)}. To restore a saved state, give init's result as the target."
        )
    expected = {*map(rule.stored_name, rule.slots), *rule.naming.inert}
    stored = state.slots.get(rule.name)
    if stored is None or set(stored) != expected:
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
        if slot is None:
            raise ValueError(f"At {path!r}, there is a gradient, but the {label} is None.")
        check_shape(path, label, slot, "gradient", rule.slots[name].shape(shape_of(gradient)))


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
