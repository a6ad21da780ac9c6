"""The optimizer state. Its tree is a file format: see docs/architecture.md before changing it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_rules._jax import never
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


class NotedKey(str):
    """A dict's key with a note, which changes neither the tree's structure nor what is saved."""

    note: object

    def __new__(cls, name: str, note: object = None) -> "NotedKey":
        key = super().__new__(cls, name)
        key.note = note
        return key

    def __reduce__(self) -> Any:
        return str, (str(self),)


class ExactState(NamedTuple):
    """The state of `sparse.exact` around one of our rules that needs no history.

    Attributes:
        stamps: like the parameters. For a table, the number of steps that each row has been
            brought through; None for other leaves.
    """

    inner: RuleState
    stamps: Tree

    @property
    def now(self) -> jax.Array:
        return jax.tree.leaves(self.inner.count)[0]

    @property
    def history(self) -> None:
        return None


class ClockedState(NamedTuple):
    """The state of `sparse.exact` around anything else.

    Attributes:
        stamps: as in `ExactState`.
        clock: `{"now": the number of steps made}`.
        history: like the parameters. For a table whose steps are replayed, a ring with a row of
            scalars for each recent step; None for other leaves.
    """

    inner: Tree
    stamps: Tree
    clock: dict[str, jax.Array]
    history: Tree

    @property
    def now(self) -> jax.Array:
        return jax.tree.leaves(self.clock)[0]


class AveragedState(NamedTuple):
    """The state of a `Trainer`'s transformation, with the moving average of the parameters."""

    inner: Tree
    average: Tree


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


OurState = RuleState | ExactState | ClockedState
AnyExactState = ExactState | ClockedState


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
