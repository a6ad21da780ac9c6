"""A rule as an Optax transformation: whole trees, their checks, and chaining."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules._core.arguments import check_argument, value_at
from optim_rules._core.primitive import Primitive, Slot
from optim_rules._core.row import working_dtype
from optim_rules._core.rule import Rule, Slots, Stages, stages_at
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

P = ParamSpec("P")
# (path, stages, gradient, slots, parameter) to (update, slots).
LeafStep = Callable[[str, Stages, Any, Slots, Any], tuple[Any, Slots]]


class Optimizer(optax.GradientTransformationExtraArgs):
    """An `(init, update)` pair that remembers its rule, for `chain` and `sparse.exact`."""

    rule: Rule


def optimizer(rule: Rule) -> Optimizer:
    def update(
        updates: Tree, state: RuleState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, RuleState]:
        @functools.cache
        def traced_once(stages: Stages) -> Callable[..., Any]:
            return jax.jit(functools.partial(rule.step, stages))

        def step(path: str, stages: Stages, gradient: Any, slots: Slots, param: Any) -> Any:
            # Under jit, dense leaves of one shape share a trace, which shortens compilation.
            if isinstance(gradient, jax.core.Tracer):
                return traced_once(stages)(gradient, slots, param, state.count)
            return rule.step(stages, gradient, slots, param, state.count)

        return update_tree(rule, updates, state, params, step)

    tx = Optimizer(functools.partial(init_tree, rule), update)
    tx.rule = rule
    return tx


def single(primitive: Primitive, mask: Any = None) -> Optimizer:
    return optimizer(Rule((primitive,), masks={} if mask is None else {primitive: mask}))


def chain(*parts: Optimizer | None, **options: Any) -> Optimizer:
    """Joins primitives, skipping None, under one state. `options` are fields of `Rule`."""
    rules = [part.rule for part in parts if part is not None]
    primitives = tuple(primitive for rule in rules for primitive in rule.primitives)
    masks = {primitive: mask for rule in rules for primitive, mask in rule.masks.items()}
    return optimizer(Rule(primitives, masks, **options))


def dialect(name: str) -> Callable[[Callable[P, Optimizer]], Callable[P, Optimizer]]:
    """`factory` for a dialect. Its name is part of the saved state."""
    return functools.partial(factory, prefix=f"{name}.")


def factory(function: Callable[P, Optimizer], prefix: str = "") -> Callable[P, Optimizer]:
    """Checks a factory's arguments against their annotations, and names its rule after it."""
    signature, name = inspect.signature(function), prefix + function.__name__

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Optimizer:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            accepted = ", ".join(signature.parameters)
            raise TypeError(
                f"{name}: {error}. Its arguments are {accepted}. Parameters go to init."
            ) from None
        bound.apply_defaults()
        for key, value in bound.arguments.items():
            bound.arguments[key] = check_argument(key, signature.parameters[key].annotation, value)
        with jax.numpy_dtype_promotion("standard"):
            rule = function(*bound.args, **bound.kwargs).rule
        return optimizer(dataclasses.replace(rule, name=name))

    return checked


def init_tree(rule: Rule, params: Tree) -> RuleState:
    for path, param in zip(*flatten(params)[:2]):
        if param is not None:
            _check_inexact(path, "parameter", param)
    count = jnp.zeros((), jnp.int32)

    def new_slot(slot: Slot, param: Any) -> jax.Array:
        dtype = working_dtype(jnp.result_type(param))
        if slot.dtype is not None:
            dtype = jnp.result_type(slot.dtype)
        elif slot.real and not rule.complex_as_pairs:
            dtype = jnp.finfo(dtype).dtype
        initial = value_at(slot.initial, count)
        if rule.complex_as_pairs and dtype.kind == "c":
            initial = jnp.asarray(initial, dtype) * (1 + 1j)
        return filled(param, initial, dtype, per_row=slot.per_row)

    slots = dict.fromkeys(rule.inert_slots)
    for name, slot in rule.slots.items():
        like = unboxed(params) if slot.per_row else params
        slots[rule.stored_name(name)] = jax.tree.map(functools.partial(new_slot, slot), like)
    return RuleState(count, {rule.name: slots})


@jax.numpy_dtype_promotion("standard")  # Real slots and rates meet complex gradients on purpose.
def update_tree(
    rule: Rule, updates: Tree, state: RuleState, params: Tree, step: LeafStep
) -> tuple[Tree, RuleState]:
    """Checks that the trees agree, and runs `step` on each leaf that has a gradient."""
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
    if rule.clip:
        gradients = rule.clip(gradients, state.count)
    stages = stages_by_leaf(rule, params, len(paths), state.count)
    for i in active:
        slots = {name: column[i] for name, column in columns.items()}
        gradients[i], slots = step(paths[i], stages[i], gradients[i], slots, param_leaves[i])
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
    for primitive, mask in rule.masks.items():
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
    expected = {*map(rule.stored_name, rule.slots), *rule.inert_slots}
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
