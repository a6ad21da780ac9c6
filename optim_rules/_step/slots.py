"""Moving state in and out under a framework's slot names."""

import collections
import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optim_rules._rules.primitive import ROW_MASK, STEP
from optim_rules._state import AnyExactState, OurState, RuleState
from optim_rules._step.update import rule_of
from optim_rules._tree.nodes import instances, map_instances, unboxed
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

Given = Mapping[LeafPath, ArrayLike]
_TRANSPOSED = (
    " It looks transposed: PyTorch stores a kernel as [out, in]. Transpose each slot as you did "
    "its parameter."
)


class Origin(NamedTuple):
    """The note on a slot's name from a file: its rule, and those of ours that can resume it."""

    source: str
    rules: frozenset[str]


def export_slots(tx: optax.GradientTransformation, state: Tree) -> dict[str, Tree]:
    """Returns `{slot name: tree like the parameters}`, with the framework's names and signs.

    `tx` may be wrapped in `optax.chain`, `partition` and the like. A parameter whose group lacks
    a slot has None there. Slots that cannot affect later steps are left out. In exact mode, call
    `sparse.flush` first.

    Examples:
        >>> tx = dialects.tf1.rmsprop(0.1)
        >>> export_slots(tx, tx.init({"w": jnp.zeros(2)}))
        {'rms': {'w': Array([1., 1.], dtype=float32)}}
    """
    slots: dict[str, Tree] = {}
    for node in instances(AnyExactState, state):
        _check_flushed(node)
    for node in _rule_states(state):
        if (rule := rule_of(tx)) and rule.name not in node.slots:
            raise ValueError(f"The state is that of {list(node.slots)}, but tx is {rule.name}.")
        for name, tree in _named_slots(node).items():
            if tree is not None and name != ROW_MASK:
                tree = map_instances(optax.MaskedNode, lambda _: None, tree)
                slots[name] = _merge(name, slots[name], tree) if name in slots else tree
    return slots


def import_slots(
    tx: optax.GradientTransformation, params: Tree, slots: Mapping[str, Tree], step: int
) -> Tree:
    """Builds the state of `tx` after `step` updates from another framework's slots.

    Args:
        tx: an optimizer or dialect, alone or wrapped. Optax's own stages in it start afresh,
            except that their counts, and so their schedules, are set to `step`.
        params: the parameters.
        slots: `{slot name: tree like the parameters}`. Leaves are matched by path, so a flat dict
            with keys such as `"dense/kernel"` or `"dense.kernel"` serves for a nested one. The slot
            `"step"` gives each parameter its own count, as `count_per_parameter` does; one whose
            count is 0 needs no other slot. If the slots are from `from_pytorch`, one that is in
            none of them has that count, with a warning.
        step: the number of updates already made.

    Examples:
        >>> tx, p = dialects.pytorch.sgd(lr=1.0, momentum=0.5), jnp.zeros(1)
        >>> state = import_slots(tx, p, {"momentum_buffer": jnp.array([4.0])}, step=7)
        >>> tx.update(jnp.ones(1), state)[0].tolist()
        [-3.0]
    """
    is_number = not np.shape(step) and np.asarray(step).dtype.kind in "iuf"
    if not (is_number and 0 <= step < 2**31) or step % 1:
        raise ValueError(f"step must be the number of updates already made, got {step!r}.")
    fresh = tx.init(params)
    rules = {name for node in _rule_states(fresh) for name in node.slots}
    origins: set[Origin] = {note for name in slots if (note := getattr(name, "note", None))}
    for origin in origins:
        if rules.isdisjoint(origin.rules):
            fitting = " or ".join(sorted(origin.rules)) or "no optimizer here"
            raise ValueError(
                f"The slots are from {origin.source}, which {fitting} resumes, "
                f"and not {sorted(rules)}."
            )
    known = sorted({STEP, *(name for node in _rule_states(fresh) for name in _named_slots(node))})
    if unknown := sorted(set(slots) - set(known)):
        raise ValueError(
            f"Unknown slots {unknown}: this optimizer has {known}. Check that its arguments, such "
            "as momentum and centered, are those of the saved run."
        )
    paths = by_path(params).keys()
    given = {name: _under(paths, by_path(tree)) for name, tree in slots.items()}
    for name, leaves in given.items():
        if strays := sorted(leaves.keys() - paths):
            raise ValueError(f"Slot {name!r} has {strays}, but the parameters are {[*paths]}.")
    export_slots(tx, fresh)  # Raises if one name would go to two stages.
    if origins and (stateless := _without_state(fresh, given)):
        warnings.warn(
            f"No slot has {stateless}, so they start afresh. That is right for a frozen parameter, "
            "and loses the state of one that another optimizer trained.",
            stacklevel=2,
        )
        own = given.get(STEP) or dict.fromkeys(paths, int(step))
        given[STEP] = own | dict.fromkeys(stateless, 0)
    counts = given.get(STEP, {}).items()
    late = {path for path, n in counts if not isinstance(n, jax.core.Tracer) and n == 0}

    def fill(node: OurState) -> OurState:
        if isinstance(node, RuleState):
            ((rule_name, slots),) = node.slots.items()
            values = {STEP: dict.fromkeys(paths, int(step))} | given
            filled = {k: _fill(k, x, values, late) for k, x in slots.items() if k != ROW_MASK}
            return RuleState(node.count + int(step), {rule_name: slots | filled})
        times = {k: getattr(node, k) for k in ("stamps", "clock") if k in node._fields}
        times = jax.tree.map(lambda x: x + int(step), times)
        inner = _set_counts(map_instances(OurState, fill, node.inner), int(step))
        return node._replace(inner=inner, **times)

    fresh = with_step_counts(fresh) if STEP in given else fresh
    return _set_counts(map_instances(OurState, fill, fresh), int(step))


