"""A `Trainer`'s jitted functions, for each way in which its runs lie on their devices."""

import dataclasses
from collections.abc import Hashable, Mapping

import jax
import numpy as np

from optim_rules._backends.division import Division
from optim_rules._state import Run
from optim_rules._trainer.donation import Donor
from optim_rules._trainer.programs import Programs
from optim_rules._tree.paths import LeafPath, Leaves, by_path

_NEAR_CEILING = 2**31 - 2**24
Divisions = Mapping[LeafPath, Division]


def divisions_of(leaves: Leaves) -> Divisions:
    found = {path: Division.of(x) for path, x in leaves.items()}
    return {path: division for path, division in found.items() if division}


class Compiled:
    """A Trainer's programs under `jax.jit`.

    `step`, `flush` and `set_rows` reuse the run's memory, and are called through the donor.
    """

    def __init__(self, programs: Programs, donor: Donor) -> None:
        self.programs = programs
        self.step = donor.jit(programs.step)
        self.flush = donor.jit(lambda run: (programs.flushed(run), None))
        self.set_rows = donor.jit(programs.set_rows, static_argnums=1)
        self.apply = jax.jit(programs.evaluate, static_argnums=(0, 1))
        self.rows = jax.jit(programs.rows, static_argnums=0)
        self.params = jax.jit(programs.params, static_argnums=0)
        self.opt_state = jax.jit(programs.opt_state)
        self.flushed = jax.jit(programs.flushed)


class Layouts:
    """Picks the `Compiled` for a run, by how its tables lie on their devices.

    Inside a user's `jit`, an Auto mesh hides shardings, so those last seen outside stand in.

    If they are out of date, the compiler moves the tables, and the results are still right.
    """

    def __init__(self, programs: Programs, donor: Donor) -> None:
        self._programs = programs
        self._donor = donor
        self._by_divisions: dict[Hashable, Compiled] = {}
        self._by_shardings: dict[Hashable, Compiled] = {}
        self._latest = self._for_divisions({})

    def of(self, run: Run) -> Compiled:
        # Looking at every leaf would slow a small step by a twentieth.
        if run is self._donor.last and jax.device_count() == 1:
            return self._for_divisions({})
        leaves, structure = jax.tree.flatten(run.stored)
        if leaves and isinstance(leaves[0], jax.core.Tracer):
            return self._for_divisions(self._under_jit(by_path(run.stored)))
        key = (
            self._programs.finder.revision,
            structure,
            *(getattr(x, "sharding", None) for x in leaves),
        )
        found = self._by_shardings.get(key)
        if found is None:
            found = self._by_shardings[key] = self._for_divisions(divisions_of(by_path(run.stored)))
        self._latest = found
        return found

    def look_at_counts(self, run: Run) -> None:
        """Turns to dense steps in good time before a count reaches its ceiling.

        A count then stands still, and no longer tells at which counts a row missed its steps.
        """
        counts = [x for x in jax.tree.leaves(run.state) if np.ndim(x) == 0 and x.dtype == np.int32]
        known = jax.device_get([x for x in counts if not isinstance(x, jax.core.Tracer)])
        if any(not 0 <= x < _NEAR_CEILING for x in known) and not self._programs.counts_may_stop:
            self._programs = dataclasses.replace(self._programs, counts_may_stop=True)
            self._by_divisions.clear()
            self._by_shardings.clear()

    def _under_jit(self, leaves: Leaves) -> Divisions:
        def may_hold(x: jax.Array, division: Division) -> bool:
            is_hidden = jax.typeof(x).sharding.mesh == division.mesh == division.auto
            return (
                is_hidden
                and x.ndim > division.axis
                and x.shape[division.axis] % division.owners == 0
            )

        seen = self._latest.programs.divisions.items()
        hidden = {k: x for k, x in seen if k in leaves and may_hold(leaves[k], x)}
        return {**hidden, **divisions_of(leaves)}

    def _for_divisions(self, divisions: Divisions) -> Compiled:
        key = self._programs.finder.revision, frozenset(divisions.items())
        if key not in self._by_divisions:
            programs = dataclasses.replace(self._programs, divisions=divisions)
            self._by_divisions[key] = Compiled(programs, self._donor)
        return self._by_divisions[key]
