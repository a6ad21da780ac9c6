"""What `sparse.jit` keeps for one function: its traces, for each type of arguments."""

import functools
import types
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, TypeGuard

import jax

from optim_rules._jax import JitOptions, Jitting, open_jaxpr, tree_key
from optim_rules._jit.deferred import DeferredArray, stand_in_for
from optim_rules._jit.packing import (
    Arguments,
    call_unpacked,
    parameter_names,
    static_key,
    static_places,
)
from optim_rules._jit.repeating import Repeat
from optim_rules._jit.signature import Signature
from optim_rules._jit.traced_step import TracedStep
from optim_rules._program.blame import warn_at_users_call
from optim_rules._tree.paths import Static, Tree

_Reference = Callable[[], Any]  # To a function. It is weak, if the function allows that.


class NeedsMore(Exception):
    """Stops `jax.jit`, before it runs anything, on a call that it cannot make by itself."""


class _Slot:
    """Where the step for one type of arguments is kept, for as long as JAX caches that type."""

    step: TracedStep | None = None


class Traces:
    """All that is cached for one function and its options. It does not keep the function alive.

    Attributes:
        is_plain: no call so far has needed more than `jax.jit`, unless it had deferred arrays.
        reads_rows: a call would gain if it were given any. None before the first trace.
        jitted: the function, without NNX objects and with them.
        guarded: the first of those for a plain call, which then runs no Python.
        repeat: the last call, if the next can take a short way.
    """

    def __init__(self, function: _Reference, options: JitOptions) -> None:
        self.options = options
        self.parameters = parameter_names(function())
        self.static = static_places(function(), options)
        self.is_plain = "compiler_options" not in options  # Only an outermost jit takes those.
        self.reads_rows: bool | None = None
        self.repeat: Repeat | None = None
        self._warned: set[str] = set()
        # By their jaxprs. Plain arrays and joined deferred ones have two slots, and one trace.
        self._steps: MutableMapping[Hashable, TracedStep] = weakref.WeakValueDictionary()
        self.jitted = {x: self._jit(function, x) for x in (False, True)}
        self.guarded: Jitting = jax.jit(_named_as(function, self._guarded), **options)
        # Only `jax.jit` knows all that a trace depends on, such as the configuration.
        self.identify: Jitting = jax.jit(lambda key, leaves: Static(_Slot()), static_argnums=0)

    def warn(self, message: str) -> None:
        """Once for each message, at the user's call."""
        if message not in self._warned:
            self._warned.add(message)
            warn_at_users_call(message)

    def options_for(self, has_objects: bool) -> JitOptions:
        if has_objects and "out_shardings" in self.options:
            return self.options | {"out_shardings": (None, self.options["out_shardings"])}
        return self.options

    def step_for(self, arguments: Arguments) -> TracedStep:
        types = tuple((i, x.aval) for i, x in enumerate(arguments.leaves) if _is_unlike_buffer(x))
        key = tree_key(arguments.structure), static_key(arguments.static), types
        slot = self.identify(key, [*map(stand_in_for, arguments.leaves)]).value
        if slot.step is None:
            traced = self._trace(arguments)
            same = id(open_jaxpr(traced.jaxpr)[0]), *key[:2]
            slot.step = self._steps[same] = self._steps.get(same) or self._step(traced, arguments)
            slot.step.warn_of_dense_tables()
        return slot.step

    def traced(self, arguments: Arguments) -> TracedStep:
        """A step that is not kept. The arguments may be only their types."""
        return self._step(self._trace(arguments), arguments)

    def _trace(self, arguments: Arguments) -> jax.stages.Traced:
        trace = self.jitted[arguments.has_objects].trace
        return arguments.call(trace, stand_ins(arguments.leaves))

    def _step(self, traced: jax.stages.Traced, arguments: Arguments) -> TracedStep:
        options = self.options_for(arguments.has_objects)
        step = TracedStep(Signature.of(traced, arguments, options, self.parameters), self.warn)
        self.reads_rows = self.reads_rows or bool(step.analysis.families)
        self.is_plain &= arguments.is_plain and not step.signature.is_packed and not step.may_gain
        return step

    def _guarded(self, /, *args: object, **kwargs: object) -> Tree:
        """The body of `guarded`: the plain function, or `NeedsMore` if `jax.jit` would not do.

        JAX never again dispatches quickly on types that have raised, so plain ones must not.
        """
        arguments = Arguments(args, kwargs, self.static)
        if arguments.is_plain:
            self.step_for(arguments)
        if not (arguments.is_plain and self.is_plain):
            raise NeedsMore
        return self.jitted[False](*args, **kwargs)

    def _jit(self, function: _Reference, has_objects: bool) -> Jitting:
        def traced(*args: object, **kwargs: object) -> Tree:
            return call_unpacked(function(), args, kwargs, has_objects)

        return jax.jit(_named_as(function, traced), **self.options_for(has_objects))


def _named_as(function: _Reference, body: Callable[..., Tree]) -> Callable[..., Tree]:
    def named(*args: object, **kwargs: object) -> Tree:
        return body(*args, **kwargs)

    named.__name__ = named.__qualname__ = getattr(function(), "__name__", "step")
    # JAX follows this for the arguments' names, and for the file and line in its errors.
    is_weak = isinstance(function, weakref.ref)
    vars(named)["__wrapped__"] = weakref.proxy(function()) if is_weak else function()
    return named


_traces: weakref.WeakKeyDictionary[object, dict[Hashable, Traces]] = weakref.WeakKeyDictionary()


def traces_of(function: Callable[..., Tree], options: JitOptions) -> Traces:
    """The cache of a function. One that is wrapped anew at each call is traced once, as by JAX."""
    leaves, structure = jax.tree.flatten(options)
    key = structure, *(frozenset(x) if isinstance(x, set) else x for x in leaves)
    if not isinstance(function, types.FunctionType | functools.partial):
        return Traces(lambda: function, options)
    known = _traces.setdefault(function, {})
    if key not in known:
        known[key] = Traces(weakref.ref(function), options)
    return known[key]


def stand_ins(leaves: Sequence[object]) -> list[object]:
    """What to trace on, with no deferred array read."""

    def type_of(x: DeferredArray) -> jax.ShapeDtypeStruct:
        sharding = x.sharding if x.committed else None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type)

    return [type_of(x) if _is_unlike_buffer(x) else stand_in_for(x) for x in leaves]


def _is_unlike_buffer(x: object) -> TypeGuard[DeferredArray]:
    """Whether it is a deferred array that has a weak type, or shares a buffer with other tables."""
    return type(x) is DeferredArray and (x.weak_type or x.held.start is not None)
