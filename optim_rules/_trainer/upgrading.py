"""Opening what formats 1 to 3 saved while rows still owed steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import JaxprEqn

from optim_rules._backends.division import Division
from optim_rules._catch_up.choice import CatchUp, Table
from optim_rules._catch_up.flush import flushed
from optim_rules._catch_up.idle import Clock, IdleStep
from optim_rules._catch_up.replay import Replay
from optim_rules._catch_up.tables import Lagging
from optim_rules._engine.absence import Gate, counts_of, on_any_row, set_to
from optim_rules._engine.families import Family, Hints, family_of
from optim_rules._engine.find import Search
from optim_rules._engine.opening import StepGraph
from optim_rules._engine.row_axis import NotByRow
from optim_rules._engine.scalars import Scalars
from optim_rules._program.folding import constant, fold
from optim_rules._program.graph import Node, ordered
from optim_rules._state import AveragedState, Run
from optim_rules._trainer import starting
from optim_rules._trainer.contents import below
from optim_rules._trainer.ledger import probe
from optim_rules._trainer.old_clocks import gates_in, stopping_gates
from optim_rules._trainer.optimizer import Chain
from optim_rules._trainer.programs import Programs
from optim_rules._trainer.run import merge, split
from optim_rules._tree.paths import LeafPath, Leaves, Paths, Tree, by_path

_CLOCKS = LeafPath(["clock", "now"]), LeafPath(["inner", "count"])
_MISFIT = "The saved state is not from this optimizer and these parameters"


def upgrade(tx: optax.GradientTransformation, params: Tree, state: Tree) -> tuple[Tree, Tree]:
    """Turns what `sparse.exact` of an earlier release saved into what a dense loop would hold.

    Args:
        tx: the optimizer as it was, but without `sparse.exact` around any part of it. The file
            cannot show whether its constants are the same.
        params: the saved parameters.
        state: the saved state: a pickle's objects, or the plain tree that Orbax or
            `flax.serialization.msgpack_restore` gives with no target.

    Returns:
        The parameters, with every row up to date, and a state like that of `tx.init`.
    """
    if _is_of_this_format(state):
        raise TypeError("This is the state of a Trainer's run. Give the whole run to that Trainer.")
    weights, rest = jax.tree.map(jnp.array, split(params))
    chain = Chain(optax.with_extra_args_support(tx), exact=True, average=None)
    weights, state, _ = _as_dense(chain, weights, by_path(state))
    return merge(weights, rest), state


def upgraded_run(
    programs: Programs, saved: Tree, params: Tree, batch: Tree, model_state: Tree
) -> Run:
    if _entry(saved, "stored") is None:
        raise TypeError(
            f"saved must be a run's tree, got a {type(saved).__name__} with no `stored`. Read a "
            "file first, with no target. For a folder of trainer.save, use trainer.restore."
        )
    leaves = by_path(saved)
    state = below("state", leaves)
    weights, rest = jax.tree.map(_as_array, starting.model_of(programs, params, model_state))
    weights = _restored(weights, below("stored", leaves))
    rest = _restored(rest, below("rest", leaves))
    chain = programs.chains.for_model(weights, rest, state)
    if below("stamps", state) and not chain.has_stamps:
        raise ValueError(
            "This run was saved in exact mode or with average=, so its rows may owe steps. Upgrade "
            "it with such a Trainer, and give this one's init its params and opt_state."
        )
    if _is_of_this_format(_entry(saved, "state")):
        dense = Run(weights, rest, _restored(chain.init(weights), below("inner", state)))
        run = starting.run_of(programs, dense, below("stamps", state))
        fingerprint = {
            LeafPath([run.state._fields[-1]]): jnp.asarray(programs.ledger(run).fingerprint)
        }
        return run._replace(state=_restored(run.state, {**fingerprint, **state}))
    weights, state, tables = _as_dense(chain, weights, state)
    dense = Run(weights, rest, state)
    if batch is None and programs.finder.tables is None:
        return starting.run_of(programs, dense, tables)
    return starting.started(programs, dense, batch)


def _as_array(x: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    is_type = isinstance(x, jax.ShapeDtypeStruct)
    return jnp.zeros(x.shape, x.dtype, device=x.sharding) if is_type else jnp.asarray(x)


def _is_of_this_format(state: Tree) -> bool:
    clock = _entry(state, "clock")
    return isinstance(clock, Mapping) and "spoiled" in clock


def _entry(tree: Tree, name: str) -> Tree:
    return tree.get(name) if isinstance(tree, Mapping) else getattr(tree, name, None)


def _restored(like: Tree, saved: Leaves) -> Tree:
    """Saved leaves in the containers of `like`. A file may hold an NNX variable under "value"."""
    expected = by_path(like)
    named = {
        LeafPath(k[:-1] if k not in expected and k[-1:] == ("value",) else k): x
        for k, x in saved.items()
    }
    for path, x in expected.items():
        if (
            path in named
            and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
            and named[path].dtype == np.uint32
        ):
            named[path] = jax.random.wrap_key_data(named[path], impl=jax.random.key_impl(x))
    return starting.copied_like(like, named, _MISFIT)


class _Owed(NamedTuple):
    """What a saved table owes: up to the time `now`, with the scalars in `ring` if there is one.

    `place` is the part of the dense state that `sparse.exact` had wrapped.
    """

    stamps: jax.Array
    now: jax.Array
    ring: jax.Array | None
    place: tuple[str, ...]


class _Unmerged(StepGraph):
    """A step's graph as earlier releases made it.

    A saved ring has a column for each computation of a scalar, even if two are equal.
    """

    def _merged(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        return self._whole(eqn, operands)


def _as_dense(chain: Chain, weights: Tree, saved: Leaves) -> tuple[Tree, Tree, Paths]:
    """The weights and the state of dense training, and the tables."""
    paths = [*by_path(weights)]
    fresh = chain.init(weights)
    dense, owed = _parted(saved, paths, by_path(fresh))
    state = _restored(fresh, dense)
    if not owed:
        return weights, state, ()
    traced, hints = probe(chain, weights, state, {path: x.stamps.ndim for path, x in owed.items()})
    graph = _Unmerged(traced.jaxpr, {len(x.stamps) for x in owed.values()})
    leaves, structure = jax.tree.flatten((weights, state))
    scalars = Scalars()
    families = {}
    for component in Search(graph, hints.slots).components():
        for i in (i for i in hints.candidates if graph.inputs[i] in component.nodes):
            try:
                families[paths[i]] = family_of(graph, component, hints, scalars)
            except NotByRow as reason:
                raise ValueError(f"{_MISFIT}: for {paths[i]!r}, {reason}.") from None
    for path, family in families.items():
        stamps, now, ring, place = owed[path]
        on_its_clock = [x for k, x in families.items() if owed[k].place == place]
        slots = zip(by_path(state), graph.inputs[len(paths) :])
        is_wrapped = {x: name[: len(place)] == place for name, x in slots}
        gates = stopping_gates(on_its_clock, scalars, is_wrapped)
        idle, counts = _idle_step(graph, family, hints, scalars, gates)
        if idle.run_time and ring is None:  # A choice of which there is no record stopped it too.
            unrecorded = ordered(idle.run_time)
            gates += [x for x in gates_in(family, scalars) if x.switch in unrecorded]
            idle, counts = _idle_step(graph, family, hints, scalars, gates)
        if idle.is_still:
            continue
        if (
            isinstance(state, AveragedState)
            and ring is not None
            and ring.shape[1] < len(idle.recorded)
        ):
            # Under `optax.MultiSteps`, the average has since got a flag that says that it moved.
            ring = jnp.pad(ring, [(0, 0), (0, 1)], constant_values=1)
        catch_up, ring = _catch_up_with(idle, ring)
        clock = Clock(now, tuple(leaves[i].astype(np.int32) - now for i in counts), ring)
        table = Table([leaves[i] for i in family.arguments], stamps)
        with jax.numpy_dtype_promotion("standard"):
            (table,) = flushed(
                Lagging([table], family.axes, catch_up, clock), [Division.of(table.members[0])]
            )
        for i, member in zip(family.arguments, table.members):
            leaves[i] = member
    weights, state = jax.tree.unflatten(structure, leaves)
    return weights, state, owed


def _parted(saved: Leaves, paths: Paths, expected: Paths) -> tuple[Leaves, dict[LeafPath, _Owed]]:
    """The leaves of the dense state, and what each table owes. It may hold several exact states."""
    has_clock = any(k in saved and k not in expected for k in _CLOCKS)
    if has_clock and not below("stamps", saved):  # A run with no table.
        return below("inner", saved), {}
    dense = dict(saved)
    owed = {}
    for name in sorted(saved, key=len):
        starts = (
            k for k, key in enumerate(name) if key == "stamps" and _is_among(name[k + 1 :], paths)
        )
        start = next(starts, None)
        if start is None or name not in dense or name in expected:
            continue
        prefix = name[:start]
        own = {LeafPath(k[start:]): dense.pop(k) for k in [*dense] if k[:start] == prefix}
        inner = below("inner", own)
        dense |= {LeafPath(prefix + k): x for k, x in inner.items()}
        now = jnp.asarray(own.get(LeafPath(["clock", "now"]), inner.get(LeafPath(["count"]))))
        stamps = below("stamps", own)
        rings = jax.tree.map(jnp.asarray, below("history", own))
        for path in paths:
            key = path if path in stamps else LeafPath(path[:-1])
            if key in stamps:
                owed[path] = _Owed(jnp.asarray(stamps[key]), now, rings.get(key), prefix)
    return dense, owed


def _is_among(name: tuple[str, ...], paths: Paths) -> bool:
    return name in paths or (*name, "value") in paths


def _idle_step(
    graph: StepGraph, family: Family, hints: Hints, scalars: Scalars, gates: Sequence[Gate]
) -> tuple[IdleStep, list[int]]:
    """The idle step for which a saved ring was kept, and the positions of its counters."""
    stored, inflows, general = on_any_row(family, scalars)
    given = {x: constant(x.aval, 0) for x in inflows} | set_to(gates, is_open=True)
    given |= {general[k]: stored[k] for k, i in enumerate(family.arguments) if i in hints.resting}
    counts = dict(counts_of(graph, family, scalars, gates, set(ordered(general))))
    idle = IdleStep(stored, fold(general, given), counts)
    return idle, [counts[x][0] for x in idle.counters]


def _catch_up_with(idle: IdleStep, ring: jax.Array | None) -> tuple[CatchUp, jax.Array | None]:
    """The catch-up, and the ring if that is needed."""
    catch_up = CatchUp(idle)
    if ring is not None and ring.shape == catch_up.ring_shape(len(ring)):
        return catch_up, ring
    if idle.run_time:
        raise ValueError(f"{_MISFIT}: it has no record of {len(idle.recorded)} scalars a step.")
    if catch_up.keeps_history:  # Its scalars follow from the counts.
        catch_up.head = Replay(idle)
    return catch_up, None
