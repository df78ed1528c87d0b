"""Ids beside the elements of tensors, and which of them must lie on one replica.

A label is an array of ids that broadcasts to its tensor, with a size of 1 along each dim where they do not vary.
The id 0 is no id. Labels are kept by the tensor's memory, so a view has its base's, and needs no rule.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, Optional, Sequence

import numpy
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from ..compat.torch import memory_of

Ids = Any  # an array of int32
Label = Optional[Ids]


class _Place(NamedTuple):
    """Where a tensor lies in its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    itemsize: int

    @classmethod
    def of(cls, x: Tensor) -> _Place:
        return cls(tuple(x.shape), x.stride(), int(x.storage_offset()), x.element_size())

    def within(self, flat: Ids) -> Ids:
        return as_strided(flat[self.offset :], self.shape, [stride * flat.itemsize for stride in self.strides])


def compact(ids: Ids) -> Ids:
    """A copy with a size of 1 along each dim where the ids are all the same."""
    for dim in range(ids.ndim):
        first = ids[(slice(None),) * dim + (slice(1),)]
        if ids.shape[dim] > 1 and (not ids.strides[dim] or (ids == first).all()):
            ids = first
    return ids.copy()


class Labels:
    """The labels of one run.

    Attributes:
        on_join: is told of pairs of ids that have just been joined.
    """

    def __init__(self, count: int) -> None:
        self._parents = numpy.arange(count, dtype=numpy.int32)
        self._held: dict[object, tuple[_Place, Ids]] = {}
        self.on_join: Callable[[Ids, Ids], None] = lambda *_: None

    def __getitem__(self, x: object) -> Label:
        if not isinstance(x, Tensor) or not x.numel() or (held := self._held.get(memory_of(x))) is None:
            return None
        ids = held[1] if held[0] == _Place.of(x) else compact(self._of_view(x, *held))
        return ids if ids.any() else None

    def __setitem__(self, x: Tensor, ids: Label) -> None:
        if ids is None or not x.numel():
            return
        key, place = memory_of(x), _Place.of(x)
        ids = ids.reshape((1,) * (x.ndim - ids.ndim) + ids.shape)
        if key in self._held and self._held[key][0] != place:
            flat = self._all_of(x)
            place.within(flat)[...] = ids
            place, ids = _Place(flat.shape, (1,), 0, place.itemsize), flat
        self._held[key] = place, ids

    def _of_view(self, x: Tensor, base: _Place, ids: Ids) -> Ids:
        """Where the memory has runs of equal ids, as that of logits has, it works with one id for each run."""
        view, size = _Place.of(x), x.untyped_storage().nbytes() // base.itemsize
        if view.itemsize == base.itemsize and math.prod(base.shape) == size and all(base.strides):
            run = min((stride for stride, count in zip(base.strides, ids.shape) if count > 1), default=size)
            runs = numpy.broadcast_to(ids, [n if stride >= run else 1 for n, stride in zip(base.shape, base.strides)])
            flat = runs.transpose(numpy.argsort(base.strides)[::-1]).ravel()
            for step in sorted({math.gcd(run, stride) for stride in (0, *view.strides)}, reverse=True):
                dims = list(zip(view.shape, view.strides))
                if view.offset % step + sum((n - 1) * stride for n, stride in dims if stride % step) < step:
                    shape = tuple(1 if stride % step else n for n, stride in dims)
                    strides = tuple(stride // step for stride in view.strides)
                    return _Place(shape, strides, view.offset // step, 0).within(flat.repeat(run // step))
        return view.within(self._all_of(x))

    def _all_of(self, x: Tensor) -> Ids:
        """An id for each element of the memory of `x`, in its dtype."""
        (place, ids), size = self._held[memory_of(x)], x.element_size()
        flat = numpy.zeros(x.untyped_storage().nbytes() // place.itemsize, numpy.int32)
        place.within(flat)[...] = ids
        if size > place.itemsize:  # as from `view_as_complex`
            return self.mix(flat.reshape(-1, size // place.itemsize), [1]).ravel()
        return flat if size == place.itemsize else flat.repeat(place.itemsize // size)

    def forget_tensors(self) -> None:
        """Between runs. The joins stay."""
        self._held.clear()

    def roots(self, ids: Ids) -> Ids:
        """For each id, the lowest that it is joined with."""
        while not numpy.array_equal(parents := self._parents[ids], roots := self._parents[parents]):
            self._parents[ids] = roots
        return parents

    def join(self, *labels: Label) -> Label:
        """Join the ids that meet when these are broadcast. Returns the label of such a result."""
        joined, *others = [ids for ids in labels if ids is not None] or [None]
        for ids in others:
            a, b = numpy.broadcast_arrays(joined, ids)
            meet = (a != b) & (a > 0) & (b > 0)
            self._unite(a[meet], b[meet])
            joined = numpy.asarray(numpy.maximum(a, b))
        return joined

    def mix(self, ids: Label, dims: Sequence[int]) -> Any:
        """Join the ids along `dims`, which the result keeps with a size of 1."""
        if ids is None or not ids.ndim:
            return ids
        self.join(ids, mixed := ids.max(tuple(dims), keepdims=True))
        return mixed

    def _unite(self, first: Ids, second: Ids) -> None:
        a, b = first, second
        while (apart := (a := self.roots(a)) != (b := self.roots(b))).any():
            a, b = a[apart], b[apart]
            numpy.minimum.at(self._parents, numpy.maximum(a, b), numpy.minimum(a, b))
        if len(first):
            self.on_join(first, second)
