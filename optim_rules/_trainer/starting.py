"""Making a run: afresh, from a dense loop's state, or from a checkpoint."""

import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_rules._state import AnyExactState, AveragedState, Run, Stateful
from optim_rules._step.update import Paths
from optim_rules._trainer.contents import contents, from_contents
from optim_rules._trainer.optimizer import Chain, with_own_remedies
from optim_rules._trainer.programs import Programs
from optim_rules._trainer.run import own_buffers, split, statistics
from optim_rules._trainer.store import Store
from optim_rules._trainer.strategy import found_tables
from optim_rules._tree.checks import differences
from optim_rules._tree.nodes import instances, is_array
from optim_rules._tree.paths import Tree, by_path, filled_from


def init(programs: Programs, params: Tree, batch: Tree, opt_state: Tree, model_state: Tree) -> Run:
    weights, rest = jax.tree.map(jnp.array, _model(programs, params, model_state))
    nnx: Any = sys.modules.get("flax.nnx")
    given = opt_state.opt_state if nnx and isinstance(opt_state, nnx.Optimizer) else opt_state
    chain = programs.chains.for_model(weights, rest, by_path(given))
    tables, state = _tables(programs, chain, weights, rest, batch), chain.dense.init(weights)
    if isinstance(state, AveragedState) and instances(optax.MultiStepsState, state):
        warnings.warn(
            "The moving average also moves in the steps in which optax.MultiSteps only "
            "accumulates. To average once for each update, use microbatches in its place.",
            stacklevel=3,
        )
    if isinstance(state, AveragedState) and given is not None:
        state = state._replace(inner=_like(state.inner, given))
    elif given is not None:
        state = _like(state, given)
    return run_of(chain, weights, rest, state, tables)


def restore(programs: Programs, store: Store, params: Tree, batch: Tree, model_state: Tree) -> Run:
    weights, rest = jax.tree.map(_as_type, _model(programs, params, model_state))
    chain = programs.chains.for_model(weights, rest, store.saved())
    tables = _tables(programs, chain, weights, rest, batch)
    state = jax.eval_shape(chain.dense.init, weights)
    leaves = store.read(contents(weights, rest, state))
    weights, rest, state = from_contents(weights, rest, state, leaves)
    return run_of(chain, weights, rest, state, tables)


def run_of(chain: Chain, weights: Tree, rest: Tree, state: Tree, tables: Paths) -> Run:
    """A run that owes nothing, from the state of dense training."""
    with with_own_remedies():
        return own_buffers(Run(weights, rest, chain.update.resumed(weights, state, tables)))


def _model(programs: Programs, params: Tree, model_state: Tree) -> tuple[Tree, Tree]:
    """A run's weights and rest."""
    (weights, rest), has_state = split(params, warn=True), programs.objective.has_state
    if has_state == (model_state is None):
        raise TypeError("Give model_state= if the Trainer has has_state=True, and only then.")
    if frozen := statistics(weights):
        warnings.warn(
            f"The parameters hold {frozen[0]!r}, which is a model's state, like Linen's "
            "batch_stats, and so is never updated. To keep it current, build the Trainer with "
            "has_state=True, and give it as model_state.",
            stacklevel=4,
        )
    return weights, Stateful(rest, model_state) if has_state else rest


def _tables(programs: Programs, chain: Chain, weights: Tree, rest: Tree, batch: Tree) -> Paths:
    if (tables := programs.named(weights)) is None and batch is None:
        raise TypeError(
            "To find the tables, the Trainer needs an example: pass batch=. Or name them, as in "
            'Trainer(loss_fn, tx, tables="embed").'
        )
    if tables is None:
        tables = found_tables(chain, weights, programs.objective.trace(weights, rest, batch))
    leaves = by_path(weights)
    narrow = [path for path in tables if leaves[path].ndim > 1 and leaves[path].shape[-1] % 128]
    if narrow and jax.default_backend() == "tpu":
        warnings.warn(
            f"On a TPU, a step on rows of {narrow} needs table-sized scratch, since their width is "
            "not a multiple of 128. Store such a table at the next multiple, and slice the rows "
            "after the lookup: table[ids][..., :width].",
            stacklevel=4,
        )
    return tables


def _like(fresh: Tree, given: Tree) -> Tree:
    """A copy of a dense loop's state, in the containers of a fresh one and on its devices."""
    if instances(AnyExactState, given):
        raise TypeError(
            "opt_state must be that of dense training. From sparse.exact, call sparse.flush, and "
            "give the parameters and the state's `inner`."
        )
    expected, leaves = by_path(fresh), by_path(given)
    if problems := differences(expected, leaves):
        raise ValueError(
            f"opt_state is not a state of this chain for these parameters: {problems}."
        )

    def copy(x: jax.Array, like: jax.Array) -> jax.Array:
        x = jnp.array(x, None if is_array(x) else jnp.result_type(like))
        is_placed = not isinstance(like, jax.core.Tracer) and getattr(like, "committed", False)
        return jax.device_put(x, like.sharding) if is_placed else x

    return filled_from(fresh, {path: copy(leaves[path], x) for path, x in expected.items()})


def _as_type(x: Any) -> jax.ShapeDtypeStruct:
    like = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=getattr(x, "sharding", None))
