"""One table in exact mode: reading its rows as they are now, stepping them, and flushing it."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.dispatch import run
from optim_rules._backends.operations import Entries, Groups, Source, StepRows, Take, unchanged
from optim_rules._backends.xla.movement import read_rows
from optim_rules._engine.stepper import TableStep, taken_rows
from optim_rules._exact.idle import Clock
from optim_rules._exact.plan import Plan
from optim_rules._program.row_function import RowFunction, one_row, trace_rows
from optim_rules._rows.ids import group, id_dtype, split_fields
from optim_rules._rows.row_sparse import listing_of
from optim_rules._tree.paths import Static

# A flush works through about this many elements, and at most this many rows, at a time.
_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**20, 2**16


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["param", "slots", "stamps", "clock"],
    meta_fields=["plan"],
)
@dataclasses.dataclass(frozen=True)
class ExactTable:
    """A table's arrays. A row's stamp is the time that it has been brought up to."""

    plan: Plan
    param: Any
    slots: list[jax.Array]
    stamps: jax.Array
    clock: Clock

    @property
    def axes(self) -> int:
        return self.stamps.ndim

    @property
    def needs_read(self) -> bool:
        """Whether gradients must be taken through `rows`, and list what is `overdue`."""
        return self.plan.idle.moves or self.plan.length is None

    @property
    def period(self) -> int | None:
        """The number of steps in which every row is listed once, if that is needed."""
        history = self.clock.history
        return self.plan.longest_gap(self.stamps.size) if history is None else len(history)

    @property
    def overdue(self) -> tuple[jax.Array, int] | None:
        """Rows that this step must list, so that no gap grows too long, and their axes."""
        if (period := self.period) is None:
            return None
        size, dtype = -(-self.stamps.size // period), id_dtype(self.stamps.size)
        return (self.clock.now % period).astype(dtype) * size + jnp.arange(
            size, dtype=dtype
        ), self.axes

    def rows(self, ids: jax.Array, axes: int) -> Source:
        """The parameter's rows as they are now. Each distinct one is brought up to date once."""
        if not self.plan.idle.moves:
            return Source(self.param, ids, axes)
        fields, size = (*self.param.shape, 1)[:2]
        if axes < self.axes:
            inner = self.rows(split_fields(ids, fields, size), self.axes)
            rows = read_rows(inner.array, inner.index).reshape(ids.size, *self.param.shape[1:])
            return Source(rows, jnp.where((ids >= 0) & (ids < fields), _positions(ids), -1))
        if axes > self.axes:
            inner = self.rows(ids // size, self.axes)
            return Source(inner.array, inner.index * size + ids % size, axes)
        groups = group(ids, self.stamps.size)
        numbers = self._numbers(groups.ids)
        sources = numbers, [Source(x, groups.ids, axes) for x in (self.param, *self.slots)]
        stamps = Entries.of(unchanged, Source(self.stamps, groups.ids, axes))
        types = stamps.sources[0].row, jax.tree.map(lambda x: x.row, sources, is_leaf=_is_source)
        function = trace_rows(_current, (Static(self.plan), self.clock), types)
        flat, cleared = (
            tuple(jax.tree.leaves(sources, _is_source)),
            not isinstance(ids, jax.core.Tracer),
        )
        (rows,), _ = run(StepRows(function, groups, stamps, flat, (), Take.FIRST, axes, cleared))
        return Source(rows, groups.first)

    def before(self, step: TableStep, order: Any, later: jax.Array) -> TableStep:
        """Puts the catch-up in front of a step, with the stamps as one more slot.

        Args:
            order: the positions of this table's slots among the step's.
            later: the time after the step.
        """
        listing, arrays = listing_of(step.gradient), [*step.slots, self.stamps]
        read, only_fade = listing.read, len(self.plan.fades) == len(self.slots)
        is_reusable = read and only_fade and read.stamps is self.stamps and read.table is step.param
        numbers = read.rows if read and is_reusable else self._numbers(listing.groups.ids)
        types = (
            taken_rows(step.gradient, step.recipe),
            jax.tree.map(lambda x: x.row, numbers, is_leaf=_is_source),
            one_row(self.param, self.axes),
            [one_row(x, self.axes) for x in arrays],
        )
        shared = Static((self.plan, tuple(order))), self.clock, later, step.function
        function, sources = (
            trace_rows(_step, shared, types),
            tuple(jax.tree.leaves(numbers, _is_source)),
        )
        return step._replace(
            function=function, slots=arrays, sources=sources, skips_idle_rows=False
        )

    @jax.jit
    def flushed(self) -> "ExactTable":
        """With every row up to date. It works in place, a chunk of rows at a time."""
        if self.plan.idle.is_still:
            return dataclasses.replace(self, stamps=jnp.maximum(self.stamps, self.clock.now))
        num_rows, width = self.stamps.size, math.prod(self.param.shape[self.axes :])
        size = min(num_rows, _CHUNK_ROWS, -(-_CHUNK_ELEMENTS // max(width, 1)))
        positions, dtype = jnp.arange(size + 1, dtype=np.int32), id_dtype(num_rows)

        def chunk(k: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
            # The last chunk overlaps the one before, whose rows then have nothing to catch up on.
            ids = jnp.minimum(k * size, num_rows - size) + positions[:-1].astype(dtype)
            each = positions[:-1]
            groups = Groups(ids, each, each, ids, each, positions, positions[-1])
            numbers = dataclasses.replace(self, stamps=arrays[-1])._numbers(ids)
            entries = Entries.stored(ids)
            types = one_row(ids), jax.tree.map(lambda x: x.row, numbers, is_leaf=_is_source)
            rows = [one_row(x, self.axes) for x in arrays]
            function = trace_rows(_flush, (Static(self.plan), self.clock), (*types, rows))
            sources = tuple(jax.tree.leaves(numbers, _is_source))
            return run(
                StepRows(function, groups, entries, sources, tuple(arrays), Take.FIRST, self.axes)
            )[1]

        chunks = dtype(0), dtype(-(-num_rows // size))
        param, *slots, stamps = lax.fori_loop(
            *chunks, chunk, [self.param, *self.slots, self.stamps]
        )
        return dataclasses.replace(self, param=param, slots=slots, stamps=stamps)

    def _numbers(self, ids: jax.Array) -> tuple[list[Source], list[Source]]:
        return self.plan.coefficients(self.clock, read_rows(self.stamps, ids, self.axes))


def _is_source(x: Any) -> bool:
    return isinstance(x, Source)


def _positions(ids: jax.Array) -> jax.Array:
    return jnp.arange(ids.shape[0], dtype=np.int32)


def _moved(param: jax.Array, drift: jax.Array) -> jax.Array:
    return (param.astype(drift.dtype) + drift).astype(param.dtype)


def _current(shared: tuple[Static, Clock], rows: Any) -> list[jax.Array]:
    (plan, clock), (stamp, (numbers, (param, *slots))) = shared, rows
    return [_moved(param, plan.value.advance(clock, numbers, stamp, param, slots)[0])]


def _flush(shared: tuple[Static, Clock], rows: Any) -> list[jax.Array]:
    (plan, clock), (_, numbers, (param, *slots, stamp)) = shared, rows
    drift, slots = plan.value.advance(clock, numbers, stamp, param, slots)
    return [_moved(param, drift), *slots, jnp.maximum(stamp, clock.now)]


def _step(shared: tuple[Static, Clock, jax.Array, RowFunction], rows: Any) -> list[jax.Array]:
    (static, clock, later, step), (taken, numbers, param, (*slots, stamp)) = shared, rows
    plan, order = static.value
    slots = [slots[k] for k in order]
    if isinstance(numbers, jax.Array):  # The row as the loss read it.
        drift, new = numbers - param, plan.faded(clock, stamp, slots)
    else:
        drift, new = plan.advance(clock, numbers, stamp, param, slots)
    moved = _moved(param, drift)
    update, *slots = step(*taken, moved, *(x for _, x in sorted(zip(order, new))))
    wide = update.reshape(drift.shape).astype(drift.dtype)
    is_zeroed = moved.astype(drift.dtype) == -wide  # As by L1, and so it must be exactly.
    update = jnp.where(is_zeroed, -param.astype(drift.dtype), drift + wide).astype(update.dtype)
    # A stamp is never negative, but using it orders its write after its read.
    return [update, *slots, jnp.where(stamp < 0, stamp, later)]
