"""What exact mode cannot do raises, and says why."""

import jax
import jax.numpy as jnp
import optax
import pytest
from test_exact import loss, skewed_ids, start, wavy

import optim_rules as rules
from optim_rules import sparse
from optim_rules.dialects import pytorch


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda: pytorch.adam(weight_decay=0.1), "coupled L2"),
        (lambda: rules.adadelta(weight_decay=0.1), "coupled L2"),
        (lambda: pytorch.sgd(wavy, 0.9, weight_decay=0.1), "only at a constant rate"),
        (lambda: rules.sgd(jnp.array(0.1), 0.9), "learning_rate is a JAX array.*history"),
        (lambda: rules.rmsprop(0.1, decay=wavy), "schedule for decay"),
        (lambda: rules.adam(0.1, b2=0.5), r"below sqrt\(b2\)"),
        (lambda: optax.adam(0.1), "one of optim_rules's optimizers"),
        (lambda: optax.inject_hyperparams(rules.adam)(0.1), "inject_hyperparams, whose history"),
    ],
)
def test_what_cannot_be_exact_raises_at_construction(rule, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sparse.exact(rule(), "embed")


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
        (rules.adam(0.1), "exactly one sparse.exact"),
    ]:
        with pytest.raises(ValueError, match=message):
            sparse.catch_up(tx, chain.init(params))
    with pytest.raises(TypeError, match="not a chain around it"):
        sparse.flush(optax.chain(tx), params, tx.init(params))
    stale = tx.init(params)
    stale = stale._replace(inner=stale.inner._replace(count=jnp.int32(1)))
    with pytest.raises(ValueError, match=r"call sparse\.flush first"):
        rules.export_slots(tx, stale)
