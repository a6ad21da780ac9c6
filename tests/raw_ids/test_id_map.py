"""`IdMap`, against what its manual promises, and against a plain model of the hash table."""

import collections
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import assert_close
from jax.sharding import AxisType

from optim_rules import sparse
from optim_rules._backends.dispatch import run
from optim_rules._backends.key_operations import FindKeys, PlaceKeys
from optim_rules._jit.deferred import DeferredArray
from optim_rules.sparse import IdMap, id_keys

EXTREMES = [0, 1, -2, 2**31, 2**32 - 1, 2**32, -(2**32), 2**63 - 1, -(2**63)]


def stream(seed, count, size, distinct):
    """Batches of skewed ids of all 64 bits, with padding."""
    rng = np.random.default_rng(seed)
    ids = np.concatenate([[-1], EXTREMES, rng.integers(-(2**63), 2**63, distinct)])
    return ids[(len(ids) ** rng.random((count, size))).astype(int) - 1]


def buckets_of(raw, capacity):
    """The hash is a file format, so here it is once more, in Python's integers."""

    def mixed(x):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x ^ x >> shift) * factor % 2**32
        return x

    high, low = divmod(raw % 2**64, 2**32)
    hashes = (mixed(mixed((low + seed) % 2**32) ^ high) for seed in (0x9E3779B9, 0x7F4A7C15))
    firsts = (x % max(capacity - 1, 1) // 8 * 8 for x in hashes)
    return [range(first, min(first + 8, capacity - 1)) for first in firsts]


def modelled(capacity, batches):
    owners, used = {}, {}
    for now, batch in enumerate(batches.tolist(), 1):
        used |= {row: now for row, raw in owners.items() if raw in batch}
        rows, fresh = [], []
        for raw in batch:
            buckets = buckets_of(raw, capacity)
            own = [row for bucket in buckets for row in bucket if owners.get(row) == raw]
            free = max(([row for row in x if row not in owners] for x in buckets), key=len)
            old = sorted((r for x in buckets for r in x if used.get(r, now) < now), key=used.get)
            row = -1 if raw == -1 else [*own, *free, *old, -1][0]
            if row >= 0:
                owners[row], used[row] = raw, now
            rows.append(row)
            fresh.append(-1 if own else row)
        yield rows, fresh


@pytest.mark.quick("kernels-*", "xla-2", "xla-30", "accelerator-30")
@pytest.mark.parametrize("capacity", [1, 2, 9, 30, 200])
def test_each_back_end_follows_the_model(backend, capacity):
    batches, id_map = stream(capacity, 12, 40, 400), IdMap(capacity)
    admit = jax.jit(lambda id_map, keys: (*id_map.admit(keys), id_map.lookup(keys)))
    for raw, expected in zip(batches, modelled(capacity, batches)):
        id_map, rows, fresh, before = admit(id_map, id_keys(raw))
        assert (rows.tolist(), fresh.tolist()) == expected
        assert before.tolist() == [-1 if row in expected[1] else row for row in expected[0]]


def test_two_ids_never_share_a_row_and_the_last_is_nobodys():
    id_map, owners = IdMap(50), {}
    for raw in stream(0, 30, 60, 500).reshape(30, 5, 12):
        id_map, rows, fresh = id_map.admit(id_keys(raw))
        rows, fresh = np.asarray(rows), np.asarray(fresh)
        assert rows.shape == fresh.shape == raw.shape and rows.max() < 49
        assert len(set(fresh[fresh >= 0])) == (fresh >= 0).sum()
        owners |= zip(fresh[fresh >= 0], raw[fresh >= 0])
        assert [owners[row] for row in rows[rows >= 0]] == raw[rows >= 0].tolist()
        assert (id_map.lookup(id_keys(raw)) == rows).all()
    assert len(owners) == 49


@pytest.mark.parametrize("stride", [1, 8, 2**20, 2**32, 3**25])
def test_half_full_it_has_displaced_next_to_nothing(stride):
    raw, id_map = np.arange(50_000) * stride, IdMap(100_000)
    for part in np.split(raw, 5):
        id_map, _, _ = id_map.admit(id_keys(part))
    assert (id_map.lookup(id_keys(raw)) < 0).mean() < 0.001


@pytest.mark.quick("kernels")
def test_an_id_is_admitted_at_its_min_count_and_no_sooner(backend):
    id_map, seen = IdMap(5000, min_count=3), collections.Counter()
    admit = jax.jit(lambda *x: IdMap.admit(*x))
    for raw in stream(1, 8, 64, 300):
        seen.update(raw.tolist())
        id_map, rows, _ = admit(id_map, id_keys(raw))
        assert (rows >= 0).tolist() == [seen[x] >= 3 and x != -1 for x in raw.tolist()]


def test_a_forgotten_count_is_not_inherited():
    id_map = IdMap(64, min_count=2)
    for raw in np.arange(8000).reshape(8, -1):
        id_map, rows, _ = id_map.admit(id_keys(raw))
        assert rows.max() == -1


def test_the_count_of_calls_may_wrap_around(cpu_backend):
    batches, admit = stream(2, 12, 20, 200), jax.jit(lambda *x: IdMap.admit(*x))
    id_map = IdMap(30)._replace(calls=jnp.uint32(2**32 - 5))
    for raw, (expected, _) in zip(batches, modelled(30, batches)):
        id_map, rows, _ = admit(id_map, id_keys(raw))
        assert rows.tolist() == expected


def test_the_kernels_stay_inside_their_buffers():
    wild = jnp.array([-(2**31), -9, 4, 5, 2**31 - 1], np.int32)
    stored, last_used = IdMap(5).occupants
    search = FindKeys(stored, id_keys(np.arange(5)), jnp.stack([wild, wild[::-1]], 1))
    assert run(search).tolist() == [-1] * 5
    assert run(PlaceKeys(search, last_used, wild, jnp.uint32(1))).rows.max() < 4


def twice(id_map, keys):
    id_map, first, _ = id_map.admit(keys[:20])
    id_map, *second = id_map.admit(keys[10:])
    return id_map, (first, second, id_map.lookup(keys))


@pytest.mark.quick("1-0", "2-0")
@pytest.mark.parametrize("donated", [(), 0])
@pytest.mark.parametrize("min_count", [1, 2])
def test_under_sparse_jit_every_kept_map_is_jax_jits(min_count, donated):
    ours, theirs = sparse.jit(twice, donate_argnums=donated), jax.jit(twice)
    kept = [(IdMap(20_000, min_count), IdMap(20_000, min_count))]
    for keys in id_keys(stream(3, 5, 40, 100)):
        (a, got), (b, expected) = ours(kept[-1][0], keys), theirs(kept[-1][1], keys)
        assert_close(got, expected, 0, 0)
        assert_close(a.lookup(keys), expected[-1], 0, 0)
        assert isinstance(a.occupants.keys, DeferredArray) and a.occupants.keys.is_unread
        kept.append((a, b))
    for got, expected in kept[-1:] if donated == 0 else kept:
        assert_close(got, expected, 0, 0)


def test_in_a_loop_or_beside_a_callback_it_is_jax_jits_too():
    def step(id_map, keys):
        id_map, rows, _ = id_map.admit(keys[0])
        jax.debug.callback(lambda _: None, rows)
        return id_map, rows

    batches = id_keys(stream(4, 6, 40, 100)).reshape(2, 3, 40, 2)
    for function in step, lambda *x: jax.lax.scan(twice, *x):
        maps = []
        for jit in sparse.jit, jax.jit:
            first = jit(function)(IdMap(20_000), batches[0])
            maps.append((first, jit(function)(first[0], batches[1])))
        assert_close(*maps, 0, 0)


@pytest.mark.quick("1")
@pytest.mark.parametrize("min_count", [1, 3])
def test_a_call_that_does_not_donate_costs_the_batch(min_count):
    id_map = jax.eval_shape(lambda: IdMap(10**8, min_count))
    compiled = sparse.jit(twice).lower(id_map, id_keys(np.arange(64))).compile()
    memory = compiled.memory_analysis()
    assert (
        memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 1e5
    )
    assert "optim_rules_place_keys" in compiled.as_text()
    assert not [x for x in compiled.as_text().splitlines() if "00000000" in x and " copy(" in x]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_it_is_replicated(kind):
    batches = id_keys(stream(5, 3, 40, 100))
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("x",), axis_types=(kind,))):
        id_map = jax.device_put(IdMap(20_000, 2), jax.NamedSharding(mesh, jax.P()))
        for keys in batches:
            keys = jax.device_put(keys, jax.NamedSharding(mesh, jax.P("x")))
            id_map, rows, _ = id_map.admit(keys)
    plain = IdMap(20_000, 2)
    for keys in batches:
        plain, expected, _ = jax.jit(IdMap.admit)(plain, keys)
    assert_close((id_map, rows), (plain, expected), 0, 0)


