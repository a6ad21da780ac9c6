"""Running a stock Optax optimizer on the listed rows only."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import optax
from jax.extend.core import Literal, jaxprs_in_params

from optim_rules._rows.row_sparse import RowSparse, summed, with_values
from optim_rules._rows.rows import keep_rows, read_rows, write_rows
from optim_rules._tree.paths import Tree, check_shape, flatten, leaves_like, shape_of

_ELEMENTWISE = frozenset(
    """abs add add_any and atan2 broadcast_in_dim cbrt ceil clamp complex conj convert_element_type
    copy cos div eq erf exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic
    lt max min mul ne neg not or pow pvary real reduce_precision rem reshard round rsqrt select_n
    sharding_constraint sign sin sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
_CALLS = frozenset({"cond", "custom_jvp_call", "custom_vjp_call", "jit"})
# These hold gradients back for a later step, which may not list the same rows.
_DEFERRING = optax.MultiStepsState, optax.ApplyEvery


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an elementwise Optax transformation on the listed rows of each sparse leaf.

    Other rows keep their parameters and slots. Dense leaves, and the state, are those of `tx`.
    A transformation that is not elementwise raises when it first meets a sparse leaf.

    Examples:
        >>> tx, table = lazy(optax.lion(0.5, weight_decay=0.0)), jnp.zeros(3)
        >>> g = RowSparse.from_rows([2], [7.0], 3)
        >>> tx.update(g, tx.init(table), table)[0].todense().tolist()
        [0.0, 0.0, -0.5]
    """
    if isinstance(tx, optax.MultiSteps):
        raise _refusal("it holds gradients back for a later step")
    inner = optax.with_extra_args_support(tx)
    analysed: dict[Any, list[int | None]] = {}

    def update(updates: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        paths, gradients, structure = flatten(updates)
        tables = {i: summed(g) for i, g in enumerate(gradients) if isinstance(g, RowSparse)}
        if not tables:
            return inner.update(updates, state, params, **extra)
        if params is not None:
            leaves = leaves_like(updates, "the gradients", params, "the parameters")
            for i, rows in tables.items():
                check_shape(paths[i], "gradient", rows, "parameter", shape_of(leaves[i]))
                leaves[i] = read_rows(leaves[i], rows.indices)
            params = structure.unflatten(leaves)

        _, slots, state_structure = flatten(state)
        lengths = [(i, len(rows.values)) for i, rows in tables.items()]
        key = structure, state_structure, *lengths, *map(shape_of, gradients)
        if key not in analysed:
            analysed[key] = _slot_owners(inner, gradients, structure, extra)
        if len(analysed[key]) != len(slots):
            raise ValueError("The state is from another optimizer, or from other parameters.")
        owners = {k: i for k, i in enumerate(analysed[key]) if i is not None}
        for k, i in owners.items():
            check_shape(paths[i], "state's slot", slots[k], "gradient", tables[i].shape)

        updates, state = inner.update(
            structure.unflatten(
                tables[i].values if i in tables else g for i, g in enumerate(gradients)
            ),
            state_structure.unflatten(
                read_rows(slot, tables[owners[k]].indices) if k in owners else slot
                for k, slot in enumerate(slots)
            ),
            params,
            **extra,
        )
        results = structure.flatten_up_to(updates)
        for i, rows in tables.items():
            values = keep_rows(rows.indices < rows.shape[0], results[i])
            results[i] = with_values(gradients[i], values, lazily=True)
        _, new_slots, state_structure = flatten(state)
        for k, i in owners.items():
            new_slots[k] = write_rows(slots[k], tables[i].indices, new_slots[k])
        return structure.unflatten(results), state_structure.unflatten(new_slots)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _slot_owners(tx: Any, gradients: list[Any], structure: Any, extra: Any) -> list[int | None]:
    """For each leaf of the state, the table whose rows it follows. Refuses what is not lazy."""
    tables = [i for i, g in enumerate(gradients) if isinstance(g, RowSparse)]
    # Each table is given a length that no other axis has, to follow its rows through a trace.
    arrays = [g.values if isinstance(g, RowSparse) else g for g in gradients]
    unused = 10_007 + max(size for array in arrays for size in shape_of(array))
    marks = {unused + k: i for k, i in enumerate(tables)}

    def trace(lengths: Iterable[int]) -> tuple[Any, Tree]:
        shapes = list(gradients)
        for i, rows in zip(tables, lengths):
            shapes[i] = jax.ShapeDtypeStruct((rows, *gradients[i].shape[1:]), gradients[i].dtype)
        params = structure.unflatten(shapes)
        state = jax.eval_shape(tx.init, params)
        return jax.make_jaxpr(lambda *args: tx.update(*args, **extra))(params, state, params), state

    jaxpr, state = trace(marks)
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, _DEFERRING))
    if any(isinstance(node, _DEFERRING) for node in nodes):
        raise _refusal("it holds gradients back for a later step")
    _check_elementwise(jaxpr, marks)
    for lengths in ([gradients[i].shape[0] for i in tables], [len(arrays[i]) for i in tables]):
        if _arithmetic(trace(lengths)[0]) != _arithmetic(jaxpr):
            raise _refusal("it depends on the number of rows")
    return [marks.get(slot.shape[0]) if shape_of(slot) else None for slot in flatten(state)[1]]


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _arithmetic(jaxpr: Any) -> list[tuple[str, ...]]:
    """The operations and their constants, without shapes."""
    return [
        (eqn.primitive.name, *(str(v.val) for v in eqn.invars if isinstance(v, Literal)))
        for eqn in _equations(jaxpr)
        if eqn.primitive.name != "broadcast_in_dim"
    ]


def _check_elementwise(jaxpr: Any, marks: dict[int, int]) -> None:
    for eqn in _equations(jaxpr):
        name = eqn.primitive.name
        shapes: set[Any] = {getattr(v.aval, "shape", ()) for v in (*eqn.invars, *eqn.outvars)}
        marked = {shape for shape in shapes if any(size in marks for size in shape)}
        rows_lead = all(shape[0] in marks for shape in marked) and len(marked) < 2
        if marked and name not in _CALLS and not (name in _ELEMENTWISE and rows_lead):
            raise _refusal(f"it applies `{name}` to a table, which is not elementwise")


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"sparse.lazy cannot run this transformation on the listed rows only: {reason}. Put "
        "clip_by_global_norm and apply_if_finite outside sparse.lazy, accumulate with "
        "sparse.accumulate, or give the tables another rule with optax.partition."
    )
