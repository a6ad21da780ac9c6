"""A function of the parameters, traced once, and run with its tables read by row."""

from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp

from optim_rules._catch_up.motion import Vectors
from optim_rules._catch_up.tables import Divisions, Lagging
from optim_rules._grad.assembly import assemble
from optim_rules._grad.fetch import fetch
from optim_rules._grad.interpreter import Interpreter
from optim_rules._grad.reading import Selected, TableReader, TableRef, is_site
from optim_rules._rows.row_sparse import RowSparse
from optim_rules._tree.nodes import is_array, map_instances
from optim_rules._tree.paths import LeafPath, Tree

Leaves = Mapping[LeafPath, jax.Array]


class Traced:
    """`function(leaves, *args)` as a jaxpr, whose first inputs are the leaves in their order.

    Attributes:
        types: its result, with types in place of arrays.
    """

    def __init__(self, function: Callable[..., Tree], leaves: Leaves, *args: Tree) -> None:
        def flat(arrays: list[jax.Array], *args: Tree) -> Tree:
            result = function(dict(zip(leaves, arrays)), *args)
            return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else _Kept(x), result)

        self.paths = [*leaves]
        self.jaxpr, self.types = jax.make_jaxpr(flat, return_shape=True)([*leaves.values()], *args)

    def at_current_rows(
        self, leaves: Leaves, lagging: Sequence[Lagging], divisions: Divisions
    ) -> Tree:
        """Its result, with each row that it reads of these tables brought up to date."""
        groups = dict.fromkeys(divisions) | {path: x for x in lagging for path in x.tables}
        tables = [Selected(k, leaves[k], x, divisions.get(k)) for k, x in groups.items()]

        def run(tables: Sequence[Selected], taps: Tree) -> tuple[list[jax.Array], Tree]:
            refs = {x.path: TableRef(k, frozen=True) for k, x in enumerate(tables)}
            inputs = [refs.get(path, leaves[path]) for path in self.paths]
            return Interpreter(TableReader(tables), pools=True).evaluate(self.jaxpr, inputs, taps)

        lookups = fetch(lambda tables, _: run(tables, None)[1], tables, None)
        return self._result(run(tables, lookups.taps({}))[0])

    def gradient(
        self,
        leaves: Leaves,
        args: Tree,
        tables: Collection[LeafPath],
        lagging: Sequence[Lagging],
        divisions: Divisions,
        summed: bool = True,
        as_dense: Collection[LeafPath] = (),
    ) -> tuple[Tree, dict[LeafPath, jax.Array | RowSparse]]:
        """Its result, and the gradient of the first array in that, which is sparse for `tables`.

        The tables in `divisions` are read from their owners. Those in `as_dense` are read by row
        too, but get a dense gradient.
        """
        stale = {path: x for x in lagging if x.needs_read for path in x.tables}
        selected = [
            Selected(k, x, stale.get(k), divisions.get(k)) for k, x in leaves.items() if k in tables
        ]
        dense = {path: x for path, x in leaves.items() if path not in tables}

        def run(tables: Sequence[Selected], dense: Tree, taps: Tree) -> tuple[Vectors, Tree]:
            reader, given, only_rows = TableReader(tables), dict(dense), {}
            for k, (path, array, *_) in enumerate(tables):
                given[path] = TableRef(k)
                if len(array) == 1:
                    given[path], only_rows[k] = reader.only_row(k, taps and taps[0][k])
            inputs = [*map(given.__getitem__, self.paths), *jax.tree.leaves(args)]
            interpreter = Interpreter(reader, summed)
            outputs, sites = interpreter.evaluate(self.jaxpr, inputs, taps and taps[1])
            return outputs, (only_rows, sites)

        def loss(dense: Tree, zeros: Mapping[int, jax.Array]) -> tuple[jax.Array, Tree]:
            outputs, sites = run(selected, dense, lookups.taps(zeros))
            return outputs[0], (outputs, jax.tree.leaves(sites, is_site))

        lookups = fetch(lambda tables, dense: run(tables, dense, None)[1], selected, dense)
        zeros = {i: site.zero_tap() for i, site in enumerate(lookups.sites) if not site.frozen}
        (grads, rows), (outputs, sites) = jax.grad(loss, (0, 1), has_aux=True)(dense, zeros)
        found = [(sites[i], rows[i]) for i in zeros]
        sparse = assemble(selected, found, lookups.fetched, summed, as_dense)
        return self._result(outputs), grads | {x.path: g for x, g in zip(selected, sparse)}

    def _result(self, outputs: Sequence[jax.Array]) -> Tree:
        result = jax.tree.unflatten(jax.tree.structure(self.types), map(jnp.asarray, outputs))
        return map_instances(_Kept, lambda x: x.value, result)


@jax.tree_util.register_static
class _Kept:
    """A leaf of the result that is not an array."""

    def __init__(self, value: object) -> None:
        self.value = value


def as_loss(loss: Tree) -> jax.Array:
    if not (is_array(loss) or isinstance(loss, float)) or jnp.ndim(loss):
        got = f"shape {loss.shape}" if is_array(loss) else type(loss).__name__
        raise TypeError(f"The loss must be a scalar, got {got}. For a pair, set has_aux=True.")
    return jnp.asarray(loss)
