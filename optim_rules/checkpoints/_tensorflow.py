"""TensorFlow's checkpoint reader."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from optim_rules.checkpoints._common import Arrays, Checkpoint, common_step

# TensorFlow 1 numbers slots in the order of their creation.
_TF1_SLOTS = {
    "RMSProp": ("rms", "momentum"),
    "centered RMSProp": ("rms", "mg", "momentum"),
    "Adadelta": ("accum", "accum_update"),
    "Momentum": ("momentum",),
    "Adagrad": ("accumulator",),
    "Adam": ("m", "v"),
}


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
    step = common_step({key: int(arrays[key]) for key in counters if key in arrays})
    params = {
        key: array
        for key, array in arrays.items()
        if array.dtype.kind not in "iubSO"
        and not key.startswith(tuple(scopes))
        and not re.fullmatch(r"(.*/)?beta[12]_power(_\d+)?", key)
    }
    return Checkpoint(params, dict(slots), step)
