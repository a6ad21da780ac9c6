"""One call of a compiled plan: from the versions behind its arguments to those of its results."""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.planning import Group
from optim_rules._engine.running import Writing
from optim_rules._interrupts import uninterrupted
from optim_rules._jit.compiled_plan import After, CompiledPlan, Owned
from optim_rules._jit.deferred import DeferredArray, value_of
from optim_rules._jit.signature import Placement, Signature
from optim_rules._jit.versions import Patch, Version, first_version, steps_allowed
from optim_rules._tree.paths import Tree

_taken_over = jax.jit(lambda x: x, donate_argnums=0)
_joined = jax.jit(lambda arrays: jnp.concatenate(arrays, dtype=arrays[0].dtype))


def continued(plan: CompiledPlan, leaves: Sequence[object]) -> list[Version | None]:
    """For each group whose arguments are as an earlier call has left them, that call's version."""
    return [_continued(plan, k, leaves) for k in range(len(plan.groups))]


def call_by_row(
    plan: CompiledPlan, leaves: Tree, found: Sequence[Version | None]
) -> list[jax.Array] | None:
    """The results' leaves. None, with nothing done, if a count is too near its end.

    `found` is from `continued`. For a plan that writes in place, the caller holds `versions.LOCK`.
    """
    starting = (k for k, x in enumerate(found) if x is None)
    fresh = {k: [*map(int, jax.device_get(_counts(plan.groups[k], leaves)))] for k in starting}
    if any(steps_allowed(x) < plan.groups[k].steps for k, x in fresh.items()):
        return None
    others = [[value_of(leaves[i]) for i in positions] for positions in plan.others]
    old = [
        x or _started(plan.signature, plan.groups[k], leaves, fresh[k]) for k, x in enumerate(found)
    ]
    old += plan.read_versions(leaves)

    with uninterrupted() if plan.in_place else contextlib.nullcontext():
        values, new = _run(plan, old, fresh, others)

    results = dict(zip(plan.computed, values))
    for version, group in zip(new, plan.groups):
        version.counts = [results[i] for _, i in group.absence.counters]
    versions = new + old[len(new) :]
    for i, held in plan.returned.items():
        result = DeferredArray(versions[held.lagging], held, plan.signature.results[i])
        results[i] = _placed(result, plan.signature.out_shardings[i])
    for i in plan.held:
        if plan.signature.donated[i] and isinstance(leaves[i], DeferredArray):
            leaves[i].delete()
    return [results[i] for i in range(len(results))]


def keep_apart(leaves: Sequence[object]) -> None:
    """If some arguments are versions of the same buffers, leaves those to the latest."""
    versions = {x.version for x in leaves if type(x) is DeferredArray and x.version}
    if len(versions) > 1:
        for version in sorted(versions, key=lambda x: x.serial, reverse=True):
            if any(map(version.shares_with, versions)):
                version.alone()


def _run(
    plan: CompiledPlan, old: list[Version], fresh: Collection[int], others: list[list[object]]
) -> tuple[list[jax.Array], list[Version]]:
    # A version that the call also reads in another place must stay as it is.
    overwritten = [k for k in {*plan.in_place, *fresh} if old.count(old[k]) == 1]
    carried = [k for k in plan.in_place if k in overwritten and plan.writing[k] is Writing.RETURNED]
    laggings = [x.settled(plan.patchers[k] if k in carried else None) for k, x in enumerate(old)]
    owned: Owned = {}
    for k, how in enumerate(plan.writing):
        if laggings[k].catch_up is not plan.groups[k].absence.catch_up:  # It is an equal one.
            laggings[k] = dataclasses.replace(laggings[k], catch_up=plan.groups[k].absence.catch_up)
        if how is Writing.MADE and old[k].num_arrays > len(plan.groups[k].arguments):
            old[k].read()  # Another array stands for this version, and is not donated.
        if k in carried:  # One program serves all calls, so a blank stands in for no patch.
            patch = old[k].patch or old[k].blank_patch(plan.patchers[k])
            owned[k] = old[k].alone().tables, patch.arrays
        elif how is Writing.RETURNED:
            continue
        elif k in overwritten:
            owned[k] = old[k].alone().tables, []
        else:
            owned[k] = jax.tree.map(jnp.copy, laggings[k].tables), []
        laggings[k] = laggings[k].with_tables([])
    values, groups = plan.jitted(owned, *others, laggings)
    return values, [_successor(plan, k, old[k], x, k in overwritten) for k, x in enumerate(groups)]


