"""The layout of a sharded tensor. Nothing here communicates."""

from __future__ import annotations

import hashlib
import math
from dataclasses import FrozenInstanceError
from functools import cached_property
from itertools import accumulate
from typing import Any, Callable, Iterable, NamedTuple, Sequence, TypeVar

import torch

from ..collectives.cuts import Box, Shape, check_dim, extents, slices
from ..collectives.errors import MAX_DIMS, ShardTypeError, ShardValueError, check_count, check_length
from .mesh import MAX_AXES, Axis, Coordinate, Mesh, as_mesh, axis_index, coordinates, is_outside, is_running
from .placements import Partial, Placement, Replicate, Shard, as_placement, chunk_sizes
from .sections import Sections

T = TypeVar("T")


class TensorMeta(NamedTuple):
    """The shape, stride and dtype of a whole tensor."""

    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype


def meta_of(shape: Iterable[int], dtype: torch.dtype) -> TensorMeta:
    """The meta of a C-contiguous tensor."""
    if not hasattr(shape, "__iter__"):
        raise ShardTypeError(f"a shape must be a tuple of sizes, got {shape!r}")
    size = torch.Size(
        [check_count("each size of a shape", extent, 0) for extent in check_length("a shape", shape, MAX_DIMS)]
    )
    return TensorMeta(size, tuple(math.prod(max(n, 1) for n in size[d + 1 :]) for d in range(len(size))), dtype)


def as_placements(placements: Any, mesh: Mesh) -> tuple[Placement, ...]:
    """One of our placements for each axis of `mesh`."""
    given = check_length("placements", placements, MAX_AXES) if hasattr(placements, "__iter__") else [placements]
    listed = tuple(map(as_placement, given))
    if len(listed) != mesh.ndim:
        raise ShardValueError(
            f"a mesh of shape {mesh.shape} needs {mesh.ndim} placement(s), one for each of its axes, got "
            f"{list(listed)}; use Replicate() for an axis that splits nothing"
        )
    return listed


