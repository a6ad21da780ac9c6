"""Making a run: afresh, from a dense loop's state, or from a checkpoint."""

import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules._plan.call import Key
from optim_rules._state import AnyExactState, AveragedState, Run, Stateful
from optim_rules._step.exact_plans import update_trace
from optim_rules._step.ledger import stamps_of
from optim_rules._step.update import Paths
from optim_rules._trainer.contents import contents, from_contents
from optim_rules._trainer.optimizer import Chain, with_own_remedies
from optim_rules._trainer.programs import Programs
from optim_rules._trainer.run import own_buffers, split
from optim_rules._trainer.store import Saved
from optim_rules._trainer.strategy import found_tables
from optim_rules._tree.checks import differences
from optim_rules._tree.nodes import instances, is_array
from optim_rules._tree.paths import Tree, by_path, filled_from, replace_by_path


def init(
    programs: Programs, params: Tree, batch: Tree, opt_state: Tree, model_state: Tree, average: Tree
) -> Run:
    weights, rest = jax.tree.map(jnp.array, _model(programs, params, model_state))
    nnx: Any = sys.modules.get("flax.nnx")
    given = opt_state.opt_state if nnx and isinstance(opt_state, nnx.Optimizer) else opt_state
    if programs.chains.average is None and average is not None:
        raise TypeError("average= needs a Trainer that keeps one: build it with average=0.999.")
    if programs.chains.average is not None and given is not None and average is None:
        raise TypeError(
            "opt_state does not hold the moving average. Pass it too: "
            "average=trainer.params(run, averaged=True), or average=params to start it afresh."
        )
    chain = programs.chains.for_model(weights, rest, by_path(given))
    tables = _tables(programs, chain, weights, rest, batch)
    state = chain.dense.init(weights)
    if given is not None:
        own = state.inner if isinstance(state, AveragedState) else state
        own = _like(own, given, "opt_state is not a state of this chain for these parameters")
        state = state._replace(inner=own) if isinstance(state, AveragedState) else own
    if average is not None:
        own = _like(state.average, split(average)[0], "average is not like the parameters")
        state = state._replace(average=optax.tree.cast_like(own, state.average))
    return run_of(chain, weights, rest, _in_own_dtypes(chain, weights, state), tables)


def restore(programs: Programs, params: Tree, batch: Tree, model_state: Tree, saved: Saved) -> Run:
    weights, rest = jax.tree.map(_as_type, _model(programs, params, model_state))
    chain = programs.chains.for_model(weights, rest, saved.types)
    tables = _tables(programs, chain, weights, rest, batch)
    state = jax.eval_shape(chain.dense.init, weights)
    leaves = saved.read(contents(weights, rest, state))
    weights, rest, state = from_contents(weights, rest, state, leaves)
    return run_of(chain, weights, rest, _in_own_dtypes(chain, weights, state), tables)


def run_of(chain: Chain, weights: Tree, rest: Tree, state: Tree, tables: Paths) -> Run:
    """A run that owes nothing, from the state of dense training."""
    with with_own_remedies():
        return own_buffers(Run(weights, rest, chain.update.resumed(weights, state, tables)))


def with_averaged_steps(chain: Chain, run: Run) -> Run:
    """Gives a ring of format 2 or 3 its last column, which says that the average moved."""

    def fresh(run: Run) -> Tree:
        return chain.update.resumed(run.stored, run.state.inner, stamps_of(run.state)).history

    def padded(ring: jax.Array, like: jax.Array) -> jax.Array:
        is_short = ring.shape[1] == like.shape[1] - 1
        return jnp.pad(ring, [(0, 0), (0, 1)], constant_values=1) if is_short else ring

    history = jax.tree.map(padded, run.state.history, jax.eval_shape(fresh, run))
    return run._replace(state=run.state._replace(history=history))


def _model(programs: Programs, params: Tree, model_state: Tree) -> tuple[Tree, Tree]:
    """A run's weights and rest."""
    (weights, rest), has_state = split(params), programs.objective.has_state
    if has_state == (model_state is None):
        raise TypeError("Give model_state= if the Trainer has has_state=True, and only then.")
    return weights, Stateful(rest, model_state) if has_state else rest


def _tables(programs: Programs, chain: Chain, weights: Tree, rest: Tree, batch: Tree) -> Paths:
    if (tables := programs.named(weights)) is None and batch is None:
        raise TypeError(
            "To find the tables, the Trainer needs an example: pass batch=. Or name them, as in "
            'Trainer(loss_fn, tx, tables="embed").'
        )
    if tables is None:
        tables = found_tables(chain, weights, programs.objective.trace(weights, rest, batch))
        programs.found[tuple(by_path(weights))] = set(tables)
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


def _in_own_dtypes(chain: Chain, weights: Tree, state: Tree) -> Tree:
    """Widens the slots that another chain kept narrower. Wider ones would lose digits."""
    fresh = by_path(jax.eval_shape(chain.dense.init, weights))
    others = {path: x for path, x in by_path(state).items() if x.dtype != fresh[path].dtype}
    if not others:
        return state
    # A chain may change a dtype in its first step, and then that one is its own too.
    trace = update_trace(chain.dense, weights)
    widened = {}
    for path, x in others.items():
        later = trace.outputs[Key("state", path)].aval.dtype
        if x.dtype == later:
            continue
        if not np.can_cast(x.dtype, later):
            raise ValueError(
                f"The state's {path!r} is {x.dtype}, but this chain keeps it as {later}. Build the "
                "chain with the dtypes of the run, or cast the state and give it to init."
            )
        widened[path] = x.astype(later)
    return replace_by_path(state, widened)


def _like(fresh: Tree, given: Tree, complaint: str) -> Tree:
    """A copy of a dense loop's state, in the containers of a fresh one and on its devices."""
    if instances(AnyExactState, given):
        raise TypeError(
            "opt_state must be that of dense training. From sparse.exact, call sparse.flush, and "
            "give the parameters and the state's `inner`."
        )
    expected, leaves = by_path(fresh), by_path(given)
    if problems := differences(expected, leaves):
        raise ValueError(f"{complaint}: {problems}.")

    def copy(x: jax.Array, like: jax.Array) -> jax.Array:
        x = jnp.array(x, None if is_array(x) else jnp.result_type(like))
        is_placed = not isinstance(like, jax.core.Tracer) and getattr(like, "committed", False)
        return jax.device_put(x, like.sharding) if is_placed else x

    return filled_from(fresh, {path: copy(leaves[path], x) for path, x in expected.items()})


def _as_type(x: Any) -> jax.ShapeDtypeStruct:
    like = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=getattr(x, "sharding", None))
