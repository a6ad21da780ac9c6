"""Following the rows of a step's large arguments through its graph.

After differentiation, a table's gradient is some rows added into zeros. It meets the table and its
slots in operations that keep rows apart. All that such operations link is one `Component`.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping

from optim_rules._engine.accesses import Access, Write, as_read, as_write
from optim_rules._engine.opening import Loop, StepGraph
from optim_rules._engine.row_axis import keeps_rows
from optim_rules._program.graph import ELEMENTWISE, SEVERAL, Node, ordered
from optim_rules._step.totals import NEUTRAL


@dataclasses.dataclass(eq=False)
class Component:
    """Arrays that have a row for each of one table's, and their uses by the rest of the step.

    Attributes:
        nodes: those arrays, operands first.
        lookups: the nodes that read some of their rows.
        totals: the nodes that reduce one of them to a scalar.
        writes: those of `nodes` that change some rows.
        carried: those of `nodes` that are a loop's carry, inside or after it, with its position.
        times: how often each lookup and write runs, in the loops around it.
        misuse: the first use that needs every row, in words.
    """

    nodes: dict[Node, None] = dataclasses.field(default_factory=dict)
    lookups: dict[Node, Access] = dataclasses.field(default_factory=dict)
    totals: list[Node] = dataclasses.field(default_factory=list)
    writes: dict[Node, Write] = dataclasses.field(default_factory=dict)
    carried: dict[Node, tuple[Loop, int]] = dataclasses.field(default_factory=dict)
    times: dict[Node, int] = dataclasses.field(default_factory=dict)
    misuse: str | None = None


class Search:
    """Finds the components of a graph.

    Args:
        graph: the step.
        slots: arguments that belong with others, by their positions.

    Attributes:
        users: for each node that the results need, those that use it.
    """

    def __init__(self, graph: StepGraph, slots: Mapping[int, int]) -> None:
        self._graph = graph
        self._all = Component()
        self._links: dict[Node, Node] = {}
        self._misuses: dict[Node, Node] = {}
        self._flattened: set[Node] = set()
        self._seen: set[Node] = set()
        self.users: dict[Node, list[Node | None]] = collections.defaultdict(list)
        for node in graph.inputs:
            if graph.is_tall(node.aval):
                self._link(node)
        for slot, table in slots.items():
            if graph.inputs[table] in self._links:
                self._link(graph.inputs[slot], graph.inputs[table])
        self._visit([*graph.outputs, *graph.effects], 1)

    def components(self) -> list[Component]:
        found: dict[Node, Component] = collections.defaultdict(Component)

        def of(node: Node) -> Component:
            return found[self._root(node)]

        for node in self._links:
            of(node).nodes[node] = None
            of(node).times = self._all.times
        for node, access in self._all.lookups.items():
            of(node.operands[0]).lookups[node] = access
        for node in self._all.totals:
            of(node.operands[0]).totals.append(node)
        for node, write in self._all.writes.items():
            of(node).writes[node] = write
        for node, place in self._all.carried.items():
            of(node).carried[node] = place
        for node, user in self._misuses.items():
            if of(node).misuse is None:
                of(node).misuse = used_whole(self._graph, user)
        return [*found.values()]

    def _visit(self, results: Iterable[Node], times: int) -> None:
        results = [*results]
        nodes = [x for x in ordered(results, lambda x: x not in self._seen) if x not in self._seen]
        self._seen.update(nodes)
        for node in results:
            self.users[node].append(None)
        for node in nodes:
            for operand in node.operands:
                self.users[operand].append(node)
        for node in nodes:
            if node in self._graph.loops:
                self._visit_loop(self._graph.loops[node], times)
            else:
                self._visit_node(node, times)

    def _visit_node(self, node: Node, times: int) -> None:
        tall = [x for x in node.operands if x in self._links]
        is_flat = not self._flattened.isdisjoint(tall)
        write = as_write(node) if self._graph.is_tall(node.aval) and not is_flat else None
        if write:
            conditions = self._graph.conditions.get(node, ())
            self._all.writes[node] = dataclasses.replace(write, conditions=conditions)
            self._all.times[node] = times
            self._link(node, *node.operands[: node.op != "pad"])
            self._misuse([write.rows, *write.access.indices], node)
        elif not tall:
            return
        elif tall[0] is node.operands[0] and not is_flat and (access := as_read(node)):
            self._all.lookups[node] = access
            self._all.times[node] = times
            self._misuse(access.indices, node)
        elif _is_total(node, tall):
            self._all.totals.append(node)
            self._link(*tall)
        elif not is_flat and all(
            keeps_rows(node, x) or _is_moved(node) or is_psum(node) for x in tall
        ):
            self._link(node, *tall)
        elif _flattens(node) or (is_flat and self._stays_flat(node)):
            self._flattened.add(node)
            self._link(node, *tall)
        else:
            self._misuse(tall, node)

    def _stays_flat(self, node: Node) -> bool:
        """Whether it works on each element of ravelled tables, as a norm may before it sums."""
        return node.op in ELEMENTWISE and all(
            x in self._flattened or not x.shape for x in node.operands
        )

    def _visit_loop(self, loop: Loop, times: int) -> None:
        picked = {x.params["index"]: x for x in self.users[loop.node] if x and x.op == "pick"}
        tall = [k for k, x in enumerate(loop.carried) if self._graph.is_tall(x.aval)]
        for k in tall:
            for node in filter(None, (loop.carried[k], picked.get(k))):
                self._all.carried[node] = loop, k
                self._link(node, loop.starts[k], loop.carried[k])
        stacked = [x for k, x in enumerate(loop.stacked, len(loop.ends)) if k in picked]
        self._visit([*loop.ends, *stacked, *loop.effects], times * loop.length)
        for k in tall:
            self._link(loop.carried[k], loop.ends[k])
        others = [
            x for k, x in enumerate([*loop.starts, *loop.ends]) if k % len(loop.ends) not in tall
        ]
        self._misuse([*loop.scanned, *stacked, *others], loop.node)

    def _misuse(self, nodes: Iterable[Node], user: Node) -> None:
        for node in nodes:
            if node in self._links:
                self._misuses.setdefault(node, user)

    def _link(self, node: Node, *others: Node) -> None:
        """Puts a node in one component with those of the others that are in any."""
        self._links.setdefault(node, node)
        for other in others:
            if other in self._links:
                self._links[self._root(node)] = self._root(other)

    def _root(self, node: Node) -> Node:
        while self._links[node] is not node:
            self._links[node] = self._links[self._links[node]]
            node = self._links[node]
        return node


def used_whole(graph: StepGraph, user: Node) -> str:
    return f"it is used by {graph.blame(user)}, which is not a lookup, and not elementwise"


def is_psum(node: Node) -> bool:
    """Whether it sums over devices, as `jax.grad` does for a replicated table under `shard_map`."""
    return node.op == "psum_invariant" and node.aval is not SEVERAL


def _is_total(node: Node, tall: list[Node]) -> bool:
    if node.aval is SEVERAL or node.shape:
        return False
    if node.op == "dot_general" and len(tall) == 2:
        (left, right), _ = node.params["dimension_numbers"]
        return tuple(left) == tuple(right) and tall[0].op == tall[1].op
    return node.op in NEUTRAL


def _is_moved(node: Node) -> bool:
    """Whether it only says where its operand lies."""
    return node.op in ("device_put", "layout_constraint") and node.aval is not SEVERAL


def _flattens(node: Node) -> bool:
    return node.op == "reshape" and len(node.shape) == 1 and node.params["dimensions"] is None
