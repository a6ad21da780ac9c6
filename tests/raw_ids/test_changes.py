"""A server that applies each `changes` equals the table."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from steps import batches, loss, optax_step, params, start

from optim_rules import sparse
from optim_rules.sparse import IdMap, changes, id_keys

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")
ADAMW = optax.adamw(0.05, weight_decay=0.01)


@pytest.fixture(autouse=True)
def _several_parts(monkeypatch):
    monkeypatch.setattr("optim_rules._raw_ids.serving._CHUNK", 6_000)


def served(server, delta):
    for raw in delta.removed.tolist():
        del server[raw]
    server |= zip(delta.ids.tolist(), delta.rows)
    return np.stack([server[raw] for raw in sorted(server)])


@pytest.mark.quick("0.004")
@pytest.mark.parametrize("atol", [0.0, 0.004])
def test_rows_that_only_decay_are_sent_and_errors_do_not_add_up(atol):
    ours, dense = sparse.jit(optax_step(ADAMW)), jax.jit(optax_step(ADAMW))
    state, expected, server, sent, sizes = start(ADAMW), start(ADAMW), {}, None, []
    for ids in batches(12):
        state, expected = ours(state, ids)[0], dense(expected, ids)[0]
        delta, sent = changes(state[0]["embed"], sent, atol=atol)
        assert state[0]["embed"].is_unread  # There is no second table on the device.
        assert np.abs(served(server, delta) - expected[0]["embed"]).max() <= atol + 1e-5
        sizes.append(len(delta.ids))
    assert sizes[0] == 5000 and (sum(sizes) < 3 * 5000 if atol else sizes[-1] == 5000)
    assert not changes(state[0]["embed"], sent, atol=atol)[0].ids.size
    assert np.abs(served(server, delta) - state[0]["embed"]).max() <= atol


@pytest.mark.quick("False")
@pytest.mark.parametrize("exact", [True, False])
def test_a_runs_table(exact):
    trainer = sparse.Trainer(loss, ADAMW, "embed", exact=exact)
    run, server, sent = trainer.init(params()), {}, None
    for ids in batches(3):
        run, _ = trainer.step(run, ids)
        delta, sent = trainer.changes(run, "embed", sent)
        assert (served(server, delta) == trainer.params(run)["embed"]).all()
    assert delta.ids.tolist() == ([*range(5000)] if exact else sorted(set(ids)))


def test_with_a_map_it_sends_raw_ids_and_removes_the_evicted():
    rng = np.random.default_rng(0)
    everyone = np.sort(rng.integers(-(2**63), 2**63, 60))
    id_map, table, server, sent, removed = IdMap(24), jnp.zeros((24, 2)), {}, None, 0
    for _ in range(12):
        for raw in rng.choice(everyone, (3, 6)):  # Some come and go between two calls.
            id_map, _, _ = id_map.admit(id_keys(raw))
        table = table.at[rng.integers(24, size=3)].add(1)  # A new id's row may look the same.
        delta, sent = changes(table, sent, id_map)
        sent = flax.serialization.msgpack_restore(flax.serialization.to_bytes(jax.device_put(sent)))
        rows = id_map.lookup(id_keys(everyone))
        assert (served(server, delta) == table[rows[rows >= 0]]).all()
        assert sorted(server) == everyone[rows >= 0].tolist()
        assert delta.ids.dtype == delta.removed.dtype == np.int64
        removed += len(delta.removed)
    assert removed > 20


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_and_infinity_are_sent_once_and_an_old_record_stays_usable(dtype):
    _, first = changes(jnp.zeros(4, dtype), None)
    table = jnp.array([0.25, np.nan, np.inf, 1], dtype)
    for _ in range(2):
        delta, sent = changes(table, first, atol=0.5)
        assert delta.ids.tolist() == [1, 2, 3] and delta.rows.dtype == dtype
    assert not changes(table, sent, atol=0.5)[0].ids.size
    assert changes(table, sent)[0].ids.tolist() == [0]


def test_a_table_that_has_grown_or_is_divided():
    _, sent = changes(np.zeros((6, 2), np.float32), None)
    mesh = jax.make_mesh((4,), ("x",))
    table = jnp.zeros((8, 2), device=jax.NamedSharding(mesh, jax.P("x")))
    assert changes(table, sent)[0].ids.tolist() == [6, 7]


def test_bad_input():
    _, sent = changes(jnp.zeros((4, 2)), None)
    for arguments, message in [
        ((jnp.zeros((4, 2)), None, IdMap(5)), "4 rows, but the IdMap's capacity is 5"),
        ((jnp.zeros((4, 3)), sent), "record of a table of"),
        ((jnp.zeros(4), None, None, -1.0), "atol"),
        ((jnp.zeros(4), IdMap(4)), "takes .sent, id_map, atol"),
        (({"t": jnp.zeros(4)}, None), "one table"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            changes(*arguments)
