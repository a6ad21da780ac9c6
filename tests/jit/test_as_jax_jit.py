"""`sparse.jit` takes what `jax.jit` takes, and fails as it fails."""

import functools
import gc
import re
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from steps import CLIPPED, batches, deferred, optax_step, run, start

from optim_rules import sparse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_function_with_no_table_is_traced_once_for_each_type():
    traces = []

    def double(x, *, factor=2):
        """Its docstring."""
        traces.append(x)
        return factor * x

    results = [sparse.jit(double)(x) for x in (1.0, 2.0, np.ones(3), jnp.ones(3), 3.0)]
    assert_close(results, [2.0, 4.0, np.full(3, 2), np.full(3, 2), 6.0])
    jitted = sparse.jit(double)
    assert len(traces) == 2 and jitted(1.0, factor=3) == 3 and jitted.__doc__ == "Its docstring."
    assert jitted.lower(1.0).compile()(4.0) == 8 and jax.grad(jitted)(1.0) == 2
    jitted.clear_cache()
    traces.clear()
    assert jitted(1.0) == 2 and len(traces) == 1


def test_a_function_with_no_table_soon_runs_none_of_jaxs_python():
    step, called = sparse.jit(lambda x: x + 1), set()
    inputs = jnp.ones(2), jnp.ones(3)
    for x in inputs:
        step(x)
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code.co_name))
    try:
        for x in inputs:
            step(x)
    finally:
        sys.setprofile(None)
    assert "__call__" in called
    assert "cache_miss" not in called


def test_trace_and_eval_shape_are_those_of_the_dense_step():
    ours, theirs = sparse.jit(optax_step()), jax.jit(optax_step())
    args = start(), batches()[0]
    assert ours.eval_shape(*args) == theirs.eval_shape(*args)
    assert str(ours.trace(*args).jaxpr) == str(theirs.trace(*args).jaxpr)


def test_a_step_by_row_is_traced_once():
    traces = []

    @sparse.jit
    def step(state, ids):
        traces.append(ids)
        return optax_step()(state, ids)

    assert deferred(run(step, start(), batches(3))[0])
    assert len(traces) == 1


def test_it_does_not_keep_a_function_alive():
    step = optax_step()
    sparse.jit(step)(start(), batches()[0])
    alive = weakref.ref(step)
    del step
    gc.collect()
    assert alive() is None


@pytest.mark.slow
@pytest.mark.parametrize("options", [dict(static_argnums=1), dict(static_argnames="times")])
def test_static_arguments_by_position_or_name(options):
    def step(state, times, ids):
        return optax_step()(state, ids[:times])

    ours, theirs = (jit(step, **options) for jit in (sparse.jit, jax.jit))
    got, expected = start(), start()
    for times, ids in zip((2, 3), batches()):
        got = ours(ours(got, times, ids)[0], ids=ids, times=times)[0]
        expected = theirs(theirs(expected, times, ids)[0], ids=ids, times=times)[0]
    assert deferred(got)
    assert_close(got, expected)


def test_a_step_that_has_been_explained_goes_by_row():
    step = sparse.jit(optax_step())
    step.explain(start(), batches()[0])
    assert deferred(step(start(), batches()[0]))


def test_methods_and_decorators():
    class Learner:
        @functools.partial(sparse.jit, static_argnums=0)
        def fixed(self, state, ids):
            return optax_step()(state, ids)

        @sparse.jit(donate_argnames="state")
        def plain(self, state, ids):
            return optax_step()(state, ids)

        def bound(self, state, ids):
            return optax_step()(state, ids)

    learner, expected = Learner(), run(jax.jit(optax_step()), start(), batches(3))
    for step in (learner.fixed, learner.plain, sparse.jit(learner.bound)):
        assert "by row" in step.explain(start(), batches()[0])
        assert_close(run(step, start(), batches(3)), expected)
    learner.fixed.clear_cache()


def test_leaves_that_jax_refuses_are_static():
    jitted = sparse.jit(lambda x, how: (how["function"](x), how["name"]))
    assert jitted(1.0, dict(function=jnp.negative, name="minus")) == (-1, "minus")
    assert jitted(1.0, dict(function=jnp.abs, name="size")) == (1, "size")


@pytest.mark.parametrize(
    ("function", "options", "argument"),
    [
        (lambda x: 1 if x else 0, {}, 1.0),
        (lambda x: x @ jnp.ones(2), {}, jnp.ones(3)),
        (lambda x: x, dict(static_argnums=0), [1]),
        (lambda x, y: x, {}, 1.0),
        (lambda x: x, dict(static_argnums=3), 1.0),
        (lambda x: x, dict(no_such_option=1), 1.0),
        (lambda x: x, {}, 2**70),
    ],
)
def test_errors_are_those_of_jax_jit(function, options, argument):
    with pytest.raises(Exception) as expected:
        jax.jit(function, **options)(argument)
    with pytest.raises(expected.type):
        sparse.jit(function, **options)(argument)


@pytest.mark.slow
def test_under_another_jit_it_is_dense_and_warns_once():
    step, expected = sparse.jit(optax_step()), run(jax.jit(optax_step()), start(), batches())[0]
    state = step(start(), batches()[0])[0]
    with pytest.warns(UserWarning, match="Move it outward") as caught:
        results = (
            jax.lax.scan(step, start(), batches())[0],
            jax.jit(lambda: run(step, state, batches()[1:])[0])(),
        )
    assert len(caught) == 1
    assert_close(results, (expected, expected))


@pytest.mark.slow
def test_without_jit():
    state = run(step := sparse.jit(optax_step()), start(), batches(2))[0]
    with jax.disable_jit():
        state = step(state, batches()[2])[0]
    assert_close(state, run(jax.jit(optax_step()), start(), batches(3))[0])


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, 3])
def test_the_steady_program_from_shapes_alone(steps):
    def scanned(state, ids):
        return jax.lax.scan(optax_step(CLIPPED), state, ids)

    step = sparse.jit(scanned if steps else optax_step(CLIPPED))
    state = jax.eval_shape(
        lambda: start(CLIPPED, {"embed": jnp.ones((10**8, 4)), "w": jnp.ones(4)})
    )
    ids = jax.ShapeDtypeStruct((steps, 64) if steps else (64,), np.int32)
    compiled = step.lower(state, ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000
    assert "optim_rules_step_rows" in compiled.as_text()
    assert not re.search(r"\[100000000[,\]]\S* copy\(", compiled.as_text())
    assert step.explain(state, ids).splitlines() == [
        "state/0/embed: 100,000,000 x 4, by row, exact (closed form), generated kernel, "
        "64 rows listed a step; nothing table-sized",
        "state/1/1/0/trace/embed: 100,000,000 x 4, by row, with state/0/embed",
    ]
