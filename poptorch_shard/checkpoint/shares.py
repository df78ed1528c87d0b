"""What a replica holds of a dense tensor. Saving and loading know of layouts only through `share_of`."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import torch
from torch import Tensor

from ..collectives.cuts import Box, Shape
from ..collectives.errors import ShardTypeError, ShardValueError
from ..layout.parameter_spec import ParameterSpec, held_positions
from ..layout.spec import boxes_at
from .container import whole
from .reader import Reader


class Share(NamedTuple):
    """A replica's share of a dense tensor. Two replicas' boxes are equal or do not overlap."""

    shape: Shape  # dense
    dtype: torch.dtype
    parts: list[tuple[Box, Tensor]]  # a box of the dense tensor, and the view of local memory that holds it
    padding: list[Tensor]  # views of local memory that hold zeros

    def fill(self, file: Reader, key: str) -> Iterator[int]:
        """Read the share from the dense tensor `key`, in place. Yields the bytes of each piece."""
        for view in self.padding:
            view.zero_()
        for box, view in self.parts:
            yield from file.read_into(view, key, box)


def share_of(name: str, local: Tensor, spec: ParameterSpec | None) -> Share:
    """The share that `local` holds: a parameter, a buffer or a tensor laid out like one. Whole without a `spec`."""
    if torch.nn.parameter.is_lazy(local):
        raise ShardValueError(f"{name} is lazy and holds no values yet; call the model once first")
    if local.is_meta:
        raise ShardValueError(f"{name} is on the meta device and holds no values; call model.to_empty(device=...)")
    if local.layout is not torch.strided or local.is_quantized or hasattr(local, "to_local"):
        raise ShardTypeError(f"{name} is a sparse, quantized or distributed tensor; a checkpoint holds only plain ones")
    local = local.detach()
    if spec is None:
        return Share(tuple(local.shape), local.dtype, [(whole(local.shape), local)], [])
    share, split = Share(tuple(spec.shape), local.dtype, [], []), spec.split
    for member, stored in zip(held_positions(spec.mesh), local if spec.stacked else [local]):
        shard = stored.T if spec.transposed else stored
        expected = tuple(split.sizes[member] if dim == split.dim else n for dim, n in enumerate(spec.shape))
        if shard.shape != expected:
            raise ShardValueError(
                f"the shard {name} has been resized from {expected} to {tuple(shard.shape)}, so its layout is lost; "
                "resize the model before ps.parallelize"
            )
        slots = shard.split([max(sizes) if split.padded else sizes[member] for sizes in split.sections], split.dim)
        for box, slot, sizes in zip(boxes_at(spec, (member,)), slots, split.sections):
            view, rest = slot.split([sizes[member], slot.shape[split.dim] - sizes[member]], split.dim)
            share.parts.append((box, view))
            share.padding.extend([rest] if split.padded else [])
    return share
