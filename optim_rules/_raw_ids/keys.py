"""Carrying 64-bit ids through JAX, which by default has only 32 bits."""

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from optim_rules._tree.nodes import has_type


def id_keys(raw: ArrayLike) -> NDArray[np.uint32]:
    """Turns raw ids into keys for an `IdMap`. Give it NumPy's or Python's integers.

    With x64 off, a JAX array has already lost all but 32 bits. The keys have one more axis,
    with the two halves of each id. -1 is padding. An id is its 64
    bits, so as unsigned integers the greatest is padding too.

    Examples:
        >>> id_keys([7, 2**32]).tolist()
        [[7, 0], [0, 1]]
    """
    if isinstance(raw, jax.core.Tracer):
        raise TypeError("Call id_keys outside jit, which may already have cut the ids to 32 bits.")
    # NumPy would make floats of a list that has both signed and unsigned 64-bit integers.
    ids = np.asarray(raw, None if has_type(raw) else object)
    if ids.dtype == object and all(map(_is_integer, ids.flat)):
        ids = np.array([*map(_as_unsigned, ids.flat)], np.uint64).reshape(ids.shape)
    if ids.dtype.kind not in "iu":
        raise TypeError(
            f"Raw ids must be integers, got {np.asarray(raw).dtype}. A float cannot hold every "
            "64-bit id, so keep them as integers from where they are read."
        )
    return ids[..., None].astype("<i8", order="C").view("<u4")


def raw_ids(keys: NDArray[np.uint32]) -> NDArray[np.int64]:
    """Undoes `id_keys`."""
    return np.ascontiguousarray(keys, "<u4").view("<i8")[..., 0]


def _is_integer(x: object) -> bool:
    return isinstance(x, int) or np.asarray(x).dtype.kind in "iu"


def _as_unsigned(raw: int) -> int:
    if not -(2**63) <= int(raw) < 2**64:
        raise ValueError(f"The id {raw} does not fit in 64 bits.")
    return int(raw) % 2**64
