"""What a release must keep: saved states and public signatures.

As a script, this adds what is new to the files in data/released. It never rewrites an entry.
"""

import inspect
import json

import flax.serialization
import jax
import jax.numpy as jnp
from helpers import FACTORIES, make, normal, train
from recordings import DATA

import optim_rules as rules
from optim_rules import dialects, primitives, sparse

STATES, SIGNATURES = DATA / "released/states.msgpack", DATA / "released/signatures.json"
PARAMS = {"embed": normal(0, 3, 2), "b": normal(1, 2)}
GRADS = {"embed": normal(2, 2, 3, 2), "b": normal(3, 2, 2)}

OPTIMIZERS = {
    **{name: make(name) for name in FACTORIES},
    **{
        f"{name} plain": make(name, momentum=0.0, centered=False, amsgrad=False)
        for name in FACTORIES
    },
    **{name: getattr(rules, name)(0.5) for name in primitives.__all__},
    "exact": sparse.exact(rules.rmsprop(0.1), "embed"),
}


def advance(name, params=PARAMS, state=None):
    return train(OPTIMIZERS[name], params, GRADS, state=state)


def signatures():
    modules = [rules, sparse, rules.checkpoints, *(getattr(dialects, d) for d in dialects.__all__)]
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    public["optim_rules.sparse.RowSparse.from_rows"] = public.pop(
        "optim_rules.sparse.RowSparse"
    ).from_rows
    return {
        name: [
            [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(function).parameters.values()
        ]
        for name, function in public.items()
        if callable(function)
    }


if __name__ == "__main__":
    states = flax.serialization.msgpack_restore(STATES.read_bytes()) if STATES.exists() else {}
    for name in OPTIMIZERS.keys() - states.keys():
        params, state = advance(name)
        entry = dict(params=params, state=state, later=advance(name, params, state)[0])
        states[name] = jax.tree.map(jnp.asarray, flax.serialization.to_state_dict(entry))
    STATES.write_bytes(flax.serialization.msgpack_serialize(states))
    pinned = json.loads(SIGNATURES.read_text()) if SIGNATURES.exists() else {}
    lines = [
        f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted((signatures() | pinned).items())
    ]
    SIGNATURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
