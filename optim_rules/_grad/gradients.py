"""Row-sparse gradients of an unmodified model."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._engine.traced import kept
from optim_rules._grad.by_row import with_sparse_gradients
from optim_rules._grad.control_flow import differentiable
from optim_rules._jax import PyTreeDef
from optim_rules._rows.row_sparse import RowSparse
from optim_rules._tree.nodes import has_type, is_array, map_instances
from optim_rules._tree.paths import LeafPath, Leaves, Tree, by_path, only, replace_by_path
from optim_rules._tree.selection import Tables, select


def value_and_grad(
    fun: Callable[..., Any],
    tables: Tables,
    *,
    has_aux: bool = False,
    sum_duplicates: bool = True,
) -> Callable[..., tuple[Any, Tree]]:
    """Like `jax.value_and_grad`, but the gradient of each table is a `RowSparse`.

    The first argument is differentiated: a tree, an Equinox module (leaves that are not
    floating-point arrays get None), or an NNX module (whose other state is updated in place, as
    by `nnx.value_and_grad`). A table may only be indexed by row; any other use raises.

    Args:
        fun: returns a scalar loss, or `(loss, aux)` if `has_aux`.
        tables: a path such as `"encoder/embed"`, which selects every leaf at or below it and may
            be a glob; a list of them; or a predicate on `(path, leaf)`.
        has_aux: as in `jax.value_and_grad`.
        sum_duplicates: False keeps one entry for each lookup, in order.

    Examples:
        >>> def loss(params, ids):
        ...     return (params["embed"][ids] * params["w"]).sum()
        >>> params = {"embed": jnp.ones(4), "w": jnp.array(3.0)}
        >>> value, grads = value_and_grad(loss, "embed")(params, jnp.array([1, 1]))
        >>> grads["embed"].todense().tolist(), float(grads["w"])
        ([0.0, 6.0, 0.0, 0.0], 2.0)
    """

    def with_aux(*args: object, **kwargs: object) -> tuple[jax.Array, Tree]:
        result = fun(*args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("With has_aux=True, the function must return a pair (loss, aux).")
        return tuple(result) if has_aux else (result, None)

    def differentiate(fun: Callable[[Tree], Tree], params: Tree) -> tuple[jax.Array, Tree, Tree]:
        leaves = {path: jnp.asarray(x) for path, x in trainable(params).items()}
        chosen = select(tables, leaves)

        def loss_of(leaves: Leaves) -> tuple[jax.Array, Tree]:
            loss, aux = fun(replace_by_path(params, leaves))
            return as_loss(loss), kept(aux)

        def gradient(arrays: Leaves) -> tuple[Tree, Leaves]:
            both = jax.value_and_grad(differentiable(loss_of), has_aux=True)
            result, grads = both({**leaves, **arrays})
            return (result, {k: x for k, x in grads.items() if k not in arrays}), grads

        # Any use of a table with one row is a lookup of that row.
        longer = {path: x for path, x in chosen.items() if len(x) > 1}
        ((loss, aux), grads), rows = with_sparse_gradients(gradient, longer, sum_duplicates)
        rows |= {
            k: RowSparse.from_rows(np.zeros(1, int), grads[k], 1) for k in chosen if k not in longer
        }
        return loss, aux, only(params, grads | rows)

    def wrapped(params: Tree, /, *args: object, **kwargs: object) -> tuple[Any, Tree]:
        nnx = sys.modules.get("flax.nnx")
        if nnx:
            loss, aux, grads = _with_nnx_state(nnx, differentiate, with_aux, params, args, kwargs)
        else:
            loss, aux, grads = differentiate(lambda p: with_aux(p, *args, **kwargs), params)
        return ((loss, aux) if has_aux else loss), grads

    return wrapped


def grad(
    fun: Callable[..., Any],
    tables: Tables,
    *,
    has_aux: bool = False,
    sum_duplicates: bool = True,
) -> Callable[..., Any]:
    """`value_and_grad` without the value: returns `grads`, or `(grads, aux)` if `has_aux`."""
    both = value_and_grad(fun, tables, has_aux=has_aux, sum_duplicates=sum_duplicates)

    def wrapped(*args: object, **kwargs: object) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


def _with_nnx_state(
    nnx: ModuleType,
    differentiate: Callable[..., tuple[jax.Array, Tree, Tree]],
    fun: Callable[..., tuple[jax.Array, Tree]],
    model: Tree,
    args: Tree,
    kwargs: Tree,
) -> tuple[jax.Array, Tree, Tree]:
    """Differentiates by the Params of NNX objects, and carries out changes to any of them."""

    def is_object(x: object) -> bool:
        return isinstance(x, nnx.Pytree)

    structure: PyTreeDef
    first: PyTreeDef = jax.tree.structure(model, is_object)
    leaves, structure = jax.tree.flatten((model, args, kwargs), is_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_object(leaf)}
    if not objects:
        return differentiate(lambda p: fun(p, *args, **kwargs), model)
    trained = nnx.All(nnx.Param, lambda path, _: path[0] < first.num_leaves)
    graph, params, rest = nnx.split(objects, trained, ...)

    def pure(p: Tree) -> tuple[jax.Array, Tree]:
        given = dict(enumerate(first.flatten_up_to(p)))
        state = nnx.State({i: given[i].raw_mapping for i in params})
        copies = nnx.merge(graph, state, rest, copy=True)
        p, args, kwargs = structure.unflatten((dict(enumerate(leaves)) | given | copies).values())
        loss, aux = fun(p, *args, **kwargs)
        return loss, (aux, nnx.state(copies))

    stand_ins = [params.get(i, nnx.State({})) if i in objects else x for i, x in enumerate(leaves)]
    model = first.unflatten(stand_ins[: first.num_leaves])
    loss, (aux, changed), grads = differentiate(pure, model)
    nnx.update(objects, changed)
    return loss, aux, grads


def as_loss(loss: Tree) -> jax.Array:
    if not (is_array(loss) or isinstance(loss, float)) or jnp.ndim(loss):
        got = f"shape {loss.shape}" if is_array(loss) else type(loss).__name__
        raise TypeError(f"The loss must be a scalar, got {got}. For a pair, set has_aux=True.")
    return jnp.asarray(loss)


def trainable(params: Tree) -> dict[LeafPath, jax.Array]:
    """The leaves to train. Python floats count, as for `jax.grad`, but not in an Equinox module."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    bare = by_path(map_instances(module, lambda _: None, params))

    def is_trained(path: LeafPath, x: Tree) -> bool:
        if has_type(x):
            return jnp.issubdtype(x.dtype, jnp.inexact)
        return isinstance(x, float) and path in bare

    return {path: x for path, x in by_path(params).items() if is_trained(path, x)}
