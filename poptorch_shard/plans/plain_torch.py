"""What torch's own attention and transformer layers need when they are sharded."""

from __future__ import annotations

from torch import nn

from ..collectives.errors import ShardTypeError
from ..nn.layers import ParallelLayer
from ..nn.patches import override


def check_parent(parent: nn.Module) -> None:
    """Raise if a plan may not replace a child of `parent`."""
    if isinstance(parent, nn.MultiheadAttention):
        raise ShardTypeError("nn.MultiheadAttention reads this weight itself; build attention from nn.Linear")


def leave_fused_path(module: nn.Module) -> None:
    """Keep a layer whose children are sharded from reading their weights itself."""
    sharded = any(isinstance(child, ParallelLayer) for child in module.children())
    if sharded and isinstance(module, nn.TransformerEncoderLayer):
        override(module, "activation_relu_or_gelu", 0)
