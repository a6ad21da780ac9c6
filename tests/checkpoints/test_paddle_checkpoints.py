"""`from_paddle`: on stand-ins, and on files that Paddle writes."""

import time

import numpy as np
import pytest
from helpers import assert_close

import optim_rules as rules
from optim_rules.checkpoints import from_paddle
from optim_rules.dialects import paddle as dialect

frameworks = pytest.mark.frameworks
ONE = np.ones(1, "float32")


def model_of(value=ONE, **internal):
    return dict.fromkeys(internal, value) | {"StructuredToParameterName@@": internal}


def adam_state(internal, steps, betas=(0.9, 0.999)):
    state = {f"{internal}_moment{i}_0": ONE * i for i in (1, 2)}
    for i, beta in enumerate(betas, 1):
        state[f"{internal}_beta{i}_pow_acc_0"] = np.cumprod(np.full(steps + 1, beta, "f"))[-1:]
    return state


def test_slots_go_to_their_own_parameter():
    model = model_of(a="fc", b="fc_bias", tied="fc")
    for name in ("", "_bias"):  # The optimizer's.
        state = {f"fc{name}_velocity_0": ONE, f"fc_bias{name}_velocity_0": 2 * ONE}
        saved = from_paddle(model, state)
        assert saved.slots == {"velocity": {"a": 1, "b": 2}}
        assert list(saved.params) == ["a", "b"]


def test_master_weights_and_bfloat16():
    model = model_of(np.uint16([0x3F80]), a="p", b="q")  # 1 in bfloat16
    state = adam_state("p_fp32_master_0", 3) | {"master_weights": {"p": ONE * 1.001}}
    saved = from_paddle(model, state)
    assert [float(saved.params[name][0]) for name in "ab"] == [np.float32(1.001), 1]
    assert saved.step == 3 and list(saved.slots["moment1"]) == ["a"]


@pytest.mark.parametrize("steps", [0, 5, 2_000])
@pytest.mark.parametrize("beta2", [0.0, 0.5, 0.99, 0.9999])
def test_a_wrong_beta2_is_refused(beta2, steps):
    with pytest.raises(ValueError, match="not the run's"):
        from_paddle(model_of(w="p"), adam_state("p", steps), beta2=beta2)


def test_a_wrong_beta2_that_has_the_same_power_is_refused():
    with pytest.raises(ValueError, match="different steps"):
        from_paddle(model_of(w="p"), adam_state("p", 3, (0.9, 0.25)), beta2=0.5)


def test_an_underflowed_power_needs_the_step():
    model, state = model_of(w="p"), adam_state("p", 2_000, (0.9, 0.95))
    with pytest.raises(ValueError, match=r"underflowed.*step="):
        from_paddle(model, state, beta2=0.95)
    assert from_paddle(model, state, beta2=0.95, step=2_000).step == 2_000
    with pytest.raises(ValueError, match="step=9 is not the run's"):
        from_paddle(model, adam_state("p", 8, (0.9, 0.95)), beta2=0.95, step=9)
    scheduled = state | {"LR_Scheduler": {"last_epoch": 2_000}}
    assert from_paddle(model, scheduled, beta2=0.95).step == 2_000


def test_a_scheduler_that_is_not_at_the_step_is_named():
    with pytest.warns(UserWarning, match="'last_epoch': 2}, and the step is 8"):
        from_paddle(model_of(w="p"), adam_state("p", 8) | {"LR_Scheduler": {"last_epoch": 2}})


def test_parameters_keep_their_own_steps():
    saved = from_paddle(model_of(a="p", b="q"), adam_state("p", 5) | adam_state("q", 2))
    assert saved.step == 5 and saved.slots["step"] == {"a": 5, "b": 2}


def test_many_parameters_take_little_time():
    names, one = {f"w{i}": f"linear_{i}.w_0" for i in range(3_000)}, adam_state("", 50_000)
    state = {name + key: value for name in names.values() for key, value in one.items()}
    start = time.process_time()
    assert from_paddle(model_of(**names), state, beta2=0.999).step == 50_000
    assert time.process_time() - start < 10  # Matching every pair takes minutes.


@pytest.mark.parametrize(
    ("model", "state", "error", "message"),
    [
        ("model.pdparams", {}, TypeError, r"paddle\.load\('model\.pdparams'\)"),
        (model_of(w="p"), None, TypeError, "pdopt"),
        ({}, {}, ValueError, "empty"),
        ({"model": model_of(w="p")}, {}, TypeError, "'model' is not a tensor"),
        ({"w": ONE}, {}, ValueError, "keep_name_table"),
        (model_of(w="p"), {"p_moment_0": ONE, "q_moment_0": ONE}, ValueError, r"\['q_moment_0'\]"),
        (model_of(w="p"), {"p_moment_0": ONE, "p_moment_1": ONE}, ValueError, "two optimizers"),
        (model_of(a="p", b="p") | {"b": 2 * ONE}, {}, ValueError, "share the name"),
    ],
)
def test_wrong_arguments(model, state, error, message):
    with pytest.raises(error, match=message):
        from_paddle(model, state)


