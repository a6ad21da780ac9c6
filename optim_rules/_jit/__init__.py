"""`sparse.jit`: a dense training step as it was written, at the cost of the rows that it reads."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from optim_rules._engine.planning import plan_of
from optim_rules._jax import Jitting, is_debugging, is_tracing
from optim_rules._jit.calls import call_by_row, keep_apart
from optim_rules._jit.deferred import DeferredArray, stand_in_for, value_of
from optim_rules._jit.packing import (
    Arguments,
    call_unpacked,
    parameter_names,
    result_of,
    static_places,
    without_static,
)
from optim_rules._jit.repeating import Repeat
from optim_rules._jit.signature import Signature
from optim_rules._jit.traced_step import TracedStep
from optim_rules._program.blame import warn_at_users_call
from optim_rules._tree.paths import Static, Tree

_Reference = Callable[[], Any]  # To a function. It is weak, if the function allows that.
Options = dict[str, Any]  # Those of `jax.jit`.


class _NeedsMore(Exception):
    """Stops `jax.jit`, before it runs anything, on a call that it cannot make by itself."""


class _Slot:
    """Where the step for one type of arguments is kept, for as long as JAX caches that type."""

    step: TracedStep | None = None


class _Traces:
    """All that is cached for one function and its options. It does not keep the function alive.

    Attributes:
        is_plain: no call so far has needed more than `jax.jit`, unless it had deferred arrays.
        reads_rows: a call would gain if it were given any. None before the first trace.
        jitted: the function, without NNX objects and with them.
        guarded: the first of those for a plain call, which then runs no Python.
        repeat: the last call, if the next can take a short way.
    """

    def __init__(self, function: _Reference, options: Options) -> None:
        self.options = options
        self.parameters = parameter_names(function())
        self.static = static_places(function(), options)
        self.is_plain = "compiler_options" not in options  # Only an outermost jit takes those.
        self.reads_rows: bool | None = None
        self.repeat: Repeat | None = None
        self._warned: set[str] = set()
        self.jitted = {x: self._jit(function, x) for x in (False, True)}
        self.guarded: Jitting = jax.jit(_named_as(function, self._guarded), **options)
        # Only `jax.jit` knows all that a trace depends on, such as the configuration.
        self.identify: Jitting = jax.jit(lambda key, leaves: Static(_Slot()), static_argnums=0)

    def warn(self, message: str) -> None:
        """Once for each message, at the user's call."""
        if message not in self._warned:
            self._warned.add(message)
            warn_at_users_call(message)

    def options_for(self, has_objects: bool) -> Options:
        if has_objects and "out_shardings" in self.options:
            return self.options | {"out_shardings": (None, self.options["out_shardings"])}
        return self.options

    def step_for(self, arguments: Arguments) -> TracedStep:
        static = tuple((place, type(x), x) for place, x in arguments.static.items())
        weak = tuple(x.weak_type for x in arguments.leaves if type(x) is DeferredArray)
        key = arguments.structure, static, any(weak) and weak
        slot = self.identify(key, [*map(stand_in_for, arguments.leaves)]).value
        if slot.step is None:
            slot.step = self.traced(arguments)
            slot.step.warn_of_dense_tables()
        return slot.step

    def traced(self, arguments: Arguments) -> TracedStep:
        trace = self.jitted[arguments.has_objects].trace
        traced = arguments.call(trace, _stand_ins(arguments.leaves))
        options = self.options_for(arguments.has_objects)
        step = TracedStep(Signature.of(traced, arguments, options, self.parameters), self.warn)
        self.reads_rows = self.reads_rows or bool(step.analysis.families)
        self.is_plain &= arguments.is_plain and not step.signature.is_packed and not step.may_gain
        return step

    def _guarded(self, /, *args: object, **kwargs: object) -> Tree:
        """The body of `guarded`: the plain function, or `_NeedsMore` if `jax.jit` would not do.

        JAX never again dispatches quickly on types that have raised, so plain ones must not.
        """
        arguments = Arguments(args, kwargs, self.static)
        if arguments.is_plain:
            self.step_for(arguments)
        if not (arguments.is_plain and self.is_plain):
            raise _NeedsMore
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


_traces: weakref.WeakKeyDictionary[object, dict[Hashable, _Traces]] = weakref.WeakKeyDictionary()


def _traces_of(function: Callable[..., Tree], options: Options) -> _Traces:
    """The cache of a function. One that is wrapped anew at each call is traced once, as by JAX."""
    leaves, structure = jax.tree.flatten(options)
    key = structure, *(frozenset(x) if isinstance(x, set) else x for x in leaves)
    if not isinstance(function, types.FunctionType | functools.partial):
        return _Traces(lambda: function, options)
    known = _traces.setdefault(function, {})
    if key not in known:
        known[key] = _Traces(weakref.ref(function), options)
    return known[key]


