"""`sparse.jit`: a dense training step as it was written, at the cost of the rows that it reads."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from optim_rules._engine.planning import plan_of
from optim_rules._jax import JitOptions, is_debugging, is_tracing
from optim_rules._jit.calls import call_by_row, continued, keep_apart
from optim_rules._jit.deferred import DeferredArray, value_of
from optim_rules._jit.packing import Arguments, result_of, without_static
from optim_rules._jit.repeating import Repeat
from optim_rules._jit.traces import NeedsMore, stand_ins, traces_of
from optim_rules._tree.paths import Tree


class Jitted:
    """What `sparse.jit` returns."""

    def __init__(self, function: Callable[..., Tree], options: JitOptions) -> None:
        if not callable(function):
            raise TypeError(f"Expected a callable value, got {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self._traces = traces_of(function, options)

    def __call__(self, /, *args: object, **kwargs: object) -> Tree:
        traces = self._traces
        if traces.repeat and not (is_debugging() or is_tracing()):
            for result in traces.repeat(*without_static(args, kwargs, traces.static)):
                return result
        may_read = traces.reads_rows is not False
        if traces.is_plain and not (is_debugging() or (may_read and _has_deferred((args, kwargs)))):
            try:
                return traces.guarded(*args, **kwargs)
            except (NeedsMore, TypeError):  # Nothing has run, and a true error comes again below.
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
                self._traces.jitted[arguments.has_objects].lower, stand_ins(arguments.leaves)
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
            with step.lock:
                keep_apart(leaves)
                compiled = step.compiled(leaves)
                results = compiled and call_by_row(compiled, leaves, continued(compiled, leaves))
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
