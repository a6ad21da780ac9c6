"""What the rest of a step takes from families: lookups, and totals such as a gradient's norm."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import use_abstract_mesh

from optim_rules._backends.dispatch import gather, run_all
from optim_rules._backends.division import Division
from optim_rules._backends.exchange import alike
from optim_rules._backends.movement import per_row
from optim_rules._backends.operations import Entries, IdGroups, MapRows, Operation, Source, StepRows
from optim_rules._engine.cutting import Expression
from optim_rules._engine.entries import Added, Part, entries_of, joined
from optim_rules._engine.families import Family, Read, Summary
from optim_rules._engine.frame import Frame
from optim_rules._engine.owing import current_rows, rows_from_owners, spoil
from optim_rules._engine.planning import Holding
from optim_rules._grad.bags import even_bags, pooling
from optim_rules._grad.lookups import Lookup
from optim_rules._plan.row_axis import NEUTRAL
from optim_rules._program.graph import Node, Values
from optim_rules._rows.ids import group
from optim_rules._step.totals import over_owners

# A member of a family, and a vector of ids into it.
_Request = tuple[Family, int, jax.Array]


def pooled_by(read: Read, family: Family, users: Sequence[Node | None]) -> Node | None:
    """The sum over the last axis of a lookup's ids, if nothing else uses its rows."""
    node, user = read.node, users[0]
    if len(users) > 1 or user is None or user.op != "reduce_sum" or node.op != "gather":
        return None
    batch, row = read.access.indices[0].shape[:-1], read.access.shape[family.axes :]
    rank = len(batch)
    offsets = tuple(node.params["dimension_numbers"].offset_dims)
    is_whole = node.shape == batch + row and offsets == tuple(range(rank, len(node.shape)))
    is_plain = (
        read.rows.is_input and read.rows.members and node.aval.dtype in (np.float32, np.float64)
    )
    is_bag = rank and tuple(user.params["axes"]) == (rank - 1,) and batch[-1] > 1
    return user if is_whole and is_plain and is_bag and node.aval.sharding.mesh.empty else None


def look_up(frame: Frame, reads: Mapping[Node, tuple[Family, Read]]) -> Values:
    """The values of some lookups, or of their sums over bags. Those that are alike share a call."""
    lookups = {node: frame.lookup(family, x.access) for node, (family, x) in reads.items()}
    spread = {node: x for node, x in reads.items() if x[0] in frame.divisions}
    joining = {node: x for node, x in reads.items() if x[1].rows.inflows}
    plain = {node: x for node, x in reads.items() if node not in spread and node not in joining}

    sources = {
        node: _from_listed(frame, *x) for node, x in plain.items() if is_among_listed(frame, *x)
    }
    requests = {
        (node, k): (family, k, lookups[node].read_ids.ravel())
        for node, (family, read) in plain.items()
        if node not in sources
        for k in read.rows.members.values()
    }
    found = dict(zip(requests, _members_at(frame, [*requests.values()])))
    operations: list[Operation] = []
    for node, (_, read) in plain.items():
        own = sources.get(node) or [found[node, k] for k in read.rows.members.values()]
        if node is read.node:
            operations.append(MapRows(Entries(read.rows.function(frame.known), tuple(own))))
        else:
            operations.append(pooling(own[0], even_bags(lookups[node].ids.shape)))
    rows = dict(zip(plain, jax.tree.leaves(run_all(operations))))
    rows |= {node: _with_entries(frame, *x, lookups[node]) for node, x in joining.items()}
    rows = {node: _with_spoils(frame, *reads[node], x) for node, x in rows.items()}
    results = {node: _arranged(frame, node, *reads[node], x) for node, x in rows.items()}
    return results | _from_owners(frame, spread)


def is_among_listed(frame: Frame, family: Family, read: Read) -> bool:
    """Whether a lookup reads rows that were fetched for the step, as one that lists them does."""
    listed = frame.listed.get(family)
    if listed is None or read.rows.inflows:
        return False
    is_fetched = listed.fetched.keys() >= {*read.rows.members.values()}
    return is_fetched and read.access in (getattr(x, "access", None) for x in listed.ids)


def _from_listed(frame: Frame, family: Family, read: Read) -> list[Source]:
    ids, groups, fetched = frame.listed[family]
    place = [getattr(x, "access", None) for x in ids].index(read.access)
    sizes = [len(x) for x in ids.values()]
    holders = lax.split(groups.holder, sizes)[place]
    return [Source(fetched[k], holders) for k in read.rows.members.values()]


def _members_at(frame: Frame, requests: Sequence[_Request]) -> list[Source]:
    sources: dict[int, Source] = {}
    together: dict[Holding, dict[int, int]] = collections.defaultdict(dict)
    for i, (family, k, ids) in enumerate(requests):
        if held := frame.held.get(family.arguments[k]):
            together[held._replace(table=0)][i] = held.table
        else:
            sources[i] = Source(frame.arguments[family.arguments[k]], ids, family.axes)
    for (kind, ledger, _, member), tables in together.items():
        lagging = frame.ledgers[ledger].lagging(kind, [*tables.values()])
        sources |= zip(tables, current_rows(lagging, member, [requests[i][2] for i in tables]))
    return [sources[i] for i in range(len(requests))]


