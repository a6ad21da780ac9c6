"""Running a stock Optax optimizer on the listed rows only."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import optax

from optim_rules._compat import varying_axes
from optim_rules._engine.stepper import Stepper, TableStep, Update
from optim_rules._engine.traced import Call, NotByRow, Traced
from optim_rules._rows.row_sparse import RowSparse, listing_of, recipe_of, relisted
from optim_rules._tree.paths import Tree, check_shape, flatten, leaves_like, shape_of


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
        raise _refusal("it holds gradients back for a later step")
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
        paths, leaves, structure = flatten(gradients)
        tables = {i: g for i, g in enumerate(leaves) if isinstance(g, RowSparse)}
        if not tables:
            return self.tx.update(gradients, state, params, **extra)
        if params is not None:
            params = leaves_like(gradients, "the gradients", params, "the parameters")
            for i, rows in tables.items():
                check_shape(paths[i], "gradient", rows, "parameter", shape_of(params[i]))
        varying = {i: varying_axes(g.values) for i, g in tables.items()}
        try:
            traced = self._trace(
                Call(self.tx, structure, leaves, params, state, extra, varying), paths
            )
        except NotByRow as reason:
            raise _refusal(str(reason)) from None
        stored, stepped = flatten(state)[1], {}
        for i, g in tables.items():
            g = g if traced.is_elementwise(i) else relisted(g, 1)
            slots, param = [stored[k] for k in traced.slots[i]], params and params[i]
            function = traced.row_function(i, listing_of(g).axes)
            step = TableStep(paths[i], function, g, recipe_of(g), param, slots, True)
            stepped[i] = stepper.table(step)
        return traced.finish(stepped)

    def _trace(self, call: Call, paths: list[str]) -> Traced:
        traced = Traced(call, call.find_slots(paths))
        traced.check_by_row()
        whole = {i: call.gradients[i].shape[0] for i in call.tables}
        listed = {i: call.gradients[i].values.shape[0] for i in call.tables}
        kind = call.structure, *listed.items(), *map(shape_of, call.gradients)
        if kind not in self._checked:
            traced.check_lengths(whole, listed)
            self._checked.add(kind)
        return traced.keeping_derivatives()


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"sparse.lazy cannot run this transformation on the listed rows only: {reason}. Put "
        "clip_by_global_norm and apply_if_finite outside sparse.lazy, accumulate with "
        "sparse.accumulate, or give the tables another rule with optax.partition."
    )
