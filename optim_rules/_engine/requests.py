"""Reading the current rows of several tables, in as few calls as their types allow."""

import functools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import jax
from jax.sharding import use_abstract_mesh

from optim_rules._alike import map_alike
from optim_rules._backends.exchange import Arrival, Shares, exchange
from optim_rules._backends.sources import Source
from optim_rules._catch_up.choice import Table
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


def _kind(frame: Frame, request: Request) -> Hashable:
    """It is equal for requests that can be answered together."""
    family, member, ids = request
    lagging, own = frame.lagging(family, member)
    row = one_row(lagging.tables[0].members[own], lagging.axes)
    held = frame.plan.held.get(family.arguments[member])
    division = frame.plan.exchanged.get(family)
    return held and held.lagging, own, row, lagging.axes, division, ids.dtype


def members_at(frame: Frame, requests: Iterable[Request]) -> list[Source]:
    """The current rows for each request, on one device."""
    read = functools.partial(_read_together, frame)
    return map_alike(read, requests, key=functools.partial(_kind, frame))


def members_from_owners(frame: Frame, requests: Iterable[Request]) -> list[jax.Array]:
    """The same for tables on a mesh. The ids and the rows are spread."""
    ask = functools.partial(_ask_together, frame)
    return map_alike(ask, requests, key=functools.partial(_kind, frame))


def _read_together(frame: Frame, requests: list[Request]) -> list[Source]:
    lagging, member = _tables_of(frame, requests)
    ids = [x.ids for x in requests]
    rows = [own for x in requests if (own := frame.joined_rows(x.family, x.member))]
    if not rows:
        return lagging.read(member, ids)
    # The families are parts of one table, so one read serves them all.
    (source,) = lagging.among([0]).read(member, [joined_ids(ids, rows)])
    return [Source(source.array, x) for x in split(source.index, [*map(len, ids)])]


def _ask_together(frame: Frame, requests: list[Request]) -> list[jax.Array]:
    lagging, member = _tables_of(frame, requests)
    division = frame.plan.exchanged[requests[0].family]

    def visit(
        lagging: Lagging, own: list[Table], _: None, arrivals: list[Arrival]
    ) -> tuple[None, list[Source]]:
        ids = [x.ids for x in arrivals]
        return None, lagging.with_tables(own).read(member, ids, [x.groups for x in arrivals])

    shares = [Shares(x.ids, None, division, x.family.extent) for x in requests]
    array = lagging.tables[0].members[member]
    row = jax.ShapeDtypeStruct(array.shape[lagging.axes :], array.dtype)
    with use_abstract_mesh(division.mesh):
        return exchange(visit, shares, lagging.among([]), lagging.tables, answer=row)[1]


def _tables_of(frame: Frame, requests: list[Request]) -> tuple[Lagging, int]:
    """A table for each of some requests that are alike, and the member that they ask for."""
    tables = [frame.lagging(x.family, x.member) for x in requests]
    lagging, member = tables[0]
    return lagging.with_tables(x.tables[0] for x, _ in tables), member
