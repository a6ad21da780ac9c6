"""Taking each device's distinct ids to the owners of their rows, and bringing answers back.

Shapes are fixed, so in one **round** a device sends each owner only so many ids, its lowest. If
any device has more for an owner, all hold back their ids from the first that did not fit. So all of
a row's entries reach its owner in the same round, and further rounds follow until none is left.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optim_rules._backends.dispatch import gather, run_all
from optim_rules._backends.division import Division
from optim_rules._backends.movement import per_row, read_rows
from optim_rules._backends.operations import GroupIds, IdGroups, StepRows, Take
from optim_rules._backends.sources import Entries, Source, unchanged
from optim_rules._jax import STATIC, pytree
from optim_rules._program.row_function import one_row, trace_rows

_SPARE = 1.25  # Room for each owner's ids, as a multiple of an even share.
_FEW = 256  # To send so many rows in all costs less than another round.


@pytree
class Shares:
    """Spread entries for one table. Before they are sent, each device combines its duplicates.

    Attributes:
        rows: one for each id. None only asks for an answer.
        extent: the table's leading axes, through which the ids run.
    """

    ids: jax.Array
    rows: jax.Array | None
    division: Division = dataclasses.field(metadata=STATIC)
    extent: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    take: Take = dataclasses.field(default=Take.SUM, metadata=STATIC)

    @property
    def kind(self) -> Hashable:
        """It is equal for those that can share an exchange."""
        return self.division, self.ids.dtype, self.take


class Arrival(NamedTuple):
    """The entries for one table that reach an owner in a round, with ids into its own shard."""

    ids: jax.Array
    groups: IdGroups
    rows: jax.Array | None
    extent: tuple[int, ...]

    @property
    def entries(self) -> Entries | None:
        return None if self.rows is None else Entries.stored(self.rows)


# From what all share, the owner's tables that it reads and writes, and the arrivals; to the written
# tables, and for each arrival any answer to its entries.
Visit = Callable[[Any, Any, Any, list[Arrival]], tuple[Any, Sequence[Source]]]


def capacity(entries: int, rows: int, division: Division) -> int:
    """How many of a device's ids go to each owner in a round, if a table has so many rows."""
    # A replicated table's rows go to every device. Short rounds keep that near the distinct ones.
    share = max(entries * _SPARE if division.owners > 1 else entries / 4, _FEW) / division.owners
    return max(min(math.ceil(share), entries, rows // division.owners), 1)


def exchange(
    visit: Visit,
    shares: Sequence[Shares],
    shared: Any,
    read: Any = None,
    written: Any = None,
    answer: jax.ShapeDtypeStruct | None = None,
) -> tuple[Any, list[jax.Array]]:
    """Has owners `visit` their rows, for tables with one division and one type of row.

    Returns the written tables. Given the type of an `answer`, it also returns a spread array for
    each table, with an answer for each entry and zeros for padding.
    """

    def run(in_rounds: bool, shared: Any, tables: Any, shares: Sequence[Shares]) -> Any:
        local = functools.partial(_on_device, visit, answer, in_rounds)
        return shares[0].division.on_devices(local, shared, tables, shares)

    # JAX cannot transpose a loop of unknown length, so a derivative makes one round of any size.
    call = jax.custom_jvp(functools.partial(run, True))
    call.defjvp(lambda *arguments: jax.jvp(functools.partial(run, False), *arguments))
    with jax.named_scope("optim_rules_answers" if shares[0].rows is None else "optim_rules_rows"):
        return call(shared, (read, written), [*shares])


class _Outbox(NamedTuple):
    """A device's distinct ids for one table, as `Division.by_owner` numbers them, in order.

    Attributes:
        entries: for each id, the entry that has its combined row.
        bounds: where each owner's ids start, and where the last one's end.
        owners, places: for each entry, its owner and the place of its id. Padding has none.
    """

    keys: jax.Array
    entries: jax.Array
    bounds: jax.Array
    owners: jax.Array
    places: jax.Array


def _on_device(
    visit: Visit, answer: Any, in_rounds: bool, shared: Any, tables: Any, shares: Sequence[Shares]
) -> tuple[Any, list[jax.Array]]:
    read, written = tables
    division = shares[0].division
    sends = shares[0].rows is not None
    lengths = [math.prod(x.extent) for x in shares]
    extents = [x.extent for x in shares]
    groups = _grouped([x.ids for x in shares], lengths)
    shards = [*map(division.shard, extents)]
    if not (sends or division.names):  # Each device has all the rows.
        arrivals = [Arrival(x.ids, own, None, x.extent) for x, own in zip(shares, groups)]
        written, replies = visit(shared, read, written, arrivals)
        return written, gather(replies)
    boxes = _outboxes(division, groups, extents)
    rows = _combined(shares, groups) if sends else []
    sizes = [len(x.ids) for x in shares]
    sizes = [capacity(*x, division) for x in zip(sizes, lengths)] if in_rounds else sizes
    ends = np.array(lengths, groups[0].ids.dtype)[:, None]

    def one_round(carry: Any) -> Any:
        _, cursors, written, answers = carry
        keys, entries = zip(*map(_window, boxes, cursors, sizes, lengths))
        cutoffs = lax.pmin(jnp.stack([x[:, -1] for x in keys]), division.mesh.axis_names)
        fits = [x[:, :-1] < cutoff[:, None] for x, cutoff in zip(keys, cutoffs)]
        counts = [x.sum(1, dtype=np.int32) for x in fits]

        own = [math.prod(shard) for shard in shards]
        ids = [jnp.where(fit, x[:, :-1] % n, -1) for fit, x, n in zip(fits, keys, own)]
        picks = (jnp.where(fit, x[:, :-1], -1).ravel() for fit, x in zip(fits, entries))
        arrived = _to_owners(division, sends, [x.ravel() for x in ids])
        values = (
            _to_owners(division, sends, gather(map(Source, rows, picks)))
            if sends
            else [None] * len(ids)
        )
        arrivals = [*map(Arrival, arrived, _grouped(arrived, own), values, shards)]
        written, replies = visit(shared, read, written, arrivals)
        if answers:
            returned = _from_owners(division, sends, gather(replies))
            answers = [*map(_filed, boxes, cursors, counts, returned, answers)]
        return jnp.any(cutoffs < ends), [*map(jnp.add, cursors, counts)], written, answers

    answers = [
        jnp.zeros(x.ids.shape + answer.shape, answer.dtype) for x in shares if answer is not None
    ]
    start = np.True_, [x.bounds[:-1] for x in boxes], written, answers
    return (lax.while_loop(lambda x: x[0], one_round, start) if in_rounds else one_round(start))[2:]


def _grouped(ids: Sequence[jax.Array], lengths: Sequence[int]) -> list[IdGroups]:
    return run_all(GroupIds(x, np.asarray(n, x.dtype)) for x, n in zip(ids, lengths))


def _combined(shares: Sequence[Shares], groups: Sequence[IdGroups]) -> list[jax.Array]:
    """Each id's row, at its first entry."""
    rows: Any = [x.rows for x in shares]
    step = trace_rows(unchanged, None, [one_row(rows[0])])
    take = shares[0].take
    ops = (StepRows(step, own, Entries.stored(x), take=take) for own, x in zip(groups, rows))
    return [x for (x,), _ in run_all(op.uncleared() for op in ops)]


def _outboxes(
    division: Division, groups: Sequence[IdGroups], extents: Sequence[tuple[int, ...]]
) -> list[_Outbox]:
    """One sort serves all the tables."""
    ids = [*map(division.by_owner, (x.ids for x in groups), extents)]
    sizes = [len(x.ids) for x in groups]
    keys = [jnp.where(x.opens, own, math.prod(n)) for x, own, n in zip(groups, ids, extents)]
    tables = [jnp.concatenate([jnp.full(n, k) for k, n in enumerate(sizes)])][: len(sizes) - 1]
    entries = jnp.concatenate([jnp.arange(n, dtype=np.int32) for n in sizes])
    ordered = lax.sort([*tables, jnp.concatenate(keys), entries], num_keys=len(tables) + 1)

    def outbox(
        own: IdGroups, ids: jax.Array, extent: Any, keys: jax.Array, entries: jax.Array
    ) -> _Outbox:
        shard = math.prod(extent) // division.owners
        each = jnp.arange(len(keys), dtype=np.int32)
        starts = np.arange(division.owners + 1, dtype=keys.dtype) * shard
        bounds = jnp.searchsorted(keys, starts, method="scan_unrolled").astype(np.int32)
        places = read_rows(
            jnp.zeros_like(each).at[entries].set(each, unique_indices=True), own.first
        )
        return _Outbox(
            keys, entries, bounds, ids // shard, jnp.where(own.first < len(keys), places, -1)
        )

    return [*map(outbox, groups, ids, extents, *(lax.split(x, sizes) for x in ordered[-2:]))]


def _window(box: _Outbox, cursors: jax.Array, size: int, end: int) -> tuple[jax.Array, jax.Array]:
    """For each owner the next ids, with one more than fits, and their entries."""
    places = cursors[:, None] + jnp.arange(size + 1, dtype=np.int32)[None]
    keys = jnp.where(places < box.bounds[1:, None], read_rows(box.keys, places), end)
    return keys, read_rows(box.entries, places)


def _filed(
    box: _Outbox, cursors: jax.Array, counts: jax.Array, returned: jax.Array, answers: jax.Array
) -> jax.Array:
    """Gives each entry whose id was sent in this round its answer."""
    slots = box.places - read_rows(cursors, box.owners)
    was_sent = (slots >= 0) & (slots < read_rows(counts, box.owners))
    places = box.owners.astype(np.int32) * (len(returned) // len(counts)) + slots
    return jnp.where(per_row(was_sent, answers), read_rows(returned, places), answers)


def _to_owners(division: Division, to_replicas: bool, arrays: Sequence[jax.Array]) -> list[Any]:
    """From arrays with equal parts for each owner, to ones with the parts from each sender."""

    def send(x: jax.Array) -> jax.Array:
        x = lax.all_to_all(x, division.names, 0, 0, tiled=True) if division.names else x
        is_copied = to_replicas and division.replicas
        return lax.all_gather(x, division.replicas, tiled=True) if is_copied else x

    return _together(send, division.owners, arrays)


def _from_owners(division: Division, from_replicas: bool, arrays: Sequence[jax.Array]) -> list[Any]:
    """Undoes `_to_owners`. Each replica answers the senders that are in line with it."""
    if from_replicas and division.replicas:
        count = division.mesh.size // division.owners
        own = lax.axis_index(division.replicas)
        arrays = [x.reshape(count, len(x) // count, *x.shape[1:])[own] for x in arrays]
    return _to_owners(division, False, arrays)


def _together(
    send: Callable[[jax.Array], jax.Array], parts: int, arrays: Sequence[jax.Array]
) -> Any:
    """One collective for all the tables."""
    blocks = [x.reshape(parts, len(x) // parts, *x.shape[1:]) for x in arrays]
    received = lax.split(send(jnp.concatenate(blocks, 1)), [x.shape[1] for x in blocks], 1)
    return [lax.collapse(x, 0, 2) for x in received]
