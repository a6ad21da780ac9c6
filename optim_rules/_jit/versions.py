"""The buffers behind deferred arrays, which successive results of a step share.

Of a call's old and new version, the buffers hold one, and the other has a patch that makes them its
own. The next call needs the buffers, by when the old version is usually gone. One that is still
alive then gets a copy.
"""

import contextlib
import dataclasses
import functools
import gc
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from optim_rules._alike import distinct
from optim_rules._backends.division import Division
from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.flush import flushed
from optim_rules._catch_up.idle import LAP, Clock
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.commits import Commit, Undo
from optim_rules._engine.costs import best_ring
from optim_rules._engine.planning import Group, Kind
from optim_rules._interrupts import uninterrupted
from optim_rules._jax import NO_MESH, outside_any_trace, with_x64
from optim_rules._tree.nodes import Shape, Typed

# Held while buffers change hands, since a checkpoint may be read on another thread.
LOCK = threading.RLock()
_serials = itertools.count()


class Patcher:
    """Applies the patches that one compiled step returns, each as a list of arrays."""

    def __init__(self, patch: Commit | Undo) -> None:
        leaves, self._structure = jax.tree.flatten(patch)
        _, self._places = distinct(leaves)
        self.in_place = jax.jit(self._apply, donate_argnums=0)
        self._types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), patch)

    def blank(self) -> list[np.ndarray]:
        """The arrays of a commit that writes nothing."""
        arrays: dict[int, np.ndarray] = {}
        for place, x in zip(self._places, jax.tree.leaves(self._types.blank())):
            arrays.setdefault(place, x)
        return [*arrays.values()]

    @staticmethod
    def arrays_of(patch: Commit | Undo | None) -> list[jax.Array]:
        return distinct(jax.tree.leaves(patch))[0]

    @jax.numpy_dtype_promotion("standard")
    def _apply(self, tables: list[Table], arrays: list[jax.Array]) -> list[Table]:
        return jax.tree.unflatten(self._structure, [arrays[i] for i in self._places]).apply(tables)


class Patch(NamedTuple):
    patcher: Patcher
    arrays: list[jax.Array]


class Setting(NamedTuple):
    """The configuration under which some arrays were stepped, and so must be caught up."""

    has_x64: bool
    mesh: jax.sharding.Mesh

    @classmethod
    def of(cls, table: jax.Array) -> "Setting":
        has_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
        return cls(has_x64, getattr(table.sharding, "mesh", NO_MESH))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Restores it for a read, which may come from anywhere, even from inside a trace."""
        with (
            outside_any_trace(self.mesh),
            with_x64(self.has_x64),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
        ):
            yield


class Version:
    """A group's arrays as one call left them.

    Attributes:
        lagging: None once every array has been read, and another version has the buffers.
        patch: what `lagging` still needs to be this version.
        counts: the counts that the call returned, with which alone the clock goes on.
        steps_left: until a count or the clock nears its end.
        serial: greater for a later version.
        arrays: the deferred arrays that stand for it, while they are alive.
    """

    def __init__(self, lagging: Lagging, steps_left: int) -> None:
        self.kind = Kind.of(lagging.catch_up, lagging.axes)
        self.steps_left = steps_left
        self.serial = next(_serials)
        self.counts: Sequence[jax.Array] = ()
        self.lagging: Lagging | None = lagging
        self.patch: Patch | None = None
        self.arrays: list[weakref.ref[Any]] = []
        self.setting = Setting.of(lagging.tables[0].members[0])
        # A WeakSet would run Python as each version dies, and an interrupt is lost there.
        self._sharers = [weakref.ref(self)]

    @property
    def buffers(self) -> Lagging:
        """`lagging`, for a version that is known to have it still."""
        assert self.lagging is not None
        return self.lagging

    @property
    def num_arrays(self) -> int:
        """How many deferred arrays stand for it."""
        return sum(ref() is not None for ref in self.arrays)

    def has_counts(self, counts: Sequence[object]) -> bool:
        """Whether these are the counts that it left with. Only other objects need to be read."""
        if all(x is y for x, y in zip(counts, self.counts)):
            return True
        _, clock = self.buffers.owed
        now, offsets, given = jax.device_get((clock.now, clock.offsets, counts))
        return all(int(now) + int(x) == int(y) for x, y in zip(offsets, given))

    def settled(self, left_to: Patcher | None = None) -> Lagging:
        """Its arrays, with its patch applied in place, unless the caller will apply that kind."""
        with LOCK:
            if self.patch and self.patch.patcher is not left_to:
                lagging = self.alone()
                with uninterrupted():
                    tables = self.patch.patcher.in_place(lagging.tables, self.patch.arrays)
                    self.lagging = lagging.with_tables(tables)
                    self.patch = None
        return self.buffers

    def alone(self) -> Lagging:
        """Its buffers, once no other version needs them."""
        with LOCK:
            if sum(ref() is not None for ref in self._sharers) > 1:
                # Flax leaves states in reference cycles. This is cheaper than a copy.
                gc.collect(1)
            for other in [ref() for ref in self._sharers]:
                if other is not None and self.shares_with(other):
                    other.leave()
            self._sharers = [weakref.ref(self)]
        return self.buffers

    def blank_patch(self, patcher: Patcher) -> Patch:
        """One that writes nothing, and lies on its device as a call's would."""
        table = self.buffers.tables[0].members[0]
        sharding = table.sharding if table.committed else None
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=PartitionSpec())
        with jax.transfer_guard("allow"):
            return Patch(patcher, jax.device_put(patcher.blank(), sharding))

    def shares_with(self, other: "Version") -> bool:
        return other is not self and other._sharers is self._sharers

    def share_with(self, other: "Version") -> None:
        other._sharers = self._sharers
        self._sharers[:] = [*(x for x in self._sharers if x()), weakref.ref(other)]

    def read(self) -> None:
        """Gives each of its arrays its value. That leaves the buffers as they are."""
        with LOCK, self.setting.entered():
            unread = [x for ref in self.arrays if (x := ref()) is not None and x.is_unread]
            if not unread:
                return
            buffers = self._current()
            given = set()
            for key in [*buffers]:
                buffer = buffers.pop(key)  # A joined one is freed before the next is cut up.
                for x in (x for x in unread if (x.held.table, x.held.member) == key):
                    if x.held.start is not None:
                        with jax.transfer_guard("allow"):
                            x.resolve(lax.dynamic_slice_in_dim(buffer, x.held.start, len(x)))
                    else:
                        x.resolve(jnp.copy(buffer) if key in given else buffer)
                    given.add(key)

    def _current(self) -> dict[tuple[int, int], jax.Array]:
        """A copy of each member of each table, brought up to date."""
        lagging = self._copy()
        tables = lagging.tables
        if self.patch:
            tables = self.patch.patcher.in_place(tables, self.patch.arrays)
        divisions = tuple(Division.of(x.members[0]) for x in tables)
        tables = _caught_up(divisions, tables, lagging.with_tables([]))
        return {(i, k): x for i, table in enumerate(tables) for k, x in enumerate(table.members)}

    def leave(self) -> None:
        """Lets go of its buffers. Its arrays get copies."""
        if jax.process_count() == 1:
            self.read()
            self.lagging = None
            self.patch = None
        else:  # Another process may have freed this version, and so would join no collective.
            self.lagging = self._copy()
        self._sharers = [weakref.ref(self)]

    def _copy(self) -> Lagging:
        return self.buffers.with_tables(jax.tree.map(jnp.copy, self.buffers.tables))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
