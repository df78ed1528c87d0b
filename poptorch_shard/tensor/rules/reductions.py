"""Reductions. Over a split dim, each block is reduced first, so only its result travels."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from ...collectives.cuts import WIDER
from ...collectives.errors import ShardIndexError
from ...proxy import autograd_proxy
from ..blockwise import each_of, labels_without, lengthened, locally, map_blocks
from ..dims import Dim, dims_of, from_block, is_split, local_of, named_dim, relaid, settled, whole_dim, widened
from ..dispatch import Func, rule, unsupported, untyped_torch
from ..ops import listed_dims
from ..shard_tensor import ShardTensor


def dropping(result: Any, dims: Sequence[int], keepdim: bool) -> Any:
    """A result that has kept `dims`, without them unless `keepdim`."""

    def drop(t: ShardTensor) -> ShardTensor:
        kept = [dim for index, dim in enumerate(dims_of(t)) if index not in dims]
        local = local_of(t).reshape([n for index, n in enumerate(local_of(t).shape) if index not in dims])
        return from_block(local, t.mesh, kept, t.spec.sums)

    return result if keepdim else each_of(drop, result)


def _candidates(fn: Callable[[Tensor], Any], x: ShardTensor, dims: Sequence[int], count: int = 1) -> Any:
    """The `count` rows along `dims` that `fn` makes of each block, gathered. A block gives no more than it has."""
    own, local = dims_of(x), local_of(x)
    for dim in dims:
        local = lengthened(local, dim, 1)
    held = [Dim(d.axes, tuple(min(n, count) for n in d.sizes)) if i in dims else d for i, d in enumerate(own)]

    def gather(rows: Tensor) -> ShardTensor:
        for dim in dims:
            rows = rows.narrow(dim, 0, held[dim].size(x.mesh))
        return relaid(
            from_block(rows, x.mesh, held), [whole_dim(d.extent) if i in dims else d for i, d in enumerate(held)]
        )

    return each_of(gather, fn(local))


def _twice(fn: Callable[[Tensor], Tensor], x: ShardTensor, dims: Sequence[int]) -> Any:
    """A reduction that keeps `dims`, and of which the blocks' results can be reduced again."""
    return locally(fn, _candidates(fn, settled(x), dims) if is_split(x, dims) else x, dims)


