"""A run's optimizer state as deferred arrays, which cost their tables only if they are read."""

import jax
import jax.numpy as jnp

from optim_rules._catch_up.choice import Table
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.costs import LARGE
from optim_rules._jit.deferred import DeferredArray
from optim_rules._jit.versions import Version
from optim_rules._state import Run
from optim_rules._trainer.donation import lent
from optim_rules._trainer.ledger import Ledger, leaves_of, with_leaves
from optim_rules._trainer.optimizer import dense_state
from optim_rules._tree.paths import Tree


def deferred_state(run: Run, ledger: Ledger) -> Tree:
    """A run's optimizer state, whose large arrays share the run's buffers until they are read.

    Any that are still alive when a run's memory is next reused get their copies then.
    """

    def version_of(lagging: Lagging) -> Version:
        clock = jax.tree.map(jnp.copy, lagging.with_tables([]))
        version = Version(clock.with_tables(lagging.tables), steps_left=0)
        lent.add(version)
        return version

    versions = [*map(version_of, ledger.unpack(run))]
    leaves = [*map(jnp.asarray, leaves_of(run))]
    for i in range(len(jax.tree.leaves(run.stored)), len(leaves)):
        x = leaves[i]
        if i in ledger.held:
            _, lagging, table, member = ledger.held[i]
            leaves[i] = DeferredArray(versions[lagging], table, member, jax.typeof(x))
        elif x.size >= LARGE:
            leaves[i] = DeferredArray(version_of(Lagging([Table([x])], 1)), 0, 0, jax.typeof(x))
        else:
            leaves[i] = jnp.copy(x)
    return dense_state(with_leaves(run, leaves).state)
