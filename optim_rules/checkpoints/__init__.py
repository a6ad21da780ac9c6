"""From what another framework's own loader returns to parameters, slots and a step count.

Nothing here imports a framework, opens a file or unpickles. Arrays keep the framework's layout.
"""

from optim_rules.checkpoints._common import Checkpoint
from optim_rules.checkpoints._keras import from_keras
from optim_rules.checkpoints._paddle import from_paddle
from optim_rules.checkpoints._pytorch import from_pytorch, to_pytorch
from optim_rules.checkpoints._tensorflow import from_tensorflow

__all__ = [
    "Checkpoint",
    "from_keras",
    "from_paddle",
    "from_pytorch",
    "from_tensorflow",
    "to_pytorch",
]
