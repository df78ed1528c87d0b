"""Makes the replicas of a model start alike: in their weights, and in their random numbers."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardValueError, mismatch
from ..collectives.functions import apply
from ..collectives.pairs import Collective
from ..layout.mesh import Mesh, exchange_over, is_running
from ..layout.parameter_spec import holds_every_shard
from ..nn.streams import Streams
from ..parameters.fsdp import is_fully_sharded, local_part
from ..parameters.quantised import dequantised
from ..parameters.record import named_tensors, record_of
from .meta import is_for_sizing
from .transformers.pretrained import is_pretrained


def attach_streams(model: nn.Module) -> None:
    """Give the replicas that share `model` one random stream, and their own inside split work."""
    record = record_of(model)
    # A pretrained model inside another is also called by itself, for instance by its `generate`.
    callers = [module for module in model.modules() if module is model or is_pretrained(module)]
    for line in () if record.streams else record.axes:
        if line.size() > 1 and is_running(line):
            Streams(line).attach(model, callers)


def other_axes(mesh: Mesh, line: Mesh | None) -> list[Mesh]:
    """Those along which `parallelize` leaves the weights as they are, since they may be the stages of a pipeline."""
    return [mesh[name] for name in mesh.names or () if name not in ("data", "context") and mesh[name] != line]


def require_same(mesh: Mesh, summary: str) -> None:
    """Raise on all replicas of the mesh unless all give the same summary of what they were passed."""
    summaries = exchange_over(mesh, summary)
    if len(set(summaries)) > 1:
        raise mismatch(mesh.ranks, summaries)


def broadcast_weights(model: nn.Module, mesh: Mesh, old_values: list[tuple[Tensor, Tensor]] | None = None) -> None:
    """Give all replicas the first one's parameters and buffers, except along the axis that shards one.

    `parallelize` passes `old_values`, to undo this on an error.
    """
    specs = record_of(model).specs
    tensors = {name: tensor for name, tensor in named_tensors(model).items() if not is_fully_sharded(tensor)}
    if holds_every_shard(mesh) or is_for_sizing(model, mesh):
        return
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ShardValueError(f"{name} is lazy and holds no values yet; call the model once first")
    shapes = [(name, tuple((specs.get(t) or t).shape), t.dtype, t.is_meta) for name, t in tensors.items()]
    digest = f"{zlib.crc32(repr(shapes).encode()):08x}"
    require_same(mesh, f"a model of {len(shapes)} tensors whose names, shapes and dtypes hash to {digest}")
    for line in (mesh[axis] for axis in range(mesh.ndim) if mesh.shape[axis] > 1):
        for tensor in (tensor for tensor in tensors.values() if not tensor.is_meta):
            if tensor not in specs or set(specs[tensor].mesh.ranks) != set(line.ranks):
                first = apply(Collective("broadcast", src=0), own := dequantised(local_part(tensor).detach()), line)
                if not torch.equal(first, own):
                    if old_values is not None:
                        old_values.append((tensor, tensor.data))
                    tensor.data = new = torch.empty_like(tensor)
                    local_part(new).copy_(first)
