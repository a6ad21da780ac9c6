"""From a call's arguments to trees of arrays, and from its results back again."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from optim_rules._jax import STATIC, JitOptions, pytree
from optim_rules._tree.paths import Tree

_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct
_NUMBERS = bool, int, float, complex
# What NNX knows one call's objects by, outside the trace and inside it.
_CONTEXT = "optim_rules.sparse.jit"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Fixed:
    """A leaf that is not traced. Its type is kept too, since 1 equals 1.0."""

    value: Hashable
    kind: type


@pytree
class _Object:
    """An NNX object, taken apart."""

    state: Tree
    graph: Hashable = dataclasses.field(metadata=STATIC)


def static_places(function: Callable[..., Tree], options: JitOptions) -> set[int | str]:
    """The positions and the names of the static arguments. Either implies the other, as in JAX."""
    numbers = options.get("static_argnums")
    names = options.get("static_argnames")
    places: set[int | str] = {numbers} if isinstance(numbers, int) else {*(numbers or ())}
    places |= {names} if isinstance(names, str) else {*(names or ())}
    if (numbers is None) != (names is None):
        for pair in enumerate(parameter_names(function)):
            places |= {*pair} if not places.isdisjoint(pair) else set()
    return places


def parameter_names(function: Callable[..., Tree]) -> list[str]:
    """The names of the parameters that may be given by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Built-in callables have no signature.
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def without_static(
    args: Sequence[object], kwargs: Mapping[str, object], places: Collection[int | str]
) -> tuple[Tree, dict[int | str, object]]:
    """`(args, kwargs)` with None for each static argument, and those by position or name."""
    static: dict[int | str, object] = {}
    if places:
        static = {i: x for i, x in enumerate(args) if {i, i - len(args)} & {*places}}
        static |= {name: x for name, x in kwargs.items() if name in places}
        args = [None if i in static else x for i, x in enumerate(args)]
        kwargs = {name: x for name, x in kwargs.items() if name not in static}
    return (tuple(args), kwargs), static


def static_key(static: Mapping[int | str, object]) -> Hashable:
    """What tells calls apart. The hash shows that an object has been changed in place."""
    return tuple((place, type(x), x, _hash(x)) for place, x in static.items())


class Arguments:
    """The arguments of one call. Inside `context()`, `flatten` makes them fit for `jax.jit`.

    Attributes:
        static: those that `jax.jit` was told are static, by position or name.
        leaves, structure: the others, as `(args, kwargs)` with None in place of a static one.
        is_plain: `jax.jit` would take them as they are, and in the same way.
        has_objects: there are NNX objects among them, which the call may change.
    """

    def __init__(
        self, args: Sequence[object], kwargs: Mapping[str, object], places: Collection[int | str]
    ) -> None:
        self._tree, self.static = without_static(args, kwargs, places)
        self._alone = _variables_among([*self._tree[0], *self._tree[1].values()])
        self.leaves, self.structure = jax.tree.flatten(self._tree, self._is_special)
        self.is_plain = all(map(_is_plain, {*map(type, self.leaves)}))
        self.has_objects = not self.is_plain and any(map(self._is_object, self.leaves))

    def context(self) -> contextlib.AbstractContextManager[object]:
        if self.has_objects:
            return sys.modules["flax.nnx"].update_context(_CONTEXT)
        return contextlib.nullcontext()

    def flatten(self) -> None:
        if not self.is_plain:
            tree = _packed(self._tree, self._is_object, _CONTEXT if self.has_objects else None)
            self.leaves, self.structure = jax.tree.flatten(tree)

    def call(self, function: Callable[..., Tree], leaves: Sequence[object]) -> Tree:
        """With these leaves in place of its own."""
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        if self.static:
            args = [self.static.get(i, x) for i, x in enumerate(args)]
            kwargs |= {name: x for name, x in self.static.items() if isinstance(name, str)}
        return function(*args, **kwargs)

    def _is_object(self, x: object) -> bool:
        return _kind(x) == "object" or id(x) in self._alone

    def _is_special(self, x: object) -> bool:
        return _kind(x) in ("object", "module") or id(x) in self._alone


