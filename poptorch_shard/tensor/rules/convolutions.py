"""Convolutions and their transposes: each block, with its halos, under the whole weight."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor

from ...collectives.errors import ShardValueError
from ...sharded.product import autocast
from ..blockwise import cropped
from ..dims import Dim, Span, axes_of, dims_of, from_block, local_of, settled, whole_dim, working_block
from ..dispatch import Func, rule
from ..halos import Widened
from ..shard_tensor import ShardTensor
from .windows import Stencil, at_least, ceil_div, per_dim, spatial_dims


def _operands(func: Func, x: ShardTensor, *weights: ShardTensor | None) -> tuple[Widened, list[Dim], list[Any]]:
    """The input's block with all its channels and a batch dim, its dims, and the whole weights."""
    spatial = spatial_dims(func, x)
    if weights[0] is None or weights[0].ndim != len(spatial) + 2:
        raise ShardValueError(f"a convolution over {len(spatial)} dim(s) needs a weight of {len(spatial) + 2} dims")
    x = settled(x if spatial[0] == 2 else x[None], [1], range(2, 2 + len(spatial)))
    dims = dims_of(x)
    block, *local = autocast(local_of(x), *(working_block(w, axes_of(dims)) for w in weights if w is not None))
    return Widened(block, block), dims, [*local, None][:2]


def _steps(weight: ShardTensor, stride: Any, dilation: Any) -> tuple[list[int], list[int], list[int]]:
    """For each dim of the kernel: its stride, its dilation, and how many rows it reaches."""
    count = weight.ndim - 2
    strides, gaps = per_dim("stride", stride, count), per_dim("dilation", dilation, count)
    return strides, gaps, [gap * (taps - 1) + 1 for gap, taps in zip(gaps, weight.shape[2:])]


def _convolve(wide: Widened, weights: list[Any], *options: Any) -> Tensor:
    """`options` are those of `torch.convolution`: stride, padding, dilation, transposed, output padding, groups."""

    def gradients(grad: Tensor, needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        sizes = None if bias is None else bias.shape
        return torch.ops.aten.convolution_backward(grad, x, weight, sizes, *options, list(needs))

    return wide.compute(lambda *operands: torch.convolution(*operands, *options), gradients, *weights)


@rule("conv1d conv2d conv3d")
def convolution(
    func: Func,
    x: ShardTensor,
    weight: ShardTensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    wide, dims, weights = _operands(func, x, weight, bias)
    mesh, count = x.mesh, weight.ndim - 2
    stride, dilation, reaches = _steps(weight, stride, dilation)
    if padding == "same" and set(stride) == {1}:
        pads = [((reach - 1) // 2, reach // 2) for reach in reaches]
    elif isinstance(padding, str) and padding != "valid":
        raise ShardValueError(f'padding={padding!r} must be "valid", numbers, or with a stride of 1 "same"')
    else:
        pads = [(pad, pad) for pad in per_dim("padding", 0 if padding == "valid" else padding, count, 0)]

    own_padding, least, crops = [], {0: 1}, {0: (0, len(wide.block))}
    for index, (reach, step, pad) in enumerate(zip(reaches, stride, pads), 2):
        stencil, dim = Stencil(reach, step, *pad), dims[index]
        dims[index] = stencil.outputs(dim)
        is_torchs = not dim.axes and stencil.before == stencil.after  # whether torch pads this dim itself
        own_padding.append(stencil.before * is_torchs)
        if not is_torchs:
            wide = wide.along(mesh, index, dim, list(map(stencil.inputs, dims[index].spans)))
            least[index], crops[index] = reach, (0, dims[index].size(mesh))
    local = _convolve(at_least(wide, least), weights, stride, own_padding, dilation, False, [0] * count, groups)
    return _finished(cropped(local, crops), x, dims)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed(
    func: Func,
    x: ShardTensor,
    weight: ShardTensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    """Input row `i` adds to `reach` output rows from `i * stride - padding`."""
    wide, dims, weights = _operands(func, x, weight, bias)
    mesh, count = x.mesh, weight.ndim - 2
    stride, dilation, reaches = _steps(weight, stride, dilation)
    padding, extra = per_dim("padding", padding, count, 0), per_dim("output_padding", output_padding, count, 0)
    least, crops = {0: 1}, {0: (0, len(wide.block))}
    for i, index in enumerate(range(2, 2 + count)):
        dim, step, pad, reach = dims[index], stride[i], padding[i], reaches[i]
        extent = (dim.extent - 1) * step - 2 * pad + reach + extra[i]
        if extent < 1 or extra[i] >= max(step, dilation[i]):
            raise ShardValueError(
                f"padding={pad} and output_padding={extra[i]} do not fit dim {index} of {tuple(x.shape)}"
            )
        dims[index] = dim.mapped(partial(int.__mul__, step), extent)
        if dim.axes:
            windows = [_sources(rows, step, pad, reach) for rows in dims[index].spans]
            wide, (start, stop) = wide.along(mesh, index, dim, windows), dims[index].own(mesh)
            crops[index] = (start + pad - windows[dim.place(mesh)][0] * step) * (stop > start), stop - start
            least[index], padding[i], extra[i] = 1, 0, 0
    local = _convolve(at_least(wide, least), weights, stride, padding, dilation, True, extra, groups)
    return _finished(cropped(local, crops), x, dims)


def _sources(rows: Span, stride: int, padding: int, reach: int) -> Span:
    """The input rows that add to the output `rows`, and enough around them that their output covers those."""
    first, last = rows[0] + padding, rows[1] - 1 + padding
    start = min(ceil_div(first - reach + 1, stride), first // stride)
    return start, max(ceil_div(last - reach + 1, stride), last // stride) + 1 if rows[1] > rows[0] else start


def _finished(local: Tensor, x: ShardTensor, dims: list[Dim]) -> ShardTensor:
    dims = [dims[0], whole_dim(local.shape[1]), *dims[2:]]
    return from_block(local, x.mesh, dims) if len(dims) == x.ndim else from_block(local[0], x.mesh, dims[1:])
