"""How a table lies on a mesh, and moving between whole arrays and each device's part of them.

A **spread** array has the same number of entries on each device of the mesh, along its first axis.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, use_abstract_mesh

from optim_rules._backends.movement import replicate, to_mesh
from optim_rules._program.row_function import RowFunction


@dataclasses.dataclass(frozen=True)
class Division:
    """Each row is held whole by its owner, and by the owner's replicas.

    Attributes:
        names: the mesh's axes along which owners differ. There are none if it is replicated.
        axis: the table's axis that is divided. It is 1 for the ids of a stacked table.
    """

    mesh: AbstractMesh
    names: tuple[str, ...] = ()
    axis: int = 0

    @classmethod
    def of(cls, x: Any) -> "Division | None":
        """None if it cannot be seen, as on an Auto mesh under `jit`, or is of another kind."""
        is_traced = isinstance(x, jax.core.Tracer)
        sharding = jax.typeof(x).sharding if is_traced else getattr(x, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.size <= 1:
            return None
        mesh = sharding.mesh.abstract_mesh
        if mesh.axis_names not in (mesh.explicit_axes, () if is_traced else mesh.auto_axes):
            return None
        divided = [cls(mesh, _tuple(a), k) for k, a in enumerate(sharding.spec) if _tuple(a)]
        divided = [x for x in divided if x.owners > 1] or divided or [cls(mesh)]
        return divided[0] if len(divided) == 1 else None

    @property
    def owners(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.names)

    @property
    def replicas(self) -> tuple[str, ...]:
        return tuple(name for name in self.mesh.axis_names if name not in self.names)

    @property
    def auto(self) -> AbstractMesh:
        """The mesh on which the compiler works shardings out, so that any reshape is allowed."""
        return self.mesh.update_axis_types(dict.fromkeys(self.mesh.axis_names, AxisType.Auto))

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(*[None] * self.axis, self.names or None)

    def suits(self, arrays: Any, axes: int) -> bool:
        """Whether a table and its slots are divided in this way, by rows of so many axes."""
        if self.axis >= axes:
            return False
        if not self.mesh.explicit_axes:  # The compiler would move any that is not.
            return True
        expected = NamedSharding(self.mesh, self.spec)
        return all(_same_layout(jax.typeof(x), expected) for x in jax.tree.leaves(arrays))

    def shard(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(n // self.owners if k == self.axis else n for k, n in enumerate(shape))

    def by_owner(self, ids: jax.Array, extent: Sequence[int]) -> jax.Array:
        """Ids into these leading axes, renumbered so that each owner's rows are consecutive."""
        if not self.axis:
            return ids
        fields, size = self.shard(extent)
        field, within = jnp.divmod(ids, extent[1])
        return (within // size * fields + field) * size + within % size

    def spread(self, ids: jax.Array) -> jax.Array:
        """Ids of any shape as a spread vector, with -1 for padding."""
        with use_abstract_mesh(self.auto):
            ids = jnp.atleast_1d(to_mesh(ids, self.auto))
            flat = jnp.moveaxis(ids, self._batch_axis(ids.shape), 0).ravel()
            return self.placed(jnp.pad(flat, (0, -len(flat) % self.mesh.size), constant_values=-1))

    def spread_rows(self, rows: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """From a row for each id, of ids that have this shape, one for each of `spread`'s."""
        with use_abstract_mesh(self.auto):
            rows = to_mesh(rows, self.auto).reshape(*(shape or (1,)), *rows.shape[len(shape) :])
            moved = jnp.moveaxis(rows, self._batch_axis(shape or (1,)), 0)
            flat = lax.collapse(moved, 0, max(len(shape), 1))
            padding = [(0, -len(flat) % self.mesh.size)] + [(0, 0)] * (flat.ndim - 1)
            return self.placed(jnp.pad(flat, padding))

    def unspread(self, rows: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """From a row for each of `spread`'s entries, one for each id. It is on the `auto` mesh."""
        axis = self._batch_axis(shape or (1,))
        sizes = [*shape] or [1]
        with use_abstract_mesh(self.auto):
            flat = to_mesh(rows, self.auto)[: math.prod(shape)]
            moved = flat.reshape(sizes.pop(axis), *sizes, *rows.shape[1:])
            return jnp.moveaxis(moved, 0, axis).reshape(*shape, *rows.shape[1:])

    def joined(self, arrays: Sequence[jax.Array], axis: int = 0) -> jax.Array:
        """One spread array from several, which a scan may have stacked along a first `axis`."""

        def by_device(x: jax.Array) -> jax.Array:
            shape = math.prod(x.shape[:axis]), self.mesh.size, x.shape[axis] // self.mesh.size
            x = to_mesh(x, self.auto).reshape(shape + x.shape[axis + 1 :])
            return lax.collapse(x.swapaxes(0, 1), 1, 3)

        with use_abstract_mesh(self.auto):
            together = jnp.concatenate([*map(by_device, arrays)], 1)
            return self.placed(lax.collapse(together, 0, 2))

    def mapped(self, function: RowFunction, arrays: Sequence[jax.Array]) -> jax.Array:
        """A function's one result, for each row of some spread arrays."""

        def own(function: RowFunction, _: None, arrays: list[jax.Array]) -> tuple[None, jax.Array]:
            return None, function.map(*arrays)[0]

        return self.on_devices(own, function, None, arrays)[1]

    def placed(self, x: jax.Array) -> jax.Array:
        """Spreads an array along its first axis."""
        return self._moved(x, PartitionSpec(self.mesh.axis_names))

    def as_table(self, x: jax.Array) -> jax.Array:
        return self._moved(x, self.spec)

    def _moved(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        move = jax.sharding.reshard if self.mesh.explicit_axes else lax.with_sharding_constraint
        with use_abstract_mesh(self.mesh):
            return move(x, NamedSharding(self.mesh, spec))

    def on_devices(
        self, function: Callable[..., tuple[Any, Any]], shared: Any, tables: Any, spread: Any = None
    ) -> tuple[Any, Any]:
        """Runs `function(shared, tables, spread)` on each device's parts of the last two.

        It returns other tables, and other spread arrays.
        """
        specs = PartitionSpec(), self.spec, PartitionSpec(self.mesh.axis_names)
        options: Any = dict(mesh=self.mesh, in_specs=specs, out_specs=specs[1:], check_vma=False)
        with use_abstract_mesh(self.mesh):
            shared = jax.tree.map(replicate, shared) if self.mesh.explicit_axes else shared
            return jax.shard_map(function, **options)(shared, tables, spread)

    def _batch_axis(self, shape: tuple[int, ...]) -> int:
        """A guess. If the ids are divided along another, the compiler moves them."""
        return next((k for k, size in enumerate(shape) if size % self.mesh.size == 0), 0)


def _tuple(names: Any) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names or ()


def _same_layout(aval: Any, expected: NamedSharding) -> bool:
    specs = ([*map(_tuple, x.spec)] for x in (aval.sharding, expected))
    own, wanted = (spec + [()] * (aval.ndim - len(spec)) for spec in specs)
    return aval.sharding.mesh == expected.mesh and own == wanted
