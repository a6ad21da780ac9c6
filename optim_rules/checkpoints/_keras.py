"""Keras 3's loaded models."""

import re
from collections import defaultdict
from typing import Any

from optim_rules.checkpoints._common import Arrays, Checkpoint, to_array

_KERAS_SLOTS = (
    "accumulated_delta_var",
    "accumulated_grad",
    "accumulator",
    "average_gradient",
    "momentum",
    "velocity",
    "velocity_hat",
)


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
    params = {names[v.path]: to_array(v) for v in model.trainable_variables}
    slots: dict[str, Arrays] = defaultdict(dict)
    owners = {
        f"{re.sub('[/:]', '_', path)}_{slot}": (slot, name)
        for path, name in names.items()
        for slot in _KERAS_SLOTS
    }
    for variable in optimizer.variables:
        if variable.name in owners:
            slot, name = owners[variable.name]
            slots[slot][name] = to_array(variable)
    groups = [(list(params), optimizer.get_config())]
    return Checkpoint(params, dict(slots), int(to_array(optimizer.iterations)), groups)
