"""Reading rows of tables on a mesh from their owners, and listing their gradients for them."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from optim_rules._backends.division import Division
from optim_rules._backends.exchange import Arrival, Shares, exchange
from optim_rules._backends.operations import Source
from optim_rules._catch_up.tables import Lagging
from optim_rules._tree.paths import LeafPath, Tree


def ask_owners(
    division: Division,
    tables: Mapping[LeafPath, jax.Array],
    lagging: Lagging | None,
    ids: Mapping[LeafPath, jax.Array],
    axes: int,
) -> list[jax.Array]:
    """The current rows for each table's spread ids, by one exchange."""
    stale = lagging if lagging and lagging.is_stale else None

    def visit(group: Lagging | None, own: Tree, _: None, arrivals: Sequence[Arrival]) -> Tree:
        if group is None:
            return None, [Source(x, arrival.ids, axes) for x, arrival in zip(own, arrivals)]
        group = dataclasses.replace(group, tables=dict(zip(ids, own)))
        found = group.fetch({path: x.groups for path, x in zip(ids, arrivals)}).values()
        return None, [Source(x.rows[group.shown], x.groups.holder) for x in found]

    shares = [Shares(x, None, division, tables[path].shape[:axes]) for path, x in ids.items()]
    read, first = [(stale.tables if stale else tables)[path] for path in ids], tables[min(ids)]
    row = jax.ShapeDtypeStruct(first.shape[axes:], first.dtype)
    return exchange(visit, shares, stale and stale.among([]), read, answer=row)[1]
