"""Reading rows of a selected table, with a tap: an added zero whose gradient is the rows'."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from optim_rules._backends.dispatch import run
from optim_rules._backends.operations import Bags, Entries, MapRows, PoolRows, Source, unchanged
from optim_rules._backends.xla.movement import per_row, replicate, to_mesh
from optim_rules._compat import bind, is_empty, never, on_one_device, vary, varying_axes
from optim_rules._grad.bags import pool, pool_with_tap
from optim_rules._grad.lookups import Lookup
from optim_rules._rows.ids import id_dtype

# These change where a table lies or what it is called, and none of its values.
PLACEMENTS = frozenset(
    "copy device_put layout_constraint name pvary reshard sharding_constraint".split()
)


class Current(Protocol):
    """What exact mode offers in place of a table."""

    @property
    def stamps(self) -> jax.Array: ...

    def rows(self, ids: jax.Array, axes: int) -> Source:
        """Up-to-date rows for a vector of ids that run through some leading axes."""

    @property
    def overdue(self) -> tuple[jax.Array, int] | None:
        """Ids that the gradient must list whether or not they are read, and their axes."""


@dataclasses.dataclass(frozen=True)
class Selected:
    """A selected table. In exact mode its rows are read through `current`."""

    path: str
    array: jax.Array
    current: Current | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Table:
    """Stands for a selected table. Being static, it passes through control flow unchanged.

    Attributes:
        deferred: casts and placements. A cast is applied to the rows, not the table.
        frozen: it is behind `stop_gradient`.
    """

    number: int
    deferred: tuple[JaxprEqn, ...] = ()
    frozen: bool = False

    @property
    def casts(self) -> tuple[Any, ...]:
        casts = (eqn for eqn in self.deferred if eqn.primitive.name not in PLACEMENTS)
        return tuple(eqn.params["new_dtype"] for eqn in casts)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["ids", "after", "bags", "read"],
    meta_fields=["number", "axes", "tap", "varying"],
)
@dataclasses.dataclass(frozen=True)
class Site:
    """A lookup that was found.

    Attributes:
        after: False, computed from the rows. If the gradient does not depend on them, as with a
            linear loss, this is what orders the table's update after the lookup.
        bags: how the rows were pooled, if they were. The tap then has a row for each bag.
        read: in exact mode, the up-to-date rows, where the update can use them.
        tap: its shape and dtype.
        varying: the manual axes along which the result varies.
    """

    ids: jax.Array
    after: jax.Array
    bags: Bags | None
    number: int
    axes: int
    tap: tuple[tuple[int, ...], Any]
    varying: frozenset[Hashable]
    read: Source | None = None

    def zero_tap(self) -> jax.Array:
        return vary(jnp.zeros(*self.tap), self.varying)

    def repeated(self) -> "Site":
        """From a site whose arrays a scan has stacked, one that stands for all the iterations."""
        shape, dtype = self.tap
        return dataclasses.replace(
            self, after=self.after.any(), read=None, tap=((len(self.after), *shape), dtype)
        )

    def skipped(self) -> "Site":
        """From the site's types, the site as it is in a branch that was not taken."""
        zeros = jax.tree.map(lambda x: vary(jnp.zeros(x.shape, x.dtype), self.varying), self)
        return dataclasses.replace(zeros, ids=zeros.ids - 1)


def is_site(x: Any) -> bool:
    return isinstance(x, Site)


