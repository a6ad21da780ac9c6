"""Paddle's state dicts."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from optim_rules.checkpoints._common import Arrays, Checkpoint, common_step, slot_like, to_array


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
    params = {name: to_array(tensor) for name, tensor in model.items() if tensor is not table}
    slots: dict[str, Arrays] = defaultdict(dict)
    steps = {}
    for name in params:
        internal = table.get(name) or getattr(model[name], "name", None)
        if internal is None:
            raise ValueError("The parameters' internal names are lost; use keep_name_table=True.")
        for key, value in optimizer.items():
            match = re.fullmatch(rf"{re.escape(internal)}_(.+)_\d+", key)
            if match and match[1] == "beta2_pow_acc" and beta2:
                power = to_array(value).reshape(())
                if power > np.finfo(np.float32).tiny * 2:  # Below that it has stopped shrinking.
                    steps[name] = round(math.log(power) / math.log(power.dtype.type(beta2))) - 1
            elif match and not match[1].endswith("_pow_acc"):
                slots[match[1]][name] = slot_like(params[name], value, key)
    if not slots and optimizer.keys() - {"LR_Scheduler"}:
        raise ValueError(f"None of the optimizer's {list(optimizer)} belongs to this model.")
    return Checkpoint(params, dict(slots), common_step(steps))