@rule("prod any all")
def repeatable(func: Func, x: ShardTensor, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    def reduce(local: Tensor) -> Tensor:
        for each in dims or [0]:
            local = func(local, each, True, **kwargs)
        return local

    dims = listed_dims(dim, x.shape)
    return dropping(_twice(reduce, x, dims), dims, keepdim)


@rule("amax amin")
def extreme(func: Func, x: ShardTensor, dim: Any = None, keepdim: bool = False) -> Any:
    dims = listed_dims(dim, x.shape)
    if not (is_split(x, dims) and x.requires_grad and torch.is_grad_enabled()):
        return dropping(_twice(lambda local: func(local, dims, True), x, dims), dims, keepdim)
    x = settled(x)
    best = extreme(func, x.detach(), dims, True)
    ties = (x == best) | x.isnan()  # they share the gradient equally, whichever blocks they are in
    mean = settled(untyped_torch.where(ties, x, 0).sum(dims, True) / ties.sum(dims, True))
    local = autograd_proxy(local_of(relaid(best, dims_of(mean))), local_of(mean))
    return dropping(from_block(local, x.mesh, dims_of(mean)), dims, keepdim)


def _picking(fn: Callable[[Tensor], Any], x: ShardTensor, dim: int, count: int = 1) -> Any:
    """The `(values, indices)` that `fn` picks along `dim`: from each block, and then from those."""
    if not x.ndim or not is_split(x, [dim]):
        return locally(fn, x, [dim])
    x = settled(x)
    start = dims_of(x)[dim].own(x.mesh)[0]

    def of_block(local: Tensor) -> Any:
        values, indices = fn(local)
        return values, indices + start

    def of_all(values: Tensor, indices: Tensor) -> Any:
        picked = fn(values)
        return type(picked)([picked[0], indices.gather(dim, picked[1])])

    labels = labels_without(x, [dim])
    return map_blocks(of_all, labels, *((each, labels) for each in _candidates(of_block, x, [dim], count)))


@rule("max min")
def best(func: Func, x: ShardTensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    is_max = func.__name__ == "max"
    if other is not None or isinstance(dim, ShardTensor):
        return (untyped_torch.maximum if is_max else untyped_torch.minimum)(x, dim if other is None else other)
    if dim is None:
        return x.amax() if is_max else x.amin()
    dim = named_dim(dim, x)
    return dropping(_picking(lambda local: func(local, dim, True), x, dim), [dim], keepdim)


@rule("argmax argmin")
def place_of_best(func: Func, x: ShardTensor, dim: int | None = None, keepdim: bool = False) -> Any:
    x, pick = x.detach(), torch.max if func.__name__ == "argmax" else torch.min
    if dim is not None or not x.ndim:
        return best(pick, x, dim or 0, keepdim)[1]
    # The best of each row, then of those, and so on; then back down, to the first of the best.
    levels, place = [], torch.zeros((), dtype=torch.int64, device=x.device)
    values = x
    while values.ndim:
        values, indices = best(pick, values, -1)
        levels.append(indices)
    path: list[int] = []
    for indices, extent in zip(reversed(levels), x.shape):
        path.append(indices[tuple(path)].item())
        place = place * extent + path[-1]
    shape = [1] * x.ndim * keepdim
    return from_block(place.reshape(shape), x.mesh, list(map(whole_dim, shape)))


@rule("topk")
def topk(func: Func, x: ShardTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    dim = named_dim(dim, x)
    if not 0 <= k <= (x.shape or (1,))[dim]:
        raise ShardIndexError(f"k={k} is out of range for dim {dim} of shape {tuple(x.shape)}")
    return _picking(lambda local: func(local, min(k, (local.shape or (1,))[dim]), dim, largest, sorted), x, dim, k)


@rule("logsumexp")
def logsumexp(func: Func, x: ShardTensor, dim: Any, keepdim: bool = False) -> Any:
    dims = listed_dims(dim, x.shape)
    if not is_split(x, dims):
        return dropping(locally(lambda local: func(local, dims or 0, True), x, dims), dims, keepdim)
    wide = settled(widened(x))
    top = wide.detach().amax(dims, True).nan_to_num(0, 0, 0)
    result = (wide - top).exp().sum(dims, True).log() + top
    return dropping(result.to(x.dtype) if x.is_floating_point() else result, dims, keepdim)


@rule("nansum nanmean")
def without_nan(func: Func, x: ShardTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = settled(x if dtype is None else x.to(dtype))
    is_nan = x.isnan()
    total = widened(x.masked_fill(is_nan, 0)).sum(dim, keepdim)
    result = total if func.__name__ == "nansum" else total / (~is_nan).sum(dim, keepdim)
    return result.to(x.dtype) if x.dtype in WIDER else result


@rule("count_nonzero")
def count_nonzero(func: Func, x: ShardTensor, dim: Any = None) -> Any:
    return (x != 0).sum(dim)


@rule("linalg.vector_norm")
def vector_norm(
    func: Func, x: ShardTensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dims = listed_dims(dim, x.shape)
    x = x if dtype is None else x.to(dtype)
    if ord in (math.inf, -math.inf):
        return (untyped_torch.amax if ord > 0 else untyped_torch.amin)(x.abs(), dims, keepdim)
    narrow = local_of(x).new_empty(0).abs().dtype
    if ord == 0:
        return x.abs().sign().sum(dims, keepdim)
    result = _twice(lambda local: func(local, ord, dims or None, True), widened(x) if is_split(x, dims) else x, dims)
    return dropping(result.to(narrow), dims, keepdim)


@rule("norm linalg.norm")
def norm(func: Func, x: ShardTensor, p: Any = None, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    p = kwargs.pop("ord", p)
    if p == "nuc" or (func is torch.linalg.norm and p not in (None, "fro") and len(listed_dims(dim, x.shape)) != 1):
        unsupported(f"the matrix norm {p!r}")
    return torch.linalg.vector_norm(x, 2 if p in (None, "fro") else p, dim, keepdim, **kwargs)


@rule("var std var_mean std_mean")
def spread(
    func: Func, x: ShardTensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Any:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    dims, name = listed_dims(dim, x.shape), func.__name__
    correction = int(unbiased is None or unbiased) if correction is None else correction
    if not is_split(x, dims):
        result = locally(lambda local: func(local, dims or None, correction=correction, keepdim=True), x, dims)
        return dropping(result, dims, keepdim)
    wide, count = settled(widened(x)), max(math.prod(x.shape[each] for each in dims) - correction, 0)
    mean = settled(wide.mean(dims, True))
    if name.startswith("std"):  # as a norm, whose gradient at 0 is 0
        result = torch.linalg.vector_norm(wide - mean, 2, dims, True) / math.sqrt(count)
    else:
        result = (abs(wide - mean) if x.is_complex() else wide - mean).square().sum(dims, True) / count
    result = result.to(local_of(x).new_empty(0).abs().dtype)
    return dropping((result, mean.to(x.dtype)) if name.endswith("mean") else result, dims, keepdim)


@rule("equal allclose")
def agree(func: Func, x: ShardTensor, other: ShardTensor, *args: Any, **kwargs: Any) -> bool:
    if func.__name__ == "equal":
        return x.shape == other.shape and bool((x == other).all())
    return bool(x.isclose(other, *args, **kwargs).all())


@rule("cosine_similarity")
def cosine(func: Func, x1: ShardTensor, x2: ShardTensor, dim: int = 1, eps: float = 1e-8) -> Any:
    x1, x2 = untyped_torch.broadcast_tensors(x1, x2)
    a, b = (x / torch.linalg.vector_norm(x, 2, dim, True).clamp_min(eps) for x in (x1, x2))
    return (a * b).sum(dim)
