"""A member's part in one round: it writes its slot, arrives at the barrier, waits there, and reads its peers' slots."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor

from ...cuts import Shape
from ...errors import ShardError, mismatch
from ..channel import decode_header
from ..transfer import Transfer
from .arena import PHASES
from .barrier import Barrier

_CACHED_VIEWS = 2048


class Rounds:
    """The first round of a collective has a header, on which all members must agree.

    Attributes:
        addresses: by phase and member, where its slot starts.
        written: by phase, the own header that lies in the arena.
    """

    def __init__(self, barrier: Barrier) -> None:
        self.barrier, self._memory = barrier, barrier.arena.memory
        arena, members = barrier.arena, range(len(barrier.ranks))
        self.addresses = [[arena.address(phase, member) for member in members] for phase in PHASES]
        self.written = [b"" for _ in PHASES]
        self._headers = [[arena.header(phase, member) for member in members] for phase in PHASES]
        self._views: dict[tuple[int, torch.dtype, int, Shape], Sequence[Tensor]] = {}

    def next_phase(self) -> int:
        """That of the round which this member writes next."""
        return self.barrier.round % len(PHASES)

    def views(self, member: int, dtype: torch.dtype, start: int, shape: Shape) -> Sequence[Tensor]:
        """By phase, a tensor that lies `start` elements into the member's slot."""
        key = member, dtype, start, shape
        if key not in self._views:
            if len(self._views) >= _CACHED_VIEWS:
                self._views.clear()
            with torch.inference_mode(False):  # else the views could not be written outside that mode
                slots = (self.barrier.arena.slot(phase, member, dtype) for phase in PHASES)
                self._views[key] = [slot[start : start + math.prod(shape)].view(shape) for slot in slots]
        return self._views[key]

    def arrive(self, phase: int, header: bytes | None) -> None:
        """End the writing of a round."""
        if header is not None and header is not self.written[phase]:  # else the peers keep their cached copy
            self.write_header(phase, header)
        self.barrier.arrive()

    def write_header(self, phase: int, header: bytes) -> None:
        self._memory[self._headers[phase][self.barrier.rank]] = self.written[phase] = header

    def wait(self, phase: int, transfer: Transfer, header: bytes | None) -> None:
        """Begin the reading of a round, if all members have written the same `header`."""
        self.barrier.wait(transfer.header)
        for peer in () if header is None else self.barrier.peers:
            if self._memory[self._headers[phase][peer]] != header:
                raise self.mismatch(phase)

    def mismatch(self, phase: int) -> ShardError:
        """The error for headers that differ."""
        return mismatch(self.barrier.ranks, [decode_header(self._memory[place]) for place in self._headers[phase]])
