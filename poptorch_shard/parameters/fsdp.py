"""Parameters that torch's `fully_shard` has split further, over the data axis.

Between calls such a parameter is a DTensor. If the tensor axis splits it too, it is a `SplitTwice`, around the DTensor
whose whole is that axis' shard. Inside a call, the module's table has the plain shard.
"""

from __future__ import annotations

import sys
from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..collectives.cuts import Box, slices
from ..collectives.errors import ShardValueError
from ..collectives.runtime import current
from ..layout.mesh import Mesh
from ..layout.placements import chunk_sizes
from .holding import holding_of
from .split import SplitTensor

IN_UNIT = "_poptorch_shard_in_unit"  # an attribute of such a parameter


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


def is_spread_over(x: Any, ranks: Sequence[int]) -> bool:
    """Whether `fully_shard` was given these replicas for `x`, and so averages its gradient over them."""
    return is_fully_sharded(x) and set(ranks) <= set(x.device_mesh.mesh.flatten().tolist())


def shard_in(x: Any) -> Tensor:
    """What the tensor axis leaves to this replica: a plain tensor, or a DTensor. It is outside autograd's graph."""
    shard: Tensor = x if holding_of(x) is None else x._local.detach() if isinstance(x, SplitTensor) else x.shard()
    return shard


def local_part(x: Any) -> Tensor:
    """The plain tensor that this replica holds of `x`, in the same memory."""
    shard: Any = shard_in(x)
    local: Tensor = shard.detach().to_local() if is_fully_sharded(shard) else shard
    return local


def split_again(shard: Tensor, parameter: Any, name: str) -> Tensor:
    """A value for a parameter that is split twice, from the tensor axis' `shard` of it."""
    _check_fully_sharded(parameter, name)
    if not is_fully_sharded(shard):
        whole, shard = shard, torch.empty_like(parameter.shard(), dtype=shard.dtype)
        local_part(shard).copy_(whole[slices(local_box(shard))])
    return parameter.of(shard, parameter._holding)  # type: ignore[no-any-return]


def without_parts(shard: Any, parameter: Any, name: str) -> Tensor:
    """The plain shard, from a state dict's value that may be split over the data axis as `parameter` is."""
    if not is_fully_sharded(shard):
        return shard  # type: ignore[no-any-return]
    _check_fully_sharded(parameter, name)
    # A file's mesh names its process groups as the job that wrote it did.
    layout = {"shape": shard.shape, "stride": shard.stride()}
    here = type(shard).from_local(shard.to_local(), parameter.device_mesh, shard.placements, **layout)
    return here.full_tensor()  # type: ignore[no-any-return]


def _check_fully_sharded(parameter: Tensor, name: str) -> None:
    if not is_fully_sharded(parameter):
        raise ShardValueError(f"{name} in this state dict was split by fully_shard; apply that to this model first")


def splitting_groups(x: Any) -> tuple[Any, ...]:
    """The process groups over which `x` is split further."""
    placements = x.placements if is_fully_sharded(x) else ()
    return tuple(x.device_mesh.get_group(axis) for axis, placement in enumerate(placements) if placement.is_shard())


def splits(x: Any) -> list[tuple[int, list[int]]]:
    """Each dim of `x` that is split further, with the ranks that share it."""
    dims = [placement.dim for placement in x.placements if placement.is_shard()] if is_fully_sharded(x) else []
    return [(dim, dist.get_process_group_ranks(group)) for dim, group in zip(dims, splitting_groups(x))]


def local_box(x: Tensor) -> Box:
    """Where in `x` its `local_part` lies."""
    box = [(0, extent) for extent in x.shape]
    for dim, ranks in splits(x):
        (start, stop), position = box[dim], ranks.index(current().rank)
        sizes = chunk_sizes(stop - start, len(ranks))
        box[dim] = start + sum(sizes[:position]), start + sum(sizes[: position + 1])
    return tuple(box)


def part_of(x: Tensor) -> str:
    """Which part of the tensor axis' shard this replica holds, in words. Users' files hold these, so they stay."""
    return ", ".join(f"part {ranks.index(current().rank)} of {len(ranks)} along dim {dim}" for dim, ranks in splits(x))


def mesh_of(model: nn.Module) -> Mesh | None:
    """The mesh that `fully_shard` was given, if any."""
    held: Any = next(filter(is_fully_sharded, model.parameters()), None)
    return None if held is None else Mesh.from_device_mesh(held.device_mesh)
