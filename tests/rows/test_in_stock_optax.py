"""Sparse leaves in stock Optax, checked against dense training."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, densify, normal

import optim_rules as rules
from optim_rules import sparse
from optim_rules.sparse import RowSparse

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = {"embed": normal(0, 7, 3), "w": normal(1, 3)}
BATCHES = jnp.array([[1, 4, 1, 6], [2, 2, 0, 4], [5, 1, 3, 3], [0, 0, 0, 6]])


def loss(params, ids):
    return jnp.sin(params["embed"][ids] @ params["w"]).sum()


def poisoned(params, ids):
    return loss(params, ids) * jnp.where(ids[0] == 2, jnp.nan, 1)


def run(tx, gradient):
    def step(carry, ids):
        updates, state = tx.update(gradient(carry[0], ids), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), BATCHES)[0][0]


SCHEDULE = optax.linear_schedule(0.5, 0.1, 3)
# Adagrad is the same rule lazy or dense, so stock Optax is the reference.
WRAPPERS = {
    "chain": lambda lib: optax.chain(
        optax.clip_by_global_norm(0.5), lib.adagrad(SCHEDULE), optax.scale_by_schedule(SCHEDULE)
    ),
    "inject_hyperparams": lambda lib: optax.inject_hyperparams(lib.adagrad)(SCHEDULE),
    "apply_if_finite": lambda lib: optax.apply_if_finite(lib.adagrad(0.1), 2),
    "masked": lambda lib: optax.masked(lib.adagrad(0.1), sparse.labels("embed")),
    "static mask": lambda lib: optax.masked(lib.adam(0.1), {"embed": False, "w": True}),
    "partition": lambda lib: optax.partition(
        {"rows": lib.adagrad(0.1), "rest": optax.adamw(0.1)}, sparse.labels("embed", "rows", "rest")
    ),
}


@pytest.mark.quick("apply_if_finite-False", "partition-True")
@pytest.mark.parametrize(
    ("kind", "sum_duplicates"),  # Stock clipping needs the sums.
    [(kind, x) for kind in WRAPPERS for x in (True, False) if x or kind != "chain"],
)
def test_wrappers_equal_dense_training(kind, sum_duplicates):
    objective = poisoned if kind == "apply_if_finite" else loss
    gradient = sparse.grad(objective, "embed", sum_duplicates=sum_duplicates)
    assert_close(
        run(WRAPPERS[kind](rules), gradient), run(WRAPPERS[kind](optax), jax.grad(objective))
    )


REQUIRED = dict(
    learning_rate=0.1, decay=0.5, step_size=0.1, max_norm=0.5, max_delta=0.5, threshold=0.1,
    clipping=0.1, eta=0.1, gamma=0.5, key=0, l2_norm_clip=0.5, noise_multiplier=1.0, k=2,
    step_size_fn=SCHEDULE, weight_decay=0.1,
)  # fmt: skip


def optax_factories():
    for module in (optax, optax.contrib):
        for name, factory in vars(module).items():
            if not inspect.isfunction(factory):
                continue
            signature = inspect.signature(factory)
            needed = {k for k, p in signature.parameters.items() if p.default is p.empty}
            needed |= signature.parameters.keys() & {"key", "learning_rate", "weight_decay"}
            if (
                "GradientTransformation" in str(signature.return_annotation)
                and needed <= REQUIRED.keys()
            ):
                yield name, factory, {key: REQUIRED[key] for key in needed}


@pytest.mark.parametrize(
    "tx",
    [
        optax.add_noise(1.0, 0.5, key=jax.random.key(0)),
        optax.noisy_sgd(1.0, key=0),
        optax.clip_by_block_rms(0.1),
    ],
    ids=["noise", "noisy_sgd", "block rms"],
)
def test_what_would_see_only_the_listed_rows_raises(tx):
    with pytest.raises(TypeError, match="todense"):
        tx.update(RowSparse.from_rows([3], jnp.ones((1, 4)), 100), tx.init(jnp.ones((100, 4))))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_optax_transformation_equals_dense_or_raises():
    table, values = PARAMS["embed"], normal(3, 2, 4, 3)
    outcomes = {"equal": set(), "raises": set(), "differs": set()}
    for name, factory, kwargs in optax_factories():

        def updates(as_leaf, factory=factory, kwargs=kwargs):
            tx = factory(**kwargs)
            state, results = tx.init(table), []
            for ids, rows in zip(BATCHES, values):
                update, state = tx.update(as_leaf(RowSparse.from_rows(ids, rows, 7)), state, table)
                results.append(densify(update))
            return results

        try:
            got = jax.jit(lambda updates=updates: updates(lambda g: g))()
        except (TypeError, ValueError) as error:
            # Either the error names the way out, or dense gradients fail too.
            if not re.search(r"sparse\.lazy|RowSparse", str(error)):
                with pytest.raises(type(error)):
                    jax.eval_shape(lambda updates=updates: updates(densify))
            outcomes["raises"].add(name)
            continue
        expected = jax.jit(lambda updates=updates: updates(densify))()
        same = np.shape(got) == np.shape(expected) and np.allclose(got, expected, 1e-4, 1e-6)
        outcomes["equal" if same else "differs"].add(name)
    assert not outcomes["differs"]
    assert {"add_noise", "clip_by_block_rms"} <= outcomes["raises"]
    assert {"scale", "clip_by_global_norm"} <= outcomes["equal"] and "adam" in outcomes["raises"]
    assert sum(map(len, outcomes.values())) > 80