def _placed(x: DeferredArray, wanted: Placement) -> jax.Array:
    """A result, as `out_shardings` has it. Another function may have placed its buffers."""
    if wanted is None:
        return x
    if isinstance(wanted, PartitionSpec) and isinstance(x.sharding, NamedSharding):
        wanted = x.sharding.update(spec=wanted)
    is_placed = isinstance(wanted, Sharding) and wanted.is_equivalent_to(x.sharding, x.ndim)
    return x if is_placed else jax.device_put(x.value, wanted)


def _successor(
    plan: CompiledPlan, k: int, old: Version, after: After, is_overwritten: bool
) -> Version:
    """The next version. Of the two, the one that the buffers do not hold gets the patch."""
    tables = after.lagging.tables or old.buffers.tables
    steps_left = old.steps_left - plan.groups[k].steps
    new = Version(after.lagging.with_tables(tables), steps_left)
    how = plan.writing[k]
    if how is Writing.RETURNED or (how is Writing.LOGGED and is_overwritten):
        old.lagging = old.buffers.with_tables(tables)
        old.patch = None
        old.share_with(new)
        lacking = new if how is Writing.RETURNED else old
        lacking.patch = Patch(plan.patchers[k], after.patch)
    elif is_overwritten:
        old.lagging = None
    return new


def _continued(plan: CompiledPlan, k: int, leaves: Sequence[object]) -> Version | None:
    """The version of which a group's arguments are all the arrays, each in its place."""
    group = plan.groups[k]
    version: Version | None = getattr(leaves[group.arguments[0]], "version", None)
    if version is None or version.lagging is None or version.kind != group.kind:
        return None
    for i in group.arguments:
        x = leaves[i]
        if type(x) is not DeferredArray or x.is_deleted():
            return None
        if (x.version, x.held.place) != (version, plan.held[i].place):
            return None
    can_go_on = _is_laid_out_for(version.lagging, group) and version.steps_left >= group.steps
    return version if can_go_on and version.has_counts(_counts(group, leaves)) else None


def _is_laid_out_for(lagging: Lagging, group: Group) -> bool:
    """Whether it has just the group's arrays. Another function may have stepped more of them."""
    return (
        [len(x.members[0]) for x in lagging.tables] == group.lengths
        and len(lagging.tables[0].members) == len(group.families[0].arguments)
        and (lagging.spoiled is None) == (group.absence.nan_check is None)
    )


def _counts(group: Group, leaves: Sequence[object]) -> list[object]:
    return [leaves[i] for i, _ in group.absence.counters]


def _started(signature: Signature, group: Group, leaves: Tree, counts: Sequence[int]) -> Version:
    """A version with buffers of its own, from arguments that are plain or are now caught up."""

    def is_ours(i: int) -> bool:
        x = value_of(leaves[i])
        return signature.donated[i] and isinstance(x, jax.Array) and not jax.typeof(x).weak_type

    def own(*positions: int) -> jax.Array:
        """One buffer for these arguments."""
        first, *others = (value_of(leaves[i]) for i in positions)
        if others:
            buffer = _joined([first, *others])
            for i in filter(is_ours, positions):
                leaves[i].delete()
        elif is_ours(positions[0]):
            buffer = _taken_over(first)
        else:
            buffer = jnp.array(first, jax.typeof(first).dtype)
        sharding = signature.buffer_shardings[positions[0]]
        return buffer if sharding is None else jax.device_put(buffer, sharding)

    with jax.transfer_guard("allow"):
        tables = ([*map(own, *(x.arguments for x in families))] for families in group.tables)
        return first_version(group, [_together(x, group.kind.axes) for x in tables], counts)


def _together(members: list[jax.Array], axes: int) -> list[jax.Array]:
    """A table and its slots, on the same devices.

    On an Auto mesh, slots that are not divided join their table, as in a dense step.
    """
    param, *slots = members
    sharding = param.sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.explicit_axes:
        return members

    def placed(x: jax.Array) -> jax.Array:
        if isinstance(x.sharding, NamedSharding) and any(x.sharding.spec):
            return x
        spec = sharding.spec[: x.ndim if x.shape == param.shape else axes]
        return jax.device_put(x, sharding.update(spec=PartitionSpec(*spec)))

    return [param, *map(placed, slots)]
