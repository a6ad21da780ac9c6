"""The parts of exact mode's update that concern single tables: their gradients and stamps."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._engine.stepper import Applied, Stepper, TableStep
from optim_rules._exact.table import ExactTable
from optim_rules._rows.row_sparse import RowSparse, listing_of, relisted, sealed


@dataclasses.dataclass(frozen=True, kw_only=True)
class CatchingUp(Stepper):
    """Catches rows up before their step, and collects the new stamps.

    Attributes:
        later: the time after the step.
        slot_order: where a step has its slots, if not in the order of the state.
    """

    tables: Mapping[str, ExactTable]
    later: jax.Array
    slot_order: list[int] | None = None
    stamps: dict[str, jax.Array] = dataclasses.field(default_factory=dict)

    def table(self, step: TableStep) -> tuple[RowSparse | Applied, list[jax.Array]]:
        table = self.tables[step.path]
        step = table.before(step, self.slot_order or range(len(step.slots)), self.later)
        update, (*slots, self.stamps[step.path]) = super().table(step)
        if isinstance(update, RowSparse) and table.plan.idle.moves:
            update = sealed(update)
        return update, slots


@functools.partial(jax.jit, static_argnums=2, inline=True)
def set_back(stamps: dict[str, jax.Array], wanted: jax.Array, steps: int) -> dict[str, jax.Array]:
    """A loop of one pass or none, since a `cond` would copy the stamps at every step."""

    def earlier(x: jax.Array) -> jax.Array:
        return jnp.where((x < 0) | (x > steps), x - steps, 0)  # A negative one has overflowed.

    passes = np.int32(0), wanted.astype(np.int32)
    return lax.fori_loop(*passes, lambda _, stamps: jax.tree.map(earlier, stamps), stamps)


def as_rows(gradient: Any, axes: int) -> RowSparse:
    if not isinstance(gradient, RowSparse):
        gradient = RowSparse.from_rows(jnp.arange(len(gradient)), gradient, len(gradient))
    return relisted(gradient, axes)


def check_gradient(path: str, gradient: Any, table: ExactTable | None) -> None:
    listing = listing_of(gradient) if isinstance(gradient, RowSparse) else None
    if listing and not table:
        raise ValueError(
            f"The gradient at {path!r} is sparse, but sparse.exact's `tables` does not select it, "
            "so it would be trained lazily. Select it, or route it elsewhere with optax.partition."
        )
    if listing and listing.stepped_lazily:
        raise ValueError(
            f"A lazy stage in front of sparse.exact has skipped the absent rows of {path!r}. Put "
            "the whole chain inside sparse.exact."
        )
    if table and table.needs_read and not (listing and listing.caught_up):
        raise ValueError(
            f"This rule changes rows while they are absent, so the gradient at {path!r} was taken "
            "at stale rows. Use sparse.value_and_grad(..., read=sparse.catch_up(tx, state)), with "
            "`tables` selecting this one."
        )
