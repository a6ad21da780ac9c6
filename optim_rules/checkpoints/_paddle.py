"""Paddle's state dicts."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from optim_rules._step.slots import SavedSlots
from optim_rules.checkpoints import _powers
from optim_rules.checkpoints._common import Arrays, Checkpoint, slot_like, to_array

_NAME_TABLE = "StructuredToParameterName@@"
_POWERS = {"beta1_pow_acc": "beta1", "beta2_pow_acc": "beta2"}
# A file shows its rule only by its slots. Lamb has those of Adam, and LARS those of Momentum.
_KINDS = {
    "Adadelta": ({"_avg_squared_grad", "_avg_squared_update"}, ["paddle.adadelta"]),
    "Adagrad": ({"moment"}, ["paddle.adagrad"]),
    "Adam": ({"moment1", "moment2", "moment2_max", *_POWERS}, ["paddle.adam", "paddle.adamw"]),
    "Momentum": ({"velocity"}, ["paddle.sgd"]),
    "RMSProp": ({"mean_square", "mean_grad", "momentum"}, ["paddle.rmsprop"]),
    "Adamax": ({"moment", "inf_norm", "beta1_pow_acc"}, []),
    "ASGD": ({"d", "y", "m"}, []),
    "NAdam": ({"moment1", "moment2", "momentum_decay_pow", "beta2_pow", "mu_product"}, []),
    "RAdam": ({"moment1", "moment2", "beta1_pow", "beta2_pow", "rho"}, []),
    "Rprop": ({"prevs", "learning_rates"}, []),
}
_SLOTS = sorted({slot for slots, _ in _KINDS.values() for slot in slots})
_KEY = re.compile(rf"(.+?)_({'|'.join(_SLOTS)})_\d+")


def from_paddle(
    model: Mapping[str, Any],
    optimizer: Mapping[str, Any],
    *,
    beta1: float | None = None,
    beta2: float | None = None,
    step: int | None = None,
) -> Checkpoint:
    """Reads what `paddle.load` returns for a `.pdparams` and a `.pdopt` file.

    Master weights take the place of their 16-bit copies. A tied weight keeps its first name.

    Args:
        model: the model's state dict. If loaded as NumPy, it needs `keep_name_table=True`.
        optimizer: the optimizer's.
        beta1: Adam's.
        beta2: Adam's. Paddle keeps no step count, but it follows from the stored powers of beta.
        step: the number of updates made. It is needed once those powers have underflowed.
    """
    for label, value, suffix in (("model", model, "pdparams"), ("optimizer", optimizer, "pdopt")):
        if not isinstance(value, Mapping):
            raise TypeError(
                f"{label} must be a state dict, got {type(value).__name__}. Pass "
                f"paddle.load('model.{suffix}') or {label}.state_dict()."
            )
    betas = _powers.given_betas(beta1=beta1, beta2=beta2)
    names = _names(model)
    params = {name: _array(model[name]) for name in names.values()}
    for internal, master in optimizer.get("master_weights", {}).items():
        if internal in names:
            name = names[internal]
            params[name] = slot_like(params[name], _array(master), f"The master weight of {name}")

    keys = _slot_keys(optimizer, names)
    found = {slot for slot, _ in keys}
    kind = next((kind for kind, (slots, _) in _KINDS.items() if found <= slots), None)
    source = f"Paddle's {kind or sorted(found)}"
    rules = _KINDS[kind][1] if kind else []
    slots: dict[str, dict[str, Any]] = defaultdict(dict)
    powers: dict[str, dict[str, np.floating]] = defaultdict(dict)
    for (slot, name), key in keys.items():
        array = _array(optimizer[key])
        if slot in _POWERS:
            powers[name][_POWERS[slot]] = array.flat[0]
        elif rules or array.shape == params[name].shape:  # Other rules keep scalars too.
            slots[slot][name] = slot_like(params[name], array, key)

    scheduler = optimizer.get("LR_Scheduler", {})
    steps = _steps(powers, betas, step or scheduler.get("last_epoch", 0)) if rules else {}
    shown = max(steps.values(), default=step)
    if step not in (None, shown):
        raise ValueError(f"step={step} is not the run's: Adam's powers of beta give {shown}.")
    step = shown
    if len(set(steps.values())) > 1:  # A parameter's powers stand still while it has no gradient.
        slots["step"] = steps
    if scheduler and scheduler.get("last_epoch") != step:
        warnings.warn(
            f"The LR_Scheduler is at {scheduler}, and the step is {step}. A schedule here gets the "
            "step, so write yours to go on from that state.",
            stacklevel=2,
        )
    arrays: dict[str, Arrays] = SavedSlots(slots, source, rules) if found else {}
    return Checkpoint(params, arrays, step)


def _array(tensor: Any) -> np.ndarray:
    array = to_array(tensor)
    return array.view(jnp.bfloat16) if array.dtype == np.uint16 else array  # Paddle's spelling.


def _names(model: Mapping[str, Any]) -> dict[str, str]:
    """The parameters' names by the internal ones, which the optimizer uses."""
    table = model.get(_NAME_TABLE, {})
    names = dict[str, str]()
    for name, tensor in model.items():
        if name == _NAME_TABLE:
            continue
        if not hasattr(tensor, "shape"):
            raise TypeError(
                f"The model's {name!r} is not a tensor. Pass the model's state dict, then the "
                "optimizer's."
            )
        internal = table.get(name) or getattr(tensor, "name", None)
        if internal is None:
            raise ValueError("The parameters' internal names are lost; use keep_name_table=True.")
        first = names.setdefault(internal, name)
        if first != name and not np.array_equal(to_array(tensor), to_array(model[first])):
            raise ValueError(f"{first!r} and {name!r} differ, but share the name {internal!r}.")
    if not names:
        raise ValueError("The model's state dict is empty.")
    return names


