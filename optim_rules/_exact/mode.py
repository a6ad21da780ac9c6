"""Exact mode: the result of dense training at the cost of the rows touched.

Each row carries a stamp, the number of updates that it has been brought through. The steps that
it missed are made up when it is next read or updated, and for all rows by `flush`.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_rules._backends.operations import Source
from optim_rules._backends.xla.movement import explicit_sharding, read_rows
from optim_rules._core.primitive import Primitive
from optim_rules._core.row import working_dtype
from optim_rules._core.rule import Duplicates, Rule, Slots, Stages
from optim_rules._engine.stepper import Stepper, TableStep, Update, taken_rows
from optim_rules._engine.tree import RuleUpdate, init_tree, stages_by_leaf
from optim_rules._exact.idle import Idle
from optim_rules._grad.gradients import Read
from optim_rules._program.row_function import RowFunction, one_row, trace_rows
from optim_rules._rows.row_sparse import RowSparse, listing_of
from optim_rules._state import ExactState, RuleState, filled, find_states, map_states
from optim_rules._tree.paths import Tree, by_path, check_shape, flatten, replace_by_path, unboxed
from optim_rules._tree.selection import Tables, select


class _Table(NamedTuple):
    """A table's whole arrays, or some rows of them, and the number of updates made."""

    param: jax.Array
    slots: Slots
    stamps: jax.Array
    now: jax.Array


def exact(
    tx: optax.GradientTransformation, tables: Tables
) -> optax.GradientTransformationExtraArgs:
    """Makes sparse steps add up to what dense training gives.

    Take gradients with `read=catch_up(tx, state)`, and call `flush` before the parameters are
    used anywhere else. In a chain it must come last, behind clipping or scaling only.

    Args:
        tx: one of this library's optimizers or dialects.
        tables: as in `value_and_grad`.

    Examples:
        >>> tx, p = exact(rules.sgd(1.0, momentum=0.5), "t"), {"t": jnp.zeros(2)}
        >>> state = tx.init(p)
        >>> for row in (0, 1):
        ...     grads = sparse.grad(lambda p: p["t"][row], "t", read=catch_up(tx, state))(p)
        ...     updates, state = tx.update(grads, state, p)
        ...     p = optax.apply_updates(p, updates)
        >>> flush(tx, p, state)[0]["t"].tolist()
        [-1.5, -1.0]
    """
    if not isinstance(getattr(tx, "update", None), RuleUpdate):
        raise TypeError(
            "sparse.exact needs one of optim_rules's optimizers or dialects itself, since only "
            "those say what they do under a zero gradient. Put optax.chain and other wrappers "
            "around sparse.exact. Use a schedule in place of inject_hyperparams, whose history "
            "is lost."
        )
    rule = tx.update.rule
    idle = functools.cache(functools.partial(Idle, rule.name))
    idle(tuple(p for p in rule.primitives if p.mask is None))
    if all(p.mask is None for p in rule.primitives):
        idle(rule.primitives)

    def init(params: Tree) -> ExactState:
        inner = init_tree(rule, params)
        paths, leaves, structure = flatten(params)
        stages = stages_by_leaf(rule, params, len(paths), inner.count)
        stamps: list[Any] = [None] * len(paths)
        for i in select(tables, paths, leaves):
            if jnp.iscomplexobj(leaves[i]):
                raise TypeError(f"The table {paths[i]!r} is complex; exact mode needs real ones.")
            idle(_primitives(stages[i]))
            stamps[i] = filled(leaves[i], 0, jnp.int32, per_row=True)
        return ExactState(inner, unboxed(structure.unflatten(stamps)))

    return optax.GradientTransformationExtraArgs(init, _ExactUpdate(rule, idle))


@dataclasses.dataclass(frozen=True, eq=False)
class _ExactUpdate(Update):
    rule: Rule
    idle: Callable[[tuple[Primitive, ...]], Idle]

    def run(self, gradients: Tree, state: Tree, params: Tree, extra: Any, stepper: Stepper) -> Any:
        if not isinstance(state, ExactState):
            raise TypeError(
                f"sparse.exact needs the state that its own init returned, got "
                f"{type(state).__name__}. To convert one, use export_slots and import_slots."
            )
        rule, given = self.rule, by_path(gradients)
        stamps, inner = by_path(state.stamps), state.inner
        like = gradients if params is None else params
        tables = {path: (plan, table) for path, plan, table in _tables(self, like, state)}
        for path, gradient in given.items():
            _check_gradient(path, gradient, tables[path][0] if path in tables else None)
        for path, (plan, table) in tables.items():
            if path in given and not isinstance(given[path], RowSparse):
                inner = _with_slots(rule, inner, {path: _flush(plan, table)[1]})
                stamps[path] = jnp.full_like(stamps[path], optax.safe_increment(table.now))
        duplicates = rule.reading.duplicates
        duplicates = Duplicates.SUMMED if duplicates is Duplicates.IN_TURN else duplicates
        reading = dataclasses.replace(rule.reading, absent_rows_move=False, duplicates=duplicates)
        updates, inner = RuleUpdate(dataclasses.replace(rule, reading=reading)).run(
            gradients, inner, params, extra, _CatchingUp(stepper.fused, tables, stamps)
        )
        return updates, ExactState(inner, replace_by_path(state.stamps, stamps))


