"""`from_tensorflow`: on stand-ins, and on files that TensorFlow writes."""

from types import SimpleNamespace

import numpy as np
import pytest

import optim_rules as rules
from optim_rules.checkpoints import from_tensorflow
from optim_rules.dialects import keras_legacy, tf1

frameworks = pytest.mark.frameworks
START, TARGET = np.float32([1, -2]), np.float32([3, 0.5])


def read(*keys, values=(), **options):
    """Reads a file in which the i-th key holds i."""
    arrays = {key: np.float32([i]) for i, key in enumerate(keys)} | dict(values)
    reader = SimpleNamespace(get_variable_to_shape_map=lambda: arrays, get_tensor=arrays.get)
    return from_tensorflow(reader, **options)


def read_adam(steps, global_step, betas=(0.9, 0.999), **options):
    values = {
        f"beta{i}_power": np.cumprod(np.full(steps + 1, beta, "float32"))[-1]
        for i, beta in enumerate(betas, 1)
    }
    values |= {} if global_step is None else {"global_step": np.int64(global_step)}
    return read("w", "w/Adam", "w/Adam_1", values=values, **options)


def test_two_optimizers_on_one_variable_need_a_choice():
    keys = "w", "w/RMSProp", "w/RMSProp_1", "w/RMSProp_2", "w/RMSProp_3"
    with pytest.raises(ValueError, match="ignore="):
        read(*keys)
    assert read(*keys, ignore="Prop(_1)?$").slots == {"rms": {"w": 3}, "momentum": {"w": 4}}
    for other in ("w/Momentum_1", "w/Adagrad", "w/ProximalAdagrad"):
        with pytest.raises(ValueError, match=other):
            read("w", "w/Momentum", other)


def test_a_scope_is_the_same_for_every_slot():
    saved = read("w", "train/w", "train/w/Momentum", "train/train/w/Momentum")
    assert saved.slots["momentum"] == {"w": 2, "train/w": 3}
    assert list(saved.params) == ["train/w", "w"]
    with pytest.raises(ValueError, match="no variable for it"):
        read("w", "v/Momentum")


def test_an_estimators_slots_stand_below_its_optimizer():
    values = {"global_step": np.int64(4), "training/Adagrad/learning_rate": np.float32(0.5)}
    saved = read("dnn/kernel", "training/Adagrad/dnn/kernel/accumulator", values=values)
    assert (saved.params, saved.slots) == ({"dnn/kernel": 0}, {"accumulator": {"dnn/kernel": 1}})
    assert (saved.step, saved.groups) == (4, [(["dnn/kernel"], {"learning_rate": 0.5})])
    rules.import_slots(keras_legacy.adagrad(0.5), saved.params, saved.slots, saved.step)


def test_averages_are_not_taken_for_slots():
    saved = read("w", "w/Momentum", "w/ExponentialMovingAverage")
    assert list(saved.params) == ["w", "w/ExponentialMovingAverage"]


def test_berts_slots_are_read_but_are_not_adams():
    saved = read("w", "w/adam_m", "w/adam_v")
    assert saved.slots == {"m": {"w": 1}, "v": {"w": 2}}
    with pytest.raises(ValueError, match="AdamWeightDecay"):
        rules.import_slots(tf1.adam(), saved.params, saved.slots, 1)


@pytest.mark.parametrize("steps", [1, 7, 2_000, 50_000])
def test_adams_step_agrees_with_its_powers(steps):
    assert read_adam(steps, None).step == steps
    assert read_adam(steps, steps, (0.5, 0.9995)).step == steps
    for wrong in (0, 2 * steps):
        with pytest.warns(UserWarning, match=f"global_step is {wrong}"):
            assert read_adam(steps, wrong).step == steps


