"""The arguments of one call of `update`, with each leaf under its own name."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Literal, NamedTuple

import jax
import numpy as np

from optim_rules._jax import varying_axes
from optim_rules._rows.row_sparse import RowSparse, listing_of
from optim_rules._tree.paths import LeafPath, Tree, flatten, replace_by_path

Kind = Literal["gradient", "param", "state", "extra", "stamps"]


class NotByRow(Exception):
    """A transformation cannot be run on some rows only. The message says why."""


class Refusal(ValueError):
    """`NotByRow` as users meet it: with a remedy, and with the bare `reason`."""

    reason: str

    @classmethod
    def of(cls, reason: object, template: str) -> "Refusal":
        error = cls(template.format(reason))
        error.reason = str(reason)
        return error


class Key(NamedTuple):
    """Names a leaf among a step's arguments or results. There, "gradient" is the update."""

    kind: Kind
    path: LeafPath


@dataclasses.dataclass(frozen=True)
class SparseType:
    """What a plan needs of a `RowSparse`. It can stand in for one, where there is no gradient yet.

    Attributes:
        axes: how many leading axes of the table the ids run through.
        varying: the axes of a `shard_map` along which the values may differ.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    axes: int = 1
    summed: bool = True
    varying: frozenset[Hashable] = frozenset()

    @property
    def may_overflow(self) -> bool:
        """Whether a row's entries can look finite to `apply_if_finite` while their sum is not."""
        return not self.summed and self.dtype == np.float16


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of `update`, and what the caller knows of them.

    Attributes:
        params: None if the caller gave none.
        fused: updates may be added to the parameters on the way.
        current: tables of exact mode that owe nothing and have a dense gradient, each with the
            number of its axes that count rows. They take a dense step.
        after: a scalar that follows every read of the parameters. On CPU, XLA copies an array
            twice if a kernel could overwrite it before it has been read.
    """

    gradients: Tree
    state: Tree
    params: Tree = None
    extra: Mapping[str, object] = dataclasses.field(default_factory=dict)
    fused: bool = False
    current: Mapping[LeafPath, int] = dataclasses.field(default_factory=dict)
    after: jax.Array | None = None

    @functools.cached_property
    def leaves(self) -> dict[Key, Tree]:
        """Those that are None too. The parameters go by their gradients' paths."""
        (paths, gradients, _), (names, state, _) = flatten(self.gradients), flatten(self.state)
        params = [None] * len(paths) if self.params is None else flatten(self.params)[1]
        kinds: dict[Kind, Iterable[tuple[LeafPath, Tree]]] = {
            "gradient": zip(paths, gradients),
            "param": zip(paths, params),
            "state": zip(names, state),
            "extra": ((LeafPath([name]), x) for name, x in self.extra.items()),
        }
        return {Key(kind, path): x for kind, pairs in kinds.items() for path, x in pairs}

    @functools.cached_property
    def tables(self) -> dict[LeafPath, SparseType]:
        """The leaves that need a row step: those whose gradient is sparse, and the `current`."""
        return {
            path: _type_of(x, self.current.get(path))
            for path, x in of_kind("gradient", self.leaves).items()
            if isinstance(x, RowSparse | SparseType) or path in self.current
        }

    def trees(self, new: Mapping[Key, object]) -> tuple[Tree, Tree]:
        """The gradients and the state, with some leaves replaced."""
        updates = replace_by_path(self.gradients, of_kind("gradient", new))
        return updates, replace_by_path(self.state, of_kind("state", new))


def of_kind(kind: Kind, leaves: Mapping[Key, Tree]) -> dict[LeafPath, Tree]:
    return {key.path: x for key, x in leaves.items() if key.kind == kind}


def _type_of(x: Tree, axes: int | None) -> SparseType:
    if isinstance(x, SparseType):
        return x
    if axes:
        return SparseType(x.shape, x.dtype, axes, varying=varying_axes(x))
    listing = listing_of(x)
    return SparseType(x.shape, x.dtype, listing.axes, listing.summed, varying_axes(x.values))
