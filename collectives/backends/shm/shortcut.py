"""The shortest path for a small collective that has run before, where Python's own time is most of the cost.

It is one round of `ShmChannel`, with the same checks, written out in one function. A call that it cannot serve takes
the long way. Both follow the same protocol, so members need not choose alike.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch import Tensor

from ...compat import note_change
from ..transfer import Transfer
from .arena import SLOT_BYTES, Arena
from .barrier import post, try_wait
from .copies import MEMORY

if TYPE_CHECKING:
    from .channel import Route, ShmChannel

Shortcut = Callable[[Any, Tensor, Optional[Tensor]], Optional[Tensor]]


def make_shortcut(transfer: Transfer, route: Route, arena: Arena) -> Shortcut:
    """A function of the channel, the input and `out`, which gives None where it does not apply."""
    header, blank, rounds, _, read = route
    shape, dtype, strided, empty_like = blank.shape, blank.dtype, torch.strided, torch.empty_like
    in_bytes, out_bytes = (math.prod(s) * transfer.itemsize for s in (transfer.inputs[transfer.rank], shape))
    # A reduction puts all of its input in the slot, and torch reads the slots.
    writes, (own_target, own_source, own_length), reads = (
        rounds[0] if rounds else ([(0, arena.address(0, transfer.rank), in_bytes)], (0, 0, 0), [])
    )
    writing, reading = (
        [[(start, start + n, slice(at + shift, at + shift + n)) for start, at, n in each] for shift in (0, SLOT_BYTES)]
        for each in (writes, reads)
    )
    memory, peers = arena.memory, [peer for peer in range(transfer.members) if peer != transfer.rank]
    outbox = [arena.semaphore(transfer.rank, peer) for peer in peers]
    inbox = [(peer, arena.semaphore(peer, transfer.rank)) for peer in peers]
    headers = [[arena.header(buffer, peer) for peer in peers] for buffer in (0, 1)]

    def shortcut(channel: ShmChannel, x: Tensor, out: Tensor | None) -> Tensor | None:
        if not x.is_cpu or x.layout is not strided or not x.is_contiguous() or x.is_neg():
            return None
        source = x.data_ptr()
        if out is not None:
            if type(out) is not Tensor or out.dtype is not dtype or not out.is_cpu or out.layout is not strided:
                return None
            if out.shape != shape or out.requires_grad or not out.is_contiguous() or out.is_neg():
                return None
            target = out.data_ptr()
            if not target or (rounds and -out_bytes < target - source < in_bytes) or out.is_inference():
                return None
            note_change(out)
        if not source or channel.broken is not None or not channel._idle.acquire(False):
            return None
        try:
            channel.calls += 1
            buffer = channel._buffer
            channel._buffer = buffer ^ 1
            for start, stop, place in writing[buffer]:
                MEMORY[place] = MEMORY[source + start : source + stop]
            if channel._written[buffer] is not header:
                memory[channel._headers[buffer][channel.rank]] = channel._written[buffer] = header
            for semaphore in outbox:
                post(semaphore)
            if rounds:
                if out is None:
                    out = empty_like(blank)
                    target = out.data_ptr()
                to, of = target + own_target, source + own_source
                MEMORY[to : to + own_length] = MEMORY[of : of + own_length]
            for peer, semaphore in inbox:
                if try_wait(semaphore):
                    channel._barrier.wait_for(peer, semaphore, transfer.header)
            for place in headers[buffer]:
                if memory[place] != header:
                    raise channel._mismatch(buffer)
            if not rounds:
                return read[buffer]() if out is None else read[buffer](out=out)
            for start, stop, place in reading[buffer]:
                MEMORY[target + start : target + stop] = MEMORY[place]
            return out
        except BaseException as error:
            channel._interrupted(error)
            raise
        finally:
            channel._idle.release()

    return shortcut
