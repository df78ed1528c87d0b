"""Sharded layers, and the styles that a plan for `ps.parallelize` is made of."""

from ..parameters.shards import shard_parameter
from ..sharded.attention import ring_attention
from .heads import Heads
from .layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from .linear_loss import linear_cross_entropy
from .loss import cross_entropy
from .streams import shared_random
from .styles import Column, Row, Split, Vocab, sum_gradients

__all__ = [
    "Column",
    "ColumnParallelLinear",
    "Heads",
    "Row",
    "RowParallelLinear",
    "Split",
    "Vocab",
    "VocabParallelEmbedding",
    "cross_entropy",
    "linear_cross_entropy",
    "ring_attention",
    "shard_parameter",
    "shared_random",
    "sum_gradients",
]
