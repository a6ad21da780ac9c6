"""What the rest of a step takes from families: lookups, and totals such as a gradient's norm."""

import collections
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import use_abstract_mesh

from optim_rules._backends.dispatch import run, run_all
from optim_rules._backends.division import Division
from optim_rules._backends.exchange import Arrival, Shares, exchange
from optim_rules._backends.movement import per_row
from optim_rules._backends.operations import Entries, IdGroups, MapRows, Operation, Source, StepRows
from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.accesses import Access, Write, fill_of
from optim_rules._engine.entries import Added, Part, entries_of, joined
from optim_rules._engine.expressions import Expression
from optim_rules._engine.families import Family, Summary
from optim_rules._engine.frame import Frame, Listed
from optim_rules._engine.fusing import Reduction
from optim_rules._program.graph import Node, Values
from optim_rules._program.row_function import RowType, one_row, trace_rows
from optim_rules._rows.ids import group
from optim_rules._step.totals import over_owners, reduced
from optim_rules._tree.paths import Static


class _Request(NamedTuple):
    """A member of a family, and a vector of ids into it."""

    family: Family
    member: int
    ids: jax.Array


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
    results = {x: own.finished(rows[x]).astype(x.aval.dtype) for x, own in reductions.items()}
    results |= {x: _arranged(frame, x, rows[x]) for x in plain + joining}
    return results | _from_owners(frame, spread)


def _entries(frame: Frame, lookups: Sequence[Node]) -> Iterator[Entries]:
    """A row for each id of each lookup, not yet read."""
    requests: dict[tuple[Family, Access, int], _Request] = {}
    for node in lookups:
        family, read = frame.reads[node]
        for member in read.rows.members.values():
            key = family, read.access, member
            if _is_among_listed(frame, node):
                frame.sources[key] = _from_listed(frame, *key)
            elif key not in frame.sources:
                ids = frame.lookup(family, read.access).read_ids.ravel()
                requests[key] = _Request(family, member, ids)
    frame.sources |= zip(requests, _members_at(frame, [*requests.values()]))
    for node in lookups:
        family, read = frame.reads[node]
        sources = tuple(frame.sources[family, read.access, k] for k in read.rows.members.values())
        entries = Entries(read.rows.function(frame.known), sources)
        yield _as_looked_up(
            frame, node, entries, frame.lookup(family, read.access).read_ids.ravel()
        )


def _as_looked_up(frame: Frame, lookup: Node, entries: Entries, ids: jax.Array) -> Entries:
    """With NaN if a member is spoiled, and the lookup's own fill for an id outside the table."""
    family, read = frame.reads[lookup]
    tables = (frame.lagging(family, k) for k in read.rows.members.values())
    spoils = [x.spoiled[member] for x, member in tables if x.spoiled is not None]
    fill = fill_of(lookup)
    fill = None if fill == 0 and read.rows.is_input and not spoils else fill
    if fill is None and not spoils:
        return entries
    parts = [entries] if fill is None else [entries, Entries.stored(ids == family.num_rows)]
    types = [RowType(x.shape, x.dtype) for part in parts for x in part.function.results]
    return Entries.composed(trace_rows(_amended, (spoils, Static(fill)), types), parts)


def _amended(shared: tuple[list[jax.Array], Static], rows: list[jax.Array]) -> list[jax.Array]:
    spoils, fill = shared
    row, *outside = rows
    if jnp.issubdtype(row.dtype, jnp.floating):
        row = sum((x.astype(row.dtype) for x in spoils), row)
    if outside:
        row = jnp.where(per_row(outside[0], row), jnp.asarray(fill.value, row.dtype), row)
    return [row]


def _is_among_listed(frame: Frame, lookup: Node) -> bool:
    """Whether a lookup reads rows that were fetched for the step, as one that lists them does."""
    family, read = frame.reads[lookup]
    listed = frame.listed.get(family)
    if listed is None or not listed.fetched.keys() >= {0, *read.rows.members.values()}:
        return False
    return read.access in map(_lookup_behind, listed.ids)


