"""Bringing every row of some tables up to date, in place."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.dispatch import expects_kernels, run
from optim_rules._backends.division import Division
from optim_rules._backends.operations import IdGroups, StepElements
from optim_rules._catch_up.choice import Numbers, Table
from optim_rules._catch_up.idle import LAP, Clock
from optim_rules._catch_up.motion import LANES, Vectors
from optim_rules._catch_up.recorded import RecordedSeries
from optim_rules._catch_up.replay import Replay
from optim_rules._catch_up.tables import Divisions, Lagging, stamped
from optim_rules._jax import on_one_device
from optim_rules._program.row_function import one_row, trace_rows
from optim_rules._rows.ids import id_dtype
from optim_rules._tree.paths import LeafPath, Static, Tree

# A flush works through about this many elements, and at most this many rows, at a time.
_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**20, 2**16
# From this length on, a table with one element a row is worked through as one vector. That
# takes a kernel, since XLA would copy the table.
_LONG = 2**16
_LONGEST_WINDOW = 2**14
_Tables = Mapping[LeafPath, Table]


def flushed(lagging: Lagging, divisions: Divisions) -> _Tables:
    """The tables. If they owe nothing, that costs one pass over their stamps.

    On a mesh, each owner works through its own rows, and nothing is sent.
    """
    parts: dict[Division | None, list[LeafPath]] = collections.defaultdict(list)
    for path, table in lagging.tables.items():
        division = divisions.get(path)
        parts[division if division and division.suits(table, lagging.axes) else None].append(path)
    found = (_by_owners(lagging.among(paths), x) for x, paths in parts.items())
    return {path: table for tables in found for path, table in tables.items()}


@functools.partial(jax.jit, static_argnums=1)
def _by_owners(lagging: Lagging, division: Division | None) -> _Tables:
    def own(group: Lagging, tables: _Tables, _: None) -> tuple[_Tables, None]:
        return _all_rows(dataclasses.replace(group, tables=tables)), None

    if division is None:
        return _all_rows(lagging)
    return division.on_devices(own, lagging.among([]), lagging.tables)[0]


def _all_rows(lagging: Lagging) -> _Tables:
    now, tables = lagging.clock.now, lagging.tables
    may_replay = isinstance(lagging.catch_up.head, Replay | RecordedSeries)
    if lagging.catch_up.idle.is_still:
        return {k: x._replace(stamps=stamped(x.stamps, now)) for k, x in tables.items()}
    vectors = {
        path: _as_vector(lagging.among([]), x)
        for path, x in tables.items()
        if x.param.size == x.stamps.size >= _LONG and all(y.size == x.param.size for y in x.slots)
        if expects_kernels() and on_one_device(x.param) and not may_replay
    }
    rest = lagging.among(tables.keys() - vectors.keys())
    return {**vectors, **(_by_chunks(rest) if rest.tables else {})}


def _by_chunks(lagging: Lagging) -> _Tables:
    lengths = {path: x.stamps.size for path, x in lagging.tables.items()}
    size = sum(x.param.size for x in lagging.tables.values())
    count = math.ceil(max(sum(lengths.values()) / _CHUNK_ROWS, size / _CHUNK_ELEMENTS))

    def chunk(k: jax.Array, tables: _Tables) -> _Tables:
        shares = {n: _share(n, k, count) for n in set(lengths.values())}
        listed = {path: shares[n] for path, n in lengths.items()}
        new = dataclasses.replace(lagging, tables=tables).map_rows(current_row, listed, writes=True)
        return {path: Table(x[0], x[1:-1], x[-1]) for path, x in new.items()}

    now, stamps = lagging.clock.now, (x.stamps for x in lagging.tables.values())
    may_have_lapped = now >= LAP
    is_owed = functools.reduce(jnp.logical_or, (x.min() != now for x in stamps), may_have_lapped)
    passes = jnp.where(is_owed, np.int32(count), 0)
    return lax.fori_loop(np.int32(0), passes, chunk, lagging.tables)


def _as_vector(lagging: Lagging, table: Table) -> Table:
    """Many rows share a vector register, and each looks its coefficients up by its stamp.

    A pass tabulates a window of times, and takes the rows whose stamps lie in it.
    """
    now, arrays = lagging.clock.now, tuple(x.ravel() for x in jax.tree.leaves(table))
    window = min(1 << table.stamps.size.bit_length() - 6, _LONGEST_WINDOW)
    oldest, rows = _oldest(lagging.clock, arrays[-1]), [one_row(x) for x in arrays]

    def one_pass(k: jax.Array, arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        first = oldest + k * window
        times = first + jnp.minimum(jnp.arange(window, dtype=np.int32), now - first)
        numbers, structure = jax.tree.flatten(lagging.catch_up.tabulated(lagging.clock, times))
        # A kernel loads them a vector at a time.
        padding = [jnp.zeros(window, lagging.catch_up.idle.dtype)] * (-len(numbers) % LANES)
        matrix = jnp.stack([*numbers, *padding], axis=1) if numbers else None
        shared = lagging, first, times[-1], matrix, Static(structure)
        return tuple(run(StepElements(trace_rows(_flush_within, shared, rows), (), arrays)))

    arrays = lax.fori_loop(np.int32(0), -((oldest - now) // window), one_pass, arrays)
    new = jax.tree.unflatten(jax.tree.structure(table), arrays)
    return jax.tree.map(lambda x, old: x.reshape(old.shape), new, table)


def _oldest(clock: Clock, stamps: jax.Array) -> jax.Array:
    """On a CPU, XLA's own `min` is slower than this loop, and stores all that it reduces."""

    def take_in(k: jax.Array, oldest: jax.Array) -> jax.Array:
        return jnp.minimum(oldest, clock.reached(lax.dynamic_slice(stamps, [k * _LONG], [_LONG])))

    parts = np.int32(-(-len(stamps) // _LONG))
    return lax.fori_loop(np.int32(0), parts, take_in, jnp.full(_LONG, clock.now)).min()


def _flush_within(shared: Tree, rows: Vectors) -> Vectors:
    (lagging, first, last, matrix, structure), (param, *slots, stamp) = shared, rows
    take = functools.partial(lax.dynamic_slice, matrix, allow_negative_indices=False)
    time = lagging.clock.reached(stamp)
    place, count = (time - first).reshape(()), structure.value.num_leaves
    own = structure.value.unflatten(
        take((place, np.int32(k)), (1, 1)).ravel() for k in range(count)
    )
    new = current_row(lagging, (own, Table(param, slots, stamp)))
    return [jnp.where(time <= last, x, old) for x, old in zip(new, rows)]


def current_row(lagging: Lagging, rows: tuple[Numbers, Table]) -> list[jax.Array]:
    """One row brought up to date: its parameter, its slots and its stamp."""
    (numbers, row), clock = rows, lagging.clock
    param, drift, slots = lagging.catch_up.advance(clock, numbers, row)
    slots = lagging.catch_up.faded(clock, row.stamps, slots)
    return [(param + drift).astype(row.param.dtype), *slots, stamped(row.stamps, clock.now)]


def _share(num_rows: int, k: jax.Array, count: int) -> IdGroups:
    """The kth of `count` runs of rows. The last ones overlap, and so have less to catch up on."""
    size, dtype = -(-num_rows // count), id_dtype(num_rows)
    each, bounds = jnp.arange(size, dtype=np.int32), jnp.arange(size + 1, dtype=np.int32)
    start = jnp.minimum(jnp.minimum(k.astype(dtype), num_rows // size) * size, num_rows - size)
    ids = start + each.astype(dtype)
    return IdGroups(ids, each, each, ids, each, bounds, bounds[-1], each)
