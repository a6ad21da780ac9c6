"""Moving state in and out under a framework's slot names."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optim_rules._program.folding import counts_up
from optim_rules._program.graph import Graph, Node
from optim_rules._rules.primitive import ROW_MASK, STEP
from optim_rules._state import RuleState, refuse_stale
from optim_rules._step.extra_args import first_update
from optim_rules._step.update import rule_of
from optim_rules._tree.nodes import instances, map_instances, unboxed
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

Given = Mapping[LeafPath, ArrayLike]
_TRANSPOSED = (
    " It looks transposed: PyTorch stores a kernel as [out, in]. Transpose each slot as you did "
    "its parameter."
)


@jax.tree_util.register_pytree_node_class
class SavedSlots(dict[str, Tree]):
    """Slots from a file that shows its rule, so that `import_slots` can refuse another.

    They stay so under `jax.tree.map`. A plain `dict` of them fits any rule.

    Attributes:
        source: the rule, as its framework names it.
        rules: the names of our optimizers that can resume it, such as "pytorch.adam".
    """

    def __init__(self, slots: Mapping[str, Tree], source: str, rules: Iterable[str]) -> None:
        super().__init__(slots)
        self.source = source
        self.rules = frozenset(rules)

    def tree_flatten(self) -> tuple[tuple[Tree], tuple[str, frozenset[str]]]:
        return (dict(self),), (self.source, self.rules)

    @classmethod
    def tree_unflatten(cls, origin: tuple[str, frozenset[str]], slots: tuple[Tree]) -> "SavedSlots":
        return cls(slots[0], *origin)


def export_slots(tx: optax.GradientTransformation, state: Tree) -> dict[str, Tree]:
    """Returns `{slot name: tree like the parameters}`, with the framework's names and signs.

    `tx` may be wrapped in `optax.chain`, `partition` and the like. A parameter whose group lacks
    a slot has None there. Slots that cannot affect later steps are left out.

    Examples:
        >>> tx = dialects.tf1.rmsprop(0.1)
        >>> export_slots(tx, tx.init({"w": jnp.zeros(2)}))
        {'rms': {'w': Array([1., 1.], dtype=float32)}}
    """
    slots: dict[str, Tree] = {}
    refuse_stale(state)
    for node in _rule_states(state):
        rule = rule_of(tx)
        if rule and rule.name not in node.slots:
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
    if isinstance(slots, SavedSlots) and slots and rules.isdisjoint(slots.rules):
        fitting = " or ".join(sorted(slots.rules)) or "no optimizer here"
        raise ValueError(
            f"The slots are from {slots.source}, which {fitting} resumes, and not {sorted(rules)}."
        )
    known = sorted({STEP, *(name for node in _rule_states(fresh) for name in _named_slots(node))})
    unknown = sorted(set(slots) - set(known))
    if unknown:
        raise ValueError(
            f"Unknown slots {unknown}: this optimizer has {known}. Check that its arguments, such "
            "as momentum and centered, are those of the saved run."
        )
    paths = by_path(params).keys()
    given = {name: _under(paths, by_path(tree)) for name, tree in slots.items()}
    for name, leaves in given.items():
        strays = sorted(leaves.keys() - paths)
        if strays:
            raise ValueError(f"Slot {name!r} has {strays}, but the parameters are {[*paths]}.")
    export_slots(tx, fresh)  # Raises if one name would go to two stages.
    names = [afresh] if isinstance(afresh, str) else afresh
    new = _under(paths, {LeafPath([name]): 0 for name in names})
    strays = sorted(new.keys() - paths)
    if strays:
        raise ValueError(f"afresh has {strays}, but the parameters are {[*paths]}.")
    if new and any(rule.startswith("pytorch.") for rule in rules):
        given[STEP] = (given.get(STEP) or dict.fromkeys(paths, int(step))) | new
    counts = given.get(STEP, {}).items()
    late = {path for path, n in counts if not isinstance(n, jax.core.Tracer) and n == 0} | {*new}

    def fill(node: RuleState) -> RuleState:
        ((rule_name, slots),) = node.slots.items()
        values = {STEP: dict.fromkeys(paths, int(step))} | given
        filled = {k: _fill(k, x, values, late) for k, x in slots.items() if k != ROW_MASK}
        return RuleState(node.count + int(step), {rule_name: slots | filled})

    counters = _step_counters(tx, params, fresh)
    fresh = with_step_counts(fresh) if STEP in given else fresh
    state = map_instances(RuleState, fill, fresh)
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
    first = counts and first_update(tx, params)
    if not first:
        return counts
    old, _, jaxpr = first
    graph = Graph(jaxpr)
    rises = dict(zip(by_path(old), map(_only_rises, graph.inputs, graph.outputs)))
    return {path: x for path, x in counts.items() if rises[path]}


def _only_rises(old: Node, new: Node) -> bool:
    """Whether a count goes up by one, or stands still as while gradients accumulate."""
    if new.shape or not jnp.issubdtype(new.dtype, jnp.integer):
        return False
    if new is old or counts_up(old, new):
        return True
    return new.op == "select_n" and all(_only_rises(old, case) for case in new.operands[1:])


def _rule_states(state: Tree) -> list[RuleState]:
    states = instances(RuleState, state)
    if states:
        return states
    raise TypeError("There is no optim_rules optimizer in this transformation or state.")


def _named_slots(state: RuleState) -> dict[str, Tree]:
    (slots,) = state.slots.values()
    return slots


def _merge(name: str, a: Tree, b: Tree) -> Tree:
    shared = sorted(by_path(a).keys() & by_path(b).keys())
    if shared:
        raise ValueError(f"Two stages of the chain keep a slot {name!r} for {shared}.")
    return jax.tree.map(lambda x, y: y if x is None else x, a, b, is_leaf=lambda x: x is None)
