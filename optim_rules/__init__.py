"""Other frameworks' optimizers, exactly, and row-sparse embedding updates, for JAX and Optax."""

from optim_rules import checkpoints, dialects, sparse
from optim_rules._step.apply import apply_gradients, apply_updates
from optim_rules._step.factories import count_per_parameter
from optim_rules._step.slots import export_slots, import_slots
from optim_rules.optimizers import adadelta, adagrad, adam, adamw, ftrl, rmsprop, sgd
from optim_rules.primitives import (
    add_decayed_weights,
    scale_by_adadelta,
    scale_by_adam,
    scale_by_learning_rate,
    scale_by_rms,
    scale_by_rss,
    trace,
)

__version__ = "0.3.0"

__all__ = [
    "adadelta",
    "adagrad",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_gradients",
    "apply_updates",
    "checkpoints",
    "count_per_parameter",
    "dialects",
    "export_slots",
    "ftrl",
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
