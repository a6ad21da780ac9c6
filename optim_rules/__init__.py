"""Other frameworks' optimizers, exactly, and row-sparse embedding updates, for JAX and Optax."""

from optim_rules import sparse  # First: everything else builds on its row helpers.

# isort: split
from optim_rules import checkpoints, dialects
from optim_rules._apply import apply_updates
from optim_rules._slots import export_slots, import_slots
from optim_rules.optimizers import adadelta, adagrad, adam, adamw, rmsprop, sgd
from optim_rules.primitives import (
    add_decayed_weights,
    scale_by_adadelta,
    scale_by_adam,
    scale_by_learning_rate,
    scale_by_rms,
    scale_by_rss,
    trace,
)

__all__ = [
    "adadelta",
    "adagrad",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_updates",
    "checkpoints",
    "dialects",
    "export_slots",
    "import_slots",
    "rmsprop",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_rms",
    "scale_by_rss",
    "sgd",
    "sparse",
    "trace",
]
