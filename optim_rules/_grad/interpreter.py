"""Running a jaxpr with a tap, an added zero, on every lookup of a table.

The gradient by the taps is the gradient of the rows that were read. A first, abstract run finds
the lookups, as `Site`s. Taps and sites are nested dicts, keyed by the position of their equation.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from optim_rules._backends.dispatch import operation_p
from optim_rules._backends.movement import replicate
from optim_rules._backends.operations import PoolRows
from optim_rules._grad.lookups import as_lookup, row_axes
from optim_rules._grad.owners import from_owners
from optim_rules._grad.pooling import Pending
from optim_rules._grad.reading import Site, TableReader, TableRef, is_deferred, is_site
from optim_rules._jax import bind, on_one_device, open_jaxpr, scan_parts
from optim_rules._program.blame import caller_of, use_of
from optim_rules._tree.paths import Tree

# An array, a `TableRef`, or a `Pending` lookup.
Value = Any
# A jaxpr's outputs, and its sites.
Ran = tuple[list[Value], Tree]


class _NotALookup(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Evaluates jaxprs whose inputs include `TableRef`s.

    Attributes:
        pools: lookups may be put off and pooled, which loses the order of their entries.
        caller: the user's call into the library function that is being run, to blame in errors.
    """

    reader: TableReader
    pools: bool
    caller: JaxprEqn | None = None

    def evaluate(self, closed: Any, args: Sequence[Value], taps: Tree) -> Ran:
        """`run`, with the value of any table among the outputs."""
        outputs, sites = self.run(closed, args, taps)
        return self._whole(outputs), sites

    def run(self, closed: Any, args: Sequence[Value], taps: Tree, *, inline: bool = False) -> Ran:
        """`taps` is None in the first run. Outputs may be `Pending` if the call is `inline`."""
        jaxpr, consts = open_jaxpr(closed)
        every_use = [*(v for eqn in jaxpr.eqns for v in eqn.invars), *jaxpr.outvars]
        uses = collections.Counter(v for v in every_use if not isinstance(v, Literal))
        env, sites = dict(zip(jaxpr.constvars, consts)), {}

        def tapped(function: Any, *key: int) -> Any:
            result, sites[key] = function(taps and taps[key])
            return result

        def settled(values: Sequence[Value], *key: int) -> list[Value]:
            new = {k: tapped(x.settle, *key, k) for k, x in enumerate(values) if _is_pending(x)}
            return [new.get(k, x) for k, x in enumerate(values)]

        def read(variables: Sequence[Var | Literal]) -> list[Value]:
            return [v.val if isinstance(v, Literal) else env[v] for v in variables]

        def write(variables: Sequence[Var | Literal], values: Sequence[Value], i: int) -> None:
            for k, (v, x) in enumerate(zip(variables, values)):
                env[v] = tapped(x.settle, i, 2, k) if _is_pending(x) and uses[v] != 1 else x

        def step(i: int, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
            pending = [x for x in inputs if _is_pending(x)]
            has_table = any(isinstance(x, TableRef) for x in inputs)
            if eqn.primitive.name == "jit" and (pending or has_table):
                return tapped(functools.partial(self._call, eqn, inputs), i, 1)
            if len(pending) == 1 and not has_table and (result := pending[0].through(eqn, inputs)):
                return [result if _is_pending(result) else tapped(result, i, 1)]
            inputs = settled(inputs, i, 0)
            if has_table:
                return tapped(functools.partial(self._with_table, eqn, inputs), i, 1)
            return bind(eqn, inputs)

        write(jaxpr.invars, args, -1)
        for i, eqn in enumerate(jaxpr.eqns):
            info = eqn.source_info
            names = source_info_util.current_name_stack() + info.name_stack
            with source_info_util.user_context(info.traceback, name_stack=names), eqn.ctx.manager:
                write(eqn.outvars, step(i, eqn, read(eqn.invars)), i)
        outputs = read(jaxpr.outvars)
        return outputs if inline else settled(outputs, len(jaxpr.eqns), 0), sites

    def _call(self, eqn: JaxprEqn, inputs: list[Value], taps: Tree) -> Ran:
        inside = dataclasses.replace(self, caller=caller_of(eqn, self.caller))
        return inside.run(eqn.params["jaxpr"], inputs, taps, inline=True)

    def _with_table(self, eqn: JaxprEqn, inputs: list[Value], taps: Tree) -> Ran:
        name, options = eqn.primitive.name, eqn.params
        if name in ("remat2", "checkpoint"):
            run = functools.partial(self.run, options["jaxpr"])
            kept = dict(prevent_cse=bool(options["prevent_cse"]), policy=options["policy"])
            return jax.checkpoint(run, **kept)(inputs, taps)
        tables = [x for x in inputs if isinstance(x, TableRef)]
        try:
            if name == "scan":
                return self._scan(eqn, inputs, taps)
            if name == "cond":
                return self._cond(eqn, inputs, taps)
        except _NotALookup:
            if not all(table.frozen for table in tables):
                raise
        table, operands = tables[0], inputs[1:]
        selected = self.reader.tables[table.number]
        if eqn.primitive is operation_p:
            op, *_ = options["structure"].unflatten(inputs)
            if isinstance(op, PoolRows) and tables == [op.entries.sources[0].array]:
                pooled, site = self.reader.bag(table, op, taps)
                return [pooled.astype(op.results().dtype)], site
        elif len(tables) == 1 and inputs[0] is table:
            if is_deferred(eqn):
                return [dataclasses.replace(table, deferred=(*table.deferred, eqn))], None
            if name == "stop_gradient" and selected.lagging is None:
                return bind(eqn, [self.reader.whole(table)]), None
            if name == "stop_gradient":
                return [dataclasses.replace(table, frozen=True)], None
            shape = selected.array.shape
            axes = row_axes(name, options, shape)
            if selected.division and axes:
                rows, site = from_owners(selected, table, eqn, operands, taps)
                return [rows], site
            if axes:
                lookup = as_lookup(name, options, shape, axes, [*map(replicate, operands)])
                settle = functools.partial(self.reader.rows, table, lookup, eqn, operands)
                if self.pools and lookup.place is None and on_one_device(selected.array):
                    return [Pending(self.reader, table, lookup, settle)], None
                rows, site = settle(taps)
                return [rows], site
        if not all(table.frozen for table in tables):
            raise self._misuse(eqn, [table for table in tables if not table.frozen])
        return bind(eqn, self._whole(inputs)), None

    def _whole(self, values: Sequence[Value]) -> list[jax.Array]:
        return [self.reader.whole(x) if isinstance(x, TableRef) else x for x in values]

    def _scan(self, eqn: JaxprEqn, inputs: list[Value], taps: Tree) -> Ran:
        body = eqn.params["jaxpr"]
        num_consts, num_carry = scan_parts(eqn)
        consts, rest = inputs[:num_consts], inputs[num_consts:]
        start, xs = rest[:num_carry], rest[num_carry:]
        if any(isinstance(x, TableRef) for x in xs):
            raise self._misuse(eqn, xs)

        def step(carry: list[Value], scanned: Ran) -> Ran:
            outputs, sites = self.run(body, [*consts, *carry, *scanned[0]], scanned[1])
            new_carry, ys = outputs[:num_carry], outputs[num_carry:]
            old, new = ([x if _is_table(x) else None for x in c] for c in (carry, new_carry))
            if old != new or any(map(_is_table, ys)):
                raise self._misuse(eqn, inputs)
            return new_carry, (ys, sites)

        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        carry, (ys, sites) = lax.scan(step, start, (xs, taps), **options)
        return [*carry, *ys], jax.tree.map(Site.repeated, sites, is_leaf=is_site)

    def _cond(self, eqn: JaxprEqn, inputs: list[Value], taps: Tree) -> Ran:
        index, *operands = inputs
        branches = eqn.params["branches"]
        inside = dataclasses.replace(self, reader=dataclasses.replace(self.reader, in_branch=True))
        found = [jax.eval_shape(functools.partial(inside.run, b, operands, None)) for b in branches]
        if len({jax.tree.structure(outputs) for outputs, _ in found}) > 1:
            raise self._misuse(eqn, inputs)

        def take(taken: int) -> Ran:
            # Every branch must return every branch's sites: those not taken list no rows.
            sites = jax.tree.map(Site.skipped, [sites for _, sites in found], is_leaf=is_site)
            outputs, sites[taken] = inside.run(branches[taken], operands, taps and taps[taken])
            return outputs, sites

        thunks = [functools.partial(take, i) for i in range(len(branches))]
        if eqn.params.get("branches_platforms"):
            raise self._misuse(eqn, inputs)
        return lax.switch(index, thunks)

    def _misuse(self, eqn: JaxprEqn, inputs: Sequence[Value]) -> "_NotALookup":
        table = self.reader.tables[next(x for x in inputs if isinstance(x, TableRef)).number]
        return _NotALookup(
            f"The table {table.path!r} is {use_of(eqn, self.caller)}, so its gradient is "
            "not sparse. For tied weights, leave it out of `tables` and train it densely. Apply "
            "an L2 term or a scale to the looked-up rows, or use weight decay. If no gradient is "
            "wanted there, wrap it in jax.lax.stop_gradient."
        )


def _is_table(x: Value) -> TypeGuard[TableRef]:
    return isinstance(x, TableRef)


def _is_pending(x: Value) -> TypeGuard[Pending]:
    return isinstance(x, Pending)
