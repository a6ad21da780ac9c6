"""Making a run: afresh, from a dense loop's state, or from a checkpoint."""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_rules._rules.row import working_dtype
from optim_rules._state import RoundedState, Run, Stateful, refuse_stale
from optim_rules._step.extra_args import first_update, placeholders
from optim_rules._trainer.contents import contents, from_contents
from optim_rules._trainer.dense_step import DenseStep
from optim_rules._trainer.optimizer import Chain, own_state, with_own_state
from optim_rules._trainer.programs import Programs
from optim_rules._trainer.run import own_buffers, split
from optim_rules._trainer.store import Saved
from optim_rules._tree.checks import differences
from optim_rules._tree.nodes import instances, is_array, map_instances
from optim_rules._tree.paths import (
    Leaves,
    Paths,
    Static,
    Tree,
    by_path,
    filled_from,
    replace_by_path,
)


def init(
    programs: Programs, params: Tree, batch: Tree, opt_state: Tree, model_state: Tree, average: Tree
) -> Run:
    weights, rest = jax.tree.map(jnp.array, model_of(programs, params, model_state))
    nnx = sys.modules.get("flax.nnx")
    given = opt_state.opt_state if nnx and isinstance(opt_state, nnx.Optimizer) else opt_state
    if programs.chains.average is None and average is not None:
        raise TypeError("average= needs a Trainer that keeps one: build it with average=0.999.")
    if programs.chains.average is not None and given is not None and average is None:
        raise TypeError(
            "opt_state does not hold the moving average. Pass it too: "
            "average=trainer.params(run, averaged=True), or average=params to start it afresh."
        )
    refuse_stale(given)
    chain = programs.chains.for_model(weights, rest, by_path(given))
    state = chain.init(weights)
    if given is not None:
        complaint = "opt_state is not a state of this chain for these parameters"
        state = with_own_state(state, copied_like(own_state(state), by_path(given), complaint))
        state = map_instances(RoundedState, _seeded_by_count, state)
    if average is not None:
        own = copied_like(
            state.average, by_path(split(average)[0]), "average is not like the parameters"
        )
        state = state._replace(average=optax.tree.cast_like(own, state.average))
    return started(programs, Run(weights, rest, state), batch)


def _seeded_by_count(state: RoundedState) -> RoundedState:
    """A run that goes on from another's state must not repeat its draws."""
    counts = (x for x in jax.tree.leaves(state.inner) if not x.ndim and x.dtype == np.int32)
    return state._replace(seed=next(counts, state.seed).astype(np.uint32))


def restore(programs: Programs, params: Tree, batch: Tree, model_state: Tree, saved: Saved) -> Run:
    weights, rest = jax.tree.map(_as_type, model_of(programs, params, model_state))
    chain = programs.chains.for_model(weights, rest, saved.types)
    state = jax.eval_shape(chain.init, weights)
    leaves = saved.read(contents(weights, rest, state))
    return started(programs, Run(*from_contents(weights, rest, state, leaves)), batch)


def started(programs: Programs, dense: Run, batch: Tree) -> Run:
    """A run that owes nothing, from the trees of dense training and an example batch."""
    dense = dense._replace(state=_in_own_dtypes(programs.chain(dense), dense.stored, dense.state))
    return run_of(programs, dense, _tables(programs, dense, batch))


def run_of(programs: Programs, dense: Run, tables: Paths) -> Run:
    """`started`, for tables that are known."""
    chain = programs.chain(dense)
    if chain.has_stamps:
        ledger = programs.finder.first_ledger(chain, dense.stored, dense.state, tables)
        dense = dense._replace(state=ledger.fresh(dense.stored, dense.state))
    return own_buffers(dense)


def model_of(programs: Programs, params: Tree, model_state: Tree) -> tuple[Tree, Tree]:
    """A run's weights and rest."""
    weights, rest = split(
        _computing_in_float32(params) if programs.objective.is_widened else params
    )
    has_state = programs.objective.has_state
    if has_state == (model_state is None):
        raise TypeError("Give model_state= if the Trainer has has_state=True, and only then.")
    return weights, Stateful(rest, model_state) if has_state else rest


def _computing_in_float32(model: Tree) -> Tree:
    """An `nnx.Embed` would cast its widened table back to the dtype that it was made with."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not instances(nnx.Module, model):
        return model
    model = nnx.clone(model)
    for _, module in nnx.iter_graph(model):
        if isinstance(module, nnx.Embed) and module.dtype == module.embedding.dtype:
            module.dtype = working_dtype(module.dtype)
    return model


def _tables(programs: Programs, dense: Run, batch: Tree) -> Paths:
    chain = programs.chain(dense)

    def found(run: Run, batch: Tree, extra: dict[str, jax.Array]) -> Static:
        del extra["value"]
        step = DenseStep(programs.objective, chain, run, batch, extra)
        return Static(frozenset(programs.finder.find(chain, step, run)[1]))

    tables = programs.finder.named(dense.stored)
    if tables is None and batch is None:
        raise TypeError(
            "To find the tables, the Trainer needs an example: pass batch=. Or name them, as in "
            'Trainer(loss_fn, tx, tables="embed").'
        )
    if tables is None:
        tables = ()
        if first_update(chain.tx, dense.stored):
            tables = jax.eval_shape(found, dense, batch, placeholders(chain.tx)).value
        programs.finder.note(dense.stored, tables)
    leaves = by_path(dense.stored)
    narrow = [path for path in tables if leaves[path].ndim > 1 and leaves[path].shape[-1] % 128]
    if narrow and jax.default_backend() == "tpu":
        warnings.warn(
            f"On a TPU, a step on rows of {narrow} needs table-sized scratch, since their width is "
            "not a multiple of 128. Store such a table at the next multiple, and slice the rows "
            "after the lookup: table[ids][..., :width].",
            stacklevel=5,
        )
    return tables


def _in_own_dtypes(chain: Chain, weights: Tree, state: Tree) -> Tree:
    """Widens the slots that are narrower than the chain's steps leave them. Wider ones raise."""
    first = first_update(chain.tx, weights)
    if first is None:
        return state
    own = own_state(state)
    fresh = by_path(own_state(first[0]))
    later = by_path(own_state(first[1]))
    widened = {}
    for path, x in by_path(own).items():
        dtype = later[path].dtype
        if x.dtype != dtype and np.can_cast(x.dtype, dtype):
            widened[path] = x.astype(dtype)
        elif x.dtype not in (dtype, fresh[path].dtype):
            raise ValueError(
                f"The state's {path!r} is {x.dtype}, but this chain keeps it as {dtype}. Build the "
                "chain with the dtypes of the run, or cast the state and give it to init."
            )
    return with_own_state(state, replace_by_path(own, widened))


def copied_like(fresh: Tree, leaves: Leaves, complaint: str) -> Tree:
    """A copy of a dense loop's state, in the containers of a fresh one and on its devices."""
    expected = by_path(fresh)
    problems = differences(expected, leaves)
    if problems:
        raise ValueError(f"{complaint}: {problems}.")

    def copy(x: jax.Array, like: jax.Array) -> jax.Array:
        x = jnp.array(x, None if is_array(x) else jnp.result_type(like))
        is_placed = not isinstance(like, jax.core.Tracer) and getattr(like, "committed", False)
        return jax.device_put(x, like.sharding) if is_placed else x

    return filled_from(fresh, {path: copy(leaves[path], x) for path, x in expected.items()})


def _as_type(x: jax.Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    like = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=getattr(x, "sharding", None))
