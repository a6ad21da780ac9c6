"""Which rule a PyTorch parameter group is from. The file does not name its class."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from optim_rules.dialects import pytorch

SCALARS = ("step", "mu_product")
SCHEDULER_KEYS = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"})

_MOMENTS = {"exp_avg", "exp_avg_sq"}
# A rule's slots, and an argument that its groups always have.
_RULES: dict[str, tuple[set[str], str]] = {
    "sgd": (set(), "dampening"),
    "rmsprop": ({"square_avg"}, "alpha"),
    "adadelta": ({"square_avg", "acc_delta"}, "rho"),
    "adagrad": ({"sum"}, "lr_decay"),
    "adam": (_MOMENTS, "amsgrad"),
    "adamw": (_MOMENTS, "amsgrad"),
    "adamax": ({"exp_avg", "exp_inf"}, "weight_decay"),
    "nadam": (_MOMENTS | {"mu_product"}, "momentum_decay"),
    "radam": (_MOMENTS, "foreach"),  # Since 1.12. Without it, a group could be Yogi's or Lamb's.
    "sparse_adam": (_MOMENTS, "betas"),
}
_OPTIONAL_SLOTS = dict(momentum="momentum_buffer", centered="grad_avg", amsgrad="max_exp_avg_sq")
_ARGUMENTS = {rule: set(inspect.signature(getattr(pytorch, rule)).parameters) for rule in _RULES}
_ANY_ARGUMENT = frozenset().union(*_ARGUMENTS.values())
# Arguments of rules that share their slots' names with ours, in torch.optim and other packages.
_FOREIGN = frozenset(
    """adam_w_mode always_adapt bias_correction buffer caution correct_bias decoupled_decay etas
    grad_averaging lambd lr_in_momentum max_grad_norm max_iter ns_steps relative_step
    schedule_decay swa_lr trust_clip trust_coeff trust_coefficient weight_decouple""".split()
)


def arguments_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's entries that a dialect takes. Those that may change the arithmetic are refused."""
    others = group.keys() - _ANY_ARGUMENT - SCHEDULER_KEYS - {"params", "param_names"}
    foreign = {key: group[key] for key in sorted(others & _FOREIGN)}
    if foreign:
        raise ValueError(
            f"A parameter group has {foreign}, so its rule is none of the PyTorch dialect's "
            f"{list(_RULES)} and cannot be carried over. To accept other numbers, pass "
            f"ignore={list(foreign)}."
        )
    unknown = sorted(key for key in others if not isinstance(group[key], str | None))
    if unknown:
        raise ValueError(
            f"A parameter group has {unknown}, which no rule here reads, so they cannot be carried "
            f"over. Apply them to its arguments yourself, and pass ignore={unknown}."
        )
    return {key: _plain(value) for key, value in group.items() if key in _ANY_ARGUMENT}


def rules_of(group: Mapping[str, Any], slots: Collection[str]) -> list[str]:
    """The rules that could have written a group whose parameters hold `slots`."""
    keys = group.keys() & _ANY_ARGUMENT
    rules = [rule for rule in _RULES if keys <= _ARGUMENTS[rule]]
    if slots:
        rules = [rule for rule in rules if _RULES[rule][0] <= set(slots) <= _possible_slots(rule)]
    if keys & {"eps", "foreach"}:  # Otherwise the group has been cut down, and shows little.
        rules = [rule for rule in rules if _RULES[rule][1] in keys]
    if group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
        rules = [rule for rule in rules if rule != "adamw"]
    return rules


def needed_slots(rule: str, group: Mapping[str, Any]) -> set[str]:
    return _RULES[rule][0] | {slot for key, slot in _OPTIONAL_SLOTS.items() if group.get(key)}


def _possible_slots(rule: str) -> set[str]:
    return needed_slots(rule, dict.fromkeys(_ARGUMENTS[rule], True))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value
