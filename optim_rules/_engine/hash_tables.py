"""The arrays of an `IdMap`, which a step searches and writes by operations of their own.

Their rows never owe steps, so the step may be given the buffers as they are. It writes them in
place, and each operation tells which rows it has overwritten.
"""

from collections.abc import Iterator, Sequence

from optim_rules._backends.dispatch import operations_of
from optim_rules._backends.key_operations import FindKeys, Placed, PlaceKeys
from optim_rules._catch_up.choice import Table
from optim_rules._engine.commits import Overwritten
from optim_rules._engine.expressions import Expression, RowNode
from optim_rules._engine.families import Family
from optim_rules._engine.opening import StepGraph
from optim_rules._program.graph import Node, Values, evaluate


def hash_tables(graph: StepGraph) -> Iterator[Family]:
    """The hash tables among a step's arguments: first those that it changes."""
    taken: set[Node] = set()
    for output in graph.outputs:
        placements = _placements_behind(output)
        members = _operation(placements[0]).arrays if placements else []
        new = {
            i: x.params["index"] - Placed._fields.index("stored")
            for i, x in enumerate(graph.outputs)
            if x.op == "pick" and placements[-1:] == [*x.operands]
        }
        results = {i: k for i, k in new.items() if k >= 0}
        are_free = all(x in graph.inputs and x not in taken for x in members)
        if are_free and len({*results.values()}) == 2:
            taken.update(members)
            yield _family(graph, members, results, placements, _operation(placements[0]).find)
    for node in graph.needed:
        for op in operations_of(node):
            if isinstance(op, FindKeys) and op.stored in graph.inputs and op.stored not in taken:
                taken.add(op.stored)
                results = {i: 0 for i, x in enumerate(graph.outputs) if x is op.stored}
                yield _family(graph, [op.stored], results, [], op)


def after_placements(family: Family, known: Values) -> tuple[Table, list[Overwritten]]:
    """A hash table's new arrays, and the rows that each operation has overwritten."""
    placed = [Placed(*results) for results in evaluate(family.placements, known)]
    logs = [Overwritten(x.changed, Table([x.old_keys, x.old_times]), 1) for x in placed]
    return Table([placed[-1].stored, placed[-1].last_used]), logs


def _placements_behind(array: Node) -> list[Node]:
    """The operations that have made a hash table's keys, in order, each from the last's results."""
    found: list[Node] = []
    arrays = [array]
    while all(x.op == "pick" and x.operands == arrays[0].operands for x in arrays):
        (node,) = arrays[0].operands
        is_placement = [*map(type, operations_of(node))] == [PlaceKeys]
        fields = [Placed._fields[x.params["index"]] for x in arrays if is_placement]
        if fields != ["stored", "last_used"][: len(arrays)]:
            break
        found.insert(0, node)
        arrays = _operation(node).arrays
    return found


def _operation(placement: Node) -> PlaceKeys:
    (op,) = operations_of(placement)
    assert isinstance(op, PlaceKeys)
    return op


def _family(
    graph: StepGraph,
    members: Sequence[Node],
    results: dict[int, int],
    placements: Sequence[Node],
    search: FindKeys,
) -> Family:
    rows = [RowNode("input", x.aval.update(shape=(1, *x.shape[1:]))) for x in members]
    unchanged = Expression(rows, {}, {x: k for k, x in enumerate(rows)})
    return Family(
        arguments=tuple(map(graph.inputs.index, members)),
        results=results,
        extent=members[0].shape[:1],
        step=unchanged if placements else None,
        changes=bool(placements),
        entries=search.keys.shape[0],
        placements=placements,
    )
