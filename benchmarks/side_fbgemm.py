"""FBGEMM's table-batched embedding on CPU: lookup, backward and a fused update."""

import fbgemm_gpu
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from workloads import EPSILON, RATE, Runner, Work

VERSION = fbgemm_gpu.__version__
PLATFORM = "cpu"


def build(side: str, work: Work) -> Runner:
    bags = SplitTableBatchedEmbeddingBagsCodegen(
        [(work.rows, work.width, EmbeddingLocation.HOST, ComputeDevice.CPU)] * work.tables,
        optimizer=EmbOptimType[f"EXACT_{work.rule.upper()}"],
        learning_rate=RATE,
        eps=EPSILON,
        stochastic_rounding=False,
    )
    tables = bags.split_embedding_weights()
    for table in tables:
        table.copy_(torch.tensor(work.table()))
    gradient = torch.tensor(work.gradient()).repeat(1, work.tables)
    batches = torch.tensor(work.batches()).long().flatten(1)
    offsets = torch.arange(0, work.tables * work.ids + 1, work.bag)

    def advance(i: int) -> None:
        bags(batches[i % len(batches)], offsets).backward(gradient)

    return Runner(advance, lambda ids: tables[0][ids].numpy(), {})