def call_unpacked(
    function: Callable[..., Tree], args: Tree, kwargs: Tree, has_objects: bool
) -> Tree:
    """Calls the function inside the trace. NNX objects come back as they have become."""
    context = _CONTEXT if has_objects else None
    objects: list[object] = []
    args, kwargs = _unpacked((args, kwargs), context, True, objects)
    result = function(*args, **kwargs)
    own = {*map(id, objects)}

    def is_object(x: object) -> bool:
        return id(x) in own or _kind(x) == "object"

    return _packed((objects, result) if has_objects else result, is_object, context)


def result_of(packed: Tree, has_objects: bool) -> Tree:
    """Undoes what `call_unpacked` did to a result, which changes the caller's NNX objects."""
    result = _unpacked(packed, _CONTEXT if has_objects else None, False, [])
    return result[1] if has_objects else result


def is_packed(tree: Tree) -> bool:
    return any(map(_is_wrapped, jax.tree.leaves(tree, _is_wrapped)))


def _packed(tree: Tree, is_object: Callable[[object], bool], context: str | None) -> Tree:
    def is_module(x: object) -> bool:
        return _kind(x) == "module"

    leaves, structure = jax.tree.flatten(tree, lambda x: is_object(x) or is_module(x))
    has_objects = any(map(is_object, leaves))
    splitting = (
        sys.modules["flax.nnx"].split_context(context) if has_objects else contextlib.nullcontext()
    )

    def fixed(x: object) -> object:
        return x if isinstance(x, _ARRAYS) else _Fixed(x, type(x))

    def pack(x: Any, splitter: Any) -> Tree:
        if is_object(x):
            graph, state = splitter.split(x)
            return _Object(state, graph)
        if is_module(x):
            return jax.tree.map(fixed, x)
        return x if _has_type(x) else fixed(x)

    with splitting as splitter:
        return jax.tree.unflatten(structure, [pack(x, splitter) for x in leaves])


def _unpacked(tree: Tree, context: str | None, is_inside: bool, objects: list[object]) -> Tree:
    """Undoes `_packed`, and appends the NNX objects that it makes to `objects`."""
    leaves, structure = jax.tree.flatten(tree, _is_wrapped)
    if not any(map(_is_wrapped, leaves)):
        return tree
    merging: Any = contextlib.nullcontext()
    if any(isinstance(x, _Object) for x in leaves):
        merging = sys.modules["flax.nnx"].merge_context(context, is_inside)
    with merging as merger:
        for i, x in enumerate(leaves):
            if isinstance(x, _Object):
                leaves[i] = merger.merge(x.graph, x.state)
                objects.append(leaves[i])
            elif isinstance(x, _Fixed):
                leaves[i] = x.value
    return jax.tree.unflatten(structure, leaves)


def _hash(x: object) -> int | None:
    try:
        return hash(x)
    except TypeError:  # `jax.jit` has its own error for that.
        return None


def _has_type(x: object) -> bool:
    """Whether `jax.jit` takes this leaf."""
    if isinstance(x, _ARRAYS + _NUMBERS):
        return True
    try:
        jax.typeof(x)
    except TypeError:
        return False
    return True


def _is_wrapped(x: object) -> bool:
    return isinstance(x, _Fixed | _Object)


def _variables_among(arguments: Sequence[object]) -> set[int]:
    """An NNX variable by itself is an object. One in a `State` is plain data, as for `jax.jit`."""
    return {id(x) for x in arguments if _kind(x) == "variable"}


def _kind(x: object) -> str:
    return _kind_of_class(type(x))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> str:
    """What Flax or Equinox makes of a class. If one has not been imported, it has no classes."""
    nnx = sys.modules.get("flax.nnx")
    equinox = sys.modules.get("equinox")
    if nnx and issubclass(cls, nnx.Pytree):
        return "object"
    if nnx and issubclass(cls, nnx.Variable):
        return "variable"
    return "module" if equinox and issubclass(cls, equinox.Module) else "other"


@functools.lru_cache(maxsize=1024)
def _is_plain(cls: type) -> bool:
    return issubclass(cls, (*_ARRAYS, *_NUMBERS, jax.core.Tracer))