@dataclasses.dataclass(frozen=True)
class Reader:
    """Each method that takes a tap, or None for it, returns a result and its `Site`.

    Attributes:
        mesh: the one in force outside the loss. JAX indexes on an Explicit mesh by switching to an
            Auto one, so values cross between the two.
        in_branch: inside a `cond`, which copies whatever the backward pass is to read.
    """

    tables: Sequence[Selected]
    mesh: Any = dataclasses.field(default_factory=jax.sharding.get_abstract_mesh)
    in_branch: bool = False

    def whole(self, table: Table) -> jax.Array:
        """The table's value, which in exact mode costs the table."""
        selected = self.tables[table.number]
        array = selected.array
        if selected.current is not None:
            ids = jnp.arange(len(array), dtype=id_dtype(len(array)))
            array = jnp.zeros_like(array) + _fetch(self._source(Table(table.number), ids, 1))
        return _replay(table.deferred, array)

    def only_row(self, number: int, tap: Any) -> tuple[jax.Array, Site | None]:
        """Any use of a table with one row is a lookup of that row."""
        ids = jnp.zeros(1, id_dtype(1))
        return self._tapped(Table(number), Lookup(ids, ids), self.whole(Table(number)), tap)

    def rows(
        self, table: Table, lookup: Lookup, eqn: JaxprEqn, operands: Sequence[Any], tap: Any
    ) -> tuple[jax.Array, Site | None]:
        selected, array = self.tables[table.number], self._placed(table)
        (plain,) = bind(eqn, [array, *operands])
        # XLA repeats a slice or a one-row gather inside each of its users, where nothing orders it
        # before the table's update, and then copies the table. It does a longer gather once.
        is_short = eqn.primitive.name != "gather" or lookup.ids.size == 1
        if selected.current is None and not is_short and not on_one_device(array):
            return self._tapped(table, lookup, plain, tap)
        ids = lookup.read_ids.ravel()
        ids = jnp.append(ids, jnp.zeros(1, ids.dtype)) if is_short else ids
        source = self._source(table, ids, lookup.axes)
        rows = _fetch(source)[:-1] if is_short else _fetch(source)
        rows = rows.reshape(lookup.ids.shape + array.shape[lookup.axes :])
        if lookup.fill != 0:
            inside = lookup.read_ids < math.prod(array.shape[: lookup.axes])
            rows = jnp.where(per_row(inside, rows), rows, jnp.asarray(lookup.fill, rows.dtype))
        rows = lookup.place(rows) if lookup.place else rows
        if not on_one_device(array):
            rows = jnp.zeros_like(plain) + rows
        rows, site = self._tapped(table, lookup, rows, tap)
        return rows, site if is_short else self._keeping(site, source)

    def pooled(self, table: Table, lookup: Lookup, bags: Bags, tap: Any) -> tuple[jax.Array, Any]:
        """The lookup's ids are a vector."""
        source = self._source(table, lookup.read_ids, lookup.axes)
        rows = Source(_fetch(source)) if self.in_branch and bags.weights is not None else source
        forward = dataclasses.replace(bags, casts=table.casts)
        pooled = pool(rows, forward) if tap is None else pool_with_tap(rows, forward, tap)
        site = self._site(table, lookup, pooled, (pooled.shape, pooled.dtype), bags)
        return pooled, self._keeping(site, source)

    def bag(self, table: Table, op: PoolRows, tap: Any) -> tuple[jax.Array, Site | None]:
        """An operation of `embedding_bag`."""
        rows, *others = op.entries.sources
        if not table.frozen:
            return self.pooled(table, Lookup(rows.index, rows.index), op.bags, tap)
        rows = self._source(table, rows.index, 1)
        rows = dataclasses.replace(
            rows, array=functools.reduce(jnp.astype, table.casts, rows.array)
        )
        return run(
            dataclasses.replace(op, entries=op.entries._replace(sources=(rows, *others)))
        ), None

    def _placed(self, table: Table) -> jax.Array:
        placements = [eqn for eqn in table.deferred if eqn.primitive.name in PLACEMENTS]
        return _replay(placements, self.tables[table.number].array)

    def _source(self, table: Table, ids: jax.Array, axes: int) -> Source:
        current, here = self.tables[table.number].current, jax.sharding.get_abstract_mesh()
        if current is None:
            return Source(self._placed(table), ids, axes)
        with jax.sharding.use_abstract_mesh(self.mesh):
            rows = current.rows(replicate(to_mesh(ids, self.mesh)), axes)
        return jax.tree.map(lambda x: to_mesh(x, here), rows)

    def _keeping(self, site: Site | None, source: Source) -> Site | None:
        selected = site and self.tables[site.number]
        if not (site and selected and selected.current) or self.in_branch:
            return site
        is_precise = selected.array.dtype.itemsize >= 4 and source.array is not selected.array
        keeps = (
            is_precise
            and on_one_device(selected.array)
            and site.axes == selected.current.stamps.ndim
        )
        return dataclasses.replace(site, read=source) if keeps else site

    def _tapped(
        self, table: Table, lookup: Lookup, rows: jax.Array, tap: Any
    ) -> tuple[jax.Array, Any]:
        row_shape = self.tables[table.number].array.shape[lookup.axes :]
        site = self._site(table, lookup, rows, (lookup.ids.shape + row_shape, rows.dtype), None)
        if tap is not None:
            tap = to_mesh(tap, jax.sharding.get_abstract_mesh())
            rows += lookup.place(tap) if lookup.place else tap
        return functools.reduce(jnp.astype, table.casts, rows), site

    def _site(
        self, table: Table, lookup: Lookup, rows: jax.Array, tap: Any, bags: Any
    ) -> Site | None:
        if table.frozen:
            return None
        varying, sharded = varying_axes(rows), any(jax.typeof(rows).sharding.spec)
        after = never(rows if sharded or is_empty(rows) else rows[(0,) * rows.ndim]).any()
        ids, after, bags = jax.tree.map(
            lambda x: to_mesh(vary(x, varying), self.mesh), (lookup.ids, after, bags)
        )
        return Site(ids, after, bags, table.number, lookup.axes, tap, varying)


def _fetch(rows: Source) -> jax.Array:
    return run(MapRows(Entries.of(unchanged, rows)))[0]


def _replay(equations: Sequence[JaxprEqn], array: jax.Array) -> jax.Array:
    for eqn in equations:
        with eqn.ctx.manager:
            (array,) = bind(eqn, [array])
    return array
