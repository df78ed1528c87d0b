"""Conversion to and from torch's DTensor."""

from __future__ import annotations

from typing import Any

from ..collectives.errors import ShardTypeError, ShardValueError
from ..layout.mesh import Mesh, is_outside, lines, whole_mesh
from ..layout.placements import Shard
from ..layout.spec import ShardSpec, meta_of, with_placements
from .ops import Block
from .redistribute import redistribute


def to_dtensor(block: Block) -> Any:
    """The DTensor with the same whole value."""
    local, spec = block
    _check_order(spec.mesh, "distribute its full_tensor()")
    device_mesh = spec.mesh.to_device_mesh()
    import torch.distributed.tensor as theirs

    even = with_placements(spec, [Shard(p.dim) if isinstance(p, Shard) else p for p in spec.placements])
    placements = [
        theirs.Shard(p.dim) if isinstance(p, Shard) else theirs.Partial() if p.is_partial() else theirs.Replicate()
        for p in even.placements
    ]
    local = redistribute(local, spec, even).contiguous()
    return theirs.DTensor.from_local(local, device_mesh, placements, shape=spec.shape, stride=spec.stride)


def from_dtensor(dtensor: Any) -> Block:
    """The block and spec of a DTensor."""
    if type(dtensor).__name__ != "DTensor":
        raise ShardTypeError(f"expected a DTensor, got {type(dtensor).__name__}; for a tensor use from_local")
    mesh = Mesh.from_device_mesh(dtensor.device_mesh)
    _check_order(mesh, "pass the DTensor to ps.shard_tensor")
    import torch.distributed.tensor as theirs

    spec = ShardSpec(mesh, dtensor.placements, meta_of(dtensor.shape, dtensor.dtype))
    # The gradient of a Partial is replicated here, where DTensor would take it for Partial.
    local = dtensor.to_local(grad_placements=[theirs.Replicate() if p.is_partial() else p for p in dtensor.placements])
    if local.shape != spec.local_shape and not is_outside(spec.mesh):
        raise ShardValueError(
            f"the DTensor's block has shape {tuple(local.shape)}, but {spec} gives this replica "
            f"{tuple(spec.local_shape)}; use ShardTensor.from_local(d.to_local(), ...), which takes any sizes"
        )
    return Block(local, spec)


def _check_order(mesh: Mesh, way_out: str) -> None:
    # All lines of the whole mesh, so that every replica comes to the same verdict.
    whole = whole_mesh(mesh)
    if any(list(line) != sorted(line) for axis in range(whole.ndim) for line in lines(whole, axis)):
        raise ShardValueError(
            f"DTensor orders the blocks of {whole} by rank, not as the mesh does; use a mesh whose ranks ascend "
            f"along every axis, or {way_out}"
        )
