"""Row-sparse gradients, and training at the cost of the rows touched."""

from optim_rules._grad.embedding_bag import embedding_bag
from optim_rules._grad.gradients import grad, value_and_grad
from optim_rules._grad.lazy import lazy
from optim_rules._grad.transport import accumulate, add, pack, pmean, psum, unpack
from optim_rules._jit import jit
from optim_rules._jit.keras_fit import jit_keras
from optim_rules._raw_ids.id_map import IdMap
from optim_rules._raw_ids.keys import id_keys
from optim_rules._raw_ids.serving import changes
from optim_rules._rows.helpers import gather_rows, scatter_rows, segment_sum_rows
from optim_rules._rows.ids import check_indices
from optim_rules._rows.row_sparse import RowSparse
from optim_rules._state import Run
from optim_rules._step.resetting import reset_rows
from optim_rules._trainer import Trainer
from optim_rules._trainer.upgrading import upgrade
from optim_rules._tree.selection import labels

__all__ = [
    "IdMap",
    "RowSparse",
    "Run",
    "Trainer",
    "accumulate",
    "add",
    "changes",
    "check_indices",
    "embedding_bag",
    "gather_rows",
    "grad",
    "id_keys",
    "jit",
    "jit_keras",
    "labels",
    "lazy",
    "pack",
    "pmean",
    "psum",
    "reset_rows",
    "scatter_rows",
    "segment_sum_rows",
    "unpack",
    "upgrade",
    "value_and_grad",
]
