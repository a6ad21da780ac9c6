"""Arithmetic on the summed entries of each listed row, as for a gradient's norm."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends.dispatch import gather, run_all
from optim_rules._backends.operations import IdGroups, StepRows
from optim_rules._backends.sources import Entries, Source
from optim_rules._engine.entries import Added, Part, entries_of, joined
from optim_rules._engine.expressions import Expression
from optim_rules._engine.families import Family, Summary
from optim_rules._engine.frame import Frame
from optim_rules._engine.requests import Request, members_at
from optim_rules._jax import vary
from optim_rules._program.graph import Node, Values
from optim_rules._rows.ids import group
from optim_rules._rows.scope import gather_entries
from optim_rules._step.totals import NEUTRAL, over_owners, reduced


def on_listed_rows(
    frame: Frame, expressions: Sequence[tuple[Family, Expression]], also: jax.Array | None = None
) -> list[tuple[IdGroups, jax.Array]]:
    """Each expression on the rows that its entries or `also` list, at their first entries."""
    added = [frame.entries(family, x.parts) for family, x in expressions]
    ids: list[dict[Part | None, jax.Array]] = []
    groups: dict[int, IdGroups] = {}
    for i, ((family, _), own) in enumerate(zip(expressions, added)):
        listed = frame.listed.get(family)
        is_alone = not frame.joined_rows(family)
        if also is None and listed and is_alone and listed.ids.keys() >= own.keys():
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
        requests = [Request(family, k, groups[i].ids) for k in expression.members.values()]
        sources = members_at(frame, requests)
        members = tuple(_with_nans(frame, *pair) for pair in zip(requests, sources))
        entries = entries_of(expression, ids[i], added[i])
        operations.append(StepRows(expression.function(frame.known), groups[i], entries, members))
    results = [rows for (rows,), _ in run_all(operations)]
    frame.results += (x for x, (_, own) in zip(results, expressions) if own.members)
    return [(groups[i], rows) for i, rows in enumerate(results)]


def _with_nans(frame: Frame, request: Request, source: Source) -> Source:
    lagging, member = frame.lagging(request.family, request.member)
    return source if lagging.spoiled is None else Source(lagging.spoil(member, *gather([source])))


def add_up(frame: Frame, totals: Mapping[Node, tuple[Family, Summary]]) -> Values:
    local = {node: x for node, x in totals.items() if x[0] not in frame.plan.exchanged}
    terms = on_listed_rows(frame, [(family, x.term) for family, x in local.values()])
    results = {node: reduced(local[node][1].op, *own) for node, own in zip(local, terms)}
    spread = {}
    for node, (family, (op, term)) in totals.items():
        if node not in local:
            shares = frame.shares(family, term)
            assert shares is not None
            spread[node] = op, term.function(frame.known), shares
    results |= zip(spread, over_owners([*spread.values()]))
    for node, (_, (op, term)) in totals.items():
        if term.varies:  # Absent rows then add nothing only if they are not NaN.
            both = jnp.append(term.on_absent_row(frame.known, NEUTRAL[op]), results[node])
            results[node] = getattr(lax, op)(both, (0,))
    return {node: x.astype(node.dtype) for node, x in results.items()}


def term_entries(frame: Frame, family: Family, term: Expression) -> Added:
    """What one turn of a loop, or one device, adds to a sum."""
    if term.is_input:
        return joined(
            [*frame.entries(family, term.parts).values()], frame.plan.exchanged.get(family)
        )
    ((groups, rows),) = on_listed_rows(frame, [(family, term)])
    rows = rows.reshape(len(rows), *rows.shape[family.axes :])
    return Added(jnp.where(groups.opens, groups.ids, -1), Entries.stored(rows))


def of_all_devices(added: Added, axes: Sequence[str]) -> Added:
    """The entries that a `psum` over these axes adds up."""
    ids = added.ids
    rows = added.rows
    for axis in axes:
        ids, rows = (gather_entries(vary(x, frozenset([axis])), axis) for x in (ids, rows))
    return Added(ids, Entries.stored(rows))
