"""The checks that a `Trainer` makes outside `jit`, which sees neither values nor a state's tag."""

import collections
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax

from optim_rules._state import AnyExactState, AveragedState, Run
from optim_rules._step.ledger import is_flushed, stamps_of, tag_of
from optim_rules._trainer import batches
from optim_rules._trainer.donation import check_usable
from optim_rules._trainer.optimizer import HELD_BACK, dense_state
from optim_rules._trainer.programs import Programs
from optim_rules._trainer.starting import run_of, with_averaged_steps
from optim_rules._tree.nodes import instances
from optim_rules._tree.paths import Tree, by_path

_CHANGE_CHAINS = (
    "To change chains, call `run = old_trainer.flush(run)` if only constants differ, and else "
    "`run = trainer.init(old_trainer.params(run), opt_state=old_trainer.opt_state(run))`, without "
    "opt_state if the slots differ."
)


class Guard:
    def __init__(self, programs: Programs) -> None:
        self._programs, self._offsets = programs, jax.jit(programs.offsets)
        self._loss = jax.jit(programs.loss_jaxpr)
        self._has_warned = False
        self._functions: dict[Any, set[Hashable]] = collections.defaultdict(set)

    def checked(self, run: Run, *, averaged: bool = False) -> Run:
        """The run. If another chain has flushed it, it gets the stamps and rings of this one."""
        state = check_usable(run).state
        if averaged and not isinstance(dense_state(state), AveragedState):
            raise ValueError("There is no moving average: build the Trainer with average=0.999.")
        if not isinstance(state, AnyExactState):
            if self._programs.chains.exact or self._programs.chains.average is not None:
                raise ValueError(
                    f"This run is from a lazy Trainer, and this one is not. {_CHANGE_CHAINS}"
                )
            return run
        tag = tag_of(state)
        is_own, owes = tag and self._programs.chains.has(tag.owner()), tag and tag.owed is not None
        if is_own and owes:
            return run
        chain = self._programs.chain(run)
        if not is_own:
            expected = jax.eval_shape(chain.dense.init, run.stored)
            if lone := sorted(by_path(expected).keys() ^ by_path(state.inner).keys()):
                raise ValueError(
                    f"This run is from a chain with other slots, such as {lone[0]!r}. "
                    f"{_CHANGE_CHAINS}"
                )
        if tag is None and instances(AveragedState, state) and instances(HELD_BACK, state):
            run = with_averaged_steps(chain, run)
        if owes:
            if chain.update.owes_another(run.stored, state):
                raise ValueError(
                    "This run's absent rows still owe steps to a Trainer with another chain, and "
                    f"here they would be made with this one's. {_CHANGE_CHAINS}"
                )
        elif isinstance(state.now, jax.core.Tracer):
            pass  # Inside the user's own jit, a fresh run looks like a restored one.
        elif not is_flushed(state):
            # Traced weights beside a known clock were just stepped, as at a rate under `vmap`.
            if not instances(jax.core.Tracer, run.stored):
                self._warn_of_restored_run()
        elif not is_own:
            named = self._programs.named(run.stored)
            return run_of(
                chain, *run[:2], state.inner, stamps_of(state) if named is None else named
            )
        return run

    def check_batch(self, run: Run, batch: Tree) -> None:
        batches.check_integers(batch, lambda: self._loss.eval_shape(run, batch).value)
        if (count := self._programs.objective.microbatches) > 1:
            for i in self._offsets.eval_shape(run, batch).value:
                batches.check_offsets(jax.tree.leaves(batch)[i], count)

    def note_function(self, function: Callable[..., Any]) -> None:
        """Warns when the third function is made from one piece of code."""
        inner: Any = getattr(function, "func", function)  # That of a functools.partial.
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

    def _warn_of_restored_run(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "This run was not flushed before it was saved, so its absent rows may owe steps. "
                "They come out right only if the chain, its schedules, the tables and the release "
                "of Optax are as they were. Use trainer.save, or trainer.flush before you save a "
                "run.",
                stacklevel=4,
            )