def test_a_regularizer_is_l2_or_refused():
    tx = dialect.sgd(1.0, 0.0, weight_decay=type("L2Decay", (), {"_coeff": 0.25})())
    assert tx.update(ONE, tx.init(ONE), 2 * ONE)[0].tolist() == [-1.5]
    with pytest.raises(ValueError, match="L1Decay is not supported"):
        dialect.sgd(weight_decay=type("L1Decay", (), {"_coeff": 0.25})())


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


def advance(layer, optimizer, steps, names=("weight", "bias")):
    """The gradient of a parameter is the parameter."""
    for _ in range(steps):
        sum((getattr(layer, name).astype("float32") ** 2).sum() / 2 for name in names).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)


def linear(paddle):
    paddle.seed(0)
    return paddle.nn.Linear(2, 3, bias_attr=paddle.nn.initializer.Constant(1.0))


def reloaded(paddle, layer, optimizer, folder, **options):
    paths = [str(folder / f"model.{kind}") for kind in ("pdparams", "pdopt")]
    for owner, path in zip((layer, optimizer), paths):
        paddle.save(owner.state_dict(), path)
    return [paddle.load(path, **options) for path in paths]


def assert_resumes(saved, tx, layer, optimizer):
    step = 3 if saved.step is None else saved.step
    params, state = saved.params, rules.import_slots(tx, saved.params, saved.slots, step)
    for _ in range(3):
        updates, state = tx.update(params, state, params)
        params = rules.apply_updates(params, updates)
    advance(layer, optimizer, 3)
    assert_close(params, {k: v.numpy() for k, v in layer.state_dict().items()}, 1e-5, 1e-5)


@frameworks
@pytest.mark.parametrize("name", [None, "my_optimizer"])
@pytest.mark.parametrize("kind", ["Adadelta", "Adagrad", "Adam", "Momentum", "RMSProp"])
def test_every_rule_resumes_with_l2decay(paddle, kind, name, tmp_path):
    layer, options = linear(paddle), dict(weight_decay=paddle.regularizer.L2Decay(0.5), name=name)
    optimizer = getattr(paddle.optimizer, kind)(0.1, parameters=layer.parameters(), **options)
    advance(layer, optimizer, 3)
    saved = from_paddle(*reloaded(paddle, layer, optimizer, tmp_path))
    build = getattr(dialect, "sgd" if kind == "Momentum" else kind.lower())
    assert_resumes(saved, build(0.1, **options), layer, optimizer)


@frameworks
@pytest.mark.parametrize("kind", ["Adamax", "ASGD", "NAdam", "RAdam", "Rprop"])
def test_another_rules_state_is_refused(paddle, kind, tmp_path):
    layer = linear(paddle)
    optimizer = getattr(paddle.optimizer, kind)(parameters=layer.parameters())
    advance(layer, optimizer, 3)
    saved = from_paddle(*reloaded(paddle, layer, optimizer, tmp_path))
    with pytest.raises(ValueError, match=kind):
        rules.import_slots(dialect.adam(), saved.params, saved.slots, 3)


@frameworks
def test_adamw_resumes_after_its_powers_underflow(paddle, tmp_path):
    layer = linear(paddle)
    optimizer = paddle.optimizer.AdamW(1e-4, beta2=0.95, parameters=layer.parameters())
    advance(layer, optimizer, 1_000)
    assert from_paddle(layer.state_dict(), optimizer.state_dict(), beta2=0.95).step == 1_000
    advance(layer, optimizer, 1_000)
    saved = from_paddle(*reloaded(paddle, layer, optimizer, tmp_path), beta2=0.95, step=2_000)
    assert_resumes(saved, dialect.adamw(1e-4, beta2=0.95), layer, optimizer)


@frameworks
def test_a_parameter_that_missed_steps_resumes(paddle, tmp_path):
    layer = linear(paddle)
    optimizer = paddle.optimizer.Adam(0.1, parameters=layer.parameters())
    advance(layer, optimizer, 4, ["weight"])
    advance(layer, optimizer, 1)
    saved = from_paddle(*reloaded(paddle, layer, optimizer, tmp_path))
    assert saved.slots["step"] == {"weight": 5, "bias": 1}
    assert_resumes(saved, dialect.adam(0.1), layer, optimizer)


@frameworks
@pytest.mark.parametrize("options", [{}, dict(return_numpy=True, keep_name_table=True)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_files(paddle, dtype, options, tmp_path):
    layer = linear(paddle)
    layer.to(dtype=dtype)
    optimizer = paddle.optimizer.Adam(parameters=layer.parameters(), multi_precision=True)
    # Paddle has no 16-bit step on a CPU, but it builds and saves the state.
    optimizer._create_accumulators(
        paddle.base.framework.Program().global_block(), layer.parameters()
    )
    optimizer._master_weights[layer.bias.name].set_value(np.full(3, 1.0001, "float32"))
    model, state = reloaded(paddle, layer, optimizer, tmp_path, **options)
    assert from_paddle(model, {}).params["bias"].tolist() == [1, 1, 1]
    saved = from_paddle(model, state)
    assert saved.step == 0 and saved.params["bias"][0] == np.float32(1.0001)
    rules.import_slots(dialect.adam(), saved.params, saved.slots, saved.step)
