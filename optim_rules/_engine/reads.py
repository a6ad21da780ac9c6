"""A step's lookups in its families."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import use_abstract_mesh

from optim_rules._backends.dispatch import run, run_all
from optim_rules._backends.movement import per_row, take_rows, write_rows
from optim_rules._backends.operations import MapRows, Operation
from optim_rules._backends.sources import Entries, Source, row_types, unchanged
from optim_rules._catch_up.motion import Vectors
from optim_rules._engine.accesses import Access, Write, fill_of
from optim_rules._engine.entries import Part
from optim_rules._engine.families import Family, Read
from optim_rules._engine.frame import Frame, Listed
from optim_rules._engine.pooling import Reduction
from optim_rules._engine.requests import Request, members_at, members_from_owners
from optim_rules._engine.sums import on_listed_rows
from optim_rules._program.graph import Node, Values
from optim_rules._program.row_function import RowFunction, trace_rows
from optim_rules._tree.paths import Static


def look_up(frame: Frame, lookups: Sequence[Node], reductions: Mapping[Node, Reduction]) -> Values:
    """The values of some lookups, and of reductions over others. Equal ones share a call."""
    spread = [x for x in lookups if frame.reads[x][0] in frame.plan.exchanged]
    joining = [x for x in lookups if frame.reads[x][1].rows.inflows]
    plain = [x for x in lookups if x not in spread and x not in joining]
    fused = (path[0].node for x in reductions.values() for path in x.fusion.gathers)
    wanted = [*dict.fromkeys([*plain, *filter(frame.reads.__contains__, fused)])]
    entries = dict(zip(wanted, _entries(frame, wanted)))

    operations: list[Operation] = [MapRows(entries[x]) for x in plain]
    operations += [x.operation(frame.known, entries) for x in reductions.values()]
    rows = dict(zip([*plain, *reductions], jax.tree.leaves(run_all(operations))))
    rows |= {x: _with_entries(frame, x) for x in joining}
    if joining or not all(_is_among_listed(frame, x) for x in wanted):
        frame.results += rows.values()
    results = {x: own.finished(rows[x]).astype(x.dtype) for x, own in reductions.items()}
    results |= {x: _arranged(frame, x, rows[x]) for x in plain + joining}
    return results | _from_owners(frame, spread)


def _entries(frame: Frame, lookups: Sequence[Node]) -> Iterator[Entries]:
    """A row for each id of each lookup, not yet read."""
    requests: dict[tuple[Family, Access, int], Request] = {}
    for node in lookups:
        family, read = frame.reads[node]
        for member in read.rows.members.values():
            key = family, read.access, member
            if _is_among_listed(frame, node):
                frame.sources[key] = _from_listed(frame, *key)
            elif key not in frame.sources:
                ids = frame.lookup(family, read.access).read_ids.ravel()
                requests[key] = Request(family, member, ids)
    frame.sources |= zip(requests, members_at(frame, [*requests.values()]))
    for node in lookups:
        family, read = frame.reads[node]
        sources = tuple(frame.sources[family, read.access, k] for k in read.rows.members.values())
        ids = frame.lookup(family, read.access).read_ids.ravel()
        yield _filled(frame, node, _computed(frame, node, sources), ids)


def _computed(frame: Frame, lookup: Node, sources: Sequence[Source]) -> Entries:
    """The rows that a lookup reads, from those of its members, which may be spoiled."""
    family, read = frame.reads[lookup]
    function = read.rows.function(frame.known)
    spoils = _spoils(frame, family, read)
    if not spoils:
        return Entries(function, tuple(sources))
    return Entries.of(_of_spoiled, *sources, shared=(function, spoils))


def _spoils(frame: Frame, family: Family, read: Read) -> dict[int, jax.Array]:
    """0 or NaN, for those of a lookup's members that may be spoiled, by their places among them."""
    tables = enumerate(frame.lagging(family, k) for k in read.rows.members.values())
    return {k: x.spoiled[member] for k, (x, member) in tables if x.spoiled is not None}


def _of_spoiled(shared: tuple[RowFunction, dict[int, jax.Array]], rows: Vectors) -> Vectors:
    function, spoils = shared
    floats = (k for k in spoils if jnp.issubdtype(rows[k].dtype, jnp.floating))
    spoiled = {k: rows[k] + spoils[k].astype(rows[k].dtype) for k in floats}
    return function(*(spoiled.get(k, x) for k, x in enumerate(rows)))


def _filled(frame: Frame, lookup: Node, entries: Entries, ids: jax.Array) -> Entries:
    """Gives the lookup's fill to the rows of ids outside the table."""
    fill = fill_of(lookup)
    family, read = frame.reads[lookup]
    if fill is None or (fill == 0 and read.rows.is_input and not _spoils(frame, family, read)):
        return entries
    parts = [entries, Entries.stored(ids < 0)]
    return Entries.composed(trace_rows(_or_fill, Static(fill), row_types(parts)), parts)


