"""Whatever a program does between two calls, it gets the numbers of `jax.jit`."""

import concurrent.futures
import dataclasses
import gc
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from steps import ADAM, batches, deferred, loss, optax_step, params, run, start

from optim_rules import sparse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
STEP = optax_step()


def in_a_scan(state, ids):
    return jax.lax.scan(STEP, state, jnp.stack([ids, ids + 1]))


def both(program, tolerance=1e-8):
    got, expected = program(sparse.jit), program(jax.jit)
    assert_close(got, expected, tolerance, tolerance)


@pytest.mark.quick("one step")
@pytest.mark.parametrize("step", [STEP, in_a_scan], ids=["one step", "a scan"])
def test_keeping_every_state_and_stepping_one_twice(step):
    def program(jit):
        jitted, states = jit(step), [start()]
        for ids in batches(5):
            states.append(jitted(states[-1], ids)[0])
        twins = [jitted(states[k], batches()[7 - k])[0] for k in (5, 5, 4, 2)]
        return states, twins, [jitted(x, batches()[0]) for x in twins]

    both(program)


def counted(state, count):
    return state[0], (state[1][0]._replace(count=count), *state[1][1:])


def with_moments(state, **moments):
    return state[0], (state[1][0]._replace(**moments), *state[1][1:])


EDITS = {
    "set a row": lambda s: (s[0] | {"embed": s[0]["embed"].at[2].set(0)}, s[1]),
    "fresh slots": lambda s: start(ADAM, s[0]),
    "a slot in another's place": lambda s: with_moments(s, mu=s[1][0].nu),
    "count back": lambda s: counted(s, jnp.int32(1)),
    "the same count": lambda s: counted(s, s[1][0].count + 0),
    "a count that stops": lambda s: counted(s, jnp.int32(2**31 - 3)),
    "numpy": jax.device_get,
}


@pytest.mark.quick(
    "fresh slots",
    "a slot in another's place",
    "count back",
    "the same count",
    "a count that stops",
    "numpy",
)
@pytest.mark.parametrize("name", EDITS)
def test_editing_the_state(name, step=optax_step(ADAM)):  # noqa: B008
    def program(jit):
        state, _ = run(jit(step), start(ADAM), batches()[:4])
        return run(jit(step), EDITS[name](state), batches()[4:])

    both(program)


@pytest.mark.slow
def test_changing_the_rate_the_batch_and_the_step_function():
    tx = optax.inject_hyperparams(optax.sgd)(0.1, 0.9)
    other = optax.inject_hyperparams(
        lambda learning_rate, momentum: optax.sgd(learning_rate, momentum, True)
    )
    steps = [
        optax_step(tx),
        optax_step(tx, lambda p, ids: p["w"].sum()),
        optax_step(other(0.1, 0.9)),
    ]

    def program(jit):
        state = start(tx)
        for k, which in enumerate([0, 0, 1, 0, 2, 2, 0]):
            state[1].hyperparams["learning_rate"] = jnp.asarray(0.1 / (1 + k))
            state, _ = jit(steps[which])(state, batches()[k, : 8 - k // 6])
            if jit is sparse.jit and k == 3:  # So far the idle steps were alike.
                assert deferred(state)[0].version.steps_left == 2**30 - 5
        return state

    both(program)


def test_an_evaluation_costs_only_its_rows():
    def evaluate(state, ids):
        return loss(state[0], ids) + state[1][0].trace["embed"][ids].sum(), state

    def program(jit):
        state, scores = start(), []
        for ids in batches():
            score, state = jit(evaluate)(jit(STEP)(state, ids)[0], ids[::-1] + 1)
            scores.append(score)
        assert jit is jax.jit or [x.is_unread for x in deferred(state)] == [True, True]
        return state, scores

    both(program)


def test_donating_or_deleting_one_member_leaves_the_others():
    expected = run(jax.jit(STEP), start(), batches(3))[0][1]
    for use in (jax.jit(jnp.sin, donate_argnums=0), lambda x: x.delete()):
        state, _ = run(sparse.jit(STEP), start(), batches(3))
        use(state[0]["embed"])
        assert state[0]["embed"].is_deleted()
        with pytest.raises((RuntimeError, ValueError), match="deleted"):
            sparse.jit(STEP)(state, batches()[0])
        assert_close(state[1], expected)

    step = sparse.jit(lambda p, opt_state, ids: STEP((p, opt_state), ids)[0], donate_argnums=0)
    old = step(*step(*step(*start(), batches()[0]), batches()[1]), batches()[2])
    step(*step(*old, batches()[3]), batches()[4])
    assert old[0]["embed"].is_deleted()
    assert_close(old[1], expected)


@pytest.mark.quick("a scan")
@pytest.mark.parametrize("inner", [STEP, in_a_scan], ids=["one step", "a scan"])
def test_a_callback_that_raises_loses_nothing(inner):
    seen = []

    def check(row):
        seen.append(int(row))
        assert row != 99

    def step(state, ids):
        jax.debug.callback(check, ids[0], ordered=True)
        state, log = inner(state, ids)
        jax.debug.callback(check, -1, ordered=True)
        return state, log

    ours = sparse.jit(step)
    state, _ = run(ours, start(), batches(3))
    with pytest.raises(Exception, match="99"):
        jax.block_until_ready(ours(state, np.full(8, 99, np.int32)))
    assert seen[:7] == [x for ids in batches(3) for x in (ids[0], -1)] + [99]
    assert_close(state, run(jax.jit(inner), start(), batches(3))[0])


@pytest.mark.quick("a scan")
@pytest.mark.parametrize("inner", [STEP, in_a_scan], ids=["one step", "a scan"])
def test_an_interrupt_loses_nothing(inner, request):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, previous))
    step, inputs = sparse.jit(inner), batches(4)
    progress, interrupts = (run(step, start(), inputs)[0], 4), 0
    for delay in np.linspace(1e-4, 3e-3, 100):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            for _ in range(12):
                progress = step(progress[0], inputs[progress[1] % 4])[0], progress[1] + 1
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupts += 1
    assert interrupts > 10
    expected, _ = run(jax.jit(inner), start(), [inputs[k % 4] for k in range(progress[1])])
    assert_close(progress[0], expected, 1e-6, 1e-6)


