"""Before the forward pass: finding a loss's lookups, and fetching each group's rows at once."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends.operations import Source
from optim_rules._catch_up.tables import Lagging
from optim_rules._grad.reading import Selected, Site, Tap, is_site
from optim_rules._program.graph import Graph, dependents, evaluate, ordered
from optim_rules._rows.ids import group
from optim_rules._rows.listing import Fetched
from optim_rules._tree.paths import LeafPath, Tree


class Lookups(NamedTuple):
    """What is known of a function's lookups before it runs. The lists have an item for each.

    Attributes:
        structure: that of the tree in which the interpreter takes taps and returns sites.
        sites: with types in place of arrays.
        rows: the up-to-date rows, or None for a lookup that reads its table by itself.
        fetched: for a table whose gradient lists just the rows that were fetched, those.
    """

    structure: Tree
    sites: list[Site]
    rows: list[Source | None]
    fetched: dict[LeafPath, Fetched]

    def taps(self, zeros: Mapping[int, jax.Array]) -> Tree:
        """What the interpreter takes, given the zeros of the lookups that are differentiated."""
        return self.structure.unflatten(Tap(zeros.get(i), x) for i, x in enumerate(self.rows))


def fetch(
    find_sites: Callable[[Sequence[Selected], Tree], Tree], tables: Sequence[Selected], dense: Tree
) -> Lookups:
    """Fetches for the lookups whose ids depend on no parameter, and that no control flow holds.

    Args:
        find_sites: runs the function on some tables and the other parameters, with no taps.
        tables: the selected tables.
        dense: the other parameters.
    """

    def unfetched(arrays: list[jax.Array], dense: Tree) -> Tree:
        return find_sites([x._replace(array=a, is_dry=True) for x, a in zip(tables, arrays)], dense)

    jaxpr, types = jax.make_jaxpr(unfetched, return_shape=True)([x.array for x in tables], dense)
    sites, structure = jax.tree.flatten(types, is_site)
    groups = {id(x.lagging): x.lagging for x in tables if x.lagging and x.lagging.is_stale}
    graph = Graph(jaxpr, opened=False)
    late = dependents(ordered(graph.outputs), [*graph.inputs, *graph.effects])
    nodes = jax.tree.unflatten(jax.tree.structure(sites), graph.outputs)
    early = {
        i: site.read_ids
        for i, site in enumerate(nodes)
        if (lagging := tables[site.number].lagging) and lagging.is_stale
        if site.axes == lagging.axes and site.read_ids not in late and not site.varying
    }
    ids = dict(zip(early, map(jnp.ravel, evaluate([*early.values()], {}))))
    rows, fetched = dict[int, Source](), dict[LeafPath, Fetched]()
    for lagging in groups.values():
        for frozen in (False, True):  # A gradient does not list the rows behind `stop_gradient`.
            wanted: dict[LeafPath, list[int]] = collections.defaultdict(list)
            for i, site in enumerate(sites):
                if site.frozen == frozen and (table := tables[site.number]).lagging is lagging:
                    wanted[table.path].append(i)
            # Where these are all the rows that a gradient lists, the step can use them too.
            whole = {k for k, own in wanted.items() if not frozen and ids.keys() >= set(own)}
            parts = {k: {i: ids[i] for i in own if i in ids} for k, own in wanted.items()}
            sources, found = _fetch_group(lagging, {k: x for k, x in parts.items() if x}, whole)
            rows |= sources
            fetched |= {path: found[path] for path in whole}
    return Lookups(structure, sites, [*map(rows.get, range(len(sites)))], fetched)


def _fetch_group(
    lagging: Lagging, ids: Mapping[LeafPath, Mapping[int, jax.Array]], whole: Collection[LeafPath]
) -> tuple[dict[int, Source], dict[LeafPath, Fetched]]:
    """From the ids of each table's lookups, their rows. Tables in `whole` add what is overdue."""
    parts = {k: [*x.values(), *(lagging.overdue(k) if k in whole else ())] for k, x in ids.items()}
    lengths = (lagging.tables[path].stamps.size for path in ids)
    found = lagging.fetch(dict(zip(ids, group(map(jnp.concatenate, parts.values()), lengths))))
    sources: dict[int, Source] = {}
    for path, (groups, rows, _) in found.items():
        firsts = lax.split(groups.first, [x.shape[0] for x in parts[path]])
        sources |= {i: Source(rows[lagging.shown], first) for i, first in zip(ids[path], firsts)}
    return sources, found
