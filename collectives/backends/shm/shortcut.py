"""The shortest path for a small collective that has run before, where Python's own time is most of the cost.

It is one round of `ShmChannel`, with the same checks, written out in one function. A call that it cannot serve takes
the long way. Both follow the same protocol, so members need not choose alike.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Callable, Optional, Tuple

import torch
from torch import Tensor

from ...compat import allocator, note_change, recogniser
from ..transfer import Transfer
from .arena import PHASES
from .barrier import Barrier
from .copies import MEMORY, Copies

if TYPE_CHECKING:
    from .channel import Route, ShmChannel

# Two functions. One tells whether an input is just like the first. The other runs the call, given the channel, a
# contiguous input and `out`, or returns None where it does not apply.
Shortcut = Tuple[Callable[[Tensor], bool], Callable[[Any, Tensor, Optional[Tensor]], Optional[Tensor]]]
NO_SHORTCUT: Shortcut = (lambda _: False, lambda *_: None)


def make_shortcut(transfer: Transfer, route: Route, barrier: Barrier, first: Tensor) -> Shortcut:
    """That of `transfer`, whose input is `first` this time."""
    header, blank, rounds, _, read = route
    arena, rank, counts, wanted = barrier.arena, barrier.rank, barrier.counts, barrier.wanted
    shape, dtype, strided, allocate, memory = blank.shape, blank.dtype, torch.strided, allocator(blank), arena.memory
    in_bytes, out_bytes = (math.prod(s) * transfer.itemsize for s in (transfer.inputs[rank], shape))
    # A reduction puts all of its input in the slot, and torch reads the slots.
    writes, (own_target, own_source, own_length), reads = (
        rounds[0] if rounds else ([(0, rank, 0, in_bytes)], (0, 0, 0), [])
    )

    def views(phase: int, copies: Copies) -> list[tuple[int, int, memoryview]]:
        return [(start, start + n, MEMORY[arena.address(phase, who) + at :][:n]) for start, who, at, n in copies]

    def headers(phase: int) -> list[tuple[int, slice]]:
        return [(peer, arena.header(phase, peer)) for peer in barrier.peers]

    phases = [
        (views(phase, writes), headers(phase), views(phase, reads), arena.header(phase, rank)) for phase in PHASES
    ]

    def shortcut(channel: ShmChannel, x: Tensor, out: Tensor | None) -> Tensor | None:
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
            phase = barrier.round & 3
            writing, theirs, reading, mine = phases[phase]
            for start, stop, place in writing:
                place[:] = MEMORY[source + start : source + stop]
            if channel._written[phase] is not header:
                memory[mine] = channel._written[phase] = header
            counts[rank] = barrier.round = count = barrier.round + 1
            if wanted[count & 1] >= count:
                barrier.wake()
            if rounds:
                if out is None:
                    out = allocate()
                    target = out.data_ptr()
                to, of = target + own_target, source + own_source
                MEMORY[to : to + own_length] = MEMORY[of : of + own_length]
            for peer, where in theirs:
                if counts[peer] < count:
                    barrier.wait(transfer.header)
                if memory[where] != header:
                    barrier.wait(transfer.header)
                    raise channel._mismatch(phase)
            if not rounds:
                return read[phase]() if out is None else read[phase](out=out)
            for start, stop, place in reading:
                MEMORY[target + start : target + stop] = place
            return out
        except BaseException as error:
            channel._interrupted(error)
            raise
        finally:
            channel._idle.release()

    return recogniser(first), shortcut
