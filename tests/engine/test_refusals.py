"""A transformation that cannot be run on some rows only raises, and says why."""

import optax
import pytest
from training import assert_equals_dense, loss, skewed_ids, start

from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize(
    ("tx", "reason"),
    [
        (optax.lamb(0.1), "not elementwise"),
        (optax.adafactor(0.1), "not elementwise"),
        (optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1.0)), "not elementwise"),
        (optax.noisy_sgd(0.1, key=0), "noise"),
        (optax.stateless_with_tree_map(lambda g, p: g - g.max()), "not elementwise"),
        (optax.stateless_with_tree_map(lambda g, p: g / (g + 1).sum()), "not elementwise"),
        (optax.lbfgs(), "extra arguments"),
    ],
)
def test_a_transformation_that_mixes_rows_says_so(tx, reason):
    with pytest.raises(ValueError, match=f"cannot be trained by row: .*({reason})"):
        sparse.Trainer(loss, tx, "embed").init(start())


@pytest.mark.quick("a mean")
@pytest.mark.parametrize(
    "tx",
    [optax.clip_by_block_rms(0.01), optax.stateless_with_tree_map(lambda g, p: g / g.size)],
    ids=["a mean", "a size"],
)
def test_one_that_depends_on_the_number_of_rows_is_right(tx, by_row):
    assert_equals_dense(
        optax.chain(tx, optax.sgd(1.0, 0.5)), start(), skewed_ids(5), tolerance=1e-5
    )