def test_a_step_that_needs_the_betas():
    with pytest.raises(ValueError, match="beta2="):
        read_adam(7, 14, (0.5, 0.99))
    with pytest.warns(UserWarning, match="global_step is 14"):
        assert read_adam(7, 14, (0.5, 0.99), beta2=0.99).step == 7
    assert read_adam(200_000, 200_000).step == 200_000
    with pytest.raises(ValueError, match="does not confirm"):
        read_adam(200_000, 0)


def test_wrong_arguments():
    with pytest.raises(TypeError, match=r"load_checkpoint\(path\)"):
        from_tensorflow("model.ckpt")
    for renamed in ("Adam", {"opt": "adam"}):
        with pytest.raises(ValueError, match="renamed must map"):
            read("w", "w/opt", renamed=renamed)
    with pytest.raises(ValueError, match="beta2 must be"):
        read_adam(1, 1, beta2=1)


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


def saver_run(tf, folder, *optimizers, scope="", steps=3):
    """A file saved after `steps` steps of every optimizer, and w after three more of the last."""
    v1 = tf.compat.v1
    with v1.Graph().as_default(), v1.Session() as session:
        w, count = v1.Variable(START, name="w"), v1.train.get_or_create_global_step()
        loss = tf.reduce_sum((w - TARGET) ** 2) / 2
        with v1.variable_scope(scope):
            updates = [optimizer.minimize(loss, count) for optimizer in optimizers]
        session.run(v1.global_variables_initializer())
        for update in updates * steps:
            session.run(update)
        path = v1.train.Saver().save(session, str(folder / "run"))
        for _ in range(3):
            session.run(updates[-1])
        return tf.train.load_checkpoint(path), session.run(w)


def assert_resumes(saved, tx, expected):
    params, state = saved.params, rules.import_slots(tx, saved.params, saved.slots, saved.step)
    for _ in range(3):
        updates, state = tx.update({"w": params["w"] - TARGET}, state, params)
        params = rules.apply_updates(params, updates)
    np.testing.assert_allclose(params["w"], expected, 1e-5)


@frameworks
@pytest.mark.parametrize("scope", ["", "OptimizeLoss"])
@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("Adadelta", "adadelta", {}),
        ("Adagrad", "adagrad", {}),
        ("Adam", "adam", dict(beta1=0.5, beta2=0.98)),
        ("Ftrl", "ftrl", dict(l1_regularization_strength=0.1)),
        ("Momentum", "sgd", dict(momentum=0.9)),
        ("RMSProp", "rmsprop", dict(momentum=0.5, centered=True)),
    ],
)
def test_every_rule_resumes(tf, kind, name, options, scope, tmp_path):
    optimizer = getattr(tf.compat.v1.train, f"{kind}Optimizer")(0.1, **options)
    reader, expected = saver_run(tf, tmp_path, optimizer, scope=scope)
    assert reader.has_tensor(f"{scope}/w/{kind}".lstrip("/"))
    assert_resumes(from_tensorflow(reader), getattr(tf1, name)(0.1, **options), expected)


@frameworks
def test_the_second_of_two_rmsprops_resumes(tf, tmp_path):
    build = tf.compat.v1.train.RMSPropOptimizer
    reader, expected = saver_run(tf, tmp_path, build(0.3, 0.5), build(0.1, momentum=0.5))
    with pytest.raises(ValueError, match="w/RMSProp_3"):
        from_tensorflow(reader)
    saved = from_tensorflow(reader, ignore="RMSProp(_1)?$")
    assert_resumes(saved, tf1.rmsprop(0.1, momentum=0.5), expected)


@frameworks
def test_the_second_of_two_adams_resumes_at_its_own_step(tf, tmp_path):
    build = tf.compat.v1.train.AdamOptimizer
    reader, expected = saver_run(tf, tmp_path, build(0.3, 0.5), build(0.1))
    with pytest.raises(ValueError, match="w/Adam_3"):
        from_tensorflow(reader)
    with pytest.warns(UserWarning, match="step is 3, but global_step is 6"):
        saved = from_tensorflow(reader, ignore="(Adam|Adam_1|power)$")
    assert_resumes(saved, tf1.adam(0.1), expected)


