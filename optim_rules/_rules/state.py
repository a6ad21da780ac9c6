"""A rule's state: making it, and checking that the arguments of `update` agree with it."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from optim_rules._rules.hyperparameters import value_at
from optim_rules._rules.masks import row_flags
from optim_rules._rules.primitive import ROW_MASK, STEP, Slot
from optim_rules._rules.row import working_dtype
from optim_rules._rules.rule import Rule
from optim_rules._state import RuleState, filled, refuse_stale
from optim_rules._tree.checks import check_shape, leaves_like, mismatch
from optim_rules._tree.nodes import Shape, instances, shape_of, unboxed
from optim_rules._tree.paths import LeafPath, Tree, by_path, flatten


def init_state(rule: Rule, params: Tree) -> RuleState:
    for path, param in by_path(params).items():
        _check_inexact(path, "parameter", param)
    count = jnp.zeros((), jnp.int32)

    def new_slot(slot: Slot, param: jax.Array) -> jax.Array:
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

        def first(param: jax.Array, initial: float = number.initial) -> jax.Array:
            return jnp.full((), initial, jnp.finfo(working_dtype(jnp.result_type(param))).dtype)

        slots[rule.stored_name(name)] = jax.tree.map(first, unboxed(params))
    if rule.naming.steps:
        slots[STEP] = jax.tree.map(lambda _: jnp.zeros((), jnp.int32), unboxed(params))
    flags = row_flags(rule, params)
    if flags is not None:
        slots[ROW_MASK] = flags
    return RuleState(count, {rule.name: slots})


def check_arguments(rule: Rule, gradients: Tree, state: Tree, params: Tree) -> None:
    if instances(RuleState, gradients):
        raise TypeError("update takes (grads, state, params), but its first argument is a state.")
    stored = _stored_slots(rule, state)
    paths, leaves, _ = flatten(gradients)
    columns = {}
    for name in (*rule.slots, *rule.running, *sorted(stored.keys() & {ROW_MASK, STEP})):
        slot_paths, columns[name], _ = flatten(tree := stored[rule.stored_name(name)])
        if slot_paths != paths:
            raise mismatch(gradients, "the gradients", tree, "the state")
    if params is not None:
        param_leaves = leaves_like(gradients, "the gradients", params, "the parameters")
    elif any(primitive.reads_param for primitive in rule.primitives):
        raise ValueError(f"{rule.name} has weight decay: call update(grads, state, params).")
    for i, (path, gradient) in enumerate(zip(paths, leaves)):
        if gradient is not None:
            _check_inexact(path, "gradient", gradient)
            if params is not None and param_leaves[i] is not None:
                check_shape(path, "gradient", gradient, "parameter", shape_of(param_leaves[i]))
            _check_slots(rule, path, shape_of(gradient), {k: x[i] for k, x in columns.items()})
    if ROW_MASK not in columns and params is not None and row_flags(rule, params) is not None:
        raise ValueError("The mask has flags for single rows, so the state must be from its init.")


def _stored_slots(rule: Rule, state: Tree) -> Mapping[str, Tree]:
    if not isinstance(state, RuleState):
        refuse_stale(state)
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


def _describe(state: Tree) -> str:
    if isinstance(state, RuleState):
        return ", ".join(f"{name} with slots {sorted(s)}" for name, s in state.slots.items())
    if type(state) is tuple:
        return f"a chain's state ({', '.join(map(_describe, state))})"
    return type(state).__name__


def _check_slots(rule: Rule, path: LeafPath, shape: Shape, slots: Mapping[str, object]) -> None:
    for name, slot in slots.items():
        label = f"state's slot {rule.stored_name(name)!r}"
        if slot is None and name != ROW_MASK:
            raise ValueError(f"At {path!r}, there is a gradient, but the {label} is None.")
        if slot is not None:
            own = rule.slots[name].shape(shape) if name in rule.slots else shape[: name == ROW_MASK]
            check_shape(path, label, slot, "gradient", own)


def _check_inexact(path: LeafPath, name: str, leaf: object) -> None:
    dtype = getattr(leaf, "dtype", None)
    is_inexact = dtype is not None and jnp.issubdtype(dtype, jnp.inexact)
    if is_inexact or isinstance(leaf, float | complex):
        return
    raise TypeError(
        f"At {path!r}, the {name} is {type(leaf).__name__ if dtype is None else dtype}, but only "
        "floating-point and complex leaves can be trained. Replace it with None, or leave it out "
        "with optax.masked."
    )
