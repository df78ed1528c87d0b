"""Indexing, assigning and splitting. A slice leaves each row where it is, and so moves nothing."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, Sequence

import torch

from ...collectives.cuts import check_dim
from ...collectives.errors import ShardIndexError, ShardValueError, check_int
from ..dims import Dim, dims_of, from_block, local_of, relaid, settled, whole_dim, with_dim
from ..dispatch import RULES, Func, RuleEntry, rule, unsupported, untyped_torch
from ..shard_tensor import ShardTensor, as_replicated
from .lookups import check_mask, from_front, rows_at, where_true
from .shapes import dry_run


def _sliced(x: ShardTensor, slices: Sequence[slice]) -> tuple[tuple[slice, ...], list[Dim]]:
    """What a slice of each dim of the whole takes of this replica's block, and the result's dims."""
    own, dims = [], []
    for dim, wanted in zip(dims_of(x), slices):
        rows = range(*wanted.indices(dim.extent))
        if rows.step < 0:
            raise ShardValueError(f"a slice's step must be positive, got {rows.step}; use flip")
        dims.append(dim.mapped(lambda edge, rows=rows: len(range(rows.start, edge, rows.step)), len(rows)))  # type: ignore[misc]
        mine, start = rows[slice(*dims[-1].own(x.mesh))], dim.own(x.mesh)[0]
        own.append(slice(mine[0] - start, mine[-1] + 1 - start, rows.step) if mine else slice(0, 0))
    return tuple(own), dims


def _slice(x: ShardTensor, slices: Sequence[slice]) -> ShardTensor:
    own, dims = _sliced(x, slices)
    local = local_of(x)
    for index, (rows, extent) in enumerate(zip(slices, x.shape)):
        if rows.indices(extent) != (0, extent, 1):
            local = local[(slice(None),) * index + (own[index],)]
    return from_block(local, x.mesh, dims, x.spec.sums)


def _parse(x: ShardTensor, index: Any) -> tuple[list[slice], list[Any]]:
    """A slice for each dim; and for each entry of `index`, None, a slice, an int, or a ShardTensor."""
    entries = [_as_tensor(each, x) for each in (index if isinstance(index, tuple) else (index,))]
    used = sum(map(_dims_used, entries))
    if used > x.ndim or sum(each is ... for each in entries) > 1:
        raise ShardIndexError(f"too many indices for shape {tuple(x.shape)}: {index!r:.80}")
    at = next((i for i, each in enumerate(entries) if each is ...), len(entries))
    entries[at : at + 1] = [slice(None)] * (x.ndim - used)
    slices: list[slice] = []
    for each in entries:
        if isinstance(each, int):
            extent = x.shape[len(slices)]
            if not -extent <= each < extent:
                raise ShardIndexError(f"index {each} is out of range for dim {len(slices)} of shape {tuple(x.shape)}")
            slices.append(slice(each % extent, each % extent + 1))
        else:
            slices += [each if isinstance(each, slice) else slice(None)] * _dims_used(each)
    return slices, entries


def _as_tensor(entry: Any, x: ShardTensor) -> Any:
    if isinstance(entry, (list, tuple, range)) or getattr(entry, "__array_interface__", {}).get("shape"):
        listed = torch.as_tensor(entry, dtype=None if len(entry) else torch.int64, device=x.device)
        entry = as_replicated(listed, x.mesh)
    if isinstance(entry, bool) or (isinstance(entry, ShardTensor) and entry.dtype is torch.bool and not entry.ndim):
        unsupported("a single bool as an index")
    if isinstance(entry, ShardTensor):
        return entry.to(x.device) if entry.ndim else check_int("an index", entry.item())
    return entry if entry is None or entry is ... or isinstance(entry, slice) else check_int("an index", entry)


def _dims_used(entry: Any) -> int:
    is_mask = isinstance(entry, ShardTensor) and entry.dtype is torch.bool
    return entry.ndim if is_mask else int(entry is not None and entry is not ...)


def _without_ints(x: ShardTensor, entries: list[Any]) -> ShardTensor:
    """A sliced tensor without the dims that ints took a row of, and with a dim for each None."""
    old, kept, new = iter(dims_of(x)), [], []
    for each in entries:
        taken = [next(old) for _ in range(_dims_used(each))]
        kept += [whole_dim(1)] if isinstance(each, int) else taken  # the row's owner gives it to the others
        new += [] if isinstance(each, int) else taken or [whole_dim(1)]
    local = local_of(relaid(x, kept, x.spec.sums))
    picks = [0 if isinstance(e, int) else None if e is None else slice(None) for e in _spread(entries)]
    return from_block(local[tuple(picks)], x.mesh, new, x.spec.sums)


def _spread(entries: list[Any]) -> list[Any]:
    return [part for e in entries for part in ([slice(None)] * _dims_used(e) if isinstance(e, ShardTensor) else [e])]


@rule("Tensor.__getitem__")
def getitem(func: Func, x: ShardTensor, index: Any) -> ShardTensor:
    slices, entries = _parse(x, index)
    result = _without_ints(_slice(x, slices), entries)
    left = [each for each in entries if not isinstance(each, int)]
    places = [place for place, each in enumerate(left) if isinstance(each, ShardTensor)]
    if not places:
        return x._view(result, x._stand_in()[tuple(entries)].stride())
    if len(places) == 1:
        (place,) = places
        return (where_true if left[place].dtype is torch.bool else rows_at)(result, place, left[place])
    if any(left[place].dtype is torch.bool for place in places):
        unsupported("a mask beside another tensor as an index")
    # Several index tensors are one index into their dims, flattened. If those lie apart, its dims come first.
    first = places[0] if places[-1] - places[0] < len(places) else 0
    flat: Any = 0
    for place in places:
        flat = flat * result.shape[place] + from_front(left[place], result.shape[place], negative=True)
    together = result.movedim(places, list(range(first, first + len(places))))
    return rows_at(together.flatten(first, first + len(places) - 1), first, flat)


@rule("Tensor.__setitem__", wraps_plain=False)
def setitem(func: Func, x: Any, index: Any, value: Any) -> None:
    if not isinstance(x, ShardTensor):
        unsupported("assigning into a plain tensor")
    x._update(_assigned, index, value)


def _assigned(func: Func, x: ShardTensor, index: Any, value: Any) -> Any:
    slices, entries = _parse(x, index)
    if not isinstance(value, ShardTensor):
        value = as_replicated(torch.as_tensor(value, dtype=x.dtype, device=x.device), x.mesh)
    tensors = [each for each in entries if isinstance(each, ShardTensor)]
    if tensors:
        is_whole = all(isinstance(each, slice) and each == slice(None) for each in entries if each is not tensors[0])
        if len(tensors) > 1 or tensors[0].dtype is not torch.bool or value.numel() != 1 or not is_whole:
            unsupported("assigning through a tensor of indices; only one value can be put where a mask is true")
        at = [each is tensors[0] for each in entries].index(True)
        check_mask(x, at, tensors[0])
        return untyped_torch.where(
            tensors[0][(..., *[None] * (len(entries) - at - 1))], value.reshape(()).to(x.dtype), x
        )
    x = settled(x)
    own, dims = _sliced(x, slices)
    extents = iter(dim.extent for dim in dims)
    shape = [1 if each is None else next(extents) for each in entries]
    shape = [extent for extent, each in zip(shape, entries) if not isinstance(each, int)]
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    local = local_of(x).clone()
    local[own] = local_of(relaid(value.expand(shape).reshape([dim.extent for dim in dims]), dims))
    return from_block(local, x.mesh, dims_of(x))


RULES[_assigned] = RuleEntry(_assigned, "Tensor.__setitem__", True, traces=False)


@rule("narrow")
def narrow(func: Func, x: ShardTensor, dim: int, start: int, length: int) -> Any:
    dry_run(func, x.shape, dim, start, length)
    start += x.size(dim) * (start < 0)
    return x[(slice(None),) * check_dim(dim, x.shape) + (slice(start, start + length),)]


@rule("select")
def select(func: Func, x: ShardTensor, dim: int, index: int) -> Any:
    return x[(slice(None),) * check_dim(dim, x.shape) + (index,)]


@rule("split split_with_sizes chunk tensor_split")
def split(func: Func, x: ShardTensor, sections: Any = None, dim: int = 0, **named: Any) -> Any:
    sections = next(iter(named.values()), sections)  # whose name differs between these
    dim, dims = check_dim(dim, x.shape), dims_of(x)
    pieces = dry_run(func, [x.shape[dim]], sections)
    sizes, starts = [len(piece) for piece in pieces], [piece.storage_offset() for piece in pieces]
    if func.__name__ == "tensor_split":  # whose pieces may overlap, and under autograd may change in place
        return tuple(x.narrow(dim, start, size) for start, size in zip(starts, sizes))
    cuts = [dims[dim].mapped(lambda edge, at=at: edge - at, n) for at, n in zip([0, *accumulate(sizes)], sizes)]  # type: ignore[misc]
    blocks = local_of(x).split_with_sizes([cut.size(x.mesh) for cut in cuts], dim)
    parts = (from_block(block, x.mesh, with_dim(dims, dim, cut), x.spec.sums) for block, cut in zip(blocks, cuts))
    return tuple(x._view(part, x._stand_in().stride()) for part in parts)


@rule("unbind")
def unbind(func: Func, x: ShardTensor, dim: int = 0) -> Any:
    dim = check_dim(dim, x.shape)
    source = settled(x, [dim], keep_sums=True)
    dims = [each for index, each in enumerate(dims_of(source)) if index != dim]
    strides = [stride for index, stride in enumerate(x._stand_in().stride()) if index != dim]
    return tuple(x._view(from_block(row, x.mesh, dims, x.spec.sums), strides) for row in local_of(source).unbind(dim))
