"""From a transformation and the types of its parameters to a plan for each table."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._engine.traced import Call, NotByRow, Traced
from optim_rules._exact.idle import IdleStep
from optim_rules._exact.plan import Plan
from optim_rules._tree.paths import Tree, flatten


class Layout(NamedTuple):
    """A table's plan, and where its slots and counters are among the leaves of the state."""

    plan: Plan
    slots: list[int]
    counters: list[int]
    size: int  # The number of leaves.


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """Traces `tx` on types alone, since `init`, `catch_up` and `flush` have no gradients.

    Attributes:
        trust_closures: traced values that `tx` closes over are the same at every step.
    """

    tx: Any
    trust_closures: bool
    is_ours: bool = False
    _layouts: dict[Any, dict[str, Layout]] = dataclasses.field(default_factory=dict)
    _plans: dict[Any, Plan] = dataclasses.field(default_factory=dict)

    def layouts(self, params: Tree, axes: Mapping[str, int]) -> dict[str, Layout]:
        """`axes` has, for each table's path, the number of axes that its stamps have."""
        paths, leaves, structure = flatten(params)
        types = tuple(map(_type_if_trained, leaves))
        context = jax.sharding.get_abstract_mesh(), jax.dtypes.canonicalize_dtype(float)
        key = structure, types, tuple(axes.items()), context
        if key not in self._layouts:
            state = jax.eval_shape(self.tx.init, structure.unflatten(types))
            tables: Any = {paths.index(path): frozenset() for path in axes}
            traced = _trace(Call(self.tx, structure, types, types, state, {}, tables), paths)
            self._layouts[key] = {
                paths[i]: self._layout(traced, i, axes[paths[i]], context) for i in tables
            }
        return self._layouts[key]

    def idle_step(self, traced: Traced, i: int, axes: int) -> IdleStep:
        return IdleStep(traced, i, axes, trust_closures=self.trust_closures, is_ours=self.is_ours)

    def _layout(self, traced: Traced, i: int, axes: int, context: Any) -> Layout:
        if axes > 1 and not traced.is_elementwise(i):
            raise ByField
        idle = self.idle_step(traced, i, axes)
        counters = [*idle.counters.values()]
        # Tables that share a plan share its traces and kernels.
        key = idle.structure, context
        if key not in self._plans or idle.is_traced:
            self._plans[key] = Plan(idle)
        return Layout(
            self._plans[key], traced.slots[i], counters, len(flatten(traced.call.state)[1])
        )


class ByField(Exception):
    """A stacked table's step needs whole fields."""


def _trace(call: Call, paths: list[str]) -> Traced:
    slots = call.find_slots(paths)
    while True:
        try:
            traced = Traced(call, slots)
            break
        except TypeError as error:
            # An extra argument, such as the loss for reduce_on_plateau, is taken for a scalar.
            missing = re.search(r"missing \d+ required keyword-only arguments?: (.*)", str(error))
            names = set(re.findall(r"'(\w+)'", missing[1])) - call.extra.keys() if missing else ()
            if not names:
                raise
            if "value_fn" in names:
                raise NotByRow("it evaluates the loss again, on whole parameters") from None
            scalars = dict.fromkeys(names, jax.ShapeDtypeStruct((), jnp.result_type(float)))
            call = dataclasses.replace(call, extra={**call.extra, **scalars})
    traced.check_by_row()
    traced.check_lengths({i: call.gradients[i].shape[0] for i in call.tables})
    return traced


def _type_if_trained(x: Any) -> jax.ShapeDtypeStruct | None:
    if isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | float):
        dtype = jnp.result_type(x)
        return (
            jax.ShapeDtypeStruct(np.shape(x), dtype) if jnp.issubdtype(dtype, jnp.inexact) else None
        )
    return None
