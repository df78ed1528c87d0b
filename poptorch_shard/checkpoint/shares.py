"""What a replica holds of a dense tensor. Saving and loading know of layouts only through `share_of`."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from ..collectives.cuts import Box, Shape, with_extent
from ..collectives.errors import ShardTypeError, ShardValueError
from ..layout.parameter_spec import ParameterSpec, held_positions
from ..layout.spec import boxes_at
from ..parameters import fsdp
from ..parameters.holding import holding_of
from ..parameters.quantised import QUANTISE_ON_LOAD, QuantisedTensor, dequantised, is_quantised
from .format.container import overlap, within
from .format.reader import Reader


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


def share_of(name: str, local: Tensor, spec: ParameterSpec | None = None) -> Share:
    """The share that `local` holds: a parameter, a buffer or the like. The IPU's plain shards need a `spec`."""
    if torch.nn.parameter.is_lazy(local):
        raise ShardValueError(f"{name} is lazy and holds no values yet; call the model once first")
    if local.is_meta:
        raise ShardValueError(f"{name} is on the meta device and holds no values; call ps.load or ps.materialize first")
    if is_quantised(local) and not isinstance(local, QuantisedTensor):
        raise ShardTypeError(f"{name} is a {type(local).__name__}, which a checkpoint cannot hold; {QUANTISE_ON_LOAD}")
    if (holding := holding_of(local)) is not None:
        spec, local = holding.spec, fsdp.shard_in(local)
    shape, window, local = tuple(local.shape), fsdp.local_box(local), fsdp.local_part(local).detach()
    if local.layout is not torch.strided or local.is_quantized or hasattr(local, "to_local"):
        raise ShardTypeError(f"{name} is a sparse, quantized or distributed tensor; a checkpoint holds only plain ones")
    if spec is None:
        return Share(shape, local.dtype, [(window, local)], [])
    share, order = Share(tuple(spec.shape), local.dtype, [], []), -1 if spec.transposed else 1
    shape, window = shape[spec.stacked :][::order], window[spec.stacked :][::order]  # as the dense dims are
    for member, stored in zip(held_positions(spec.mesh), local if spec.stacked else [local]):
        if shape != (expected := with_extent(spec.shape, spec.split.dim, spec.split.sizes[member])):
            raise ShardValueError(
                f"the shard {name} has been resized from {expected} to {shape}, so its layout is lost; "
                "resize the model before ps.parallelize"
            )
        _add_shard(share, spec, member, spec.stored(stored), window)
    return share


def _add_shard(share: Share, spec: ParameterSpec, member: int, values: Tensor, window: Box) -> None:
    """Add a box for each section of one member's shard. `values` are the `window` of it that `fully_shard` has left."""
    split, dim, offset = spec.split, spec.split.dim, 0  # of the section in the shard
    for box, sizes in zip(boxes_at(spec, (member,)), split.sections):
        shift = box[dim][0] - offset
        held = overlap(_moved(box, dim, -shift), window)
        share.parts.append((_moved(held, dim, shift), values[within(held, window)]))
        offset += max(sizes) if split.padded else sizes[member]
        if split.padded:
            share.padding.append(values.narrow(dim, held[dim][1], offset - held[dim][1]))


def _moved(box: Box, dim: int, shift: int) -> Box:
    return tuple((start + shift, stop + shift) if d == dim else (start, stop) for d, (start, stop) in enumerate(box))


def dense_value(local: Any, spec: ParameterSpec | None = None) -> Tensor:
    """A dense copy, on the CPU, of a parameter or buffer. Collective."""
    if holding_of(local) is not None:
        return local.detach().full_tensor().cpu()  # type: ignore[no-any-return]
    value: Tensor = local.detach().full_tensor() if fsdp.is_fully_sharded(local) else dequantised(local.detach())
    if spec is not None:
        return spec.join(value).cpu()
    return value.to("cpu", copy=True, memory_format=torch.contiguous_format)