def _or_fill(fill: Static, rows: Vectors) -> Vectors:
    row, is_outside = rows
    return [jnp.where(per_row(is_outside, row), jnp.asarray(fill.value, row.dtype), row)]


def _is_among_listed(frame: Frame, lookup: Node) -> bool:
    """Whether a lookup reads rows that were fetched for the step, as one that lists them does."""
    family, read = frame.reads[lookup]
    listed = frame.listed.get(family)
    if listed is None or not listed.fetched.keys() >= {0, *read.rows.members.values()}:
        return False
    return _gradient(listed, read.access) is not None


def _from_listed(frame: Frame, family: Family, access: Access, member: int) -> Source:
    listed = frame.listed[family]
    holders = _part_of(listed.holder, listed, _gradient(listed, access))
    return Source(listed.fetched[member], holders)


def _part_of(vector: jax.Array, listed: Listed, part: Part | None) -> jax.Array:
    """From a number for each listed id, those for the ids of one part."""
    return lax.split(vector, [*map(len, listed.ids.values())])[[*listed.ids].index(part)]


def _gradient(listed: Listed, lookup: Access) -> Write | None:
    """The listed entries that have a lookup's ids, as its gradient has."""
    writes = (x for x in listed.ids if isinstance(x, Write) and not x.replaces)
    return next((x for x in writes if x.access == lookup), None)


def _from_owners(frame: Frame, lookups: Sequence[Node]) -> Values:
    """The values of lookups in tables on a mesh. No device sees another's ids or rows."""
    requests = []
    for node in lookups:
        family, read = frame.reads[node]
        ids = frame.plan.exchanged[family].spread(frame.lookup(family, read.access).read_ids)
        (member,) = read.rows.members.values()
        requests.append(Request(family, member, ids))
    results = {}
    for node, request, rows in zip(lookups, requests, members_from_owners(frame, requests)):
        family, read = frame.reads[node]
        division = frame.plan.exchanged[family]
        frame.answers.setdefault(family, []).append(rows)
        with use_abstract_mesh(division.mesh):
            entries = _filled(frame, node, _computed(frame, node, [Source(rows)]), request.ids)
            rows = division.mapped(entries.function, [x.array for x in entries.sources])
        with use_abstract_mesh(division.auto):
            rows = division.unspread(rows, frame.lookup(family, read.access).ids.shape)
            results[node] = _arranged(frame, node, rows)
    return results


def _arranged(frame: Frame, node: Node, rows: jax.Array) -> jax.Array:
    """From a row for each id, the lookup's value."""
    family, read = frame.reads[node]
    lookup = frame.lookup(family, read.access)
    rows = rows.reshape(lookup.ids.shape + read.access.shape[family.axes :])
    return lookup.place(rows) if lookup.place else rows


def _with_entries(frame: Frame, node: Node) -> jax.Array:
    """The rows of a lookup in an array that the step has already written to."""
    family, read = frame.reads[node]
    ids = frame.lookup(family, read.access).read_ids.ravel()
    listed = frame.listed.get(family)
    only_sets = all(isinstance(x, Write) and x.replaces for x in read.rows.parts)
    if (
        only_sets
        and listed
        and not frame.joined_rows(family)
        and _is_among_listed(frame, node)
        and listed.ids.keys() >= {*read.rows.parts}
    ):
        entries = _after_setting(frame, family, read, listed)
    else:
        ((groups, rows),) = on_listed_rows(frame, [(family, read.rows)], ids)
        entries = Entries.stored(rows).reindexed(
            lambda _: groups.first[len(groups.first) - len(ids) :]
        )
    return run(MapRows(_filled(frame, node, entries, ids)))[0]


def _after_setting(frame: Frame, family: Family, read: Read, listed: Listed) -> Entries:
    """The rows of a lookup that follows `.at[ids].set`.

    A row is set by one entry at most, so a lookup can take that entry as it is, with no sum.
    """
    numbers = listed.groups.number
    parts = []
    for (write,), is_mask in read.rows.inflows.values():
        _, entries = frame.entries(family, [write])[write]
        groups = _part_of(numbers, listed, write)
        if is_mask:
            entries = Entries.stored(jnp.ones(len(groups), np.float32))
        places = jnp.arange(1, len(groups) + 1, dtype=np.int32)
        by_group = write_rows(jnp.zeros_like(numbers), groups, places)
        setters = take_rows(by_group, _part_of(numbers, listed, _gradient(listed, read.access)))
        parts.append(entries.reindexed(functools.partial(_picked, setters - 1)))
    members = (_from_listed(frame, family, read.access, k) for k in read.rows.members.values())
    parts += (Entries.of(unchanged, x) for x in members)
    return Entries.composed(read.rows.function(frame.known), parts)


def _picked(places: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.where(places < 0, -1, take_rows(index, places))