@jax.numpy_dtype_promotion("standard")
def _caught_up(
    divisions: tuple[Division | None, ...], tables: list[Table], rest: Lagging
) -> list[Table]:
    return flushed(rest.with_tables(tables), divisions)


def steps_allowed(counts: Sequence[int]) -> int:
    """How many steps can be made by row from these counts, none of which may stop on the way."""
    if min(counts, default=0) < 0:
        return 0
    return min(LAP - 1, np.iinfo(np.int32).max - 1 - max(counts, default=0))


def first_version(
    group: Group, members: Sequence[Sequence[jax.Array]], counts: Sequence[int]
) -> Version:
    """A version that owes nothing, from each table's members, whose buffers it takes over."""

    def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)

    types = lagging_types(group, members)
    tables = [Table([*own], jax.tree.map(zeros, x.stamps)) for own, x in zip(members, types.tables)]
    lagging = jax.tree.map(zeros, types.with_tables([])).with_tables(tables)
    if lagging.clock:
        offsets = tuple(x + count for x, count in zip(lagging.clock.offsets, counts))
        lagging = dataclasses.replace(lagging, clock=lagging.clock._replace(offsets=offsets))
    return Version(lagging, steps_allowed(counts))


def lagging_types(group: Group, members: Sequence[Sequence[Typed]]) -> Lagging:
    """A `Lagging` of types, with shardings. Each table's members are like these, but for length."""

    def like(array: Typed, shape: Shape, dtype: DTypeLike, axes: int = 0) -> Any:
        sharding = getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=PartitionSpec(*sharding.spec[:axes]))
        elif not getattr(array, "committed", True):  # JAX is free to move it.
            sharding = None
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    catch_up = group.absence.catch_up
    axes = group.kind.axes
    tables = []
    for own, length in zip(members, group.lengths):
        stamps = like(own[0], (length, *own[0].shape[1:axes]), np.int32, axes) if catch_up else None
        tables.append(
            Table([like(x, (length, *x.shape[1:]), x.dtype, x.ndim) for x in own], stamps)
        )
    first = members[0][0]
    spoiled = like(first, (len(members[0]),), np.float32) if group.absence.nan_check else None
    if catch_up is None:
        return Lagging(tables, axes, spoiled=spoiled)
    rows = max(x.num_rows for x in group.families)
    steps = best_ring(catch_up, rows, max(x.entries for x in group.families))
    ring = like(first, catch_up.ring_shape(steps), catch_up.idle.dtype) if steps else None
    count = like(first, (), np.int32)
    clock = Clock(count, (count,) * len(group.absence.counters), ring)
    return Lagging(tables, axes, catch_up, clock, spoiled)
