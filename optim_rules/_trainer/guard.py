"""The checks that a `Trainer` makes outside `jit`, where a run's and a batch's values are known."""

import collections
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax

from optim_rules._state import AveragedState, Run, RunState, refuse_stale
from optim_rules._trainer import batches
from optim_rules._trainer.donation import check_usable
from optim_rules._trainer.optimizer import dense_state
from optim_rules._trainer.programs import Programs
from optim_rules._trainer.starting import run_of
from optim_rules._tree.checks import differences
from optim_rules._tree.paths import Static, Tree, by_path

_CHANGE_CHAINS = (
    "To change chains, call `run = old_trainer.flush(run)` if only constants differ, and else "
    "`run = trainer.init(old_trainer.params(run), opt_state=old_trainer.opt_state(run))`, without "
    "opt_state if the slots differ."
)


class Guard:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._offsets = jax.jit(programs.offsets)
        self._fit = jax.jit(self._fits)
        self._loss = jax.jit(programs.loss_jaxpr)
        self._functions: dict[object, set[Hashable]] = collections.defaultdict(set)

    def checked(self, run: Run, *, averaged: bool = False) -> Run:
        """The run. If another chain has flushed it, it gets the stamps and rings of this one."""
        state = check_usable(run).state
        refuse_stale(state)
        if averaged and not isinstance(dense_state(state), AveragedState):
            raise ValueError("There is no moving average: build the Trainer with average=0.999.")
        if not isinstance(state, RunState):
            if self._programs.chains.exact or self._programs.chains.average is not None:
                raise ValueError(
                    f"This run is from a lazy Trainer, and this one is not. {_CHANGE_CHAINS}"
                )
            return run
        own = self._fit.eval_shape(run).value
        fingerprint = state.fingerprint_else_upgrade
        if isinstance(fingerprint, jax.core.Tracer):
            if own is not None:
                return run  # The jitted functions give NaN if it owes steps to another chain.
        elif own is not None and jax.device_get(fingerprint) in (0, own):
            return run
        elif jax.device_get(fingerprint) == 0:
            named = self._programs.finder.named(run.stored)
            tables = by_path(state.stamps) if named is None else named
            return run_of(self._programs, Run(run.stored, run.rest, state.inner), tables)
        raise ValueError(
            "This run's absent rows still owe steps to a Trainer with another chain or other "
            f"tables, and here they would be made with this one's. {_CHANGE_CHAINS} If only the "
            "release of JAX or Optax has changed, see trainer.upgrade."
        )

    def _fits(self, run: Run) -> Static:
        """This chain's fingerprint, or None if it keeps other stamps or clocks than the run has."""
        chain = self._programs.chain(run)
        expected = jax.eval_shape(chain.init, run.stored)
        problems = differences(by_path(expected), by_path(run.state.inner))
        if problems:
            raise ValueError(
                f"This run is from a chain with other slots: {problems}. {_CHANGE_CHAINS}"
            )
        ledger = self._programs.ledger(run)
        fresh = jax.eval_shape(ledger.fresh, run.stored, run.state.inner)
        named = self._programs.finder.named(run.stored) or ()
        lacks = any(
            len(by_path(run.stored)[path]) > 1 and path not in ledger.tables for path in named
        )
        fits = (
            chain.has_stamps and not lacks and not differences(by_path(fresh), by_path(run.state))
        )
        return Static(ledger.fingerprint if fits else None)

    def check_batch(self, run: Run, batch: Tree) -> None:
        batches.check_integers(batch, lambda: self._loss.eval_shape(run, batch).value)
        count = self._programs.objective.microbatches
        if count > 1:
            for i in self._offsets.eval_shape(run, batch).value:
                batches.check_offsets(jax.tree.leaves(batch)[i], count)

    def note_function(self, function: Callable[..., Any]) -> None:
        """Warns when the third function is made from one piece of code."""
        inner = getattr(function, "func", function)  # That of a functools.partial.
        seen = self._functions[getattr(inner, "__code__", None) or type(inner)]
        if len(seen) < 3:
            seen.add(function)
            if len(seen) == 3:
                warnings.warn(
                    "apply is given a new function at each call, as a lambda in a loop is, and so "
                    "it compiles each time. Define the function once, and pass what changes in the "
                    "batch.",
                    stacklevel=3,
                )
