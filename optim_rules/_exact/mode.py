"""Exact mode's public functions.

Each row carries a stamp, the number of steps that it has been brought through. The steps that it
missed are made up when it is next read or updated, and for all rows by `flush`.
"""

import collections
from typing import Any

import jax
import optax

from optim_rules._exact.update import Exact, State
from optim_rules._grad.gradients import Read
from optim_rules._state import ClockedState, ExactState, Signature, find_states, map_states, signed
from optim_rules._tree.paths import Tree, by_path, flatten, replace_by_path
from optim_rules._tree.selection import Tables, matching


def exact(
    tx: optax.GradientTransformation, tables: Tables
) -> optax.GradientTransformationExtraArgs:
    """Makes sparse steps add up to what dense training with `tx` gives.

    Take gradients with `read=catch_up(tx, state)`, and use `current_params` wherever else the
    parameters are needed. Nothing may change its updates, so put the whole chain inside.

    Args:
        tx: any transformation that treats each row of a table by itself: ours, Optax's, your own,
            or a chain of them. Its scalars, such as a global norm of the gradient, may be shared.
        tables: as in `value_and_grad`.

    Examples:
        >>> tx, p = exact(optax.sgd(1.0, momentum=0.5), "t"), {"t": jnp.zeros(2)}
        >>> state = tx.init(p)
        >>> for row in (0, 1):
        ...     grads = sparse.grad(lambda p: p["t"][row], "t", read=catch_up(tx, state))(p)
        ...     p, state = rules.apply_gradients(tx, grads, state, p)
        >>> current_params(tx, p, state)["t"].tolist()
        [-1.5, -1.0]
    """
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"sparse.exact needs an Optax transformation, got {type(tx).__name__}.")
    update = Exact(optax.with_extra_args_support(tx), tables)
    return optax.GradientTransformationExtraArgs(update.init, update)


def catch_up(tx: optax.GradientTransformation, state: Tree) -> Read:
    """The `read=` of `value_and_grad`: lookups see rows as dense training would have left them.

    Args:
        tx: what `exact` returned, or a chain, partition or other wrapper around one or several.
        state: its state, or that of a wrapper around it.
    """
    states = _exact_states(state)

    def read(params: Tree) -> Any:
        tables = (update.open(params, own) for update, own in _pairs(tx, params, states))
        return {path: x for part in tables for path, x in part.items() if x.needs_read}

    return read


def current_params(tx: optax.GradientTransformation, params: Tree, state: Tree) -> Tree:
    """The parameters that dense training would have, to evaluate or export. It costs the tables.

    Training goes on from `params` and `state` as they are, and not from the result.

    Args:
        tx: as in `catch_up`.
        params: the parameters.
        state: as in `catch_up`.
    """
    return flush(tx, params, state)[0]


def flush(tx: optax.GradientTransformation, params: Tree, state: Tree) -> tuple[Tree, Tree]:
    """Brings every row up to date, at the cost of the tables. Under `jit`, it can work in place.

    Args:
        tx: as in `catch_up`.
        params: the parameters.
        state: as in `catch_up`.

    Returns:
        The parameters and the state that dense training would have. To go on training, keep both.
    """
    new_params, new_states = {}, {}
    for update, own in _pairs(tx, params, _exact_states(state)):
        tables = {path: table.flushed() for path, table in update.open(params, own).items()}
        _, leaves, structure = flatten(own.inner)
        for path, layout in update.layouts(params, own).items():
            new_params[path] = tables[path].param
            for k, slot in zip(layout.slots, tables[path].slots):
                leaves[k] = slot
        stamps = replace_by_path(own.stamps, {path: x.stamps for path, x in tables.items()})
        flushed = own._replace(inner=structure.unflatten(leaves), stamps=stamps)
        new_states[id(own)] = signed(flushed, Signature(update))
    return replace_by_path(params, new_params), map_states(
        lambda x: new_states.get(id(x), x), state
    )


def _exact_states(state: Tree) -> list[State]:
    states = [s for s in find_states(state) if isinstance(s, ExactState | ClockedState)]
    if not states:
        raise ValueError("The state holds no sparse.exact.")
    for own in states:
        _check_neighbours(state, own)
    return states


def _pairs(tx: Any, params: Tree, states: list[State]) -> list[tuple[Exact, State]]:
    """Each `exact` in `tx`, with its state."""
    if isinstance(update := getattr(tx, "update", None), Exact):
        if len(states) > 1:
            tables = matching(update.tables, params)
            states = [s for s in states if tables.issuperset(by_path(s.stamps))]
        if len(states) != 1:
            raise ValueError(
                "Several states could be this sparse.exact's. Pass the whole optimizer."
            )
        return [(update, states[0])]
    fresh = jax.eval_shape(lambda: tx.init(params)) if hasattr(tx, "init") else ()
    updates = [
        s.signature.owner() for s in find_states(fresh) if isinstance(s, ExactState | ClockedState)
    ]
    if len(updates) != len(states) or None in updates or _is_injected(fresh):
        raise TypeError(
            "tx must be what sparse.exact returned, or a wrapper around it, with this state. "
            "inject_hyperparams belongs inside sparse.exact."
        )
    return list(zip(updates, states))


def _is_injected(state: Tree) -> bool:
    def stops(node: Any) -> bool:
        return hasattr(node, "hyperparams") or isinstance(node, ExactState | ClockedState)

    nodes = [node for node in jax.tree.leaves(state, stops) if hasattr(node, "hyperparams")]
    return any(isinstance(s, ExactState | ClockedState) for s in find_states(nodes))


def _check_neighbours(node: Tree, own: State) -> None:
    """Refuses a chain in which a later stage would act on the steps that are made up."""
    if node is own:
        return
    children = jax.tree.leaves(node, lambda child: child is not node)
    for i, child in enumerate(children):
        if child is node or not any(s is own for s in find_states(child)):
            continue
        is_chain = type(node) in (tuple, collections.OrderedDict)  # The latter is named_chain's.
        if is_chain and i + 1 < len(children):
            raise ValueError(
                "sparse.exact must come last in its chain, to see the whole step. Put the later "
                "stages inside it."
            )
        _check_neighbours(child, own)
