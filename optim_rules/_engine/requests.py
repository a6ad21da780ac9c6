"""Reading the current rows of several tables, in as few calls as their types allow."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax

from optim_rules._backends.operations import Source
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.families import Family
from optim_rules._engine.frame import Frame
from optim_rules._program.row_function import one_row
from optim_rules._rows.ids import joined_ids, split


class Request(NamedTuple):
    """A member of a family, and a vector of ids into it."""

    family: Family
    member: int
    ids: jax.Array


def alike(frame: Frame, requests: Sequence[Request]) -> Iterator[tuple[list[int], Lagging, int]]:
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


def members_at(frame: Frame, requests: Sequence[Request]) -> list[Source]:
    sources: dict[int, Source] = {}
    for positions, lagging, member in alike(frame, requests):
        ids = [requests[i].ids for i in positions]
        rows = [x for i in positions if (x := frame.joined_rows(*requests[i][:2]))]
        own = _from_joined(lagging, member, ids, rows) if rows else lagging.read(member, ids)
        sources |= zip(positions, own)
    return [sources[i] for i in sorted(sources)]


def _from_joined(
    lagging: Lagging, member: int, ids: Sequence[jax.Array], rows: Sequence[range]
) -> list[Source]:
    """One read for several families, which have these rows of a `Lagging`'s only table."""
    (source,) = lagging.among([0]).read(member, [joined_ids(ids, rows)])
    return [Source(source.array, x) for x in split(source.index, [*map(len, ids)])]
