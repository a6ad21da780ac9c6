"""A transformation that cannot be run on some rows only raises, and says why."""

import jax
import jax.numpy as jnp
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


@pytest.mark.slow
def test_a_catch_up_does_not_drop_a_custom_derivative(by_row):
    rounded = jax.custom_jvp(lambda x: jnp.round(64 * x) / 64)
    rounded.defjvp(lambda x, t: (rounded(*x), t[0]))

    def update(grads, trace, params):
        trace = jax.tree.map(lambda m, g: rounded(0.9 * m + g), trace, grads)
        return trace, trace

    tx = optax.GradientTransformation(optax.tree.zeros_like, update)
    trainer = sparse.Trainer(lambda p, x: x * p["embed"][1].sum(), tx, "embed")

    def trained(x):
        return trainer.params(trainer.step(trainer.init(start()), x)[0])["embed"].sum()

    with pytest.raises(TypeError, match="custom derivative"):
        jax.grad(trained)(1.0)