@pytest.mark.parametrize("min_count", [1, 2])
def test_any_checkpoint_holds_it(min_count, tmp_path):
    first, second = id_keys(stream(6, 2, 200, 100))
    id_map, target = IdMap(20_000, min_count).admit(first)[0], IdMap(20_000, min_count)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "map", {"map": id_map})
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "map", {"map": target})["map"]
    from_flax = flax.serialization.from_bytes(target, flax.serialization.to_bytes(id_map))
    for restored in from_orbax, from_flax, pickle.loads(pickle.dumps(id_map)):
        assert_close(restored.admit(second), id_map.admit(second), 0, 0)


def test_keys_keep_every_bit():
    raw = [*EXTREMES, 2**64 - 2, 2**63 + 1]
    expected = [[x % 2**32, x % 2**64 >> 32] for x in raw]
    assert id_keys(raw).tolist() == expected
    assert id_keys(np.array(raw[-2:], np.uint64)).tolist() == expected[-2:]
    assert id_keys(np.int8(-1)).tolist() == id_keys(jnp.array(-1)).tolist() == [2**32 - 1] * 2
    assert id_keys(np.arange(6).reshape(2, 3).T)[..., 0].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert IdMap(9).admit(id_keys([]))[1].shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: id_keys([1.0, 2.0]), "must be integers"),
        (lambda: id_keys(np.ones(3)), "must be integers"),
        (lambda: id_keys(["a"]), "must be integers"),
        (lambda: id_keys([2**64]), "does not fit"),
        (lambda: jax.jit(id_keys)(np.arange(3)), "outside jit"),
        (lambda: IdMap(0), "capacity must be positive"),
        (lambda: IdMap(1e3), "capacity must be an integer"),
        (lambda: IdMap(9, min_count=0), "min_count must be positive"),
        (lambda: IdMap(9).admit(np.arange(2)), "id_keys"),
        (lambda: IdMap(9).lookup(np.ones((3, 2))), "id_keys"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
