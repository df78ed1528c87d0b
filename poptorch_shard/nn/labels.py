"""The label that says which part of a dense tensor a state dict's value is, and the tensor that carries one.

A label is JSON text in an attribute of the tensor. In a file the tensor is a plain one with that attribute, which
`torch.load(weights_only=True)` restores without this package. In memory it is a `Labelled`, whose copies keep the
label, and which tells torch.distributed.checkpoint where its boxes lie.
"""

from __future__ import annotations

import copy
import json
import math
from multiprocessing.reduction import ForkingPickler
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from ..collectives import compat
from ..collectives.cuts import Shape, with_extent
from ..collectives.errors import ShardValueError
from ..layout.sections import Sections

ATTRIBUTE = "poptorch_shard"
USE_SAVE = "use ps.save and ps.load, which work at any replica count"


class Label(NamedTuple):
    """A `ParameterSpec` without its mesh, and whose shard this is. Users' files hold these fields, so they stay."""

    shape: Shape  # of the dense tensor
    dim: int
    sections: tuple[tuple[int, ...], ...]
    transposed: bool
    position: int | None  # None for all members' shards, stacked
    elementwise: bool = True  # false for what only belongs to that shard: FSDP's part of it, or a statistic

    @classmethod
    def parse(cls, text: str) -> Label:
        """The label that `text()` gave."""
        label = cls(**json.loads(text))
        return label._replace(shape=tuple(label.shape), sections=tuple(map(tuple, label.sections)))

    def text(self) -> str:
        """The label as JSON."""
        return json.dumps(self._asdict())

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

    @property
    def looks_dense(self) -> bool:
        """Whether the shard has the dense shape but not the dense values: it is all of a square weight, transposed."""
        return self.transposed and self.local_shape == self.shape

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
            if piece.numel() or not math.prod(self.shape)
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
    """The value's label, unless it has none or has since been reshaped in place."""
    text = getattr(compat.block_of(value), ATTRIBUTE, None)
    label = None if text is None else Label.parse(text)
    return label if label is not None and (not label.elementwise or label.local_shape == value.shape) else None


def labelled(value: Tensor, label: Label) -> Tensor:
    """An alias of `value` with a label. In a DTensor, its block has the label."""
    alias = value.detach()
    block = compat.block_of(alias)
    _mark(block, (label if block is alias else label._replace(elementwise=False)).text())
    return alias


def unlabelled(value: Tensor) -> Tensor:
    """A plain alias of `value`, or `value` itself if it has no label."""
    if not hasattr(compat.block_of(value), ATTRIBUTE):
        return value
    with compat.without_torch_function():
        return value.detach().requires_grad_(value.requires_grad)


def _mark(x: Tensor, text: str) -> Tensor:
    if type(x) in (Tensor, Labelled):  # another library's subclass needs its class
        x.__class__ = Labelled
        setattr(x, ATTRIBUTE, text)
    return x


_METHODS = ("clone", "detach", "contiguous", "to", "cpu", "cuda", "pin_memory", "half", "bfloat16", "float", "double")
_COPIES = (*(getattr(Tensor, name) for name in _METHODS), torch.clone, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class Labelled(Tensor):
    """A shard in a state dict. Copies and casts of it are `Labelled`; all other results are plain tensors."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Other subclasses, and the operators that a compiled graph calls, expect plain tensors.
        if not {cls, Tensor}.issuperset(types) or hasattr(func, "overloadpacket"):
            args, kwargs = compat.as_plain(cls, (args, kwargs))
            return func(*args, **kwargs or {})
        with compat.without_torch_function():
            purpose = compat.purpose_of(func)
            source = next((x for x in args[::-1] if isinstance(x, cls)), None) if purpose else None
            label = None if source is None else label_of(source)
            if label is not None and purpose == "plan as if replicated":
                raise ShardValueError(
                    f"torch.distributed.checkpoint would take the shard of {label} for a replicated tensor. It needs "
                    f"torch 2.5 or later with its default planners, and this is {torch.__version__}; {USE_SAVE}"
                )
            if label is not None and purpose == "load" and label.looks_dense:  # a sharded layer takes labels off
                raise ShardValueError("this shard is stored transposed; for a dense model use ps.full_state_dict")
            if label is not None and purpose == "compare with the saved size" and label.elementwise:
                return torch.Size(label.shape)
            result = func(*args, **kwargs or {})
        if purpose == "stage":
            return _mark(result, getattr(source, ATTRIBUTE))
        if args and isinstance(args[0], cls) and func in _COPIES:
            return _mark(result, getattr(args[0], ATTRIBUTE))
        return result

    def __setattr__(self, name: str, value: object) -> None:
        if name == compat.BECOMES_PARAMETER:  # nn.Parameter(value) then gives a plain parameter, as for any tensor
            vars(self).clear()
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = unlabelled(self)
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _mark(copy.deepcopy(unlabelled(self), memo), getattr(self, ATTRIBUTE))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(unlabelled(self))

    # The protocol of torch.distributed.checkpoint, from torch 2.5.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(corner, box.shape) for corner, box in self._boxes().items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties, shape = TensorProperties.create_from_tensor(self), torch.Size(self._label(fqn).shape)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        boxes = self._boxes()
        if not compat.writes_one_box_per_key():
            return boxes[index.offset]
        if len(boxes) > 1:
            raise ShardValueError(f"this writer would keep one of the {len(boxes)} parts of {index.fqn}; {USE_SAVE}")
        return boxes[index.offset].contiguous()

    def _boxes(self) -> dict[torch.Size, Tensor]:
        return self._label("a tensor").boxes(unlabelled(self))

    def _label(self, name: str) -> Label:
        label = label_of(self)
        if label is None or not label.elementwise:
            raise ShardValueError(
                f"torch.distributed.checkpoint cannot place {name} in a dense tensor: it is a shard that fully_shard "
                "has split again, or optimizer state that is not elementwise. Save each replica's own state dict "
                "with torch.save"
            )
        return label


# `async_save` may hand its copy to another process.
ForkingPickler.register(Labelled, lambda x: (_mark, (unlabelled(x), getattr(x, ATTRIBUTE))))