def _from_listed(frame: Frame, family: Family, access: Access, member: int) -> Source:
    listed = frame.listed[family]
    return Source(listed.fetched[member], _part_of(listed.groups.holder, listed, access))


def _part_of(vector: jax.Array, listed: Listed, access: Access) -> jax.Array:
    """From a number for each listed id, those for the ids of one lookup."""
    place = [_lookup_behind(x) for x in listed.ids].index(access)
    return lax.split(vector, [*map(len, listed.ids.values())])[place]


def _lookup_behind(part: Part | None) -> Access | None:
    """That of which some entries may be the gradient."""
    return part.access if isinstance(part, Write) and not part.replaces else None


def _alike(frame: Frame, requests: Sequence[_Request]) -> Iterator[tuple[list[int], Lagging, int]]:
    """The positions of requests that can be answered together, their tables, and the member."""
    found: dict[Hashable, list[int]] = collections.defaultdict(list)
    for i, (family, member, ids) in enumerate(requests):
        lagging, own = frame.lagging(family, member)
        row = one_row(lagging.tables[0].members[own], lagging.axes)
        held = frame.plan.held.get(family.arguments[member])
        division = frame.plan.exchanged.get(family)
        found[held and held.lagging, own, row, lagging.axes, division, ids.dtype].append(i)
    for positions in found.values():
        tables = [frame.lagging(*requests[i][:2]) for i in positions]
        lagging, member = tables[0]
        yield positions, lagging.with_tables(x.tables[0] for x, _ in tables), member


def _members_at(frame: Frame, requests: Sequence[_Request]) -> list[Source]:
    sources: dict[int, Source] = {}
    for positions, lagging, member in _alike(frame, requests):
        sources |= zip(positions, lagging.read(member, [requests[i].ids for i in positions]))
    return [sources[i] for i in sorted(sources)]


def _from_owners(frame: Frame, lookups: Sequence[Node]) -> Values:
    """No device sees another's ids or rows."""
    requests = []
    for node in lookups:
        family, read = frame.reads[node]
        ids = frame.plan.exchanged[family].spread(frame.lookup(family, read.access).read_ids)
        (member,) = read.rows.members.values()
        requests.append(_Request(family, member, ids))
    results = {}
    for positions, lagging, member in _alike(frame, requests):
        own = [requests[i] for i in positions]
        division = frame.plan.exchanged[own[0].family]
        with use_abstract_mesh(division.mesh):
            answers = _ask(lagging, member, own, division)
        for i, (family, _, ids), rows in zip(positions, own, answers):
            read = frame.reads[lookups[i]][1]
            frame.answers.setdefault(family, []).append(rows)
            with use_abstract_mesh(division.mesh):
                entries = Entries(read.rows.function(frame.known), (Source(rows),))
                entries = _as_looked_up(frame, read.node, entries, ids)
                rows = division.mapped(entries.function, [x.array for x in entries.sources])
            with use_abstract_mesh(division.auto):
                rows = division.unspread(rows, frame.lookup(family, read.access).ids.shape)
                results[read.node] = _arranged(frame, read.node, rows)
    return results


def _ask(
    lagging: Lagging, member: int, requests: Sequence[_Request], division: Division
) -> list[jax.Array]:
    """The current rows for spread ids, by one exchange."""

    def visit(
        lagging: Lagging, own: list[Table], _: None, arrivals: list[Arrival]
    ) -> tuple[None, list[Source]]:
        ids = [x.ids for x in arrivals]
        return None, lagging.with_tables(own).read(member, ids, [x.groups for x in arrivals])

    shares = [Shares(x.ids, None, division, x.family.extent) for x in requests]
    array = lagging.tables[0].members[member]
    row = jax.ShapeDtypeStruct(array.shape[lagging.axes :], array.dtype)
    return exchange(visit, shares, lagging.among([]), lagging.tables, answer=row)[1]


