"""PyTorch's state dicts, in both directions."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from optim_rules._step.slots import SavedSlots
from optim_rules._tree.paths import Tree, flatten
from optim_rules.checkpoints._common import Checkpoint, slot_like, to_array
from optim_rules.checkpoints._pytorch_files import parts_of
from optim_rules.checkpoints._pytorch_names import owners, respell, stated_names
from optim_rules.checkpoints._pytorch_rules import SCALARS, arguments_of, needed_slots, rules_of
from optim_rules.checkpoints._pytorch_schedule import Pace, scheduled, updates_made


def from_pytorch(
    model: Mapping[str, Any],
    optimizer: Mapping[str, Any] | None = None,
    names: Sequence[str] | None = None,
    *,
    in_order: bool = False,
    scheduler: Mapping[str, Any] | Callable[[float], Any] | None = None,
    steps_per_epoch: int | None = None,
    scheduler_steps: int | None = None,
    ignore: Collection[str] = (),
) -> Checkpoint:
    """Reads the state dicts of a run, as `torch.load` returns them.

    Args:
        model: the model's state dict; or, alone, a checkpoint that holds the model's, the
            optimizer's and perhaps a scheduler's, as Lightning's does.
        optimizer: the optimizer's. SGD's holds no step count.
        names: the parameters in the order that the optimizer got them, group after group. PyTorch
            keys state by position, so this is needed unless the optimizer was built from
            `named_parameters()`, or no two parameters have the same shape.
        in_order: in place of `names`, says that the optimizer got `model.parameters()`.
        scheduler: the scheduler's state dict, or a function from a group's base rate to its
            schedule. The groups then hold schedules, which are checked against the saved rates.
        steps_per_epoch: the updates between calls of `scheduler.step()`. Not needed if the file
            shows that it is 1.
        scheduler_steps: the steps that each such call makes. Accelerate makes one for each process,
            unless `split_batches` is set. Not needed if the scheduler's state dict shows it.
        ignore: keys of the parameter groups to leave out.
    """
    model, optimizer, scheduler, step = parts_of(model, optimizer, scheduler)
    pace = Pace(steps_per_epoch, scheduler_steps)
    for argument, count in pace._asdict().items():
        if count is not None and (scheduler is None or count < 1 or count % 1):
            raise ValueError(f"{argument}={count} must be positive and whole, with a scheduler.")
    states = {
        key: {slot: value for slot, value in entries.items() if value is not None}
        for key, entries in optimizer["state"].items()
    }
    ignore = [ignore] if isinstance(ignore, str) else ignore
    saved = [{k: v for k, v in g.items() if k not in ignore} for g in optimizer["param_groups"]]
    arguments = list(map(arguments_of, saved))
    rules = sorted({rule for group in saved for rule in _rules(group, states)})
    name_of = owners(model, optimizer, names, in_order)
    params = {name: to_array(model[name]) for name in name_of.values()}

    slots: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, entries in states.items():
        name = name_of[key]
        for slot, value in entries.items():
            if slot != "step":
                slots[slot][name] = _slot(params[name], slot, value, name)

    counts = [int(entries["step"]) for entries in states.values() if "step" in entries]
    if counts:
        step = max(*counts, step or 0)
    elif step is None and "sgd" not in rules and not slots:
        step = 0
    elif step is None and steps_per_epoch and isinstance(scheduler, Mapping):
        step = updates_made(scheduler, pace)
    own_counts = _own_counts(saved, states, step)
    if own_counts:
        slots["step"] = {name_of[key]: count for key, count in own_counts.items()}

    owned = ([name_of[key] for key in group["params"]] for group in saved)
    schedules = (scheduled(group, scheduler, step, pace) for group in saved)
    groups = [(own, a | b) for own, a, b in zip(owned, arguments, schedules)]
    source = f"PyTorch's {' or '.join(rules)}"
    ours = [f"pytorch.{rule}" for rule in rules]
    return Checkpoint(params, SavedSlots(slots, source, ours), step, groups)


def to_pytorch(
    optimizer: Any, slots: Mapping[str, Tree], step: int, names: Sequence[str] | None = None
) -> None:
    """Loads exported slots into a `torch.optim` optimizer, which then resumes the run.

    Args:
        optimizer: built on the model's parameters, with the run's arguments.
        slots: from `export_slots`, under PyTorch's names and in its layout. The trees may be
            nested.
        step: the number of updates made.
        names: as in `from_pytorch`; not needed with `named_parameters()`.
    """
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"Pass the torch.optim optimizer itself, not a {type(optimizer).__name__}.")
    saved = optimizer.state_dict()
    name_of = stated_names(saved, names)
    if not name_of:
        raise ValueError("Pass names=, or build the optimizer from model.named_parameters().")
    values: dict[Any, dict[str, Any]] = {key: {} for key in name_of}
    for slot, tree in slots.items():
        leaves = {str(path): x for path, x in zip(*flatten(tree)[:2])}
        for key, path in respell(name_of, leaves, f"the slot {slot!r}").items():
            if leaves[path] is not None:
                values[key][slot] = leaves[path]

    saved["state"] = {}
    for group, live in zip(saved["param_groups"], optimizer.param_groups):
        for key, tensor in zip(group["params"], live["params"]):
            name = name_of[key]
            count = int(values[key].pop("step", step))
            if count and (values[key] or not slots):  # None in every slot marks a frozen parameter.
                _check_slots(group, values[key].keys(), name)
            entries = {
                slot: tensor.new_tensor(_slot(tensor, slot, value, name))
                for slot, value in values[key].items()
            }
            if entries.keys() - {"momentum_buffer"}:
                entries["step"] = count
            # No state means the first step, except to Adagrad, which makes its state at once.
            if entries and (count or "sum" in entries):
                saved["state"][key] = entries
    if saved["state"]:
        optimizer.load_state_dict(saved)


def _rules(group: Mapping[str, Any], states: Mapping[Any, Mapping[str, Any]]) -> list[str]:
    slots = {slot for key in group["params"] for slot in states.get(key, ())} - {"step"}
    rules = rules_of(group, slots)
    if rules:
        return rules
    raise ValueError(
        f"No rule of the PyTorch dialect has the slots {sorted(slots)} and the arguments "
        f"{sorted(group.keys() - {'params', 'param_names'})}, so the run cannot be carried over."
    )


def _own_counts(
    groups: Sequence[Mapping[str, Any]], states: Mapping[Any, Mapping[str, Any]], step: int | None
) -> dict[Any, int]:
    """Each parameter's count of updates, if one shared count does not serve."""
    counts = {}
    needed = False
    for group in groups:
        plain_sgd = not group.keys() & {"eps", "betas"} and not group.get("momentum")
        for key in group["params"]:
            entries = states.get(key, {})
            # SGD keeps no count, and asks only whether a step is the parameter's first.
            counts[key] = int(entries.get("step", step or 1)) if entries else 0
            behind = "step" in entries and counts[key] != step
            needed |= behind or not (entries or plain_sgd)
    return counts if needed else {}


def _check_slots(group: Mapping[str, Any], given: Collection[str], name: str) -> None:
    wanted = [needed_slots(rule, group) for rule in rules_of(group, ())]
    if wanted and set(given) not in wanted:
        raise ValueError(
            f"{name!r} has the slots {sorted(given)}, but this optimizer keeps "
            f"{sorted(wanted[0])}. Build it with the run's class and arguments."
        )


def _slot(param: Any, slot: str, value: Any, name: str) -> Any:
    if slot in SCALARS:
        return to_array(value).reshape(())
    return slot_like(param, value, f"{slot} of {name}")
