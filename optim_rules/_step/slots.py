"""Moving state in and out under a framework's slot names."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optim_rules._plan.call import Key
from optim_rules._plan.from_optax import counts_up
from optim_rules._program.graph import Node
from optim_rules._rules.primitive import ROW_MASK, STEP
from optim_rules._state import AnyExactState, OurState, RuleState
from optim_rules._step.exact_plans import update_trace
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
    tx: optax.GradientTransformation,
    params: Tree,
    slots: Mapping[str, Tree],
    step: int,
    *,
    afresh: Sequence[str] = (),
) -> Tree:
    """Builds the state of `tx` after `step` updates from another framework's slots.

    Args:
        tx: an optimizer or dialect, alone or wrapped. Optax's own stages in it start afresh,
            except that their counts of steps, and so their schedules, are set to `step`.
        params: the parameters.
        slots: `{slot name: tree like the parameters}`. Leaves are matched by path, so a flat dict
            with keys such as `"dense/kernel"` or `"dense.kernel"` serves for a nested one. The slot
            `"step"` gives each parameter its own count, as `count_per_parameter` does; one whose
            count is 0 needs no other slot.
        step: the number of updates already made.
        afresh: the names of parameters that have no slots and start without any, as one that was
            frozen does. Under PyTorch's rules their own count starts at 0.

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
    names = [afresh] if isinstance(afresh, str) else afresh
    new = _under(paths, {LeafPath([name]): 0 for name in names})
    if strays := sorted(new.keys() - paths):
        raise ValueError(f"afresh has {strays}, but the parameters are {[*paths]}.")
    if new and any(rule.startswith("pytorch.") for rule in rules):
        given[STEP] = (given.get(STEP) or dict.fromkeys(paths, int(step))) | new
    counts = given.get(STEP, {}).items()
    late = {path for path, n in counts if not isinstance(n, jax.core.Tracer) and n == 0} | {*new}

    def fill(node: OurState) -> OurState:
        if isinstance(node, RuleState):
            ((rule_name, slots),) = node.slots.items()
            values = {STEP: dict.fromkeys(paths, int(step))} | given
            filled = {k: _fill(k, x, values, late) for k, x in slots.items() if k != ROW_MASK}
            return RuleState(node.count + int(step), {rule_name: slots | filled})
        times = {k: getattr(node, k) for k in ("stamps", "clock") if k in node._fields}
        times = jax.tree.map(lambda x: x + int(step), times)
        return node._replace(inner=map_instances(OurState, fill, node.inner), **times)

    counters = _step_counters(tx, params, fresh)
    fresh = with_step_counts(fresh) if STEP in given else fresh
    state = map_instances(OurState, fill, fresh)
    return replace_by_path(state, {k: jnp.full_like(x, int(step)) for k, x in counters.items()})


def with_step_counts(state: Tree) -> Tree:
    """Gives each of our rules that keeps slots a count of 0 for each parameter, if it has none."""

    def counted(node: RuleState) -> RuleState:
        ((name, slots),) = node.slots.items()
        trees = [tree for k, tree in slots.items() if tree is not None and k != ROW_MASK]
        counts = {STEP: jax.tree.map(lambda _: jnp.int32(0), unboxed(trees[0]))} if trees else {}
        return RuleState(node.count, {name: counts | slots})

    return map_instances(RuleState, counted, state)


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
            raise ValueError(
                f"Slot {name!r} is missing for {path!r}; got slots {sorted(given)}. If that "
                f"parameter should start without any, as a frozen one does, pass afresh=[{path!r}]."
            )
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


def _step_counters(
    tx: optax.GradientTransformation, params: Tree, state: Tree
) -> dict[LeafPath, jax.Array]:
    """The counts of Optax's stages that go up with each update, unlike `reduce_on_plateau`'s."""
    leaves = by_path(map_instances(RuleState, lambda _: None, state))
    counts = {path: x for path, x in leaves.items() if path[-1:] == ("count",) and not np.ndim(x)}
    if not counts:
        return {}
    trace = update_trace(tx, params)
    keys = {path: Key("state", path) for path in counts}
    return {
        k: counts[k]
        for k, key in keys.items()
        if _only_rises(trace.inputs[key], trace.outputs[key])
    }


def _only_rises(old: Node, new: Node) -> bool:
    """Whether a count goes up by one, or stands still as while gradients accumulate."""
    if new is old or counts_up(old, new):
        return True
    return new.op == "select_n" and all(_only_rises(old, case) for case in new.operands[1:])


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
