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
from jax import lax

from optim_rules._core.rule import Duplicates, Rule
from optim_rules._engine.stepper import Applied, Stepper, TableStep, Update
from optim_rules._engine.traced import NotByRow, Traced
from optim_rules._engine.tree import RuleUpdate
from optim_rules._exact.analysis import Analysis, ByField, Layout
from optim_rules._exact.idle import Clock, find_gate
from optim_rules._exact.replay import recorded_scalars
from optim_rules._exact.table import ExactTable
from optim_rules._lazy import LazyUpdate
from optim_rules._program.graph import evaluate
from optim_rules._rows.row_sparse import RowSparse, listing_of, relisted, sealed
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
    """Attributes: `idle_tx` is what an absent row goes through, if that is not `tx` itself."""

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
        tables, given, now = self.open(like, state), by_path(gradients), state.now
        self._used.add("update")
        for path, gradient in given.items():
            _check_gradient(path, gradient, tables.get(path))
        if absent := [k for k, x in tables.items() if k not in given and not x.plan.idle.is_still]:
            raise ValueError(f"In exact mode every table needs a gradient, but {absent} have None.")
        listed = {k: _listed(given[k], table.axes) for k, table in tables.items() if k in given}
        gradients = replace_by_path(gradients, listed)

        history: dict[str, jax.Array] = {}
        if isinstance(state, ExactState):
            catching = _CatchingUp(stepper.fused, tables, self._slot_order, now + 1)
            updates, inner = self._summing.run(gradients, state.inner, params, extra, catching)
            # The count stops at its last value, so from then on the stamps go back instead.
            stamps = _set_back(catching.stamps, now == _LAST_COUNT, 1)
            new: State = ExactState(inner, replace_by_path(state.stamps, stamps))
        else:
            with _explained():
                trace = self._lazy.trace if self.idle_tx is None else self._lazy.checked_trace
                traced = trace(gradients, state.inner, params, extra)
            gate, paths = find_gate(traced), flatten(gradients)[0]
            later = now + (
                1 if gate is None else traced.value_of(gate.switch).astype(np.int32) == gate.on
            )
            catching = _CatchingUp(stepper.fused, tables, None, later.astype(np.int32))
            updates, inner = self._lazy.step(traced, paths, catching)
            if self.idle_tx is None:
                history = {k: self._record(traced, paths.index(k), tables[k]) for k in listed}
            is_full = catching.later == _LAST_COUNT  # A ring keeps its places over 2**30 steps.
            new = ClockedState(
                inner,
                replace_by_path(state.stamps, _set_back(catching.stamps, is_full, 2**30)),
                {"now": jnp.where(is_full, catching.later - 2**30, catching.later)},
                replace_by_path(state.history, history),
            )
        dense = {
            k: x.todense()
            for k, x in by_path(updates).items()
            if _is_sparse(x) and not _is_sparse(given[k])
        }
        return replace_by_path(updates, dense), signed(new, Signature(self, _fingerprint(tables)))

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


@dataclasses.dataclass(frozen=True)
class _CatchingUp(Stepper):
    """Collects the new stamps as it steps the tables."""

    tables: Mapping[str, ExactTable] = dataclasses.field(default_factory=dict)
    slot_order: list[int] | None = None
    later: Any = None
    stamps: dict[str, jax.Array] = dataclasses.field(default_factory=dict)

    def table(self, step: TableStep) -> tuple[RowSparse | Applied, list[jax.Array]]:
        table = self.tables[step.path]
        order = self.slot_order or range(len(step.slots))
        update, (*slots, self.stamps[step.path]) = super().table(
            table.before(step, order, self.later)
        )
        return sealed(update) if isinstance(
            update, RowSparse
        ) and table.plan.idle.moves else update, slots


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except NotByRow as reason:
        raise ValueError(
            "Exact mode needs a transformation that treats each row by itself, and this one mixes "
            f"rows: {reason}. Give the tables another rule with optax.partition, or train densely."
        ) from None


def _set_back(stamps: dict[str, jax.Array], wanted: jax.Array, steps: int) -> dict[str, jax.Array]:
    """A loop of one pass or none, since a `cond` would copy the stamps at every step."""

    def earlier(x: jax.Array) -> jax.Array:
        return jnp.where((x < 0) | (x > steps), x - steps, 0)  # A negative one has overflowed.

    passes = np.int32(0), wanted.astype(np.int32)
    return lax.fori_loop(*passes, lambda _, stamps: jax.tree.map(earlier, stamps), stamps)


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


def _listed(gradient: Any, axes: int) -> RowSparse:
    if not _is_sparse(gradient):
        gradient = RowSparse.from_rows(jnp.arange(len(gradient)), gradient, len(gradient))
    return relisted(gradient, axes)


def _check_gradient(path: str, gradient: Any, table: ExactTable | None) -> None:
    listing = listing_of(gradient) if _is_sparse(gradient) else None
    if listing and not table:
        raise ValueError(
            f"The gradient at {path!r} is sparse, but sparse.exact's `tables` does not select it, "
            "so it would be trained lazily. Select it, or route it elsewhere with optax.partition."
        )
    if listing and listing.stepped_lazily:
        raise ValueError(
            f"A lazy stage in front of sparse.exact has skipped the absent rows of {path!r}. Put "
            "the whole chain inside sparse.exact."
        )
    if table and table.needs_read and not (listing and listing.caught_up):
        raise ValueError(
            f"This rule changes rows while they are absent, so the gradient at {path!r} was taken "
            "at stale rows. Use sparse.value_and_grad(..., read=sparse.catch_up(tx, state)), with "
            "`tables` selecting this one."
        )
