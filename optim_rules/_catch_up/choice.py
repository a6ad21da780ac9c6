"""Choosing how a table's rows make up the steps that they have missed, and doing it.

An idle step is what dense training does to a row with no gradient. A row's stamp is the time up to
which it has been stepped. A `Motion` is one way across many idle steps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_rules._backends.dispatch import run
from optim_rules._backends.movement import keep_rows, per_row
from optim_rules._backends.operations import NumberIds
from optim_rules._backends.sources import Source
from optim_rules._catch_up.forms import Factor, Forms, Quotient, Sum, closed_form
from optim_rules._catch_up.idle import Clock, IdleStep
from optim_rules._catch_up.motion import LANES, Motion, Span, Vectors, shrunk
from optim_rules._catch_up.powers import Decay, Power, is_steady
from optim_rules._catch_up.recorded import RecordedSeries
from optim_rules._catch_up.replay import LastStep, Replay
from optim_rules._catch_up.series import Coast, Series, terms_needed
from optim_rules._program.graph import ordered
from optim_rules._rows.ids import split

# A closed form is slow to compile if it interpolates Adam's quotient at more points than this, or
# has more slots that feed each other.
_MOST_NODES = 24
_MOST_COUPLED = 4
_LONGEST_GAP = 1024
# For the head and for the tail, where a kernel finds each listed row's coefficients.
Coefficients = tuple[list[Source], list[Source]]
# The values of those coefficients, for one row.
Numbers = tuple[list[jax.Array], list[jax.Array]]


class Table(NamedTuple):
    """A table's arrays, or one row of each.

    Attributes:
        members: the parameter, and then the slots.
        stamps: the time that each row has reached. None if absent rows never change.
    """

    members: list[jax.Array]
    stamps: jax.Array | None = None

    @property
    def times(self) -> jax.Array:
        """`stamps`, for a table that is known to have them."""
        assert self.stamps is not None
        return self.stamps


class CatchUp:
    """Takes a row across its gap: the idle steps from its stamp up to now.

    A gap has two parts, since Adam's momentum dies out within some 130 steps while weight decay
    goes on. Either may be missing:

        idle step                         head             tail
        Adagrad's or RMSProp's            none             none; the slots only fade
        momentum's                        none             Power
        Adam's, or scheduled momentum's   Series           none
        AdamW's                           Series           Power, or on a schedule Decay
        FTRL's                            LastStep         none
        with an injected rate             RecordedSeries   none
        any other                         Replay           none

    Attributes:
        length: how many steps the head takes. None if it takes all, with work that grows.
        fades: the slots that an idle step only multiplies, each with its constant.
        stale: the members that an idle step changes.
        fetched: those of them that do not just fade, which a step fetches before it runs.
        keeps_history: the head takes each step's scalars from a ring, a record of recent steps.
    """

    head: Motion | None = None
    tail: Motion | None = None
    length: int | None = 0
    keeps_history = False

    def __init__(self, idle: IdleStep) -> None:
        self.idle = idle
        self.fades: dict[int, float] = {}
        form = closed_form(idle)
        # A schedule's loop may take as many turns as the count, so it is never worked out again.
        has_loop = any(x.op == "while" for x in ordered(idle.recorded))
        if LastStep.fits(idle):
            self.head = LastStep(idle)
            self.length = np.iinfo(np.int32).max
        elif form is None or idle.run_time or has_loop or not self._find_shortcut(form):
            self.length = None
            self.keeps_history = True
            self.fades = {}
            is_series = form and RecordedSeries.fits(idle, form)
            self.head = RecordedSeries(idle, form) if form and is_series else Replay(idle)
        if _rounds_coarsely(idle) and not isinstance(self.head, LastStep):
            # Only the steps themselves round as dense training does. `keeps_history` stays as it
            # is: scalars that followed from the counts still do.
            self.head = Replay(idle)
            self.tail = None
            self.length = None
            self.fades = {}
        self.stale = [i for i, x in enumerate(idle.results) if x is not idle.inputs[i]]
        # AMSGrad's slot is max(itself, a slot that fades). Only a gap's first step can raise it.
        maxima = (i for i in self.fades if idle.outputs[i].op == "max")
        self._maxima = {i: idle.outputs.index(idle.outputs[i].operands[1]) for i in maxima}
        self.fetched = [i for i in self.stale if i not in self.fades or i in self._maxima]

    def _find_shortcut(self, form: Sequence[Sum]) -> bool:
        """Sets `fades`, `head`, `tail` and `length` for an idle step that has a closed form.

        `form[i]` is member i's new value as `{member or quotient: its factor}`; for the parameter,
        it is the update. It returns False if the form is of no use without a ring, and what it has
        set is then void.
        """
        idle = self.idle
        for i, row in enumerate(form[1:], 1):
            fade = (row[i].number if row else 0.0) if row.keys() <= {i} else None
            if fade is not None and fade >= 0:
                self.fades[i] = fade
        # The members that do more than fade, and the fading slots that feed them.
        rows = {i: row for i, row in enumerate(form) if i not in self.fades}
        terms = {term for row in rows.values() for term in row}
        feeding = {i: fade for i, fade in self.fades.items() if i in terms}
        quotient = next((term for term in terms if isinstance(term, Quotient)), None)
        is_large = idle.moves and len(rows) - 1 > _MOST_COUPLED
        if not quotient and not is_large and is_steady(idle, _factors(rows)):
            self.tail = Power(idle, rows, feeding) if len(rows) > 1 or terms else None
            return True

        # The head lasts until those slots, and Adam's quotient of two of them, have died out.
        lengths = [terms_needed(x, idle.dtype) if x < 1 else math.inf for x in feeding.values()]
        coast = Coast.of(idle, quotient, self.fades) if quotient else None
        if coast:
            lengths.append(coast.length)
            feeding[coast.quotient.slot] = self.fades[coast.quotient.slot]
        elif quotient:
            return False
        # Once the fading slots have died out, this is what is left.
        rest: Forms = {i: {j: a for j, a in row.items() if j in rows} for i, row in rows.items()}
        length = max(lengths, default=0)
        settles = is_steady(idle, _factors(rest))
        ends = length < math.inf and (settles or (len(rest) == 1 and _can_tabulate(idle, rest[0])))
        self.length = int(length) if ends and not is_large else None
        if self.length is not None and (len(rest) > 1 or rest[0]):
            self.tail = Power(idle, rest, {}) if settles else Decay(idle, rest[0][0])
        has_many_nodes = coast is not None and coast.num_nodes > _MOST_NODES
        if is_large or has_many_nodes:  # The scalars follow from the counters, so it needs no ring.
            self.head = Replay(idle, leave=self.fades.keys())
        elif self.length != 0:
            self.head = Series(idle, rows, feeding, coast, self.length)
        return ends or not has_many_nodes  # A replay without end needs a ring to bound it.

    @property
    def description(self) -> str:
        return "replay" if type(self.head) is Replay else "closed form"

    def ring_shape(self, length: int) -> tuple[int, int]:
        return length, max(len(self.idle.recorded), 1)

    def longest_gap(self, num_rows: int) -> int | None:
        """The most steps that a row may stay behind. None if a long gap costs no more.

        A step keeps to it by also listing that share of the table's rows, in turn.
        """
        if self.length is not None:
            return None
        if not self.keeps_history and type(self.head) is not Replay:
            return _LONGEST_GAP
        # That adds at most 8,192 rows to a step. XLA steps all listed rows until the oldest is
        # done, so a small table wants short gaps.
        return min(max(1 << (num_rows // 8192).bit_length(), 8), _LONGEST_GAP)

    @jax.numpy_dtype_promotion("standard")
    def coefficients(self, clock: Clock, stamps: Sequence[jax.Array]) -> list[Coefficients]:
        """For some vectors of stamps, the numbers that the head and the tail need for each row.

        Rows with equal stamps have equal numbers. A CPU's back end finds those, and works them out
        once.
        """
        # A kernel works out `LANES` stamps at a time. The last place has no gap, and serves all
        # the rows that are up to date.
        joined = clock.reached(jnp.concatenate(stamps))
        padded = jnp.pad(joined, (0, LANES - joined.shape[0] % LANES), constant_values=-1)
        times, numbers = run(NumberIds(padded, clock.now))
        # The distinct stamps come first, and are usually few.
        wanted = (times.reshape(-1, LANES) < clock.now).any(1).at[-1].set(True)
        spans = (x._replace(wanted=wanted) for x in self._spans(clock, times))
        head, tail = (x.coefficients(y) if x else [] for x, y in zip((self.head, self.tail), spans))
        numbers = jnp.minimum(numbers, padded.shape[0] - 1)
        indices = split(numbers, [x.shape[0] for x in stamps])
        return [([Source(x, i) for x in head], [Source(x, i) for x in tail]) for i in indices]

    @jax.numpy_dtype_promotion("standard")
    def tabulated(self, clock: Clock, times: jax.Array) -> list[Vectors]:
        """For the head and the tail, all the numbers of rows whose stamps are these times."""
        motions = zip((self.head, self.tail), self._spans(clock, times))
        return [motion.tabulated(span) if motion else [] for motion, span in motions]

    @jax.numpy_dtype_promotion("standard")
    def advance(self, clock: Clock, numbers: Numbers, row: Table) -> Vectors:
        """One row's members, brought up to date."""
        reached = clock.reached(row.times)
        members = [x.astype(self.idle.dtype) if _is_float(x) else x for x in row.members]
        for i, other in self._maxima.items():
            first = jnp.maximum(members[i], members[other] * self.fades[other])
            members[i] = jnp.where(per_row(reached < clock.now, first), first, members[i])
        for motion, span, own in zip((self.head, self.tail), self._spans(clock, reached), numbers):
            members = motion.advance(span, own, members) if motion else members
        members = [x.astype(own.dtype) for x, own in zip(members, self.idle.inputs)]
        return self.faded(clock, Table(members, row.stamps))

    @jax.numpy_dtype_promotion("standard")
    def faded(self, clock: Clock, row: Table) -> Vectors:
        """One row's members, of which only the slots that just fade are brought up to date."""
        gap = (clock.now - clock.reached(row.times)).astype(self.idle.dtype)
        new = list(row.members)
        for i, fade in self.fades.items():
            if fade == 0:
                new[i] = keep_rows(gap == 0, new[i])
            elif fade != 1:
                new[i] = shrunk(new[i], jnp.exp(gap * math.log(fade))).astype(new[i].dtype)
        return new

    def _spans(self, clock: Clock, start: jax.Array) -> tuple[Span, Span]:
        """The times that the head and the tail cover, for a row whose stamp is `start`."""
        gap = clock.now - start
        middle = start + (gap if self.length is None else jnp.minimum(gap, self.length))
        return Span(clock, start, middle), Span(clock, middle, 0 * middle + clock.now)


def _rounds_coarsely(idle: IdleStep) -> bool:
    """Whether an idle step changes integers, or has 16-bit values, which lose small changes."""
    changed = [old for old, new in zip(idle.inputs, idle.results) if old is not new]
    computed = [x for x in ordered(idle.results) if x in idle.by_row and x not in idle.inputs]
    is_narrow = any(x.is_float and x.dtype.itemsize < 4 for x in changed + computed)
    return is_narrow or not all(x.is_float for x in changed)


def _factors(rows: Forms) -> list[Factor]:
    return [factor for row in rows.values() for factor in row.values()]


def _can_tabulate(idle: IdleStep, row: Sum) -> bool:
    """Whether the parameter's decay follows one count, so that `Decay` can sum it in advance."""
    return len(idle.counters_of(row[0].nodes)) == 1


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
