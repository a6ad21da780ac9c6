"""Which of a model's leaves are tables: those that the user names, or those that a step shows."""

from collections.abc import Hashable, Mapping

import jax

from optim_rules._engine.explaining import dense_table_warning
from optim_rules._grad.lazy import DEFERS, HELD_BACK
from optim_rules._program.blame import warn_at_users_call
from optim_rules._state import Run, RunState
from optim_rules._trainer.dense_step import Analysed, DenseStep
from optim_rules._trainer.ledger import Ledger
from optim_rules._trainer.optimizer import Chain
from optim_rules._trainer.run import statistics
from optim_rules._tree.nodes import instances
from optim_rules._tree.paths import LeafPath, Paths, Tree, by_path
from optim_rules._tree.selection import Tables, select

HELD_BACK_LAZILY = f"it is stepped lazily, and the chain{DEFERS.removeprefix('it')}"


def holds_gradients_back(chain: Chain, run: Run) -> bool:
    """Whether a lazy chain keeps them for a later step, and so can have no table."""
    return not chain.is_exact and bool(instances(HELD_BACK, run.state))


class Finder:
    """Finds a model's tables, and keeps the ledgers that follow from them.

    `tables` is the Trainer's argument, and None if they are to be found. `revision` rises whenever
    a batch shows a new one, which steps that have been compiled already do not know.
    """

    def __init__(self, tables: Tables | None) -> None:
        self.tables = tables
        self.revision = 0
        self._ledgers: dict[Hashable, Ledger] = {}
        self._warned: set[LeafPath] = set()
        # By the paths of a model's leaves, the tables that have been found so far. A lazy run does
        # not record them, and a batch need not read them all.
        self._found: dict[tuple[LeafPath, ...], set[LeafPath]] = {}

    def named(self, weights: Tree) -> Paths | None:
        if self.tables is None:
            return None
        is_empty = isinstance(self.tables, list | tuple) and not self.tables
        return () if is_empty else select(self.tables, by_path(weights))

    def ledger(
        self, chain: Chain, weights: Tree, state: Tree, axes: Mapping[LeafPath, int]
    ) -> Ledger:
        """The ledger for these tables. One is kept for each type of run."""
        leaves, structure = jax.tree.flatten((weights, state))
        types = ((x.shape, x.dtype) for x in leaves)
        context = jax.dtypes.canonicalize_dtype(float), jax.sharding.get_abstract_mesh().manual_axes
        key = chain, structure, *types, *sorted(axes.items()), context
        if key not in self._ledgers:
            self._ledgers[key] = Ledger(chain, weights, state, axes)
        return self._ledgers[key]

    def first_ledger(self, chain: Chain, weights: Tree, state: Tree, tables: Paths) -> Ledger:
        """The ledger of a new run. A stacked table, (field, id, ...), goes by field and id."""
        shapes = {k: x.shape for k, x in by_path(weights).items() if k in tables and len(x) > 1}
        axes = {k: 2 if len(x) > 2 and x[0] < x[1] else 1 for k, x in shapes.items()}
        ledger = self.ledger(chain, weights, state, axes)
        for path, reason in ledger.refused.items():
            if self.tables is not None:
                raise _refusal(path, reason)
        return ledger

    def find(self, chain: Chain, step: DenseStep, run: Run) -> tuple[Analysed, set[LeafPath]]:
        """The tables that a step lists by row, among all the leaves."""
        leaves = by_path(run.stored)
        skipped = {*statistics(run.stored), *step.loss.types.written}
        is_possible = not holds_gradients_back(chain, run)
        candidates = [
            k
            for k, x in leaves.items()
            if x.ndim and len(x) > 1 and k not in skipped and is_possible
        ]
        analysed = step.analysed(dict.fromkeys(candidates), lazily=not chain.is_exact)
        self._warn(analysed, run)
        return analysed, {path for i, path in enumerate(leaves) if analysed.is_listed(i)}

    def note(self, weights: Tree, tables: Paths) -> set[LeafPath]:
        """Returns all that have been found for this model."""
        known = self._found.setdefault(tuple(by_path(weights)), {*tables})
        self.revision += not known.issuperset(tables)
        known.update(tables)
        return known

    def in_step(
        self, chain: Chain, step: DenseStep, run: Run, counts_may_stop: bool
    ) -> tuple[Analysed, list[int]]:
        """The analysis of a step, and the positions of its tables."""
        leaves = by_path(run.stored)
        named = self.named(run.stored)
        if isinstance(run.state, RunState):
            tables: Mapping[LeafPath, int | None] = {
                k: x.ndim for k, x in by_path(run.state.stamps).items()
            }
        elif named is not None:
            tables = {path: None for path in named if len(leaves[path]) > 1}
        else:
            return self._in_lazy_step(chain, step, run)
        analysed = step.analysed(tables, lazily=not chain.is_exact, counts_may_stop=counts_may_stop)
        positions = {i: path for i, path in enumerate(leaves) if path in tables}
        if named is not None:
            _check_named(chain, step, run, analysed, positions)
        self._warn(analysed, run)
        return analysed, [*positions]

    def _in_lazy_step(self, chain: Chain, step: DenseStep, run: Run) -> tuple[Analysed, list[int]]:
        """Its tables are those that this batch reads by row, and known ones that it leaves out."""
        analysed, tables = self.find(chain, step, run)
        paths = [*by_path(run.stored)]
        unread = [x for i, x in enumerate(paths) if analysed.is_unread(i)]
        if unread and tuple(paths) not in self._found:
            raise ValueError(
                f"This batch does not read {unread}, and a lazy run does not record which "
                "leaves are tables. Call trainer.init with an example batch, or name `tables`."
            )
        known = self.note(run.stored, tables)
        return analysed, [i for i, path in enumerate(paths) if path in known]

    def _warn(self, analysed: Analysed, run: Run) -> None:
        paths = [*by_path(run.stored)]
        for i in analysed.analysis.missed:
            position = analysed.twins.get(i, i)
            reason = analysed.reason(position)
            if reason and paths[position] not in self._warned:
                self._warned.add(paths[position])
                warn_at_users_call(dense_table_warning(paths[position], reason))


def _check_named(
    chain: Chain, step: DenseStep, run: Run, analysed: Analysed, tables: Mapping[int, LeafPath]
) -> None:
    """Raises unless each has a sparse gradient. One that is also read whole takes a dense step."""
    for path in tables.values():
        if path in step.loss.types.written:
            raise ValueError(f"The loss assigns to {path!r}, so leave it out of `tables`.")
        if holds_gradients_back(chain, run):
            raise _refusal(path, HELD_BACK_LAZILY)
    refused = {i: path for i, path in tables.items() if analysed.reason(i)}
    if refused and chain.is_exact:
        analysed = step.analysed(dict.fromkeys(refused.values()), lazily=True)
    for i, path in refused.items():
        reason = analysed.reason(i)
        if reason:
            raise _refusal(path, reason)


def _refusal(path: LeafPath, reason: str) -> ValueError:
    return ValueError(
        f"A table in `tables` cannot be trained by row: {path!r}{reason.removeprefix('it')}. Leave "
        "`tables` out, and the Trainer trains such a leaf densely; or give it another rule with "
        "optax.partition. To accumulate gradients, use microbatches."
    )
