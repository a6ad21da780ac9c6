"""An interrupt in a step loses no run."""

import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")


@pytest.mark.parametrize("prints", [False, True])
def test_an_interrupt_loses_nothing(prints, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def model(params, ids):
        if prints:
            jax.debug.callback(lambda _: None, ids)
        return params["t"][ids].sum()

    trainer, ids = sparse.Trainer(model, optax.sgd(1.0), "t"), np.zeros(1, int)
    assert trainer.last_run is None
    run, steps = trainer.step(trainer.init({"t": jnp.zeros(2)}), ids)[0], 1
    interrupts = 0
    for delay in np.linspace(0.002, 0.01, 20):
        try:
            (timer := threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))).start()
            while timer.is_alive():  # Python drops an interrupt that lands in a finalizer.
                run, _ = trainer.step(run, ids)
                steps += 1
            timer.join()
        except KeyboardInterrupt:
            interrupts += 1
        run = trainer.last_run
        made = -int(trainer.params(run)["t"][0])
        assert made in (steps, steps + 1)
        steps = made
    assert interrupts > 10
    jax.jit(trainer.step)(run, ids)
    assert trainer.last_run is run
    trainer.step(run, ids)
    with pytest.raises(RuntimeError, match=r"trainer\.last_run"):
        trainer.step(run, ids)
