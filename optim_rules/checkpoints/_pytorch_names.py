"""Which parameter each entry of a PyTorch optimizer's state belongs to."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from optim_rules.checkpoints._pytorch_rules import SCALARS

# What DataParallel, torch.compile, FSDP and activation checkpointing add to a name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PARALLEL = re.compile(r"^(module\.)+")
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_PASS_NAMES = "Pass names=, in the order that the optimizer got them, group after group"


def owners(
    model: Mapping[str, Any],
    optimizer: Mapping[str, Any],
    names: Sequence[str] | None,
    in_order: bool,
) -> dict[Any, str]:
    """The model's name for each key of the optimizer's state."""
    strays = optimizer["state"].keys() - set(_keys(optimizer))
    if strays:
        raise ValueError(f"The optimizer has state for {strays}, which no group lists.")
    stated = stated_names(optimizer, names)
    found = respell(stated, model, "the model") if stated else _infer(model, optimizer, in_order)
    seen: dict[Any, Any] = {}
    for key, name in found.items():
        first = seen.setdefault(_storage(model[name]), key)
        if first != key:
            tied = "" if found[first] == name else f", which is tied to {found[first]!r}"
            raise ValueError(
                f"The optimizer's entries {first!r} and {key!r} both belong to {name!r}{tied}. A "
                "parameter has one state here. Check that the two files are from one run."
            )
    return found


def stated_names(optimizer: Mapping[str, Any], names: Sequence[str] | None) -> dict[Any, str]:
    """The names that the caller or the file gives, if either does."""
    keys = _keys(optimizer)
    if len(set(keys)) != len(keys):
        raise ValueError(
            f"The optimizer lists a parameter twice, so PyTorch steps it twice: {keys}. That "
            "cannot be carried over."
        )
    own = [name for group in optimizer["param_groups"] for name in group.get("param_names", ())]
    if all(isinstance(key, str) for key in keys):  # From torch.distributed.checkpoint.
        own = keys
    if names is None and not own:
        return {}
    names = own if names is None else list(names)
    if len(set(names)) != len(keys) or len(names) != len(keys):
        raise ValueError(f"The optimizer has {len(keys)} parameters, but names is {names}.")
    theirs = [_bare(name) for name in own]
    ours = [_bare(name) for name in names]
    if theirs != ours and sorted(theirs) == sorted(ours):
        raise ValueError(f"names is {names}, but the optimizer says {own}. Leave names out.")
    return dict(zip(keys, names))


def respell(names: Mapping[Any, str], known: Collection[str], where: str) -> dict[Any, str]:
    """Spells names as `known` does, when only one side was saved through a wrapper."""
    if all(name in known for name in names.values()):
        return dict(names)
    spellings = defaultdict(list)
    for name in known:
        spellings[_bare(name)].append(name)
    unknown = [name for name in names.values() if len(spellings[_bare(name)]) != 1]
    if unknown:
        raise ValueError(
            f"{unknown} are not in {where}, which has {list(known)}. If they were renamed on "
            "saving, as Transformers does, load the model and take its state_dict()."
        )
    return {key: spellings[_bare(name)][0] for key, name in names.items()}


def _infer(
    model: Mapping[str, Any], optimizer: Mapping[str, Any], in_order: bool
) -> dict[Any, str]:
    """Matches state to parameters by shape or, if the caller says so, by the model's order."""
    candidates = _trainable(model)
    by_shape = defaultdict(list)
    for name, shape in candidates.items():
        by_shape[shape].append(name)
    shapes = {key: _shape(optimizer["state"].get(key, {})) for key in _keys(optimizer)}
    lost = {k: shape for k, shape in shapes.items() if shape not in (None, *by_shape)}
    if lost:
        raise ValueError(
            f"No parameter of the model has the shape of the optimizer's entries {lost}. Check "
            "that the two files are from one run, and gather state that is sharded or flattened."
        )
    sure = {k: by_shape[s][0] for k, s in shapes.items() if s is not None and len(by_shape[s]) == 1}
    taken = set(sure.values())
    rest = [key for key in shapes if key not in sure]
    left = [name for name in candidates if name not in taken]
    groups = [set(group["params"]) for group in optimizer["param_groups"] if group["params"]]
    # Among parameters of one group that have no state, the order changes nothing.
    alike = all(shapes[key] is None for key in rest) and any(g.issuperset(rest) for g in groups)
    if not rest or (alike and len(rest) == len(left)):
        sure.update(zip(rest, left))
        return {key: sure[key] for key in shapes}
    earliest = _in_order(shapes.items(), candidates.items())
    latest = _in_order(reversed(shapes.items()), reversed(candidates.items()))
    problem = "PyTorch keys optimizer state by position, and the shapes do not tell"
    if len(groups) > 1 or not earliest or earliest != latest:
        raise ValueError(
            f"{problem} which parameter is which. {_PASS_NAMES}, from {list(candidates)}."
        )
    if not in_order:
        raise ValueError(
            f"{problem} {[earliest[key] for key in rest]} apart. If the optimizer got "
            f"model.parameters(), pass in_order=True. Otherwise: {_PASS_NAMES}."
        )
    return earliest


def _in_order(
    shapes: Iterable[tuple[Any, Any]], candidates: Iterable[tuple[str, Any]]
) -> dict[Any, str]:
    """Gives each entry the next candidate that fits it; empty if they run out."""
    found = {}
    remaining = iter(candidates)
    for key, wanted in shapes:
        name = next((name for name, shape in remaining if wanted in (None, shape)), None)
        if name is None:
            return {}
        found[key] = name
    return found


def _trainable(model: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes of what may be parameters. Tied weights go by their first name, as in PyTorch."""
    first: dict[Any, str] = {}
    for name, tensor in model.items():
        if not name.endswith(_BUFFERS) and not re.search("int|bool", str(tensor.dtype)):
            first.setdefault(_storage(tensor), name)
    return {name: tuple(model[name].shape) for name in first.values()}


def _storage(tensor: Any) -> Any:
    if hasattr(tensor, "data_ptr") and not tensor.is_sparse and tensor.data_ptr():
        return tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
    return id(tensor)


def _shape(entries: Mapping[str, Any]) -> tuple[int, ...] | None:
    slots = (v for slot, v in entries.items() if slot not in SCALARS and v is not None)
    return next((tuple(value.shape) for value in slots), None)


def _keys(optimizer: Mapping[str, Any]) -> list[Any]:
    return [key for group in optimizer["param_groups"] for key in group["params"]]


def _bare(name: str) -> str:
    return _PARALLEL.sub("", _WRAPPERS.sub("", name.replace("/", ".")))
