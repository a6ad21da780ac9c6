"""The plan of one of our rules, from one trace of its arithmetic for each kind of table."""

import collections
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from optim_rules._jax import on_one_device, varying_axes
from optim_rules._plan.call import Call, Key, SparseType, of_kind
from optim_rules._plan.plan import IS_DENSE, LeafGroup, Plan
from optim_rules._program.graph import Graph, Node
from optim_rules._program.row_function import RowType, samples
from optim_rules._program.row_step import RowStep
from optim_rules._rules.masks import primitives_by_leaf
from optim_rules._rules.primitive import ROW_MASK, STEP
from optim_rules._rules.row import working_dtype
from optim_rules._rules.rule import Duplicates, Primitives, Rule
from optim_rules._tree.paths import LeafPath

COUNT = Key("state", LeafPath(["count"]))


class _Kind(NamedTuple):
    """All that a leaf's row step depends on. Slots and scalars go by the primitives' names."""

    primitives: Primitives
    duplicates: Duplicates
    axes: int  # 0 for a dense leaf.
    gradient: RowType
    param: RowType
    slots: tuple[tuple[str, RowType], ...]
    scalars: tuple[tuple[str, Key], ...]


def from_rule(rule: Rule, call: Call) -> Plan:
    gradients, dense = of_kind("gradient", call.leaves), {}
    enabled = primitives_by_leaf(rule, call.params, len(gradients))
    kinds: dict[_Kind, dict[LeafPath, tuple[LeafPath, ...]]] = collections.defaultdict(dict)
    for (path, gradient), primitives in zip(gradients.items(), enabled):
        table, param = call.tables.get(path), call.leaves[Key("param", path)]
        rows: list[SparseType | None] = [table] if table else []
        if gradient is not None and (not table or path in call.current):
            dense[path] = IS_DENSE
            is_elementwise = not _needs_whole_rows(rule, slot_keys(rule, call, path))
            rows += [None] * (call.fused and is_elementwise and on_one_device(gradient, param))
        for kind, slots in (_kind(rule, call, path, primitives, x) for x in rows):
            kinds[kind][path] = slots

    groups, elementwise, inputs = [], [], dict[Node, Key]()
    for kind, leaves in kinds.items():
        step, scalars = _trace(rule, kind, call)
        group, inputs = LeafGroup(leaves, step, kind.axes, kind.duplicates), inputs | scalars
        if not kind.axes:
            elementwise.append(group)
        elif rule.reading.absent_rows_move is False or group.idle.is_still:
            groups.append(group)
        else:
            dense |= dict.fromkeys(leaves, "in its framework absent rows keep moving")
    return Plan(tuple(groups), dense, inputs, elementwise=tuple(elementwise))


def _kind(
    rule: Rule, call: Call, path: LeafPath, primitives: Primitives, table: SparseType | None
) -> tuple[_Kind, tuple[LeafPath, ...]]:
    """A leaf's kind as a table, or if `table` is None element by element; and its slots."""
    keys, param = slot_keys(rule, call, path), call.leaves[Key("param", path)]
    if table:
        axes = 1 if _needs_whole_rows(rule, keys) else table.axes
        row = RowType((1,) * axes + table.shape[axes:], table.dtype, table.varying)
    else:
        axes, row = 0, _row(call.leaves[Key("gradient", path)], 0)
    # A sum that could overflow is made in float32.
    dtype = np.dtype("float32") if table and table.may_overflow else row.dtype
    slots = {name: key for name, key in keys.items() if name not in rule.numbers}
    kind = _Kind(
        primitives,
        Duplicates.SUMMED if not table or table.summed else rule.reading.duplicates,
        axes,
        dataclasses.replace(row, dtype=dtype),
        row if param is None else _row(param, axes),
        tuple((name, _row(call.leaves[key], axes)) for name, key in slots.items()),
        tuple((name, key) for name, key in keys.items() if name not in slots),
    )
    return kind, tuple(key.path for key in slots.values())


def _needs_whole_rows(rule: Rule, slots: Collection[str]) -> bool:
    return ROW_MASK in slots or any(slot.per_row for slot in rule.slots.values())


def slot_keys(rule: Rule, call: Call, path: LeafPath) -> dict[str, Key]:
    """Where the state has a leaf's slots, in its own order, by the primitives' names for them."""
    names = sorted({*rule.slots, *rule.numbers, ROW_MASK}, key=rule.stored_name)
    above = "slots", rule.name
    keys = {x: Key("state", LeafPath((*above, rule.stored_name(x), *path))) for x in names}
    return {name: key for name, key in keys.items() if call.leaves.get(key) is not None}


def _row(x: jax.Array, axes: int) -> RowType:
    shape = (1,) * axes + x.shape[axes:] if axes else (1,)
    return RowType(shape, jnp.result_type(x), varying_axes(x))


def _trace(rule: Rule, kind: _Kind, call: Call) -> tuple[RowStep, dict[Node, Key]]:
    scalars, slots, gradients = dict(kind.scalars), dict(kind.slots), [kind.gradient]
    if kind.duplicates is Duplicates.SQUARED_FIRST:
        real = jnp.finfo(working_dtype(kind.gradient.dtype)).dtype
        gradients += [dataclasses.replace(kind.gradient, dtype=real)]

    def step(numbers: list[jax.Array], rows: list[jax.Array]) -> list[jax.Array]:
        (gradient, *squares), (param, *arrays) = rows[: len(gradients)], rows[len(gradients) :]
        named = dict(zip([*scalars, *slots], [*numbers[1:], *arrays]))
        update, new = rule.step(kind.primitives, numbers[0], gradient, param, named, *squares)
        return [update, *(new[name] for name in slots)]

    keys, rows = [COUNT, *scalars.values()], [*gradients, kind.param, *slots.values()]
    here = jax.sharding.get_abstract_mesh()  # The step may run on a device's part of the table.
    with jax.sharding.use_abstract_mesh(here if here.manual_axes else AbstractMesh((), ())):
        graph = Graph(jax.make_jaxpr(step)([call.leaves[key] for key in keys], samples(rows)))
    inputs, nodes = dict(zip(graph.inputs, keys)), graph.inputs[len(keys) :]
    counters = {x: key.path for x, key in inputs.items() if key in (COUNT, scalars.get(STEP))}
    values = (x for p in rule.primitives for x in p.hyperparameters.values())
    is_injected = any(isinstance(x, jax.core.Tracer) for x in values)
    parts = nodes[: len(gradients)], nodes[len(gradients) :], graph.outputs, counters
    return RowStep(*parts, is_ours=True, is_injected=is_injected), inputs
