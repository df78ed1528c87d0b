"""Works out a spec from the blocks that replicas hold."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from ..collectives.cuts import check_dim
from ..collectives.errors import MAX_REPLICAS, ShardError, ShardTypeError, ShardValueError, check_length, mismatch
from ..collectives.functions import check_tensor
from ..layout.mesh import Mesh, axis_index, coordinates, exchange_over, is_outside, refuse_over
from ..layout.placements import Placement, Shard
from ..layout.spec import ShardSpec, as_placements, meta_of, shape_at


def spec_of_local(
    local: Tensor, mesh: Mesh, placements: Any, sharding_shapes: Any, global_shape: Sequence[int] | None
) -> ShardSpec:
    """The spec for `ShardTensor.from_local`."""
    mode = "dict" if isinstance(sharding_shapes, Mapping) else sharding_shapes
    try:
        if type(local).__name__ == "DTensor":
            raise ShardTypeError("from_local takes a plain tensor; for a DTensor use ShardTensor.from_dtensor")
        check_tensor(local, "local")
        listed = as_placements(placements, mesh)
        if not isinstance(mode, str) or mode not in ("infer", "chunk", "dict") or sharding_shapes == "dict":
            raise ShardValueError(
                f"sharding_shapes must be 'infer', 'chunk' or a dict of mesh axis to shapes, got {sharding_shapes!r}"
            )
        global_shape = None if global_shape is None else meta_of(global_shape, local.dtype).shape
    except ShardError as error:
        if not isinstance(mode, str) or mode != "infer":
            raise
        refuse_over(mesh, "from_local", error)
    outside = is_outside(mesh)
    if mode == "chunk" or outside:
        if global_shape is None:
            raise ShardValueError(f"{'a replica outside the mesh' if outside else mode!r} needs global_shape=")
        spec = ShardSpec(mesh, listed, meta_of(global_shape, local.dtype))
    elif mode == "infer":
        spec = _inferred(local, mesh, listed)
    else:
        spec = _from_shapes(local, mesh, listed, sharding_shapes, global_shape)
    if global_shape is not None and spec.shape != tuple(global_shape):
        raise ShardValueError(
            f"the local tensors make up shape {tuple(spec.shape)}, not global_shape={tuple(global_shape)}"
        )
    if not outside and spec.local_shape != local.shape:
        raise ShardValueError(
            f"{spec} gives this replica a block of shape {tuple(spec.local_shape)}, but its tensor has shape "
            f"{tuple(local.shape)}; for other sizes use sharding_shapes='infer'"
        )
    return spec


def _inferred(local: Tensor, mesh: Mesh, placements: tuple[Placement, ...]) -> ShardSpec:
    tracked = " that requires grad" * (local.requires_grad and torch.is_grad_enabled())
    call = f"from_local of a {local.ndim}-d {local.dtype} tensor{tracked} as {list(placements)}"
    held = exchange_over(mesh, [call, list(local.shape)])
    if any(other != call for other, _ in held):
        raise mismatch(mesh.ranks, [other for other, _ in held])

    sized, shape = list(placements), []
    for dim in range(local.ndim):
        axes = [a for a, p in enumerate(placements) if isinstance(p, Shard) and check_dim(p.dim, local.shape) == dim]
        extents: dict[tuple[int, ...], tuple[int, int]] = {}  # by block: its extent, and who holds it
        for rank, at, (_, piece) in zip(mesh.ranks, coordinates(mesh), held):
            extent, other = extents.setdefault(tuple(at[axis] for axis in axes), (piece[dim], rank))
            if extent != piece[dim]:
                raise ShardValueError(
                    f"the local tensors form no grid under {list(placements)}: along dim {dim}, replica {other} "
                    f"has size {extent} and replica {rank} has {piece[dim]}. Only a split dim may differ, and "
                    "only along the axes that split it"
                )
        blocks = [extents[block][0] for block in sorted(extents)]
        for axis in reversed(axes):
            if getattr(placements[axis], "sizes", None) is None:  # given sizes are checked, not replaced
                sized[axis] = Shard(dim, blocks)
            blocks = [sum(blocks[i : i + mesh.shape[axis]]) for i in range(0, len(blocks), mesh.shape[axis])]
        shape.append(blocks[0])
    spec = ShardSpec(mesh, sized, meta_of(shape, local.dtype))
    for rank, at, (_, piece) in zip(mesh.ranks, coordinates(mesh), held):
        if list(shape_at(spec, at)) != piece:
            raise ShardValueError(f"replica {rank}'s shape {tuple(piece)} does not fit {spec}; leave out the sizes")
    return spec


def _from_shapes(
    local: Tensor, mesh: Mesh, placements: Sequence[Placement], by_axis: Any, global_shape: Sequence[int] | None
) -> ShardSpec:
    given = {
        axis_index(mesh, axis): tuple(
            tuple(meta_of(shape, local.dtype).shape) for shape in check_length("an axis's shapes", shapes, MAX_REPLICAS)
        )
        for axis, shapes in by_axis.items()
    }
    dims = {a: check_dim(p.dim, local.shape) for a, p in enumerate(placements) if isinstance(p, Shard)}
    sized, shape = list(placements), list(local.shape)
    for axis, dim in dims.items():
        shapes = given.get(axis, ())
        if len(shapes) != mesh.shape[axis] or any(len(piece) != local.ndim for piece in shapes):
            raise ShardValueError(
                f"mesh axis {axis} is {placements[axis]!r}, so sharding_shapes needs its {mesh.shape[axis]} "
                f"members' {local.ndim}-d shapes, got {dict(by_axis)}; or use 'infer'"
            )
        if list(dims.values()).count(dim) == 1:
            sizes = getattr(placements[axis], "sizes", None) or [piece[dim] for piece in shapes]
            sized[axis], shape[dim] = Shard(dim, sizes), sum(sizes)
        elif global_shape is not None and len(global_shape) == local.ndim:
            shape[dim] = global_shape[dim]
        else:
            raise ShardValueError(
                f"dim {dim} is split twice, so the shapes in line with one replica do not give all its "
                f"{math.prod(mesh.shape[a] for a in dims if dims[a] == dim)} blocks; pass global_shape=, or use 'infer'"
            )
    spec = ShardSpec(mesh, sized, meta_of(shape, local.dtype))
    for axis, shapes in given.items():
        if spec.sharding_shapes(axis) != shapes:
            raise ShardValueError(
                f"sharding_shapes has {shapes} for mesh axis {axis}, but with a local shape of "
                f"{tuple(local.shape)}, {spec} has {spec.sharding_shapes(axis)}; correct them, or use 'infer'"
            )
    return spec
