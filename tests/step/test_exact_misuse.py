"""What exact mode cannot do raises, and says why."""

import jax
import jax.numpy as jnp
import optax
import pytest
from training import loss, skewed_ids, start

import optim_rules as rules
from optim_rules import sparse

pytestmark = pytest.mark.usefixtures("standard_promotion")


def two_steps(tx, change=lambda updates: updates, wrap=lambda step: step):
    @wrap
    def step(params, state, row):
        grads = sparse.grad(lambda p: p["t"][row], "t", read=sparse.catch_up(tx, state))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, change(updates)), state

    return step(*step({"t": jnp.zeros(2)}, tx.init({"t": jnp.zeros(2)}), 0), 1)


@pytest.mark.quick("jit-optax", "eager-optim_rules")
@pytest.mark.parametrize("library", [rules, optax])
@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_another_rate_or_a_changed_update_raises(library, wrap):
    tx, again, other = (sparse.exact(library.sgd(rate, 0.5), "t") for rate in (1.0, 1.0, 10.0))
    params, state = two_steps(tx, wrap=wrap)
    with pytest.raises(ValueError, match="other arguments"):
        sparse.flush(other, params, state)
    with pytest.raises(ValueError, match="other arguments"):
        sparse.catch_up(other, state)(params)
    for _ in range(2):
        assert sparse.current_params(again, params, state)["t"].tolist() == [-1.5, -1]
    assert sparse.current_params(other, *sparse.flush(tx, params, state))["t"].tolist() == [
        -1.5,
        -1,
    ]

    with pytest.raises(ValueError, match="changed before it was applied"):
        two_steps(tx, lambda u: jax.tree.map(lambda x: 0.1 * x, u), wrap)
    chosen = two_steps(tx, lambda u: jax.tree.map(lambda x: jnp.where(x.sum() < 9, x, 0), u), wrap)
    assert sparse.current_params(tx, *chosen)["t"].tolist() == [-1.5, -1]


@pytest.mark.filterwarnings("ignore:.*share a jitted function")
def test_two_runs_may_share_a_jitted_function():
    snapshot = jax.jit(lambda run: jax.tree.map(jnp.copy, run))
    for rate in (1.0, 2.0):
        tx = sparse.exact(rules.sgd(rate, 0.5), "t")
        assert sparse.current_params(tx, *snapshot(two_steps(tx)))["t"].tolist() == [
            -1.5 * rate,
            -rate,
        ]


def test_an_injected_value_outside_exact_raises():
    tx = optax.inject_hyperparams(lambda rate: sparse.exact(rules.sgd(rate, 0.5), "t"))(1.0)
    params, fixed = {"t": jnp.zeros(2)}, sparse.exact(rules.sgd(1.0, 0.5), "t")
    with pytest.raises(TypeError, match="belongs inside"):
        sparse.flush(tx, params, tx.init(params))

    def step(state):
        grads = sparse.grad(lambda p: p["t"][0], "t", read=sparse.catch_up(fixed, state))(params)
        return tx.update(grads, state, params)[1]

    with pytest.raises(ValueError, match="inject_hyperparams inside"):
        jax.jit(step)(tx.init(params))


def test_an_optional_extra_argument_that_moves_idle_rows_raises():
    def update(updates, state, params, *, decay=0.0, **_):
        return jax.tree.map(lambda g, p: g + decay * p, updates, params), state

    tx = sparse.exact(optax.GradientTransformationExtraArgs(lambda _: (), update), "embed")
    grads = sparse.grad(loss, "embed")(start(), skewed_ids(1)[0])
    with pytest.raises(ValueError, match="optional extra argument"):
        tx.update(grads, tx.init(start()), start(), decay=0.1)


def test_misuse_raises_at_trace_time():
    tx, params, ids = sparse.exact(rules.adam(0.1), "embed"), start(), skewed_ids(1)

    def update(tx, gradient):
        jax.eval_shape(lambda p: tx.update(gradient(p, ids[0]), tx.init(p), p)[1], params)

    for gradient in (sparse.grad(loss, "embed"), jax.grad(loss)):
        with pytest.raises(ValueError, match=r"'embed' was taken at stale rows.*read="):
            update(tx, gradient)
    with pytest.raises(ValueError, match="would be trained lazily"):
        update(sparse.exact(rules.adagrad(0.1), "w"), sparse.grad(loss, "embed"))
    for front in (rules.add_decayed_weights(0.1), sparse.lazy(optax.add_decayed_weights(0.1))):
        with pytest.raises(ValueError, match="lazy stage in front"):
            update(optax.chain(front, optax.clip(1.0), tx), sparse.grad(loss, "embed"))
    for chain, message in [
        (optax.chain(tx, optax.scale(0.5)), "must come last"),
        (optax.named_chain(("z", tx), ("a", optax.scale(0.5))), "must come last"),
        (rules.adam(0.1), "holds no sparse.exact"),
    ]:
        with pytest.raises(ValueError, match=message):
            sparse.catch_up(tx, chain.init(params))
    with pytest.raises(TypeError, match=r"what sparse\.exact returned"):
        sparse.flush(rules.adam(0.1), params, tx.init(params))
    with pytest.raises(ValueError, match=r"\['embed'\] have None"):
        tx.update(params | {"embed": None}, tx.init(params), params)
    stale = tx.init(params)
    stale = stale._replace(inner=stale.inner._replace(count=jnp.int32(1)))
    with pytest.raises(ValueError, match=r"call sparse\.flush first"):
        rules.export_slots(tx, stale)
