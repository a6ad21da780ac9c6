"""Finding the state dicts of a model, an optimizer and a scheduler in what the caller passed."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_USAGE = (
    "Call from_pytorch(model.state_dict(), optimizer.state_dict()), or pass one dict that holds "
    "both, as torch.load returns it."
)
_MODEL_KEYS = ("model", "state_dict", "model_state_dict")


class Parts(NamedTuple):
    model: dict[str, Any]
    optimizer: Mapping[str, Any]
    scheduler: Any
    step: int | None


def parts_of(model: Any, optimizer: Any, scheduler: Any) -> Parts:
    step = None
    if _is_optimizer(model):
        raise TypeError(f"The first argument is an optimizer's state. {_USAGE}")
    if optimizer is None and isinstance(model, Mapping):
        whole = model
        optimizer = _only(whole, _is_optimizer, "optimizer")
        if optimizer is None:
            raise ValueError(f"There is no optimizer's state in {_described(whole)}. {_USAGE}")
        usual = {key: whole[key] for key in _MODEL_KEYS if _is_model(whole.get(key))}
        model = _only(usual or whole, _is_model, "model")
        if scheduler is None:
            scheduler = _only(whole, _is_scheduler, "scheduler")
        if "pytorch-lightning_version" in whole:  # In other files the key may count batches.
            step = whole.get("global_step")
            model = whole.get("current_model_state", model)  # Then state_dict is an average.
    for name, value, fits in (("model", model, _is_model), ("optimizer", optimizer, _is_optimizer)):
        if not fits(value):
            raise TypeError(f"{name} must be a state dict, got {_described(value)}. {_USAGE}")
    if not (scheduler is None or callable(scheduler) or _is_scheduler(scheduler)):
        raise TypeError(
            "scheduler must be the state dict of one from torch.optim.lr_scheduler, or a function "
            f"from a group's base rate to its schedule; got {_described(scheduler)}."
        )
    tensors = {name: tensor for name, tensor in model.items() if hasattr(tensor, "shape")}
    return Parts(tensors, optimizer, scheduler, step)


def _only(whole: Mapping[str, Any], fits: Callable[[Any], bool], kind: str) -> Any:
    found = {}
    for key, value in whole.items():
        if isinstance(value, list | tuple):
            found.update({f"{key}[{i}]": item for i, item in enumerate(value) if fits(item)})
        elif fits(value):
            found[key] = value
    if len(found) > 1:
        raise ValueError(
            f"The checkpoint has more than one {kind}: {list(found)}. Choose, with "
            "from_pytorch(model, optimizer, scheduler=...)."
        )
    return next(iter(found.values()), None)


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Mapping) and {"state", "param_groups"} <= value.keys()


def _is_scheduler(value: Any) -> bool:
    return isinstance(value, Mapping) and ("last_epoch" in value or "_schedulers" in value)


def _is_model(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and any(hasattr(item, "shape") for item in value.values())
        and not any(map(_is_optimizer, value.values()))
    )


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {reprlib.repr(list(value))}"
    return repr(value) if isinstance(value, str | None) else f"a {type(value).__name__}"
