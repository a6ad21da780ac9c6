"""Loads the frameworks' recordings, and builds the dialect that each one describes."""

import gzip
import json
from pathlib import Path

import jax.numpy as jnp

from optim_rules import dialects

DATA = Path(__file__).parent / "data"

FACTORIES = {
    "rmsprop": "RMSPropOptimizer RMSprop RMSProp RmsProp rmsprop",
    "adadelta": "AdadeltaOptimizer Adadelta SparseAdadelta adadelta",
    "sgd": "MomentumOptimizer SGD Momentum MomentumSGD MomentumSGDUpdate SparseMomentumSGDUpdate",
    "adagrad": "AdagradOptimizer Adagrad SparseAdagrad",
    "adam": "AdamOptimizer Adam SparseAdam",
    "adamw": "AdamW",
    "lazy_adam": "LazyAdamOptimizer",
    "rowwise_adagrad": "RowWiseSparseAdagrad EXACT_ROWWISE_ADAGRAD",
    "ftrl": "FtrlOptimizer Ftrl",
    "lion": "Lion",
    "adamax": "Adamax",
    "nadam": "NAdam",
    "radam": "RAdam",
}

CASES = [
    case
    for path in sorted(DATA.glob("*.json.gz"))
    for case in json.loads(gzip.decompress(path.read_bytes()))
]
TARGETS = [case for case in CASES if not case.get("known_defect")]


def factory(dialect, optimizer):
    if (dialect, optimizer) == ("torch", "SparseAdam"):
        return dialects.pytorch.sparse_adam
    (name,) = [name for name, recorded in FACTORIES.items() if optimizer in recorded.split()]
    return getattr(getattr(dialects, "pytorch" if dialect == "torch" else dialect), name)


def build(case):
    kwargs = {"decay_rate" if k == "decayRate" else k: v for k, v in case["kwargs"].items()}
    if rates := case.get("learning_rates"):
        rates = jnp.abs(jnp.array(rates, case["dtype"]))
        kwargs["lr" if case["dialect"] == "torch" else "learning_rate"] = lambda count: rates[count]
    return factory(case["dialect"], case["optimizer"])(**kwargs)
