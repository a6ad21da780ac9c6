"""Running a stock Optax optimizer on the listed rows only."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import optax

from optim_rules._compat import varying_axes
from optim_rules._engine.stepper import Stepper, TableStep, Update
from optim_rules._engine.traced import Call, NotByRow, Traced
from optim_rules._rows.row_sparse import RowSparse, listing_of, recipe_of, relisted
from optim_rules._tree.paths import Tree, check_shape, flatten, leaves_like, shape_of

_DEFERS = "it holds gradients back for a later step, which may not list the same rows"


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an elementwise Optax transformation on the listed rows of each sparse leaf.

    Other rows keep their parameters and slots. Dense leaves, and the state, are those of `tx`.
    A transformation that is not elementwise raises when it first meets a sparse leaf.

    Examples:
        >>> tx, table = lazy(optax.lion(0.5, weight_decay=0.0)), jnp.zeros(3)
        >>> g = RowSparse.from_rows([2], [7.0], 3)
        >>> tx.update(g, tx.init(table), table)[0].todense().tolist()
        [0.0, 0.0, -0.5]
    """
    if isinstance(tx, optax.MultiSteps):
        raise _refusal(_DEFERS)
    inner = optax.with_extra_args_support(tx)
    return optax.GradientTransformationExtraArgs(inner.init, LazyUpdate(inner))


@dataclasses.dataclass(frozen=True, eq=False)
class LazyUpdate(Update):
    tx: optax.GradientTransformationExtraArgs
    # The kinds of call that have passed the slow checks.
    _checked: set[Any] = dataclasses.field(default_factory=set)

    def run(
        self, gradients: Tree, state: Tree, params: Tree, extra: Mapping[str, Any], stepper: Stepper
    ) -> tuple[Tree, Tree]:
        if not any(isinstance(g, RowSparse) for g in flatten(gradients)[1]):
            return self.tx.update(gradients, state, params, **extra)
        traced = self.checked_trace(gradients, state, params, extra).keeping_derivatives()
        return self.step(traced, flatten(gradients)[0], stepper)

    def checked_trace(
        self, gradients: Tree, state: Tree, params: Tree, extra: Mapping[str, Any]
    ) -> Traced:
        """Refuses what would be wrong if absent rows stood still."""
        paths, leaves, _ = flatten(gradients)
        tables = {i: g for i, g in enumerate(leaves) if isinstance(g, RowSparse)}
        listed = {i: g.values.shape[0] for i, g in tables.items()}
        kind = *paths, *listed.items(), *map(shape_of, leaves)
        try:
            if any(map(_defers, jax.tree.leaves(state, _defers))):
                raise NotByRow(_DEFERS)
            traced = self.trace(gradients, state, params, extra)
            if kind not in self._checked:
                traced.check_lengths({i: g.shape[0] for i, g in tables.items()}, listed)
                self._checked.add(kind)
        except NotByRow as reason:
            raise _refusal(str(reason)) from None
        return traced

    def trace(self, gradients: Tree, state: Tree, params: Tree, extra: Mapping[str, Any]) -> Traced:
        paths, leaves, structure = flatten(gradients)
        tables = {
            i: varying_axes(g.values) for i, g in enumerate(leaves) if isinstance(g, RowSparse)
        }
        if params is not None:
            params = leaves_like(gradients, "the gradients", params, "the parameters")
            for i in tables:
                check_shape(paths[i], "gradient", leaves[i], "parameter", shape_of(params[i]))
        call = Call(self.tx, structure, leaves, params, state, extra, tables)
        traced = Traced(call, call.find_slots(paths))
        traced.check_by_row()
        traced.compute_totals()
        return traced

    def step(self, traced: Traced, paths: list[str], stepper: Stepper) -> tuple[Tree, Tree]:
        call, stored, stepped = traced.call, flatten(traced.call.state)[1], {}
        for i in call.tables:
            g = call.gradients[i] if traced.is_elementwise(i) else relisted(call.gradients[i], 1)
            slots, param = (
                [stored[k] for k in traced.slots[i]],
                call.params[i] if call.params else None,
            )
            function = traced.row_function(i, listing_of(g).axes)
            stepped[i] = stepper.table(
                TableStep(paths[i], function, g, recipe_of(g), param, slots, True)
            )
        return traced.finish(stepped)


def _defers(state: Any) -> bool:
    return isinstance(state, optax.MultiStepsState | optax.ApplyEvery)


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"sparse.lazy cannot run this transformation on the listed rows only: {reason}. Accumulate "
        "with sparse.accumulate or the Trainer's microbatches, or give the tables another "
        "rule with optax.partition."
    )