@frameworks
def test_the_step_is_found_after_beta1s_power_underflows(tf, tmp_path):
    optimizer = tf.compat.v1.train.AdamOptimizer(beta2=0.9995)
    assert from_tensorflow(saver_run(tf, tmp_path, optimizer, steps=1000)[0]).step == 1000


@frameworks
def test_ftrl_with_its_own_slot_names(tf, tmp_path):
    optimizer = tf.compat.v1.train.FtrlOptimizer(0.1, accum_name="z", linear_name="a")
    reader, expected = saver_run(tf, tmp_path, optimizer)
    assert_resumes(from_tensorflow(reader, {"z": "Ftrl", "a": "Ftrl_1"}), tf1.ftrl(0.1), expected)


def object_run(tf, folder, optimizer):
    w = tf.Variable(START)
    for step in range(6):
        if step == 3:
            path = tf.train.Checkpoint(w=w, optimizer=optimizer).save(str(folder / "run"))
        optimizer.apply_gradients([(w - TARGET, w)])
    return from_tensorflow(tf.train.load_checkpoint(path)), w.numpy()


@frameworks
def test_tensorflow_1s_adam_in_an_object_checkpoint(tf, tmp_path):
    saved, expected = object_run(tf, tmp_path, tf.compat.v1.train.AdamOptimizer(0.1))
    assert_resumes(saved, tf1.adam(0.1), expected)


@frameworks
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adadelta", dict(rho=0.5)),
        ("Adagrad", dict(decay=0.5)),
        ("Adam", dict(beta_1=0.5)),
        ("RMSprop", dict(momentum=0.5)),
        ("SGD", dict(momentum=0.9)),
    ],
)
def test_legacy_keras_resumes_with_the_saved_hyperparameters(tf, kind, options, tmp_path):
    legacy = pytest.importorskip("tf_keras").optimizers.legacy
    saved, expected = object_run(tf, tmp_path, getattr(legacy, kind)(0.1, **options))
    [(_, arguments)] = saved.groups
    assert_resumes(saved, getattr(keras_legacy, kind.lower())(**arguments), expected)


@frameworks
@pytest.mark.parametrize(("kind", "sign"), [("Nadam", "momentum_cache"), ("Adamax", "Adamax")])
def test_legacy_rules_with_adams_slots_are_refused(tf, kind, sign, tmp_path):
    legacy = pytest.importorskip("tf_keras").optimizers.legacy
    saved, _ = object_run(tf, tmp_path, getattr(legacy, kind)())
    with pytest.raises(ValueError, match=sign):
        rules.import_slots(keras_legacy.adam(), saved.params, saved.slots, saved.step)


@frameworks
@pytest.mark.parametrize("kind", ["Adagrad", "Adam"])
def test_legacy_keras_in_a_savers_file_resumes(tf, kind, tmp_path):
    legacy = pytest.importorskip("tf_keras").optimizers.legacy
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        w = tf.compat.v1.get_variable("w", initializer=START)
        with tf.name_scope("training"):
            step = getattr(legacy, kind)(0.1).get_updates(tf.reduce_sum((w - TARGET) ** 2), [w])
        session.run(tf.compat.v1.global_variables_initializer())
        for _ in range(3):
            session.run(step)
        path = tf.compat.v1.train.Saver().save(session, str(tmp_path / "model"))
        session.run(step)
        expected = session.run(w)
    saved = from_tensorflow(tf.train.load_checkpoint(path))
    tx = getattr(keras_legacy, kind.lower())(**saved.groups[0][1])
    state = rules.import_slots(tx, saved.params, saved.slots, saved.step)
    gradient = {"w": 2 * (saved.params["w"] - TARGET)}
    got, _ = rules.apply_gradients(tx, gradient, state, saved.params)
    np.testing.assert_allclose(got["w"], expected, 1e-5)
