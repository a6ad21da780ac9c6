"""FBGEMM's table-batched embedding on CPU: lookup, backward and a fused update."""

import fbgemm_gpu
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from workloads import EPSILON, RATE, Runner

VERSION = fbgemm_gpu.__version__
PLATFORM = "cpu"


def build(side, work):
    bags = SplitTableBatchedEmbeddingBagsCodegen(
        [(work.rows, work.width, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType[f"EXACT_{work.rule.upper()}"],
        learning_rate=RATE,
        eps=EPSILON,
        stochastic_rounding=False,
    )
    (table,) = bags.split_embedding_weights()
    table.copy_(torch.tensor(work.table()))
    gradient, batches = torch.tensor(work.gradient()), torch.tensor(work.batches()[:, 0]).long()
    offsets = torch.arange(work.ids + 1)

    def advance(i):
        bags(batches[i % len(batches)], offsets).backward(gradient)

    return Runner(advance, lambda ids: table[ids].numpy(), {})
