"""A plan compiled to one function of arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from optim_rules._backends.division import Division
from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.analysis import Analysis
from optim_rules._engine.opening import may_raise
from optim_rules._engine.planning import Group, Holding, Plan
from optim_rules._engine.running import Runner, Writing
from optim_rules._jax import JitOptions
from optim_rules._jit.signature import Signature
from optim_rules._jit.versions import Patcher, Version, lagging_types
from optim_rules._tree.paths import Static, Tree


class OtherTypes(Exception):
    """Stops a call, before it runs anything, that would need a new trace and may not make one."""


class After(NamedTuple):
    """A group after a call.

    Attributes:
        lagging: with no tables, unless the call has written them.
        patcher: holds the `Patcher` of `patch`, or None.
    """

    lagging: Lagging
    patcher: Static
    patch: list[jax.Array]


# For each group whose buffers a call may write: those, and the patch to apply first, if any.
Owned = dict[int, tuple[list[Table], list[jax.Array]]]


class CompiledPlan:
    """Unless a group is donated, a step only reads its tables, and returns its writes as a patch.

    The next call applies that patch in place, in the same program. A callback that raises would
    take the buffers with it, so a step that has one leaves the patch to a program of its own. So
    does a step on a mesh. A group that must write logs the old rows, or gets a copy.

    Attributes:
        writing: for each group, what becomes of its writes.
        in_place: the groups, by number, whose very buffers a call may write.
        patchers: for each group, what applies its patches. They are known after `check`.
        may_trace: False during a call whose arguments have not been matched with the signature.
        held: the arguments that lie in a `Lagging`. The first laggings are the groups'.
        others: the positions of the other arguments: those that are donated, and the rest.
        returned: the results that lie in a `Lagging`.
        computed: the positions of the other results.
        jitted: from what is `Owned`, the `others` and the laggings, to the `computed` results and
            an `After` for each group.
    """

    def __init__(
        self,
        signature: Signature,
        analysis: Analysis,
        plan: Plan,
        divisions: Mapping[int, Division],
    ) -> None:
        self.signature = signature
        self.groups = plan.groups
        is_safe = not may_raise(signature.jaxpr)
        in_place = [_in_place(x, signature, divisions) if is_safe else None for x in plan.groups]
        self.in_place = [k for k, how in enumerate(in_place) if how]
        self.writing = [
            how or (Writing.MADE if group.must_write else Writing.RETURNED)
            for group, how in zip(plan.groups, in_place)
        ]
        self.patchers: list[Patcher] = []
        self.may_trace = True

        self._runner = Runner(analysis, plan, self.writing)
        self.held: Mapping[int, Holding] = plan.held
        others = [i for i in range(len(signature.donated)) if i not in self.held]
        self.others = [[i for i in others if signature.donated[i] == x] for x in (True, False)]
        self.returned: Mapping[int, Holding] = self._runner.returned
        self.computed = [i for i in range(len(signature.results)) if i not in self.returned]
        laggings = {x.lagging: i for i, x in self.held.items()}
        self._read = [laggings[k] for k in range(len(plan.groups), len(laggings))]
        self._traced_once = jax.jit(self._step, inline=True)
        self.jitted = jax.jit(self._patch_and_step, donate_argnums=(0, 1), **self._options())

    def read_versions(self, leaves: Tree) -> list[Version]:
        """The versions behind the laggings that follow the groups'."""
        return [leaves[i].version for i in self._read]

    def check(self, leaves: Sequence[object]) -> None:
        """Traces all that a call and its patches will run, so that none fails with the state."""
        others, laggings = self._types(leaves)
        _, after = self._traced_once.eval_shape(*others, laggings)
        self.patchers = [x.patcher.value for x in after]
        for lagging, (_, patcher, patch) in zip(laggings, after):
            if patcher.value:
                patcher.value.in_place.trace(lagging.tables, patch)

    def lower(self, leaves: Sequence[object]) -> jax.stages.Lowered:
        """As one program: any writes that the last call has returned, and then a call."""
        others, laggings = self._types(leaves)
        _, after = self._traced_once.lower(*others, laggings).compile().out_info
        owned = {}
        for k, how in enumerate(self.writing):
            owned[k] = laggings[k].tables, after[k].patch if how is Writing.RETURNED else []
            laggings[k] = laggings[k].with_tables([])
        return self.jitted.lower(owned, *others, laggings)

    def _types(
        self, leaves: Sequence[object]
    ) -> tuple[list[list[jax.ShapeDtypeStruct]], list[Lagging]]:
        def placed(positions: Sequence[int]) -> list[jax.ShapeDtypeStruct]:
            return [self.signature.placed(i, leaves[i]) for i in positions]

        own = [lagging_types(x, [placed(y[0].arguments) for y in x.tables]) for x in self.groups]
        return [*map(placed, self.others)], own + [x.buffers for x in self.read_versions(leaves)]

    def _patch_and_step(
        self, owned: Owned, donated: list[jax.Array], kept: list[jax.Array], laggings: list[Lagging]
    ) -> tuple[list[jax.Array], list[After]]:
        if not self.may_trace:
            raise OtherTypes
        for k, (tables, patch) in owned.items():
            tables = self.patchers[k].in_place(tables, patch) if patch else tables
            laggings[k] = laggings[k].with_tables(tables)
        results, after = self._traced_once(donated, kept, laggings)
        for k in range(len(after)) - owned.keys():  # XLA would copy them.
            after[k] = after[k]._replace(lagging=after[k].lagging.with_tables([]))
        return results, after

    def _step(
        self, donated: list[jax.Array], kept: list[jax.Array], laggings: list[Lagging]
    ) -> tuple[list[jax.Array], list[After]]:
        arguments = dict(zip(self.others[0] + self.others[1], donated + kept))
        results, stepped = self._runner(laggings, arguments)
        after = [After(x, Static(y and Patcher(y)), Patcher.arrays_of(y)) for x, y in stepped]
        return [results[i] for i in self.computed], after

    def _options(self) -> JitOptions:
        signature = self.signature
        options = dict(self.signature.compiling)
        if any(x is not None for x in signature.in_shardings):
            own = ([signature.in_shardings[i] for i in positions] for positions in self.others)
            options["in_shardings"] = None, *own, None
        if any(x is not None for x in signature.out_shardings):
            options["out_shardings"] = [signature.out_shardings[i] for i in self.computed], None
        return options


def _in_place(
    group: Group, signature: Signature, divisions: Mapping[int, Division]
) -> Writing | None:
    """How a group can write the very buffers that it is given, if it can."""
    is_local = divisions.keys().isdisjoint(group.arguments)
    if all(signature.donated[i] for i in group.arguments):
        return Writing.MADE
    if group.families[0].is_hash_table:
        return Writing.LOGGED
    if not group.must_write:
        return Writing.RETURNED if is_local else None
    overwritten = sum(group.steps * x.entries for x in group.families)
    is_cheap = overwritten < sum(x.num_rows for x in group.families)
    return Writing.LOGGED if is_local and is_cheap else None
