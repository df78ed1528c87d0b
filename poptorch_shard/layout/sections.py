"""The placement of a fused dim, such as [Q | K | V], whose sections are each split by themselves.

With sections ((2, 1), (2, 1)), the dense dim  q0 q1 q2 k0 k1 k2  is held as

    position 0   q0 q1 k0 k1
    position 1   q2 k2            or, where all need one shape as on the IPU,   q2 0 k2 0
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor

from ..collectives.cuts import Cut, Range, with_extent
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.pairs import Collective
from .placements import Shard


@dataclass(frozen=True, init=False)
class Sections(Shard):
    """A `Shard` that gives each member's size in each section. If `padded`, zeros fill up the smaller pieces."""

    sizes: tuple[int, ...]  # each member's local extent, padding included
    sections: tuple[tuple[int, ...], ...] = ()
    padded: bool = False

    def __init__(self, dim: int, sections: Sequence[tuple[int, ...]], one_shape: bool = False) -> None:
        object.__setattr__(self, "sections", tuple(sections))
        object.__setattr__(self, "padded", one_shape and any(len(set(sizes)) > 1 for sizes in sections))
        super().__init__(dim, list(map(sum, zip(*map(self._slots, sections)))))

    def _slots(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return (max(sizes),) * len(sizes) if self.padded else sizes

    def spans(self, position: int) -> list[Range]:
        """Where in the dense dim a member's pieces lie."""
        starts = [sum(map(sum, self.sections[:i])) for i in range(len(self.sections))]
        return [(start + sum(sizes[:position]), sizes[position]) for start, sizes in zip(starts, self.sections)]

    def pieces(self, local: Tensor, position: int) -> list[tuple[int, Tensor]]:
        """Views of a member's local tensor without its padding, each with its start in the dense dim."""
        slots = local.split([self._slots(sizes)[position] for sizes in self.sections], self.dim)
        return [(start, slot.narrow(self.dim, 0, size)) for (start, size), slot in zip(self.spans(position), slots)]

    def assemble(self, pieces: Sequence[Tensor], dim: int) -> Tensor:
        """A member's local tensor, from the values of its `spans`."""
        joined = []
        for piece, sizes in zip(pieces, self.sections):
            missing = max(sizes) - piece.shape[dim] if self.padded else 0
            joined += [piece, piece.new_zeros(with_extent(piece.shape, dim, missing))] if missing else [piece]
        return torch.cat(joined, dim)

    def to_dense(self, joined: Tensor, dim: int) -> Tensor:
        """The dense tensor, from all members' local ones joined along `dim`."""
        if len(self.sections) == 1 and not self.padded:
            return joined
        offsets, spans = [sum(self.sizes[:position]) for position in range(len(self.sizes))], []
        for sizes in self.sections:
            spans += [(offset, size) for offset, size in zip(offsets, sizes) if size]
            offsets = [offset + slot for offset, slot in zip(offsets, self._slots(sizes))]
        return torch.cat([joined.narrow(dim, *span) for span in spans], dim)

    def gather(self, local: Tensor, dim: int, group: ActiveGroup) -> Tensor:
        """The dense tensor, replicated and differentiable."""
        return self.to_dense(apply(Collective("unshard", join=Cut(dim, self.sizes)), local, group), dim)

    def slice(self, dense: Tensor, dim: int, group: ActiveGroup) -> Tensor:
        """This replica's share of a replicated tensor, differentiably."""
        if len(self.sections) > 1 or self.padded:
            pieces = ([dense.narrow(dim, *span) for span in self.spans(member)] for member in range(group.size))
            dense = torch.cat([self.assemble(own, dim) for own in pieces], dim)
        return apply(Collective("slice", Cut(dim, self.sizes)), dense, group)

    def slice_constant(self, dense: Tensor, dim: int, anchor: Tensor, group: ActiveGroup) -> Tensor:
        """As `slice`, for a tensor that may depend on no input or weight. A trace would cut that once for all."""
        return self.slice(torch.where(group.index(anchor) >= 0, dense, dense) if group.is_traced else dense, dim, group)

    def mask(self, x: Tensor, anchor: Tensor, group: ActiveGroup, fill: float = 0.0) -> Tensor:
        """`x` with `fill` in the padding of its last dim, which so gets no gradient either."""
        if not self.padded:
            return x
        real = [torch.arange(max(s), device=x.device) < group.own_value(s, anchor) for s in self.sections]
        return torch.where(torch.cat(real), x, torch.full((), fill, dtype=x.dtype, device=x.device))
