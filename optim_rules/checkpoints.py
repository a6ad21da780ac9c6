"""From what another framework's own loader returns to parameters, slots and a step count.

Nothing here imports a framework, opens a file or unpickles. Arrays keep the framework's layout.
"""

import dataclasses
import inspect
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optim_rules.dialects import pytorch

__all__ = [
    "Checkpoint",
    "from_keras",
    "from_paddle",
    "from_pytorch",
    "from_tensorflow",
    "to_pytorch",
]

Arrays = dict[str, np.ndarray]

# TensorFlow 1 numbers slots in the order of their creation.
_TF1_SLOTS = {
    "RMSProp": ("rms", "momentum"),
    "centered RMSProp": ("rms", "mg", "momentum"),
    "Adadelta": ("accum", "accum_update"),
    "Momentum": ("momentum",),
    "Adagrad": ("accumulator",),
    "Adam": ("m", "v"),
}
# Groups also hold schedulers' notes and users' own keys.
_PYTORCH_ARGUMENTS = frozenset(
    name
    for factory in pytorch.__all__
    for name in inspect.signature(getattr(pytorch, factory)).parameters
)
_KERAS_SLOTS = (
    "accumulated_delta_var",
    "accumulated_grad",
    "accumulator",
    "average_gradient",
    "momentum",
    "velocity",
    "velocity_hat",
)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A saved run, ready for `import_slots`.

    Attributes:
        params: arrays by name. Where the file does not tell them apart, this includes buffers
            that are not trained, such as batch statistics.
        slots: `{slot name: {parameter name: array}}`.
        step: the number of updates made, or None if the file does not say.
        groups: `(parameter names, the dialect's arguments)` for each parameter group; empty if
            the file holds no hyperparameters.
    """

    params: Arrays
    slots: dict[str, Arrays]
    step: int | None
    groups: list[tuple[list[str], dict[str, Any]]] = dataclasses.field(default_factory=list)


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
    arrays = {name: _array(tensor) for name, tensor in model.items() if hasattr(tensor, "shape")}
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
                slots[slot][name] = _slot_like(arrays[name], value, f"{slot} of {name}")
    groups = [
        (
            [position_names[position] for position in group["params"]],
            {key: value for key, value in group.items() if key in _PYTORCH_ARGUMENTS},
        )
        for group in optimizer["param_groups"]
    ]
    params = {name: arrays[name] for name in position_names.values()}
    return Checkpoint(params, dict(slots), _common_step(steps), groups)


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
                    _slot_like(tensor, tree[name], f"{slot} of {name}")
                )
        if entries.keys() - {"momentum_buffer"}:
            entries["step"] = step
        if entries and step:  # SGD takes a missing buffer to mean the first step.
            saved["state"][position] = entries
    if step:
        optimizer.load_state_dict(saved)


def from_tensorflow(reader: Any, renamed: Mapping[str, str] | None = None) -> Checkpoint:
    """Reads what `tf.train.load_checkpoint` returns.

    It takes the files of `tf.compat.v1.train.Saver`, whose step is `global_step`, and those of
    `tf.train.Checkpoint` with a legacy Keras optimizer.

    Args:
        reader: the checkpoint reader.
        renamed: for a TensorFlow 1 optimizer built with `name=`, that name and the default one,
            as in `{"train_op": "RMSProp"}`.
    """
    suffix = "/.ATTRIBUTES/VARIABLE_VALUE"
    keys = {key.removesuffix(suffix): key for key in sorted(reader.get_variable_to_shape_map())}
    keys.pop("_CHECKPOINTABLE_OBJECT_GRAPH", None)
    arrays = {name: np.asarray(reader.get_tensor(key)) for name, key in keys.items()}
    slots: dict[str, Arrays] = defaultdict(dict)
    counters, scopes = ["global_step"], set()
    for key in list(arrays):
        if match := re.fullmatch(r"(.+)/\.OPTIMIZER_SLOT/(.+)/([^/]+)", key):
            slots[match[3]][match[1]] = arrays.pop(key)
            scopes.add(f"{match[2]}/")
            counters.append(f"{match[2]}/iter")
        elif (match := re.fullmatch(r"(.+)/([^/]+?)(?:_([12]))?", key)) and match[1] in keys:
            kind = (renamed or {}).get(match[2], match[2])
            if kind == "RMSProp" and f"{match[1]}/{match[2]}_2" in keys:
                kind = "centered RMSProp"
            if kind in _TF1_SLOTS:
                slots[_TF1_SLOTS[kind][int(match[3] or 0)]][match[1]] = arrays.pop(key)
    if not slots:
        raise ValueError(
            f"Found no optimizer slots among {list(arrays)}. If the optimizer had its own name, "
            "pass renamed=; for a Keras 3 model, use from_keras."
        )
    step = _common_step({key: int(arrays[key]) for key in counters if key in arrays})
    params = {
        key: array
        for key, array in arrays.items()
        if array.dtype.kind not in "iubSO"
        and not key.startswith(tuple(scopes))
        and not re.fullmatch(r"(.*/)?beta[12]_power(_\d+)?", key)
    }
    return Checkpoint(params, dict(slots), step)


def from_keras(model: Any) -> Checkpoint:
    """Reads a compiled Keras 3 model, as `keras.saving.load_model` returns it.

    Parameters go by their path below the model, such as `"dense/kernel"`. The one group holds
    the optimizer's configuration; replace a schedule in it with a JAX one.
    """
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None or not optimizer.built:
        raise ValueError("The model has no trained optimizer; load it with compile=True.")
    paths = [variable.path for variable in model.trainable_variables]
    if len(set(paths)) < len(paths):
        raise ValueError(f"The model's variables need distinct paths, but are {paths}.")
    names = {path: path.removeprefix(f"{model.name}/") for path in paths}
    params = {names[v.path]: _array(v) for v in model.trainable_variables}
    slots: dict[str, Arrays] = defaultdict(dict)
    owners = {
        f"{re.sub('[/:]', '_', path)}_{slot}": (slot, name)
        for path, name in names.items()
        for slot in _KERAS_SLOTS
    }
    for variable in optimizer.variables:
        if variable.name in owners:
            slot, name = owners[variable.name]
            slots[slot][name] = _array(variable)
    groups = [(list(params), optimizer.get_config())]
    return Checkpoint(params, dict(slots), int(_array(optimizer.iterations)), groups)


def from_paddle(
    model: Mapping[str, Any], optimizer: Mapping[str, Any], *, beta2: float | None = None
) -> Checkpoint:
    """Reads what `paddle.load` returns for a `.pdparams` and a `.pdopt` file.

    Args:
        model: the model's state dict. If loaded as NumPy, it needs `keep_name_table=True`.
        optimizer: the optimizer's.
        beta2: Adam's. Paddle keeps no step count, but it follows from the stored power of beta2.
    """
    table = model.get("StructuredToParameterName@@", {})
    params = {name: _array(tensor) for name, tensor in model.items() if tensor is not table}
    slots: dict[str, Arrays] = defaultdict(dict)
    steps = {}
    for name in params:
        internal = table.get(name) or getattr(model[name], "name", None)
        if internal is None:
            raise ValueError("The parameters' internal names are lost; use keep_name_table=True.")
        for key, value in optimizer.items():
            match = re.fullmatch(rf"{re.escape(internal)}_(.+)_\d+", key)
            if match and match[1] == "beta2_pow_acc" and beta2:
                power = _array(value).item()
                if power > np.finfo(np.float32).tiny * 2:  # Below that it has stopped shrinking.
                    steps[name] = round(math.log(power) / math.log(beta2)) - 1
            elif match and not match[1].endswith("_pow_acc"):
                slots[match[1]][name] = _slot_like(params[name], value, key)
    if not slots and optimizer.keys() - {"LR_Scheduler"}:
        raise ValueError(f"None of the optimizer's {list(optimizer)} belongs to this model.")
    return Checkpoint(params, dict(slots), _common_step(steps))


def _array(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "is_sparse") and hasattr(tensor, "resolve_conj"):  # PyTorch
        tensor = tensor.detach().cpu().to_dense()
        tensor = tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor
    return np.array(tensor.numpy() if hasattr(tensor, "numpy") else tensor)


def _slot_like(param: Any, value: Any, label: str) -> np.ndarray:
    array = _array(value)
    if array.shape != tuple(param.shape):
        raise ValueError(
            f"{label} has shape {array.shape}, but the parameter {tuple(param.shape)}. Check the "
            "order of the names, and whether a kernel is transposed."
        )
    return array


def _common_step(steps: Mapping[str, int]) -> int | None:
    if len(set(steps.values())) > 1:
        raise ValueError(
            f"An optimizer here has one step count, but the file has several: {steps}."
        )
    return next(iter(steps.values()), None)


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
