"""Operations on ids, on each path against NumPy, with ids on both sides of the table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, on_each_path

from optim_rules._backends.cpu import _generate, summing
from optim_rules._backends.dispatch import run
from optim_rules._backends.operations import GroupIds, NumberIds, SumRows
from optim_rules._backends.sources import Entries

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="kernels are for CPUs")


def stray_ids(rows, count):
    ids = np.random.default_rng(rows).integers(-3, rows + 3, count).astype("int32")
    ids[:2] = -(2**31), 2**31 - 1
    return ids, (ids >= 0) & (ids < rows)


def test_no_cache_can_take_one_operation_for_another_with_the_same_operands():
    assert jax.tree.structure(GroupIds(0, 1)) != jax.tree.structure(NumberIds(0, 1))


@pytest.mark.quick("500")
@pytest.mark.parametrize("rows", [0, 1, 500, 2**30])
def test_an_entrys_number_leads_to_its_id(rows):
    ids, listed = stray_ids(rows, 700)
    results = on_each_path(lambda ids: run(NumberIds(ids, jnp.int32(rows))), ids)
    for distinct, numbers in results:
        found = np.append(distinct, rows)[numbers]
        np.testing.assert_array_equal(found, np.where(listed, ids, rows))
    assert (results[0][0] < rows).sum() == len(set(ids[listed]))


@pytest.mark.quick("extent1-*")
@pytest.mark.parametrize(
    ("extent", "row"), [((1,), ()), ((3, 700), (70,)), ((300_001,), (1,)), ((5,), (2, 3))]
)
def test_a_table_of_sums(extent, row):
    ids, listed = stray_ids(np.prod(extent), 5000)
    values, expected = normal(0, 5000, *row), np.zeros((np.prod(extent), *row))
    np.add.at(expected, ids[listed], np.asarray(values)[listed])
    for got in on_each_path(lambda i, x: run(SumRows(i, Entries.stored(x), extent)), ids, values):
        np.testing.assert_allclose(got, expected.reshape(extent + row), 1e-5, 1e-4)


def test_sums_do_not_depend_on_how_the_rows_are_shared_out(monkeypatch):
    (ids, _), values, tables = stray_ids(99, 9000), normal(0, 9000, 32), []
    for ranges in (1, 7):
        monkeypatch.setattr(summing, "_RANGES", ranges)
        _generate.cache_clear()
        tables += [jax.jit(lambda x: run(SumRows(ids, Entries.stored(x), (99,))))(values)]
    np.testing.assert_array_equal(*tables)
