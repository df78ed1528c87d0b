"""How a shard is written to a file: as a plain tensor, with a label that says which part of the dense tensor it is.

A label is JSON text in an attribute, which `torch.load(weights_only=True)` restores without this package.
"""

from __future__ import annotations

import json
from typing import NamedTuple

import torch
from torch import Tensor

from ..collectives.cuts import Shape, with_extent
from ..collectives.runtime import is_replicas_thread
from ..compat.torch import dtensor_block
from ..layout.mesh import is_running, line_from_plain, line_to_plain
from ..layout.parameter_spec import ParameterSpec
from ..layout.sections import Sections
from .holding import Holding

ATTRIBUTE = "poptorch_shard"
WAYS_TO_SAVE = "each must write a file of its own, or all call ps.save(model, path) for one file"


class Label(NamedTuple):
    """A `Holding` without its mesh. Users' files hold these fields, so they stay."""

    shape: Shape  # of the dense tensor
    dim: int
    sections: tuple[tuple[int, ...], ...]
    transposed: bool
    position: int | None  # None for all members' shards, stacked
    elementwise: bool = True  # false for what only belongs to that shard: FSDP's part of it, or a statistic
    part: str | None = None  # which part FSDP has given to this replica, if that is known

    @classmethod
    def of(cls, holding: Holding) -> Label:
        """That of a shard."""
        spec = holding.spec
        return cls(tuple(spec.shape), spec.split.dim, spec.split.sections, spec.transposed, holding.position)

    @classmethod
    def parse(cls, text: str) -> Label:
        """The label that `text()` gave."""
        label = cls(**json.loads(text))
        return label._replace(shape=tuple(label.shape), sections=tuple(map(tuple, label.sections)))

    def text(self) -> str:
        """The label as JSON."""
        return json.dumps({name: value for name, value in self._asdict().items() if name != "part" or value})

    @property
    def split(self) -> Sections:
        """The placement."""
        return Sections(self.dim, self.sections, one_shape=self.position is None)

    @property
    def local_shape(self) -> Shape:
        """The shard's shape, as it is stored."""
        sizes = self.split.sizes
        shape = with_extent(self.shape, self.dim, sizes[self.position or 0])[:: -1 if self.transposed else 1]
        return (len(sizes), *shape) if self.position is None else shape

    @property
    def is_whole(self) -> bool:
        """Whether the value has all of the dense tensor's elements."""
        everything = self.position is None or self.split.sizes[self.position] == self.shape[self.dim]
        return self.elementwise and everything

    def same_shard(self, other: Label) -> bool:
        """Whether the two are stored alike, as a Conv1D's shard and a Linear's may be."""
        first, second = (
            (each.local_shape, 1 - each.dim if each.transposed else each.dim, each.sections, each.position)
            for each in (self, other)
        )
        return first == second

    def boxes(self, value: Tensor) -> dict[torch.Size, Tensor]:
        """Views of `value` that are boxes of the dense tensor, by their first corner."""
        shards = enumerate(value) if self.position is None else [(self.position, value)]
        return {
            torch.Size(with_extent([0] * len(self.shape), self.dim, start)): piece
            for position, shard in shards
            for start, piece in self.split.pieces(shard.T if self.transposed else shard, position)
            if piece.numel() or 0 in self.shape
        }

    def to_dense(self, value: Tensor) -> Tensor:
        """The dense tensor, if the value `is_whole`."""
        boxes = self.boxes(value)
        return torch.cat([boxes[corner] for corner in sorted(boxes)], self.dim)

    def __str__(self) -> str:
        whose = "all positions" if self.position is None else f"position {self.position}"
        sizes = " + ".join(map(str, self.sections))
        return f"{whose} of {len(self.sections[0])} (dim {self.dim} of {self.shape}, split in {sizes})"


def label_of(value: Tensor) -> Label | None:
    """The label of a tensor from a file, unless it has none or has since been reshaped in place."""
    text = getattr(dtensor_block(value), ATTRIBUTE, None)
    label = None if text is None else Label.parse(text)
    return label if label is not None and (not label.elementwise or label.local_shape == value.shape) else None


def with_label(local: Tensor, holding: Holding, part: str | None = None) -> Tensor:
    """An alias of the shard, or of FSDP's `part` of it, with its label."""
    label = Label.of(holding)._replace(elementwise=part is None, part=part)
    setattr(alias := local.detach(), ATTRIBUTE, label.text())
    return alias


def meet_to_save(holding: Holding, local: Tensor) -> None:
    """Raise unless the other replicas write their shards too. Else the weights would be lost when the job ends."""
    if not holding.is_whole and is_replicas_thread() and is_running(holding.spec.mesh):
        holding.meet("torch.save", local, WAYS_TO_SAVE)


def to_text(holding: Holding) -> str:
    """All of a holding, for the pickle of a whole model."""
    return json.dumps([Label.of(holding).text(), line_to_plain(holding.spec.mesh), holding.name])


def from_text(text: str) -> Holding:
    """The inverse of `to_text`."""
    text, line, name = json.loads(text)
    shape, dim, sections, transposed, position, *_ = Label.parse(text)
    return Holding(ParameterSpec(line_from_plain(line), shape, dim, sections, transposed), position, name)
