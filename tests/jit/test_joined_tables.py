"""A group's tables are kept end to end, and no id or reader reaches a neighbour's rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, normal
from steps import ADAM, CLIPPED, MOMENTUM, WIDTH, assert_same, optax_step, run, start

from optim_rules import sparse

LENGTHS = 5_000, 4_100, 6_000
JOINED = "kept as one table"
# Both ends of each table, and the ids just beyond them.
EDGES = np.array([0, -1, *LENGTHS, *(n - 1 for n in LENGTHS), *(-n - 1 for n in LENGTHS)], np.int32)
BATCHES = np.random.default_rng(0).choice(EDGES, (8, 6))


def tables():
    return [normal(k, length, WIDTH) for k, length in enumerate(LENGTHS)]


def loss(tables, ids):
    first, second, third = tables
    filled = third.at[ids[:3]].get(mode="fill", fill_value=0.5)
    bags = second[ids.reshape(-1, 2)].mean(1)
    return jnp.sin(first[ids]).sum() + jnp.sin(bags * filled).sum() + jnp.cos(second[ids]).sum()


def buffers(arrays):
    return len({x.stand_in.unsafe_buffer_pointer() for x in arrays})


@pytest.mark.quick("kernels-clipped")
@pytest.mark.parametrize(
    "tx",
    [CLIPPED, ADAM, optax.chain(optax.add_decayed_weights(0.1), ADAM)],
    ids=["clipped", "adam", "ring"],
)
def test_ids_at_and_beyond_the_ends(tx, backend):
    _, state = assert_same(optax_step(tx, loss), lambda: start(tx, tables()), BATCHES)
    assert buffers(state[0]) == 1


@pytest.mark.slow
def test_donated_tables_are_freed_and_the_second_call_compiles_nothing(caplog):
    step, first = sparse.jit(optax_step(MOMENTUM, loss), donate_argnums=0), tables()
    state, _ = step(start(MOMENTUM, first), BATCHES[0])
    assert all(x.is_deleted() for x in first)
    with jax.log_compiles():
        state, _ = run(step, state, BATCHES[1:])
    assert "patch_and_step" not in caplog.text
    dense, _ = run(jax.jit(optax_step(MOMENTUM, loss)), start(MOMENTUM, tables()), BATCHES)
    assert_close(state, dense, 1e-8, 1e-8)


@pytest.mark.slow
def test_other_functions_take_some_of_the_tables_or_another_order():
    def program(jit):
        step = jit(optax_step(MOMENTUM, loss))
        of_two = jit(optax_step(MOMENTUM, lambda x, ids: jnp.sin(x[0][ids] * x[1][ids]).sum()))
        read = jit(lambda a, b, ids: (a[ids], b.at[ids].get(mode="fill", fill_value=2), b))
        state, _ = run(step, start(MOMENTUM, tables()), BATCHES[:4])
        seen = [read(state[0][2], state[1][0].trace[1], EDGES)]
        for part in slice(2), slice(1, 3), slice(None, None, -2):
            own = jax.tree.map(lambda x, part=part: x[part], state, is_leaf=is_list)
            seen.append(run(of_two, own, BATCHES[4:]))
            state, _ = step(state, BATCHES[0])
        turned = jax.tree.map(lambda x: x[::-1], state, is_leaf=is_list)
        return seen, run(step, turned, BATCHES), state

    def is_list(x):
        return isinstance(x, list)

    assert_close(program(sparse.jit), program(jax.jit), 1e-8, 1e-8)


def test_large_batches_keep_the_tables_apart_unless_they_are_joined_already():
    step, large = sparse.jit(optax_step(MOMENTUM, loss)), np.resize(EDGES, 6_000)

    def on_large(state):
        return sparse.jit(optax_step(MOMENTUM, lambda x, i: sum(t[i].sum() for t in x))).explain(
            state, large
        )

    assert JOINED not in on_large(start(MOMENTUM, tables()))
    assert JOINED in on_large(step(start(MOMENTUM, tables()), BATCHES[0])[0])


@pytest.mark.slow
def test_joined_tables_meet_a_batch_on_a_mesh():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    spread = [jax.device_put(x, jax.NamedSharding(mesh, jax.P("x"))) for x in BATCHES]

    def program(jit):
        step = jit(optax_step(MOMENTUM, loss))
        state, _ = run(step, start(MOMENTUM, tables()), BATCHES[:3])
        seen = [jit(loss)(state[0], spread[0])]
        for batch in spread[:3]:
            state, _ = step(state, batch)
            seen.append(jit(loss)(state[0], batch))
        return seen, state

    assert_close(program(sparse.jit), program(jax.jit), 1e-8, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("turns", [1, 2])
def test_a_frozen_table_behind_the_gradient_is_not_copied(turns):
    def step(state, frozen, ids):
        def loss(tables, ids):
            return sum(jnp.sin((table[ids] * frozen[ids + 1]).sum(-1)).sum() for table in tables)

        def add(total, own):
            return optax.tree.add(total, jax.grad(loss)(state[0], own)), None

        total = optax.tree.zeros_like(state[0])
        total = jax.lax.scan(add, total, ids)[0] if turns > 1 else add(total, ids[0])[0]
        updates, opt_state = MOMENTUM.update(total, state[1])
        return optax.apply_updates(state[0], updates), opt_state

    state, frozen = start(MOMENTUM, tables()), jnp.ones((500_000, WIDTH))
    memory = sparse.jit(step).lower(state, frozen, BATCHES[:turns]).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < frozen.nbytes / 4
