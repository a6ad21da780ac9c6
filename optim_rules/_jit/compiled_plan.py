"""A plan compiled to one function of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from optim_rules._backends.division import Division
from optim_rules._catch_up.choice import Table
from optim_rules._engine.opening import may_raise
from optim_rules._engine.owing import Owing
from optim_rules._engine.planning import Analysis, Group, Holding, StepPlan
from optim_rules._engine.running import Runner, Writing
from optim_rules._jit.signature import Signature
from optim_rules._jit.versions import Patcher, owing_types
from optim_rules._tree.paths import Static


class After(NamedTuple):
    """A group after a call.

    Attributes:
        owing: with no tables, unless the call has written them.
        patcher: holds the `Patcher` of `patch`, or None.
    """

    owing: Owing
    patcher: Static
    patch: list[jax.Array]


class CompiledPlan:
    """Where it can, a call writes a group's tables in place, and keeps the old rows as a patch.

    A callback that raises would take the buffers with it, and an exchange keeps no old rows. A
    single step then only reads its tables, and returns its writes as the patch. A loop of steps
    gets a copy.

    Attributes:
        written: the groups whose tables it writes, by number.
        in_place: those of them that need no copy.
        held: the arguments that lie in a ledger. The first ledgers are the groups'.
        others: the positions of the other arguments: those that are donated, and the rest.
        returned: the results that lie in a ledger.
        computed: the positions of the other results.
        jitted: from the written groups' tables, the `others` and the ledgers, to the `computed`
            results and an `After` for each group.
    """

    def __init__(
        self,
        signature: Signature,
        analysis: Analysis,
        plan: StepPlan,
        divisions: Mapping[int, Division],
    ) -> None:
        self.signature, self.groups = signature, plan.groups
        is_safe = not may_raise(signature.jaxpr)
        in_place = {x: _in_place(x, signature, divisions) if is_safe else None for x in plan.groups}
        writing = {
            x: how or (Writing.MADE if x.families[0].loop else Writing.RETURNED)
            for x, how in in_place.items()
        }
        self.written = [k for k, x in enumerate(writing.values()) if x is not Writing.RETURNED]
        self.in_place = [k for k, x in enumerate(in_place.values()) if x]

        self._runner = Runner(analysis, plan, divisions, writing)
        self.held: Mapping[int, Holding] = self._runner.held
        others = [i for i in range(len(signature.donated)) if i not in self.held]
        self.others = [[i for i in others if signature.donated[i] == x] for x in (True, False)]
        self.returned: Mapping[int, Holding] = self._runner.returned
        self.computed = [i for i in range(len(signature.results)) if i not in self.returned]
        ledgers = {x.ledger: i for i, x in self.held.items()}
        self._read = [ledgers[k] for k in range(len(plan.groups), len(ledgers))]
        self.jitted = jax.jit(self._step, donate_argnums=(0, 1), **self._options())

    def read_versions(self, leaves: Sequence[Any]) -> list[Any]:
        """The versions behind the ledgers that follow the groups'."""
        return [leaves[i].version for i in self._read]

    def check(self, leaves: Sequence[Any]) -> None:
        """Traces all that a call and its patches will run, so that none fails with the state."""
        ledgers, others = self._types(leaves)
        _, after = self._traced(ledgers, others).out_info
        for owing, (_, patcher, patch) in zip(ledgers, after):
            if patcher.value:
                patcher.value.in_place.trace(owing.tables, patch)

    def lower(self, leaves: Sequence[Any]) -> jax.stages.Lowered:
        """As one program: any writes that the last call has returned, and then a call."""
        ledgers, others = self._types(leaves)
        traced, count = self._traced(ledgers, others), len(self.groups)
        after = {k: x for k, x in enumerate(traced.out_info[1]) if k not in self.written}
        patches = {k: x.patch for k, x in after.items()}
        if isinstance(ledgers[0].spoiled.sharding, NamedSharding):
            placed = traced.lower().compile().output_shardings[1]
            patches = {k: [*map(_on, own, placed[k].patch)] for k, own in patches.items()}

        def step(own: list[Owing], donated: Any, kept: Any, read: list[Owing], patches: Any) -> Any:
            for k, patch in patches.items():
                own[k] = own[k]._replace(tables=after[k].patcher.value.apply(own[k].tables, patch))
            results = self._step([own[k].tables for k in self.written], donated, kept, own + read)
            return results, [own[k].tables for k in patches]

        jitted = jax.jit(step, donate_argnums=(0, 1), **self.signature.compiling)
        return jitted.lower(ledgers[:count], *others, ledgers[count:], patches)

    def _types(self, leaves: Sequence[Any]) -> tuple[list[Owing], list[list[Any]]]:
        def placed(positions: Sequence[int]) -> list[Any]:
            return [self.signature.placed(i, leaves[i]) for i in positions]

        own = [owing_types(x, [placed(y.arguments) for y in x.families]) for x in self.groups]
        return own + [x.owing for x in self.read_versions(leaves)], [*map(placed, self.others)]

    def _traced(self, ledgers: list[Owing], others: list[list[Any]]) -> jax.stages.Traced:
        written = [ledgers[k].tables for k in self.written]
        kept = [x._replace(tables=[]) if k in self.written else x for k, x in enumerate(ledgers)]
        return self.jitted.trace(written, *others, kept)

    def _step(
        self,
        written: list[list[Table]],
        donated: list[jax.Array],
        kept: list[jax.Array],
        ledgers: list[Owing],
    ) -> tuple[list[jax.Array], list[After]]:
        ledgers = list(ledgers)
        for k, tables in zip(self.written, written):
            ledgers[k] = ledgers[k]._replace(tables=tables)
        arguments = dict(zip(self.others[0] + self.others[1], donated + kept))
        results, stepped = self._runner(ledgers, arguments)
        after = []
        for k, (owing, patch) in enumerate(stepped):
            owing = owing if k in self.written else owing._replace(tables=[])
            patcher = Patcher(patch) if patch else None
            after.append(After(owing, Static(patcher), Patcher.arrays_of(patch)))
        return [results[i] for i in self.computed], after

    def _options(self) -> dict[str, Any]:
        signature, options = self.signature, dict(self.signature.compiling)
        if any(x is not None for x in signature.in_shardings):
            own = ([signature.in_shardings[i] for i in positions] for positions in self.others)
            options["in_shardings"] = None, *own, None
        if any(x is not None for x in signature.out_shardings):
            options["out_shardings"] = [signature.out_shardings[i] for i in self.computed], None
        return options


def _on(like: jax.ShapeDtypeStruct, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def _in_place(
    group: Group, signature: Signature, divisions: Mapping[int, Division]
) -> Writing | None:
    """How a group can write the very buffers that it is given, if it can."""
    is_local = divisions.keys().isdisjoint(group.arguments)
    if all(signature.donated[i] for i in group.arguments):
        return Writing.MADE if is_local or group.families[0].loop else None
    overwritten = sum(group.steps * x.entries for x in group.families)
    is_cheap = overwritten < sum(x.num_rows for x in group.families)
    return Writing.LOGGED if is_local and is_cheap else None
