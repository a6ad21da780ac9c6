"""One safe way to train: it owns jit, donation, the catch-up of absent rows, and saving."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optim_rules._jax import is_tracing
from optim_rules._raw_ids.id_map import IdMap
from optim_rules._raw_ids.serving import Delta, Sent, changes_of
from optim_rules._state import Run, Stateful
from optim_rules._step.resetting import path_of
from optim_rules._trainer import batches, editing, report, starting
from optim_rules._trainer.chains import Chains
from optim_rules._trainer.compiled import Layouts
from optim_rules._trainer.contents import contents
from optim_rules._trainer.donation import Donor, check_usable
from optim_rules._trainer.finding import Finder
from optim_rules._trainer.guard import Guard
from optim_rules._trainer.lending import deferred_state
from optim_rules._trainer.objective import Objective
from optim_rules._trainer.optimizer import dense_state, own_state
from optim_rules._trainer.programs import Programs
from optim_rules._trainer.run import merge
from optim_rules._trainer.store import Folder, Store
from optim_rules._trainer.upgrading import upgraded_run
from optim_rules._tree.paths import LeafPath, Static, Tree, by_path
from optim_rules._tree.selection import Tables

_CALLS_BETWEEN_LOOKS = 2**16  # Reading a run's counts waits for its step.


class Trainer:
    """Takes the place of a dense loop: the same loss and chain give the same numbers, sooner.

    A table is a leaf that the loss reads only by row. A step costs the rows that it reads, or is
    a dense one where that is faster. Read a run through the Trainer only, since its absent rows are
    stale. `step`, `set_rows`, `flush` and `save` reuse the memory of the run that they are given.

    Args:
        loss_fn: `(params, batch)` to a scalar, or to `(loss, aux)` if `has_aux`. The parameters are
            a tree, an Equinox module, or an NNX module, whose other state is carried along.
        tx: the transformation that dense training would use, with all its clipping and schedules.
        tables: None finds them. Otherwise it names them as in `value_and_grad`, and one that cannot
            be trained by row raises.
        exact: False is lazy: absent rows neither decay nor move.
        has_aux: `step` returns `(loss, aux)` in place of the loss.
        has_state: `loss_fn` is from `(params, model_state, batch)` to `(loss, model_state)`, or to
            `(loss, (model_state, aux))` if `has_aux`.
        average: the decay of a moving average of the parameters, such as 0.999.
        microbatches: splits each batch along its first axis, and averages the parts' losses and
            gradients. `aux` then has one entry for each part.
        rounding: "stochastic" lets 16-bit parameters follow float32 training on average. The loss
            and `tx` get them as float32, and new values are rounded up or down at random.

    Examples:
        >>> loss_fn = lambda params, row: params["t"][row]
        >>> trainer = Trainer(loss_fn, optax.sgd(1.0, momentum=0.5))
        >>> run = trainer.init({"t": jnp.zeros(2)}, batch=0)
        >>> for row in (0, 1):
        ...     run, loss = trainer.step(run, row)
        >>> trainer.params(run)["t"].tolist()
        [-1.5, -1.0]
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        tx: optax.GradientTransformation,
        tables: Tables | None = None,
        *,
        exact: bool = True,
        has_aux: bool = False,
        has_state: bool = False,
        average: float | None = None,
        microbatches: int = 1,
        rounding: str = "nearest",
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of (params, batch), got {loss_fn!r}.")
        if not isinstance(microbatches, int) or microbatches < 1:
            raise ValueError(f"microbatches must be a positive integer, got {microbatches!r}.")
        objective = Objective(loss_fn, has_aux, has_state, microbatches, rounding == "stochastic")
        self._programs = Programs(objective, Chains(tx, exact, average, rounding), Finder(tables))
        self._donor = Donor()
        self._guard = Guard(self._programs)
        self._layouts = Layouts(self._programs, self._donor)
        self._calls = itertools.count()

    @property
    def last_run(self) -> Run | None:
        """The run that `step`, `set_rows`, `flush` or `save` last made, even if it was interrupted.

        It is None before the first such call, and ignores those inside a `jit` of your own.
        """
        return self._donor.last

    def init(
        self,
        params: Tree,
        *,
        batch: Tree = None,
        opt_state: Tree = None,
        model_state: Tree = None,
        average: Tree = None,
    ) -> Run:
        """Starts a run from copies of its arguments.

        Args:
            params: the parameters or the module.
            batch: an example, or its `jax.ShapeDtypeStruct`s. It is needed to find the tables.
            opt_state: a state of `tx` to go on from: a dense loop's, an `nnx.Optimizer`'s, or one
                from `opt_state` or `import_slots`.
            model_state: the first, if `has_state`.
            average: the moving average so far, like `params`. It is needed beside `opt_state`, if
                the Trainer keeps one.
        """
        run = starting.init(self._programs, params, batch, opt_state, model_state, average)
        return self._seen(run)

    def step(self, run: Run, batch: Tree, **extra_args: Any) -> tuple[Run, Any]:
        """The next run and the loss. `tx.update` gets `extra_args`, and the loss as `value`."""
        run = self._checked(run)
        self._guard.check_batch(run, batch)
        if next(self._calls) % _CALLS_BETWEEN_LOOKS == 0:
            self._seen(run)
        step = self._layouts.of(run).step
        run, (result, changed) = self._donor.call(step, run, batch, extra_args)
        batches.assign(batch, changed)
        return run, result

    def apply(
        self, function: Callable[..., Any], run: Run, batch: Tree, *, averaged: bool = False
    ) -> Any:
        """Calls a function with the arguments of `loss_fn`, jitted, at the cost of the rows read.

        It sees the moving average if `averaged`. What it does to the model's state is dropped.
        """
        run = self._checked(run, averaged)
        self._guard.note_function(function)
        apply = self._layouts.of(run).apply
        batches.check_integers(batch, lambda: apply.trace(function, averaged, run, batch).jaxpr)
        result, changed = apply(function, averaged, run, batch)
        batches.assign(batch, changed)
        return result

    def params(self, run: Run, *, averaged: bool = False) -> Tree:
        """A copy of the up-to-date parameters, or of their moving average. It costs the tables."""
        run = self._checked(run, averaged)
        return merge(*self._layouts.of(run).params(averaged, run))

    def opt_state(self, run: Run) -> Tree:
        """A copy of the state of `tx`, as a dense loop would hold it now.

        On one CPU device, a slot costs its table only if it is read, or is alive at the next step.
        """
        run = self._checked(run)
        if is_tracing():
            state = self._layouts.of(run).opt_state(run)
        else:
            state = deferred_state(run, self._programs.ledger(run))
        return self._programs.chains.as_given(own_state(state), run.stored, run.rest)

    def model_state(self, run: Run) -> Tree:
        """A copy of the state that the loss last returned."""
        if not isinstance(rest := check_usable(run).rest, Stateful):
            raise ValueError(
                "There is no model_state without has_state=True. A module's is in params."
            )
        return jax.tree.map(jnp.copy, rest.model_state)

    def flush(self, run: Run) -> Run:
        """Brings every row up to date, in place. The run then owes nothing to this chain."""
        run = self._checked(run)
        return self._donor.call(self._layouts.of(run).flush, run)[0]

    def save(self, folder: Folder, run: Run) -> Run:
        """Flushes the run, writes what a dense loop would hold with Orbax, and returns the run.

        `folder` is a path or a URL. Each save writes a numbered subfolder, and removes the one
        before once that is whole.
        """
        store = Store(folder)
        run = self._checked(run)
        store.check_writable(contents(run.stored, run.rest, dense_state(run.state)))
        run = self.flush(run)
        store.write(contents(run.stored, run.rest, dense_state(run.state)))
        return run

    def restore(
        self, folder: Folder, params: Tree, *, batch: Tree = None, model_state: Tree = None
    ) -> Run:
        """The run that `save` wrote, under this Trainer's chain and tables.

        Args:
            folder: as given to `save`.
            params: gives the shapes and shardings, and may hold `jax.ShapeDtypeStruct`s.
            batch: as in `init`.
            model_state: gives the shapes, if `has_state`.
        """
        restore = functools.partial(starting.restore, self._programs, params, batch, model_state)
        return self._seen(Store(folder).with_newest(restore))

    def upgrade(
        self, saved: Tree, params: Tree, *, batch: Tree = None, model_state: Tree = None
    ) -> Run:
        """The run that an earlier release saved as its own tree, under the same chain.

        Such a file cannot show whether the chain's constants are the same, nor under `average=`
        whether the mode is. One of this release can, by its `state.fingerprint_else_upgrade`. That
        may also change with the release of JAX or Optax; to open the run all the same, set it to
        None first.

        Args:
            saved: a pickle's objects, or the plain tree that Orbax or
                `flax.serialization.msgpack_restore` gives with no target.
            params: gives the containers and the shardings.
            batch: as in `init`. Without it, the tables are those of the saved run.
            model_state: gives the containers, if `has_state`.
        """
        run = upgraded_run(self._programs, saved, params, batch, model_state)
        return self._seen(self._guard.checked(run))

    def set_rows(self, run: Run, table: str, ids: ArrayLike, rows: ArrayLike) -> Run:
        """Replaces distinct rows of a table. They start afresh, owing nothing for earlier steps."""
        run = self._checked(run)
        path = self._path(run, table)
        for part in editing.chunks(by_path(run.stored)[path], ids, rows):
            run, _ = self._donor.call(self._layouts.of(run).set_rows, run, path, *part)
        return run

    def grow(self, run: Run, table: str, rows: ArrayLike) -> Run:
        """Appends fresh rows to a table. It costs the tables, and the step is compiled anew."""
        run = self._checked(run)
        path = self._path(run, table)
        flushed = jax.tree.map(jnp.copy, self._layouts.of(run).flushed(run))
        grown = Run(*editing.grow(self._programs.chain(run), path, flushed, rows))
        tables = self._programs.finder.named(grown.stored) or self._programs.ledger(run).tables
        return starting.run_of(self._programs, grown, tables)

    def changes(
        self,
        run: Run,
        table: str,
        sent: Sent | None,
        id_map: IdMap | None = None,
        atol: float = 0.0,
    ) -> tuple[Delta, Sent]:
        """`sparse.changes` for one of a run's tables, without the copy that `params` makes."""
        run = self._checked(run)
        path = self._path(run, table)
        read = functools.partial(self._layouts.of(run).rows, path, run)
        return changes_of(by_path(run.stored)[path], read, sent, id_map, atol)

    def explain(self, run: Run, batch: Tree, **extra_args: Any) -> str:
        """A line for each table and large leaf: how a step on this batch treats it, and why."""
        run = self._checked(run)
        programs = self._layouts.of(run).programs
        lines = jax.eval_shape(
            lambda *x: Static([*report.lines(programs, *x)]), run, batch, extra_args
        )
        return "\n".join(lines.value) or "There is no table, and no large leaf."

    def _checked(self, run: Run, averaged: bool = False) -> Run:
        is_known = run is not None and run is self._donor.last and not averaged
        return check_usable(run) if is_known else self._guard.checked(run, averaged=averaged)

    def _seen(self, run: Run) -> Run:
        self._layouts.of(run)
        self._layouts.look_at_counts(run)
        return run

    def _path(self, run: Run, table: str) -> LeafPath:
        tables = self._programs.finder.named(run.stored) or by_path(run.stored)
        return path_of(table, run.stored, tables)
