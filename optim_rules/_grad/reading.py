"""Reading rows of a selected table, with a tap: an added zero whose gradient is the rows'."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh

from optim_rules import _jax
from optim_rules._backends.dispatch import gather, run
from optim_rules._backends.division import Division
from optim_rules._backends.movement import replicate, to_mesh
from optim_rules._backends.operations import Bags, PoolRows, Source
from optim_rules._catch_up.tables import Lagging
from optim_rules._grad.bags import pool, pool_with_tap
from optim_rules._grad.lookups import Lookup
from optim_rules._jax import STATIC, bind, pytree, vary, varying_axes
from optim_rules._rows.ids import id_dtype
from optim_rules._tree.nodes import Shape
from optim_rules._tree.paths import LeafPath

# These change where a table lies or what it is called, and none of its values.
PLACEMENTS = frozenset(
    "copy device_put layout_constraint name pvary reshard sharding_constraint".split()
)


def is_deferred(eqn: JaxprEqn) -> bool:
    """Whether an operation on a whole table can wait for its rows: a cast or a placement."""
    if eqn.primitive.name == "convert_element_type":
        return jnp.issubdtype(eqn.params["new_dtype"], jnp.inexact)
    return eqn.primitive.name in PLACEMENTS and len(eqn.invars) == 1


class Selected(NamedTuple):
    """A selected table.

    Attributes:
        lagging: in exact mode, its group, through which it is read.
        division: set if its rows are read from their owners.
        is_dry: the run is only to find the lookups, so stale rows will do.
    """

    path: LeafPath
    array: jax.Array
    lagging: Lagging | None = None
    division: Division | None = None
    is_dry: bool = False


class Tap(NamedTuple):
    """What a lookup is given.

    Attributes:
        zeros: added to its rows, to be differentiated by. None if no gradient is wanted.
        rows: its rows, if they have been fetched.
        result: those rows, gathered or pooled, if that has been done with other lookups.
    """

    zeros: jax.Array | None = None
    rows: Source | None = None
    result: jax.Array | None = None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TableRef:
    """Stands for a selected table. Being static, it passes through control flow unchanged.

    Attributes:
        deferred: casts and placements. A cast is applied to the rows, not the table.
        frozen: it is behind `stop_gradient`.
    """

    number: int
    deferred: tuple[JaxprEqn, ...] = ()
    frozen: bool = False

    @property
    def casts(self) -> tuple[np.dtype, ...]:
        casts = (eqn for eqn in self.deferred if eqn.primitive.name not in PLACEMENTS)
        return tuple(eqn.params["new_dtype"] for eqn in casts)


@pytree
class Site:
    """A lookup that was found.

    Attributes:
        read_ids, ids: as in `Lookup`.
        after: False, computed from the rows. If the gradient does not depend on them, as with a
            linear loss, this is what orders the table's update after the lookup.
        bags: how the rows were pooled, if they were. The tap then has a row for each bag.
        number: that of the table.
        tap: its shape and dtype.
        varying: the manual axes along which the result varies.
        is_plain: its result follows from the ids and the table as it is stored, and nothing else.
        division: the table's, if the ids and the tap are spread.
    """

    read_ids: jax.Array
    ids: jax.Array
    after: jax.Array
    bags: Bags | None
    number: int = dataclasses.field(metadata=STATIC)
    axes: int = dataclasses.field(metadata=STATIC)
    tap: tuple[tuple[int, ...], np.dtype] = dataclasses.field(metadata=STATIC)
    varying: frozenset[Hashable] = dataclasses.field(metadata=STATIC)
    frozen: bool = dataclasses.field(metadata=STATIC)
    is_plain: bool = dataclasses.field(default=False, metadata=STATIC)
    division: Division | None = dataclasses.field(default=None, metadata=STATIC)

    def zero_tap(self) -> jax.Array:
        return self._zeros(*self.tap)

    def repeated(self) -> "Site":
        """From a site whose arrays a scan has stacked, one that stands for all the iterations."""
        shape, dtype = self.tap
        tap = (len(self.after), *shape), dtype
        return dataclasses.replace(self, after=self.after.any(), tap=tap)

    def skipped(self) -> "Site":
        """From the site's types, the site as it is in a branch that was not taken."""
        zeros = jax.tree.map(lambda x: self._zeros(x.shape, x.dtype), self)
        return dataclasses.replace(zeros, ids=zeros.ids - 1)

    def _zeros(self, shape: Shape, dtype: np.dtype) -> jax.Array:
        zeros = vary(jnp.zeros(shape, dtype), self.varying)
        return self.division.placed(zeros, self.ids.ndim - 1) if self.division and shape else zeros


Tapped = tuple[jax.Array, Site]


def is_site(x: object) -> bool:
    return isinstance(x, Site)


