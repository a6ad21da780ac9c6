"""PyTorch's state dicts, in both directions."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from optim_rules.checkpoints._common import Arrays, Checkpoint, common_step, slot_like, to_array
from optim_rules.dialects import pytorch

# Groups also hold schedulers' notes and users' own keys.
_PYTORCH_ARGUMENTS = frozenset(
    name
    for factory in pytorch.__all__
    for name in inspect.signature(getattr(pytorch, factory)).parameters
)


def from_pytorch(
    model: Mapping[str, Any], optimizer: Mapping[str, Any], names: Sequence[str] | None = None
) -> Checkpoint:
    """Reads the state dicts of a model and its optimizer, as `torch.load` returns them.

    Args:
        model: the model's state dict.
        optimizer: the optimizer's. SGD's holds no step count.
        names: the parameters in the order that the optimizer got them, group after group. PyTorch
            keys state by position, so this is needed unless the optimizer was built from
            `named_parameters()`, or as one group from `model.parameters()`, or no two parameters
            have the same shape.
    """
    arrays = {name: to_array(tensor) for name, tensor in model.items() if hasattr(tensor, "shape")}
    position_names = _pytorch_names(optimizer, names) or _infer_names(arrays, optimizer)
    if unknown := [name for name in position_names.values() if name not in arrays]:
        raise ValueError(f"{unknown} are not in the model, which has {list(arrays)}.")
    slots: dict[str, Arrays] = defaultdict(dict)
    steps = {}
    for position, entries in optimizer["state"].items():
        name = position_names[position]
        for slot, value in entries.items():
            if slot == "step":
                steps[name] = int(value)
            elif value is not None:
                slots[slot][name] = slot_like(arrays[name], value, f"{slot} of {name}")
    groups = [
        (
            [position_names[position] for position in group["params"]],
            {key: value for key, value in group.items() if key in _PYTORCH_ARGUMENTS},
        )
        for group in optimizer["param_groups"]
    ]
    params = {name: arrays[name] for name in position_names.values()}
    return Checkpoint(params, dict(slots), common_step(steps), groups)


def to_pytorch(
    optimizer: Any,
    slots: Mapping[str, Mapping[str, Any]],
    step: int,
    names: Sequence[str] | None = None,
) -> None:
    """Loads exported slots into a `torch.optim` optimizer, which then resumes the run.

    Args:
        optimizer: built on the model's parameters, with the run's arguments.
        slots: from `export_slots`, with each tree a dict by name in PyTorch's layout.
        step: the number of updates made.
        names: as in `from_pytorch`; not needed with `named_parameters()`.
    """
    saved = optimizer.state_dict()
    position_names = _pytorch_names(saved, names)
    if not position_names:
        raise ValueError("Pass names=, or build the optimizer from model.named_parameters().")
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    saved["state"] = {}
    for (position, name), tensor in zip(position_names.items(), tensors):
        entries: dict[str, Any] = {}
        for slot, tree in slots.items():
            if name not in tree:
                raise ValueError(f"Slot {slot!r} has no {name!r}; it has {list(tree)}.")
            if tree[name] is not None:
                entries[slot] = tensor.new_tensor(
                    slot_like(tensor, tree[name], f"{slot} of {name}")
                )
        if entries.keys() - {"momentum_buffer"}:
            entries["step"] = step
        if entries and step:  # SGD takes a missing buffer to mean the first step.
            saved["state"][position] = entries
    if step:
        optimizer.load_state_dict(saved)


def _pytorch_names(optimizer: Mapping[str, Any], names: Sequence[str] | None) -> dict[int, str]:
    groups = optimizer["param_groups"]
    positions = [position for group in groups for position in group["params"]]
    if names is None:
        names = [name for group in groups for name in group.get("param_names", ())]
        if not names:
            return {}
    if len(set(names)) != len(positions) or len(names) != len(positions):
        raise ValueError(f"The optimizer has {len(positions)} parameters, but names is {names}.")
    return dict(zip(positions, names))


def _infer_names(arrays: Arrays, optimizer: Mapping[str, Any]) -> dict[int, str]:
    """Matches state to parameters by shape, or by the order of `model.parameters()`."""
    groups = optimizer["param_groups"]
    positions = [position for group in groups for position in group["params"]]
    buffers = ("running_mean", "running_var", "num_batches_tracked")
    candidates = [name for name in arrays if not name.endswith(buffers)]
    shapes = [
        {
            tuple(v.shape)
            for k, v in optimizer["state"].get(p, {}).items()
            if k != "step" and v is not None
        }
        for p in positions
    ]
    fits = [[name for name in candidates if shape <= {arrays[name].shape}] for shape in shapes]
    if all(len(fit) == 1 for fit in fits):
        return {position: fit[0] for position, fit in zip(positions, fits)}
    in_order = all(name in fit for name, fit in zip(candidates, fits))
    if len(groups) == 1 and len(candidates) == len(positions) and in_order:
        return dict(zip(positions, candidates))
    raise ValueError(
        "PyTorch keys optimizer state by position, and the shapes do not tell which parameter is "
        f"which. Pass names=, in the order that the optimizer got them, from {candidates}."
    )