class ShardSpec:
    """Where each block of a tensor lies: a mesh, a placement for each axis, and the whole tensor's meta.

    It is frozen and stores no rank. Negative dims are counted from the front, and sizes equal to the default
    become the default.

    >>> meta = ps.TensorMeta((5, 3), (3, 1), torch.float32)
    >>> spec = ps.ShardSpec(ps.Mesh([0, 1]), [ps.Shard(0)], meta)
    >>> print(spec, spec.local_slices(1))
    Spec(S(0) on (5, 3)) (slice(3, 5, None), slice(0, 3, None))
    """

    mesh: Mesh
    placements: tuple[Placement, ...]
    tensor_meta: TensorMeta | None
    _blocks: dict[int, tuple[int, ...]]  # by sharding axis, the sizes of all blocks of its dim so far
    _key: tuple[Any, ...]
    _relatives: dict[tuple[Placement, ...], ShardSpec]  # the same tensor under other placements

    def __init__(self, mesh: Mesh, placements: Sequence[Placement], tensor_meta: TensorMeta | None = None) -> None:
        mesh = as_mesh(mesh)
        listed, blocks = list(as_placements(placements, mesh)), {}
        if tensor_meta is not None:
            if not hasattr(tensor_meta, "shape") or not hasattr(tensor_meta, "dtype"):
                raise ShardTypeError(f"tensor_meta must be a TensorMeta(shape, stride, dtype), got {tensor_meta!r}")
            tensor_meta = meta_of(tensor_meta.shape, tensor_meta.dtype)
            so_far: list[tuple[int, ...]] = [(extent,) for extent in tensor_meta.shape]
            for axis, placement in enumerate(listed):
                if isinstance(placement, Sections):  # a layer has worked these out, and they are the only split
                    blocks[axis] = tuple(map(sum, zip(*placement.sections)))
                elif isinstance(placement, Shard):
                    dim = check_dim(placement.dim, tensor_meta.shape)
                    listed[axis], blocks[axis] = _subdivide(so_far[dim], dim, placement.sizes, mesh.shape[axis])
                    so_far[dim] = blocks[axis]
        else:
            for axis, placement in enumerate(listed):
                sizes = placement.sizes if isinstance(placement, Shard) else None
                if sizes is not None and (not sizes or len(sizes) % mesh.shape[axis]):
                    raise _wrong_count(sizes, mesh.shape[axis])
        self.__dict__.update(mesh=mesh, placements=tuple(listed), tensor_meta=tensor_meta, _blocks=blocks)
        self.__dict__.update(_key=(mesh, self.placements, tensor_meta), _relatives={})

    @classmethod
    def from_dim_map(
        cls, mesh: Mesh, dim_map: Sequence[int], sums: Sequence[int], tensor_meta: TensorMeta | None = None
    ) -> ShardSpec:
        """The spec in which axis `dim_map[d]` splits dim `d` (-1 for none) and the axes `sums` are Partial."""
        mesh = as_mesh(mesh)
        dim_map, sums = list(check_length("dim_map", dim_map, MAX_DIMS)), check_length("sums", sums, MAX_AXES)
        if tensor_meta is not None and len(dim_map) != len(check_length("a shape", tensor_meta.shape, MAX_DIMS)):
            raise ShardValueError(f"dim_map={dim_map} needs one entry for each dim of {tuple(tensor_meta.shape)}")
        placements: list[Placement] = [Replicate()] * mesh.ndim
        uses: list[tuple[int, Placement]] = [(axis, Shard(dim)) for dim, axis in enumerate(dim_map) if axis != -1]
        for axis, placement in uses + [(axis, Partial()) for axis in sums]:
            if not 0 <= axis < mesh.ndim:
                raise ShardValueError(f"{mesh} has no axis {axis}; use 0 to {mesh.ndim - 1}")
            if not placements[axis].is_replicate():
                raise ShardValueError(
                    f"mesh axis {axis} cannot be both {placements[axis]!r} and {placement!r}; "
                    f"use it once in dim_map={list(dim_map)} and sums={list(sums)}"
                )
            placements[axis] = placement
        return cls(mesh, placements, tensor_meta)

    def shallow_copy_with_tensor_meta(self, tensor_meta: TensorMeta | None) -> ShardSpec:
        """The same mesh and placements for another tensor."""
        return ShardSpec(self.mesh, self.placements, tensor_meta)

    @property
    def device_mesh(self) -> Mesh:
        """The mesh, under DTensor's name."""
        return self.mesh

    @cached_property
    def shape(self) -> torch.Size:
        """The whole tensor's shape."""
        return torch.Size(self._meta.shape)

    @property
    def stride(self) -> tuple[int, ...]:
        """The stride of the whole tensor, C-contiguous."""
        return tuple(self._meta.stride)

    @property
    def ndim(self) -> int:
        """The tensor's number of dims."""
        return len(self._meta.shape)

    @property
    def num_shards(self) -> int:
        """The number of different blocks."""
        return math.prod(n for n, placement in zip(self.mesh.shape, self.placements) if placement.is_shard())

    @property
    def num_shards_map(self) -> list[int]:
        """For each tensor dim, the number of blocks along it."""
        return [math.prod(self.mesh.shape[axis] for axis in axes_splitting(self, dim)) for dim in range(self.ndim)]

    @property
    def dim_map(self) -> list[int]:
        """For each tensor dim, the mesh axis that splits it, or -1."""
        axes = [axes_splitting(self, dim) or [-1] for dim in range(self.ndim)]
        for dim, splitting in enumerate(axes):
            if len(splitting) > 1:
                raise ShardValueError(f"mesh axes {splitting} all split dim {dim}; use placements, not dim_map")
        return [splitting[0] for splitting in axes]

    @property
    def sums(self) -> list[int]:
        """The mesh axes that are Partial."""
        return [axis for axis, placement in enumerate(self.placements) if placement.is_partial()]

    def is_replicated(self) -> bool:
        """Whether every member holds the whole tensor."""
        return all(placement.is_replicate() for placement in self.placements)

    def is_sharded(self) -> bool:
        """Whether any axis splits the tensor."""
        return any(placement.is_shard() for placement in self.placements)

    @property
    def local_shape(self) -> torch.Size:
        """The shape of this replica's block; `(0,)` outside the mesh."""
        return torch.Size((0,) if is_outside(self.mesh) else self._here(lambda at: shape_at(self, at)))

    def local_slices(self, rank: int | None = None) -> tuple[slice, ...]:
        """Where in the whole tensor this replica's block lies, or that of `rank`. Empty outside the mesh."""
        if rank is None and not is_outside(self.mesh):
            box = self._here(lambda at: box_at(self, at))
        elif rank is None or check_count("rank", rank, 0) not in self.mesh.ranks:
            box = ((0, 0),) * self.ndim
        else:
            box = box_at(self, coordinates(self.mesh)[self.mesh.ranks.index(rank)])
        return slices(box)

    def sharding_shapes(self, mesh_dim: Axis | None = None) -> Any:
        """The local shapes of the members in line with this replica along `mesh_dim`.

        Without `mesh_dim`, a dict of those for each axis that splits the tensor.
        """
        if mesh_dim is None:
            return {axis: self.sharding_shapes(axis) for axis, p in enumerate(self.placements) if p.is_shard()}
        axis = axis_index(self.mesh, mesh_dim)
        members = range(self.mesh.shape[axis])
        return self._here(lambda at: tuple(shape_at(self, (*at[:axis], i, *at[axis + 1 :])) for i in members), axis)

    def offsets(self, mesh_dim: Axis | None = None) -> Any:
        """Where this replica's block starts along the dim that `mesh_dim` splits; 0 if it splits none.

        Without `mesh_dim`, a tuple for all axes. The offsets of axes that split one dim add up.
        """
        if mesh_dim is None:
            return tuple(self.offsets(axis) for axis in range(self.mesh.ndim))
        axis, _ = axis_index(self.mesh, mesh_dim), self._meta
        placement = self.placements[axis]
        if not isinstance(placement, Shard):
            return 0
        axes, starts = [a for a in axes_splitting(self, placement.dim) if a <= axis], self._starts[axis]
        return self._here(lambda at: starts[(i := block_index(self.mesh, axes, at))] - starts[i - at[axis]])

    def stable_hash(self) -> str:
        """A digest that is equal for equal specs in any process."""
        meta = self.tensor_meta and (tuple(self.shape), str(self._meta.dtype))
        text = repr((self.mesh.ranks, self.mesh.shape, self.mesh.names, self.placements, meta))
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardSpec) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __setattr__(self, name: str, value: object = None) -> None:
        raise FrozenInstanceError(f"a ShardSpec is frozen; make a new one to change {name}")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardSpec, self._key

    def __str__(self) -> str:
        shape = "unknown shape" if self.tensor_meta is None else tuple(self.shape)
        return f"Spec({', '.join(map(str, self.placements))} on {shape})"

    def __repr__(self) -> str:
        return "ShardSpec({!r}, {!r}, {!r})".format(*self._key)

    @cached_property
    def _starts(self) -> dict[int, tuple[int, ...]]:
        """By sharding axis, where each of its `_blocks` starts, and where the last one ends."""
        return {axis: (0, *accumulate(blocks)) for axis, blocks in self._blocks.items()}

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    @property
    def _meta(self) -> TensorMeta:
        if self.tensor_meta is None:
            raise ShardValueError(f"{self} has no tensor_meta; add one with shallow_copy_with_tensor_meta")
        return self.tensor_meta

    def _here(self, value_at: Callable[[Coordinate], T], same_along: int | None = None) -> T:
        """The value for this replica; without a coordinate, the one that all members share."""
        at = self.mesh.get_coordinate() if is_running(self.mesh) else None
        if at is not None:
            return value_at(at)
        first, *others = (at for at in coordinates(self.mesh) if same_along is None or not at[same_along])
        value = value_at(first)
        if any(value_at(other) != value for other in others):
            raise ShardValueError(
                f"that differs between the members of {self}, and this code is none of them (it is outside "
                "the mesh, in a PopTorch trace, or no replicas are running); use local_slices(rank)"
            )
        return value


