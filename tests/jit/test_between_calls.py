"""Whatever a program does between two calls, it gets the numbers of `jax.jit`."""

import dataclasses
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from steps import ADAM, ROWS, batches, deferred, in_a_scan, loss, optax_step, params, run, start

from optim_rules import sparse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
STEP = optax_step()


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


def descends(state, ids, rate):
    grads = jax.grad(loss)(state[0], ids)
    return optax.tree.add_scale(state[0], -rate, grads), state[1]


def sets_rows(state, ids, _):
    return state[0] | {"embed": state[0]["embed"].at[ids].set(1.0)}, state[1]


def adagrad(state, ids, _):
    return optax_step(optax.adagrad(0.1))(state, ids)[0]


@pytest.mark.quick("*-descends-sets_rows")
@pytest.mark.parametrize(
    "first, second", [(descends, sets_rows), (adagrad, sets_rows), (adagrad, descends)]
)
@pytest.mark.parametrize("donated", [(), 0], ids=["kept", "donated"])
def test_another_function_steps_fewer_of_the_arrays(first, second, donated):
    def program(jit):
        state = start(optax.adagrad(0.1))
        for function, ids in zip([first, second] * 2, batches()):
            state = jit(function, donate_argnums=donated)(state, ids, 0.1)
        return state

    both(program)


@pytest.mark.slow
def test_a_row_that_is_set_after_a_step_of_nan_is_a_number():
    state = sparse.jit(descends)(start(), batches()[0], np.nan)
    table = sparse.jit(sets_rows, donate_argnums=0)(state, np.arange(2), 0)[0]["embed"]
    assert (table[:2] == 1).all() and np.isnan(table[2:]).all()


@pytest.mark.slow
def test_two_schedules_that_differ_only_in_an_array_inside_a_cond():
    def rule(rate):
        rates = jnp.full(100, rate)
        late = jax.jit(lambda count: rates[count])
        return optax.sgd(lambda count: jax.lax.cond(count < 2, lambda _: 0.01, late, count), 0.9)

    def program(jit):
        state, _ = run(jit(optax_step(rule(0.1))), start(rule(0.1)), batches()[:4])
        return run(jit(optax_step(rule(0.001))), state, batches()[4:])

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


@pytest.mark.skipif(
    (0, 8) <= jax.__version_info__ < (0, 12), reason="jax.jit itself now and then mixes them up"
)
def test_a_call_like_the_last_sees_another_dataclass_with_as_many_fields():
    def dataclass_with(rate):
        cls = dataclasses.make_dataclass("Options", ["x"], namespace=dict(rate=rate))
        return jax.tree_util.register_dataclass(cls)(jnp.ones(()))

    step = sparse.jit(lambda table, options: (0.5 * table).at[3].add(options.rate * options.x))
    table = jnp.zeros((ROWS, 4))
    for options in [dataclass_with(4.0)] * 3 + [dataclass_with(100.0)]:
        table = step(table, options)
    assert table[3, 0] == 0.5 + 1 + 2 + 100
