"""One call of a compiled plan: from the versions behind its arguments to those of its results."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from optim_rules._engine.planning import Group
from optim_rules._engine.running import Writing
from optim_rules._interrupts import uninterrupted
from optim_rules._jit.compiled_plan import After, CompiledPlan, Owned
from optim_rules._jit.deferred import DeferredArray, value_of
from optim_rules._jit.signature import Signature
from optim_rules._jit.versions import LOCK, Patch, Version, first_version, steps_allowed

_taken_over = jax.jit(lambda x: x, donate_argnums=0)


def call_by_row(plan: CompiledPlan, leaves: Sequence[Any]) -> list[Any] | None:
    """The results' leaves. None, with nothing done, if a count is too near its end."""
    counts = [[leaves[i] for i, _ in x.absence.counters] for x in plan.groups]
    found = [_continued(x, leaves, own) for x, own in zip(plan.groups, counts)]
    fresh = {k: [*map(int, counts[k])] for k, x in enumerate(found) if x is None}
    if any(steps_allowed(x) < plan.groups[k].steps for k, x in fresh.items()):
        return None
    others = [[value_of(leaves[i]) for i in positions] for positions in plan.others]
    old = [
        x or _started(plan.signature, plan.groups[k], leaves, fresh[k]) for k, x in enumerate(found)
    ]
    old += plan.read_versions(leaves)

    if plan.in_place:
        with LOCK, uninterrupted():
            values, new = _run(plan, old, fresh, others)
    else:
        values, new = _run(plan, old, fresh, others)

    results = dict(zip(plan.computed, values))
    for version, group in zip(new, plan.groups):
        version.counts = [results[i] for _, i in group.absence.counters]
    versions = new + old[len(new) :]
    for i, (_, ledger, table, member) in plan.returned.items():
        results[i] = DeferredArray(versions[ledger], table, member, plan.signature.results[i])
    for i in plan.held:
        if plan.signature.donated[i] and isinstance(leaves[i], DeferredArray):
            leaves[i].delete()
    return [results[i] for i in range(len(results))]


def keep_apart(leaves: Sequence[Any]) -> None:
    """If some arguments are versions of the same buffers, leaves those to the latest."""
    versions = {x.version for x in leaves if type(x) is DeferredArray and x.version}
    if len(versions) > 1:
        for version in sorted(versions, key=lambda x: x.serial, reverse=True):
            if any(map(version.shares_with, versions)):
                version.alone()


def _run(
    plan: CompiledPlan, old: list[Version], fresh: Collection[int], others: list[list[Any]]
) -> tuple[list[jax.Array], list[Version]]:
    # A version that the call also reads in another place must stay as it is.
    overwritten = [k for k in {*plan.in_place, *fresh} if old.count(old[k]) == 1]
    carried = [k for k in plan.in_place if k in overwritten and plan.writing[k] is Writing.RETURNED]
    ledgers = [x.settled(plan.patchers[k] if k in carried else None) for k, x in enumerate(old)]
    owned: Owned = {}
    for k, how in enumerate(plan.writing):
        if k in carried:  # One program serves all calls, so a blank stands in for no patch.
            patch = old[k].patch or old[k].blank_patch(plan.patchers[k])
            owned[k] = old[k].alone().tables, patch.arrays
        elif how is Writing.RETURNED:
            continue
        elif k in overwritten:
            owned[k] = old[k].alone().tables, []
        else:
            owned[k] = jax.tree.map(jnp.copy, ledgers[k].tables), []
        ledgers[k] = ledgers[k]._replace(tables=[])
    values, groups = plan.jitted(owned, *others, ledgers)
    return values, [_successor(plan, k, old[k], x, k in overwritten) for k, x in enumerate(groups)]


def _successor(
    plan: CompiledPlan, k: int, old: Version, after: After, is_overwritten: bool
) -> Version:
    """The next version. Of the two, the one that the buffers do not hold gets the patch."""
    assert old.owing is not None
    tables = after.owing.tables or old.owing.tables
    steps_left = old.steps_left - plan.groups[k].steps
    new = Version(old.kind, after.owing._replace(tables=tables), steps_left)
    how = plan.writing[k]
    if how is Writing.RETURNED or (how is Writing.LOGGED and is_overwritten):
        old.owing, old.patch = old.owing._replace(tables=tables), None
        old.share_with(new)
        lacking = new if how is Writing.RETURNED else old
        lacking.patch = Patch(plan.patchers[k], after.patch)
    elif is_overwritten:
        old.owing = None
    return new


def _continued(group: Group, leaves: Sequence[Any], counts: Sequence[Any]) -> Version | None:
    """The version of which the group's arguments are all the arrays, each in its place."""
    version = getattr(leaves[group.arguments[0]], "version", None)
    if version is None or version.owing is None or version.kind != group.kind:
        return None
    for table, family in enumerate(group.families):
        for member, i in enumerate(family.arguments):
            x = leaves[i]
            if type(x) is not DeferredArray or x.is_deleted():
                return None
            if (x.version, x.table, x.member) != (version, table, member):
                return None
    is_whole = len(version.owing.tables) == len(group.families)
    can_go_on = is_whole and version.steps_left >= group.steps and version.has_counts(counts)
    return version if can_go_on else None


def _started(
    signature: Signature, group: Group, leaves: Sequence[Any], counts: Sequence[int]
) -> Version:
    """A version with buffers of its own, from arguments that are plain or are now caught up."""

    def own(i: int) -> jax.Array:
        x, sharding = value_of(leaves[i]), signature.buffer_shardings[i]
        is_ours = signature.donated[i] and isinstance(x, jax.Array) and not jax.typeof(x).weak_type
        x = _taken_over(x) if is_ours else jnp.array(x, jax.typeof(x).dtype)
        return x if sharding is None else jax.device_put(x, sharding)

    members = [_together([*map(own, x.arguments)], x.axes) for x in group.families]
    return first_version(group, members, counts)


def _together(members: list[jax.Array], axes: int) -> list[jax.Array]:
    """On an Auto mesh, slots that are not divided join their table, as in a dense step."""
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
