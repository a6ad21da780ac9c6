"""Reductions over whole sparse gradients, such as their norm."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._alike import map_alike
from optim_rules._backends.dispatch import run_all
from optim_rules._backends.exchange import Arrival, Shares, exchange
from optim_rules._backends.movement import replicate
from optim_rules._backends.operations import IdGroups, StepRows
from optim_rules._backends.sources import Source
from optim_rules._program.row_function import RowFunction

# The reductions over all rows that a row with this value leaves as they are.
NEUTRAL = {"reduce_sum": 0, "reduce_max": 0, "reduce_or": False, "reduce_and": True}
# A reduction's name, what a summed row adds to it, and the spread entries of those rows.
SpreadTotal = tuple[str, RowFunction, Shares]


def reduced(op: str, groups: IdGroups, terms: jax.Array) -> jax.Array:
    """The reduction of each distinct row's term, which stands at its first entry."""
    neutral = jnp.asarray(NEUTRAL[op], terms.dtype)
    return getattr(lax, op)(jnp.where(groups.opens, terms, neutral), (0,))


def over_owners(totals: Sequence[SpreadTotal]) -> list[jax.Array]:
    """A row's term needs all its entries, so each kind of total takes an exchange of its own."""
    return map_alike(_in_one_exchange, totals, _kind)


def _kind(total: SpreadTotal) -> Hashable:
    op, term, shares = total
    return op, term.program, *map(id, term.scalars), shares.kind


def _in_one_exchange(totals: Sequence[SpreadTotal]) -> list[jax.Array]:
    op, term, _ = totals[0]
    shares = [x for _, _, x in totals]
    division = shares[0].division
    reduce = getattr(lax, op)

    def visit(
        term: RowFunction, _: None, so_far: jax.Array, arrivals: list[Arrival]
    ) -> tuple[jax.Array, list[Source]]:
        take = shares[0].take
        terms = run_all(StepRows(term, x.groups, x.entries, take=take) for x in arrivals)
        new = jnp.stack([reduced(op, x.groups, *own) for x, (own, _) in zip(arrivals, terms)])
        return reduce(jnp.stack([so_far, new.reshape(so_far.shape)]), (0,)), []

    shape = *[1] * division.axis, division.owners, len(shares)
    start = division.as_table(jnp.full(shape, NEUTRAL[op], term.results[0].dtype))
    by_owner = replicate(exchange(visit, shares, term, None, start)[0])
    return [*reduce(by_owner, range(len(shape) - 1))]
