"""Makes the replicas of a model start alike: in their weights, and in their random numbers."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor, nn

from ..collectives.compat import own_parameters
from ..collectives.errors import ShardValueError, mismatch
from ..collectives.functions import apply
from ..collectives.pairs import Collective
from ..layout.mesh import Mesh, exchange_over, is_running
from ..layout.parameter_spec import holds_every_shard
from ..nn.fsdp import is_fully_sharded
from ..nn.patches import add_to_note
from ..nn.record import record_of
from ..nn.streams import Streams
from .pretrained import is_pretrained


def attach_streams(model: nn.Module) -> None:
    """Give the replicas that share `model` one random stream, and their own inside split work."""
    record = record_of(model)
    # A pretrained model inside another is also called by itself, for instance by its `generate`.
    callers = [module for module in model.modules() if module is model or is_pretrained(module)]
    for line in () if record.streams else record.axes:
        if line.size() > 1 and is_running(line):
            Streams(line).attach(model, callers)


def broadcast_weights(model: nn.Module, mesh: Mesh, old_values: list[tuple[Tensor, Tensor]] | None = None) -> None:
    """Give all replicas the first one's parameters and buffers, except along the axis that shards one.

    `parallelize` passes `old_values`, to undo this on an error. The parameters then count as replicated.
    """
    if holds_every_shard(mesh):
        return
    specs = record_of(model).specs
    tensors: dict[str, Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    tensors = {name: tensor for name, tensor in tensors.items() if not is_fully_sharded(tensor)}
    for name, tensor in tensors.items():
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise ShardValueError(f"{name} has no values yet; load or initialise the weights first")
    shapes = [(name, tuple((specs.get(t) or t).shape), t.dtype) for name, t in tensors.items()]
    digest = f"{zlib.crc32(repr(shapes).encode()):08x}"
    summaries = exchange_over(mesh, f"a model of {len(shapes)} tensors whose names, shapes and dtypes hash to {digest}")
    if len(set(summaries)) > 1:
        raise mismatch(mesh.ranks, summaries)
    for module in model.modules() if old_values is not None else ():
        if own := own_parameters(module):
            add_to_note(module, replicated={name: p.shape for name, p in own.items() if p not in specs})
    for line in (mesh[axis] for axis in range(mesh.ndim) if mesh.shape[axis] > 1):
        for tensor in tensors.values():
            if tensor not in specs or set(specs[tensor].mesh.ranks) != set(line.ranks):
                first = apply(Collective("broadcast", src=0), tensor.detach(), line)
                if not torch.equal(first, tensor):
                    if old_values is not None:
                        old_values.append((tensor, tensor.data))
                    tensor.data = torch.empty_like(tensor).copy_(first)
