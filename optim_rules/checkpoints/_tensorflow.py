"""TensorFlow's checkpoint reader."""

import dataclasses
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from optim_rules._step.slots import SavedSlots
from optim_rules.checkpoints import _powers
from optim_rules.checkpoints._common import Arrays, Checkpoint

_RMSPROP = ["tf1.rmsprop", "tf_contrib.rmsprop"]
_ADAM = ["tf1.adam", "tf_contrib.lazy_adam"]
# A rule's slots in the order of their creation, which is how TensorFlow 1 numbers them.
_TF1: dict[str, tuple[list[str], list[str]]] = {
    "Adadelta": (["accum accum_update"], ["tf1.adadelta"]),
    "Adagrad": (["accumulator"], ["tf1.adagrad"]),
    "Adam": (["m v"], _ADAM),
    "Ftrl": (["accum linear"], ["tf1.ftrl"]),
    "Momentum": (["momentum"], ["tf1.sgd"]),
    "RMSProp": (["rms momentum", "rms mg momentum"], _RMSPROP),
    "AdamWeightDecay": (["m v"], []),  # BERT's, which has no bias correction.
}
_BERT = {"adam_m": "AdamWeightDecay", "adam_v": "AdamWeightDecay_1"}
# The slots that a legacy Keras rule may have, and the hyperparameters that it saves.
_LEGACY = {
    "Adadelta": ("accum_grad accum_var", "rho"),
    "Adagrad": ("accumulator", ""),
    "Adam": ("m v vhat", "beta_1 beta_2"),
    "SGD": ("momentum", "momentum"),
    "RMSprop": ("rms mg momentum", "rho momentum"),
}
_SCOPED = re.compile(rf"((?:.*?/)??({'|'.join(_LEGACY)}|Adamax|Ftrl|Nadam)(?:_\d+)?)/(.+)/([^/]+)")
_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_POWER = re.compile(r"(.*/)?(beta[12])_power(_\d+)?")
_CHOOSE = "Leave out all but one with ignore=, a regular expression for keys."


@dataclasses.dataclass
class _Found:
    """One optimizer's part of a file."""

    source: str
    rules: list[str]
    slots: dict[str, dict[str, str]]  # {variable: {slot: key}}
    scope: str | None = None
    arguments: dict[str, float] = dataclasses.field(default_factory=dict)


def from_tensorflow(
    reader: Any,
    renamed: Mapping[str, str] | None = None,
    *,
    ignore: str | None = None,
    beta1: float | None = None,
    beta2: float | None = None,
) -> Checkpoint:
    """Reads what `tf.train.load_checkpoint` returns.

    It takes the files of `tf.compat.v1.train.Saver`, and those of `tf.train.Checkpoint` with a
    TensorFlow 1 or legacy Keras optimizer. The step is the optimizer's own, or else `global_step`.

    Args:
        reader: the checkpoint reader.
        renamed: for a TensorFlow 1 optimizer built with `name=`, that name and the default one,
            as in `{"train_op": "RMSProp"}`.
        ignore: a regular expression; keys that contain a match are not read. It chooses among
            several optimizers.
        beta1: TensorFlow 1 Adam's, if the step cannot be told without it.
        beta2: the same.
    """
    if not hasattr(reader, "get_variable_to_shape_map"):
        raise TypeError(
            f"from_tensorflow takes a checkpoint reader, got {type(reader).__name__}. Pass "
            "tf.train.load_checkpoint(path)."
        )
    renamed = {} if renamed is None else renamed
    if not isinstance(renamed, Mapping) or not all(_kind(str(v), {}) for v in renamed.values()):
        raise ValueError(f"renamed must map names to some of {list(_TF1)}, got {renamed!r}.")
    betas = _powers.given_betas(beta1=beta1, beta2=beta2)
    arrays = {}
    for key in sorted(reader.get_variable_to_shape_map()):
        name = key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE")
        if not (ignore and re.search(ignore, name)):
            arrays[name] = np.asarray(reader.get_tensor(key))
    graph = arrays.pop(_GRAPH, None)
    if graph is None:
        found = _by_scope(arrays) + _by_name(arrays, _BERT | dict(renamed))
    else:
        found = _by_object(arrays, graph)
    if not found:
        raise ValueError(
            f"Found no optimizer slots among {list(arrays)}. If the optimizer had its own name, "
            "pass renamed=; for a Keras 3 model, use from_keras."
        )
    slots: dict[str, Arrays] = defaultdict(dict)
    seen: dict[str, dict[str, str]] = {}
    for part in found:
        for name, keys in part.slots.items():
            other = seen.setdefault(name, keys)
            if other is not keys:
                both = [*other.values(), *keys.values()]
                raise ValueError(f"{name!r} has the slots of two optimizers, {both}. {_CHOOSE}")
            for slot, key in keys.items():
                slots[slot][name] = arrays.pop(key)
    step = _step(arrays, found, betas)
    scopes = tuple(f"{part.scope}/" for part in found if part.scope)
    params = {
        key: array
        for key, array in arrays.items()
        if array.dtype.kind not in "iubSO"
        and not key.startswith(scopes)
        and not _POWER.fullmatch(key)
    }
    source = " and ".join(sorted({part.source for part in found}))
    rules = [rule for part in found for rule in part.rules] if all(p.rules for p in found) else []
    groups = [(list(part.slots), part.arguments) for part in found]
    has_arguments = any(part.arguments for part in found)
    return Checkpoint(
        params, SavedSlots(slots, source, rules), step, groups if has_arguments else []
    )


