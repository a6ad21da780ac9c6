"""`from_keras`: on stand-ins, and on models that Keras trains, saves and loads."""

from types import SimpleNamespace

import numpy as np
import optax
import pytest

import optim_rules as rules
from optim_rules.checkpoints import from_keras
from optim_rules.dialects import keras as dialect
from optim_rules.dialects import tf1

frameworks = pytest.mark.frameworks


def variable(path, value=0.0, constraint=None):
    return SimpleNamespace(
        path=path,
        name=path,
        numpy=lambda: np.float32([value]),
        constraint=constraint,
        overwrite_with_gradient=False,
    )


def stand_in(variables, kind="SGD", built_for=None, **config):
    """A model whose optimizer holds the momentum i + 1 for its i-th variable."""
    built_for = built_for or variables
    optimizer = type(kind, (SimpleNamespace,), {"__module__": "keras.src.optimizers"})(
        built=True,
        iterations=3,
        gradient_accumulation_steps=None,
        _trainable_variables=built_for,
        _use_weight_decay=lambda v: "bias" not in v.path,
        get_config=lambda: config,
        variables=[
            variable(f"{v.path.replace('/', '_')}_momentum", i + 1) for i, v in enumerate(built_for)
        ],
    )
    return SimpleNamespace(
        name="model", optimizer=optimizer, trainable_variables=variables, variables=variables
    )


def resuming(saved):
    return saved.slots.rules


def test_slots_follow_their_variables_when_names_collide():
    a, b, c = variable("a/b_c", 10), variable("a_b/c", 20), variable("a_b/c", 30)
    saved = from_keras(stand_in([a, b, c], built_for=[c, a, b]))
    assert saved.params == {"a/b_c": 10, "a_b/c": 20, "a_b/c_1": 30}
    assert saved.slots["momentum"] == {"a/b_c": 2, "a_b/c": 3, "a_b/c_1": 1}


def test_state_that_is_no_slot_is_never_dropped_in_silence():
    model = stand_in([variable("w")])
    model.optimizer.variables.append(variable("w_average"))
    with pytest.raises(ValueError, match=r"ignore=\['w_average'\]"):
        from_keras(model)
    assert from_keras(model, ignore=["w_average"]).slots == {"momentum": {"w": 1}}


def test_slots_carry_their_rule():
    assert resuming(from_keras(stand_in([variable("w")]))) == {"keras.sgd"}
    saved = from_keras(stand_in([variable("w")], "Lamb"))
    with pytest.raises(ValueError, match="Lamb"):
        rules.import_slots(dialect.sgd(momentum=0.9), saved.params, saved.slots, saved.step)


def test_exempt_parameters_form_a_group():
    variables = [variable("kernel"), variable("bias")]
    assert from_keras(stand_in(variables, weight_decay=0.1)).groups == [
        (["kernel"], {"weight_decay": 0.1}),
        (["bias"], {"weight_decay": 0.0}),
    ]
    with pytest.raises(ValueError, match="global_clipnorm spans both"):
        from_keras(stand_in(variables, weight_decay=0.1, global_clipnorm=1.0))


def test_what_cannot_be_carried_over_is_named():
    model = stand_in([variable("w", constraint=abs)])
    with pytest.raises(ValueError, match="'w': 'abs'"):
        from_keras(model)
    assert from_keras(model, ignore_constraints=True).step == 3
    model.variables[0].overwrite_with_gradient = True
    with pytest.raises(ValueError, match="overwrite_with_gradient"):
        from_keras(model)
    with pytest.raises(ValueError, match=r"also trains \['other'\]"):
        from_keras(stand_in([variable("w")], built_for=[variable("other")]))


def test_an_optimizer_that_lost_its_slots_is_refused():
    model = stand_in([variable("w")])
    model.optimizer._trainable_variables = []
    with pytest.raises(ValueError, match=r"drops the slots when it loads an \.h5"):
        from_keras(model)
    model.optimizer.built = False
    with pytest.raises(ValueError, match=r"optimizer\.build.* first"):
        from_keras(model)


def test_wrong_arguments():
    with pytest.raises(TypeError, match=r"load_model\(path\)"):
        from_keras("model.keras")
    with pytest.raises(TypeError, match="not a Keras 3 model"):
        from_keras(SimpleNamespace(trainable_variables=[np.zeros(1)]))
    with pytest.raises(ValueError, match="compile=True"):
        from_keras(SimpleNamespace(trainable_variables=[]))


@pytest.fixture
def keras():
    return pytest.importorskip("keras")


def network(keras, name=None, **options):
    x = keras.Input([2])
    return keras.Model(x, keras.layers.Dense(2, name="dense", **options)(x), name=name)


def gradients(model, step):
    rng = np.random.default_rng(step)
    return [rng.normal(size=v.shape).astype("float32") for v in model.trainable_variables]


def advance(model, steps):
    for step in steps:
        scale = np.float32(model.optimizer.scale_loss(1.0))
        model.optimizer.apply(
            [g * scale for g in gradients(model, step)], model.trainable_variables
        )


