"""One of our rules as a row function: for sparse gradients, and for a fused step on dense ones."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.dispatch import run_all
from optim_rules._backends.operations import StepElements
from optim_rules._jax import on_no_mesh, on_one_device, varying_axes
from optim_rules._program.folding import constant, fold, number_of
from optim_rules._program.graph import Graph
from optim_rules._program.row_function import RowFunction, RowType, samples, trace_rows
from optim_rules._rows.row_sparse import RowSparse, listing_of, relisted
from optim_rules._rules.primitive import ROW_MASK
from optim_rules._rules.row import working_dtype
from optim_rules._rules.rule import Duplicates, Primitives, Rule, Slots
from optim_rules._step.listed_rows import (
    Applied,
    Stepped,
    TableWork,
    applying,
    may_overflow,
    step_tables,
)


class Leaf(NamedTuple):
    """One parameter's arguments to a rule. Its gradient may be sparse, or None."""

    primitives: Primitives
    gradient: Any
    param: jax.Array | None
    slots: Slots


class _Form(NamedTuple):
    """All that a leaf's row function depends on.

    Attributes:
        axes: how many leading axes number its rows. With 0, a row is one element of a dense leaf.
        owner: the leaf's position, if it has numbers of its own, such as a step count.
    """

    primitives: Primitives
    duplicates: Duplicates
    axes: int
    gradient: RowType
    param: RowType
    slots: tuple[tuple[str, RowType], ...]
    owner: int | None


def step_by_kernels(
    rule: Rule, count: jax.Array, leaves: Sequence[Leaf], fused: bool
) -> dict[int, tuple[RowSparse | Applied, Slots]]:
    """The update and the new slots of each leaf that a kernel can step, by its position."""
    alike: dict[_Form, dict[int, Leaf]] = collections.defaultdict(dict)
    for i, leaf in enumerate(leaves):
        needs_whole_rows = ROW_MASK in leaf.slots or any(x.per_row for x in rule.slots.values())
        if isinstance(leaf.gradient, RowSparse):
            axes = 1 if needs_whole_rows else listing_of(leaf.gradient).axes
        elif (
            fused
            and leaf.gradient is not None
            and not needs_whole_rows
            and on_one_device(leaf.gradient, leaf.param)
        ):
            axes = 0
        else:
            continue
        alike[_form(rule, leaf, axes, i)][i] = leaf

    results: dict[int, tuple[RowSparse | Applied, Slots]] = {}
    for form, own in alike.items():
        first = next(iter(own.values()))
        function, is_still = _row_function(rule, form, count, first.slots)
        if form.axes and not is_still and rule.reading.absent_rows_move is not False:
            continue
        stepped = _step(function, form, [*own.values()], fused)
        results |= {i: (x, dict(zip(dict(form.slots), new))) for i, (x, new) in zip(own, stepped)}
    return results


def _step(function: RowFunction, form: _Form, leaves: Sequence[Leaf], fused: bool) -> list[Stepped]:
    slots = [[leaf.slots[name] for name, _ in form.slots] for leaf in leaves]
    if form.axes:
        options = form.duplicates, form.gradient.dtype
        work = (
            TableWork.of(relisted(x.gradient, form.axes), x.param, own, *options)
            for x, own in zip(leaves, slots)
        )
        return step_tables(function, [*work], fused)
    rows = [form.gradient], form.param, [row for _, row in form.slots]
    step = trace_rows(applying, function, rows)
    operations = (
        StepElements(step, (x.gradient,), (x.param, *own)) for x, own in zip(leaves, slots)
    )
    return [(Applied(param), new) for param, *new in run_all(operations)]


def _form(rule: Rule, leaf: Leaf, axes: int, position: int) -> _Form:
    def row(x: jax.Array | RowSparse) -> RowType:
        shape = (1,) * axes + x.shape[axes:] if axes else (1,)
        array = x.values if isinstance(x, RowSparse) else x
        return RowType(shape, jnp.result_type(array), varying_axes(array))

    gradient = row(leaf.gradient)
    param = gradient if leaf.param is None else row(leaf.param)
    if axes and may_overflow(leaf.gradient):
        gradient = dataclasses.replace(gradient, dtype=np.dtype("float32"))
    is_summed = not axes or listing_of(leaf.gradient).summed
    duplicates = Duplicates.SUMMED if is_summed else rule.reading.duplicates
    slots = tuple((name, row(x)) for name, x in leaf.slots.items() if name not in rule.numbers)
    owner = position if len(slots) < len(leaf.slots) else None
    return _Form(leaf.primitives, duplicates, axes, gradient, param, slots, owner)


def _row_function(
    rule: Rule, form: _Form, count: jax.Array, slots: Slots
) -> tuple[RowFunction, bool]:
    """The rule on one row, and whether it leaves a row alone whose gradient is zero."""
    gradients = [form.gradient]
    if form.duplicates is Duplicates.SQUARED_FIRST:
        real = jnp.finfo(working_dtype(form.gradient.dtype)).dtype
        gradients.append(dataclasses.replace(form.gradient, dtype=real))
    shared = count, {name: x for name, x in slots.items() if name in rule.numbers}

    def step(
        shared: tuple[jax.Array, Slots],
        gradients: list[jax.Array],
        param: jax.Array,
        arrays: list[jax.Array],
    ) -> list[jax.Array]:
        names = [name for name, _ in form.slots]
        named = shared[1] | dict(zip(names, arrays))
        update, new = rule.step(
            form.primitives, shared[0], gradients[0], param, named, *gradients[1:]
        )
        return [update, *(new[name] for name in names)]

    with on_no_mesh():  # The step may run on a device's part of the table.
        rows = samples((gradients, form.param, [row for _, row in form.slots]))
        graph = Graph(jax.make_jaxpr(step)(shared, *rows))
    known = dict(zip(graph.inputs, jax.tree.leaves(shared)))
    inputs = graph.inputs[len(known) :]
    update, *new = fold(graph.outputs, {x: constant(x.aval, 0) for x in inputs[: len(gradients)]})
    is_still = number_of(update) == 0 and new == inputs[len(gradients) + 1 :]
    return RowFunction.of(inputs, graph.outputs, known), is_still
