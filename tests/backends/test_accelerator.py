"""The path of a GPU or TPU: what it lowers to, and its results when it is forced onto the CPU."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, normal
from training import changing, densely

import optim_rules as rules
from optim_rules import sparse
from optim_rules._backends.accelerator import runs
from optim_rules._backends.movement import write_rows

pytestmark = pytest.mark.usefixtures("standard_promotion", "by_row")
COSINE = optax.cosine_decay_schedule(1e-3, 10_000)
COUNTING = (
    r"\s*\S+ = stablehlo.constant .*\s*\S+ = stablehlo.compare +LT.*\s*stablehlo.return .*\s*"
)


def lowered_counts(function, *arguments):
    """How often each operation occurs in the program for a GPU, with its calls written out."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    bodies = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)\n  \}", text, re.DOTALL))

    def within(name):
        found = collections.Counter(re.findall(r"stablehlo\.(sort|while)\b", bodies[name]))
        for condition in re.findall(r"cond \{(.*?)\} do", bodies[name], re.DOTALL):
            found["open"] += not re.fullmatch(COUNTING, condition)
        for body, result in re.findall(r'\.scatter"(.*?)\}\) : .*? -> (\S+)', bodies[name], re.S):
            found["table scatter"] += bool(re.search(r"<9\d{4}x", result))
            found["float addition"] += "stablehlo.add" in body and result.endswith("f32>")
        return sum(map(within, re.findall(r"call @([\w.]+)", bodies[name])), found)

    return within("main")


def pooled(params, ids):
    rows = [table[own].sum(1) for table, own in zip(params["t"], ids)]
    return jnp.sin(jnp.stack(rows) * params["w"]).mean()


# The chain, whether it is exact, its arrays for each table, and its loops of unknown length.
COUNTED = {
    "lazy": (optax.adamw(COSINE), False, 3, 0),
    "exact": (optax.adamw(COSINE), True, 4, 0),
    "clipped": (optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1, 0.9)), True, 3, 0),
    "ours": (rules.adamw(COSINE), True, 4, 0),
    "endless schedule": (optax.adamw(lambda t: 1e-3 / jnp.sqrt(t + 1)), True, 4, 1),
    "ours, endless": (rules.adamw(lambda t: 1e-3 / jnp.sqrt(t + 1)), True, 4, 1),
    "replay": (optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1)), True, 4, 1),
    "in turn": (rules.dialects.caffe2.adagrad(0.1), False, 2, 0),
}


@pytest.mark.quick("lazy-5")
@pytest.mark.parametrize(("case", "count"), [("exact", 1), *((x, 5) for x in COUNTED)])
def test_a_group_takes_one_sort_and_a_scatter_for_each_array(case, count):
    tx, exact, arrays, open_loops = COUNTED[case]
    tables = [jax.ShapeDtypeStruct((90_000 + k, 8), jnp.float32) for k in range(count)]
    ids = [jax.ShapeDtypeStruct((64, 2 + k), jnp.int32) for k in range(count)]
    trainer = sparse.Trainer(pooled, tx, "t", exact=exact)
    run = jax.eval_shape(trainer.init, {"t": tables, "w": jnp.ones(8)})
    found = lowered_counts(trainer.step, run, ids)
    assert (found["sort"], found["open"], found["float addition"]) == (1, open_loops, 0)
    assert found["table scatter"] == arrays * count and found["while"] <= 3


def test_the_counts_can_fail():
    def function(table, ids):
        twice = jax.jit(jnp.sort)
        table = table.at[twice(twice(ids))].add(1)
        return jax.lax.fori_loop(0, 9, jnp.add, jax.lax.fori_loop(0, ids[0], jnp.add, table))

    found = lowered_counts(function, jnp.zeros(90_000), jnp.arange(3))
    assert found == {"sort": 2, "while": 2, "open": 1, "table scatter": 1, "float addition": 1}


@pytest.mark.quick("mean")
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_ragged_bags_add_in_a_fixed_order(mode):
    def gradient(params, ids, offsets):
        def loss(p):
            return jnp.sin(sparse.embedding_bag(p["t"], ids, offsets=offsets, mode=mode)).sum()

        value, grads = sparse.value_and_grad(loss, "t")(params)
        return value, grads["t"].values

    arguments = {"t": jnp.ones((9, 2))}, jnp.arange(7), jnp.array([0, 2, 2])
    assert not lowered_counts(gradient, *arguments)["float addition"]


