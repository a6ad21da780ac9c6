"""Row-sparse gradients of an unmodified model."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from optim_rules._catch_up.tables import Lagging, divisions_of
from optim_rules._grad.survey import exchangeable
from optim_rules._grad.traced import Leaves, Traced, as_loss
from optim_rules._rows.row_sparse import RowSparse
from optim_rules._tree.nodes import has_type, map_instances, unboxed
from optim_rules._tree.paths import LeafPath, Tree, by_path, only, replace_by_path
from optim_rules._tree.selection import Tables, select

# From the parameters to the tables whose rows may owe steps.
Read: TypeAlias = Callable[[Tree], Sequence[Lagging]]


def value_and_grad(
    fun: Callable[..., Any],
    tables: Tables,
    *,
    has_aux: bool = False,
    sum_duplicates: bool = True,
    read: Read | None = None,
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
        read: `catch_up(tx, state)`, in exact mode.

    Examples:
        >>> def loss(params, ids):
        ...     return (params["embed"][ids] * params["w"]).sum()
        >>> params = {"embed": jnp.ones(4), "w": jnp.array(3.0)}
        >>> value, grads = value_and_grad(loss, "embed")(params, jnp.array([1, 1]))
        >>> grads["embed"].todense().tolist(), float(grads["w"])
        ([0.0, 6.0, 0.0, 0.0], 2.0)
    """
    if read is not None and not callable(read):
        raise TypeError(f"read must be sparse.catch_up(tx, state), got {type(read).__name__}.")

    def with_aux(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        result = fun(*args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("With has_aux=True, the function must return a pair (loss, aux).")
        return tuple(result) if has_aux else (result, None)

    def differentiate(fun: Callable[[Tree], Any], params: Tree) -> tuple[jax.Array, Any, Tree]:
        leaves = {path: jnp.asarray(x) for path, x in trainable(params).items()}
        chosen, lagging = select(tables, leaves), read(params) if read else ()

        def of_leaves(leaves: Leaves) -> tuple[jax.Array, Any]:
            loss, aux = fun(replace_by_path(params, leaves))
            return as_loss(loss), aux

        traced = Traced(of_leaves, leaves)
        # Outside `jit` the entries would be gathered anyway. An exchange loses their order.
        staged = {k: leaves[k] for k in chosen if isinstance(leaves[k], jax.core.Tracer)}
        divisions = exchangeable(
            traced, leaves, divisions_of(staged if sum_duplicates else {}), lagging
        )
        (loss, aux), grads = traced.gradient(leaves, (), chosen, lagging, divisions, sum_duplicates)
        return loss, aux, only(params, grads)

    def wrapped(params: Tree, /, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        if nnx := sys.modules.get("flax.nnx"):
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
    read: Read | None = None,
) -> Callable[..., Any]:
    """`value_and_grad` without the value: returns `grads`, or `(grads, aux)` if `has_aux`."""
    both = value_and_grad(fun, tables, has_aux=has_aux, sum_duplicates=sum_duplicates, read=read)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


def _with_nnx_state(
    nnx: Any, differentiate: Any, fun: Any, model: Any, args: Any, kwargs: Any
) -> tuple[Any, Any, Tree]:
    """Differentiates by the Params of NNX objects, and carries out changes to any of them."""

    def is_object(x: Any) -> bool:
        return isinstance(x, nnx.Pytree)

    structure: Any
    first: Any = jax.tree.structure(model, is_object)
    leaves, structure = jax.tree.flatten((model, args, kwargs), is_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_object(leaf)}
    if not objects:
        return differentiate(lambda p: fun(p, *args, **kwargs), model)
    trained = nnx.All(nnx.Param, lambda path, _: path[0] < first.num_leaves)
    graph, params, rest = nnx.split(objects, trained, ...)

    def pure(p: Tree) -> tuple[Any, Any]:
        given = dict(enumerate(first.flatten_up_to(p)))
        state = nnx.State({i: given[i].raw_mapping for i in params})
        copies = nnx.merge(graph, state, rest, copy=True)
        p, args, kwargs = structure.unflatten((dict(enumerate(leaves)) | given | copies).values())
        loss, aux = fun(p, *args, **kwargs)
        return loss, (aux, nnx.state(copies))

    stand_ins = [params.get(i, nnx.State({})) if i in objects else x for i, x in enumerate(leaves)]
    model = first.unflatten(stand_ins[: first.num_leaves])
    loss, (aux, changed), grads = differentiate(pure, model)
    # A table cannot have changed, and in exact mode what the loss saw is not what is stored.
    tables = {
        (i, *path)
        for i, own in enumerate(first.flatten_up_to(grads))
        for path, gradient in (nnx.to_flat_state(own) if i in objects else ())
        if isinstance(unboxed(gradient), RowSparse)
    }
    nnx.update(objects, nnx.filter_state(changed, lambda path, _: path not in tables))
    return loss, aux, grads


def trainable(params: Tree) -> dict[LeafPath, jax.Array]:
    """The leaves to train. Python floats count, as for `jax.grad`, but not in an Equinox module."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    bare = by_path(map_instances(module, lambda _: None, params))

    def is_trained(path: LeafPath, x: Any) -> bool:
        if has_type(x):
            return jnp.issubdtype(x.dtype, jnp.inexact)
        return isinstance(x, float) and path in bare

    return {path: x for path, x in by_path(params).items() if is_trained(path, x)}
