"""How a traced function reads each of its leaves, found without running it.

What it calls a lookup, the interpreter can run as one. The interpreter takes a few more forms.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from optim_rules._backends.dispatch import operation_p
from optim_rules._backends.operations import PoolRows
from optim_rules._catch_up.tables import Divisions, Lagging
from optim_rules._grad.lookups import row_axes
from optim_rules._grad.reading import is_deferred
from optim_rules._grad.traced import Leaves, Traced
from optim_rules._jax import open_jaxpr, scan_parts
from optim_rules._program.blame import caller_of, use_of
from optim_rules._tree.paths import LeafPath, Tree


@dataclasses.dataclass(eq=False)
class Reads:
    """How one leaf is read.

    Attributes:
        elements: the size of what its lookups return, before any pooling.
        axes: through how many leading axes each lookup's ids run. A bag counts as 0.
        whole: a use that needs every row, but no gradient.
        misuse: a use that makes its gradient dense.
    """

    elements: int = 0
    whole: str | None = None
    misuse: str | None = None
    axes: set[int] = dataclasses.field(default_factory=set)


class _Leaf(NamedTuple):
    """What a variable holds: a leaf, perhaps cast or moved, and perhaps behind `stop_gradient`."""

    reads: Reads
    frozen: bool = False
    is_cast: bool = False

    def used(self, how: str) -> None:
        if self.frozen:
            self.reads.whole = self.reads.whole or how
        else:
            self.reads.misuse = self.reads.misuse or how


def survey(traced: Traced) -> dict[LeafPath, Reads]:
    reads = {path: Reads() for path in traced.paths}
    for leaf in _walk(traced.jaxpr, [*map(_Leaf, reads.values())], 1, None):
        if leaf:
            leaf.reads.whole = "returned by the loss"
    return reads


def exchangeable(
    traced: Traced, leaves: Leaves, divisions: Divisions, lagging: Sequence[Lagging]
) -> Divisions:
    """The divisions of the tables whose every lookup can be answered by an owner of whole rows."""
    groups = {path: group for group in lagging for path in group.tables}

    def fits(path: LeafPath, reads: Reads) -> bool:
        group = groups.get(path)
        axes, *others = reads.axes | {group.axes} if group else reads.axes or {0}
        arrays = group.tables[path] if group else leaves[path]
        return (
            not (others or reads.misuse)
            and len(leaves[path]) > 1
            and divisions[path].suits(arrays, axes)
        )

    found = survey(traced) if divisions else {}
    return {
        path: x for path, x in divisions.items() if found[path].elements and fits(path, found[path])
    }


def passed_through(traced: Traced) -> Tree:
    """Like its result: for an array that is just one of the leaves, that leaf's path."""
    paths = {_Leaf(Reads()): path for path in traced.paths}
    outputs = (x and paths.get(x) for x in _walk(traced.jaxpr, [*paths], 1, None))
    return jax.tree.unflatten(jax.tree.structure(traced.types), outputs)


_Leaves = Sequence[_Leaf | None]


def _walk(closed: Any, inputs: _Leaves, times: int, caller: JaxprEqn | None) -> _Leaves:
    """Notes the uses in a jaxpr that runs so many times. Returns the outputs that are leaves."""
    jaxpr, _ = open_jaxpr(closed)
    env = dict(zip(jaxpr.invars, inputs))

    def read(variables: Sequence[Any]) -> _Leaves:
        return [None if isinstance(v, Literal) else env.get(v) for v in variables]

    for eqn in jaxpr.eqns:
        if any(leaves := read(eqn.invars)):
            env.update(zip(eqn.outvars, _equation(eqn, leaves, times, caller)))
    return read(jaxpr.outvars)


def _equation(eqn: JaxprEqn, leaves: _Leaves, times: int, caller: JaxprEqn | None) -> _Leaves:
    name, options, (first, *others) = eqn.primitive.name, eqn.params, leaves
    if name in ("jit", "remat2", "checkpoint"):
        caller = caller_of(eqn, caller) if name == "jit" else caller
        return _walk(options["jaxpr"], leaves, times, caller)
    kept: _Leaves = []
    if name == "scan":
        consts, count = scan_parts(eqn)
        inputs, carried = leaves[: consts + count], leaves[consts : consts + count]
        returned = _walk(options["jaxpr"], inputs, times * options["length"], caller)
        kept = [a if a == b else None for a, b in zip(carried, returned)]
        first, others = None, [*leaves[consts + count :], *returned[count:]]
        others += [x for a, b in zip(carried, returned) if a != b for x in (a, b)]
    elif name == "cond" and not options.get("branches_platforms"):
        cases = [*zip(*(_walk(x, others, times, caller) for x in options["branches"]))]
        kept = [case[0] if len({*case}) == 1 else None for case in cases]
        others = [x for case in cases if len({*case}) > 1 for x in case]
    elif eqn.primitive is operation_p:
        op, *_ = options["structure"].unflatten(range(len(leaves)))
        if isinstance(op, PoolRows) and (rows := op.entries.sources[0]).index is not None:
            table, ids = (_type_of(eqn.invars[i]) for i in (rows.array, rows.index))
            first, others = None, [x for i, x in enumerate(leaves) if i != rows.array]
            if leaf := leaves[rows.array]:
                leaf.reads.elements += times * ids.size * (table.size // table.shape[0])
                leaf.reads.axes.add(0)
    elif first and name == "stop_gradient":
        return [first._replace(frozen=True)]
    elif first and is_deferred(eqn):
        return [first._replace(is_cast=first.is_cast or name == "convert_element_type")]
    elif first and (axes := row_axes(name, options, _type_of(eqn.invars[0]).shape)):
        first.reads.axes.add(axes)
        first.reads.elements += times * _type_of(eqn.outvars[0]).size
        first = None
    for leaf in filter(None, (first, *others)):
        leaf.used(use_of(eqn, caller))
    return kept


def _type_of(variable: Any) -> ShapedArray:
    return variable.aval
