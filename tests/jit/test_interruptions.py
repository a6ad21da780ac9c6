"""A callback that raises, an interrupt or another thread loses nothing."""

import concurrent.futures
import signal
import threading

import jax
import numpy as np
import pytest
from helpers import assert_close
from steps import batches, in_a_scan, optax_step, run, start

from optim_rules import sparse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
STEP = optax_step()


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
