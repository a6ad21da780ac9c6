"""Meshes, and small models whose lookups work on each kind."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from training import changing

from optim_rules import sparse

MARKS = [
    pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices"),
    pytest.mark.usefixtures("standard_promotion", "by_row"),
]
X, ROWS, RNG = P("x"), 404, np.random.default_rng(0)
PARAMS = {"t": RNG.standard_normal((ROWS, 3), "float32"), "w": np.ones(3, "float32")}
SKEWED = (ROWS ** RNG.random((12, 16, 3))).astype("int32") - 1
ADAMW = optax.adamw(changing(0.05), eps=1e-2, weight_decay=0.3)
both_meshes = pytest.mark.parametrize("kind", ["auto", "explicit"])


def make_mesh(kind, shape=(4,)):
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], axis_types=(axis_type,) * len(shape))


def lookup(table, ids, **options):
    """As a user writes it. On an Explicit mesh the rows are divided as their ids are."""
    sharding = jax.typeof(ids).sharding
    return table.at[ids].get(
        out_sharding=sharding if sharding.mesh.explicit_axes else None, **options
    )


def pooled(params, ids):
    rows = lookup(params["t"], ids, mode="fill", fill_value=0, wrap_negative_indices=False)
    return jnp.sin(rows.sum(-2) * params["w"] + 1).mean()


def placed(mesh, params, spec):
    def place(path, x):
        return jax.device_put(x, NamedSharding(mesh, P() if "w" in str(path) else spec))

    return jax.tree.map_with_path(place, params)


def bag(table, ids, **options):
    explicit = jax.sharding.get_abstract_mesh().explicit_axes and "offsets" not in options
    return sparse.embedding_bag(table, ids, out_sharding=P("x") if explicit else None, **options)


def several(params, ids):
    rows = (lookup(t, ids[:, k % 3 :] % len(t)).sum(1) for k, t in enumerate(params["t"]))
    return jnp.sin(sum(rows) * params["w"]).mean()


def tables(count):
    return PARAMS | {"t": [PARAMS["t"][: 40 + 100 * k] for k in range(count)]}
