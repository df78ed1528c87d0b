"""Bringing dense tensors to the first replica, a piece at a time.

It leads, and the others answer until it has done. For a piece that it does not hold itself:

    the first asks         [name, shape, dtype, box]
    all answer             the boxes that they hold of it
    each box's first holder sends its bytes
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Mapping

import numpy
import torch
from torch import Tensor

from ..collectives.cuts import Box, Cut, dtype_name, extents, itemsize
from ..collectives.errors import ShardValueError
from ..collectives.functions import apply
from ..collectives.pairs import Collective
from .format.container import overlap, volume, within
from .format.writer import Entry
from .participants import Participants
from .shares import Share

_DONE = "done"


def collect(participants: Participants, shares: Mapping[str, Share], write: Callable[[list[Entry]], None]) -> None:
    """Call `write` on the first member, with entries that fetch their pieces. It may call `tell()` meanwhile."""
    if participants.position == 0:
        write([Entry(name, s.shape, s.dtype, partial(_fetch, participants, name, s)) for name, s in shares.items()])
        participants.tell(_DONE)
        return
    while (request := participants.tell()[0]) != _DONE:
        if request is not None:
            name, share = request[0], shares.get(request[0])
            if share is None or _describe(name, share) != request[:-1]:
                here = "none" if share is None else f"{dtype_name(share.dtype)} {list(share.shape)}"
                raise ShardValueError(
                    f"the first replica has {name} of {request[2]} {request[1]}, and this one {here}; "
                    "give all replicas the same model, optimizer and arguments"
                )
            _trade(participants, share, _as_box(request[-1]))


def _describe(name: str, share: Share) -> list[Any]:
    return [name, list(share.shape), dtype_name(share.dtype)]


def _as_box(spans: Any) -> Box:
    return tuple((start, stop) for start, stop in spans)


def _held(share: Share, piece: Box) -> dict[Box, Tensor]:
    """This replica's values inside `piece`, by their box."""
    found = [(overlap(box, piece), box, view) for box, view in share.parts]
    return {common: view[within(common, box)] for common, box, view in found if volume(common)}


def _fetch(participants: Participants, name: str, share: Share, piece: Box) -> Tensor:
    participants.advance(volume(piece) * itemsize(share.dtype))
    parts = _held(share, piece)
    if sum(map(volume, parts)) == volume(piece):
        participants.tell()
    else:
        participants.tell([*_describe(name, share), piece])
        parts.update(_trade(participants, share, piece))
    if piece in parts:
        return parts[piece]
    if sum(map(volume, parts)) != volume(piece):
        raise ShardValueError(f"the replicas' shards of {name} do not make up one tensor; shard it alike on all")
    out = torch.empty(extents(piece), dtype=share.dtype, device="cpu")
    for box, values in parts.items():
        out[within(box, piece)].copy_(values)
    return out


def _trade(participants: Participants, share: Share, piece: Box) -> dict[Box, Tensor]:
    """On the first member, the parts of `piece` that only others hold."""
    held = _held(share, piece)
    senders: dict[Box, int] = {}
    told = participants.tell(list(held))
    for position, boxes in enumerate(told):
        for box in boxes:
            senders.setdefault(_as_box(box), position)
    sent = [box for box, position in senders.items() if position]
    lengths = numpy.zeros(len(told), dtype=numpy.int64)
    for box in sent:
        lengths[senders[box]] += volume(box) * itemsize(share.dtype)
    data = torch.empty(int(lengths[participants.position]), dtype=torch.uint8, device="cpu")
    for box, view in _views(data, [box for box in sent if senders[box] == participants.position], share.dtype).items():
        view.copy_(held[box])
    data = _to_first(participants, data, lengths)
    return {} if participants.position else _views(data, sent, share.dtype)


def _views(data: Tensor, boxes: list[Box], dtype: torch.dtype) -> dict[Box, Tensor]:
    """The tensors that lie one after another in the bytes `data`."""
    flat = data.view(dtype).split(list(map(volume, boxes))) if boxes else ()
    return {box: values.view(extents(box)) for box, values in zip(boxes, flat)}


def _to_first(participants: Participants, data: Tensor, lengths: Any) -> Tensor:
    """On the first member, all members' bytes by position. They move along the last axis, then the one before."""
    if participants.mesh is None:
        return data
    lengths = lengths.reshape(participants.mesh.shape)
    for axis in reversed(range(participants.mesh.ndim)):
        sizes = tuple(lengths[participants.at[:axis]].tolist())
        if any(sizes[1:]):
            gathered = (sum(sizes), *[0] * len(sizes[1:]))
            data = apply(
                Collective("all_to_all", Cut(0, gathered), Cut(0, sizes)), data, participants.mesh.get_group(axis)
            )
        if participants.at[axis]:
            break
        lengths = lengths.sum(-1)
    return data