def _slot_keys(optimizer: Mapping[str, Any], names: dict[str, str]) -> dict[tuple[str, str], str]:
    """Keys by slot and parameter. A key is `<parameter>[_<optimizer's name>]_<slot>_<n>`."""
    parsed: dict[str, tuple[str, dict[str, str]]] = {}
    for key in optimizer:
        if key in (_NAME_TABLE, "LR_Scheduler", "master_weights"):
            continue
        match = _KEY.fullmatch(str(key))
        stem = re.sub(r"_fp32_master_\d+", "", match[1]) if match else ""
        cuts = [i for i, letter in enumerate(f"{stem}_") if letter == "_" and stem[:i] in names]
        parsed[key] = (match[2] if match else "", {stem[i:]: names[stem[:i]] for i in cuts})
    if not parsed:
        return {}
    # One parameter's name can begin with another's, but the optimizer's is the same in every key.
    shared = set.intersection(*(set(owners) for _, owners in parsed.values()))
    if not shared:
        strays = [key for key, (_, owners) in parsed.items() if "" not in owners]
        raise ValueError(
            f"The optimizer's {strays} belong to none of the model's {list(names)}. Pass the "
            "model's state dict, then the optimizer's, both from one run."
        )
    tail = min(shared, key=len)
    keys: dict[tuple[str, str], str] = {}
    for key, (slot, owners) in parsed.items():
        other = keys.setdefault((slot, owners[tail]), key)
        if other != key:
            raise ValueError(f"{other!r} and {key!r} are two optimizers' state for one parameter.")
    return keys


def _steps(
    powers: Mapping[str, _powers.Powers], betas: _powers.Betas, scheduled: int
) -> dict[str, int]:
    """Each parameter's step, or nothing if the betas are needed to tell."""
    distinct = {tuple(pair.items()): pair for pair in powers.values()}
    found = {key: _powers.step_from(pair, betas) for key, pair in distinct.items()}
    spent = [key for key, pair in distinct.items() if _powers.underflowed(pair)]
    if spent and "beta2" in betas:
        least = max(_powers.underflow_step(distinct[key], betas) for key in spent)
        found |= dict.fromkeys(spent, max(least, scheduled))
        if scheduled < least:
            raise ValueError(
                f"Adam's powers of beta have underflowed, so the step is only known to be {least} "
                f"or more. Pass step=, the updates made; without a schedule, {least} will do."
            )
    if None not in found.values():
        return {name: found[tuple(pair.items())] or 0 for name, pair in powers.items()}
    if len(distinct) > 1:
        raise ValueError("The parameters have made different numbers of steps; pass beta1, beta2.")
    return {}
