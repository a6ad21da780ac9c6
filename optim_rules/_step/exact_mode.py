"""Exact mode's public functions.

Each row carries a stamp, the number of steps that it has been brought through. The steps that it
missed are made up when it is next read or updated, and for all rows by `flush`.
"""

import collections
import dataclasses

import jax
import optax

from optim_rules._catch_up.tables import Lagging, divisions_of
from optim_rules._grad.gradients import Read
from optim_rules._rules.rule import Duplicates
from optim_rules._state import AnyExactState
from optim_rules._step.exact import Exact
from optim_rules._step.lazy import OptaxUpdate
from optim_rules._step.ledger import tag_of
from optim_rules._step.rule_update import RuleUpdate
from optim_rules._step.update import Update, ours, rule_of
from optim_rules._tree.nodes import instances
from optim_rules._tree.paths import Tree, by_path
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
    if (rule := rule_of(tx)) is None:
        return Exact(OptaxUpdate(tx), tables).transformation()
    # Absent rows are caught up instead, and dense training sums what a dialect takes in turn.
    duplicates = rule.reading.duplicates
    duplicates = Duplicates.SUMMED if duplicates is Duplicates.IN_TURN else duplicates
    reading = dataclasses.replace(rule.reading, absent_rows_move=False, duplicates=duplicates)
    return Exact(RuleUpdate(dataclasses.replace(rule, reading=reading)), tables).transformation()


def catch_up(tx: optax.GradientTransformation, state: Tree) -> Read:
    """The `read=` of `value_and_grad`: lookups see rows as dense training would have left them.

    Args:
        tx: what `exact` returned, or a chain, partition or other wrapper around one or several.
        state: its state, or that of a wrapper around it.
    """
    states = _exact_states(state)

    def read(params: Tree) -> list[Lagging]:
        pairs = _pairs(tx, params, states)
        return [x for update, own in pairs for x in update.lagging(params, own)]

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
    states, structure = jax.tree.flatten(state, lambda x: isinstance(x, AnyExactState))
    for update, own in _pairs(tx, params, _exact_states(state)):
        place, divisions = [x is own for x in states].index(True), divisions_of(by_path(params))
        params, states[place] = update.flush(params, own, divisions)
    return params, jax.tree.unflatten(structure, states)


def _exact_states(state: Tree) -> list[AnyExactState]:
    if not (states := instances(AnyExactState, state)):
        raise ValueError("The state holds no sparse.exact.")
    _check_last_in_chains(state)
    return states


def _pairs(
    tx: optax.GradientTransformation, params: Tree, states: list[AnyExactState]
) -> list[tuple[Update, AnyExactState]]:
    """Each `exact` in `tx`, with its state."""
    if isinstance(update := ours(tx), Exact):
        if len(states) > 1:
            tables = matching(update.tables, by_path(params))
            states = [s for s in states if tables.keys() >= by_path(s.stamps).keys()]
        if len(states) != 1:
            raise ValueError("Several states could be this one's. Pass the whole optimizer.")
        return [(update, states[0])]
    # A wrapper hides what it holds, but the states that it makes are tagged with their makers.
    fresh = jax.eval_shape(lambda: tx.init(params)) if hasattr(tx, "init") else ()
    tags = [*map(tag_of, instances(AnyExactState, fresh))]
    updates = [owner for tag in tags if tag and (owner := tag.owner())]
    if not len(tags) == len(updates) == len(states) or _is_injected(fresh):
        raise TypeError(
            "tx must be what sparse.exact returned, or a wrapper around it, with this state. "
            "inject_hyperparams belongs inside sparse.exact."
        )
    return list(zip(updates, states))


def _is_injected(state: Tree) -> bool:
    nodes = jax.tree.leaves(state, lambda x: hasattr(x, "hyperparams"))
    return bool(instances(AnyExactState, [x for x in nodes if hasattr(x, "hyperparams")]))


def _check_last_in_chains(node: Tree) -> None:
    """Refuses a chain in which a later stage would act on the steps that are made up."""
    if isinstance(node, AnyExactState):
        return
    children = jax.tree.leaves(node, lambda child: child is not node)
    is_chain = type(node) in (tuple, collections.OrderedDict)  # The latter is named_chain's.
    if is_chain and instances(AnyExactState, children[:-1]):
        raise ValueError(
            "sparse.exact must come last in its chain, to see the whole step. Put the later "
            "stages inside it."
        )
    for child in children:
        if instances(AnyExactState, child):
            _check_last_in_chains(child)
