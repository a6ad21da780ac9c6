"""The saved states that every release must open.

As a script, this adds what is new to the files in data/released. It never rewrites an entry.
"""

import flax.serialization
import jax
import jax.numpy as jnp
import optax
from helpers import FACTORIES, make, normal, train
from recordings import DATA

import optim_rules as rules
from optim_rules import primitives, sparse

STATES = DATA / "released/states.msgpack"
RUNS = DATA / "released/runs.msgpack"
PARAMS = {"embed": normal(0, 3, 2), "b": normal(1, 2)}
GRADS = {"embed": normal(2, 2, 3, 2), "b": normal(3, 2, 2)}

OPTIMIZERS = {
    **{name: make(name) for name in FACTORIES},
    **{
        f"{name} plain": make(name, momentum=0.0, centered=False, amsgrad=False)
        for name in FACTORIES
    },
    **{name: getattr(rules, name)(0.5) for name in primitives.__all__},
}
# These were inside `sparse.exact`.
EXACT = {"exact": rules.rmsprop(0.1), "exact, stock": optax.rmsprop(0.1)}
TRAINERS = {
    name: sparse.Trainer(lambda p, i: jnp.sin(p["embed"][i] @ p["b"]), tx, "embed", **options)
    for name, (tx, options) in {
        "closed form": (rules.adam(0.1), {}),
        "replay and average": (optax.lion(0.1), dict(average=0.5)),
        "lazy": (rules.adam(0.1), dict(exact=False)),
    }.items()
}


def advance(name, params=PARAMS, state=None):
    return train((OPTIMIZERS | EXACT)[name], params, GRADS, state=state)


def advance_run(name, run=None):
    run = run or TRAINERS[name].init(PARAMS)
    for row in (0, 1):
        run, _ = TRAINERS[name].step(run, row)
    return run


if __name__ == "__main__":
    states = flax.serialization.msgpack_restore(STATES.read_bytes()) if STATES.exists() else {}
    for name in OPTIMIZERS.keys() - states.keys():
        params, state = advance(name)
        entry = dict(params=params, state=state, later=advance(name, params, state)[0])
        states[name] = jax.tree.map(jnp.asarray, flax.serialization.to_state_dict(entry))
    STATES.write_bytes(flax.serialization.msgpack_serialize(states))
    runs = flax.serialization.msgpack_restore(RUNS.read_bytes()) if RUNS.exists() else {}
    for name in TRAINERS.keys() - runs.keys():
        later = TRAINERS[name].params(advance_run(name, advance_run(name)))
        runs[name] = flax.serialization.to_state_dict(dict(run=advance_run(name), later=later))
    RUNS.write_bytes(flax.serialization.msgpack_serialize(runs))
