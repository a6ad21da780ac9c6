"""One safe way to train: a thin layer over the functions, which owns jit, donation and catch-up."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optim_rules._grad.gradients import Read, at_current_rows, value_and_grad
from optim_rules._grad.transport import accumulate_with_state
from optim_rules._plan.call import Call
from optim_rules._state import Run
from optim_rules._step.apply import apply_gradients
from optim_rules._trainer import editing, explaining
from optim_rules._trainer.optimizer import for_tables
from optim_rules._trainer.run import check_usable, merge, own_buffers, split
from optim_rules._tree.paths import LeafPath, Static, Tree, by_path
from optim_rules._tree.selection import Tables, select


class Trainer:
    """Trains embedding tables at the cost of the rows read, to dense training's result.

    A run is a tree of arrays, to be saved whole. Its rows may be stale, so read parameters through
    `params` or `apply`. `step` and `set_rows` reuse the memory of the run that they are given.

    Args:
        loss_fn: `(params, batch)` to a scalar, or to `(loss, aux)` if `has_aux`. The parameters are
            a tree, an Equinox module, or an NNX module, whose other state is carried along.
        tx: the transformation that dense training would use, with all its clipping and schedules.
        tables: as in `value_and_grad`.
        exact: False is lazy: absent rows neither decay nor move.
        has_aux: `step` returns `(loss, aux)` in place of the loss.
        average: the decay of a moving average of the parameters, such as 0.999.
        microbatches: splits each batch along its first axis, and averages the parts' losses and
            gradients. `aux` then has one entry for each part.

    Examples:
        >>> loss_fn = lambda params, row: params["t"][row]
        >>> trainer = Trainer(loss_fn, optax.sgd(1.0, momentum=0.5), tables="t")
        >>> run = trainer.init({"t": jnp.zeros(2)})
        >>> for row in (0, 1):
        ...     run, loss = trainer.step(run, row)
        >>> trainer.params(run)["t"].tolist()
        [-1.5, -1.0]
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        tx: optax.GradientTransformation,
        tables: Tables,
        *,
        exact: bool = True,
        has_aux: bool = False,
        average: float | None = None,
        microbatches: int = 1,
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of (params, batch), got {loss_fn!r}.")
        if not isinstance(microbatches, int) or microbatches < 1:
            raise ValueError(f"microbatches must be a positive integer, got {microbatches!r}.")
        self._loss_fn, self._tables, self._has_aux = loss_fn, tables, has_aux
        self._exact, self._averages, self._microbatches = exact, average is not None, microbatches
        self._update, self._dense_init = for_tables(tx, tables, exact=exact, average=average)
        self._step = jax.jit(self._train, donate_argnums=0)
        self._apply = jax.jit(self._evaluate, static_argnums=0)
        self._params = jax.jit(self._current, static_argnums=1)

    def init(self, params: Tree) -> Run:
        """Starts a run from a copy of `params`."""
        weights, rest = jax.tree.map(jnp.array, split(params, warn=True))
        select(self._tables, by_path(weights))
        return own_buffers(Run(weights, rest, self._update.init(weights)))

    def step(self, run: Run, batch: Tree, **extra_args: Any) -> tuple[Run, Any]:
        """The next run and the loss. `tx.update` gets `extra_args`, and the loss as `value`."""
        return self._step(self._checked(run), batch, extra_args)

    def apply(self, function: Callable[..., Any], run: Run, batch: Tree) -> Any:
        """`function(params, batch)`, jitted. A table that it only looks up costs the rows read."""
        return self._apply(function, self._checked(run), batch)

    def params(self, run: Run, *, averaged: bool = False) -> Tree:
        """A copy of the up-to-date parameters, or of their moving average. It costs the tables."""
        if averaged and not self._averages:
            raise ValueError("There is no moving average: build the Trainer with average=0.999.")
        return merge(*self._params(self._checked(run), averaged))

    def set_rows(self, run: Run, table: str, ids: ArrayLike, rows: ArrayLike) -> Run:
        """Replaces distinct rows of a table. They start afresh, owing nothing for earlier steps."""
        path = self._path(self._checked(run), table)
        return editing.set_rows(self._dense_init, run, path, ids, rows)

    def grow(self, run: Run, table: str, rows: ArrayLike) -> Run:
        """Appends fresh rows to a table. It costs the tables, and the step is compiled anew."""
        path = self._path(self._checked(run), table)
        return editing.grow(self._dense_init, self._update.init, self._flushed(run), path, rows)

    def explain(self, run: Run, batch: Tree, **extra_args: Any) -> str:
        """A line for each table: how its rows are stepped, and what in a step costs the table."""

        def planned(run: Run, batch: Tree) -> Static:
            _, loss, _, grads = self._gradient(run, batch)
            call = Call(grads, run.state, run.stored, {"value": loss} | extra_args)
            listed = {path: len(by_path(grads)[path].values) for path in call.tables}
            return Static((self._update.plan(call), listed))

        plan, listed = jax.eval_shape(planned, self._checked(run), batch).value
        tables = {path: (by_path(run.stored)[path], count) for path, count in listed.items()}
        compiled = self._step.lower(run, batch, extra_args).compile()
        lagging = self._update.lagging(run.stored, run.state)
        return explaining.describe(plan, lagging, tables, compiled, exact=self._exact)

    def _checked(self, run: Run) -> Run:
        """This is outside jit, whose cache does not look at a state's tag."""
        if self._update.owes_another(check_usable(run).stored, run.state):
            raise ValueError(
                "This run's absent rows still owe steps to a Trainer with another chain, and here "
                "they would be made with this one's. To change chains, start a new run: "
                "`run = new_trainer.init(old_trainer.params(run))`. To change a rate and keep the "
                "slots, put a schedule or optax.inject_hyperparams in the chain."
            )
        return run

    def _train(self, run: Run, batch: Tree, extra_args: dict[str, Any]) -> tuple[Run, Any]:
        rest, loss, aux, grads = self._gradient(run, batch)
        extra_args = {"value": loss} | extra_args
        tx = self._update.transformation()
        weights, state = apply_gradients(tx, grads, run.state, run.stored, **extra_args)
        return Run(weights, rest, state), (loss, aux) if self._has_aux else loss

    def _gradient(self, run: Run, batch: Tree) -> tuple[Tree, jax.Array, Any, Tree]:
        def share_of_loss(weights: Tree, rest: Tree, batch: Tree) -> tuple[jax.Array, Any]:
            model = merge(weights, rest)
            result = self._loss_fn(model, batch)
            if self._has_aux != isinstance(result, tuple | list):
                raise TypeError("loss_fn must return (loss, aux) if has_aux, and else a scalar.")
            loss, aux = result if self._has_aux else (result, None)
            return loss / self._microbatches, (split(model)[1], aux)

        gradient = value_and_grad(share_of_loss, self._tables, has_aux=True, read=self._read(run))

        def part(rest: Tree, batch: Tree) -> tuple[Tree, Tree, Any]:
            (loss, (rest, aux)), grads = gradient(run.stored, rest, batch)
            return rest, (loss, grads), aux

        if self._microbatches == 1:
            rest, (loss, grads), aux = part(run.rest, batch)
        else:
            parts = jax.tree.map(functools.partial(_in_parts, self._microbatches), batch)
            rest, (loss, grads), aux = accumulate_with_state(part, run.rest, parts)
        return rest, loss, aux, grads

    def _evaluate(self, function: Callable[..., Any], run: Run, batch: Tree) -> Any:
        def on_weights(weights: Tree) -> Any:
            return function(merge(weights, run.rest), batch)

        return at_current_rows(on_weights, run.stored, self._read(run))

    def _current(self, run: Run, averaged: bool) -> tuple[Tree, Tree]:
        run = self._flushed(run)
        weights = run.state.inner.average if averaged else run.stored
        return jax.tree.map(jnp.copy, (optax.tree.cast_like(weights, run.stored), run.rest))

    def _read(self, run: Run) -> Read:
        return lambda params: self._update.lagging(params, run.state)

    def _flushed(self, run: Run) -> Run:
        weights, state = self._update.flush(run.stored, run.state)
        return Run(weights, run.rest, state)

    def _path(self, run: Run, table: str) -> LeafPath:
        tables = select(self._tables, leaves := by_path(run.stored))
        found = [path for path in select(table, leaves) if path in tables]
        if len(found) != 1:
            raise ValueError(f"table must name one of {[*tables]}, but {table!r} names {found}.")
        return found[0]


def _in_parts(count: int, x: jax.Array) -> jax.Array:
    if not x.ndim or len(x) % count:
        raise ValueError(f"A batch's array of shape {x.shape} cannot make {count} microbatches.")
    return x.reshape(count, len(x) // count, *x.shape[1:])
