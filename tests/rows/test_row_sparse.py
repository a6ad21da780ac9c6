"""RowSparse and the row helpers, against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from jax.experimental import checkify

import optim_rules as rules
from optim_rules import sparse
from optim_rules._backends.accelerator import runs
from optim_rules._backends.xla import duplicates
from optim_rules.sparse import RowSparse


def draw(seed):
    """Ids of a random shape and dtype, with duplicates and NaN-filled padding."""
    rng = np.random.default_rng(seed)
    num_rows = int(rng.choice([1, 5, 100]))
    shape = [(), (0,), (7,), (3, 4), (300,)][seed % 5]
    row = [(), (3,), (2, 2)][seed % 3]
    ids = rng.integers(-1, num_rows + 1, shape).astype(rng.choice(["int8", "int32", "int64"]))
    values = rng.standard_normal(shape + row).astype("float32")
    listed = (ids >= 0) & (ids < num_rows)
    values[~listed] = np.nan
    dense = np.zeros((num_rows, *row), "float32")
    np.add.at(dense, ids[listed], values[listed])
    return ids, values, num_rows, dense, list(dict.fromkeys(ids[listed].tolist()))


@pytest.mark.quick("*-[0-3]")
@pytest.mark.parametrize("seed", range(15))
def test_sums_and_updates_equal_numpy(seed, backend):
    ids, values, num_rows, dense, distinct = draw(seed)

    @jax.jit
    def everything(ids, values):
        both = [RowSparse.from_rows(ids, values, num_rows, sum_duplicates=s) for s in (True, False)]
        assert both[0].shape == dense.shape
        params = {"rows": [jnp.ones_like(dense)] * 2, "w": jnp.ones(2)}
        updates = {"rows": both, "w": jnp.ones(2)}
        applied = [apply(params, updates) for apply in (rules.apply_updates, optax.apply_updates)]
        return sparse.segment_sum_rows(ids, values, num_rows), both[0].todense(), applied

    (unique, sums), todense, applied = everything(ids, values)
    assert unique.tolist() == distinct + [num_rows] * (ids.size - len(distinct))
    assert_close(sums[: len(distinct)], dense[distinct], atol=1e-4)
    assert not sums[len(distinct) :].any()
    assert_close(todense, dense, atol=1e-4)
    assert_close(applied, [{"rows": [dense + 1] * 2, "w": np.full(2, 2)}] * 2, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("path", ["cpu", "accelerator"])
def test_each_platform_path_equals_a_loop(path, seed):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, [2, 9, 50, 1][seed], 293).astype("int32")
    keep, add = rng.random((2, 293, 2), "float32")
    add[5] = np.nan
    table = rng.random((50, 2), "float32")
    state, expected, sums = table.copy(), [], np.zeros_like(add)
    for i, row in enumerate(ids):
        expected.append(state[row].copy())
        state[row] = keep[i] * state[row] + add[i]
        sums[ids.tolist().index(row)] += add[i]
    first = np.array([ids.tolist().index(row) for row in ids], "int32")
    if path == "cpu":
        previous, last = duplicates.links(first)
        got = duplicates.before_each_entry(first, previous, table[ids], keep, add)
        assert last.tolist() == [row not in ids[i + 1 :] for i, row in enumerate(ids)]
        assert duplicates.first_entries(jnp.asarray(ids)).tolist() == first.tolist()
        np.testing.assert_allclose(duplicates.sum_to_first(first, add)[first], sums[first], 1e-5)
    else:
        order = np.argsort(ids, kind="stable")
        ordered = runs.opens(ids[order]), table[ids][order], keep[order], add[order]
        got = jax.jit(runs.before_each)(*ordered)[np.argsort(order)]
    np.testing.assert_allclose(got, expected, 1e-5)


@pytest.mark.slow
def test_64_bit_ids_with_related_halves_take_few_rounds_of_hashing(x64, monkeypatch):
    rounds = []

    def counted(condition, body, carry):
        while condition(carry):
            rounds.append(1)
            assert len(rounds) < 10
            carry = body(carry)
        return carry

    monkeypatch.setattr(jax.lax, "while_loop", counted)
    a = jnp.arange(65_536)
    assert (
        duplicates._first_by_hashing(a << 32 | a + 1) == jnp.arange(65_536, dtype="int32")
    ).all()
    assert rounds


def test_index_checks_raise_no_alarm(backend):
    tx, table = rules.adam(0.1), {"t": jnp.ones((50, 2))}

    def step(params, ids):
        grads = sparse.grad(lambda p: p["t"][ids].sum(), "t")(params)
        return optax.apply_updates(params, tx.update(grads, tx.init(params))[0])

    error, new = jax.jit(checkify.checkify(step, checkify.index_checks))(table, jnp.array([1, 1]))
    assert error.get() is None and new["t"][1, 0] == pytest.approx(0.9)


@pytest.mark.slow
@pytest.mark.parametrize("stride", [0, 1, 2**10, 2**15, 46_368])
def test_40960_ids_in_patterns_that_trouble_a_hash(stride, backend):
    ids = np.arange(40_960) // 2 * stride
    unique, sums = sparse.segment_sum_rows(ids, jnp.ones(40_960), 2**31 - 1)
    expected, counts = np.unique(ids, return_counts=True)
    assert unique[: len(expected)].tolist() == expected.tolist()
    assert sums[: len(expected)].tolist() == counts.tolist()


def test_unsummed_entries_keep_their_order():
    rows = RowSparse.from_rows([2, 0, -1, 2], [1.0, 2.0, np.nan, 4.0], 3, sum_duplicates=False)
    assert (rows.indices.tolist(), rows.values.tolist()) == ([2, 0, 3, 2], [1, 2, 0, 4])


def test_sixteen_bit_duplicates_are_summed_in_float32(backend):
    rows = RowSparse.from_rows(np.zeros(1024, int), jnp.ones(1024, jnp.bfloat16), 1)
    assert rows.todense().tolist() == [1024]


@pytest.mark.quick("kernels-*", "xla-int32")
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint8"])
def test_ids_outside_the_table_write_nothing_and_read_nan_under_jit(x64, dtype, backend):
    stray = dict(int32=-2, uint32=2**32 - 1, int64=2**32 + 1, uint8=255)[dtype]
    ids, values = jnp.array([stray, 7, 2], dtype), jnp.array([1.0, 2.0, 3.0])

    @jax.jit
    def use(ids):
        table = jnp.arange(1.0, 5.0)
        rows = RowSparse.from_rows(ids, values, 4)
        return (
            rows.todense(),
            sparse.gather_rows(table, ids),
            sparse.scatter_rows(table, ids, -values),
        )

    np.testing.assert_equal(
        jax.device_get(use(ids)), ([0, 0, 3, 0], [np.nan, np.nan, 3], [1, 2, -3, 4])
    )
    error, _ = checkify.checkify(jax.jit(lambda i: sparse.check_indices(i, 7)))(ids)
    assert f"id {stray} is outside a table of 7 rows" in error.get()


def test_check_indices_accepts_padding():
    error, _ = checkify.checkify(lambda i: sparse.check_indices(i, 7))(jnp.array([-1, 0, 6, 7]))
    assert error.get() is None


def test_narrow_ids_reach_a_long_table():
    rows = RowSparse.from_rows(np.array([255], "uint8"), [1.0], 1000)
    assert np.flatnonzero(rows.todense()).tolist() == [255]


@pytest.mark.slow
def test_ids_are_right_in_a_table_of_more_than_2_to_the_31_elements():
    num_rows, width = 2**21 + 8, 2**10
    ids, values = jnp.array([num_rows - 1, 7, num_rows - 1]), jnp.ones((3, width), "uint8")
    add = jax.jit(lambda t, i: t + RowSparse.from_rows(i, values, num_rows), donate_argnums=0)
    table = add(jnp.zeros((num_rows, width), "uint8"), ids)
    rows = sparse.gather_rows(table, jnp.array([num_rows - 1, num_rows - 2, 7]))
    assert rows[:, -1].tolist() == [2, 0, 1]


def test_more_than_2_to_the_31_rows_use_64_bit_ids(x64, backend):
    ids = jnp.array([2**32 + 1, 1, 2**32 + 1])
    unique, sums = sparse.segment_sum_rows(ids, jnp.ones(3), 2**33)
    assert (unique.tolist(), sums.tolist()) == ([2**32 + 1, 1, 2**33], [2, 1, 0])


def test_a_numpy_table_takes_a_sparse_update():
    assert (np.ones(2, "float32") + RowSparse.from_rows([1], [2.0], 2)).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("indices", "values", "num_rows", "error", "message"),
    [
        ([0.0], [1.0], 3, TypeError, "integer dtype, got float"),
        ([True], [1.0], 3, TypeError, "integer dtype, got bool"),
        ([0, 1, 2], np.ones((4, 2)), 3, ValueError, r"\(4, 2\).*\(3,\)"),
        ([4], [1.0], 3, ValueError, "holds 4, outside a table of 3 rows"),
        (jnp.array([-2]), [1.0], 3, ValueError, "holds -2"),
        (np.array([2**32 + 1]), [1.0], 3, ValueError, "holds 4294967297"),
        ([0], [1.0], 2**31, ValueError, "jax_enable_x64"),
        ([0], [1.0], 3.0, TypeError, "num_rows must be a Python integer"),
        ([], [], 0, ValueError, "at least 1"),
    ],
)
def test_bad_rows(indices, values, num_rows, error, message):
    for build in (RowSparse.from_rows, sparse.segment_sum_rows):
        with pytest.raises(error, match=message):
            build(indices, values, num_rows)


def test_scatter_refuses_duplicates_and_other_widths():
    with pytest.raises(ValueError, match="row 1 more than once"):
        sparse.scatter_rows(jnp.zeros(3), jnp.array([1, 1]), jnp.ones(2))
    with pytest.raises(ValueError, match=r"need \(1, 2\)"):
        sparse.scatter_rows(jnp.zeros((3, 2)), jnp.array([1]), jnp.ones((1, 1)))