def with_step_counts(state: Tree) -> Tree:
    """Gives each of our rules that keeps slots a count of 0 for each parameter, if it has none."""

    def counted(node: RuleState) -> RuleState:
        ((name, slots),) = node.slots.items()
        trees = [tree for k, tree in slots.items() if tree is not None and k != ROW_MASK]
        counts = {STEP: jax.tree.map(lambda _: jnp.int32(0), unboxed(trees[0]))} if trees else {}
        return RuleState(node.count, {name: counts | slots})

    return map_instances(RuleState, counted, state)


def _without_state(fresh: Tree, given: Mapping[str, Given]) -> list[LeafPath]:
    """The parameters of PyTorch's rules that are in no slot, as one never stepped is there."""
    states = (x for x in _rule_states(fresh) if next(iter(x.slots)).startswith("pytorch."))
    wanted = {path for x in states for tree in _named_slots(x).values() for path in by_path(tree)}
    return sorted(wanted.difference(*given.values()))


def _under(paths: Collection[LeafPath], leaves: Given) -> dict[LeafPath, ArrayLike]:
    """Renames leaves to the paths they match: as they are, as text, or with dots as slashes."""
    spellings = collections.defaultdict(list)
    for path in paths:
        spellings[str(path).replace(".", "/")].append(path)
    renamed: dict[LeafPath, ArrayLike] = {}
    for key, leaf in leaves.items():
        loose = spellings.get(str(key).replace(".", "/"), [key])
        matches = [key] if key in paths else [x for x in loose if str(x) == str(key)] or loose
        if len(matches) > 1 or matches[0] in renamed:
            raise ValueError(f"The slot of {key!r} has no owner of its own: it matches {matches}.")
        renamed[matches[0]] = leaf
    return renamed


def _fill(name: str, tree: Tree, given: Mapping[str, Given], late: set[LeafPath]) -> Tree:
    new = {}
    for path, slot in by_path(tree).items():
        if path not in given.get(name, ()):
            if path in late:
                continue
            raise ValueError(f"Slot {name!r} is missing for {path!r}; got slots {sorted(given)}.")
        value = given[name][path]
        value = value if isinstance(value, jax.Array) else np.asarray(value)
        if value.shape != slot.shape:
            hint = _TRANSPOSED if sorted(value.shape) == sorted(slot.shape) else ""
            shapes = f"{value.shape}, not {slot.shape}"
            raise ValueError(f"Slot {name!r} at {path!r} has shape {shapes}.{hint}")
        # A copy, so that donating the state cannot delete the caller's array.
        new[path] = jnp.array(value, slot.dtype)
        if not isinstance(slot, jax.core.Tracer) and slot.committed:
            new[path] = jax.device_put(new[path], slot.sharding)
    return replace_by_path(tree, new)


def _set_counts(state: Tree, step: int) -> Tree:
    def has_count(node: Tree) -> bool:
        return isinstance(node, OurState) or "count" in getattr(node, "_fields", ())

    def visit(node: Tree) -> Tree:
        if isinstance(node, OurState) or not has_count(node):
            return node
        node = node._make(_set_counts(field, step) for field in node)
        return node._replace(count=jnp.full_like(node.count, step))

    return jax.tree.map(visit, state, is_leaf=has_count)


def _rule_states(state: Tree) -> list[RuleState]:
    if states := instances(RuleState, state):
        return states
    raise TypeError("There is no optim_rules optimizer in this transformation or state.")


def _named_slots(state: RuleState) -> dict[str, Tree]:
    (slots,) = state.slots.values()
    return slots


def _merge(name: str, a: Tree, b: Tree) -> Tree:
    if shared := sorted(by_path(a).keys() & by_path(b).keys()):
        raise ValueError(f"Two stages of the chain keep a slot {name!r} for {shared}.")
    return jax.tree.map(lambda x, y: y if x is None else x, a, b, is_leaf=lambda x: x is None)


def _check_flushed(state: AnyExactState) -> None:
    for path, stamps in by_path(state.stamps).items():
        if isinstance(stamps, jax.core.Tracer):
            raise TypeError("Export exact mode's slots outside jit, after sparse.flush.")
        if (stamps != state.now).any():
            raise ValueError(f"Rows of {path!r} still owe steps: call sparse.flush first.")
