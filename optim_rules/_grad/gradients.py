"""Row-sparse gradients of an unmodified model."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from optim_rules._catch_up.tables import Lagging
from optim_rules._grad.assembly import assemble
from optim_rules._grad.fetch import fetch
from optim_rules._grad.interpreter import Interpreter
from optim_rules._grad.reading import Selected, TableReader, TableRef, is_site
from optim_rules._rows.row_sparse import RowSparse
from optim_rules._tree.nodes import instances, is_array, map_instances, unboxed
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
        return _differentiate(fun, params, tables, sum_duplicates, read)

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


def at_current_rows(fun: Callable[[Tree], Tree], params: Tree, read: Read) -> Tree:
    """`fun(params)`, with each row that it reads brought up to date."""
    if not (stale := _stale(read, params)):
        return fun(params)
    arrays = by_path(params)
    tables = [Selected(path, arrays[path], lagging) for path, lagging in stale.items()]

    def with_tables(arrays: list[jax.Array]) -> Tree:
        return fun(replace_by_path(params, dict(zip(stale, arrays))))

    jaxpr, rebuild = _trace(with_tables, [table.array for table in tables])

    def run(tables: Sequence[Selected], taps: Tree) -> tuple[list[jax.Array], Tree]:
        references = [TableRef(k, frozen=True) for k in range(len(tables))]
        return Interpreter(TableReader(tables), pools=True).evaluate(jaxpr, references, taps)

    lookups = fetch(lambda tables, _: run(tables, None)[1], tables, None)
    return rebuild(run(tables, lookups.taps({}))[0])


def _stale(read: Read | None, params: Tree) -> dict[LeafPath, Lagging]:
    groups = read(params) if read else ()
    return {path: group for group in groups if group.needs_read for path in group.tables}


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


def _differentiate(
    fun: Callable[[Tree], Any], params: Tree, tables: Tables, summed: bool, read: Read | None
) -> tuple[jax.Array, Any, Tree]:
    trained, stale = trainable(params, warn=True), _stale(read, params)
    chosen = select(tables, trained)
    selected = [Selected(path, array, stale.get(path)) for path, array in chosen.items()]
    dense = {path: leaf for path, leaf in trained.items() if path not in chosen}

    def with_scalar_loss(arrays: list[jax.Array], dense: Tree) -> tuple[jax.Array, Any]:
        loss, aux = fun(replace_by_path(params, dense | dict(zip(chosen, arrays))))
        if not (is_array(loss) or isinstance(loss, float)) or jnp.ndim(loss):
            got = f"shape {loss.shape}" if is_array(loss) else type(loss).__name__
            raise TypeError(f"The loss must be a scalar, got {got}. For a pair, set has_aux=True.")
        return jnp.asarray(loss), aux

    jaxpr, rebuild = _trace(with_scalar_loss, [*chosen.values()], dense)

    def run(tables: Sequence[Selected], dense: Tree, taps: Tree) -> tuple[list[jax.Array], Tree]:
        reader, only_rows = TableReader(tables), {}
        inputs: list[TableRef | jax.Array] = [TableRef(k) for k in range(len(tables))]
        for k, table in enumerate(tables):
            if len(table.array) == 1:
                inputs[k], only_rows[k] = reader.only_row(k, taps and taps[0][k])
        inputs += jax.tree.leaves(dense)
        outputs, sites = Interpreter(reader, summed).evaluate(jaxpr, inputs, taps and taps[1])
        return outputs, (only_rows, sites)

    def loss(dense: Tree, zeros: Mapping[int, jax.Array]) -> tuple[jax.Array, Tree]:
        outputs, sites = run(selected, dense, lookups.taps(zeros))
        return outputs[0], (outputs, jax.tree.leaves(sites, is_site))

    lookups = fetch(lambda tables, dense: run(tables, dense, None)[1], selected, dense)
    zeros = {i: site.zero_tap() for i, site in enumerate(lookups.sites) if not site.frozen}
    (grads, rows), (outputs, sites) = jax.grad(loss, (0, 1), has_aux=True)(dense, zeros)
    found = [(sites[i], rows[i]) for i in zeros]
    grads |= dict(zip(chosen, assemble(selected, found, lookups.fetched, summed)))
    return *rebuild(outputs), only(params, grads)


def trainable(params: Tree, *, warn: bool) -> dict[LeafPath, jax.Array]:
    """The leaves to train.

    Python floats count, as for `jax.grad`, unless the tree is a module or looks like one. If
    `warn`, it says so of those that are in no module.
    """
    leaves, module = by_path(params), getattr(sys.modules.get("equinox"), "Module", ())
    arrays = {k for k, x in leaves.items() if is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)}
    others = [k for k, x in leaves.items() if k not in arrays and not isinstance(x, float)]
    if not others and not instances(module, params):
        return {path: jnp.asarray(x) for path, x in leaves.items()}
    bare = by_path(map_instances(module, lambda _: None, params))
    if warn and (floats := [path for path, x in bare.items() if type(x) is float]):
        warnings.warn(
            f"The Python floats {floats} are not trained, since the parameters also hold "
            f"{others or 'a module'}. To train one, make it an array.",
            stacklevel=2,
        )
    return {path: jnp.asarray(x) for path, x in leaves.items() if path in arrays}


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
