"""Operations along one dim. Those that cannot work block by block move its split to another dim."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch

from ...collectives.cuts import WIDER, check_dim
from ...collectives.errors import ShardValueError
from ...collectives.functions import apply
from ...collectives.pairs import MAXIMUM
from .. import ops
from ..blockwise import locally
from ..dims import (
    Dim,
    axes_of,
    dims_of,
    from_block,
    is_split,
    local_of,
    named_dim,
    settled,
    whole_dim,
    widened,
    with_dim,
    working_block,
)
from ..dispatch import Func, rule, untyped_torch
from ..halos import fetch_rows
from ..ops import listed_dims
from ..shard_tensor import ShardTensor, fresh
from .reductions import dropping


@rule("softmax log_softmax", traces=True)
def softmax(func: Func, x: ShardTensor, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Any:
    x, dim = settled(x if dtype is None else x.to(dtype)), named_dim(dim, x)
    if not x.ndim or not is_split(x, [dim]):
        return fresh(*ops.typed(func(local_of(x), dim), x.spec))
    wide, dims = widened(x), dims_of(x)
    local = local_of(wide).detach()
    top = local.amax(dim, True) if local.shape[dim] else local.sum(dim, True) - math.inf
    for axis in dims[dim].axes:
        top = apply(MAXIMUM, top, x.mesh.get_group(axis))
    shifted = from_block(local_of(wide) - top, x.mesh, dims)
    powers = shifted.exp()
    total = powers.sum(dim, True)
    return (powers / total if func.__name__ == "softmax" else shifted - total.log()).to(x.dtype)


@rule("cumsum")
def cumsum(func: Func, x: ShardTensor, dim: int, *, dtype: Any = None) -> Any:
    """Each block's own, plus the totals of the blocks before it."""
    x, dim = settled(x if dtype is None else x.to(dtype)), named_dim(dim, x)
    if not x.ndim or not is_split(x, [dim]):
        return locally(lambda local: func(local, dim, dtype=dtype), x, [dim])
    dims, local, wide = dims_of(x), local_of(x), WIDER.get(x.dtype, dtype)
    blocks = len(dims[dim].sizes)
    totals = from_block(
        local.sum(dim, True, dtype=wide), x.mesh, with_dim(dims, dim, Dim(dims[dim].axes, (1,) * blocks))
    )
    before = working_block(totals, axes_of(dims), with_dim(dims, dim, whole_dim(blocks))).narrow(
        dim, 0, dims[dim].place(x.mesh)
    )
    result = func(local, dim, dtype=wide) + before.sum(dim, True, dtype=wide)
    return from_block(result.to(x.dtype) if x.dtype in WIDER else result, x.mesh, dims)


@rule("cumprod logcumsumexp cummax cummin sort argsort")
def with_dim_whole(func: Func, x: ShardTensor, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    if args:
        kwargs["descending"], *args = args  # type: ignore[assignment]
    return locally(lambda local: func(local, *args, dim=dim, **kwargs), x, [named_dim(dim, x)])


@rule("fft.fft fft.ifft fft.rfft fft.irfft")
def fourier(func: Func, x: ShardTensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    return locally(lambda local: func(local, n, dim, norm), x, [named_dim(dim, x)])


@rule("fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn")
def fourier_of_several(func: Func, x: Any, s: Any = None, dim: Any = None, norm: str | None = None) -> Any:
    """One dim after the other, so that the split can move to a dim that is done."""
    name = func.__name__.rpartition("_")[2]
    dims = range(-(2 if name.endswith("2") else len(s) if s else x.ndim), 0) if dim is None else dim
    dims = list(dims) if isinstance(dims, Sequence) else [dims]
    if s is not None and len(s) != len(dims):
        raise ShardValueError(f"s={s} needs a length for each of dim={dims}")
    lengths = [x.size(each) if n == -1 else n for each, n in zip(dims, s or [None] * len(dims))]
    steps = [(name[:-1].replace("r", ""), *each) for each in zip(lengths, dims)]
    steps[-1] = name[:-1], *steps[-1][1:]  # the last dim is the real one: first going in, and last coming out
    for step, n, each in steps if name.startswith("i") else steps[::-1]:
        x = getattr(torch.fft, step)(x, n, each, norm)
    return x


@rule("median")
def median(func: Func, x: ShardTensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return dropping(
            locally(lambda local: func(local).reshape([1] * x.ndim), x, range(x.ndim)), range(x.ndim), False
        )
    dims = [named_dim(dim, x)]
    return dropping(locally(lambda local: func(local, dim, True), x, dims), dims, keepdim)


@rule("flip")
def flip(func: Func, x: ShardTensor, *listed: Any, dims: Any = None) -> ShardTensor:
    named = listed[0] if len(listed) == 1 else listed if dims is None else dims
    flipped = [] if isinstance(named, Sequence) and not named else listed_dims(named, x.shape)
    x = settled(x, grouped=flipped, keep_sums=True)
    local, own = local_of(x), dims_of(x)
    for index in flipped:
        dim = own[index]
        local = fetch_rows(
            local, x.mesh, index, dim, [(dim.extent - stop, dim.extent - start) for start, stop in dim.spans]
        )
    return fresh(local.flip(flipped), x.spec)


@rule("roll")
def roll(func: Func, x: ShardTensor, shifts: Any, dims: Any = ()) -> Any:
    shifts, dims = (
        list(each) if isinstance(each, Sequence) else [each] for each in (shifts, () if dims is None else dims)
    )
    if not dims and len(shifts) == 1:
        return roll(func, x.reshape(-1), shifts, 0).reshape(x.shape).clone()
    if len(shifts) != len(dims):
        raise ShardValueError(f"roll needs one shift for each dim, got shifts={shifts} and dims={dims}")
    dims = [check_dim(dim, x.shape) for dim in dims]
    x = settled(x, grouped=dims, keep_sums=True)
    local, own = local_of(x), dims_of(x)
    for shift, index in zip(shifts, dims):
        dim = own[index]
        if dim.axes and dim.extent and shift % dim.extent:
            shift %= dim.extent
            local = fetch_rows(
                local, x.mesh, index, dim, [(start - shift, stop - shift) for start, stop in dim.spans], True
            )
        else:
            local = local.roll(0 if dim.axes else shift, index)
    return fresh(local, x.spec)


@rule("diff")
def diff(func: Func, x: ShardTensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    dim = check_dim(dim, x.shape)
    parts = [each for each in (prepend, x, append) if each is not None]
    x = untyped_torch.cat(parts, dim) if len(parts) > 1 or not n else x
    for _ in range(n):
        later, earlier = (x[(slice(None),) * dim + (rows,)] for rows in (slice(1, None), slice(None, -1)))
        x = later ^ earlier if x.dtype is torch.bool else later - earlier
    return x


@rule("F.glu")
def glu(func: Func, x: ShardTensor, dim: int = -1) -> Any:
    if x.size(dim) % 2:
        raise ShardValueError(f"glu halves dim {dim}, so it needs an even size, got shape {tuple(x.shape)}")
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()
