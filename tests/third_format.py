"""The checkpoints of format version 3 in data/released. As a script, this adds any that is new."""

import jax.numpy as jnp
import training
from flax import nnx
from recordings import DATA
from training import BATCHES, advance, loss, start

from optim_rules import sparse
from optim_rules.dialects import pytorch

FOLDER, SAVED = DATA / "released/third", 7
RUNS = {"tree": training.CHAIN, "ours": pytorch.rmsprop(0.01, momentum=0.9), "nnx": training.CHAIN}


class Model(nnx.Module):
    def __init__(self):
        self.embed, self.w = nnx.Param(start()["embed"]), nnx.Param(start()["w"])
        self.calls, self.rngs = nnx.BatchStat(jnp.zeros(())), nnx.Rngs(0)

    def loss(self, ids):
        self.calls[...] += 1
        return loss({"embed": self.embed[...], "w": self.w[...]}, ids)


def build(name):
    """A Trainer, its parameters, and the keywords of `init`. Each model counts its calls."""
    if name == "nnx":
        return sparse.Trainer(Model.loss, RUNS[name], "embed", average=0.9), Model(), {}

    def counted(params, calls, ids):
        return loss(params, ids), calls + 1

    trainer = sparse.Trainer(counted, RUNS[name], "embed", average=0.9, has_state=True)
    return trainer, start(), dict(model_state=jnp.zeros(()))


def result(name, trainer, run):
    both = trainer.params(run), trainer.params(run, averaged=True)
    if name != "nnx":
        return *both, trainer.model_state(run)
    return *({"embed": x.embed[...], "w": x.w[...]} for x in both), both[0].calls[...]


def densely(name, steps):
    return *training.densely(RUNS[name], start(), BATCHES[:steps])[::2], jnp.float32(steps)


if __name__ == "__main__":
    for name in RUNS:
        if not (FOLDER / name).exists():
            trainer, params, options = build(name)
            run = advance(trainer, trainer.init(params, **options), BATCHES[:SAVED])
            trainer.save(FOLDER / name, run)
