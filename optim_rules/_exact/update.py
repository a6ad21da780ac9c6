"""Exact mode's `init` and `update`: a lazy step, with each listed row caught up first."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules._core.rule import Duplicates, Rule
from optim_rules._engine.stepper import Stepper, Update
from optim_rules._engine.traced import NotByRow, Traced
from optim_rules._engine.tree import RuleUpdate
from optim_rules._exact.analysis import Analysis, ByField, Layout
from optim_rules._exact.idle import Clock, find_gate
from optim_rules._exact.replay import recorded_scalars
from optim_rules._exact.stepping import CatchingUp, as_rows, check_gradient, set_back
from optim_rules._exact.table import ExactTable
from optim_rules._lazy import LazyUpdate
from optim_rules._program.graph import evaluate
from optim_rules._rows.row_sparse import RowSparse
from optim_rules._state import ClockedState, ExactState, Signature, filled, signed
from optim_rules._tree.paths import (
    Tree,
    by_path,
    check_shape,
    flatten,
    replace_by_path,
    shape_of,
    unboxed,
)
from optim_rules._tree.selection import Tables, select

State = ExactState | ClockedState
_LAST_COUNT = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True, eq=False)
class Exact(Update):
    """What `sparse.exact` returns as `update`.

    Attributes:
        idle_tx: what an absent row goes through, if that is not `tx` itself.
    """

    tx: optax.GradientTransformationExtraArgs
    tables: Tables
    idle_tx: optax.GradientTransformationExtraArgs | None = None
    _used: set[str] = dataclasses.field(default_factory=set)

    def init(self, params: Tree) -> State:
        inner = self.tx.init(params)
        paths, leaves, structure = flatten(params)
        tables = {paths[i]: leaves[i] for i in select(self.tables, paths, leaves)}
        for path, table in tables.items():
            if jnp.iscomplexobj(table):
                raise TypeError(f"The table {path!r} is complex; exact mode needs real ones.")
        # A stacked table, (field, id, ...), has a stamp for each id of each field.
        axes = {
            path: 2 if x.ndim > 2 and x.shape[0] < x.shape[1] else 1 for path, x in tables.items()
        }
        self._used.add("init")
        try:
            if self.idle_tx and 2 in axes.values():  # The real step may need whole fields too.
                with _explained():
                    Analysis(self.tx, trust_closures=False).layouts(params, axes)
            layouts = self._layouts(params, axes)
        except ByField:
            layouts = self._layouts(params, axes := dict.fromkeys(axes, 1))

        def like_params(arrays: Mapping[str, Any]) -> Tree:
            return unboxed(structure.unflatten(map(arrays.get, paths)))

        stamps = like_params({k: filled(x, 0, jnp.int32, axes=axes[k]) for k, x in tables.items()})
        history = {
            path: jnp.zeros(
                _history_shape(plan, math.prod(tables[path].shape[: axes[path]])), plan.dtype
            )
            for path, (plan, *_) in layouts.items()
            if plan.keeps_history
        }
        if self._rule and not history:
            return signed(ExactState(inner, stamps), Signature(self))
        clock = {"now": jnp.zeros((), jnp.int32)}
        return signed(ClockedState(inner, stamps, clock, like_params(history)), Signature(self))

    def run(
        self, gradients: Tree, state: Tree, params: Tree, extra: Mapping[str, Any], stepper: Stepper
    ) -> tuple[Tree, State]:
        if not isinstance(state, ExactState | ClockedState):
            raise TypeError(
                f"sparse.exact needs the state that its own init returned, got "
                f"{type(state).__name__}. To convert one, use export_slots and import_slots."
            )
        like = params if params is not None else jax.tree.map(_like, gradients, is_leaf=_is_sparse)
        tables, given = self.open(like, state), by_path(gradients)
        self._used.add("update")
        for path, gradient in given.items():
            check_gradient(path, gradient, tables.get(path))
        if absent := [k for k, x in tables.items() if k not in given and not x.plan.idle.is_still]:
            raise ValueError(f"In exact mode every table needs a gradient, but {absent} have None.")
        listed = {k: as_rows(given[k], table.axes) for k, table in tables.items() if k in given}
        gradients = replace_by_path(gradients, listed)

        if isinstance(state, ExactState):
            catching = CatchingUp(
                stepper.fused, tables=tables, later=state.now + 1, slot_order=self._slot_order
            )
            updates, inner = self._summing.run(gradients, state.inner, params, extra, catching)
            # The count stops at its last value, so from then on the stamps go back instead.
            stamps = set_back(catching.stamps, state.now == _LAST_COUNT, 1)
            new: State = ExactState(inner, replace_by_path(state.stamps, stamps))
        else:
            trace = self._lazy.trace if self.idle_tx is None else self._lazy.checked_trace
            with _explained():
                traced = trace(gradients, state.inner, params, extra)
            updates, new = self._step_traced(traced, flatten(gradients)[0], state, tables, stepper)
        dense = {
            k: x.todense()
            for k, x in by_path(updates).items()
            if _is_sparse(x) and not _is_sparse(given[k])
        }
        return replace_by_path(updates, dense), signed(new, Signature(self, _fingerprint(tables)))

    def _step_traced(
        self,
        traced: Traced,
        paths: list[str],
        state: ClockedState,
        tables: dict[str, ExactTable],
        stepper: Stepper,
    ) -> tuple[Tree, ClockedState]:
        gate = find_gate(traced)
        counts = True if gate is None else traced.value_of(gate.switch).astype(np.int32) == gate.on
        later = state.now + jnp.asarray(counts, np.int32)
        catching = CatchingUp(stepper.fused, tables=tables, later=later)
        updates, inner = self._lazy.step(traced, paths, catching)
        recorded = traced.call.tables if self.idle_tx is None else ()
        history = {paths[i]: self._record(traced, i, tables[paths[i]]) for i in recorded}
        is_full = later == _LAST_COUNT  # A ring keeps its places over 2**30 steps.
        return updates, ClockedState(
            inner,
            replace_by_path(state.stamps, set_back(catching.stamps, is_full, 2**30)),
            {"now": jnp.where(is_full, later - 2**30, later)},
            replace_by_path(state.history, history),
        )

    def open(self, params: Tree, state: State) -> dict[str, ExactTable]:
        """Each table, from `params`, which may have more leaves than this transformation sees."""
        stamps, history, arrays = by_path(state.stamps), by_path(state.history), by_path(params)
        if missing := [path for path in stamps if path not in arrays]:
            raise ValueError(
                f"The state has the tables {missing}, but the parameters only {[*arrays]}."
            )
        leaves, tables = flatten(state.inner)[1], {}
        for path, layout in self.layouts(params, state).items():
            plan, param, axes = layout.plan, arrays[path], stamps[path].ndim
            check_shape(path, "stamp array", stamps[path], "parameter", param.shape[:axes])
            for slot in (leaves[k] for k in layout.slots):
                check_shape(
                    path, "state's slot", slot, "parameter", param.shape[: max(slot.ndim, 1)]
                )
            expected = _history_shape(plan, stamps[path].size)[1:] if plan.keeps_history else ()
            if shape_of(history.get(path))[1:] != expected:
                raise ValueError(
                    f"The state keeps {'another' if path in history else 'no'} history for "
                    f"{path!r}, unlike this rule. Build sparse.exact as it was for init, with any "
                    "inject_hyperparams inside it."
                )
            offsets = tuple(leaves[k].astype(np.int32) - state.now for k in layout.counters)
            clock = Clock(state.now, offsets, history.get(path))
            tables[path] = ExactTable(
                plan, param, [leaves[k] for k in layout.slots], stamps[path], clock
            )
        self._check_signature(state, _fingerprint(tables))
        return tables

    def _check_signature(self, state: State, own: Any) -> None:
        if None in (own, state.signature.fingerprint) or own == state.signature.fingerprint:
            return
        message = (
            "The state's rows still owe steps to an optimizer with other arguments. Pass that "
            "one, and call sparse.flush with it before switching. To change an argument "
            "during a run, put a schedule or inject_hyperparams inside sparse.exact."
        )
        if not self._used:
            raise ValueError(message)
        # This one has a run of its own, and jit returns the signature of the first state it saw.
        warnings.warn(
            f"{message} If two runs only share a jitted function, all is well.", stacklevel=2
        )

    def layouts(self, params: Tree, state: State) -> dict[str, Layout]:
        def is_masked(x: Any) -> bool:
            return isinstance(x, optax.MaskedNode)

        if any(map(is_masked, jax.tree.leaves(state.stamps, is_masked))):
            keep = lambda stamps, param: stamps if is_masked(stamps) else param  # noqa: E731
            params = jax.tree.map(
                keep, state.stamps, params, is_leaf=lambda x: x is None or is_masked(x)
            )
        if self._rule and self._rule.name not in getattr(state.inner, "slots", ()):
            raise ValueError(f"The state is from another optimizer than {self._rule.name}.")
        layouts = self._layouts(params, {path: x.ndim for path, x in by_path(state.stamps).items()})
        if any(layout.size != len(flatten(state.inner)[1]) for layout in layouts.values()):
            raise ValueError(
                "The state is from another optimizer, or from other parameters. One with a step "
                "count for each parameter needs count_per_parameter inside sparse.exact."
            )
        return layouts

    def _layouts(self, params: Tree, axes: Mapping[str, int]) -> dict[str, Layout]:
        with _explained():
            return self._analysis.layouts(params, axes) if axes else {}

    def _record(self, traced: Traced, i: int, table: ExactTable) -> Any:
        """The table's history with this step's scalars, or None if it keeps none."""
        idle, (now, _, history) = self._analysis.idle_step(traced, i, table.axes), table.clock
        if idle.fingerprint != table.plan.idle.fingerprint:
            raise ValueError(
                "sparse.exact cannot tell what this transformation does to absent rows, since that "
                "depends on an optional extra argument. Make it a required keyword, and a scalar."
            )
        if history is None or not (nodes := recorded_scalars(idle)):
            return history
        scalars = [
            jnp.asarray(x).reshape(()).astype(history.dtype) for x in evaluate(nodes, traced.known)
        ]
        return history.at[now % len(history)].set(jnp.stack(scalars))

    @functools.cached_property
    def _rule(self) -> Rule | None:
        return self.tx.update.rule if isinstance(self.tx.update, RuleUpdate) else None

    @functools.cached_property
    def _analysis(self) -> Analysis:
        primitives = self._rule.primitives if self._rule else ()
        values = [x for primitive in primitives for x in primitive.hyperparameters.values()]
        is_injected = any(isinstance(x, jax.core.Tracer) for x in values)
        tx = self.tx._replace(update=self._reading(clip=None)) if self._rule else self.tx
        return Analysis(self.idle_tx or tx, bool(self._rule) and not is_injected, bool(self._rule))

    @functools.cached_property
    def _lazy(self) -> LazyUpdate:
        return LazyUpdate(self.tx)

    @functools.cached_property
    def _summing(self) -> RuleUpdate:
        """Our rule on the listed rows. Dense training sums the duplicates that it takes in turn."""
        assert self._rule is not None
        duplicates = self._rule.reading.duplicates
        duplicates = Duplicates.SUMMED if duplicates is Duplicates.IN_TURN else duplicates
        return self._reading(absent_rows_move=False, duplicates=duplicates)

    @functools.cached_property
    def _slot_order(self) -> list[int]:
        """A state has the slots by name, and our rule's step in the order of its primitives."""
        assert self._rule is not None
        return np.argsort([*map(self._rule.stored_name, self._rule.slots)]).tolist()

    def _reading(self, **changes: Any) -> RuleUpdate:
        assert self._rule is not None
        reading = dataclasses.replace(self._rule.reading, **changes)
        return RuleUpdate(dataclasses.replace(self._rule, reading=reading))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except NotByRow as reason:
        raise ValueError(
            "Exact mode needs a transformation that treats each row by itself, and this one mixes "
            f"rows: {reason}. Give the tables another rule with optax.partition, or train densely."
        ) from None


def _history_shape(plan: Any, num_rows: int) -> tuple[int, int]:
    return plan.longest_gap(num_rows), max(len(recorded_scalars(plan.idle)), 1)


def _fingerprint(tables: Mapping[str, ExactTable]) -> Any:
    steps = [table.plan.idle for table in tables.values()]
    return None if any(idle.is_traced for idle in steps) else tuple(x.fingerprint for x in steps)


def _is_sparse(x: Any) -> bool:
    return isinstance(x, RowSparse)


def _like(gradient: Any) -> Any:
    return (
        jax.ShapeDtypeStruct(gradient.shape, gradient.dtype) if _is_sparse(gradient) else gradient
    )