def test_each_dropped_entry_of_a_scatter_has_its_own_index():
    jaxpr = jax.make_jaxpr(lambda ids: write_rows(jnp.zeros(9), ids, jnp.ones(5)))(jnp.arange(5))
    (scatter,) = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scatter")
    before = jaxpr.jaxpr.replace(outvars=scatter.invars[1:2], debug_info=jaxpr.jaxpr.debug_info)
    (indices,) = jax.core.eval_jaxpr(before, jaxpr.consts, jnp.array([7, -1, -1, 3, 9]))
    assert scatter.params["unique_indices"] and len(np.unique(indices)) == 5


@pytest.mark.quick("xla", "accelerator")
def test_a_maximum_of_wide_rows_keeps_nan(backend):
    table, ids = jnp.tile(jnp.array([[1], [jnp.nan], [2]]), 126), jnp.tile(jnp.arange(3), (120, 1))
    assert np.isnan(sparse.embedding_bag(table, ids, mode="max")).all()


@pytest.mark.quick("3-4100", "1-17")
@pytest.mark.parametrize("size", [1, 16, 17, 4100, 70_000])
@pytest.mark.parametrize("distinct", [1, 3, 3000])
def test_sums_of_runs_equal_numpy(distinct, size):
    rng = np.random.default_rng(size)
    keys, rows = np.sort(rng.integers(0, distinct, size)), rng.integers(-9, 9, (size, 2)) * 1.0
    rows[-1, 0] = np.nan
    starts = np.unique(keys, return_index=True)[1]
    got = jax.jit(runs.sums)([keys], rows)
    np.testing.assert_array_equal(got[starts], np.add.reduceat(rows, starts))


RULES = {
    "adamw": optax.adamw(changing(0.02), eps=1e-3, weight_decay=0.3),
    "finished schedule": optax.adamw(optax.linear_schedule(0.05, 0.01, 90), 0.5, eps=1e-3),
    "momentum": rules.sgd(0.05, 0.9),
    "scheduled momentum": optax.sgd(changing(0.05), 0.9, nesterov=True),
    "clipped": optax.chain(optax.clip_by_global_norm(0.01), optax.rmsprop(0.01, eps=1e-3)),
    "skipping": optax.apply_if_finite(optax.adagrad(0.1), 9),
    "replay": optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.01, eps=1e-3)),
    "injected": optax.inject_hyperparams(optax.adam)(changing(0.02), eps=1e-3),
    "ftrl": rules.ftrl(0.1, l1_regularization_strength=1e-3),
    "row-wise": rules.dialects.fbgemm.rowwise_adagrad(
        0.1, weight_decay=0.1, weight_decay_mode="l2"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", RULES)
def test_unequal_tables_of_one_group_equal_dense_training(case, x64, monkeypatch):
    monkeypatch.setenv("OPTIM_RULES_BACKEND", "accelerator")
    rng, lengths = np.random.default_rng(0), (90, 31)
    params = {"t": [normal(n, n, 3) for n in lengths], "w": jnp.ones(3)}
    ids = [(n ** rng.random((250, 6, 1 + n % 4))).astype(int) - 1 for n in lengths]
    trainer = sparse.Trainer(pooled, RULES[case], "t")
    run = trainer.flush(jax.lax.scan(trainer.step, trainer.init(params), ids)[0])
    expected = densely(RULES[case], params, ids, pooled)[:2]
    assert_close((run.stored, run.state.inner), expected, 1e-7, 1e-7)


def test_on_a_tpu_a_width_that_is_no_multiple_of_128_warns(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    trainer = sparse.Trainer(pooled, optax.sgd(0.1), "t")
    with pytest.warns(UserWarning, match=r"\['t/1'\] needs table-sized.*next multiple") as found:
        trainer.init({"t": [jnp.ones((4, 128)), jnp.ones((4, 96))], "w": jnp.ones(3)})
    assert len(found) == 1