def _kind(leaf: str, renamed: Mapping[str, str]) -> tuple[str, int] | None:
    """The rule and the slot's number, from a key's last part."""
    name, number = _numbered(leaf) if leaf not in renamed else (leaf, 0)
    kind, first = _numbered(renamed.get(name, name))
    return (kind, first + number) if kind in _TF1 else None


def _numbered(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)_(\d+)", name)
    return (match[1], int(match[2])) if match else (name, 0)


def _by_name(arrays: Arrays, renamed: Mapping[str, str]) -> list[_Found]:
    """A `Saver`'s slots are `[<scope>/]<variable>/<optimizer>[_<n>]`."""
    stems: dict[str, dict[str, list[tuple[int, str]]]] = defaultdict(lambda: defaultdict(list))
    others = []
    for key in arrays:
        stem, _, leaf = key.rpartition("/")
        if stem and (parsed := _kind(leaf, renamed)):
            stems[parsed[0]][stem].append((parsed[1], key))
        else:
            others.append(key)
    found = []
    for kind, numbered in stems.items():
        layouts, rules = _TF1[kind]
        owners = _owners({stem: keys[0][1] for stem, keys in numbered.items()}, arrays)
        for stem, pairs in numbered.items():
            keys = [key for _, key in sorted(pairs)]
            layout = next((s.split() for s in layouts if len(s.split()) == len(keys)), None)
            if layout is None:
                raise ValueError(
                    f"{owners[stem]!r} has {keys}, but one {kind} keeps {' or '.join(layouts)}. "
                    f"They may be from several optimizers. {_CHOOSE}"
                )
            slots = {owners[stem]: dict(zip(layout, keys))}
            found.append(_Found(f"TensorFlow 1's {kind}", rules, slots))
    trained = {name for part in found for name in part.slots}
    if found and (unknown := [k for k in others if _is_unknown_slot(k, arrays, trained)]):
        raise ValueError(
            f"{unknown} look like the slots of another optimizer. If it is a known one under its "
            "own name, pass renamed=; to go on without them, pass ignore=."
        )
    return found


def _owners(stems: Mapping[str, str], arrays: Arrays) -> dict[str, str]:
    """Each stem's variable: the stem itself, less the scope that the optimizer was built in."""
    fits = {}
    for stem, key in stems.items():
        cuts = [0, *(i + 1 for i, letter in enumerate(stem) if letter == "/")]
        fits[stem] = {
            stem[:i]: stem[i:]
            for i in cuts
            if stem[i:] in arrays and arrays[stem[i:]].shape == arrays[key].shape
        }
        if not fits[stem]:
            raise ValueError(f"{key!r} is a slot, but the file has no variable for it.")
    shared = set.intersection(*map(set, fits.values()))
    return {stem: fit[min(shared or fit, key=len)] for stem, fit in fits.items()}


def _is_unknown_slot(key: str, arrays: Arrays, trained: set[str]) -> bool:
    stem, _, leaf = key.rpartition("/")
    if key in trained or leaf in ("ExponentialMovingAverage", "biased", "local_step"):
        return False
    below_variable = stem in arrays and arrays[stem].shape == arrays[key].shape
    return below_variable and (stem not in trained or leaf[:1].isupper())


