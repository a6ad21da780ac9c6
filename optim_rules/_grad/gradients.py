"""Row-sparse gradients of an unmodified model."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._grad.assembly import assemble
from optim_rules._grad.interpreter import Interpreter
from optim_rules._grad.taps import Current, Reader, Selected, Site, Table, is_site
from optim_rules._rows.row_sparse import RowSparse
from optim_rules._tree.paths import Tree, by_path, flatten, replace_by_path, unboxed
from optim_rules._tree.selection import Tables, select

# From the parameters to, for each table's path, what reads its rows.
Read: TypeAlias = Callable[[Tree], Mapping[str, Current]]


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

    differentiate = functools.partial(
        _differentiate, tables=tables, sum_duplicates=sum_duplicates, read=read
    )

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


def at_current_rows(fun: Callable[[Tree], Any], params: Tree, read: Read | None) -> Any:
    """`fun(params)`, with each row that it reads brought up to date."""
    if not (current := read(params) if read else {}):
        return fun(params)
    arrays = by_path(params)
    reader = Reader([Selected(path, arrays[path], rows) for path, rows in current.items()])
    jaxpr, rebuild = _trace(
        lambda tables: fun(replace_by_path(params, dict(zip(current, tables)))),
        [*map(arrays.get, current)],
    )
    handles = [Table(k, frozen=True) for k in range(len(current))]
    outputs, _ = Interpreter(reader, pools=True).run(jaxpr, handles, None)
    return rebuild([reader.whole(x) if isinstance(x, Table) else x for x in outputs])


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
        copies = nnx.merge(
            graph, nnx.State({i: given[i].raw_mapping for i in params}), rest, copy=True
        )
        p, args, kwargs = structure.unflatten((dict(enumerate(leaves)) | given | copies).values())
        loss, aux = fun(p, *args, **kwargs)
        return loss, (aux, nnx.state(copies))

    stand_ins = [params.get(i, nnx.State({})) if i in objects else x for i, x in enumerate(leaves)]
    loss, (aux, changed), grads = differentiate(
        pure, first.unflatten(stand_ins[: first.num_leaves])
    )
    # A table cannot have changed, and in exact mode what the loss saw is not what is stored.
    tables = {
        (i, *path)
        for i, own in enumerate(first.flatten_up_to(grads))
        for path, gradient in (nnx.to_flat_state(own) if i in objects else ())
        if isinstance(unboxed(gradient), RowSparse)
    }
    nnx.update(objects, nnx.filter_state(changed, lambda path, _: path not in tables))
    return loss, aux, grads


def _differentiate(
    fun: Callable[[Tree], Any],
    params: Tree,
    tables: Tables,
    sum_duplicates: bool,
    read: Read | None,
) -> tuple[jax.Array, Any, Tree]:
    paths, leaves, structure = flatten(params)
    trained = trainable(params, leaves)
    chosen = select(tables, paths, [trained.get(i) for i in range(len(leaves))])
    current = read(params) if read else {}
    reader = Reader([Selected(paths[i], trained[i], current.get(paths[i])) for i in chosen])
    dense = {i: leaf for i, leaf in trained.items() if i not in chosen}

    def with_leaves(arrays: list[jax.Array], dense: dict[int, jax.Array]) -> Any:
        given = dense | dict(zip(chosen, arrays))
        return fun(structure.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves)))

    def with_scalar_loss(*args: Any) -> tuple[jax.Array, Any]:
        loss, aux = with_leaves(*args)
        if not (is_array(loss) or isinstance(loss, float)) or jnp.ndim(loss):
            got = f"shape {loss.shape}" if is_array(loss) else type(loss).__name__
            raise TypeError(f"The loss must be a scalar, got {got}. For a pair, set has_aux=True.")
        return jnp.asarray(loss), aux

    jaxpr, rebuild = _trace(with_scalar_loss, [trained[i] for i in chosen], dense)
    interpreter = Interpreter(reader, pools=sum_duplicates)

    def tapped(dense: dict[int, jax.Array], taps: Any) -> tuple[jax.Array, Any]:
        handles: list[Any] = [Table(k) for k in range(len(chosen))]
        whole = {}
        for k, i in enumerate(chosen):
            if len(trained[i]) == 1:
                handles[k], whole[k] = reader.only_row(k, taps and taps[0][k])
        inputs = [*handles, *jax.tree.leaves(dense)]
        outputs, sites = interpreter.run(jaxpr, inputs, taps and taps[1])
        outputs = [reader.whole(x) if isinstance(x, Table) else x for x in outputs]
        return outputs[0], (outputs, (whole, sites))

    taps = jax.tree.map(Site.zero_tap, jax.eval_shape(tapped, dense, None)[1][1], is_leaf=is_site)
    (grads, rows), (outputs, sites) = jax.grad(tapped, (0, 1), has_aux=True)(dense, taps)
    found = list(zip(jax.tree.leaves(sites, is_site), jax.tree.leaves(rows)))
    for k, (i, table) in enumerate(zip(chosen, reader.tables)):
        grads[i] = assemble(table, [pair for pair in found if pair[0].number == k], sum_duplicates)
    return *rebuild(outputs), structure.unflatten(grads.get(i) for i in range(len(leaves)))


def trainable(params: Tree, leaves: list[Any]) -> dict[int, jax.Array]:
    """Python floats count, as for `jax.grad`, unless the tree is a module or looks like one."""
    arrays = {
        i for i, x in enumerate(leaves) if is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)
    }
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves(params, lambda node: isinstance(node, module))
    plain = all(i in arrays or x is None or isinstance(x, float) for i, x in enumerate(leaves))
    if plain and not any(isinstance(node, module) for node in nodes):
        arrays = {i for i, x in enumerate(leaves) if x is not None}
    return {i: jnp.asarray(leaves[i]) for i in sorted(arrays)}


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def _trace(fun: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[list[Any]], Any]]:
    """The jaxpr of a function, and a way to put its outputs back in their tree."""
    seen: dict[str, Any] = {}

    def flat(*args: Any) -> list[Any]:
        leaves, seen["structure"] = jax.tree.flatten(fun(*args))
        seen["static"] = [None if isinstance(x, jax.Array) else x for x in leaves]
        return [x for x in leaves if isinstance(x, jax.Array)]

    def rebuild(outputs: list[Any]) -> Any:
        arrays = map(jnp.asarray, outputs)
        return seen["structure"].unflatten(next(arrays) if x is None else x for x in seen["static"])

    return jax.make_jaxpr(flat)(*args), rebuild