class Jitted:
    """What `sparse.jit` returns."""

    def __init__(self, function: Callable[..., Tree], options: Options) -> None:
        if not callable(function):
            raise TypeError(f"Expected a callable value, got {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self._traces = _traces_of(function, options)

    def __call__(self, /, *args: object, **kwargs: object) -> Tree:
        traces = self._traces
        if traces.repeat and not (is_debugging() or is_tracing()):
            for result in traces.repeat(*without_static(args, kwargs, traces.static)):
                return result
        may_read = traces.reads_rows is not False
        if traces.is_plain and not (is_debugging() or (may_read and _has_deferred((args, kwargs)))):
            try:
                return traces.guarded(*args, **kwargs)
            except (_NeedsMore, TypeError):  # Nothing has run, and a true error comes again below.
                pass
        arguments = Arguments(args, kwargs, traces.static)
        with _flattened(arguments):
            return self._call(arguments)

    def __get__(self, instance: object, owner: type | None = None) -> "Jitted | _Method":
        return self if instance is None else _Method(self, instance)

    def explain(self, *args: object, **kwargs: object) -> str:
        """A line for each large array: whether a call with these arguments goes by row, and why."""
        arguments = Arguments(args, kwargs, self._traces.static)
        with _flattened(arguments):
            return self._traces.traced(arguments).explain(arguments.leaves)

    def lower(self, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """The program of a steady step, for inspection. The arguments may be only their types."""
        arguments = Arguments(args, kwargs, self._traces.static)
        with _flattened(arguments):
            compiled = self._traces.traced(arguments).compiled(arguments.leaves)
            if compiled:
                return compiled.lower(arguments.leaves)
            return arguments.call(
                self._traces.jitted[arguments.has_objects].lower, _stand_ins(arguments.leaves)
            )

    def trace(self, *args: object, **kwargs: object) -> jax.stages.Traced:
        """The dense function, as `jax.jit` traces it."""
        return self._traces.jitted[False].trace(*args, **kwargs)

    def eval_shape(self, *args: object, **kwargs: object) -> Tree:
        return self._traces.jitted[False].eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forgets the function's traces and compiled programs."""
        self._traces.repeat = None
        for jitted in (*self._traces.jitted.values(), self._traces.guarded, self._traces.identify):
            jitted.clear_cache()

    def _call(self, arguments: Arguments) -> Tree:
        traces = self._traces
        leaves = arguments.leaves
        jitted = traces.jitted[arguments.has_objects]
        if is_debugging():
            return result_of(
                arguments.call(jitted, [*map(value_of, leaves)]), arguments.has_objects
            )
        step = traces.step_for(arguments)
        results = None
        if is_tracing():
            if plan_of(step.analysis, {}, {}).groups:
                traces.warn(
                    "sparse.jit is inside another jit, scan or transformation, where a step costs "
                    "the table. Move it outward, around the whole function."
                )
        else:
            keep_apart(leaves)
            compiled = step.compiled(leaves)
            results = call_by_row(compiled, leaves) if compiled else None
            traces.repeat = None
            is_plain = arguments.is_plain and not step.signature.is_packed
            if compiled and is_plain and Repeat.suits(compiled):
                traces.repeat = Repeat(compiled, arguments.structure, leaves, arguments.static)
        if results is None:
            result = arguments.call(jitted, [*map(value_of, leaves)])
        else:
            result = step.signature.structure.unflatten(results)
        return result_of(result, arguments.has_objects) if step.signature.is_packed else result


class _Method:
    """A jitted function of one object."""

    def __init__(self, jitted: Jitted, instance: object) -> None:
        self.__func__ = jitted
        self.__self__ = instance
        self.clear_cache = jitted.clear_cache

    def __call__(self, *args: object, **kwargs: object) -> Tree:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, *args: object, **kwargs: object) -> str:
        return self.__func__.explain(*self._with_self(args), **kwargs)

    def lower(self, *args: object, **kwargs: object) -> jax.stages.Lowered:
        return self.__func__.lower(*self._with_self(args), **kwargs)

    def _with_self(self, args: tuple[object, ...]) -> tuple[object, ...]:
        """Under `jax.jit` a method's `lower` must be given the object, so here it may be."""
        return args if args and args[0] is self.__self__ else (self.__self__, *args)


@contextlib.contextmanager
def _flattened(arguments: Arguments) -> Iterator[None]:
    with arguments.context():
        arguments.flatten()
        yield


def _has_deferred(tree: Tree) -> bool:
    return DeferredArray in map(type, jax.tree.leaves(tree))


def _stand_ins(leaves: Sequence[object]) -> list[object]:
    """What to trace on. A deferred array's buffer never has a weak type, though the array may."""

    def weak(x: DeferredArray) -> jax.ShapeDtypeStruct:
        sharding = x.sharding if x.committed else None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=True)

    return [
        weak(x) if type(x) is DeferredArray and x.weak_type else stand_in_for(x) for x in leaves
    ]


def jit(fun: Callable[..., Tree] | None = None, /, **options: Any) -> Any:
    """`jax.jit`, for a step whose tables should cost only the rows that it reads.

    For any function it gives what `jax.jit` gives, to rounding. A table or slot may come back as an
    array that brings its absent rows up to date when anything reads it. Like `nnx.jit`, it changes
    NNX objects in place. A leaf that `jax.jit` refuses is static, as is a Python number inside an
    Equinox module.

    The result also has `explain(*args)`, `lower(*args)` and `clear_cache()`.

    Args:
        fun: the whole step, with its gradient and its optimizer. Without it, this is a decorator.
        **options: those of `jax.jit`, such as `static_argnums`. Tables need no donation.

    Examples:
        >>> @sparse.jit
        ... def step(table, momentum, ids):
        ...     momentum = 0.5 * momentum + jax.grad(lambda t: t[ids].sum())(table)
        ...     return table - momentum, momentum
        >>> state = jnp.zeros((100_000, 8)), jnp.zeros((100_000, 8))
        >>> for row in (0, 1):
        ...     state = step(*state, row)
        >>> state[0][:2, 0].tolist()
        [-1.5, -1.0]
    """
    return functools.partial(jit, **options) if fun is None else Jitted(fun, options)
