"""Views and reshapes. torch works out the whole result's shape, on a tensor without values."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from ...collectives.cuts import check_dim
from ...collectives.errors import ShardIndexError, ShardValueError
from .. import ops
from ..dims import Dim, dims_of, from_block, local_of, relaid, settled, whole_dim
from ..dispatch import Func, rule, unsupported
from ..shard_tensor import ShardTensor


def dry_run(func: Func, shape: Sequence[int], /, *args: Any, **kwargs: Any) -> Any:
    """`func` of a tensor that has `shape` and no values. Other tensors lend it only their shapes."""

    def blank(value: Any) -> Any:
        return torch.empty(value.shape, device="meta") if isinstance(value, (ShardTensor, Tensor)) else value

    try:
        x = torch.empty(tuple(shape), device="meta")
        return func(x, *map(blank, args), **{name: blank(value) for name, value in kwargs.items()})
    except (RuntimeError, IndexError, ValueError) as error:
        kind = ShardIndexError if isinstance(error, IndexError) else ShardValueError
        raise kind(f"{func.__name__} of a ShardTensor of shape {tuple(shape)}: {error}") from None


@rule("permute swapaxes swapdims movedim moveaxis t", traces=True)
def permute(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> ShardTensor:
    order = dry_run(func, range(x.ndim), *args, **kwargs).shape  # each dim's size is its number
    return x._permuted(order)


@rule("Tensor.view reshape flatten unflatten ravel squeeze unsqueeze")
@rule("Tensor.view_as Tensor.reshape_as", wraps_plain=False)
def reshape(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        unsupported("a view as another dtype")
    shape = dry_run(func, x.shape, *args, **kwargs).shape
    if not isinstance(x, ShardTensor):
        return x.reshape(shape)
    result, dense = reshaped(x, shape), x._stand_in()
    if func.__name__ != "ravel" or dense.is_contiguous():
        with suppress(RuntimeError):  # where no view has that shape
            strides = dense.view(shape).stride()
            return x._view(result, strides)
    return result.clone() if result._shares_memory(x) else result


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dims that hold the same elements in both shapes, leaving out dims of size 1.

    From (2, 3, 1, 20) to (6, 4, 5) they are ([0, 1], [0]) and ([3], [1, 2]).
    """
    left, right = ([dim for dim, extent in enumerate(shape) if extent != 1] for shape in (old, new))
    while left:
        before, after = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(old[dim] for dim in before) - math.prod(new[dim] for dim in after):
            (after if excess > 0 else before).append((right if excess > 0 else left).pop(0))
        yield before, after


def reshaped(x: ShardTensor, shape: Sequence[int]) -> ShardTensor:
    """A block stays in one piece only if its run of dims is split in the first, and at the new first dim's rows."""
    mesh, sums = x.mesh, x.spec.sums
    runs = list(_runs(x.shape, shape)) if math.prod(shape) else []
    firsts = [before[0] for before, _ in runs]
    x = settled(x, [dim for dim in range(x.ndim) if dim not in firsts], keep_sums=True)

    old, flat, new = dims_of(x), [], list(map(whole_dim, shape))
    for before, after in runs:
        dim, row, new_row = (
            old[before[0]],
            *(math.prod(s[d] for d in run[1:]) for s, run in ((x.shape, before), (shape, after))),
        )
        flat.append(Dim(dim.axes, tuple(size * row for size in dim.sizes)))
        new[after[0]] = flat[-1].mapped(lambda edge, new_row=new_row: (edge + new_row // 2) // new_row, shape[after[0]])  # type: ignore[misc]
    local = local_of(x)
    wanted = [
        Dim(new[a[0]].axes, tuple(n * math.prod(shape[d] for d in a[1:]) for n in new[a[0]].sizes)) for _, a in runs
    ]
    if wanted != flat:  # blocks trade their ends
        runs_only = from_block(local.reshape([dim.size(mesh) for dim in flat]), mesh, flat, sums)
        local = local_of(relaid(runs_only, wanted, sums))
    return from_block(local.reshape([dim.size(mesh) for dim in new]), mesh, new, sums)


@rule("Tensor.expand broadcast_to")
@rule("Tensor.expand_as", wraps_plain=False)
def expand(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> Any:
    shape = dry_run(func, x.shape, *args, **kwargs).shape
    if not isinstance(x, ShardTensor):
        return x.expand(shape)
    added = len(shape) - x.ndim
    grown = [dim for dim, extent in enumerate(x.shape) if extent != shape[added + dim]]
    source = settled(x, grown, keep_sums=True)
    dims = [*map(whole_dim, shape[:added]), *dims_of(source)]
    dims = [dim if dim.extent == extent else whole_dim(extent) for dim, extent in zip(dims, shape)]
    local = local_of(source).expand([dim.size(x.mesh) for dim in dims])
    return x._view(from_block(local, x.mesh, dims, x.spec.sums), x._stand_in().expand(shape).stride())


@rule("broadcast_tensors")
def broadcast(func: Func, *tensors: ShardTensor) -> Any:
    shape = ops.broadcast([t.shape for t in tensors], [t.spec for t in tensors])[0]
    return tuple(t.expand(shape) for t in tensors)


@rule("Tensor.repeat tile")
def repeat(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> ShardTensor:
    shape = dry_run(func, x.shape, *args, **kwargs).shape
    x = x[(None,) * (len(shape) - x.ndim)]
    counts = [new // old if old else 1 for old, new in zip(x.shape, shape)]
    x = settled(x, [dim for dim, count in enumerate(counts) if count != 1], keep_sums=True)
    dims = [dim if count == 1 else whole_dim(dim.extent * count) for dim, count in zip(dims_of(x), counts)]
    return from_block(local_of(x).repeat(counts), x.mesh, dims, x.spec.sums)


@rule("repeat_interleave")
def repeat_each(func: Func, x: ShardTensor, repeats: Any = None, dim: int | None = None, **_: Any) -> ShardTensor:
    if not isinstance(repeats, int):
        unsupported("repeat_interleave with a tensor of repeats")
    x, dim = (x.reshape(-1), 0) if dim is None else (x, check_dim(dim, x.shape))
    dims = dims_of(x)
    dims[dim] = Dim(dims[dim].axes, tuple(size * repeats for size in dims[dim].sizes))
    return from_block(local_of(x).repeat_interleave(repeats, dim), x.mesh, dims, x.spec.sums)


@rule("pixel_shuffle")
def pixel_shuffle(func: Func, x: ShardTensor, upscale_factor: int) -> Any:
    *batch, channels, height, width = dry_run(func, x.shape, upscale_factor).shape
    n = upscale_factor
    cells = x.reshape(*batch, channels, n, n, height // n, width // n).movedim((-4, -3), (-3, -1))
    return cells.reshape(*batch, channels, height, width).clone()


@rule("pixel_unshuffle")
def pixel_unshuffle(func: Func, x: ShardTensor, downscale_factor: int) -> Any:
    *batch, channels, height, width = dry_run(func, x.shape, downscale_factor).shape
    n = downscale_factor
    cells = x.reshape(*batch, channels // n**2, height, n, width, n).movedim((-3, -1), (-4, -3))
    return cells.reshape(*batch, channels, height, width).clone()
