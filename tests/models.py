"""An NNX model with state, for the tests of gradients and of the Trainer."""

import jax
import jax.numpy as jnp
from flax import nnx


class Net(nnx.Module):
    def __init__(self, rows=9, dtype=None):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(rows, 4, dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.out = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, ids, rngs=None):
        return jnp.sin(self.out(self.dropout(self.norm(self.embed(ids)), rngs=rngs))).sum()


def arrays(*objects):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(plain, nnx.state(objects))
