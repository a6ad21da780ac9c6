"""What every helper returns, and the checks that they share."""

import dataclasses
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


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


def to_array(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "is_sparse") and hasattr(tensor, "resolve_conj"):  # PyTorch
        tensor = tensor.detach().cpu().to_dense()
        tensor = tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor
    return np.array(tensor.numpy() if hasattr(tensor, "numpy") else tensor)


def slot_like(param: Any, value: Any, label: str) -> np.ndarray:
    array = to_array(value)
    if array.shape != tuple(param.shape):
        raise ValueError(
            f"{label} has shape {array.shape}, but the parameter {tuple(param.shape)}. Check the "
            "order of the names, and whether a kernel is transposed."
        )
    return array
