"""A transformation that cannot be run on some rows only raises, and says why."""

import jax.numpy as jnp
import optax
import pytest
from training import start

from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize(
    ("tx", "reason"),
    [
        (optax.lamb(0.1), "not elementwise"),
        (optax.adafactor(0.1), "not elementwise"),
        (optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1.0)), "not elementwise"),
        (optax.clip_by_block_rms(1.0), "number of rows"),
        (
            optax.stateless_with_tree_map(lambda g, p: g / jnp.array(g.shape).prod()),
            "number of rows",
        ),
        (optax.noisy_sgd(0.1, key=0), "noise"),
        (optax.stateless_with_tree_map(lambda g, p: g - g.max()), "not elementwise"),
        (optax.stateless_with_tree_map(lambda g, p: g / (g + 1).sum()), "not elementwise"),
        (optax.lbfgs(), "not elementwise"),
    ],
)
def test_a_transformation_that_mixes_rows_says_so(tx, reason):
    with pytest.raises(ValueError, match=f"mixes rows: .*({reason})"):
        sparse.exact(tx, "embed").init(start())
