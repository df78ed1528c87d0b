"""How one dim of a layer is shared out: in sections, unevenly, and on the IPU padded."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Sequence

import torch
from torch import Tensor

from ..collectives import pairs, replica_index
from ..collectives.backends.transfer import Cut, with_extent
from ..collectives.errors import ShardValueError, check_count
from ..collectives.group import Group
from ..sharded.chunks import Range
from ..tensor.mesh import Mesh


@dataclass(frozen=True)
class Shares:
    """For each section of a dense dim, each replica's size. A replica holds its pieces side by side.

    If `padded`, each piece is filled up with zeros to the largest of its section, so all have one shape.
    """

    sections: tuple[tuple[int, ...], ...]
    padded: bool = False

    @classmethod
    def over(cls, mesh: Mesh, *sections: tuple[int, ...]) -> Shares:
        """The shares with these sizes, padded if `mesh` needs that."""
        return cls(sections, mesh.device_type == "ipu" and any(len(set(sizes)) > 1 for sizes in sections))

    @classmethod
    def in_units(
        cls, mesh: Mesh, features: int, unit: int | Sequence[int], sections: Sequence[int] | None = None
    ) -> Shares:
        """Whole units of each section, as evenly as possible, the larger shares first."""
        widths = [features] if sections is None else [check_count("each of sections", w) for w in sections]
        units = list(unit) if isinstance(unit, Sequence) else [unit] * len(widths)
        if sum(widths) != features or len(units) != len(widths):
            raise ShardValueError(
                f"sections={sections} must add up to the {features} features, and unit={unit} must be one int "
                "or one for each section"
            )
        members, sizes = mesh.size(), []
        for width, step in zip(widths, units):
            count, rest = divmod(width, check_count("unit", step))
            if rest:
                raise ShardValueError(f"{width} features are no whole number of units of {step}; correct unit=")
            sizes.append(tuple((count + members - 1 - rank) // members * step for rank in range(members)))
        return cls.over(mesh, *sizes)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Each replica's local extent, padding included."""
        sections = [[max(sizes)] * len(sizes) for sizes in self.sections] if self.padded else self.sections
        return tuple(map(sum, zip(*sections)))

    def spans(self, rank: int) -> list[Range]:
        """Where in the dense dim the pieces of position `rank` lie."""
        starts = [sum(map(sum, self.sections[:i])) for i in range(len(self.sections))]
        return [(start + sum(sizes[:rank]), sizes[rank]) for start, sizes in zip(starts, self.sections)]

    def assemble(self, pieces: Sequence[Tensor], dim: int) -> Tensor:
        """A replica's local tensor, from the values of its `spans`."""
        joined = []
        for piece, sizes in zip(pieces, self.sections):
            missing = max(sizes) - piece.shape[dim] if self.padded else 0
            joined += [piece, piece.new_zeros(with_extent(piece.shape, dim, missing))] if missing else [piece]
        return torch.cat(joined, dim)

    def local(self, dense: Tensor, dim: int, rank: int) -> Tensor:
        """A copy of what position `rank` holds of `dense`."""
        return self.assemble([dense.narrow(dim, *span) for span in self.spans(rank)], dim)

    def dense(self, joined: Tensor, dim: int) -> Tensor:
        """The dense tensor, from all replicas' local ones joined along `dim`."""
        if len(self.sections) == 1 and not self.padded:
            return joined
        offsets, spans = [sum(self.sizes[:rank]) for rank in range(len(self.sizes))], []
        for sizes in self.sections:
            spans += [(offset, size) for offset, size in zip(offsets, sizes) if size]
            offsets = [offset + (max(sizes) if self.padded else size) for offset, size in zip(offsets, sizes)]
        return torch.cat([joined.narrow(dim, *span) for span in spans], dim)

    def gather(self, local: Tensor, dim: int, group: Group) -> Tensor:
        """The dense tensor, replicated and differentiable."""
        return self.dense(pairs.apply("unshard", local, group, (Cut(dim, self.sizes),)), dim)

    def slice(self, dense: Tensor, dim: int, group: Group) -> Tensor:
        """This replica's share of a replicated tensor, differentiably."""
        if len(self.sections) > 1 or self.padded:
            dense = torch.cat([self.local(dense, dim, rank) for rank in range(group.size)], dim)
        return pairs.apply("slice", dense, group, (Cut(dim, self.sizes),))

    def mask(self, x: Tensor, live: Tensor, group: Group, fill: float = 0.0) -> Tensor:
        """`x` with `fill` in the padding of its last dim, which so gets no gradient either."""
        if not self.padded:
            return x
        real = [torch.arange(max(s), device=x.device) < own_value(s, live, group) for s in self.sections]
        return torch.where(torch.cat(real), x, torch.full((), fill, dtype=x.dtype, device=x.device))


def own_value(values: Sequence[int], live: Tensor, group: Group) -> int | Tensor:
    """`values[rank]`. On the IPU that is a tensor, which must be tied to a `live` one."""
    if not group._planned:
        return values[group.rank]
    table = torch.tensor(values, dtype=torch.int32, device=live.device)
    mine = torch.arange(len(values), dtype=torch.int32, device=live.device) == replica_index(live, group)
    return (table * mine.to(torch.int32)).sum()
