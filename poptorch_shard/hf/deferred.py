"""Tensors whose values are fetched a box at a time, so that transformers' conversions can run on them.

    stack([w[0], w[1]]).transpose(1, 2)     box [1:2, 4:8, :]   reads   w[1][:, 4:8]

Joining, cutting and reordering dims only move the box. Any other operation reads its operands whole.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterator, Sequence

import numpy
import torch
from torch import Tensor

from ..checkpoint.format.container import box_of, overlap, volume, within
from ..collectives.compat import version_of
from ..collectives.cuts import Box, extents, slices
from ..collectives.errors import ShardValueError
from ..compat.torch import map_nested

Fetch = Callable[[Tensor, Box], Iterator[int]]  # copies a box into a tensor, and yields the bytes of each piece


class Deferred(Tensor):
    """A meta tensor that knows where its values are."""

    meta: Tensor
    fetch: Fetch
    memo: dict[object, Any]  # the last result that was computed whole, shared by all tensors of one load or save

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        operands: list[Deferred] = _all_in(call, Deferred)
        with torch.inference_mode(False):
            metas = {id(x): torch.empty_like(x.meta) for x in operands}
            result = _apply(func, call, metas)
        if any(map(version_of, metas.values())):
            raise ShardValueError(f"its conversion calls {func.__name__}, which works in place; convert the files once")
        outs, token = _all_in(result, Tensor), object()

        def defer(out: Tensor) -> Deferred:
            index = next(index for index, each in enumerate(outs) if each is out)
            fetch = _join(func, out, *call) or _window(operands[0], metas[id(operands[0])], out)
            return deferred(
                out.shape, out.dtype, fetch or partial(_computed, token, func, call, index), operands[0].memo
            )

        return map_nested(lambda out: defer(out) if isinstance(out, Tensor) else out, result) if outs else result


def deferred(shape: Sequence[int], dtype: torch.dtype, fetch: Fetch, memo: dict[object, Any]) -> Deferred:
    """The tensor whose boxes `fetch` gives."""
    meta = torch.empty(tuple(shape), dtype=dtype, device="meta")
    x = meta.as_subclass(Deferred)
    x.meta, x.fetch, x.memo = meta, fetch, memo
    return x


def values_in(x: Deferred, box: Box) -> Tensor:
    """A box of `x`, in new memory on the CPU."""
    out = torch.empty(extents(box), dtype=x.meta.dtype, device="cpu")
    sum(x.fetch(out, box))
    return out


def _all_in(nested: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    map_nested(lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None, nested)
    return found


def _apply(func: Any, call: Any, replacements: dict[int, Tensor]) -> Any:
    args, kwargs = map_nested(lambda leaf: replacements.get(id(leaf), leaf), call)
    return func(*args, **kwargs)


def _join(func: Any, joined: Tensor, args: Any, kwargs: Any) -> Fetch | None:
    if func not in (torch.cat, torch.stack):
        return None
    named = {"dim": 0, **dict(zip(("tensors", "dim"), args)), **kwargs}
    parts, dim = list(named["tensors"]), named["dim"] % joined.ndim
    if len(named) > 2 or not all(isinstance(x, Deferred) and x.meta.dtype == joined.dtype for x in parts):
        return None
    parts = [x.unsqueeze(dim) if func is torch.stack else x for x in parts if x.meta.numel()]

    def fetch(out: Tensor, box: Box) -> Iterator[int]:
        stop = 0
        for x in parts:
            start, stop = stop, stop + x.meta.shape[dim]
            place = tuple((start, stop) if d == dim else span for d, span in enumerate(box_of(joined.shape)))
            if volume(common := overlap(box, place)):
                yield from x.fetch(out[within(common, box)], tuple((s.start, s.stop) for s in within(common, place)))

    return fetch


def _window(x: Deferred, meta: Tensor, view: Tensor) -> Fetch | None:
    """If `view` is a box of `meta` with its dims in any order, which its strides tell."""
    if view.untyped_storage() is not meta.untyped_storage() or view.dtype != meta.dtype or not view.numel():
        return None
    corner = [int(index) for index in numpy.unravel_index(int(view.storage_offset()), tuple(meta.shape))]
    unused = {meta.stride(dim): dim for dim, extent in enumerate(meta.shape) if extent > 1}
    along: dict[int, int] = {}  # for a dim of `x`, the view's
    for own, extent in enumerate(view.shape):
        if extent > 1:
            dim = unused.pop(view.stride(own), None)
            if dim is None or corner[dim] + extent > meta.shape[dim]:
                return None
            along[dim] = own

    def fetch(out: Tensor, box: Box) -> Iterator[int]:
        if volume(box):
            spans = [box[along[dim]] if dim in along else (0, 1) for dim in range(meta.ndim)]
            strides = [out.stride(along[dim]) if dim in along else 0 for dim in range(meta.ndim)]
            inner = tuple((first + start, first + stop) for first, (start, stop) in zip(corner, spans))
            yield from x.fetch(out.as_strided(extents(inner), strides), inner)

    return fetch


def _computed(token: object, func: Any, call: Any, index: int, out: Tensor, box: Box) -> Iterator[int]:
    operands: list[Deferred] = _all_in(call, Deferred)
    memo = operands[0].memo
    if token not in memo:
        memo.clear()
        values = {id(x): torch.empty_like(x.meta, device="cpu") for x in operands}
        for x in operands:
            yield from x.fetch(values[id(x)], box_of(x.meta.shape))
        memo.clear()
        memo[token] = _all_in(_apply(func, call, values), Tensor)
    out.copy_(memo[token][index][slices(box)])
    yield 0