@dataclasses.dataclass(frozen=True)
class TableReader:
    """Each method that takes a `Tap`, or None for it, returns a result and its `Site`.

    Attributes:
        mesh: the one in force outside the loss. JAX indexes on an Explicit mesh by switching to an
            Auto one, so values cross between the two.
        in_branch: inside a `cond`, which copies whatever the backward pass is to read.
    """

    tables: Sequence[Selected]
    mesh: AbstractMesh = dataclasses.field(default_factory=get_abstract_mesh)
    in_branch: bool = False

    def whole(self, table: TableRef) -> jax.Array:
        """The table's value, which in exact mode costs the table."""
        selected = self.tables[table.number]
        array = selected.array
        if selected.lagging:
            ids = jnp.arange(len(array), dtype=id_dtype(len(array)))
            (rows,) = gather([self._source(TableRef(table.number), ids, 1)])
            array = jnp.zeros_like(array) + rows
        return _replay(table.deferred, array)

    def only_row(self, number: int, tap: Tap | None) -> Tapped:
        """Any use of a table with one row is a lookup of that row."""
        ids, table = jnp.zeros(1, id_dtype(1)), TableRef(number)
        return self._tapped(table, Lookup(ids, ids), self.whole(table), tap)

    def rows(
        self, table: TableRef, lookup: Lookup, eqn: JaxprEqn, operands: list[Any], tap: Tap | None
    ) -> Tapped:
        selected, array = self.tables[table.number], self._placed(table)
        # XLA repeats a slice or a one-row gather inside each of its users, where nothing orders it
        # before the table's update, and then copies the table. It does a longer gather once.
        is_short = eqn.primitive.name != "gather" or lookup.ids.size == 1
        is_plain = not is_short and self._is_as_stored(table)
        is_short = is_short and not (tap and tap.rows)
        plain = None if _jax.on_one_device(array) else bind(eqn, [array, *operands])[0]
        if plain is not None and not (selected.lagging or is_short):
            return self._tapped(table, lookup, plain, tap)
        ids, shape = lookup.read_ids.ravel(), lookup.ids.shape + array.shape[lookup.axes :]
        ids = jnp.append(ids, jnp.zeros(1, ids.dtype)) if is_short else ids
        if (rows := tap.result if tap else None) is None:
            (rows,) = gather([self._source(table, ids, lookup.axes, tap)])
        rows = lookup.filled((rows[:-1] if is_short else rows).reshape(shape), array.shape)
        rows = lookup.place(rows) if lookup.place else rows
        rows = rows if plain is None else jnp.zeros_like(plain) + rows
        rows, site = self._tapped(table, lookup, rows, tap)
        return rows, dataclasses.replace(site, is_plain=is_plain)

    def pooled(self, table: TableRef, lookup: Lookup, bags: Bags, tap: Tap | None) -> Tapped:
        """The lookup's ids are a vector."""
        forward, zeros = dataclasses.replace(bags, casts=table.casts), tap.zeros if tap else None
        if tap and tap.result is not None:
            pooled = tap.result if zeros is None else tap.result + zeros
        else:
            rows = self._source(table, lookup.read_ids, lookup.axes, tap)
            rows = (
                Source(gather([rows])[0]) if self.in_branch and bags.weights is not None else rows
            )
            pooled = pool(rows, forward) if zeros is None else pool_with_tap(rows, forward, zeros)
        site = self._site(table, lookup, pooled, pooled.shape, bags)
        is_plain = self._is_as_stored(table) and not table.casts
        return pooled, dataclasses.replace(site, is_plain=is_plain)

    def bag(self, table: TableRef, op: PoolRows, tap: Tap | None) -> Tapped:
        """An operation of `embedding_bag`."""
        rows, *others = op.entries.sources
        lookup = Lookup(rows.index, rows.index)
        if not table.frozen:
            return self.pooled(table, lookup, op.bags, tap)
        rows = self._source(table, rows.index, 1, tap)
        rows = Source(functools.reduce(jnp.astype, table.casts, rows.array), rows.index, rows.axes)
        pooled = run(dataclasses.replace(op, entries=op.entries._replace(sources=(rows, *others))))
        return pooled, self._site(table, lookup, pooled, pooled.shape, None)

    def _is_as_stored(self, table: TableRef) -> bool:
        is_placed = len(table.casts) < len(table.deferred)
        return not is_placed and _jax.on_one_device(self.tables[table.number].array)

    def _placed(self, table: TableRef) -> jax.Array:
        placements = [eqn for eqn in table.deferred if eqn.primitive.name in PLACEMENTS]
        return _replay(placements, self.tables[table.number].array)

    def _source(self, table: TableRef, ids: jax.Array, axes: int, tap: Tap | None = None) -> Source:
        (path, array, lagging, _, is_dry), here = self.tables[table.number], get_abstract_mesh()
        if lagging is None:
            return Source(self._placed(table), ids, axes)
        with use_abstract_mesh(self.mesh):
            ids = replicate(to_mesh(ids, self.mesh))
            known = Source(array, ids, axes) if is_dry else tap and tap.rows
            rows = known or lagging.read(path, ids, axes)
        return jax.tree.map(lambda x: to_mesh(x, here), rows)

    def _tapped(self, table: TableRef, lookup: Lookup, rows: jax.Array, tap: Tap | None) -> Tapped:
        row_shape = self.tables[table.number].array.shape[lookup.axes :]
        site = self._site(table, lookup, rows, lookup.ids.shape + row_shape, None)
        if tap and tap.zeros is not None:
            zeros = to_mesh(tap.zeros, get_abstract_mesh())
            rows += lookup.place(zeros) if lookup.place else zeros
        return functools.reduce(jnp.astype, table.casts, rows), site

    def _site(
        self, table: TableRef, lookup: Lookup, rows: jax.Array, shape: Shape, bags: Bags | None
    ) -> Site:
        varying, is_sharded = varying_axes(rows), any(jax.typeof(rows).sharding.spec)
        is_whole = is_sharded or _jax.is_empty(rows)
        some = rows if is_whole else lax.slice(rows, [0] * rows.ndim, [1] * rows.ndim)
        facts = table.number, lookup.axes, (shape, rows.dtype), varying, table.frozen
        site = Site(lookup.read_ids, lookup.ids, jnp.any(_jax.never(some)), bags, *facts)
        return jax.tree.map(lambda x: to_mesh(vary(x, varying), self.mesh), site)


def _replay(equations: Sequence[JaxprEqn], array: jax.Array) -> jax.Array:
    for eqn in equations:
        with eqn.ctx.manager:
            (array,) = bind(eqn, [array])
    return array
