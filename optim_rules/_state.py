"""The optimizer state. Its tree is a file format: see docs/architecture.md before changing it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._jax import never
from optim_rules._tree.nodes import instances
from optim_rules._tree.paths import Tree


class RuleState(NamedTuple):
    """The state of every primitive, optimizer and dialect.

    Attributes:
        count: the number of updates made.
        slots: `{rule name: {slot name: tree like the parameters}}`, with one rule name. Names live
            in the state so that it can be exported from inside any wrapper, and is never taken
            for another rule's. A slot is None if the framework has it but it has no effect.
    """

    count: jax.Array  # type: ignore[assignment]
    slots: dict[str, dict[str, Tree]]


class RunState(NamedTuple):
    """The state of a `Trainer` whose absent rows may owe steps.

    Attributes:
        inner: the state of dense training, but for those steps.
        stamps: like the parameters. For a table, the time that each row has reached, or just one
            number if its absent rows never change. None for other leaves.
        clock: `{"now": the time, "spoiled": as in Lagging}`. Each is like the parameters, with a
            value at the first table of each group that needs one.
        history: likewise, a ring with a row of scalars for each recent step.
        fingerprint_else_upgrade: a hash of the idle steps that rows owe, or 0 if they owe none.
            Flax and Orbax print this name when an older file lacks it, so it says what to do.
    """

    inner: Tree
    stamps: Tree
    clock: dict[str, Tree]
    history: Tree
    fingerprint_else_upgrade: jax.Array


class ExactState(NamedTuple):
    """What formats 1 to 3 kept around one of our rules, whose count was the clock."""

    inner: RuleState
    stamps: Tree


class ClockedState(NamedTuple):
    """What formats 2 and 3 kept around anything else, with `{"now": the time}` for a clock."""

    inner: Tree
    stamps: Tree
    clock: dict[str, jax.Array]
    history: Tree


class AveragedState(NamedTuple):
    """The state of a `Trainer`'s transformation, with the moving average of the parameters."""

    inner: Tree
    average: Tree


class RoundedState(NamedTuple):
    """The state of a `Trainer`'s transformation under stochastic rounding.

    Attributes:
        seed: the number of steps made, modulo 2**32.
    """

    inner: Tree
    seed: jax.Array


class Stateful(NamedTuple):
    """A run's `rest` under `has_state`: the model's other leaves, and the state of the loss."""

    rest: Tree
    model_state: Tree


class Run(NamedTuple):
    """All that a `Trainer` needs to go on. Read it through the Trainer only.

    Attributes:
        stored: the trained arrays, whose rows may be stale.
        rest: the model's other leaves and its state, or None.
        state: that of the transformation.
    """

    stored: Tree
    rest: Tree
    state: Tree


def refuse_stale(state: Tree) -> None:
    """Raises if a state is of an earlier format, whose rows may owe steps."""
    if instances(ExactState | ClockedState, state):
        raise TypeError(
            "This state is from an earlier release, and its rows may owe steps. Open a run with "
            "`run = trainer.upgrade(saved, params)`, and a state of sparse.exact with "
            "`params, state = sparse.upgrade(tx, params, state)`."
        )


def filled(param: Any, value: Any, dtype: Any, *, axes: int | None = None) -> jax.Array:
    """A new array shaped and sharded like `param`, or like its first `axes` axes."""
    if axes and jnp.ndim(param) > axes:
        if isinstance(param, jax.ShapeDtypeStruct):
            return jnp.full(param.shape[:axes], value, dtype)
        param = jnp.any(param, axis=tuple(range(axes, param.ndim)))
    new = jnp.full_like(param, value, dtype)
    if isinstance(param, jax.core.Tracer):
        # Under jit, an Auto mesh shards a result like `param` only if it depends on `param`.
        return jnp.where(never(param), jnp.zeros_like(new), new)
    return new
