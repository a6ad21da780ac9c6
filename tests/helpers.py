"""What many test files share: every optimizer by name, and small training loops."""

import functools
import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_rules as rules
from optim_rules import dialects
from optim_rules.sparse import RowSparse

OWN = ["sgd", "rmsprop", "adadelta", "adagrad", "adam", "adamw"]
FACTORIES = {name: getattr(rules, name) for name in [*OWN, "ftrl"]} | {
    f"{dialect}.{name}": getattr(getattr(dialects, dialect), name)
    for dialect in dialects.__all__
    for name in getattr(dialects, dialect).__all__
    if hasattr(getattr(getattr(dialects, dialect), name), "__wrapped__")
    and getattr(getattr(dialects, dialect), name).__module__.endswith(dialect)
}
# These treat a sparse gradient as a dense one, at the table's cost.
DENSE_ON_SPARSE = {"tf1.adam", "keras_legacy.adam", "pytorch.sgd"} | {
    f"{dialect}.{name}"
    for dialect, names in dict(
        keras="rmsprop adadelta sgd adam adamw ftrl lion", paddle="rmsprop sgd adam"
    ).items()
    for name in names.split()
}
LAZY = [name for name in FACTORIES if name not in DENSE_ON_SPARSE]

every_optimizer = pytest.mark.parametrize("name", FACTORIES)
# For slower tests: between them these reach every primitive, option and treatment of rows.
KINDS = [*OWN, "caffe2.adadelta", "caffe2.rowwise_adagrad", "caffe2.sgd", "keras.adam"]
KINDS += ["keras_legacy.rmsprop", "paddle.sgd", "pytorch.adam", "tf_contrib.rmsprop"]
every_kind = pytest.mark.parametrize("name", KINDS)
# FTRL and the other rules that `KINDS` leaves out: a factory and its arguments.
PENALTIES = dict(l1_regularization_strength=0.02, l2_regularization_strength=0.01, beta=0.5)
OTHER_RULES = {
    "ftrl": ("ftrl", PENALTIES),
    "shrinking ftrl": (
        "tf1.ftrl",
        dict(l2_shrinkage_regularization_strength=0.1, learning_rate_power=-0.7),
    ),
    "keras.ftrl": ("keras.ftrl", PENALTIES | dict(weight_decay=0.1)),
    "lion": ("keras.lion", dict(weight_decay=0.1)),
    "adamax": ("pytorch.adamax", {}),
    "nadam": ("pytorch.nadam", {}),
    "radam": ("pytorch.radam", dict(weight_decay=0.1, decoupled_weight_decay=True)),
    **{
        x: ("fbgemm.rowwise_adagrad", dict(weight_decay=0.1, weight_decay_mode=x))
        for x in ("l2", "decouple")
    },
}


def arguments(name, rate=0.05, **overrides):
    """Arguments that switch on every slot that the factory has."""
    wanted = dict(learning_rate=rate, momentum=0.75, centered=True, amsgrad=True, decay_rate=0.9)
    wanted |= {"lr": rate} if name.startswith("pytorch") else {}
    wanted |= {"epsilon": 1e-6} if name == "paddle_2017.rmsprop" else {}
    accepted = inspect.signature(FACTORIES[name]).parameters
    return {key: value for key, value in (wanted | overrides).items() if key in accepted}


def make(name, rate=0.05, **overrides):
    return FACTORIES[name](**arguments(name, rate, **overrides))


def normal(seed, *shape, dtype=None):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def train(tx, params, gradients, to_gradient=lambda g: g, state=None):
    """Scans over stacked gradients, and returns the last parameters and state."""

    def step(carry, gradient):
        params, state = carry
        updates, state = tx.update(to_gradient(gradient), state, params)
        return (rules.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, tx.init(params) if state is None else state), gradients)[0]


def train_rows(tx, table, ids, values, **options):
    build = functools.partial(RowSparse.from_rows, num_rows=len(table), **options)
    return train(tx, table, (jnp.asarray(ids), jnp.asarray(values)), lambda g: build(*g))


def densify(tree):
    def is_sparse(x):
        return isinstance(x, RowSparse)

    return jax.tree.map(lambda x: x.todense() if is_sparse(x) else x, tree, is_leaf=is_sparse)


def assert_close(got, expected, rtol=1e-5, atol=1e-6):
    chex.assert_trees_all_equal_structs(got, expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        chex.assert_equal_shape([np.asarray(a), np.asarray(b)])
        a, b = (np.asarray(x).astype(complex) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan=False)


def assert_costs_rows(step, params, state, *batch, rows, scratch=None):
    """The donated step has no scratch as big as one number a row, and copies no table or slot."""
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, *batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (scratch or 4 * rows)
    assert not re.findall(rf"[\[,]{rows}[,\]]\S* copy\(", compiled.as_text())
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((params, state)))
    assert compiled.memory_analysis().alias_size_in_bytes >= held - 64


def kernels_in(function, *arguments):
    """The kinds of generated kernel that a function lowers to."""
    text = jax.jit(lambda *a: function(*a)).lower(*arguments).as_text()
    return set(re.findall(r"custom_call @optim_rules_(\w+)_[0-9a-f]+\b", text))


def on_each_path(function, *arguments):
    """The result with every operation as a kernel, on a CPU without any, and on an accelerator."""
    results = []
    for backend in ("auto", "xla", "accelerator"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OPTIM_RULES_BACKEND", backend)
            lowered = jax.jit(lambda *a: function(*a)).lower(*arguments)
            assert ("@_through_xla" in lowered.as_text()) == (backend == "xla")
            assert ("@optim_rules_" in lowered.as_text()) == (backend == "auto")
            results.append(lowered.compile()(*arguments))
    return results


def assert_paths_agree(function, arguments, rtol, atol):
    kernels, *others = on_each_path(function, *arguments)
    assert_close(others, [kernels] * len(others), rtol, atol)
