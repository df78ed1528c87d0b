"""What the rules are made of: how each dim of a tensor is split, and ways to change that.

A (2, 7) tensor under [Replicate(), Shard(1)] on a 2 x 3 mesh has the dims

    Dim(axes=(), sizes=(2,))   Dim(axes=(1,), sizes=(3, 3, 1))

so a rule edits that list as it edits the local tensor, and `from_block` joins the two. Every member must make the same
autograd nodes, even for an empty block, or their backward passes would not meet.
"""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Callable, Collection, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from ..collectives.cuts import WIDER, Shape, check_dim
from ..layout.mesh import Mesh, everyone_in, refuse_outsider
from ..layout.placements import Partial, Placement, Replicate, Shard, chunk_sizes
from ..layout.spec import ShardSpec, axes_splitting, block_index, block_sizes, meta_of
from . import ops
from .redistribute import redistribute
from .shard_tensor import ShardTensor, fresh

Span = Sequence[int]  # a start and a stop


class Dim(NamedTuple):
    """The mesh axes that split a dim, outermost first, and the sizes of its blocks."""

    axes: tuple[int, ...]
    sizes: Shape

    @property
    def extent(self) -> int:
        return sum(self.sizes)

    @property
    def spans(self) -> list[Span]:
        return [(stop - size, stop) for size, stop in zip(self.sizes, accumulate(self.sizes))]

    def place(self, mesh: Mesh) -> int:
        """Which block is this replica's."""
        return block_index(mesh, self.axes, mesh.get_coordinate() or ()) if self.axes else 0

    def own(self, mesh: Mesh) -> Span:
        """Where this replica's block lies."""
        return self.spans[self.place(mesh)]

    def size(self, mesh: Mesh) -> int:
        """The size of this replica's block. A trace, which has no place, can ask if all are equal."""
        return self.sizes[self.place(mesh) if len(set(self.sizes)) > 1 else 0]

    def mapped(self, edge: Callable[[int], int], extent: int) -> Dim:
        """A dim of `extent` on the same axes, in which the edges between blocks lie at `edge` of these."""
        edges = [0, *(min(max(edge(stop), 0), extent) for _, stop in self.spans[:-1]), extent]
        return Dim(self.axes, tuple(stop - start for start, stop in zip(edges, edges[1:])))


def whole_dim(extent: int) -> Dim:
    """A dim that is not split."""
    return Dim((), (extent,))


def chunked(mesh: Mesh, axes: Iterable[int], extent: int) -> Dim:
    """A dim that `axes` split in the default sizes."""
    dim = whole_dim(extent)
    for axis in axes:
        dim = Dim((*dim.axes, axis), tuple(n for size in dim.sizes for n in chunk_sizes(size, mesh.shape[axis])))
    return dim


def dims_of(t: ShardTensor) -> list[Dim]:
    """How each dim of `t` is split."""
    spec = t.spec
    refuse_outsider(spec.mesh)
    return [Dim(tuple(axes_splitting(spec, dim)), block_sizes(spec, dim)) for dim in range(spec.ndim)]


def axes_of(dims: Iterable[Dim]) -> tuple[int, ...]:
    """The mesh axes that split any of `dims`."""
    return tuple(sorted(axis for dim in dims for axis in dim.axes))


def with_dim(dims: Sequence[Dim], index: int, dim: Dim) -> list[Dim]:
    """`dims` with another at `index`."""
    return [*dims[:index], dim, *dims[index + 1 :]]


def named_dim(dim: int, t: ShardTensor) -> int:
    """`dim` counted from the front. As in torch, a 0-d tensor counts as having one."""
    return check_dim(dim, t.shape or (1,))


def local_of(t: ShardTensor) -> Tensor:
    """As `to_local`, for code that keeps no alias."""
    return t._block.local


def spec_of(mesh: Mesh, dims: Sequence[Dim], dtype: torch.dtype, sums: Collection[int] = ()) -> ShardSpec:
    """The spec with `dims`, in which the axes `sums` are Partial."""
    placements: list[Placement] = [Partial() if axis in sums else Replicate() for axis in range(mesh.ndim)]
    for index, (axes, sizes) in enumerate(dims):
        for axis in reversed(axes):
            placements[axis], members = Shard(index, sizes), mesh.shape[axis]
            sizes = tuple(sum(sizes[i : i + members]) for i in range(0, len(sizes), members))
    return ShardSpec(mesh, placements, meta_of([dim.extent for dim in dims], dtype))


