"""Rules that follow the values of indices, so that tokens keep their ids on the way to their experts and back.

An element that is read or written through an index also takes that index's id.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy
import torch
from torch import Tensor

from .labels import Ids, Labels, compact
from .rules import Named, Rule, rule_for


class _Index(NamedTuple):
    """For each indexed dim of a tensor, an array. All broadcast to one shape, and their `ids` do too."""

    arrays: dict[int, Any]
    ids: Ids

    def key(self, ndim: int) -> tuple[Any, ...]:
        return tuple(self.arrays.get(dim, slice(None)) for dim in range(ndim))

    def places(self, ndim: int) -> list[int | None]:
        """For each dim of `x[key]`, the dim of `x` that it is, or None."""
        first, last = min(self.arrays), max(self.arrays)
        others: list[int | None] = [dim for dim in range(ndim) if dim not in self.arrays]
        start = first if last - first < len(self.arrays) else 0
        return [*others[:start], *[None] * max(each.ndim for each in self.arrays.values()), *others[start:]]

    def label(self, ndim: int) -> Ids:
        """The ids, to broadcast to `x[key]`."""
        places = self.places(ndim)
        after = places[::-1].index(None) if None in places else 0
        return self.ids.reshape(self.ids.shape + (1,) * after)


def ids_of(labels: Labels, x: Any) -> Ids:
    """The label of `x`, or zeros."""
    ids = labels[x]
    return numpy.zeros((1,) * getattr(x, "ndim", 0), numpy.int32) if ids is None else ids


def _at_true(labels: Labels, mask: Tensor) -> tuple[tuple[Any, ...], Ids]:
    """The places where `mask` is not zero, and its ids there."""
    places = numpy.nonzero((mask != 0).cpu().numpy())
    return places, numpy.broadcast_to(ids_of(labels, mask), mask.shape)[places]


def _index_of(labels: Labels, name: str, x: Tensor, named: Named) -> _Index:
    """Any of torch's ways to index, as NumPy's."""
    dim = named.get("dim", 0) % max(x.ndim, 1)
    if name.startswith(("gather", "scatter")):
        grid = numpy.indices(named["index"].shape, sparse=True)
        return _Index({**dict(enumerate(grid)), dim: named["index"].cpu().numpy()}, ids_of(labels, named["index"]))
    if "mask" in named:
        indices = [named["mask"].expand(torch.broadcast_shapes(x.shape, named["mask"].shape))]
    elif "index" in named:
        indices = [*[None] * dim, named["index"].view(-1)]
    else:
        indices = [named["indices"]] if name == "embedding" else named["indices"]
    arrays: list[Any] = []
    found = []
    for index in indices:
        if index is None:
            arrays.append(None)
        else:
            is_mask = index.dtype in (torch.bool, torch.uint8)
            places, ids = _at_true(labels, index) if is_mask else ([index.cpu().numpy()], ids_of(labels, index))
            arrays += places
            found.append(ids)
    return _Index({dim: each for dim, each in enumerate(arrays) if each is not None}, labels.join(*found))


def _read(labels: Labels, op: Any, named: Named, outs: Sequence[Tensor]) -> None:
    x = next(iter(named.values()))
    index, ids = _index_of(labels, op.__name__.partition(".")[0], x, named), labels[x]
    if ids is not None:
        shape = [x.shape[dim] if dim in index.arrays else count for dim, count in enumerate(ids.shape)]
        ids = numpy.broadcast_to(ids, shape)[index.key(x.ndim)]
    labels[outs[0]] = compact(labels.join(ids, index.label(x.ndim)))


def _write(labels: Labels, op: Any, named: Named, outs: Sequence[Tensor]) -> None:
    name, x = op.__name__.partition(".")[0].rstrip("_"), named["self"]
    index, old = _index_of(labels, name, x, named), ids_of(labels, x)
    values = named.get("values", named.get("source", named.get("src")))
    ids = labels[values]
    if ids is not None and name == "masked_scatter":
        ids = numpy.broadcast_to(ids, named["source"].shape).ravel()[: index.ids.size]
    elif ids is not None and name.startswith("scatter"):
        ids = ids[tuple(map(slice, named["index"].shape))]
    places = index.places(x.ndim)
    moved = labels.join(ids, index.label(x.ndim), numpy.zeros((1,) * len(places), numpy.int32))
    assert moved is not None
    varying = {*index.arrays, *(dim for dim, count in zip(places, moved.shape) if count > 1)}
    top = numpy.zeros([x.shape[dim] if dim in varying else count for dim, count in enumerate(old.shape)], numpy.int32)
    key = index.key(x.ndim)
    low, old = top + numpy.iinfo(numpy.int32).max, top + old
    numpy.maximum.at(top, key, moved)
    numpy.minimum.at(low, key, numpy.where(moved > 0, moved, low.flat[0]))
    if not (named.get("accumulate") or "reduce" in named or name.endswith("_add")):
        old[key] = 0
    labels[outs[0]] = compact(labels.join(old, top, numpy.minimum(low, top)))


def _nonzero(labels: Labels, _: Any, named: Named, outs: Sequence[Tensor]) -> None:
    labels[outs[0]] = compact(_at_true(labels, named["self"])[1][:, None])


def _sort(labels: Labels, op: Any, named: Named, outs: Sequence[Tensor]) -> None:
    """Sorting integers groups the elements. Sorting floats ranks them against each other."""
    x = named["self"]
    if x.is_floating_point() or not x.ndim:
        return rule_for(op)(labels, op, named, outs)
    ids = numpy.broadcast_to(ids_of(labels, x), x.shape)
    labels[outs[0]] = labels[outs[1]] = compact(numpy.take_along_axis(ids, outs[1].cpu().numpy(), named.get("dim", -1)))


_NAMES: dict[Rule, str] = {
    _read: "index _unsafe_index index_select gather embedding masked_select",
    _write: "index_put _index_put_impl index_add index_copy index_reduce index_fill masked_scatter scatter scatter_add "
    "scatter_reduce",
    _nonzero: "nonzero",
    _sort: "sort",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
