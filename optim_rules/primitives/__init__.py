"""The primitives: the only place where update arithmetic lives."""

from optim_rules.primitives.adadelta import scale_by_adadelta
from optim_rules.primitives.adam import scale_by_adam
from optim_rules.primitives.decay import add_decayed_weights
from optim_rules.primitives.momentum import trace
from optim_rules.primitives.rate import scale_by_learning_rate
from optim_rules.primitives.rms import scale_by_rms
from optim_rules.primitives.rss import scale_by_rss

__all__ = [
    "add_decayed_weights",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_rms",
    "scale_by_rss",
    "trace",
]