def from_block(local: Tensor, mesh: Mesh, dims: Sequence[Dim], sums: Collection[int] = ()) -> ShardTensor:
    """The ShardTensor of a new block."""
    return fresh(local, spec_of(mesh, dims, local.dtype, sums))


def relaid(t: ShardTensor, dims: Sequence[Dim], sums: Collection[int] = ()) -> ShardTensor:
    """`t` with other dims. It may share `t`'s memory, so it is no result yet."""
    spec = spec_of(t.mesh, dims, t.dtype, sums)
    return t if spec == t.spec else fresh(redistribute(local_of(t), t.spec, spec), spec)


def working_block(t: ShardTensor, axes: Collection[int], dims: Sequence[Dim] | None = None) -> Tensor:
    """The block of `t` under `dims`, or all of it, for work that differs along the mesh `axes`."""
    dims = list(map(whole_dim, t.shape)) if dims is None else dims
    return ops.enter(t._block, spec_of(t.mesh, dims, t.dtype), tuple(axes))


def has_group(mesh: Mesh, axes: Collection[int]) -> bool:
    """Whether the members that differ only along `axes` are one of the mesh's groups."""
    members = math.prod(mesh.shape[axis] for axis in axes)
    return len(axes) <= 1 or (members == mesh.size() and everyone_in(mesh) is not None)


def homes_of(t: ShardTensor, unsplit: Collection[int], grouped: Collection[int] = ()) -> list[int | None]:
    """For each mesh axis, the dim that it is to split. One that must leave its dim takes the longest blocks."""
    dims, mesh = dims_of(t), t.mesh
    splitting = {index: list(dim.axes) for index, dim in enumerate(dims) if index not in unsplit}
    homeless = list(axes_of(dims[index] for index in unsplit))
    for index in grouped:
        if not has_group(mesh, splitting[index]):
            homeless += splitting[index][1:]
            del splitting[index][1:]
    for axis in homeless:
        lengths = {
            index: dims[index].extent / math.prod(mesh.shape[a] for a in axes)
            for index, axes in splitting.items()
            if index not in grouped or has_group(mesh, [*axes, axis])
        }
        if max(lengths.values(), default=0) > 1:
            splitting[max(lengths, key=lengths.__getitem__)].append(axis)
    return [next((index for index, axes in splitting.items() if axis in axes), None) for axis in range(mesh.ndim)]


def split_by(t: ShardTensor, homes: Sequence[int | None]) -> list[Dim]:
    """The dims of `t` if each mesh axis splits its dim in `homes`. A dim that keeps its axes keeps its sizes."""
    wanted = [tuple(axis for axis, home in enumerate(homes) if home == index) for index in range(t.ndim)]
    return [dim if dim.axes == axes else chunked(t.mesh, axes, dim.extent) for dim, axes in zip(dims_of(t), wanted)]


def dims_without(t: ShardTensor, unsplit: Collection[int], grouped: Collection[int] = ()) -> list[Dim]:
    """The dims that `settled` gives."""
    return split_by(t, homes_of(t, unsplit, grouped))


def settled(
    t: ShardTensor, unsplit: Collection[int] = (), grouped: Collection[int] = (), keep_sums: bool = False
) -> ShardTensor:
    """`t` with the dims `unsplit` whole, and each of `grouped` spread over one group. Only linear work may `keep_sums`.

    Splits move to other dims, and are gathered only if there is none.
    """
    return relaid(t, dims_without(t, unsplit, grouped), t.spec.sums if keep_sums else ())


def is_split(x: ShardTensor, dims: Sequence[int]) -> bool:
    """Whether any of `dims` is split, and has anything to split."""
    own = dims_of(x)
    return any(own[dim].axes for dim in dims) and all(x.shape[dim] for dim in dims)


def widened(x: ShardTensor) -> ShardTensor:
    """`x` in a dtype in which it can be added up."""
    return x.to(WIDER.get(x.dtype, x.dtype))
