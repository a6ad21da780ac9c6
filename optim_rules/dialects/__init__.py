"""Other frameworks' optimizers, under their own argument names and defaults.

No module here imports its framework.
"""

from optim_rules.dialects import (
    caffe2,
    fbgemm,
    keras,
    keras_legacy,
    paddle,
    paddle_2017,
    pytorch,
    tf1,
    tf_contrib,
)

__all__ = [
    "caffe2",
    "fbgemm",
    "keras",
    "keras_legacy",
    "paddle",
    "paddle_2017",
    "pytorch",
    "tf1",
    "tf_contrib",
]
