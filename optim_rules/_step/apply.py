"""Adding updates to parameters."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optim_rules._backends.movement import read_rows, write_rows
from optim_rules._rows.row_sparse import RowSparse, listing_of, summed
from optim_rules._rules.row import working_dtype
from optim_rules._step.listed_rows import Applied
from optim_rules._step.update import Update
from optim_rules._tree.checks import check_shape, leaves_like
from optim_rules._tree.nodes import shape_of
from optim_rules._tree.paths import Tree, flatten


def apply_gradients(
    tx: optax.GradientTransformation, grads: Tree, state: Tree, params: Tree, **extra_args: object
) -> tuple[Tree, Tree]:
    """`tx.update`, then `apply_updates`. Returns the new parameters and state.

    For this library's optimizers, and for tables under `sparse.lazy`, the two are one pass
    through memory. Any other `tx`, an `optax.chain` included, gives the same result in two.

    Args:
        tx: any gradient transformation.
        grads: dense or row-sparse gradients.
        state: that of `tx`.
        params: the parameters. Donate them and the state under `jit`.
        **extra_args: passed to `tx.update`.

    Examples:
        >>> tx, p = rules.sgd(0.5, momentum=0.9), jnp.ones(2)
        >>> apply_gradients(tx, jnp.array([1.0, 2.0]), tx.init(p), p)[0].tolist()
        [0.5, 0.0]
    """
    if params is None:
        raise TypeError("apply_gradients takes (tx, grads, state, params), and params is None.")
    if isinstance(tx.update, Update):
        updates, state = tx.update.run(grads, state, params, extra_args, fused=True)
    else:
        updates, state = tx.update(grads, state, params, **extra_args)
    return apply_updates(params, updates), state


def apply_updates(params: Tree, updates: Tree, *, key: jax.Array | None = None) -> Tree:
    """Adds dense and row-sparse updates to the parameters, which keep their dtypes.

    A leaf whose update is None is left alone, so this also replaces `eqx.apply_updates`.

    Args:
        params: the parameters. Donate them under `jit`, or each table is copied.
        updates: a tree like `params`.
        key: if given, rounding to a narrower parameter dtype is stochastic and unbiased, so that
            updates below a 16-bit parameter's resolution add up. Use a new key each step.

    Examples:
        >>> p, u = jnp.ones(10_000, jnp.bfloat16), jnp.full(10_000, -1e-3)
        >>> float(apply_updates(p, u).mean(dtype=jnp.float32))
        1.0
        >>> round(float(apply_updates(p, u, key=jax.random.key(0)).mean(dtype=jnp.float32)), 3)
        0.999
    """
    paths, leaves, structure = flatten(params)
    for i, update in enumerate(leaves_like(params, "the parameters", updates, "the updates")):
        if update is None or leaves[i] is None:
            continue
        if isinstance(update, Applied):
            leaves[i] = update.param
            continue
        check_shape(paths[i], "update", update, "parameter", shape_of(leaves[i]))
        param = jnp.asarray(leaves[i])
        update = update if isinstance(update, RowSparse) else jnp.asarray(update)
        if not jnp.issubdtype(param.dtype, jnp.inexact) and update.dtype != param.dtype:
            raise TypeError(
                f"At {paths[i]!r}, a {update.dtype} update would be truncated by the "
                f"{param.dtype} parameter. Give such a leaf the update None."
            )
        leaves[i] = _add(param, update, key, i)
    return structure.unflatten(leaves)


@jax.numpy_dtype_promotion("standard")
def _add(
    param: jax.Array, update: jax.Array | RowSparse, key: jax.Array | None, index: int
) -> jax.Array:
    is_narrow = param.dtype != working_dtype(param.dtype, update.dtype)
    if key is None or not (is_narrow and jnp.issubdtype(param.dtype, jnp.floating)):
        return (param + update).astype(param.dtype)
    key = jax.random.fold_in(key, index)
    if not isinstance(update, RowSparse):
        return _add_stochastically(param, update, key)
    update, axes = summed(update), listing_of(update).axes
    rows = _add_stochastically(read_rows(param, update.indices, axes), update.values, key)
    return write_rows(param, update.indices, rows, axes)


def _add_stochastically(param: jax.Array, update: jax.Array, key: jax.Array) -> jax.Array:
    """Picks one of the sum's two neighbours, each with the probability that keeps the mean."""
    wide = working_dtype(param.dtype, update.dtype)
    start = param.astype(wide)
    update = update.astype(wide)
    # The barrier stops XLA from skipping a rounding that is widened again at once.
    nearest = lax.optimization_barrier((start + update).astype(param.dtype))
    fixed = lax.stop_gradient(nearest)
    error = lax.stop_gradient((start - fixed.astype(wide)) + update)
    other = jnp.nextafter(fixed, jnp.where(error > 0, jnp.inf, -jnp.inf).astype(param.dtype))
    chance = error / (other.astype(wide) - fixed.astype(wide))
    jump = jax.random.uniform(key, param.shape, wide) < chance
    return nearest + jnp.where(jump, other - fixed, 0)
