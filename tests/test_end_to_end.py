"""Whole runs as users make them: in a new process, on one device, with JAX's own settings.

The other tests compile without LLVM's optimizer. As a script, this is that process.
"""

import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import optim_rules as rules
from optim_rules import sparse

RATE = optax.cosine_decay_schedule(0.01, 300)
RUNS = {
    "closed form": lambda _: optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(RATE, eps=1e-4, weight_decay=0.1)
    ),
    "injected": lambda _: optax.inject_hyperparams(optax.adam)(RATE, eps=1e-4),
    "replay": lambda _: optax.chain(optax.add_decayed_weights(0.01), optax.adam(RATE, eps=1e-4)),
    "our rule": lambda library: library.rmsprop(1e-3, eps=1e-4, momentum=0.9),
}


def loss(params, ids):
    users, items = params["users"][ids[:, 0]], params["items"][ids].mean(1)
    return ((jax.numpy.tanh(users + items) @ params["w"] - 1) ** 2).mean()


def compare(name):
    rng = np.random.default_rng(0)
    shapes = dict(users=(9000, 70), items=(2000, 70), w=(70,))
    params = {k: rng.standard_normal(shape, "float32") / 8 for k, shape in shapes.items()}
    batches = (2000 ** rng.random((200, 64, 3))).astype("int32") - 1
    trainer, dense = sparse.Trainer(loss, RUNS[name](rules), ["users", "items"]), RUNS[name](optax)

    @jax.jit
    def step(params, state, ids):
        updates, state = dense.update(jax.grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    run, state = trainer.init(params), dense.init(params)
    for ids in batches:
        (run, _), (params, state) = trainer.step(run, ids), step(params, state, ids)
    for key, got in trainer.params(run).items():
        np.testing.assert_allclose(got, params[key], 1e-3, 1e-4)


@pytest.mark.quick("auto-*0")
@pytest.mark.parametrize(
    ("backend", "names"),
    [
        ("auto", ["closed form", "our rule"]),
        ("auto", ["injected", "replay"]),
        ("xla", ["our rule"]),
    ],
    indirect=["backend"],
)
def test_runs_with_default_settings_equal_dense_optax(backend, names):
    env = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    env["PYTHONPATH"] = os.path.dirname(rules.__path__[0])
    output = subprocess.check_output([sys.executable, __file__, *names], env=env, text=True)
    assert output.splitlines() == names


if __name__ == "__main__":
    for name in sys.argv[1:]:
        compare(name)
        print(name)
