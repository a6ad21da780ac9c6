"""One parameter as a primitive sees it: whole, or as the rows that a gradient lists."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optim_rules._rows.rows import keep_rows, read_rows, write_rows
from optim_rules._rows.segments import accumulate_in_turn


def working_dtype(*dtypes: Any) -> jnp.dtype:
    """The dtype of the arithmetic: that of the operands, and at least 32 bits."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(jnp.float32, *dtypes)


@dataclasses.dataclass
class Leaf:
    """A whole parameter and its slots, during one step.

    Attributes:
        count: the number of updates already made.
        dtype: that of the arithmetic.
        as_pairs: complex numbers are seen as two reals, along a new last axis.
        squares: what stands for the gradient's square, where duplicates are squared first.
    """

    slots: dict[str, jax.Array]
    stored_param: jax.Array | None
    count: jax.Array
    dtype: jnp.dtype
    as_pairs: bool = False
    squares: jax.Array | None = None

    @property
    def param(self) -> jax.Array:
        assert self.stored_param is not None
        return self.load(self.select(self.stored_param))

    @property
    def step_number(self) -> jax.Array:
        """t = 1, 2, ..., as a float, which cannot overflow."""
        return self.count.astype(jnp.finfo(self.dtype).dtype) + 1

    def accumulate(self, name: str, keep: Any, add: jax.Array) -> jax.Array:
        """Sets a slot to `keep * slot + add`, and returns the new value."""
        return self.update(name, lambda old: keep * old + add)

    def update(self, name: str, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
        new = function(self.read(name))
        self.slots[name] = self.store(new, self.slots[name].dtype)
        return new

    def finish(self, update: jax.Array) -> jax.Array:
        return update

    def read(self, name: str) -> jax.Array:
        return self.load(self.select(self.slots[name]))

    def select(self, x: jax.Array) -> jax.Array:
        return jnp.asarray(x)

    def load(self, x: jax.Array) -> jax.Array:
        """From the stored form to the form of the arithmetic."""
        if self.as_pairs:
            x = x.astype(self.dtype)
            return jnp.stack([x.real, x.imag], axis=-1)
        return x.astype(self.dtype if jnp.iscomplexobj(x) else jnp.finfo(self.dtype).dtype)

    def store(self, x: jax.Array, dtype: Any) -> jax.Array:
        return (lax.complex(x[..., 0], x[..., 1]) if self.as_pairs else x).astype(dtype)


@dataclasses.dataclass(kw_only=True)
class Rows(Leaf):
    """Distinct rows of a table. `listed` is False for padding, whose update is zero."""

    ids: jax.Array
    listed: jax.Array
    # Rows that were read back from a slot, and the same rows as they were computed.
    _echo: tuple[Any, Any] = (None, None)

    def select(self, x: jax.Array) -> jax.Array:
        return read_rows(x, self.ids)

    def update(self, name: str, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
        new = keep_rows(self.listed, function(self.read(name)))
        rows = self.store(new, self.slots[name].dtype)
        self.slots[name] = write_rows(self.slots[name], self.ids, rows)
        # Reading the rows back halves the scratch, and leaves XLA no read of the old table that
        # it might order after the write by copying the table.
        self._echo = self.read(name) if rows.dtype == new.dtype else new, new
        return self._echo[0]

    def finish(self, update: jax.Array) -> jax.Array:
        # An update that is a slot, as momentum often is, is already in memory.
        return self._echo[1] if update is self._echo[0] else keep_rows(self.listed, update)


class RowsInTurn(Rows):
    """Entries that may repeat a row, each seeing the slots that the one before it left."""

    def accumulate(self, name: str, keep: Any, add: jax.Array) -> jax.Array:
        table = self.slots[name]
        new, last = accumulate_in_turn(self.ids, self.read(name), jnp.asarray(keep, add.dtype), add)
        self.slots[name] = write_rows(table, jnp.where(last, self.ids, len(table)), new)
        return new

    def update(self, name: str, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """`function` must be affine."""
        zeros = jnp.zeros_like(self.read(name))
        add, keep = jax.jvp(function, (zeros,), (zeros + 1,))
        return self.accumulate(name, keep, add)
