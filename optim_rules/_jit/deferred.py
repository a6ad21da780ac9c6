"""An array that may owe steps, and makes them up when anything reads it."""

import math
import weakref
from typing import SupportsIndex

import jax

from optim_rules._engine.planning import Holding
from optim_rules._jax import Device, register_array_class, weakly_typed
from optim_rules._jit.versions import Version
from optim_rules._tree.paths import Tree


class DeferredArray(jax.Array):
    """A table or slot that `sparse.jit` has returned. To any other code it is a `jax.Array`.

    Its first read catches up, at the cost of the table, and keeps the result. Its type, its `repr`
    and `block_until_ready` are no reads.

    Attributes:
        version: None once it is deleted.
        held: where that has it.
    """

    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, version: Version, held: Holding, aval: jax.core.ShapedArray) -> None:
        self.version: Version | None = version
        self.held = held
        self._type = aval
        self._result: jax.Array | None = None
        self._placement = self.stand_in.sharding
        version.arrays.append(weakref.ref(self))

    @property
    def value(self) -> jax.Array:
        """The array that dense training would have."""
        if self.is_unread and self.version:
            self.version.read()
        if self._result is None:
            raise RuntimeError(f"Array has been deleted with shape={self.aval.str_short()}.")
        return self._result

    @property
    def is_unread(self) -> bool:
        return self._result is None and not self.is_deleted()

    @property
    def is_lagging(self) -> bool:
        """Whether a step can still go on from its buffers."""
        return (
            not self.is_deleted() and self.version is not None and self.version.lagging is not None
        )

    @property
    def stand_in(self) -> jax.Array:
        """An array of its dtype and sharding. It may be stale, and have other tables' rows too."""
        if self.version is None or self.version.lagging is None:
            return self.value
        return self.version.lagging.tables[self.held.table].members[self.held.member]

    def resolve(self, value: jax.Array) -> None:
        is_moved = len(self._placement.device_set) > 1 and value.sharding != self._placement
        value = jax.device_put(value, self._placement) if is_moved else value
        self._result = weakly_typed(value) if self.weak_type else value

    aval = property(lambda self: self._type)
    shape = property(lambda self: self.aval.shape)
    dtype = property(lambda self: self.aval.dtype)
    ndim = property(lambda self: self.aval.ndim)
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    weak_type = property(lambda self: self.aval.weak_type)
    sharding = property(lambda self: self._placement)
    committed = property(lambda self: self.stand_in.committed)
    device = property(lambda self: self.stand_in.device)
    is_fully_addressable = property(lambda self: self._placement.is_fully_addressable)
    is_fully_replicated = property(lambda self: self._placement.is_fully_replicated)

    def devices(self) -> set[Device]:
        return self._placement.device_set

    def block_until_ready(self) -> "DeferredArray":
        if self.is_unread and self.version and self.version.lagging:
            patch = self.version.patch
            jax.block_until_ready([self.stand_in, patch and patch.arrays[-1:]])
        else:
            self.value.block_until_ready()
        return self

    def is_deleted(self) -> bool:
        if self._result is not None:
            return self._result.is_deleted()
        return self.version is None or self.version.lagging is None

    def delete(self) -> None:
        if self._result is not None and not self._result.is_deleted():
            self._result.delete()
        self.version = None

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeferredArray(shape={self.shape}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.value.__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> object:
        # Libraries probe for attributes, and one that no array has must not cost a read.
        if not hasattr(type(self.stand_in), name):
            raise AttributeError(f"'Array' object has no attribute {name!r}")
        return getattr(self.value, name)


def _forwarded(name: str) -> object:
    """An attribute of the value. A method reads it only once it is called."""
    if isinstance(getattr(jax.Array, name, None), property):
        return property(lambda self: getattr(self.value, name))
    return lambda self, *args, **kwargs: getattr(self.value, name)(*args, **kwargs)


def _forward_the_rest() -> None:
    """Python looks special methods up on the class, where `jax.Array`'s own are abstract."""
    special = """array array_module bool buffer complex dlpack dlpack_device float format index int
    iter reduce reversed str"""
    inherited = (k for k, x in vars(jax.Array).items() if callable(x) or isinstance(x, property))
    own = {*vars(DeferredArray), "__numpy_dtype__"}
    for name in {*inherited, *(f"__{x}__" for x in special.split())} - own:
        setattr(DeferredArray, name, _forwarded(name))


_forward_the_rest()
register_array_class(DeferredArray, lambda x: x.value)


def value_of(x: Tree) -> Tree:
    return x.value if type(x) is DeferredArray else x


def stand_in_for(x: Tree) -> Tree:
    return x.stand_in if type(x) is DeferredArray else x
