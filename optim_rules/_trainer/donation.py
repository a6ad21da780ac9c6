"""Handing a run's memory to a jitted function, without losing the run to an interrupt."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax

from optim_rules._interrupts import uninterrupted
from optim_rules._jax import Jitting, PyTreeDef
from optim_rules._state import Run
from optim_rules._tree.paths import Tree


class Donor:
    """Jits functions that reuse a run's memory and return `(run, other)`, and keeps the last run.

    Python runs a signal's handler at its first chance after a long call, which is before the result
    has been stored. So the jitted function returns plain containers, which JAX builds without
    running any Python, and they go from there into a list in one call of C.
    """

    def __init__(self) -> None:
        self._results: list[dict[_Structure, list[jax.Array]]] = []
        self._last: Run | None = None

    @property
    def last(self) -> Run | None:
        if self._results:
            self._collect()
        return self._last

    def jit(self, function: Callable[..., tuple[Run, Tree]], **options: Any) -> "_Jitted":
        """The run is the first argument."""

        def flat(*args: object) -> dict[_Structure, list[jax.Array]]:
            leaves, structure = jax.tree.flatten(function(*args))
            return {_Structure(structure): leaves}

        flat.__name__ = function.__name__
        return _Jitted(jax.jit(flat, donate_argnums=0, **options))

    def call(self, jitted: "_Jitted", *args: object) -> tuple[Run, Tree]:
        results = itertools.starmap(jitted.function, [args])
        if jitted.runs_python:
            with uninterrupted():
                jitted.runs_python = bool(jitted.function.trace(*args).jaxpr.effects)
                self._results.extend(results)
        else:
            self._results.extend(results)
        return self._collect()

    def kept(self, run: Run, leaves: list[jax.Array] | None = None) -> Run:
        """Makes a run the last, unless it is traced. Its `leaves` spare a walk through it."""
        if not isinstance((leaves or jax.tree.leaves(run))[0], jax.core.Tracer):
            self._last = run
        return run

    def _collect(self) -> tuple[Run, Tree]:
        ((structure, leaves),) = self._results[-1].items()
        run, other = structure.value.unflatten(leaves)
        self.kept(run, leaves)
        self._results.clear()
        return run, other


class _Structure:
    """A result's tree. As a dict's key it is hashed by identity, which runs no Python either."""

    def __init__(self, value: PyTreeDef) -> None:
        self.value = value


@dataclasses.dataclass
class _Jitted:
    """A jitted function, and whether a call of it must hold interrupts back.

    JAX itself runs Python after a first call, and after one that prints or calls back.
    """

    function: Jitting
    runs_python: bool = True


def check_usable(run: object) -> Run:
    if not isinstance(run, Run):
        raise TypeError(
            f"Expected a run from trainer.init or trainer.step, got {type(run).__name__}. step "
            "returns (run, loss). To restore a run's own tree, give init's result as the target."
        )
    for x in jax.tree.leaves(run.stored)[:1]:
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted():
            raise RuntimeError(
                "This run was donated to step, set_rows, flush or save, which reuse its memory. Go "
                "on with the run that they returned: `run, loss = trainer.step(run, batch)`. After "
                "an interrupt, that is `trainer.last_run`. To keep an old run, copy it first, with "
                "jax.tree.map(jnp.copy, run)."
            )
    return run
