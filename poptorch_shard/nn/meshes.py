"""Which meshes a model runs on, and making its replicas start alike."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor, nn

from ..collectives import pairs
from ..collectives.errors import ShardValueError, mismatch
from ..tensor.mesh import Mesh, exchange_over
from .parameters import layouts_of

MESH = "_shard_mesh"  # a model's attribute: the whole mesh that it runs on
TENSOR_AXIS = "_shard_axis"  # and the 1-D mesh that `parallelize` sharded it over


def tensor_meshes(model: nn.Module) -> list[Mesh]:
    """The 1-D meshes over which parts of `model` are sharded."""
    found = [module.__dict__[TENSOR_AXIS] for module in model.modules() if TENSOR_AXIS in module.__dict__]
    return list(dict.fromkeys([*found, *(layout.mesh for layout in layouts_of(model).values())]))


def mesh_of(model: nn.Module) -> Mesh | None:
    """The whole mesh that `model` is known to run on."""
    given = next((module.__dict__[MESH] for module in model.modules() if MESH in module.__dict__), None)
    return given or next((line._parent or line for line in tensor_meshes(model)), None)


def broadcast_weights(model: nn.Module, mesh: Mesh, old_values: list[tuple[Tensor, Tensor]] | None = None) -> None:
    """Give all replicas the first one's parameters and buffers, except along the axis that shards one."""
    if mesh.device_type == "ipu":
        return
    layouts = layouts_of(model)
    tensors: dict[str, Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for name, tensor in tensors.items():
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise ShardValueError(f"{name} has no values yet; load or initialise the weights first")
    shapes = [(name, tuple((layouts.get(t) or t).shape), t.dtype) for name, t in tensors.items()]
    digest = hashlib.blake2b(repr(shapes).encode(), digest_size=4).hexdigest()
    summaries = exchange_over(
        mesh, f"a model of {len(shapes)} tensors, whose names, shapes and dtypes hash to {digest}"
    )
    if len(set(summaries)) > 1:
        raise mismatch(mesh.ranks, summaries)
    for line in (mesh[axis] for axis in range(mesh.ndim) if mesh.shape[axis] > 1):
        for tensor in tensors.values():
            if tensor not in layouts or set(layouts[tensor].mesh.ranks) != set(line.ranks):
                first = pairs.apply("broadcast", tensor.detach(), line, 0)
                if not torch.equal(first, tensor):
                    if old_values is not None:
                        old_values.append((tensor, tensor.data))
                    tensor.data = torch.empty_like(tensor).copy_(first)
