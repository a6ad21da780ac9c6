"""Keras 3's models, loaded or live."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Any

from optim_rules._step.slots import SavedSlots
from optim_rules.checkpoints._common import Arrays, Checkpoint, to_array

# With the same arguments, Adam and AdamW are one rule in Keras.
_RULES = {
    "Adadelta": ["keras.adadelta"],
    "Adagrad": ["keras.adagrad"],
    "Adam": ["keras.adam", "keras.adamw"],
    "AdamW": ["keras.adam", "keras.adamw"],
    "Ftrl": ["keras.ftrl"],
    "Lion": ["keras.lion"],
    "RMSprop": ["keras.rmsprop"],
    "SGD": ["keras.sgd"],
}
_SLOTS = """accumulated_delta_var accumulated_grad accumulator average_gradient linear momentum
velocity velocity_hat""".split()
_ACCUMULATOR = "gradient_accumulator"  # It holds zeros after an update.


def from_keras(
    model: Any, *, ignore_constraints: bool = False, ignore: Collection[str] = ()
) -> Checkpoint:
    """Reads a compiled Keras 3 model, live or as `keras.saving.load_model` returns it.

    Parameters go by their path below the model, such as `"dense/kernel"`. A group holds the
    optimizer's configuration; replace a schedule in it with a JAX one. Parameters that are
    excluded from weight decay form a second group.

    Args:
        model: the model.
        ignore_constraints: says that you apply the variables' constraints after each update.
        ignore: names of the optimizer's variables to leave out, such as the averages of `use_ema`.
    """
    optimizer = _optimizer(model)
    names = _names(model)
    # The optimizer's own list has the order of its slots; the model's changes with freezing.
    built_for = optimizer._trainable_variables
    known = {id(variable) for variable in model.variables}
    strays = [getattr(v, "path", v.name) for v in built_for if id(v) not in known]
    if strays:
        raise ValueError(f"The optimizer also trains {strays}, which are not in the model.")
    trained = {names[id(v)]: v for v in built_for if id(v) in names}
    _check_variables(trained, ignore_constraints)

    rules = _rules(type(optimizer))
    slots, others = _slots(optimizer, names)
    others = [name for name in others if name not in ignore]
    if others and rules:  # Another rule's slots are refused by `import_slots`.
        raise ValueError(
            f"The optimizer keeps {others}, which are no slots of its rule, and cannot be carried "
            f"over. To go on without them, pass ignore={others}."
        )

    return Checkpoint(
        {names[id(v)]: to_array(v) for v in model.trainable_variables},
        SavedSlots(slots, f"Keras's {type(optimizer).__name__}", rules),
        int(to_array(optimizer.iterations)),
        _groups(optimizer, trained),
    )


def _slots(optimizer: Any, names: dict[int, str]) -> tuple[dict[str, Arrays], list[str]]:
    """The slots, and the names of the optimizer's variables that hold other state."""
    # A slot is named after its variable's path. Those that share a name come in the same order.
    owners: dict[str, deque[tuple[str, str | None]]] = defaultdict(deque)
    for variable in optimizer._trainable_variables:
        for slot in [*_SLOTS, _ACCUMULATOR]:
            key = f"{re.sub('[/:]', '_', variable.path)}_{slot}"
            owners[key].append((slot, names.get(id(variable))))
    slots: dict[str, Arrays] = defaultdict(dict)
    others = []
    for variable in optimizer.variables:
        if owners.get(variable.name):
            slot, name = owners[variable.name].popleft()
            if name is not None and slot != _ACCUMULATOR:
                slots[slot][name] = to_array(variable)
        elif variable.name not in ("iteration", "learning_rate"):
            others.append(variable.name)
    return slots, others


