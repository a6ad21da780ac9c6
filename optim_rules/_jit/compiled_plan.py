"""A plan compiled to one function of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from optim_rules._backends.division import Division
from optim_rules._catch_up.choice import Table
from optim_rules._engine.owing import Owing
from optim_rules._engine.planning import Analysis, Group, Holding, StepPlan
from optim_rules._engine.running import Runner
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
    """A group with one step to make only reads its tables, and returns its writes as a patch.

    A loop of steps has to write them. Unless they were donated, it keeps the rows that it
    overwrites as a patch for the old version, or must be given a copy.

    Attributes:
        looped: the groups that make a loop of steps, by number.
        in_place: those of them that need no copy.
        held: the arguments that lie in a ledger. The first ledgers are the groups'.
        others: the positions of the other arguments: those that are donated, and the rest.
        returned: the results that lie in a ledger.
        computed: the positions of the other results.
        jitted: from the looped groups' tables, the `others` and the ledgers, to the `computed`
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
        self.looped = [k for k, x in enumerate(plan.groups) if x.families[0].loop]
        # A callback that raises would take donated buffers with it.
        safe = [] if analysis.graph.effects else [plan.groups[k] for k in self.looped]
        donated = [x for x in safe if all(signature.donated[i] for i in x.arguments)]
        logged = [x for x in safe if x not in donated and _is_worth_a_log(x, divisions)]
        self.in_place = [k for k in self.looped if plan.groups[k] in donated + logged]

        self._runner = Runner(analysis, plan, divisions, logged)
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
        """As one program: the last call's writes, which the next one starts with, and that call."""
        ledgers, others = self._types(leaves)
        traced, count = self._traced(ledgers, others), len(self.groups)
        after = {k: x for k, x in enumerate(traced.out_info[1]) if k not in self.looped}
        patches = {k: x.patch for k, x in after.items()}
        if isinstance(ledgers[0].spoiled.sharding, NamedSharding):
            placed = traced.lower().compile().output_shardings[1]
            patches = {k: [*map(_on, own, placed[k].patch)] for k, own in patches.items()}

        def step(own: list[Owing], donated: Any, kept: Any, read: list[Owing], patches: Any) -> Any:
            for k, patch in patches.items():
                own[k] = own[k]._replace(tables=after[k].patcher.value.apply(own[k].tables, patch))
            results = self._step([own[k].tables for k in self.looped], donated, kept, own + read)
            return results, [own[k].tables for k in patches]

        jitted = jax.jit(step, donate_argnums=(0, 1), **self.signature.compiling)
        return jitted.lower(ledgers[:count], *others, ledgers[count:], patches)

    def _types(self, leaves: Sequence[Any]) -> tuple[list[Owing], list[list[Any]]]:
        def placed(positions: Sequence[int]) -> list[Any]:
            return [self.signature.placed(i, leaves[i]) for i in positions]

        own = [owing_types(x, [placed(y.arguments) for y in x.families]) for x in self.groups]
        return own + [x.owing for x in self.read_versions(leaves)], [*map(placed, self.others)]

    def _traced(self, ledgers: list[Owing], others: list[list[Any]]) -> jax.stages.Traced:
        written = [ledgers[k].tables for k in self.looped]
        kept = [x._replace(tables=[]) if k in self.looped else x for k, x in enumerate(ledgers)]
        return self.jitted.trace(written, *others, kept)

    def _step(
        self,
        written: list[list[Table]],
        donated: list[jax.Array],
        kept: list[jax.Array],
        ledgers: list[Owing],
    ) -> tuple[list[jax.Array], list[After]]:
        ledgers = list(ledgers)
        for k, tables in zip(self.looped, written):
            ledgers[k] = ledgers[k]._replace(tables=tables)
        arguments = dict(zip(self.others[0] + self.others[1], donated + kept))
        results, stepped = self._runner(ledgers, arguments)
        after = []
        for k, (owing, patch) in enumerate(stepped):
            owing = owing if k in self.looped else owing._replace(tables=[])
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


def _is_worth_a_log(group: Group, divisions: Mapping[int, Division]) -> bool:
    """Whether the rows that a loop overwrites are fewer than all. An exchange keeps none."""
    overwritten = sum(group.steps * x.entries for x in group.families)
    is_local = divisions.keys().isdisjoint(group.arguments)
    return is_local and overwritten < sum(x.num_rows for x in group.families)
