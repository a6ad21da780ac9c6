"""Any Optax transformation's `update` as a graph, and which leaves of its state follow a table."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from optim_rules._plan.call import Call, Key, NotByRow, of_kind
from optim_rules._program.folding import digest
from optim_rules._program.graph import RESHAPES, UNCHANGED, Graph, Values, evaluate, ordered
from optim_rules._program.row_function import RowType, samples
from optim_rules._rules.primitive import ROW_MASK
from optim_rules._tree.checks import check_shape
from optim_rules._tree.nodes import is_array
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

SlotPaths = Mapping[LeafPath, tuple[LeafPath, ...]]
Lengths = Mapping[LeafPath, int]
Transformation: TypeAlias = optax.GradientTransformationExtraArgs
BY_LENGTH = "it depends on the number of rows"


@contextlib.contextmanager
def at_other_lengths() -> Iterator[None]:
    """For a call that works on the tables as they are, and is tried on longer ones."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise NotByRow(BY_LENGTH) from error


def find_slots(tx: Transformation, call: Call) -> SlotPaths:
    """For each table, the leaves of the state that would be longer if that table were."""

    def state_for(growth: Lengths) -> dict[LeafPath, jax.Array]:
        shapes = {k: (x.shape[0] + growth.get(k, 0), *x.shape[1:]) for k, x in call.tables.items()}
        tables = {k: jax.ShapeDtypeStruct(shapes[k], x.dtype) for k, x in call.tables.items()}
        return by_path(jax.eval_shape(tx.init, replace_by_path(call.gradients, tables)))

    growth = {path: k for k, path in enumerate(call.tables, 1)}
    given, expected = by_path(call.state), state_for({})
    if given.keys() != expected.keys():
        raise ValueError(
            "The state is from another optimizer, or from other parameters: only one of them has "
            f"{sorted(given.keys() ^ expected.keys())[:3]}."
        )
    with at_other_lengths():
        longer = state_for(growth)
    if longer.keys() != expected.keys():
        raise NotByRow(BY_LENGTH)
    owners = {k: path for path, k in growth.items()}
    slots: dict[LeafPath, tuple[LeafPath, ...]] = dict.fromkeys(call.tables, ())
    for name, slot in expected.items():
        # A mask's flags have their own length, whatever the table's.
        owner = LeafPath(name[name.index(ROW_MASK) + 1 :]) if ROW_MASK in name else None
        if (shape := longer[name].shape) != slot.shape:
            owner = owners.get(shape[0] - slot.shape[0])
            if owner is None or (call.tables[owner].shape[0], *shape[1:]) != slot.shape:
                raise NotByRow("its state is not elementwise")
        if owner is not None and owner in slots:
            shape = call.tables[owner].shape[:1] + slot.shape[1:]
            check_shape(owner, "state's slot", given[name], "gradient", shape)
            slots[owner] += (name,)
    return slots


class Trace:
    """A call of `update` on dense tables: at their own lengths, but for those in `lengths`.

    Attributes:
        inputs, outputs: the nodes of the leaves that are arrays.
        owners: for each input that has a row for each of a table's, that table.
        nodes: all that the outputs and the effects need, operands first.
    """

    def __init__(self, tx: Transformation, call: Call, slots: SlotPaths, lengths: Lengths) -> None:
        extra = {k: jnp.asarray(x) if isinstance(x, float) else x for k, x in call.extra.items()}
        given, owners = dataclasses.replace(call, extra=extra).leaves, {}
        arguments = {key: x for key, x in given.items() if is_array(x)}
        for path, table in call.tables.items():
            for key in (key for key in row_keys(path, slots) if given[key] is not None):
                if path in lengths or path not in call.current:
                    shape = lengths.get(path, table.shape[0]), *given[key].shape[1:]
                    arguments[key] = samples(RowType(shape, given[key].dtype, table.varying))
                owners[key] = path

        def update(*arrays: jax.Array) -> list[jax.Array]:
            new = given | dict(zip(arguments, arrays))
            params = replace_by_path(call.params, of_kind("param", new))
            extra = {name: x for (name,), x in of_kind("extra", new).items()}
            results = tx.update(*call.trees(new), params, **extra)
            # The results with a stand-in for each array, from which `finish` builds them again.
            self._results = Call(*jax.tree.map(lambda x: ... if is_array(x) else x, results))
            return [x for x in Call(*results).leaves.values() if is_array(x)]

        graph = Graph(jax.make_jaxpr(update)(*arguments.values()))
        self.inputs = dict(zip(arguments, graph.inputs))
        keys = (key for key, x in self._results.leaves.items() if x is ...)
        self.outputs = dict(zip(keys, graph.outputs))
        self.owners = {self.inputs[key]: path for key, path in owners.items()}
        self.effects, self.nodes = graph.effects, ordered([*graph.outputs, *graph.effects])

    def arithmetic(self) -> list[tuple[Hashable, ...]]:
        """The operations and their constants, without shapes."""
        nodes = (node for node in self.nodes if node.op not in RESHAPES | UNCHANGED)
        return [(node.op, digest(node), node.params.get("y")) for node in nodes]

    def finish(self, known: Values, stepped: Mapping[Key, object]) -> tuple[Tree, Tree]:
        """All the updates and the new state, given the tables' updates and new slots."""
        rest = {key: node for key, node in self.outputs.items() if key not in stepped}
        values = evaluate([*rest.values(), *self.effects], known)
        return self._results.trees({**stepped, **dict(zip(rest, map(jnp.asarray, values)))})


def row_keys(path: LeafPath, slots: SlotPaths) -> list[Key]:
    """A table's gradient, parameter and slots."""
    return [Key("gradient", path), Key("param", path), *(Key("state", x) for x in slots[path])]
