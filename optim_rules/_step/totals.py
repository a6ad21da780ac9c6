"""Reductions over whole sparse gradients, such as their norm."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._backends.dispatch import run_all
from optim_rules._backends.exchange import Arrival, Shares, alike, exchange
from optim_rules._backends.movement import replicate
from optim_rules._backends.operations import StepRows
from optim_rules._plan.row_axis import NEUTRAL
from optim_rules._program.row_function import RowFunction
from optim_rules._rows.row_sparse import RowSparse, from_arrival, listing_of, recipe_of
from optim_rules._tree.paths import Tree


def totals(op: str, term: RowFunction, gradients: Sequence[RowSparse]) -> list[jax.Array]:
    """For each gradient, the reduction `op` of the terms of its summed rows."""
    shares: Any = [recipe_of(x).shares for x in gradients]
    found: dict[int, jax.Array] = {}
    for positions in alike(shares):
        if shares[positions[0]]:
            results = over_owners(op, term, [shares[k] for k in positions])
        else:
            results = _over_entries(op, term, [gradients[k] for k in positions])
        found |= zip(positions, results)
    return [found[k] for k in sorted(found)]


def _over_entries(op: str, term: RowFunction, gradients: Sequence[RowSparse]) -> list[jax.Array]:
    groups, recipes = [listing_of(x).groups for x in gradients], map(recipe_of, gradients)
    ops = (StepRows(term, own, x.entries, take=x.take) for own, x in zip(groups, recipes))
    neutral = jnp.asarray(NEUTRAL[op], term.results[0].dtype)
    terms = (jnp.where(own.opens, x, neutral) for own, ((x,), _) in zip(groups, run_all(ops)))
    return [getattr(lax, op)(x, (0,)) for x in terms]


def over_owners(op: str, term: RowFunction, shares: Sequence[Shares]) -> list[jax.Array]:
    """A row's term needs all its entries, so this takes an exchange of its own."""
    division, reduce = shares[0].division, getattr(lax, op)

    def visit(term: RowFunction, _: None, so_far: jax.Array, arrivals: list[Arrival]) -> Tree:
        new = _over_entries(op, term, [from_arrival(x, shares[0].take) for x in arrivals])
        return reduce(jnp.stack([so_far, jnp.stack(new).reshape(so_far.shape)]), (0,)), []

    shape = *[1] * division.axis, division.owners, len(shares)
    start = division.as_table(jnp.full(shape, NEUTRAL[op], term.results[0].dtype))
    by_owner = replicate(exchange(visit, shares, term, None, start)[0])
    return [*reduce(by_owner, range(len(shape) - 1))]
