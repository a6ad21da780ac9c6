"""Running a jaxpr with a tap, an added zero, on every lookup of a table.

The gradient by the taps is the gradient of the rows that were read. A first, abstract run finds
the lookups; taps and lookups are nested dicts, keyed by the position of their equation.
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from optim_rules._backends.xla.movement import to_mesh
from optim_rules._compat import bind, never, open_jaxpr, vary, varying_axes
from optim_rules._grad.lookups import Lookup, as_lookup, read_once
from optim_rules._rows.ids import id_dtype

# These change where a table lies or what it is called, and none of its values.
_PLACEMENTS = {
    "copy",
    "device_put",
    "layout_constraint",
    "name",
    "pvary",
    "reshard",
    "sharding_constraint",
}


@dataclasses.dataclass(frozen=True)
class Source:
    """A selected table. `drift` gives what exact mode still owes the rows with some ids."""

    path: str
    array: jax.Array
    drift: Callable[[jax.Array], jax.Array] | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Table:
    """Stands for a source. Being static, it passes through control flow unchanged.

    Attributes:
        deferred: casts and placements. A cast is applied to the rows, not the table.
        frozen: it is behind `stop_gradient`.
    """

    source: int
    deferred: tuple[JaxprEqn, ...] = ()
    frozen: bool = False


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["ids"], meta_fields=["source", "varying"]
)
@dataclasses.dataclass(frozen=True)
class Site:
    """A lookup that was found, and the manual axes along which its result varies."""

    ids: jax.Array
    source: int
    varying: frozenset[Hashable]

    def full(self, value: Any, row_shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return vary(jnp.full(self.ids.shape + row_shape, value, dtype), self.varying)


def is_site(x: Any) -> bool:
    return isinstance(x, Site)


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Evaluates jaxprs whose inputs include `Table`s.

    Attributes:
        mesh: the mesh in force outside the loss.
        caller: the user's call into the library function that is being run, to blame in errors.
    """

    sources: Sequence[Source]
    mesh: Any = dataclasses.field(default_factory=jax.sharding.get_abstract_mesh)
    caller: JaxprEqn | None = None

    def run(self, closed: Any, args: Sequence[Any], taps: Any) -> tuple[list[Any], dict[int, Any]]:
        """Returns the outputs and the sites. `taps` is None in the first run."""
        jaxpr, consts = open_jaxpr(closed)
        env = dict(zip(jaxpr.constvars, consts)) | dict(zip(jaxpr.invars, args))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [v.val if isinstance(v, Literal) else env[v] for v in variables]

        sites = {}
        for i, eqn in enumerate(jaxpr.eqns):
            inputs, info = read(eqn.invars), eqn.source_info
            names = source_info_util.current_name_stack() + info.name_stack
            with source_info_util.user_context(info.traceback, name_stack=names), eqn.ctx.manager:
                if any(isinstance(x, Table) for x in inputs):
                    outputs, sites[i] = self._with_table(eqn, inputs, taps and taps[i])
                else:
                    outputs = bind(eqn, inputs)
            env.update(zip(eqn.outvars, outputs))
        return read(jaxpr.outvars), sites

    def array(self, table: Table, *, cast: bool = True) -> jax.Array:
        array = self.sources[table.source].array
        for eqn in table.deferred:
            if cast or eqn.primitive.name in _PLACEMENTS:
                with eqn.ctx.manager:
                    (array,) = bind(eqn, [array])
        return array

    def tap_whole(self, source: int, tap: Any) -> tuple[jax.Array, Site]:
        """Any use of a table with one row is a lookup of that row."""
        array, ids = self.sources[source].array, jnp.zeros(1, id_dtype(1))
        return self._tap(Table(source), Lookup(ids, ids, lambda rows: rows), array, tap)

    def _with_table(self, eqn: JaxprEqn, inputs: list[Any], taps: Any) -> tuple[list[Any], Any]:
        name, options = eqn.primitive.name, eqn.params
        if name == "jit":
            inner = options["jaxpr"]
            origin = open_jaxpr(inner)[0].debug_info.func_src_info.partition(" at ")[2]
            caller = (self.caller or eqn) if _is_library(origin) else None
            return dataclasses.replace(self, caller=caller).run(inner, inputs, taps)
        if name in ("remat2", "checkpoint"):
            run = functools.partial(self.run, options["jaxpr"])
            prevent_cse = bool(options["prevent_cse"])
            return jax.checkpoint(run, prevent_cse=prevent_cse, policy=options["policy"])(
                inputs, taps
            )
        if name == "scan":
            return self._scan(eqn, inputs, taps)
        if name == "cond":
            return self._cond(eqn, inputs, taps)

        table, *operands = inputs
        if not isinstance(table, Table) or any(isinstance(x, Table) for x in operands):
            raise self._misuse(eqn, inputs)
        source = self.sources[table.source]
        is_cast = name == "convert_element_type" and jnp.issubdtype(
            options["new_dtype"], jnp.inexact
        )
        if is_cast or (name in _PLACEMENTS and not operands):
            return [dataclasses.replace(table, deferred=(*table.deferred, eqn))], None
        if name == "stop_gradient":
            if source.drift is None:
                return bind(eqn, [self.array(table)]), None
            return [dataclasses.replace(table, frozen=True)], None
        lookup = as_lookup(eqn, source.array.shape, operands)
        if lookup is None:
            raise self._misuse(eqn, inputs)
        array = self.array(table, cast=False)
        if name == "gather" and lookup.ids.size != 1:
            (rows,) = bind(eqn, [array, *operands])
        else:
            rows = read_once(eqn, lookup, array)
        rows, site = self._tap(table, lookup, rows, taps)
        for cast in table.deferred:
            if cast.primitive.name not in _PLACEMENTS:
                rows = rows.astype(cast.params["new_dtype"])
        return [rows], None if table.frozen else site

    def _tap(
        self, table: Table, lookup: Lookup, rows: jax.Array, tap: Any
    ) -> tuple[jax.Array, Site]:
        drift, varying = self.sources[table.source].drift, varying_axes(rows)
        # JAX indexes on an Explicit mesh by switching to an Auto one, so values cross between them.
        here = jax.sharding.get_abstract_mesh()
        if drift is not None:
            with jax.sharding.use_abstract_mesh(self.mesh):
                owed = drift(to_mesh(lookup.read_ids, self.mesh))
            owed = lookup.place(to_mesh(owed, here))
            rows = (rows.astype(owed.dtype) + owed).astype(rows.dtype)
        ids = vary(lookup.ids, varying)
        if rows.size:
            # If the gradient does not depend on the rows, as with a linear loss, XLA may order
            # the table's update before this lookup, and copies the table to allow that.
            sharded = any(jax.typeof(rows).sharding.spec)
            ids += never(rows if sharded else rows[(0,) * rows.ndim]).any().astype(ids.dtype)
        if tap is not None:
            rows += lookup.place(to_mesh(tap, here))
        return rows, Site(to_mesh(ids, self.mesh), table.source, varying)

    def _scan(self, eqn: JaxprEqn, inputs: list[Any], taps: Any) -> tuple[list[Any], Any]:
        body = eqn.params["jaxpr"]
        jaxpr, _ = open_jaxpr(body)

        # JAX versions disagree on scan's parameters, but scanned values always have one more axis.
        def count_unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner))

        num_carry = count_unscanned(eqn.outvars, jaxpr.outvars)
        first_scanned = count_unscanned(eqn.invars, jaxpr.invars)
        consts = inputs[: first_scanned - num_carry]
        start, xs = inputs[len(consts) : first_scanned], inputs[first_scanned:]
        if any(isinstance(x, Table) for x in xs):
            raise self._misuse(eqn, xs)

        def step(carry: list[Any], scanned: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            outputs, sites = self.run(body, [*consts, *carry, *scanned[0]], scanned[1])
            new_carry, ys = outputs[:num_carry], outputs[num_carry:]
            tables = [[x if isinstance(x, Table) else None for x in c] for c in (carry, new_carry)]
            if tables[0] != tables[1] or any(isinstance(y, Table) for y in ys):
                raise self._misuse(eqn, inputs)
            return new_carry, (ys, sites)

        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        carry, (ys, sites) = lax.scan(step, start, (xs, taps), **options)
        return [*carry, *ys], sites

    def _cond(self, eqn: JaxprEqn, inputs: list[Any], taps: Any) -> tuple[list[Any], Any]:
        index, *operands = inputs
        branches = eqn.params["branches"]
        found = [jax.eval_shape(functools.partial(self.run, b, operands, None)) for b in branches]
        if len({jax.tree.structure(outputs) for outputs, _ in found}) > 1:
            raise self._misuse(eqn, inputs)

        def padding(site: Site) -> Site:
            ids = site.full(len(self.sources[site.source].array), (), site.ids.dtype)
            return dataclasses.replace(site, ids=ids)

        def take(taken: int) -> tuple[list[Any], Any]:
            # Every branch must return every branch's sites: those not taken list no rows.
            sites = jax.tree.map(padding, [sites for _, sites in found], is_leaf=is_site)
            outputs, sites[taken] = self.run(branches[taken], operands, taps and taps[taken])
            return outputs, sites

        thunks = [functools.partial(take, i) for i in range(len(branches))]
        if eqn.params.get("branches_platforms"):
            raise self._misuse(eqn, inputs)
        return lax.switch(index, thunks)

    def _misuse(self, eqn: JaxprEqn, inputs: Sequence[Any]) -> ValueError:
        source = self.sources[next(x for x in inputs if isinstance(x, Table)).source]
        way_out = (
            "In exact mode rows are current only when looked up; use sparse.flush outside the loss."
            if source.drift
            else "If no gradient is wanted there, wrap it in jax.lax.stop_gradient."
        )
        return ValueError(
            f"The table {source.path!r} is used by `{eqn.primitive.name}` at "
            f"{_user_line(self.caller or eqn)}, which is not a lookup of rows, so its gradient is "
            "not sparse. For tied weights, leave it out of `tables` and train it densely. Apply "
            f"an L2 term or a scale to the looked-up rows, or use weight decay. {way_out}"
        )


def _is_library(file: str) -> bool:
    modules = map(sys.modules.get, ("jax", "flax", "equinox", "optax", "optim_rules"))
    return file.startswith(tuple(module.__path__[0] + os.sep for module in modules if module))


def _user_line(eqn: JaxprEqn) -> str:
    frames: Any = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    for frame in frames:
        if not _is_library(frame.file_name) and not frame.file_name.endswith("contextlib.py"):
            return f"{frame.file_name}:{frame.line_num} ({frame.function_name})"
    return "an unknown line"
