"""Tables whose rows owe steps: reading the rows as they are now, and stepping them."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.dispatch import gather, run_all
from optim_rules._backends.division import Division
from optim_rules._backends.movement import read_rows
from optim_rules._backends.operations import IdGroups, Source, StepRows, Take
from optim_rules._catch_up.choice import CatchUp, Numbers, Table
from optim_rules._catch_up.idle import Clock
from optim_rules._catch_up.motion import Vectors
from optim_rules._jax import STATIC, pytree
from optim_rules._program.row_function import RowFunction, one_row, trace_rows
from optim_rules._rows.ids import group, id_dtype, split_fields
from optim_rules._rows.listing import Fetched
from optim_rules._tree.nodes import map_instances
from optim_rules._tree.paths import LeafPath, Tree

# For the tables on a mesh whose division is known.
Divisions = Mapping[LeafPath, Division]


def divisions_of(leaves: Mapping[LeafPath, object]) -> Divisions:
    return {path: division for path, x in leaves.items() if (division := Division.of(x))}


@pytree
class Lagging:
    """Tables whose absent rows lag behind one clock, and catch up in the same way.

    Attributes:
        axes: how many leading axes of a table its ids and stamps run through.
        shown: which of the fetched arrays a lookup reads: the parameter, or -1 for the last slot.
    """

    clock: Clock
    tables: Mapping[LeafPath, Table]
    catch_up: CatchUp = dataclasses.field(metadata=STATIC)
    axes: int = dataclasses.field(metadata=STATIC)
    shown: int = dataclasses.field(default=0, metadata=STATIC)

    @property
    def moves(self) -> bool:
        """Whether an absent row's parameter changes, and not only its slots."""
        return self.catch_up.idle.moves

    @property
    def is_stale(self) -> bool:
        """Whether what a lookup reads changes while a row is absent."""
        return self.moves or self.shown != 0

    @property
    def needs_read(self) -> bool:
        """Whether gradients must be taken at fetched rows, and list what is `overdue`."""
        return self.is_stale or self.catch_up.length is None

    def period(self, path: LeafPath) -> int | None:
        """The number of steps in which every row is listed once, if that is needed."""
        history, num_rows = self.clock.history, self.tables[path].stamps.size
        return self.catch_up.longest_gap(num_rows) if history is None else len(history)

    def overdue(self, path: LeafPath) -> list[jax.Array]:
        """The ids that this step must list so that no gap grows too long: one vector, or none."""
        if (period := self.period(path)) is None:
            return []
        num_rows = self.tables[path].stamps.size
        size, dtype = -(-num_rows // period), id_dtype(num_rows)
        return [(self.clock.now % period).astype(dtype) * size + jnp.arange(size, dtype=dtype)]

    def fetch(self, listed: Mapping[LeafPath, IdGroups]) -> dict[LeafPath, Fetched]:
        """Brings each distinct listed row up to date, once, and leaves the tables as they are.

        The arrays returned are the parameter if it moves, then its drift too if it is narrower
        than the arithmetic, then the coupled slots. Slots that only fade are left to the step.
        """
        is_needed = listed and (self.moves or self.catch_up.coupled)
        rows = self.map_rows(_fetch, listed, writes=False) if is_needed else {}
        return {k: Fetched(x, rows.get(k, []), self._origin(k)) for k, x in listed.items()}

    def holds(self, path: LeafPath, fetched: Fetched) -> bool:
        """Whether rows that a gradient carries were fetched from these very arrays."""
        return [*map(id, fetched.origin)] == [*map(id, self._origin(path))]

    def read(self, path: LeafPath, ids: jax.Array, axes: int) -> Source:
        """One table's rows as they are now, for ids that run through any of its leading axes."""
        param = self.tables[path].param
        if not self.is_stale:
            return Source(param, ids, axes)
        fields, size = (*param.shape, 1)[:2]
        if axes < self.axes:
            inner = self.read(path, split_fields(ids, fields, size), self.axes)
            rows = read_rows(inner.array, inner.index).reshape(ids.size, *param.shape[1:])
            positions = jnp.arange(ids.shape[0], dtype=np.int32)
            return Source(rows, jnp.where((ids >= 0) & (ids < fields), positions, -1))
        if axes > self.axes:
            inner = self.read(path, ids // size, self.axes)
            return Source(inner.array, inner.index * size + ids % size, axes)
        (groups,) = group([ids], [self.tables[path].stamps.size])
        return Source(self.fetch({path: groups})[path].rows[self.shown], groups.holder)

    def before(self, step: RowFunction, later: jax.Array, rows: Sequence[object]) -> RowFunction:
        """Makes a row's step start from its fetched values, and set its stamp to `later`.

        Args:
            step: `(*gradients, parameter, *slots)` to `(update, *slots)`.
            later: the time after the step.
            rows: the types of the result's inputs: the gradients, the fetched arrays, the
                parameter, and the slots with the stamp. It returns the update, slots and stamp.
        """
        return trace_rows(_step, (self.among([]), later, step), rows)

    def among(self, paths: Collection[LeafPath]) -> "Lagging":
        tables = {path: x for path, x in self.tables.items() if path in paths}
        return dataclasses.replace(self, tables=tables)

    def map_rows(
        self, function: Callable[..., Vectors], listed: Mapping[LeafPath, IdGroups], writes: bool
    ) -> dict[LeafPath, Vectors]:
        """Runs `function(self, (coefficients, row))` on the listed rows, and perhaps in place."""
        stamps = (Source(self.tables[k].stamps, x.ids, self.axes) for k, x in listed.items())
        numbers = self.catch_up.coefficients(self.clock, gather(stamps))
        row = jax.tree.map(lambda x: one_row(x, self.axes), self.tables[next(iter(listed))])
        types = map_instances(Source, lambda x: x.row, numbers[0]), row
        step = trace_rows(function, self.among([]), types)
        ops = []
        for (path, groups), (head, tail) in zip(listed.items(), numbers):
            arrays = tuple(jax.tree.leaves(self.tables[path]))
            read, written = ((), arrays) if writes else (arrays, ())
            op = StepRows(step, groups, None, (*head, *tail), read, written, Take.FIRST, self.axes)
            ops += [op.uncleared()]
        return {path: outputs + new for path, (outputs, new) in zip(listed, run_all(ops))}

    def _origin(self, path: LeafPath) -> list[jax.Array]:
        return [*jax.tree.leaves(self.tables[path]), self.clock.now]


def _fetch(lagging: Lagging, rows: tuple[Numbers, Table]) -> list[jax.Array]:
    (numbers, row), catch_up, aval = rows, lagging.catch_up, lagging.catch_up.idle.inputs[0].aval
    if row.param is None:
        row = row._replace(param=jnp.zeros((1, *aval.shape[lagging.axes :]), aval.dtype))
    param, drift, slots = catch_up.advance(lagging.clock, numbers, row)
    moved = [(param + drift).astype(aval.dtype), *([drift] if aval.dtype != drift.dtype else [])]
    return [*(moved if lagging.moves else []), *(slots[i - 1] for i in catch_up.coupled)]


def _step(shared: tuple[Lagging, jax.Array, RowFunction], rows: Tree) -> list[jax.Array]:
    (lagging, later, step), (gradients, fetched, param, (*slots, stamp)) = shared, rows
    slots = lagging.catch_up.faded(lagging.clock, stamp, slots)
    for i, slot in zip(reversed(lagging.catch_up.coupled), reversed(fetched)):
        slots[i - 1] = slot
    moved = fetched[0] if lagging.moves else param
    update, *slots = step(*gradients, moved, *slots)
    if lagging.moves:
        if param.dtype.itemsize < 4:  # The sum must round as dense training's, and only once.
            dtype = lagging.catch_up.idle.dtype
            new = moved.astype(dtype) + update.reshape(moved.shape).astype(dtype)
            update = new.astype(param.dtype).astype(dtype) - param.astype(dtype)
        else:
            drift = moved - param if param.dtype == lagging.catch_up.idle.dtype else fetched[1]
            wide = update.reshape(drift.shape).astype(drift.dtype)
            is_zeroed = moved.astype(drift.dtype) == -wide  # As by L1, and so it must be exactly.
            whole = jnp.where(is_zeroed, -param.astype(drift.dtype), drift + wide)
            update = whole.astype(update.dtype)
    return [update, *slots, stamped(stamp, later)]


def stamped(stamps: jax.Array, time: jax.Array) -> jax.Array:
    """A stamp is never negative, but using it orders its write after its read."""
    return jnp.where(stamps < 0, stamps, time)