def trained(model, optimizer):
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    advance(model, range(3))
    return model


def reloaded(keras, model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def assert_resumes(saved, build, model):
    """Three more steps here and in the model that was never interrupted."""
    tx = optax.partition(
        {str(i): build(**arguments) for i, (_, arguments) in enumerate(saved.groups)},
        {name: str(i) for i, (names, _) in enumerate(saved.groups) for name in names},
    )
    params, state = saved.params, rules.import_slots(tx, saved.params, saved.slots, saved.step)
    for step in range(3, 6):
        updates, state = tx.update(dict(zip(saved.params, gradients(model, step))), state, params)
        params = rules.apply_updates(params, updates)
    advance(model, range(3, 6))
    for name, expected in zip(saved.params, model.trainable_variables, strict=True):
        np.testing.assert_allclose(params[name], expected.numpy(), 1e-5, 1e-5)


@frameworks
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adadelta", {}),
        ("Adagrad", {}),
        ("Adam", dict(amsgrad=True)),
        ("AdamW", {}),
        ("Ftrl", dict(l1_regularization_strength=0.1)),
        ("Lion", {}),
        ("RMSprop", dict(momentum=0.5, centered=True)),
        ("SGD", dict(momentum=0.9)),
    ],
)
def test_every_rule_resumes(keras, kind, options, tmp_path):
    model = trained(network(keras), getattr(keras.optimizers, kind)(0.1, **options))
    saved = from_keras(reloaded(keras, model, tmp_path))
    assert_resumes(saved, getattr(dialect, kind.lower()), model)


@frameworks
@pytest.mark.parametrize(
    ("kind", "tx"),
    [
        ("Nadam", dialect.adam()),
        ("Lamb", dialect.adam()),
        ("Lion", dialect.sgd(momentum=0.9)),
        ("Lion", tf1.sgd(0.1, 0.9)),
        ("Adagrad", tf1.adagrad(0.1)),
    ],
)
def test_another_rules_state_is_refused(keras, kind, tx, tmp_path):
    model = trained(network(keras), getattr(keras.optimizers, kind)())
    saved = from_keras(reloaded(keras, model, tmp_path))
    with pytest.raises(ValueError, match=kind):
        rules.import_slots(tx, saved.params, saved.slots, saved.step)


@frameworks
def test_an_h5_file_is_refused_and_a_weights_file_resumes(keras, tmp_path):
    model, again = trained(network(keras), keras.optimizers.Adam(0.1)), network(keras)
    model.save(tmp_path / "model.h5")
    with pytest.raises(ValueError, match="drops the slots"):
        from_keras(keras.saving.load_model(tmp_path / "model.h5", {"mse": "mse"}))
    model.save_weights(path := tmp_path / "model.weights.h5")
    again.compile(keras.optimizers.Adam(0.1), "mse")
    again.load_weights(path)
    with pytest.raises(ValueError, match=r"optimizer\.build"):
        from_keras(again)
    again.optimizer.build(again.trainable_variables)
    again.load_weights(path)
    assert_resumes(from_keras(again), dialect.adam, model)


@frameworks
def test_a_subclass_keeps_its_rule_unless_it_changes_the_step(keras):
    class Preset(keras.optimizers.Adam):
        def __init__(self):
            super().__init__(0.1)

    class Doubled(Preset):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, 2 * learning_rate)

    assert "keras.adam" in resuming(from_keras(trained(network(keras), Preset())))
    assert not resuming(from_keras(trained(network(keras), Doubled())))


@frameworks
def test_mixed_float16_resumes(keras, tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = trained(network(keras), keras.optimizers.Adam(0.1))
        loaded = reloaded(keras, model, tmp_path)
    finally:
        keras.config.set_dtype_policy("float32")
    assert isinstance(loaded.optimizer, keras.optimizers.LossScaleOptimizer)
    assert_resumes(from_keras(loaded), dialect.adam, model)


@frameworks
def test_nested_models_that_repeat_a_layer_name_resume(keras, tmp_path):
    x = keras.Input([2])
    model = keras.Model(x, network(keras, "right")(network(keras, "left")(x)))
    trained(model, keras.optimizers.Adam(0.1))
    saved = from_keras(reloaded(keras, model, tmp_path))
    assert list(saved.params)[::2] == ["left/dense/kernel", "right/dense/kernel"]
    assert_resumes(saved, dialect.adam, model)


@frameworks
def test_exclusions_from_weight_decay_resume(keras):
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model = trained(network(keras), optimizer)
    assert_resumes(from_keras(model), dialect.adamw, model)


@frameworks
def test_constraints_and_pending_gradients_are_named(keras, tmp_path):
    model = trained(network(keras, kernel_constraint="non_neg"), keras.optimizers.SGD())
    with pytest.raises(ValueError, match="'dense/kernel': 'NonNeg'"):
        from_keras(reloaded(keras, model, tmp_path))
    model = trained(network(keras), keras.optimizers.SGD(gradient_accumulation_steps=2))
    with pytest.raises(ValueError, match="accumulated 1 of"):
        from_keras(reloaded(keras, model, tmp_path))