def _from_owners(frame: Frame, reads: Mapping[Node, tuple[Family, Read]]) -> Values:
    together: dict[tuple[Holding, Division], dict[Node, int]] = collections.defaultdict(dict)
    for node, (family, read) in reads.items():
        (k,) = read.rows.members.values()
        held = frame.held[family.arguments[k]]
        together[held._replace(table=0), frame.divisions[family]][node] = held.table
    results = {}
    for ((kind, ledger, _, member), division), nodes in together.items():
        lookups = [frame.lookup(reads[node][0], reads[node][1].access) for node in nodes]
        tables = [*nodes.values()]
        ids = [division.spread(x.read_ids) for x in lookups]
        with use_abstract_mesh(division.mesh):
            answers = rows_from_owners(
                frame.ledgers[ledger].lagging(kind, tables), member, ids, division
            )
            answers = [
                x
                if reads[node][1].rows.is_input
                else _mapped(reads[node][1].rows, frame.known, x, division)
                for node, x in zip(nodes, answers)
            ]
            answers = [_with_spoils(frame, *reads[node], x) for node, x in zip(nodes, answers)]
        for node, lookup, rows in zip(nodes, lookups, answers):
            with use_abstract_mesh(division.auto):
                rows = division.unspread(rows, lookup.ids.shape)
                results[node] = _arranged(frame, node, *reads[node], rows)
    return results


def _mapped(
    expression: Expression, known: Values, rows: jax.Array, division: Division
) -> jax.Array:
    """An expression of one member, on each device's own rows."""

    def own(function: Any, _: None, rows: jax.Array) -> tuple[None, jax.Array]:
        return None, function.map(rows)[0]

    return division.on_devices(own, expression.function(known), None, rows)[1]


def _arranged(frame: Frame, node: Node, family: Family, read: Read, rows: jax.Array) -> jax.Array:
    """From a row for each id, or for each bag, the node's value."""
    lookup = frame.lookup(family, read.access)
    row = read.access.shape[family.axes :]
    fill = read.node.params.get("fill_value") or 0
    may_miss = read.node.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    outside = lookup.read_ids == family.num_rows
    if node is not read.node:
        rows = rows.reshape(node.shape)
        if may_miss and fill != 0:
            rows += per_row(jnp.where(outside, fill, 0).astype(rows.dtype).sum(-1), rows)
    else:
        rows = rows.reshape(lookup.ids.shape + row)
        if may_miss and (fill != 0 or not read.rows.is_input):
            rows = jnp.where(per_row(outside, rows), jnp.asarray(fill, rows.dtype), rows)
        rows = lookup.place(rows) if lookup.place else rows
    return rows


def _with_spoils(frame: Frame, family: Family, read: Read, rows: jax.Array) -> jax.Array:
    for k in read.rows.members.values():
        if (held := frame.held.get(family.arguments[k])) and held.kind.may_spoil:
            rows = spoil(rows, frame.ledgers[held.ledger].spoiled[held.member])
    return rows


def _with_entries(frame: Frame, family: Family, read: Read, lookup: Lookup) -> jax.Array:
    """A lookup in an array that the step has already added to."""
    ids = lookup.read_ids.ravel()
    ((groups, rows),) = on_listed_rows(frame, [(family, read.rows)], ids)
    return gather([Source(rows, groups.first[len(groups.first) - len(ids) :])])[0]


def on_listed_rows(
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
        members = _members_at(
            frame, [(family, k, groups[i].ids) for k in expression.members.values()]
        )
        entries = entries_of(expression, ids[i], added[i])
        operations.append(
            StepRows(expression.function(frame.known), groups[i], entries, tuple(members))
        )
    return [(groups[i], rows) for i, ((rows,), _) in enumerate(run_all(operations))]


def add_up(frame: Frame, totals: Mapping[Node, tuple[Family, Summary]]) -> Values:
    local = {node: x for node, x in totals.items() if x[0] not in frame.divisions}
    terms = on_listed_rows(frame, [(family, x.term) for family, x in local.values()])
    results = {}
    for (node, (_, (op, _))), (groups, rows) in zip(local.items(), terms):
        neutral = jnp.asarray(NEUTRAL[op], rows.dtype)
        results[node] = getattr(lax, op)(jnp.where(groups.opens, rows, neutral), (0,))

    together: dict[Any, list[Node]] = collections.defaultdict(list)
    functions = {
        node: x.term.function(frame.known) for node, (_, x) in totals.items() if node not in local
    }
    for node, function in functions.items():
        together[totals[node][1].op, function.program, *map(id, function.scalars)].append(node)
    for (op, *_), nodes in together.items():
        shares = [frame.shares(totals[node][0], totals[node][1].term) for node in nodes]
        for positions in alike(shares):
            sums = over_owners(op, functions[nodes[0]], [shares[k] for k in positions])
            results |= zip((nodes[k] for k in positions), sums)
    return {node: x.astype(node.aval.dtype) for node, x in results.items()}


def term_entries(frame: Frame, family: Family, term: Expression) -> Added:
    """What one turn of a loop adds to a carry."""
    if term.is_input:
        return joined([*frame.entries(family, term.parts).values()], frame.divisions.get(family))
    ((groups, rows),) = on_listed_rows(frame, [(family, term)])
    rows = rows.reshape(len(rows), *rows.shape[family.axes :])
    return Added(jnp.where(groups.opens, groups.ids, -1), Source(rows))
