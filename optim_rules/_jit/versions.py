"""The buffers behind deferred arrays, which successive results of a step share.

Of a call's old and new version, the buffers hold one, and the other has a patch that makes them its
own. The next call needs the buffers, by when the old version is usually gone. One that is still
alive then gets a copy.
"""

import contextlib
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
from jax.sharding import NamedSharding, PartitionSpec

from optim_rules._backends.division import Division
from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.idle import LAP, Clock
from optim_rules._catch_up.replay import recorded_scalars
from optim_rules._engine.commits import Commit, Undo
from optim_rules._engine.owing import Owing, caught_up, members_of
from optim_rules._engine.planning import Group, Kind
from optim_rules._interrupts import uninterrupted
from optim_rules._jax import with_x64

# Held while buffers change hands, since a checkpoint may be read on another thread.
LOCK = threading.RLock()
_serials = itertools.count()


class Patcher:
    """Applies the patches that one compiled step returns, each as a list of arrays."""

    def __init__(self, patch: Commit | Undo) -> None:
        leaves, self._structure = jax.tree.flatten(patch)
        places = {key: i for i, key in enumerate({id(x): x for x in leaves})}
        self._places = [places[id(x)] for x in leaves]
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
        return [*{id(x): x for x in jax.tree.leaves(patch)}.values()]

    @jax.numpy_dtype_promotion("standard")
    def _apply(self, tables: list[Table], arrays: list[jax.Array]) -> list[Table]:
        return jax.tree.unflatten(self._structure, [arrays[i] for i in self._places]).apply(tables)


class Patch(NamedTuple):
    patcher: Patcher
    arrays: list[jax.Array]


class Setting(NamedTuple):
    """The configuration under which some arrays were stepped, and so must be caught up."""

    has_x64: bool
    mesh: Any

    @classmethod
    def of(cls, table: jax.Array) -> "Setting":
        has_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
        return cls(has_x64, getattr(table.sharding, "mesh", None))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """A read may come from anywhere, even from inside a trace."""
        with (
            jax.core.eval_context(),
            with_x64(self.has_x64),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
            jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext(),
        ):
            yield


class Version:
    """A group's arrays as one call left them.

    Attributes:
        owing: None once every array has been read, and the buffers have gone on to another version.
        patch: what `owing` still needs to be this version.
        counts: the counts that the call returned, with which alone the clock goes on.
        steps_left: until a count or the clock nears its end.
        serial: greater for a later version.
        arrays: the deferred arrays that stand for it, while they are alive.
    """

    def __init__(self, kind: Kind, owing: Owing, steps_left: int) -> None:
        self.kind, self.steps_left = kind, steps_left
        self.serial = next(_serials)
        self.counts: Sequence[jax.Array] = ()
        self.owing: Owing | None = owing
        self.patch: Patch | None = None
        self.arrays: list[weakref.ref[Any]] = []
        self.setting = Setting.of(owing.tables[0].param)
        # A WeakSet would run Python as each version dies, and an interrupt is lost there.
        self._sharers = [weakref.ref(self)]

    def has_counts(self, counts: Sequence[Any]) -> bool:
        """Whether these are the counts that it left with. Only other objects need to be read."""
        assert self.owing is not None
        if all(x is y for x, y in zip(counts, self.counts)):
            return True
        now, offsets, counts = jax.device_get((*self.owing.clock[:2], counts))
        return all(int(now) + int(x) == int(y) for x, y in zip(offsets, counts))

    def settled(self, left_to: Patcher | None = None) -> Owing:
        """Its arrays, with its patch applied in place, unless the caller will apply that kind."""
        with LOCK:
            if self.patch and self.patch.patcher is not left_to:
                owing = self.alone()
                with uninterrupted():
                    tables = self.patch.patcher.in_place(owing.tables, self.patch.arrays)
                    self.owing, self.patch = owing._replace(tables=tables), None
        assert self.owing is not None
        return self.owing

    def alone(self) -> Owing:
        """Its buffers, once no other version needs them."""
        with LOCK:
            if sum(ref() is not None for ref in self._sharers) > 1:
                # Flax leaves states in reference cycles. This is cheaper than a copy.
                gc.collect(1)
            for other in [ref() for ref in self._sharers]:
                if other is not None and self.shares_with(other):
                    other._leave()
            self._sharers = [weakref.ref(self)]
        assert self.owing is not None
        return self.owing

    def blank_patch(self, patcher: Patcher) -> Patch:
        """One that writes nothing, and lies on its device as a call's would."""
        assert self.owing is not None
        now = self.owing.clock.now
        return Patch(
            patcher, jax.device_put(patcher.blank(), now.sharding if now.committed else None)
        )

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
            owing = self._copy()
            if self.patch:
                owing = owing._replace(
                    tables=self.patch.patcher.in_place(owing.tables, self.patch.arrays)
                )
            divisions = tuple(Division.of(x.param) for x in owing.tables)
            tables = _caught_up(self.kind, divisions, owing.tables, owing._replace(tables=[]))
            given = set()
            for x in unread:
                value = members_of(tables[x.table])[x.member]
                x.resolve(jnp.copy(value) if (x.table, x.member) in given else value)
                given.add((x.table, x.member))

    def _leave(self) -> None:
        if jax.process_count() == 1:
            self.read()
            self.owing, self.patch = None, None
        else:  # Another process may have freed this version, and so would join no collective.
            self.owing = self._copy()
        self._sharers = [weakref.ref(self)]

    def _copy(self) -> Owing:
        assert self.owing is not None
        return self.owing._replace(tables=jax.tree.map(jnp.copy, self.owing.tables))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
