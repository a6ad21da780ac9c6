"""Exact mode's state as one record, whichever of its two saved classes holds it; and its tag."""

import functools
import weakref
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._state import AnyExactState, ClockedState, ExactState, NotedKey
from optim_rules._step.update import Update
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

Arrays = Mapping[LeafPath, jax.Array]


class Tag(NamedTuple):
    """What a state remembers in this process only. It rides on a key, so it is never saved.

    A jitted function returns the tag that it returned when it was traced, and so one that only
    passes states through may give a state another's tag.

    Attributes:
        owner: the `sparse.exact` that last had the state, by which a wrapper's `exact` is found.
        owed: the fingerprints of the idle steps that its rows owe, or None if there are none.
    """

    owner: weakref.ref[Update]
    owed: Hashable = None


class Ledger(NamedTuple):
    """`inner` is the state of dense training, but for the steps that rows owe.

    Attributes:
        now: the number of steps made.
        stamps: for each table, the time that each row has reached.
        rings: for each table that is replayed from one, the scalars of recent steps.
    """

    inner: Tree
    now: jax.Array
    stamps: Arrays
    rings: Arrays

    @classmethod
    def of(cls, state: Tree) -> "Ledger":
        if not isinstance(state, AnyExactState):
            raise TypeError(
                f"sparse.exact needs the state that its own init returned, got "
                f"{type(state).__name__}. To convert one, use export_slots and import_slots."
            )
        return cls(state.inner, state.now, by_path(state.stamps), by_path(state.history))

    def into(self, state: AnyExactState, tag: Tag | None) -> AnyExactState:
        """In the class and the trees of `state`. An `ExactState` has its count for a clock."""
        stamps = replace_by_path(state.stamps, self.stamps)
        if isinstance(state, ExactState):
            return tagged(ExactState(self.inner, stamps), tag)
        clock = jax.tree.map(lambda _: self.now, state.clock)
        history = replace_by_path(state.history, self.rings)
        return tagged(ClockedState(self.inner, stamps, clock, history), tag)


def stamps_of(state: Tree) -> Arrays:
    """For each table that may owe steps. Only a state of exact mode has any."""
    return by_path(state.stamps) if isinstance(state, AnyExactState) else {}


@jax.ensure_compile_time_eval()  # A user's `jit` may close over the state.
def is_flushed(state: AnyExactState) -> bool:
    """A clock shows a step even if a restore has dropped the stamps of the table that owes it."""
    if isinstance(state, ClockedState):
        return bool(state.now == 0)
    return all(x.min() == state.now for x in jax.tree.leaves(state.stamps))


def tag_of(state: Tree) -> Tag | None:
    if not isinstance(state, AnyExactState):
        return None
    entries = state.clock if isinstance(state, ClockedState) else state.inner.slots
    return getattr(next(iter(entries)), "note", None)


def tagged(state: Tree, tag: Tag | None) -> Tree:
    def noted(entries: dict[str, Tree]) -> dict[str, Tree]:
        ((name, value),) = entries.items()
        return {NotedKey(name, tag): value}

    if isinstance(state, ClockedState):
        return state._replace(clock=noted(state.clock))
    if isinstance(state, ExactState):
        return state._replace(inner=state.inner._replace(slots=noted(state.inner.slots)))
    return state


@functools.partial(jax.jit, inline=True)
def set_back(stamps: dict[LeafPath, jax.Array], wanted: jax.Array) -> dict[LeafPath, jax.Array]:
    """By one step. A loop of one pass or none, since a `cond` would always copy them."""

    @jax.jit
    def earlier(x: jax.Array) -> jax.Array:
        return jnp.where(x == 0, 0, x - 1)  # A negative one has overflowed.

    passes = np.int32(0), wanted.astype(np.int32)
    return lax.fori_loop(*passes, lambda _, stamps: jax.tree.map(earlier, stamps), stamps)
