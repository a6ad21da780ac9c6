"""`torch.optim.lr_scheduler`, as functions of the step count. The base rate replaces `optimizer`.

Each counts calls of `scheduler.step()`. Wrap one that was called once an epoch in `per_epoch`.
"""

import dataclasses
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optim_rules._rules.arguments import Fraction, NonNegative, Positive, check_argument

__all__ = [
    "constant_lr",
    "cosine_annealing_lr",
    "cosine_annealing_warm_restarts",
    "exponential_lr",
    "linear_lr",
    "multi_step_lr",
    "one_cycle_lr",
    "per_epoch",
    "polynomial_lr",
    "sequential_lr",
    "step_lr",
]

Schedule: TypeAlias = Callable[[ArrayLike], jax.Array]
_MAX_COUNT = 2**31 - 1


def step_lr(lr: float, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> Schedule:
    """`StepLR`: multiplies the rate by `gamma` every `step_size` steps."""
    return per_epoch(exponential_lr(lr, gamma, last_epoch), _whole("step_size", step_size))


def multi_step_lr(
    lr: float, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
) -> Schedule:
    """`MultiStepLR`: multiplies the rate by `gamma` at each milestone.

    Examples:
        >>> [float(multi_step_lr(8.0, [1, 3], gamma=0.5)(count)) for count in range(4)]
        [8.0, 4.0, 4.0, 2.0]
    """
    lr = _number("lr", lr)
    gamma = _number("gamma", gamma)
    steps = sorted(_milestones(milestones))
    rates = [optax.constant_schedule(lr * gamma**i) for i in range(len(steps) + 1)]
    return _schedule(optax.join_schedules(rates, steps), last_epoch)


def exponential_lr(lr: float, gamma: float, last_epoch: int = -1) -> Schedule:
    """`ExponentialLR`: multiplies the rate by `gamma` every step."""
    # Optax rounds gamma to float32 first, an error that grows with the count.
    lr = _number("lr", lr)
    log = math.log(_number("gamma", gamma, Positive))
    return _schedule(lambda t: lr * jnp.exp(t.astype(float) * log), last_epoch)


def constant_lr(
    lr: float, factor: float = 1.0 / 3, total_iters: int = 5, last_epoch: int = -1
) -> Schedule:
    """`ConstantLR`: `lr * factor` for `total_iters` steps, then `lr`."""
    lr = _number("lr", lr)
    factor = _number("factor", factor, Fraction)
    total_iters = _whole("total_iters", total_iters)
    return _schedule(lambda t: jnp.where(t < total_iters, lr * factor, lr), last_epoch)


def linear_lr(
    lr: float,
    start_factor: float = 1.0 / 3,
    end_factor: float = 1.0,
    total_iters: int = 5,
    last_epoch: int = -1,
) -> Schedule:
    """`LinearLR`: from `lr * start_factor` to `lr * end_factor`, where it stays."""
    lr = _number("lr", lr)
    start = lr * _number("start_factor", start_factor, Fraction)
    end = lr * _number("end_factor", end_factor, Fraction)
    line = optax.linear_schedule(start, end, _whole("total_iters", total_iters, 0))
    return _schedule(lambda t: line(t.astype(float)), last_epoch)


def polynomial_lr(
    lr: float, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
) -> Schedule:
    """`PolynomialLR`: `lr * (1 - count / total_iters) ** power`, then 0."""
    lr = _number("lr", lr)
    power = _number("power", power)
    total = _whole("total_iters", total_iters, 0)

    def rate(t: jax.Array) -> ArrayLike:
        # Compiled, `1 - t / total` may miss 0 at the end, which a root magnifies or makes NaN.
        return lr * (jnp.maximum(total - t, 0).astype(float) / total) ** power if total else lr

    return _schedule(rate, last_epoch)


def cosine_annealing_lr(
    lr: float, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
) -> Schedule:
    """`CosineAnnealingLR`. After `T_max` the rate rises again, where Optax's stays down."""
    lr = _number("lr", lr)
    eta_min = _number("eta_min", eta_min)
    T_max = _whole("T_max", T_max)
    period = min(2 * T_max, _MAX_COUNT)
    return _schedule(lambda t: _cosine(lr, eta_min, (t % period).astype(float) / T_max), last_epoch)


def cosine_annealing_warm_restarts(
    lr: float, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
) -> Schedule:
    """`CosineAnnealingWarmRestarts`: each cycle is `T_mult` times as long as the last."""
    lr = _number("lr", lr)
    eta_min = _number("eta_min", eta_min)
    T_0 = _whole("T_0", T_0)
    T_mult = _whole("T_mult", T_mult)

    def rate(t: jax.Array) -> jax.Array:
        done = (t % T_0).astype(float) / T_0
        start = T_0
        length = T_0 * T_mult
        while T_mult > 1 and start <= _MAX_COUNT:  # A logarithm would misplace some restarts.
            done = jnp.where(t < start, done, (t - start).astype(float) / float(length))
            start = start + length
            length = length * T_mult
        return _cosine(lr, eta_min, done)

    return _schedule(rate, last_epoch)


@dataclasses.dataclass(eq=False)
class OneCycle:
    """A rate's schedule that comes with one for the momentum."""

    _rate: Schedule
    _momentum: Schedule | None
    _momentum_taken: bool = False

    def __call__(self, count: ArrayLike) -> jax.Array:
        is_from_optimizer = isinstance(count, jax.Array) and not count.ndim
        if self._momentum and not self._momentum_taken and is_from_optimizer:
            raise ValueError(
                "OneCycleLR also overwrites the optimizer's momentum. Pass this schedule's "
                "`.momentum` as momentum or betas[0], or set cycle_momentum=False."
            )
        return self._rate(count)

    @property
    def momentum(self) -> Schedule:
        if self._momentum is None:
            raise AttributeError("With cycle_momentum=False the optimizer keeps its own momentum.")
        self._momentum_taken = True
        return self._momentum


def cycled(lr: Any, momentum: Any) -> Any:
    """The momentum of an optimizer at this rate: `OneCycleLR` overwrites a constant one."""
    cycle = inspect.unwrap(lr) if callable(lr) else None
    if not isinstance(cycle, OneCycle) or callable(momentum):
        return momentum
    return getattr(cycle, "momentum", momentum)


def one_cycle_lr(
    max_lr: float,
    total_steps: int | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    pct_start: float = 0.3,
    anneal_strategy: str = "cos",
    cycle_momentum: bool = True,
    base_momentum: float = 0.85,
    max_momentum: float = 0.95,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    three_phase: bool = False,
    last_epoch: int = -1,
) -> OneCycle:
    """`OneCycleLR`, which has no base rate.

    As the rate of a PyTorch optimizer, it also sets the momentum or `betas[0]`. Anywhere else, as
    inside another schedule, give its `.momentum` to the optimizer too.
    Past `total_steps`, where PyTorch raises, both keep their last values.

    Examples:
        >>> cycle = one_cycle_lr(0.1, total_steps=1000)
        >>> tx = dialects.pytorch.adamw(lr=cycle)
    """
    if total_steps is None:
        if epochs is None or steps_per_epoch is None:
            raise ValueError("Pass total_steps, or both epochs and steps_per_epoch.")
        total_steps = _whole("epochs", epochs) * _whole("steps_per_epoch", steps_per_epoch)
    if anneal_strategy not in ("cos", "linear"):
        raise ValueError(f"anneal_strategy must be 'cos' or 'linear', got {anneal_strategy!r}.")
    anneal = _cosine if anneal_strategy == "cos" else _line
    last = _whole("total_steps", total_steps) - 1
    peak = _number("pct_start", pct_start, Fraction) * total_steps - 1
    if peak == 0:
        raise ValueError("pct_start * total_steps is 1, which leaves the warm-up no length.")
    knots = [0, peak, 2 * peak, last] if three_phase else [0, peak, last]

    def through(first: float, middle: float, final: float) -> Schedule:
        values = [first, middle, first, final] if three_phase else [first, middle, final]
        phases = list(zip(itertools.pairwise(knots), itertools.pairwise(values)))

        def value(count: jax.Array) -> jax.Array:
            t = jnp.minimum(count, last).astype(float)
            result = jnp.full_like(t, final)
            for (start, end), (a, b) in reversed(phases):
                if end > start:
                    result = jnp.where(t <= end, anneal(a, b, (t - start) / (end - start)), result)
            return result

        return _schedule(value, last_epoch)

    max_lr = _number("max_lr", max_lr)
    initial = max_lr / _number("div_factor", div_factor, Positive)
    rate = through(
        initial, max_lr, initial / _number("final_div_factor", final_div_factor, Positive)
    )
    high = _number("max_momentum", max_momentum, Fraction)
    momentum = through(high, _number("base_momentum", base_momentum, Fraction), high)
    return OneCycle(rate, momentum if cycle_momentum else None)


def sequential_lr(
    schedulers: Sequence[Schedule], milestones: Sequence[int], last_epoch: int = -1
) -> Schedule:
    """`SequentialLR`: at each milestone the next schedule starts, from its own count of 0.

    Give them all the same base rate, as PyTorch does.
    """
    if not isinstance(schedulers, Sequence) or not all(map(callable, schedulers)):
        raise TypeError(f"schedulers must be a list of schedules, got {schedulers!r}.")
    steps = _milestones(milestones)
    if len(steps) != len(schedulers) - 1 or steps != sorted(steps):
        raise ValueError(
            f"milestones must be in order, and one fewer than the {len(schedulers)} schedulers; "
            f"got {steps}."
        )
    return _schedule(optax.join_schedules([_schedule(s) for s in schedulers], steps), last_epoch)


def per_epoch(schedule: Schedule, steps_per_epoch: int) -> Schedule:
    """A scheduler that was stepped once an epoch, which has `steps_per_epoch` updates.

    Examples:
        >>> rate = per_epoch(multi_step_lr(8.0, [1], gamma=0.5), steps_per_epoch=2)
        >>> [float(rate(count)) for count in range(4)]
        [8.0, 8.0, 4.0, 4.0]
    """
    if not callable(schedule):
        raise TypeError(f"schedule must be a function of the epoch, got {schedule!r}.")
    steps_per_epoch = _whole("steps_per_epoch", steps_per_epoch)
    return _schedule(lambda t: schedule(t // steps_per_epoch))


def _schedule(function: Callable[[jax.Array], ArrayLike], last_epoch: int = -1) -> Schedule:
    if last_epoch != -1:
        raise ValueError(
            f"last_epoch must be -1, got {last_epoch!r}. The count is in the optimizer's state: to "
            "resume, give it to import_slots."
        )
    # join_schedules also evaluates schedules that have not begun, at negative counts.
    return lambda count: jnp.asarray(function(jnp.maximum(count, 0)), float)


def _cosine(start: Any, end: Any, done: jax.Array) -> jax.Array:
    return end + (start - end) * jnp.cos(math.pi / 2 * done) ** 2


def _line(start: Any, end: Any, done: jax.Array) -> jax.Array:
    return start * (1 - done) + end * done


def _number(name: str, value: Any, allowed: Any = NonNegative) -> Any:
    if not isinstance(value, numbers.Real | jax.Array):
        raise TypeError(
            f"{name} must be one number, got {value!r}. A schedule takes the base rate in place of "
            "the optimizer, and serves one parameter group."
        )
    return check_argument(name, allowed, value)


def _whole(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if not least <= float(value) <= _MAX_COUNT or value % 1:
        raise ValueError(f"{name} must be a whole number from {least} to 2**31 - 1, got {value}.")
    return int(float(value))


def _milestones(milestones: Iterable[int]) -> list[int]:
    if not isinstance(milestones, Iterable):
        raise TypeError(f"milestones must be a list of steps, got {milestones!r}.")
    return [_whole("Each of milestones", step, 0) for step in milestones]
