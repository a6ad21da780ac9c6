"""What a `RowSparse` knows beside its values."""

import dataclasses
import math
from collections.abc import Hashable
from typing import NamedTuple

import jax

from optim_rules._backends.exchange import Shares
from optim_rules._backends.operations import IdGroups, Take
from optim_rules._backends.sources import Entries


@dataclasses.dataclass(frozen=True, eq=False)
class Listing:
    """Which rows a `RowSparse` lists, and what is known about them.

    It is the leaf's part of a tree's structure. Traced ids cannot be compared, so two listings are
    equal if they hold the very same array of them.

    Attributes:
        ids: those of `groups`; if `summed`, with padding in place of every repeat.
        extent: the leading axes of the table that the ids run through: two if it is stacked.
        local_axes: axes of the mesh along which the ids may differ.
    """

    ids: jax.Array
    groups: IdGroups
    extent: tuple[int, ...]
    summed: bool
    local_axes: frozenset[Hashable]

    @property
    def num_rows(self) -> int:
        return math.prod(self.extent)

    @property
    def axes(self) -> int:
        return len(self.extent)

    def and_of(self, other: "Listing") -> "Listing":
        """With only the facts that hold of both."""
        axes = self.local_axes | other.local_axes
        return dataclasses.replace(self, summed=self.summed and other.summed, local_axes=axes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listing) and self.ids is other.ids

    def __hash__(self) -> int:
        return id(self.ids)

    def __repr__(self) -> str:
        # JAX prints this when two trees do not match.
        return (
            f"<{self.ids.size} ids of {self.num_rows} rows. To add two sparse gradients use "
            "sparse.add; to run a stock Optax optimizer on one, sparse.lazy; for a mask, "
            "sparse.labels>"
        )


class Recipe(NamedTuple):
    """How a kernel computes a `RowSparse`'s summed rows without its `values`.

    If nothing else looks at the values, jit then never computes them. A leaf whose values have
    been replaced has no recipe.

    Attributes:
        shares: the same entries as they lie on a mesh, so that no device need see them all.
    """

    entries: Entries
    take: Take
    shares: Shares | None = None
