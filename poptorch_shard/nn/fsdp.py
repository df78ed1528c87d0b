"""Parameters that torch's `fully_shard` has split further, over the data axis.

Between calls such a parameter is a DTensor, whose whole is the tensor group member's shard: the record's spec
still describes that. Inside a call it is the plain shard again.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn


def fully_sharded_modules(model: nn.Module) -> list[Any]:
    """The modules that `fully_shard` was applied to."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def reshard(model: nn.Module) -> None:
    """Make all parameters DTensors again. A forward pass with no backward leaves the outermost ones gathered."""
    for module in fully_sharded_modules(model):
        module.reshard()


def is_fully_sharded(x: Tensor) -> bool:
    """Whether `x` is such a parameter, its gradient or its optimizer state."""
    return hasattr(x, "device_mesh")


def local_part(x: Any) -> Tensor:
    """The plain tensor that this replica holds of `x`, in the same memory."""
    local: Tensor = x.detach().to_local() if is_fully_sharded(x) else x
    return local


def splitting_groups(x: Any) -> tuple[Any, ...]:
    """The process groups over which `x` is split further."""
    placements = x.placements if is_fully_sharded(x) else ()
    return tuple(x.device_mesh.get_group(axis) for axis, placement in enumerate(placements) if placement.is_shard())
