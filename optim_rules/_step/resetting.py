"""Starting some rows of a table afresh, with their slots."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optim_rules._backends.movement import take_rows, write_rows
from optim_rules._rows.helpers import check_distinct
from optim_rules._rows.ids import checked_ids, flatten_entries
from optim_rules._rules.primitive import ROW_MASK
from optim_rules._tree.nodes import Shape, has_type, shape_of
from optim_rules._tree.paths import LeafPath, Paths, Tree, by_path, only, replace_by_path
from optim_rules._tree.selection import select

Init = Callable[[Tree], Tree]  # An optimizer's.


def reset_rows(
    tx: optax.GradientTransformation,
    params: Tree,
    state: Tree,
    table: str,
    ids: ArrayLike,
    rows: ArrayLike,
) -> tuple[Tree, Tree]:
    """Replaces some rows of a table, and gives them the slots of `tx.init`. Returns both trees.

    Inside the step that `sparse.jit` runs, it costs those rows.

    Args:
        tx: any transformation.
        params: the parameters.
        state: that of `tx`.
        table: the table's path, such as `"tables/item"`.
        ids: distinct rows, of any shape, such as an `IdMap`'s `fresh`. -1 is padding.
        rows: a row for each of the ids.

    Examples:
        >>> tx, params = optax.sgd(0.1, momentum=0.9), {"t": jnp.ones(3)}
        >>> state = tx.update(params, tx.init(params))[1]
        >>> params, state = reset_rows(tx, params, state, "t", [2, -1], [5.0, 6.0])
        >>> params["t"].tolist(), state[0].trace["t"].tolist()
        ([1.0, 1.0, 5.0], [1.0, 1.0, 0.0])
    """
    arrays = {path: x for path, x in by_path(params).items() if has_type(x)}
    path = path_of(table, params, arrays)
    old = arrays[path]
    listed = checked_ids(ids, len(old), "ids")
    check_distinct(ids, len(old), "ids")
    rows = jnp.asarray(rows, old.dtype)
    check_rows(rows, listed.shape, old)
    new, state = with_rows(
        tx.init, only(params, arrays), state, path, *flatten_entries(listed, rows), write_rows
    )
    return replace_by_path(params, {path: new}), state


def with_rows(
    init: Init,
    weights: Tree,
    state: Tree,
    path: LeafPath,
    ids: jax.Array,
    rows: jax.Array,
    write: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
) -> tuple[jax.Array, Tree]:
    """The new table and the new state, for a vector of ids."""
    old = by_path(state)
    names = [name for name in slots_by_row(init, weights, path) if ROW_MASK not in name]
    table = by_path(weights)[path]
    known = by_path(jax.eval_shape(init, weights))
    unknown = [k for k, x in old.items() if k not in known and shape_of(x)[:1] == table.shape[:1]]
    misfits = unknown + [k for k in names if shape_of(old.get(k))[:1] != table.shape[:1]]
    if misfits:
        raise ValueError(
            f"The state is not this optimizer's, for a table of {len(table):,} rows: the two "
            f"differ in {misfits[0]!r}."
        )
    table = write(table, ids, rows)
    fresh = by_path(init(replace_by_path(weights, {path: rows})))
    if any(shape_of(fresh.get(x)) != ids.shape + old[x].shape[1:] for x in names):
        # A mask or a label goes by the table's length. Under `jit`, XLA computes only these rows.
        whole = by_path(init(replace_by_path(weights, {path: table})))
        fresh = {name: take_rows(whole[name], ids) for name in names}
    return table, replace_by_path(state, {x: write(old[x], ids, fresh[x]) for x in names})


def slots_by_row(init: Init, weights: Tree, path: LeafPath) -> list[LeafPath]:
    """The leaves of the state that have a row for each of a table's."""
    table = by_path(weights)[path]
    one_more = jax.ShapeDtypeStruct((len(table) + 1, *table.shape[1:]), table.dtype)
    trees = weights, replace_by_path(weights, {path: one_more})
    now, longer = (by_path(jax.eval_shape(init, x)) for x in trees)
    names = [name for name, x in now.items() if longer.get(name, x).shape != x.shape]
    for name in names:
        if (len(now[name]), len(longer[name])) != (len(table), len(table) + 1):
            raise ValueError(
                f"Rows of {path!r} cannot be edited: the chain's {name!r} does not keep them apart."
            )
    return names


def path_of(table: str, params: Tree, tables: Paths) -> LeafPath:
    found = [path for path in select(table, by_path(params)) if path in tables]
    if len(found) != 1:
        raise ValueError(f"table must name one of {[*tables]}, but {table!r} names {found}.")
    return found[0]


def check_rows(rows: jax.Array, leading: Shape, table: jax.Array) -> None:
    expected = leading + table.shape[1:]
    if rows.shape != expected or (not rows.ndim and table.ndim > 1):
        raise ValueError(f"rows has shape {rows.shape}; a table of {table.shape} needs {expected}.")