def _optimizer(model: Any) -> Any:
    variables = getattr(model, "trainable_variables", None)
    if variables is None:
        raise TypeError(
            f"from_keras takes a model, got {type(model).__name__}. Pass "
            "keras.saving.load_model(path)."
        )
    if not all(hasattr(variable, "path") for variable in variables):
        raise TypeError(
            "This is not a Keras 3 model. Save it and its legacy optimizer with "
            "tf.train.Checkpoint, and use from_tensorflow."
        )
    optimizer = getattr(model, "optimizer", None)
    if type(optimizer).__name__ == "LossScaleOptimizer":  # It unscales before the rule runs.
        optimizer = getattr(optimizer, "inner_optimizer", None)
    if optimizer is None:
        raise ValueError("The model has no optimizer; load it with compile=True.")
    if not optimizer.built:
        raise ValueError(
            "The optimizer has no slots yet, so load_weights has skipped those in the file. Call "
            "model.optimizer.build(model.trainable_variables) first, and then load_weights."
        )
    if variables and not optimizer._trainable_variables:
        raise ValueError(
            "The optimizer was built for no variables: Keras 3 drops the slots when it loads an "
            ".h5 file. Save the run as .keras or .weights.h5."
        )
    every = optimizer.gradient_accumulation_steps
    if every and (pending := int(to_array(optimizer._iterations)) % every):
        raise ValueError(
            f"The optimizer has accumulated {pending} of gradient_accumulation_steps={every} "
            "gradients, which cannot be carried over. Save after an update."
        )
    return optimizer


def _rules(kind: type) -> list[str]:
    """A user's subclass has its parent's rule if it only sets arguments."""
    for base in kind.__mro__:
        if base.__module__.startswith("keras."):
            return _RULES.get(base.__name__, [])
        methods = {name for name, value in vars(base).items() if callable(value)}
        if methods - {"__init__", "get_config"}:
            break
    return []


def _names(model: Any) -> dict[int, str]:
    """Distinct names by the variables' ids. A repeated path gains its nested models' names."""
    paths = {id(v): v.path.removeprefix(f"{model.name}/") for v in model.trainable_variables}
    uses = Counter(paths.values())
    names = {key: path for key, path in paths.items() if uses[path] == 1}
    taken = set(names.values())
    nested = dict(_nested_paths(model, ""))
    for key in [key for key in paths if key not in names]:
        name = stem = nested.get(key, paths[key])
        number = 0
        while name in taken:
            number += 1
            name = f"{stem}_{number}"
        names[key] = name
        taken.add(name)
    return names


def _nested_paths(model: Any, prefix: str) -> Iterator[tuple[int, str]]:
    for layer in getattr(model, "layers", ()):
        if hasattr(layer, "layers"):
            inner = f"{prefix}{layer.name}/"
            for variable in layer.trainable_variables:
                yield id(variable), inner + variable.path.split(f"{layer.name}/", 1)[-1]
            yield from _nested_paths(layer, inner)


def _check_variables(trained: dict[str, Any], ignore_constraints: bool) -> None:
    overwritten = [name for name, v in trained.items() if v.overwrite_with_gradient]
    if overwritten:
        raise ValueError(
            f"Keras overwrites {overwritten} with their gradients (overwrite_with_gradient), "
            "which no optimizer here does."
        )
    constraints = {
        name: getattr(v.constraint, "__name__", type(v.constraint).__name__)
        for name, v in trained.items()
        if v.constraint is not None
    }
    if constraints and not ignore_constraints:
        raise ValueError(
            f"Keras applies the constraints {constraints} after each update, and they cannot be "
            "carried over. Apply them after apply_updates, and pass ignore_constraints=True."
        )


def _groups(optimizer: Any, trained: dict[str, Any]) -> list[tuple[list[str], dict[str, Any]]]:
    config = optimizer.get_config()
    decayed: list[str] = []
    exempt: list[str] = []
    for name, variable in trained.items():
        is_exempt = config.get("weight_decay") and not optimizer._use_weight_decay(variable)
        (exempt if is_exempt else decayed).append(name)
    if decayed and exempt and config.get("global_clipnorm"):
        raise ValueError(
            f"exclude_from_weight_decay puts {exempt} in a group of their own, but global_clipnorm "
            "spans both groups. Set the optimizer's global_clipnorm to None, and chain "
            "optax.clip_by_global_norm in front of optax.partition."
        )
    groups = [(decayed, config), (exempt, config | {"weight_decay": 0.0})]
    return [group for group in groups if group[0]]