def with_placements(spec: ShardSpec, placements: Any) -> ShardSpec:
    """The same tensor under other placements. Made once, which also lets plans be found by identity."""
    key, known = as_placements(placements, spec.mesh), spec._relatives
    found = spec if key == spec.placements else known.get(key)
    if found is None:
        if len(known) >= 64:
            known.clear()
        found = known[key] = ShardSpec(spec.mesh, key, spec.tensor_meta)
    return found


def dtype_of(spec: ShardSpec) -> torch.dtype:
    """The dtype in the spec's meta."""
    return spec._meta.dtype


def axes_splitting(spec: ShardSpec, dim: int) -> list[int]:
    """The mesh axes that split `dim`, outermost first."""
    return [axis for axis, placement in enumerate(spec.placements) if placement.is_shard(dim)]


def block_sizes(spec: ShardSpec, dim: int) -> tuple[int, ...]:
    """The sizes of all the blocks along `dim`, in order."""
    axes = axes_splitting(spec, dim)
    return spec._blocks[axes[-1]] if axes else (spec.shape[dim],)


def block_index(mesh: Mesh, axes: Iterable[int], at: Coordinate) -> int:
    """Which of the blocks that `axes` make belongs to the member `at`."""
    index = 0
    for axis in axes:
        index = index * mesh.shape[axis] + at[axis]
    return index


