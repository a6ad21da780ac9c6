"""A small training run on a mesh. As a script, it is one of two processes on loopback."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_rules as rules
from optim_rules import sparse

ROWS, WIDTH = 4000, 8
RNG = np.random.default_rng(0)
PARAMS = {"embed": RNG.standard_normal((ROWS, WIDTH), "float32"), "w": np.ones(WIDTH, "float32")}
BATCHES = (RNG.integers(0, 20, (4, 16)) * 199).astype("int32")
RULES = {
    "lazy": lambda: rules.rmsprop(0.01, momentum=0.9),
    "in turn": lambda: rules.dialects.caffe2.rowwise_adagrad(0.1),
    "stock": lambda: sparse.lazy(optax.adam(0.01)),
    "exact": lambda: rules.adamw(optax.linear_schedule(0.1, 0.01, 5), weight_decay=0.1),
    "exact momentum": lambda: rules.sgd(0.1, 0.9),
    "dense dialect": lambda: rules.dialects.keras.adam(0.01),
}


def loss(params, ids):
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    rows = params["embed"].at[ids].get(out_sharding=P("x") if explicit else None)
    return jnp.sin(rows * params["w"][None]).sum()


def train(rule, place=lambda x, spec: jnp.array(x), spec=None):
    """Returns the parameters, the state and the step's HLO."""
    chain = optax.chain(optax.clip_by_global_norm(5.0), RULES[rule]())
    params = {"embed": place(PARAMS["embed"], spec), "w": place(PARAMS["w"], P())}
    batches = [place(ids, P("x")) for ids in BATCHES]
    if rule.startswith("exact"):
        trainer = sparse.Trainer(loss, chain, "embed")
        run = trainer.init(params)
        hlo = jax.jit(trainer.step).lower(run, batches[0]).compile().as_text()
        for ids in batches:
            run, _ = trainer.step(run, ids)
        return trainer.params(run), trainer.opt_state(run), hlo

    def step(params, state, ids):
        grads = sparse.grad(loss, "embed", sum_duplicates=rule != "in turn")(params, ids)
        updates, state = chain.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = (chain.init if rule == "stock" else jax.jit(chain.init))(params)
    step = jax.jit(step, donate_argnums=(0, 1))
    hlo = step.lower(params, state, batches[0]).compile().as_text()
    for ids in batches:
        params, state = step(params, state, ids)
    return params, state, hlo


def train_on_mesh(rule, spec, axis_type):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), axis_types=(axis_type,))

    def place(x, spec):
        return jax.make_array_from_callback(
            x.shape, NamedSharding(mesh, spec), lambda i: x[i].copy()
        )

    with jax.set_mesh(mesh):
        return train(rule, place, spec)


def moves_a_table(hlo):
    collective = r"(all-gather|all-reduce|all-to-all|collective-permute)(-start)?\("
    sizes = "|".join(str(ROWS // n) for n in (1, 2, 4))
    return re.search(rf"= [^=]*\[({sizes})[,\]][^=]* {collective}", hlo)


if __name__ == "__main__":
    port, process, output = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, int(process), cluster_detection_method="deactivate"
    )
    params, _, hlo = train_on_mesh("exact momentum", P("x"), AxisType.Auto)
    assert not moves_a_table(hlo)
    np.save(output, np.concatenate([shard.data for shard in params["embed"].addressable_shards]))