@dataclasses.dataclass(frozen=True)
class _CatchingUp(Stepper):
    tables: Any = None
    stamps: Any = None

    def table(self, step: TableStep) -> Any:
        plan, table = self.tables[step.path]
        rows = _read(
            table._replace(param=step.param), listing_of(step.gradient).groups.ids, step.gradient
        )
        drift, slots = plan.advance(rows.slots, rows.param, rows.stamps, table.now)
        sources = tuple(map(Source, (drift, *slots.values())))
        arrays = [*step.slots, table.stamps]
        param = one_row(step.gradient.values if step.param is None else step.param)
        types = (
            taken_rows(step.gradient, step.recipe),
            [s.row for s in sources],
            param,
            [*map(one_row, arrays)],
        )
        function = trace_rows(_after_catching_up, (step.function, table.now), types)
        step = step._replace(
            function=function, slots=arrays, sources=sources, skips_idle_rows=False
        )
        update, (*slots, self.stamps[step.path]) = super().table(step)
        return update, slots


def _after_catching_up(shared: tuple[RowFunction, jax.Array], rows: Any) -> list[jax.Array]:
    (step, now), (taken, (drift, *slots), param, (*stored, stamp)) = shared, rows
    slots = [x.astype(like.dtype) for x, like in zip(slots, stored)]
    update, *slots = step(*taken, (param + drift).astype(param.dtype), *slots)
    stamp = jnp.maximum(stamp, optax.safe_increment(now))
    return [(drift + update).astype(update.dtype), *slots, stamp]


def _with_slots(rule: Rule, state: RuleState, new: dict[str, Slots]) -> RuleState:
    stored = dict(state.slots[rule.name])
    for name in rule.slots:
        key = rule.stored_name(name)
        stored[key] = replace_by_path(stored[key], {path: new[path][name] for path in new})
    return RuleState(state.count, {rule.name: stored})


def catch_up(tx: optax.GradientTransformation, state: Tree) -> Read:
    """The `read=` of `value_and_grad`: lookups see rows as dense training would have left them.

    Args:
        tx: what `exact` returned.
        state: its state, or that of a chain or wrapper that ends in it.
    """
    own = _own_state(tx, state)

    @jax.numpy_dtype_promotion("standard")
    def drift(plan: Idle, table: _Table, ids: jax.Array, axes: int) -> Source:
        rows = _read(table, ids, table.param)
        current = rows.param + plan.advance(rows.slots, rows.param, rows.stamps, rows.now)[0]
        listed = (ids >= 0) & (ids < len(table.param))
        return Source(
            current.astype(table.param.dtype),
            jnp.where(listed, jnp.arange(ids.shape[0], dtype="int32"), -1),
        )

    return lambda params: {
        path: functools.partial(drift, plan, table)
        for path, plan, table in _tables(tx.update, params, own)
        if plan.moves
    }


def flush(tx: optax.GradientTransformation, params: Tree, state: Tree) -> tuple[Tree, Tree]:
    """Brings every row up to date, at the cost of the tables. Training can go on afterwards.

    Args:
        tx: what `exact` returned.
        params: the parameters.
        state: as in `catch_up`.

    Returns:
        The parameters and the state that dense training would have.
    """
    own = _own_state(tx, state)
    new_params, new_slots, new_stamps = {}, {}, {}
    for path, plan, table in _tables(tx.update, params, own):
        new_params[path], new_slots[path] = _flush(plan, table)
        new_stamps[path] = jnp.maximum(table.stamps, table.now)
    inner = _with_slots(tx.update.rule, own.inner, new_slots)
    flushed = ExactState(inner, replace_by_path(own.stamps, new_stamps))
    return (
        replace_by_path(params, new_params),
        map_states(lambda node: flushed if node is own else node, state),
    )


def _primitives(stages: Stages) -> tuple[Primitive, ...]:
    return tuple(stage.primitive for stage in stages)


