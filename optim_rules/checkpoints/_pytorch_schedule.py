"""From a PyTorch scheduler's state to the schedules that carry on from it."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from optim_rules.checkpoints._pytorch_rules import SCHEDULER_KEYS
from optim_rules.dialects import pytorch_schedulers as schedulers
from optim_rules.dialects.pytorch_schedulers import Schedule

# The state does not name its class, but holds the arguments of these under their own names.
_BY_ARGUMENTS: dict[frozenset[str], Any] = {
    frozenset({"step_size", "gamma"}): schedulers.step_lr,
    frozenset({"milestones", "gamma"}): schedulers.multi_step_lr,
    frozenset({"gamma"}): schedulers.exponential_lr,
    frozenset({"factor", "total_iters"}): schedulers.constant_lr,
    frozenset({"start_factor", "end_factor", "total_iters"}): schedulers.linear_lr,
    frozenset({"total_iters", "power"}): schedulers.polynomial_lr,
    frozenset({"T_max", "eta_min"}): schedulers.cosine_annealing_lr,
    frozenset({"T_0", "T_mult", "eta_min"}): schedulers.cosine_annealing_warm_restarts,
}
_PROGRESS = ("base_lrs", "last_epoch", "verbose", "T_i", "T_cur")
_AS_FUNCTION = "a function from a group's base rate to its schedule"
_SAY_STEPS = (
    "Pass scheduler_steps=: the number of processes if Accelerate prepared the scheduler without "
    "split_batches, and otherwise 1."
)
_MOST_SKIPPED = 64  # The updates that a gradient scaler may lose while it finds its scale.


class Pace(NamedTuple):
    """How often the scheduler was called, and how many steps a call made, if the user says."""

    steps_per_epoch: int | None
    scheduler_steps: int | None


def updates_made(scheduler: Mapping[str, Any], pace: Pace) -> int | None:
    """For an optimizer that keeps no count. The scheduler has it, if called after each update."""
    if pace.scheduler_steps is None and scheduler["last_epoch"]:
        raise ValueError(
            f"SGD saves no count, so the file cannot show the scheduler's pace. {_SAY_STEPS}"
        )
    calls = scheduler["last_epoch"] // (pace.scheduler_steps or 1)
    return calls if pace.steps_per_epoch == 1 else None


def scheduled(
    group: Mapping[str, Any], scheduler: Any, step: int | None, pace: Pace
) -> dict[str, Any]:
    """The arguments of a group that its scheduler sets, as functions of the count of updates."""
    if scheduler is None:
        notes = sorted(group.keys() & SCHEDULER_KEYS)
        if notes:
            raise ValueError(
                f"A parameter group has {notes}, so a scheduler sets its rate. Pass scheduler=, "
                f"its state dict or {_AS_FUNCTION}; or ignore={notes} to freeze the rate."
            )
        return {}
    if callable(scheduler):
        rate = scheduler(float(group.get("initial_lr", group["lr"])))
        if not callable(rate):
            raise TypeError(f"scheduler must be {_AS_FUNCTION}, but it returned {rate!r}.")
        period = pace.steps_per_epoch or 1
        stride = pace.scheduler_steps or 1
        lead = 0
        position = None if step is None else step // period * stride
    else:
        rate = _rebuild(scheduler, group)
        position = scheduler["last_epoch"]
        period, stride, lead = _fitted(pace, position, step)
    if pace.scheduler_steps is None and not _shows_pace(scheduler, rate, position, group):
        raise ValueError(f"Nothing in the file shows the scheduler's pace yet. {_SAY_STEPS}")

    def by_update(schedule: Schedule) -> Schedule:
        return schedulers.per_epoch(lambda count: schedule(count * stride + lead), period)

    changed: dict[str, Any] = {"lr": by_update(rate)}
    if "max_momentum" in group:
        if not hasattr(rate, "momentum"):
            raise ValueError(
                "A parameter group has base_momentum and max_momentum, but the schedule has no "
                "`.momentum`, as one_cycle_lr's has."
            )
        if "betas" in group:
            changed["betas"] = (by_update(rate.momentum), float(group["betas"][1]))
        else:
            changed["momentum"] = by_update(rate.momentum)
    # After its last step OneCycleLR holds a rate that no update uses.
    end = math.inf if callable(scheduler) else scheduler.get("total_steps", math.inf)
    if position is not None and position < end:
        _check_rate(float(rate(position)), group, position)
    return changed


def _shows_pace(
    scheduler: Any, rate: Schedule, position: int | None, group: Mapping[str, Any]
) -> bool:
    """Whether the file would be another if each call of the scheduler had made two steps."""
    if not position or not callable(scheduler):
        return bool(position)
    return not _is_saved_rate(float(rate(position)), group) or bool(
        rate(2 * position) != rate(position)
    )


def _is_saved_rate(rate: float, group: Mapping[str, Any]) -> bool:
    base = float(group.get("initial_lr", 0))
    return math.isclose(rate, float(group["lr"]), rel_tol=1e-5, abs_tol=2e-7 * base)


def _fitted(pace: Pace, position: int, step: int | None) -> tuple[int, int, int]:
    """The updates to a call of the scheduler, its steps in a call, and how many it is ahead."""
    period = pace.steps_per_epoch or 1
    stride = pace.scheduler_steps or 1
    if period == 1 and pace.scheduler_steps is None and step and position % step == 0:
        stride = max(position // step, 1)
        if 0 < position - step <= _MOST_SKIPPED:
            raise _in_doubt(position, step)
    is_known = pace.steps_per_epoch or (position and step)
    if is_known and (step is None or step // period * stride == position):
        return period, stride, 0
    if pace.steps_per_epoch == 1 and step is not None and (lead := position - step * stride) > 0:
        # A gradient scaler skips updates, and the scheduler goes on.
        is_in_doubt = pace.scheduler_steps is None and lead > step > 0
        is_far = lead > (_MOST_SKIPPED + step // 100) * stride
        if is_in_doubt or (is_far and pace.scheduler_steps is None):
            raise _in_doubt(position, step)
        return 1, stride, lead
    updates = "an unknown number of" if step is None else step
    raise ValueError(
        f"The scheduler has made {position} steps in {updates} updates, and steps_per_epoch is "
        f"{pace.steps_per_epoch}. Set it to the number of updates between calls of "
        "scheduler.step(), which may be 1. The file must have been saved after that call. If a "
        "call made several steps, as Accelerate's makes one a process, pass scheduler_steps= too."
    )


def _in_doubt(position: int, step: int) -> ValueError:
    return ValueError(
        f"The scheduler has made {position} steps in {step} updates. The file cannot show whether "
        f"each call made several, or a gradient scaler skipped updates. {_SAY_STEPS}"
    )


def _check_rate(rate: float, group: Mapping[str, Any], position: int) -> None:
    saved = float(group["lr"])
    if not _is_saved_rate(rate, group):
        raise ValueError(
            f"After {position} steps the schedule gives a rate of {rate:.7g}, but the file has "
            f"{saved:.7g}. Something else set the rate, or this is not the run's scheduler, or "
            "steps_per_epoch or scheduler_steps is not the run's."
        )


def _rebuild(state: Mapping[str, Any], group: Mapping[str, Any]) -> Any:
    if "patience" in state:
        raise ValueError(
            "ReduceLROnPlateau follows the loss, and cannot be carried over. Pass only the model "
            "and the optimizer to get the current rate, and chain optax.contrib.reduce_on_plateau "
            f"with patience={state['patience'] + 1}: it cuts the rate when its patience is "
            "reached, and PyTorch when it is passed."
        )
    if "initial_lr" not in group:
        raise ValueError("A parameter group has no initial_lr, so this is not its scheduler.")
    if isinstance(state.get("T_cur"), float):
        raise ValueError(
            "The scheduler was stepped as step(epoch), with values that are not saved. As "
            f"scheduler=, pass {_AS_FUNCTION}."
        )
    if "_schedule_phases" in state and "_anneal_func_type" in state:
        return _one_cycle(state, group)
    parts = state.get("_schedulers", ())
    if "_milestones" in state and not any("_schedule_phases" in part for part in parts):
        return schedulers.sequential_lr([_rebuild(p, group) for p in parts], state["_milestones"])
    arguments = {k: v for k, v in state.items() if k not in _PROGRESS and not k.startswith("_")}
    build = _BY_ARGUMENTS.get(frozenset(arguments))
    if build is None:
        kind = "LambdaLR, whose function is not saved," if "lr_lambdas" in state else list(state)
        raise ValueError(
            f"The scheduler {kind} cannot be rebuilt from its state. As scheduler=, pass "
            f"{_AS_FUNCTION}."
        )
    if "milestones" in arguments:
        arguments["milestones"] = Counter(arguments["milestones"]).elements()
    return build(float(group["initial_lr"]), **arguments)


def _one_cycle(state: Mapping[str, Any], group: Mapping[str, Any]) -> Schedule:
    phases = state["_schedule_phases"]
    initial, peak, final = (float(group[key]) for key in ("initial_lr", "max_lr", "min_lr"))
    return schedulers.one_cycle_lr(
        peak,
        state["total_steps"],
        pct_start=(phases[0]["end_step"] + 1) / state["total_steps"],
        anneal_strategy=state["_anneal_func_type"],
        cycle_momentum=state["cycle_momentum"],
        div_factor=peak / initial if peak else 1.0,
        final_div_factor=initial / final if peak else 1.0,
        three_phase=len(phases) == 3,
        **{key: group[key] for key in ("base_momentum", "max_momentum") if key in group},
    )
