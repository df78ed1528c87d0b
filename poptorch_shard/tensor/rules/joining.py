"""Joining and padding. Each part is cut at the edges of the result's blocks, and then all are joined locally."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, Sequence

import torch
import torch.nn.functional as F

from ...collectives.cuts import check_dim, with_extent
from ...collectives.errors import ShardValueError
from ..autocast import promoted
from ..blockwise import cat, cropped
from ..dims import Dim, chunked, dims_of, from_block, local_of, relaid, settled, with_dim
from ..dispatch import Func, rule, unsupported
from ..shard_tensor import ShardTensor


def _joined(parts: Sequence[ShardTensor], index: int, dims: Sequence[Dim]) -> ShardTensor:
    """The tensor with `dims` that `parts` make along dim `index`."""
    blocks, start = [], 0
    for part in parts:
        cut = dims[index].mapped(lambda edge, start=start: edge - start, part.shape[index])  # type: ignore[misc]
        blocks.append(local_of(relaid(part, with_dim(dims, index, cut))))
        start += part.shape[index]
    return from_block(cat(blocks, index), parts[0].mesh, dims)


@rule("cat concat concatenate")
def concatenate(func: Func, tensors: Sequence[ShardTensor], dim: int = 0) -> ShardTensor:
    parts = [t for t in tensors if t.shape != (0,)] or tensors  # torch skips these, whatever the others' shapes
    dim = check_dim(dim, parts[0].shape)
    if len({with_extent(t.shape, dim, 0) if t.ndim == parts[0].ndim else None for t in parts}) > 1:
        raise ShardValueError(f"cannot join shapes {[tuple(t.shape) for t in parts]} along dim {dim}")
    dims = dims_of(max(parts, key=lambda t: (t.spec.num_shards, math.prod(t.shape))))
    dims[dim] = chunked(parts[0].mesh, dims[dim].axes, sum(t.shape[dim] for t in parts))
    return _joined(parts, dim, dims).to(reduce(torch.promote_types, [t.dtype for t in tensors]))


@rule("stack")
def stack(func: Func, tensors: Sequence[ShardTensor], dim: int = 0) -> ShardTensor:
    if len({t.shape for t in tensors}) > 1:
        raise ShardValueError(f"stack needs equal shapes, got {[tuple(t.shape) for t in tensors]}")
    return concatenate(func, [t.unsqueeze(dim) for t in tensors], dim)


@rule("F.pad")
def pad(func: Func, x: ShardTensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> ShardTensor:
    """The first and last blocks grow, so that a convolution after it finds the edges between blocks where they were."""
    if len(pad) % 2 or len(pad) > 2 * x.ndim or mode not in ("constant", "reflect", "replicate", "circular"):
        raise ShardValueError(f"cannot pad shape {tuple(x.shape)} by {tuple(pad)} in mode {mode!r}")
    widths = {x.ndim - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)}
    x = settled(x)
    if mode == "constant":
        return _pad_with_value(x, widths, value)
    if mode != "circular" and 1 <= len(widths) <= 3:
        x = promoted(x, f"{'reflection' if mode == 'reflect' else 'replication'}_pad{len(widths)}d")
    for index, (before, after) in widths.items():
        x = _pad_with_rows(x, index, before, after, mode)
    return x


def _grown(dim: Dim, before: int, after: int) -> Dim:
    return dim.mapped(lambda edge: edge + before, before + dim.extent + after)


def _pad_with_value(x: ShardTensor, widths: dict[int, tuple[int, int]], value: Any) -> ShardTensor:
    for index, (before, after) in widths.items():
        if min(before, after) < 0:
            x = x.narrow(index, max(-before, 0), x.shape[index] + min(before, 0) + min(after, 0))
    dims, own = dims_of(x), []
    for index, (before, after) in widths.items():
        place, before, after = dims[index].place(x.mesh), max(before, 0), max(after, 0)
        own += [before * (place == 0), after * (place == len(dims[index].sizes) - 1)]
        dims[index] = _grown(dims[index], before, after)
    # torch refuses to leave a dim empty while it pads another, so such a dim gets a row for a moment.
    empty = [index for index in widths if not dims[index].size(x.mesh)]
    for index in empty:
        own[2 * (x.ndim - index) - 1] = 1
    return from_block(cropped(F.pad(local_of(x), own, value=value), dict.fromkeys(empty, (0, 0))), x.mesh, dims)


def _pad_with_rows(x: ShardTensor, index: int, before: int, after: int, mode: str) -> ShardTensor:
    extent = x.shape[index]
    if min(before, after) < 0:
        unsupported(f"negative padding in mode {mode!r}")
    if not extent or max(before, after) > {"reflect": extent - 1, "circular": extent}.get(mode, math.inf):
        raise ShardValueError(
            f"dim {index} of shape {tuple(x.shape)} is too short for {mode} padding of {before, after}"
        )
    if mode == "reflect":
        ends = [x.narrow(index, 1, before).flip(index), x.narrow(index, extent - 1 - after, after).flip(index)]
    elif mode == "circular":
        ends = [x.narrow(index, extent - before, before), x.narrow(index, 0, after)]
    else:
        ends = [x.narrow(index, row, 1).repeat_interleave(n, index) for row, n in ((0, before), (extent - 1, after))]
    dims = dims_of(x)
    dims[index] = _grown(dims[index], before, after)
    return _joined([ends[0], x, ends[1]], index, dims)