def test_another_thread_may_read_while_steps_go_on():
    step, inputs, read = sparse.jit(STEP), batches(30), {}
    state, threads = start(), []
    for k, ids in enumerate(inputs):
        state, _ = step(state, ids)
        if k % 3 == 0:
            threads.append(
                threading.Thread(target=lambda k=k, x=state: read.update({k: jax.device_get(x)}))
            )
            threads[-1].start()
    for thread in threads:
        thread.join()
    assert_close(
        read, {k: run(jax.jit(STEP), start(), inputs[: k + 1])[0] for k in range(0, 30, 3)}
    )


@pytest.mark.slow
def test_memory_is_the_state_and_its_stamps_and_a_kept_table_costs_one_copy():
    def tables_alive():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays() if x.shape[:1] == (rows,)) / (rows * 32)

    rows, step = 6_001, sparse.jit(STEP)
    state, _ = run(step, start(first=params(rows)), batches(2))
    address = deferred(state)[0].stand_in.unsafe_buffer_pointer()
    for ids in batches(200):
        state, _ = step(state, ids)
    assert (
        tables_alive() == 2.125 and deferred(state)[0].stand_in.unsafe_buffer_pointer() == address
    )
    best = state[0]
    for ids in batches(3):
        state, _ = step(state, ids)
    assert tables_alive() == 3.125
    del best, state
    assert tables_alive() == 0


def test_threads_may_branch_from_one_state():
    ours, dense = sparse.jit(optax_step()), jax.jit(optax_step())
    state, expected = (run(step, start(), batches(2))[0] for step in (ours, dense))
    branches = [batches(3, size) for size in (4, 5, 6)] * 4
    with concurrent.futures.ThreadPoolExecutor(3) as pool:

        def branch(inputs):
            with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
                return run(ours, state, inputs)

        for inputs, got in zip(branches, pool.map(branch, branches)):
            assert_close(got, run(dense, expected, inputs), 1e-8, 1e-8)


def test_a_call_like_the_last_sees_another_type_setting_or_static_argument():
    @dataclasses.dataclass(unsafe_hash=True)
    class Options:
        rate: float

    def step(table, scale, options):
        fade = 0.5 if jax.config.jax_default_matmul_precision == "highest" else 0.25
        return (fade * table).at[3].add(options.rate), scale * 2

    # On JAX 0.10, `jax.jit` itself misses a static argument that is changed in place.
    ours, dense = (jit(step, static_argnums=2) for jit in (sparse.jit, jax.jit))
    options = Options(1.0)
    table = expected = params()["embed"]

    def check(scale):
        nonlocal table, expected
        for _ in range(3):
            (table, got), (expected, doubled) = (
                ours(table, scale, options),
                dense(expected, scale, options),
            )
            assert got.dtype == doubled.dtype
        assert_close(table, expected, 1e-9, 1e-12)

    check(jnp.float32(1))
    check(jnp.int32(1))
    with jax.default_matmul_precision("high"):
        check(jnp.int32(1))
    check(jnp.int32(1))
    options.rate = 100.0
    check(jnp.int32(1))
