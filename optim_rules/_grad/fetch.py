"""Before the forward pass: finding a loss's lookups, and fetching each group's rows at once."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends.dispatch import run_all
from optim_rules._backends.operations import Entries, MapRows, Source, unchanged
from optim_rules._catch_up.tables import Lagging
from optim_rules._grad.bags import pooling
from optim_rules._grad.owners import ask_together
from optim_rules._grad.reading import Selected, Site, Tap, is_site
from optim_rules._program.graph import Graph, Values, dependents, evaluate, ordered
from optim_rules._rows.ids import group
from optim_rules._rows.listing import Fetched
from optim_rules._tree.paths import LeafPath, Tree


class Lookups(NamedTuple):
    """What is known of a function's lookups before it runs.

    Attributes:
        structure: that of the tree in which the interpreter takes taps and returns sites.
        sites: with types in place of arrays.
        rows: by the site's number, the up-to-date rows, unless it fetches for itself.
        results: likewise, what it returns before its tap is added.
        fetched: for a table whose gradient lists just the rows that were fetched, those.
    """

    structure: Tree
    sites: list[Site]
    rows: dict[int, Source]
    results: dict[int, jax.Array]
    fetched: dict[LeafPath, Fetched]

    def taps(self, zeros: Mapping[int, jax.Array]) -> Tree:
        """What the interpreter takes, given the zeros of the lookups that are differentiated."""
        taps = (
            Tap(zeros.get(i), self.rows.get(i), self.results.get(i)) for i in range(len(self.sites))
        )
        return self.structure.unflatten(taps)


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
    early = {i: x for i, x in enumerate(nodes) if x.read_ids not in late and not x.varying}
    values: Values = {}
    spread = {i: early.pop(i).read_ids for i, site in [*early.items()] if site.division}
    answers = ask_together(tables, sites, dict(zip(spread, evaluate([*spread.values()], values))))
    ids = {
        i: jnp.ravel(evaluate([site.read_ids], values)[0])
        for i, site in early.items()
        if (lagging := tables[site.number].lagging)
        and lagging.is_stale
        and site.axes == lagging.axes
    }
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
    ops = {}
    for i, site in early.items():
        table, needed = tables[site.number], jax.tree.leaves((site.read_ids, site.bags))
        is_current = i in rows or not (table.lagging and table.lagging.is_stale)
        if site.is_plain and is_current and late.isdisjoint(needed):
            read_ids, bags = jax.tree.map(
                lambda node: jnp.asarray(evaluate([node], values)[0]), (site.read_ids, site.bags)
            )
            source = rows.get(i) or Source(table.array, read_ids.ravel(), site.axes)
            ops[i] = pooling(source, bags) if bags else MapRows(Entries.of(unchanged, source))
    results = answers | dict(zip(ops, jax.tree.leaves(run_all(ops.values()))))
    return Lookups(structure, sites, rows, results, fetched)


def _fetch_group(
    lagging: Lagging, ids: Mapping[LeafPath, Mapping[int, jax.Array]], whole: Collection[LeafPath]
) -> tuple[dict[int, Source], dict[LeafPath, Fetched]]:
    """From the ids of each table's lookups, their rows. Tables in `whole` add what is overdue."""
    parts = {k: [*x.values(), *(lagging.overdue(k) if k in whole else ())] for k, x in ids.items()}
    lengths = (lagging.tables[path].stamps.size for path in ids)
    found = lagging.fetch(dict(zip(ids, group(map(jnp.concatenate, parts.values()), lengths))))
    sources: dict[int, Source] = {}
    for path, (groups, rows, _) in found.items():
        firsts = lax.split(groups.holder, [x.shape[0] for x in parts[path]])
        sources |= {i: Source(rows[lagging.shown], first) for i, first in zip(ids[path], firsts)}
    return sources, found