def _arranged(frame: Frame, node: Node, rows: jax.Array) -> jax.Array:
    """From a row for each id, the lookup's value."""
    family, read = frame.reads[node]
    lookup = frame.lookup(family, read.access)
    rows = rows.reshape(lookup.ids.shape + read.access.shape[family.axes :])
    return lookup.place(rows) if lookup.place else rows


def _with_entries(frame: Frame, node: Node) -> jax.Array:
    """A lookup in an array that the step has already added to."""
    family, read = frame.reads[node]
    ids = frame.lookup(family, read.access).read_ids.ravel()
    listed = frame.listed.get(family)
    if listed and _is_among_listed(frame, node) and listed.ids.keys() >= {*read.rows.parts}:
        ((groups, rows),) = _on_listed_rows(frame, [(family, read.rows)])
        holders = _part_of(groups.first, listed, read.access)
    else:
        ((groups, rows),) = _on_listed_rows(frame, [(family, read.rows)], ids)
        holders = groups.first[len(groups.first) - len(ids) :]
    entries = Entries.stored(rows).reindexed(lambda _: holders)
    return run(MapRows(_as_looked_up(frame, node, entries, ids)))[0]


def _on_listed_rows(
    frame: Frame, expressions: Sequence[tuple[Family, Expression]], also: jax.Array | None = None
) -> list[tuple[IdGroups, jax.Array]]:
    """Each expression on the rows that its entries or `also` list, at their first entries."""
    added = [frame.entries(family, x.parts) for family, x in expressions]
    ids: list[dict[Part | None, jax.Array]] = []
    groups: dict[int, IdGroups] = {}
    for i, ((family, _), own) in enumerate(zip(expressions, added)):
        listed = frame.listed.get(family)
        if also is None and listed and listed.ids.keys() >= own.keys():
            ids.append(listed.ids)
            groups[i] = listed.groups
        else:
            ids.append({part: x.ids for part, x in own.items()})
            ids[i] |= {} if also is None else {None: also}
    rest = [i for i in range(len(ids)) if i not in groups]
    vectors = (jnp.concatenate([*ids[i].values()]) for i in rest)
    groups |= zip(rest, group(vectors, [expressions[i][0].num_rows for i in rest]))

    operations = []
    for i, (family, expression) in enumerate(expressions):
        fetched = {} if i in rest else frame.listed[family].fetched
        wanted = [*expression.members.values()]
        requests = [_Request(family, k, groups[i].ids) for k in wanted if k not in fetched]
        others = iter(_members_at(frame, requests))
        members = tuple(Source(fetched[k]) if k in fetched else next(others) for k in wanted)
        entries = entries_of(expression, ids[i], added[i])
        operations.append(StepRows(expression.function(frame.known), groups[i], entries, members))
    results = [rows for (rows,), _ in run_all(operations)]
    frame.results += (x for x, (_, own) in zip(results, expressions) if own.members)
    return [(groups[i], rows) for i, rows in enumerate(results)]


def add_up(frame: Frame, totals: Mapping[Node, tuple[Family, Summary]]) -> Values:
    local = {node: x for node, x in totals.items() if x[0] not in frame.plan.exchanged}
    terms = _on_listed_rows(frame, [(family, x.term) for family, x in local.values()])
    results = {node: reduced(local[node][1].op, *own) for node, own in zip(local, terms)}
    spread = {}
    for node, (family, (op, term)) in totals.items():
        if node not in local:
            shares = frame.shares(family, term)
            assert shares is not None
            spread[node] = op, term.function(frame.known), shares
    results |= zip(spread, over_owners([*spread.values()]))
    return {node: x.astype(node.aval.dtype) for node, x in results.items()}


def term_entries(frame: Frame, family: Family, term: Expression) -> Added:
    """What one turn of a loop, or one device, adds to a sum."""
    if term.is_input:
        return joined(
            [*frame.entries(family, term.parts).values()], frame.plan.exchanged.get(family)
        )
    ((groups, rows),) = _on_listed_rows(frame, [(family, term)])
    rows = rows.reshape(len(rows), *rows.shape[family.axes :])
    return Added(jnp.where(groups.opens, groups.ids, -1), Entries.stored(rows))
