"""A run's optimizer state as deferred arrays, which cost their tables only if they are read."""

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._engine.costs import LARGE
from optim_rules._jit.deferred import DeferredArray
from optim_rules._jit.versions import Version
from optim_rules._state import Run
from optim_rules._trainer.ledger import Ledger, leaves_of, with_leaves
from optim_rules._trainer.optimizer import dense_state
from optim_rules._tree.paths import Tree


def deferred_state(run: Run, ledger: Ledger) -> Tree:
    """A copy of a run's optimizer state, whose slots catch up only if they are read."""
    versions = [Version(jax.tree.map(_copied, x), steps_left=0) for x in ledger.unpack(run)]
    leaves = [*map(jnp.asarray, leaves_of(run))]
    for i in range(len(jax.tree.leaves(run.stored)), len(leaves)):
        if i in ledger.held:
            held = ledger.held[i]
            leaves[i] = DeferredArray(versions[held.lagging], held, jax.typeof(leaves[i]))
        else:
            leaves[i] = _copied(leaves[i])
    return dense_state(with_leaves(run, leaves).state)


def _copied(x: jax.Array) -> jax.Array:
    """A copy, which on one CPU device is made only if it is alive when `x` is next donated.

    It shares the memory of a NumPy view, and XLA does not write memory that has such a view.
    """
    if x.size < LARGE or [device.platform for device in x.devices()] != ["cpu"]:
        return jnp.copy(x)
    return jax.device_put(np.asarray(x), x.sharding if x.committed else None, may_alias=True)