def _check_gradient(path: str, gradient: Any, plan: Idle | None) -> None:
    is_sparse, is_table = isinstance(gradient, RowSparse), plan is not None
    if is_sparse and not is_table:
        raise ValueError(
            f"The gradient at {path!r} is sparse, but sparse.exact's `tables` does not select it, "
            "so it would be trained lazily. Select it, or route it elsewhere with optax.partition."
        )
    if is_sparse and listing_of(gradient).stepped_lazily:
        raise ValueError(
            f"A lazy stage in front of sparse.exact has skipped the absent rows of {path!r}. Use "
            "an optimizer that includes its decay or momentum."
        )
    if plan and plan.moves and not (is_sparse and listing_of(gradient).caught_up):
        raise ValueError(
            f"This rule moves rows while they are absent, so the gradient at {path!r} was taken "
            "at stale rows. Use sparse.value_and_grad(..., read=sparse.catch_up(tx, state)), with "
            "`tables` selecting this one."
        )


def _read(table: _Table, ids: jax.Array, like: Any) -> _Table:
    """Rows of a table, widened. Padding is given no gap. `like` stands in for absent parameters."""
    dtype = working_dtype(like.dtype, *(slot.dtype for slot in table.slots.values()))
    if table.param is None:
        param = jnp.zeros(ids.shape + like.shape[1:], dtype)
    else:
        param = read_rows(table.param, ids).astype(dtype)
    slots = {name: read_rows(slot, ids).astype(dtype) for name, slot in table.slots.items()}
    stamps = jnp.where(ids < len(table.stamps), read_rows(table.stamps, ids), table.now)
    return _Table(param, slots, stamps, table.now)


@functools.partial(jax.jit, static_argnums=0)
@jax.numpy_dtype_promotion("standard")
def _flush(plan: Idle, table: _Table) -> tuple[jax.Array, Slots]:
    def advance(table: _Table) -> tuple[jax.Array, Slots]:
        dtype = working_dtype(table.param.dtype, *(slot.dtype for slot in table.slots.values()))
        param, slots = optax.tree.cast((table.param, table.slots), dtype)
        drift, slots = plan.advance(slots, param, table.stamps, table.now)
        return optax.tree.cast_like((param + drift, slots), (table.param, table.slots))

    if explicit_sharding(table.param):
        shardings = jax.tree.map(explicit_sharding, (table.param, table.slots))
        return jax.sharding.auto_axes(advance, out_sharding=shardings)(table)
    return advance(table)


def _tables(tx: Any, params: Tree, state: ExactState) -> Iterator[tuple[str, Idle, _Table]]:
    rule, (count,) = tx.rule, jax.tree.leaves(state.inner.count)
    paths, leaves, _ = flatten(params)
    stages = stages_by_leaf(rule, params, len(paths), count)
    stored = state.inner.slots[rule.name]
    slots = {name: by_path(stored[rule.stored_name(name)]) for name in rule.slots}
    for path, stamps in by_path(state.stamps).items():
        if path not in paths:
            raise ValueError(
                f"The state has a table {path!r}, but the parameters have only {paths}."
            )
        i = paths.index(path)
        check_shape(path, "stamp array", stamps, "parameter", leaves[i].shape[:1])
        own_slots = {name: column[path] for name, column in slots.items()}
        yield path, tx.idle(_primitives(stages[i])), _Table(leaves[i], own_slots, stamps, count)


def _own_state(tx: Any, state: Tree) -> ExactState:
    if not isinstance(getattr(tx, "update", None), _ExactUpdate):
        raise TypeError(
            "tx must be what sparse.exact returned, not a chain around it. The state may be the "
            "whole chain's. Under inject_hyperparams, build the same sparse.exact again for tx."
        )
    states = [s for s in find_states(state) if isinstance(s, ExactState)]
    if len(states) != 1 or tx.update.rule.name not in states[0].inner.slots:
        found = [name for s in states for name in s.inner.slots]
        raise ValueError(
            f"The state must hold exactly one sparse.exact, of {tx.update.rule.name}; it has {found}."
        )
    _check_neighbours(state, states[0])
    return states[0]


def _check_neighbours(node: Tree, own: ExactState) -> None:
    """Refuses a chain in which a later stage would act on the steps that are made up."""
    if node is own:
        return
    children = jax.tree.leaves(node, lambda child: child is not node)
    for i, child in enumerate(children):
        if child is node or not any(s is own for s in find_states(child)):
            continue
        is_chain = type(node) in (tuple, collections.OrderedDict)  # The latter is named_chain's.
        if is_chain and i + 1 < len(children):
            raise ValueError("sparse.exact must come last in its chain, to see the whole step.")
        _check_neighbours(child, own)