@jax.numpy_dtype_promotion("standard")
def _caught_up(
    kind: Kind, divisions: tuple[Division | None, ...], tables: list[Table], rest: Owing
) -> list[Table]:
    known = {k: x for k, x in enumerate(divisions) if x}
    return caught_up(rest._replace(tables=tables), kind, known)


def steps_allowed(counts: Sequence[int]) -> int:
    """How many steps can be made by row from these counts, none of which may stop on the way."""
    if min(counts, default=0) < 0:
        return 0
    return min(LAP - 1, np.iinfo(np.int32).max - 1 - max(counts, default=0))


def first_version(
    group: Group, members: Sequence[Sequence[jax.Array]], counts: Sequence[int]
) -> Version:
    """One that owes nothing, from each table's members, whose buffers it takes over."""
    types = owing_types(group, members)
    tables = [
        Table(param, slots, jnp.zeros(like.stamps.shape, np.int32, device=like.stamps.sharding))
        for (param, *slots), like in zip(members, types.tables)
    ]
    clock, spoiled = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types[1:])
    clock = clock._replace(offsets=tuple(map(np.int32, counts)))
    clock, spoiled = jax.device_put((clock, spoiled), types.spoiled.sharding)
    return Version(group.kind, Owing(tables, clock, spoiled), steps_allowed(counts))


def owing_types(group: Group, members: Sequence[Sequence[Any]]) -> Any:
    """An `Owing` of types, with shardings, for these members or their types."""

    def like(array: Any, shape: tuple[int, ...], dtype: Any, axes: int = 0) -> Any:
        sharding = getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=PartitionSpec(*sharding.spec[:axes]))
        elif not getattr(array, "committed", True):  # JAX is free to move it.
            sharding = None
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    catch_up, axes, _ = group.kind
    tables = []
    for own in members:
        param, *slots = (like(x, x.shape, x.dtype, x.ndim) for x in own)
        tables.append(Table(param, slots, like(own[0], param.shape[:axes], np.int32, axes)))
    first = members[0][0]
    ring = None
    if length := group.ring:
        columns = max(len(recorded_scalars(catch_up.idle)), 1)
        ring = like(first, (length, columns), catch_up.idle.dtype)
    count = like(first, (), np.int32)
    clock = Clock(count, (count,) * len(group.absence.counters), ring)
    return Owing(tables, clock, like(first, (len(members[0]),), np.float32))
