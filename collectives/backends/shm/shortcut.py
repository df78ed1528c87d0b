"""The shortest path for a collective that has run before. Its arguments need only be like the earlier ones.

A small call is one round of `ShmChannel`, with the same checks, written out in one function, since Python's own time is
most of its cost. A large one is spared the checks above the channel, which take up to 40 µs once its copies have
emptied the caches. A call that a shortcut cannot serve takes the long way. Both follow the same protocol, so members
need not choose alike.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from ...compat import allocator, note_change, recogniser
from ..channel import Channel, Shortcut
from ..transfer import Transfer
from .arena import PHASES
from .copies import MEMORY
from .rounds import Rounds
from .routes import Route

_Run = Callable[[Channel, Tensor, Optional[Tensor]], Optional[Tensor]]


def make_shortcut(transfer: Transfer, route: Route, rounds: Rounds, first: Tensor) -> Shortcut:
    """That of `transfer`, whose input is `first` this time."""
    is_one_round = len(route.copies) == 1 or bool(route.mine)
    return recogniser(first), _one_round(transfer, route, rounds) if is_one_round else _any_rounds(transfer)


def _any_rounds(transfer: Transfer) -> _Run:
    address_of = _checker_of_out(transfer, may_overlap=False)

    def shortcut(channel: Channel, x: Tensor, out: Tensor | None) -> Tensor | None:
        source = x.data_ptr()
        if not source or (out is not None and not address_of(out, source)):
            return None
        result: Tensor = channel.run(transfer, x, out)
        return result

    return shortcut


def _one_round(transfer: Transfer, route: Route, rounds: Rounds) -> _Run:
    header, blank, copies, read = route.header, route.blank, route.copies, route.read
    barrier, written = rounds.barrier, rounds.written
    arena, rank, counts, wanted = barrier.arena, barrier.rank, barrier.counts, barrier.wanted
    in_bytes = math.prod(transfer.inputs[rank]) * transfer.itemsize
    allocate, address_of = allocator(blank), _checker_of_out(transfer, may_overlap=not copies)
    # A reduction puts all of its input in the slot, and torch reads the slots.
    writes, own, reads = copies[0] if copies else ([(0, rank, 0, in_bytes)], None, [])
    # Headers end in their digest, of which one word is compared.
    words, digest = memoryview(arena.memory).cast("q"), memoryview(header).cast("q")[-1]

    def plan(phase: int) -> tuple[Any, ...]:
        def view(start: int, member: int, at: int, length: int) -> tuple[int, int, memoryview]:
            return start, start + length, MEMORY[arena.address(phase, member) + at :][:length]

        parts = {copy[1]: view(*copy) for copy in reads}
        peers = [(p, arena.header(phase, p).stop // 8 - 1, *parts.get(p, (0, 0, None))) for p in barrier.peers]
        return [view(*copy) for copy in writes], peers, read[phase] if read else None

    phases = [plan(phase) for phase in PHASES]

    def shortcut(channel: Channel, x: Tensor, out: Tensor | None) -> Tensor | None:
        source = x.data_ptr()
        if not source or channel.broken is not None or (out is not None and not (target := address_of(out, source))):
            return None
        try:
            channel._turn.pop()
        except IndexError:
            return None
        try:
            channel.calls += 1
            phase = barrier.round & 3
            writing, peers, reduce = phases[phase]
            for start, stop, place in writing:
                place[:] = MEMORY[source + start : source + stop]
            if written[phase] is not header:
                rounds.write_header(phase, header)
            counts[rank] = barrier.round = count = barrier.round + 1
            if wanted[count & 1] >= count:
                barrier.wake()
            if own:
                if out is None:
                    out = allocate()
                    target = out.data_ptr()
                to, of, length = own
                MEMORY[target + to : target + to + length] = MEMORY[source + of : source + of + length]
            for peer, word, start, stop, place in peers:
                if counts[peer] < count:
                    for _ in barrier.glances:
                        if counts[peer] >= count:
                            break
                    else:
                        barrier.wait(transfer.header)
                if words[word] != digest:
                    barrier.wait(transfer.header)
                    raise rounds.mismatch(phase)
                if stop:
                    MEMORY[target + start : target + stop] = place
            return out if own else reduce() if out is None else reduce(out=out)
        except BaseException as error:
            channel._interrupted(error)
            raise
        finally:
            channel._turn.append(True)

    return shortcut


def _checker_of_out(transfer: Transfer, may_overlap: bool) -> Callable[[Any, int], int]:
    """A function of `out` and the input's address. It gives the address of an `out` that may be written, and else 0.

    `out` `may_overlap` an input that is read before anything is written. In an all-reduce it may always be the input.
    """
    shape, dtype, is_all_reduce = transfer.shape, transfer.dtype, transfer.op == "all_reduce"
    in_bytes, out_bytes = (math.prod(each) * transfer.itemsize for each in (transfer.inputs[transfer.rank], shape))

    def address_of(out: Any, source: int) -> int:
        if type(out) is not Tensor or out.dtype is not dtype or not out.is_cpu or out.layout is not torch.strided:
            return 0
        if out.shape != shape or out.requires_grad or not out.is_contiguous() or out.is_neg():
            return 0
        target: int = out.data_ptr()
        if not target or out.is_inference():
            return 0
        if not may_overlap and -out_bytes < target - source < in_bytes and not (is_all_reduce and target == source):
            return 0
        note_change(out)
        return target

    return address_of
