"""The spec of a parameter: how its dense form is split, and how a replica stores its shard."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from ..collectives.cuts import Box, Shape, slices, with_extent
from ..collectives.membership import resolve
from .mesh import Mesh, is_running
from .sections import Sections
from .spec import ShardSpec, boxes_at, meta_of


def holds_every_shard(mesh: Mesh) -> bool:
    """Whether this process holds all members' shards, stacked and of one shape, as PopTorch wants them."""
    return mesh.device_type == "ipu"


def held_positions(mesh: Mesh) -> Sequence[int]:
    """The members of a 1-D mesh whose shards this process holds."""
    return range(mesh.size()) if holds_every_shard(mesh) else [resolve(mesh).rank]


class ParameterSpec(ShardSpec):
    """A dense parameter of `shape`, split along `dim` over a 1-D mesh. A shard may be stored `transposed`."""

    split: Sections
    transposed: bool
    stacked: bool  # whether the parameter has a leading dim of replicas

    def __init__(
        self, mesh: Mesh, shape: Sequence[int], dim: int, sections: Sequence[tuple[int, ...]], transposed: bool = False
    ) -> None:
        stacked = holds_every_shard(mesh) and mesh.size() > 1
        split = Sections(dim, sections, one_shape=stacked)
        super().__init__(mesh, [split], meta_of(shape, torch.float32))  # the dtype is the parameter's, and may change
        self.__dict__.update(split=split, transposed=transposed, stacked=stacked, _key=(*self._key, transposed))

    def read(self, values_in: Callable[[Box], Tensor]) -> Tensor:
        """The parameter's value, given a function that reads a box of the dense tensor."""
        pieces = (list(map(values_in, boxes_at(self, (member,)))) for member in held_positions(self.mesh))
        shards = [self.stored(self.split.assemble(own, self.split.dim)) for own in pieces]
        return torch.stack(shards) if self.stacked else shards[0].contiguous()

    def shard(self, dense: Tensor) -> Tensor:
        """A copy of this replica's share of `dense`."""
        if dense.is_meta:  # with no replicas running, the first one's
            shape = self.stored_shape(self.mesh.rank if is_running(self.mesh) else 0)
            return torch.empty(shape, dtype=dense.dtype, device="meta")
        return self.read(lambda box: dense.detach()[slices(box)])

    def stored_shape(self, position: int) -> Shape:
        """That of a member's parameter, as it is stored."""
        shape = with_extent(self.shape, self.split.dim, self.split.sizes[position])
        return (self.mesh.size(),) * self.stacked + shape[:: -1 if self.transposed else 1]

    def join(self, local: Tensor) -> Tensor:
        """The dense form of a tensor that holds all shards."""
        shards = [self.stored(shard.detach()) for shard in (local if self.stacked else [local])]
        return self.split.to_dense(torch.cat(shards, self.split.dim), self.split.dim).contiguous()

    def stored(self, shard: Tensor) -> Tensor:
        """A shard with its dims in the stored order, or the reverse."""
        return shard.T if self.transposed else shard

    def __deepcopy__(self, memo: object) -> ParameterSpec:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ParameterSpec, (self.mesh, tuple(self.shape), self.split.dim, self.split.sections, self.transposed)

    def __str__(self) -> str:
        return f"Shard({self.split.dim}) in {' + '.join(map(str, self.split.sections))}{', padded' * self.split.padded}"
