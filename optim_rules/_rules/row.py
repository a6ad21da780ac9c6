"""What a primitive sees beside the gradient: values only, with no ids and no memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def working_dtype(*dtypes: Any) -> jnp.dtype:
    """The dtype of the arithmetic: that of the operands, and at least 32 bits."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(jnp.float32, *dtypes)


@dataclasses.dataclass
class Row:
    """A row's parameter and slots during one step. A whole array of rows serves as well.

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
        return self.load(jnp.asarray(self.stored_param))

    @property
    def step_number(self) -> jax.Array:
        """t = 1, 2, ..., as a float, which cannot overflow."""
        return self.count.astype(jnp.finfo(self.dtype).dtype) + 1

    def accumulate(self, name: str, keep: Any, add: jax.Array) -> jax.Array:
        """Sets a slot to `keep * slot + add`, and returns the new value."""
        return self.update(name, lambda old: keep * old + add)

    def update(self, name: str, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
        new = function(self.load(jnp.asarray(self.slots[name])))
        self.slots[name] = self.store(new, self.slots[name].dtype)
        return new

    def load(self, x: jax.Array) -> jax.Array:
        """From the stored form to the form of the arithmetic."""
        if self.as_pairs:
            x = x.astype(self.dtype)
            return jnp.stack([x.real, x.imag], axis=-1)
        return x.astype(self.dtype if jnp.iscomplexobj(x) else jnp.finfo(self.dtype).dtype)

    def store(self, x: jax.Array, dtype: Any) -> jax.Array:
        return (lax.complex(x[..., 0], x[..., 1]) if self.as_pairs else x).astype(dtype)
