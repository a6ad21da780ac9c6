"""Bringing every row of some tables up to date, in place."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._alike import map_alike
from optim_rules._backends.dispatch import expects_kernels, run
from optim_rules._backends.division import Division
from optim_rules._backends.operations import IdGroups, StepElements
from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.idle import LAP, Clock
from optim_rules._catch_up.motion import LANES, Vectors
from optim_rules._catch_up.recorded import RecordedSeries
from optim_rules._catch_up.replay import Replay
from optim_rules._catch_up.tables import Lagging, Row, stamped
from optim_rules._jax import on_one_device
from optim_rules._program.row_function import one_row, trace_rows
from optim_rules._rows.ids import id_dtype
from optim_rules._tree.paths import Static, Tree

# A flush works through about this many elements, and at most this many rows, at a time.
_CHUNK_ELEMENTS = 2**20
_CHUNK_ROWS = 2**16
# From this length on, a table with one element a row is worked through as one vector. That
# takes a kernel, since XLA would copy the table.
_LONG = 2**16
_LONGEST_WINDOW = 2**14


def flushed(lagging: Lagging, divisions: Sequence[Division | None]) -> list[Table]:
    """The tables as dense training would hold them.

    If they owe nothing, that costs one pass over their stamps. On a mesh, each owner works through
    its own rows, and nothing is sent.
    """

    def usable(item: tuple[Table, Division | None]) -> Division | None:
        table, division = item
        return division if division and division.suits(table, lagging.axes) else None

    def together(own: list[tuple[Table, Division | None]]) -> list[Table]:
        return _by_owners(lagging.with_tables(table for table, _ in own), usable(own[0]))

    tables = lagging.tables
    if lagging.catch_up:
        tables = map_alike(together, zip(tables, divisions), key=usable)
    return [*map(lagging.with_nans, tables)]


@functools.partial(jax.jit, static_argnums=1)
def _by_owners(lagging: Lagging, division: Division | None) -> list[Table]:
    def own(group: Lagging, tables: list[Table], _: None) -> tuple[list[Table], None]:
        return _all_rows(group.with_tables(tables)), None

    if division is None:
        return _all_rows(lagging)
    return division.on_devices(own, lagging.among([]), lagging.tables)[0]


def _all_rows(lagging: Lagging) -> list[Table]:
    catch_up, _ = lagging.owed
    may_replay = isinstance(catch_up.head, Replay | RecordedSeries)
    has_kernel = expects_kernels() and not may_replay and lagging.seed is None

    def is_long_column(table: Table) -> bool:
        is_column = all(x.size == table.times.size >= _LONG for x in table.members)
        return is_column and has_kernel and on_one_device(*table.members)

    def together(tables: list[Table]) -> list[Table]:
        if is_long_column(tables[0]):
            return [_as_vector(lagging.among([]), x) for x in tables]
        return _by_chunks(lagging.with_tables(tables))

    return map_alike(together, lagging.tables, key=is_long_column)


def _by_chunks(lagging: Lagging) -> list[Table]:
    lengths = [x.times.size for x in lagging.tables]
    size = sum(x.members[0].size for x in lagging.tables)
    count = math.ceil(max(sum(lengths) / _CHUNK_ROWS, size / _CHUNK_ELEMENTS))

    def chunk(k: jax.Array, tables: list[Table]) -> list[Table]:
        shares = {n: _share(n, k, count) for n in set(lengths)}
        listed = [shares[n] for n in lengths]
        new = lagging.with_tables(tables).map_rows(_current_row, listed, writes=True)
        return [Table(x[:-1], x[-1]) for x in new]

    _, clock = lagging.owed
    are_behind = (x.times.min() != clock.now for x in lagging.tables)
    is_owed = functools.reduce(jnp.logical_or, are_behind, clock.now >= LAP)  # It may have lapped.
    passes = jnp.where(is_owed, np.int32(count), 0)
    return lax.fori_loop(np.int32(0), passes, chunk, lagging.tables)


def _as_vector(lagging: Lagging, table: Table) -> Table:
    """Flushes a table with one element a row.

    Many rows share a vector register, and each looks its coefficients up by its stamp.

    A pass tabulates a window of times, and takes the rows whose stamps lie in it.
    """
    catch_up, clock = lagging.owed
    now = clock.now
    arrays = tuple(x.ravel() for x in jax.tree.leaves(table))
    window = min(1 << table.times.size.bit_length() - 6, _LONGEST_WINDOW)
    oldest = _oldest(clock, arrays[-1])
    rows = [one_row(x) for x in arrays]

    def one_pass(k: jax.Array, arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        first = oldest + k * window
        times = first + jnp.minimum(jnp.arange(window, dtype=np.int32), now - first)
        numbers, structure = jax.tree.flatten(catch_up.tabulated(clock, times))
        # A kernel loads them a vector at a time.
        padding = [jnp.zeros(window, catch_up.idle.dtype)] * (-len(numbers) % LANES)
        matrix = jnp.stack([*numbers, *padding], axis=1) if numbers else None
        shared = lagging, first, times[-1], matrix, Static(structure)
        return tuple(run(StepElements(trace_rows(_flush_within, shared, rows), (), arrays)))

    arrays = lax.fori_loop(np.int32(0), -((oldest - now) // window), one_pass, arrays)
    new = jax.tree.unflatten(jax.tree.structure(table), arrays)
    return jax.tree.map(lambda x, old: x.reshape(old.shape), new, table)


def _oldest(clock: Clock, stamps: jax.Array) -> jax.Array:
    """The least of some stamps.

    On a CPU, XLA's own `min` is slower than this loop, and stores all that it reduces.
    """

    def take_in(k: jax.Array, oldest: jax.Array) -> jax.Array:
        return jnp.minimum(oldest, clock.reached(lax.dynamic_slice(stamps, [k * _LONG], [_LONG])))

    parts = np.int32(-(-len(stamps) // _LONG))
    return lax.fori_loop(np.int32(0), parts, take_in, jnp.full(_LONG, clock.now)).min()


def _flush_within(shared: Tree, rows: Vectors) -> Vectors:
    lagging, first, last, matrix, structure = shared
    *members, stamp = rows
    take = functools.partial(lax.dynamic_slice, matrix, allow_negative_indices=False)
    time = lagging.clock.reached(stamp)
    place = (time - first).reshape(())
    count = structure.value.num_leaves
    own = structure.value.unflatten(
        take((place, np.int32(k)), (1, 1)).ravel() for k in range(count)
    )
    new = _current_row(lagging, (own, [], Table(members, stamp)))
    return [jnp.where(time <= last, x, old) for x, old in zip(new, rows)]


def _current_row(lagging: Lagging, rows: Row) -> Vectors:
    """One row's members and its stamp, brought up to date."""
    _, clock = lagging.owed
    return [*lagging.current(rows), stamped(rows[-1].times, clock.now)]


def _share(num_rows: int, k: jax.Array, count: int) -> IdGroups:
    """The kth of `count` runs of rows. The last ones overlap, and so have less to catch up on."""
    size = -(-num_rows // count)
    dtype = id_dtype(num_rows)
    each = jnp.arange(size, dtype=np.int32)
    bounds = jnp.arange(size + 1, dtype=np.int32)
    start = jnp.minimum(jnp.minimum(k.astype(dtype), num_rows // size) * size, num_rows - size)
    ids = start + each.astype(dtype)
    return IdGroups(ids, each, each, ids, each, bounds, bounds[-1], each)
