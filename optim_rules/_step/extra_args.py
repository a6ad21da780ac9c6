"""Calling an `update` on types alone, when nobody has given its extra arguments."""

import inspect
import types
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from optim_rules._jax import ClosedJaxpr
from optim_rules._tree.paths import Tree

_EMPTY = types.CellType()  # That of a variable that was never assigned.


def placeholders(tx: optax.GradientTransformation) -> dict[str, jax.Array]:
    """A scalar for the loss, and for each keyword that a stage of `tx` requires."""
    return dict.fromkeys(["value", *sorted(_required(tx.update, set()))], jnp.zeros(()))


def first_update(
    tx: optax.GradientTransformation, params: Tree
) -> tuple[Tree, Tree, ClosedJaxpr] | None:
    """The types of a fresh state and of the next one, and the jaxpr from the one to the other.

    It is None if scalars do not serve for the extra arguments.
    """
    tx = optax.with_extra_args_support(tx)

    @jax.numpy_dtype_promotion("standard")
    def update(state: Tree, params: Tree) -> Tree:
        return tx.update(params, state, params, **placeholders(tx))[1]

    state = jax.eval_shape(tx.init, params)
    try:
        jaxpr, later = jax.make_jaxpr(update, return_shape=True)(state, params)
    except (AssertionError, LookupError, TypeError, ValueError):
        return None
    return state, later, jaxpr


def _required(update: object, seen: set[int]) -> Iterator[str]:
    """A chain or a wrapper takes any keyword, so this also looks at the functions that it holds."""
    if id(update) in seen:
        return
    seen.add(id(update))
    if inspect.ismethod(update):
        held = [*getattr(update.__self__, "__dict__", {}).values()]
    elif inspect.isfunction(update):
        held = [x.cell_contents for x in update.__closure__ or () if x != _EMPTY]
        options = inspect.getfullargspec(update)
        yield from set(options.kwonlyargs) - set(options.kwonlydefaults or ())
    else:
        return
    for stage in jax.tree.leaves(held):
        yield from _required(stage, seen)