def _by_scope(arrays: Arrays) -> list[_Found]:
    """A legacy Keras optimizer in a `Saver`'s file, as an Estimator writes it.

    Its slots are `[training/]<optimizer>/<variable>/<slot>`.
    """
    scopes: dict[tuple[str, str], dict[str, dict[str, str]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for key, array in arrays.items():
        match = _SCOPED.fullmatch(key)
        if match:
            scope, kind, variable, slot = match.groups()
            if variable in arrays and arrays[variable].shape == array.shape:
                scopes[scope, kind][variable][slot] = key
    found = []
    for (scope, kind), slots in scopes.items():
        known, saved = _LEGACY.get(kind, ("", ""))
        names = {slot for keys in slots.values() for slot in keys}
        rules = [f"keras_legacy.{kind.lower()}"] if names <= set(known.split()) else []
        own = sorted(
            x for x in ("learning_rate", "decay", *saved.split()) if f"{scope}/{x}" in arrays
        )
        values = {name: float(arrays[f"{scope}/{name}"]) for name in own}
        found.append(_Found(f"legacy Keras's {kind}", rules, slots, scope, values))
    return found


def _by_object(arrays: Arrays, graph: np.ndarray) -> list[_Found]:
    """A `Checkpoint`'s slots are `<variable>/.OPTIMIZER_SLOT/<optimizer>/<slot>`."""
    scopes: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for key in arrays:
        match = re.fullmatch(r"(.+)/\.OPTIMIZER_SLOT/(.+)/([^/]+)", key)
        if match:
            scopes[match[2]][match[1]][match[3]] = key
    return [_identified(scope, slots, arrays, graph.item()) for scope, slots in scopes.items()]


def _identified(
    scope: str, slots: dict[str, dict[str, str]], arrays: Arrays, graph: bytes
) -> _Found:
    """Tells a rule by its slots and by the variables that the optimizer itself holds."""
    names = {slot for keys in slots.values() for slot in keys}
    own = {key.rpartition("/")[2] for key in arrays if key.rpartition("/")[0] == scope}
    if "iter" not in own:
        for kind, (layouts, rules) in _TF1.items():
            if any(names == set(layout.split()) for layout in layouts):
                return _Found(f"TensorFlow 1's {kind}", rules, slots, scope)
    elif names == {"m", "v"} and b"Adamax/" in graph:  # Only its variables' names differ.
        return _Found("legacy Keras's Adamax", [], slots, scope)
    else:
        for kind, (known, saved) in _LEGACY.items():
            hyperparameters = own & {"learning_rate", "decay", *saved.split()}
            if names <= set(known.split()) and own == {"iter", *hyperparameters}:
                values = {key: float(arrays[f"{scope}/{key}"]) for key in sorted(hyperparameters)}
                rules = [f"keras_legacy.{kind.lower()}"]
                return _Found(f"legacy Keras's {kind}", rules, slots, scope, values)
    return _Found(f"an optimizer with {sorted(names | own)}", [], slots, scope)


def _step(arrays: Arrays, found: list[_Found], betas: _powers.Betas) -> int | None:
    counters = {k: int(v) for k, v in arrays.items() if re.fullmatch("(.*/)?global_step", k)}
    shared = counters.get("global_step", max(counters.values()) if len(counters) == 1 else None)
    iterations = [f"{part.scope}/iter" for part in found if part.scope]
    steps: dict[str, int | None] = {key: int(arrays[key]) for key in iterations if key in arrays}
    pairs: dict[str, dict[str, np.floating]] = defaultdict(dict)
    if any(part.rules == _ADAM for part in found):
        for key, array in arrays.items():
            match = _POWER.fullmatch(key)
            if match:
                pairs[key.replace("beta2_power", "beta1_power")][match[2]] = array.flat[0]
    steps |= {key: _adam_step(key, pair, betas, shared) for key, pair in pairs.items()}
    if len(set(steps.values())) > 1:
        raise ValueError(
            f"The file's optimizers have made different numbers of steps, {steps}. {_CHOOSE}"
        )
    step = next(iter(steps.values()), shared)
    if shared is not None and step != shared:
        warnings.warn(
            f"The optimizer's step is {step}, but global_step is {shared}. A schedule here gets "
            "the optimizer's, so convert one that was written for global_step.",
            stacklevel=3,
        )
    return step


def _adam_step(
    key: str, powers: _powers.Powers, betas: _powers.Betas, shared: int | None
) -> int | None:
    """Adam corrects by its powers, whereas any number of optimizers may advance `global_step`."""
    if _powers.underflowed(powers):
        # Without beta2, allow for one as low as the default beta1.
        least = _powers.underflow_step(powers, {"beta2": 0.9, **betas})
        if "beta2" in betas:
            return max(least, shared) if shared is not None else None
        if shared is None or shared >= least:
            return shared
    elif not betas and shared is not None and _powers.confirms(powers, shared):
        return shared
    elif (step := _powers.step_from(powers, betas)) is not None or shared is None:
        return step
    raise ValueError(
        f"global_step is {shared}, which {key!r} does not confirm as Adam's step. Pass the run's "
        "beta1= and beta2=."
    )
