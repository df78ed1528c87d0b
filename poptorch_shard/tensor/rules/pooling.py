"""Pooling over windows of a fixed size."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor

from ..blockwise import cropped, each_of
from ..dims import Span, dims_of, from_block, local_of, settled
from ..dispatch import Func, rule
from ..halos import Widened
from ..shard_tensor import ShardTensor
from .windows import Stencil, at_least, per_dim, spatial_dims


@rule("F.avg_pool1d F.avg_pool2d F.avg_pool3d")
def average_pool(
    func: Func,
    x: ShardTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def fn(local: Tensor) -> Any:
        return func(local, kernel_size, stride or kernel_size, padding, ceil_mode, *args, **kwargs)

    return _pool(fn, x, spatial_dims(func, x), kernel_size, stride, padding, 1, ceil_mode)


@rule("max_pool1d max_pool2d max_pool3d")
@rule("F.max_pool1d_with_indices F.max_pool2d_with_indices F.max_pool3d_with_indices")
def max_pool(
    func: Func,
    x: ShardTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **_: Any,
) -> Any:
    def fn(local: Tensor) -> Any:
        return func(local, kernel_size, stride or kernel_size, padding, dilation, ceil_mode)

    spatial, has_indices = spatial_dims(func, x), func.__name__.endswith("indices")
    return _pool(fn, x, spatial, kernel_size, stride, padding, dilation, ceil_mode, has_indices)


def _pool(
    fn: Any,
    x: ShardTensor,
    spatial: range,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    has_indices: bool = False,
) -> Any:
    """Pools real rows, from a multiple of the stride, with the caller's own padding.

    That padding is then right at the ends of the whole. Between blocks it spoils only outputs that are cropped.
    """
    x, count = settled(x, grouped=spatial), len(spatial)
    mesh, dims, block = x.mesh, dims_of(x), local_of(x)
    options = zip(
        spatial,
        per_dim("kernel_size", kernel_size, count),
        per_dim("stride", stride or kernel_size, count),
        per_dim("padding", padding, count, 0),
        per_dim("dilation", dilation, count),
    )
    wide, starts = Widened(block, block), {}
    least, crops = dict.fromkeys(range(spatial[0]), 1), {i: (0, block.shape[i]) for i in range(spatial[0])}
    for index, taps, step, pad, gap in options:
        stencil, dim = Stencil(gap * (taps - 1) + 1, step, pad, pad), dims[index]
        dims[index], starts[index] = stencil.outputs(dim, ceil_mode), 0
        if dim.axes:
            windows = [_real_rows(stencil, rows, dim.extent) for rows in dims[index].spans]
            wide, (first, last) = wide.along(mesh, index, dim, windows), dims[index].own(mesh)
            starts[index], least[index] = windows[dim.place(mesh)][0], min(stencil.reach, dim.extent)
            crops[index] = (first - starts[index] // step) * (last > first), last - first
    wide = at_least(wide, least)
    if has_indices:
        values, indices = fn(wide.wide)
        result: Any = values, _in_whole(indices, starts, wide.wide.shape, x.shape)
    else:
        result = wide.compute(fn, partial(_by_recomputing, fn))
    return each_of(lambda local: from_block(cropped(local, crops), mesh, dims), result)


def _real_rows(stencil: Stencil, rows: Span, extent: int) -> Span:
    start, stop = stencil.inputs(rows)
    if start == stop:
        return 0, 0
    stop = max(min(stop, extent), min(stencil.reach, extent))  # some kernels insist on a whole window
    return max(min(start, stop - stencil.reach), 0) // stencil.stride * stencil.stride, stop


def _in_whole(indices: Tensor, starts: dict[int, int], local: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Flat indices into a block that begins at `starts`, as those into the whole."""
    found = torch.zeros_like(indices)
    for index, start in starts.items():
        row = indices // math.prod(local[index + 1 :]) % local[index]
        found += (row + start) * math.prod(shape[index + 1 :])
    return found


def _by_recomputing(fn: Any, grad: Tensor, needs: Sequence[bool], x: Tensor) -> Any:
    again = torch.is_grad_enabled()  # whether this backward pass is itself recorded
    with torch.enable_grad():
        x = x if again else x.detach().requires_grad_()
        return torch.autograd.grad(fn(x.to(grad.dtype)), x, grad, create_graph=again)
