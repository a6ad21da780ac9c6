"""Keras's own `fit` after `sparse.jit_keras`, beside stock Keras."""

import unittest.mock

import numpy as np
import pytest
from helpers import assert_close
from steps import deferred

from optim_rules import sparse
from optim_rules._jit import calls

pytestmark = pytest.mark.slow
IDS = (40 ** np.random.default_rng(0).random((100, 3))).astype(np.int32)


@pytest.fixture
def keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    if keras.backend.backend() != "jax":
        pytest.skip("Keras has been imported with another back end")
    return keras


def model_of(keras, optimizer, dtype="float32", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            keras.layers.Embedding(50_000, 4, dtype=dtype),
            keras.layers.Flatten(dtype=dtype),
            keras.layers.Dropout(0.1, dtype=dtype),
            keras.layers.Dense(1),
        ]
    )
    model.compile(optimizer(keras.optimizers), "mse", metrics=["mae"], **options)
    return model


SETTINGS = {
    "adam": (lambda x: x.Adam(0.01, epsilon=1e-3), {}),
    "several steps a call": (lambda x: x.SGD(0.1, 0.9), dict(steps_per_execution=3)),
    "clipped adamw": (lambda x: x.AdamW(0.01, 0.1, epsilon=1e-3, global_clipnorm=0.1), {}),
    "average": (lambda x: x.SGD(0.1, 0.9, use_ema=True), {}),
    "accumulation": (lambda x: x.RMSprop(0.01, gradient_accumulation_steps=2), {}),
    "float16": (lambda x: x.LossScaleOptimizer(x.SGD(0.1, 0.9)), dict(dtype="mixed_float16")),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SETTINGS)
def test_fit_evaluate_predict_callbacks_and_saving(keras, name, tmp_path, monkeypatch):
    starts = unittest.mock.Mock(wraps=calls.first_version)
    monkeypatch.setattr(calls, "first_version", starts)

    def train(prepare):
        model = model_of(keras, SETTINGS[name][0], **SETTINGS[name][1])
        prepare(model)
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
            keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
            keras.callbacks.TerminateOnNaN(),
        ]
        data = IDS, IDS[:, :1] % 2
        options = dict(epochs=2, verbose=0, shuffle=False, validation_data=data)
        history = model.fit(*data, 8, callbacks=callbacks, **options).history
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        scores = model.evaluate(*data, verbose=0), model.predict(IDS, verbose=0)
        return history, scores, loaded.get_weights()

    got, expected = train(sparse.jit_keras), train(lambda _: None)
    assert starts.call_count == 2  # It goes by row, and starts afresh after each validation.
    tolerance = 3e-3 if name == "float16" else 1e-5
    assert_close(got, expected, 10 * tolerance, tolerance)


def test_it_outlasts_another_compile_and_names_a_wrong_call(keras):
    model = model_of(keras, lambda x: x.SGD(0.1, 0.9))
    sparse.jit_keras(model)
    model.compile(keras.optimizers.SGD(0.1, 0.5), "mse")
    model.fit(IDS, IDS[:, :1], verbose=0)
    assert deferred(model.layers[0].embeddings.value)
    with pytest.raises(ValueError, match="compile first"):
        sparse.jit_keras(keras.Sequential())
    with pytest.raises(TypeError, match="Keras 3 model"):
        sparse.jit_keras(model.layers[0])
