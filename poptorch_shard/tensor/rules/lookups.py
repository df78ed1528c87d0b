"""Rows that a tensor of indices or a mask picks. Each replica asks their owners for those that it needs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...collectives.cuts import check_dim, with_extent
from ...collectives.errors import ShardIndexError, ShardTypeError, ShardValueError
from ...collectives.functions import apply
from ...collectives.windows import shift
from ...layout.mesh import Mesh, coordinates, exchange_over
from ...layout.spec import block_index
from ..blockwise import aligned, cat, labels_without, map_blocks
from ..dims import Dim, axes_of, dims_of, from_block, local_of, relaid, settled, split_by, working_block
from ..dispatch import Func, rule, unsupported, untyped_torch
from ..halos import holders_along
from ..shard_tensor import ShardTensor


def from_front(index: ShardTensor, extent: int, negative: bool) -> Any:
    """`index` as int64 from 0. All members raise if any entry is out of range."""
    if index.dtype not in (torch.int32, torch.int64):
        raise ShardTypeError(f"indices must be int64 or int32, got {index.dtype}; cast them with .long()")
    index = settled(index).long()
    local = local_of(index)
    wrong = local[(local < -extent * negative) | (local >= extent)][:1].tolist()
    for found in exchange_over(index.mesh, wrong):
        if found:
            raise ShardIndexError(f"index {found[0]} is out of range for a dim of size {extent}")
    return index % extent if negative and extent else index


def rows_at(x: ShardTensor, dim: int, index: ShardTensor, negative: bool = True) -> ShardTensor:
    """`x` with the dims of `index` in place of `dim`, and the rows that it names."""
    index, x = from_front(index, x.shape[dim], negative), settled(x, grouped=[dim])
    mesh, dims = x.mesh, dims_of(x)
    # The axes that split the rows share out the indices, and those that split `x`'s other dims need them all.
    longest = max(range(index.ndim), key=index.shape.__getitem__, default=None)
    homes = [getattr(placement, "dim", None) for placement in index.placements]
    for axis in axes_of(dims):
        homes[axis] = None if axis not in dims[dim].axes else longest if homes[axis] is None else homes[axis]
    wanted = split_by(index, homes)
    numbers, block = local_of(relaid(index, wanted)), working_block(x, axes_of([*dims, *wanted]), dims)
    if dims[dim].axes:
        rows = _ask_owners(block, mesh, dim, dims[dim], numbers.flatten())
    else:
        rows = block.index_select(dim, numbers.flatten())
    local = rows.reshape(*rows.shape[:dim], *numbers.shape, *rows.shape[dim + 1 :])
    return from_block(local, mesh, [*dims[:dim], *wanted, *dims[dim + 1 :]])


def _ask_owners(block: Tensor, mesh: Mesh, index: int, dim: Dim, numbers: Tensor) -> Tensor:
    """Rows `numbers` of the whole. In turn k, each member asks the one k after it, so only those rows travel."""
    group, blocks = holders_along(mesh, dim)
    stops = torch.tensor([stop for _, stop in dim.spans], device=numbers.device)
    owners, order = torch.bucketize(numbers.contiguous(), stops, right=True).sort(stable=True)
    counts = owners.bincount(minlength=len(blocks)).tolist()
    asking, everyones = numbers[order].split(counts), group.exchange(counts)
    members, rows = range(group.size), {}
    for turn in members:
        asked = blocks[(group.rank + turn) % group.size]
        sizes = tuple(everyones[member][blocks[(member + turn) % group.size]] for member in members)
        theirs = apply(shift(0, sizes, turn, True), asking[asked], group) if turn else asking[asked]
        found = block.index_select(index, theirs - dim.own(mesh)[0])
        back = tuple(sizes[(member - turn) % group.size] for member in members)
        rows[asked] = apply(shift(index, back, -turn, True), found, group) if turn else found
    return cat([rows[each] for each in sorted(rows)], index).index_select(index, order.argsort())


def check_mask(x: ShardTensor, dim: int, mask: ShardTensor) -> None:
    """Raise unless `mask` has the shape of the dims from `dim`."""
    if x.shape[dim : dim + mask.ndim] != mask.shape:
        raise ShardIndexError(f"a mask of shape {tuple(mask.shape)} does not fit shape {tuple(x.shape)} at dim {dim}")


def where_true(x: ShardTensor, dim: int, mask: ShardTensor) -> ShardTensor:
    """`x[..., mask]` at `dim`. Each block keeps its own rows, so the replicas tell each other how many."""
    check_mask(x, dim, mask)
    x, mesh = x.flatten(dim, dim + mask.ndim - 1), x.mesh
    (block, own), found = aligned((x, range(x.ndim)), (mask.flatten(), [dim]))
    local, dims = block.index_select(dim, own.nonzero()[:, 0]), [found[label] for label in range(x.ndim)]
    told = zip(coordinates(mesh), exchange_over(mesh, local.shape[dim]))
    sizes = {block_index(mesh, dims[dim].axes, at): size for at, size in told}
    dims[dim] = Dim(dims[dim].axes, tuple(sizes[place] for place in sorted(sizes)))
    return from_block(local, mesh, dims)


@rule("masked_select")
def masked_select(func: Func, x: ShardTensor, mask: ShardTensor) -> ShardTensor:
    x, mask = untyped_torch.broadcast_tensors(x, mask)
    return where_true(x.flatten(), 0, mask.flatten())


@rule("index_select")
def index_select(func: Func, x: ShardTensor, dim: int, index: ShardTensor) -> ShardTensor:
    if index.ndim > 1:
        raise ShardIndexError(f"index_select needs a vector of indices, got shape {tuple(index.shape)}")
    return rows_at(x, check_dim(dim, x.shape), index.flatten(), negative=False)


@rule("gather")
def gather(func: Func, x: ShardTensor, dim: int, index: ShardTensor) -> Any:
    dim = check_dim(dim, x.shape)
    if index.ndim != x.ndim:
        raise ShardValueError(f"gather needs indices with the dims of shape {tuple(x.shape)}, got {tuple(index.shape)}")
    if x.ndim == 1:
        return rows_at(x, 0, index, negative=False)
    x = x[tuple(slice(None if each == dim else extent) for each, extent in enumerate(index.shape))]
    labels, index = labels_without(x, [dim]), from_front(index, x.shape[dim], False)
    return map_blocks(lambda *local: local[0].gather(dim, local[1]), range(x.ndim), (x, labels), (index, range(x.ndim)))


@rule("nonzero")
def nonzero(func: Func, x: ShardTensor, *, as_tuple: bool = False) -> Any:
    mask = settled((x.detach() != 0).flatten())
    (dim,), mesh = dims_of(mask), x.mesh
    flat = where_true(from_block(torch.arange(*dim.own(mesh), device=x.device), mesh, [dim]), 0, mask)
    places = [flat // max(math.prod(x.shape[d + 1 :]), 1) % max(n, 1) for d, n in enumerate(x.shape)]
    return tuple(places) if as_tuple else untyped_torch.stack(places, 1)


@rule("scatter_add index_add", in_place=True)
def add_at(func: Func, x: ShardTensor, dim: int, index: ShardTensor, src: Any = None, **options: Any) -> Any:
    """Each replica adds its own rows of `src` to zeros that are whole along `dim`. Those are the terms of a Partial."""
    dim, src = check_dim(dim, x.shape), options.pop("source", src)
    is_scatter = func.__name__ == "scatter_add"
    expected = with_extent(x.shape, dim, (index.shape[dim:] if is_scatter else index.shape or (1,))[0])
    if src.shape != expected or index.shape != (expected if is_scatter else expected[dim : dim + 1]):
        unsupported(f"{func.__name__} of shapes {[tuple(each.shape) for each in (x, index, src)]}")

    def terms(own: Tensor, rows: Tensor) -> Any:
        return func(rows.new_zeros(with_extent(rows.shape, dim, x.shape[dim])), dim, own, rows, **options)

    operands = (from_front(index, x.shape[dim], False), range(x.ndim) if is_scatter else [dim]), (src, range(x.ndim))
    return x + map_blocks(terms, labels_without(x, [dim]), *operands)


@rule("F.embedding")
def embedding(func: Func, x: ShardTensor, weight: ShardTensor, padding_idx: int | None = None, **options: Any) -> Any:
    for name in ("max_norm", "scale_grad_by_freq", "sparse"):
        if options.get(name):
            unsupported(f"an embedding with {name}")
    rows: Any = rows_at(weight, 0, x, negative=False) if x.ndim else rows_at(weight, 0, x[None], negative=False)[0]
    if padding_idx is None or not rows.requires_grad:
        return rows
    return untyped_torch.where((x == padding_idx % len(weight))[..., None], rows.detach(), rows)