def sizes_at(spec: ShardSpec, axis: int, at: Coordinate) -> tuple[int, ...]:
    """How `axis` splits the block that the earlier axes leave to the member `at`."""
    placement, members = spec.placements[axis], spec.mesh.shape[axis]
    assert isinstance(placement, Shard)
    parent = block_index(spec.mesh, (a for a in axes_splitting(spec, placement.dim) if a < axis), at)
    return spec._blocks[axis][parent * members : (parent + 1) * members]


def placement_at(spec: ShardSpec, axis: int, at: Coordinate) -> Placement:
    """What `axis` does to the block of the member `at`. A `Shard` has its sizes, and its dim from the end."""
    placement = spec.placements[axis]
    return Shard(placement.dim - spec.ndim, sizes_at(spec, axis, at)) if isinstance(placement, Shard) else placement


def box_at(spec: ShardSpec, at: Coordinate) -> Box:
    """Where the block of the member `at` lies, if no dim is fused."""
    spans = []
    for dim, extent in enumerate(spec.shape):
        axes = axes_splitting(spec, dim)
        starts, index = spec._starts[axes[-1]] if axes else (0, extent), block_index(spec.mesh, axes, at)
        spans.append((starts[index], starts[index + 1]))
    return tuple(spans)


def boxes_at(spec: ShardSpec, at: Coordinate) -> list[Box]:
    """The boxes of the whole tensor that the member `at` holds side by side: one for each fused section."""
    box = box_at(spec, at)
    for position, p in zip(at, spec.placements):
        if isinstance(p, Sections):
            return [(*box[: p.dim], (start, start + n), *box[p.dim + 1 :]) for start, n in p.spans(position)]
    return [box]


def shape_at(spec: ShardSpec, at: Coordinate) -> Shape:
    """The shape of the block of the member `at`."""
    return extents(box_at(spec, at))


def _wrong_count(sizes: tuple[int, ...] | None, members: int) -> ShardValueError:
    return ShardValueError(f"sizes={sizes} must have one entry for each of the axis's {members} replicas")


def _subdivide(
    parents: tuple[int, ...], dim: int, sizes: tuple[int, ...] | None, members: int
) -> tuple[Shard, tuple[int, ...]]:
    """Split each of a dim's blocks. Returns the placement in its shortest form, and the new blocks."""
    default = tuple(size for parent in parents for size in chunk_sizes(parent, members))
    blocks = default if sizes is None else sizes * len(parents) if len(sizes) == members else sizes
    if len(blocks) != len(default):
        raise _wrong_count(sizes, members)
    totals = tuple(sum(blocks[i : i + members]) for i in range(0, len(blocks), members))
    if totals != parents:
        raise ShardValueError(
            f"sizes={sizes} add up to {', '.join(map(str, totals))}, but what they split of dim {dim} has "
            f"size {', '.join(map(str, parents))}; correct them, or leave them out"
        )
    repeats = blocks == blocks[:members] * len(parents)
    return Shard(dim, None if blocks == default else blocks[:members] if repeats else blocks), blocks


def compute_sharding_shapes_from_chunking_global_shape(
    mesh: Mesh, placements: Sequence[Placement], global_shape: Sequence[int]
) -> dict[int, tuple[Shape, ...]]:
    """`ShardSpec.sharding_shapes()` for a tensor of `global_shape`.

    >>> ps.compute_sharding_shapes_from_chunking_global_shape(ps.Mesh([0, 1]), [ps.Shard(0)], (5, 3))
    {0: ((3, 3), (2, 3))}
    """
    spec = ShardSpec(mesh, placements, meta_of(global_shape, torch.float32))
    shapes: dict[int, tuple[Shape, ...]] = spec.sharding_shapes()
    return shapes
