"""Collectives between replicas that are threads of one process."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...compat import lacks_values
from ...errors import ShardError, mismatch
from ..channel import NO_VALUES, Channel, lost
from ..transfer import Transfer
from .scheduler import Scheduler


class _Call(NamedTuple):
    header: str
    transfer: Transfer
    x: Tensor
    out: Tensor


class Simulation:
    """What simulated replicas share: the current run's scheduler, and the calls that wait in each group."""

    scheduler: Scheduler

    def __init__(self) -> None:
        self.arrived: dict[tuple[int, ...], dict[int, _Call]] = {}

    def leave(self, rank: int, how: str) -> None:
        """Fail every collective that waits for `rank`."""
        for ranks, calls in self.arrived.items():
            if rank in ranks:
                for position, call in calls.items():
                    self.scheduler.wake(ranks[position], lost(rank, how, call.header))
                calls.clear()


class SimulatorChannel(Channel):
    """The last member to arrive fills in every member's output, before any of them can change its input."""

    name = "simulator"

    def __init__(self, simulation: Simulation, ranks: tuple[int, ...], rank: int) -> None:
        super().__init__(ranks, rank)
        self._simulation = simulation
        self._arrived = simulation.arrived.setdefault(ranks, {})

    def _run(self, transfer: Transfer, x: Tensor, out: Tensor | None) -> Tensor:
        result = self._meet(transfer, x)  # not into `out`, which may be an input that others have yet to read
        return result if out is None else out.copy_(result)

    def _meet(self, transfer: Transfer, x: Tensor) -> Tensor:
        header, scheduler = self._header(transfer) + NO_VALUES * lacks_values(x), self._simulation.scheduler
        for rank, how in scheduler.left.items():
            if rank in self.ranks:
                raise lost(rank, how, header)
        out = x.new_empty(transfer.shape)  # made here, to follow this replica's inference mode
        _finish_kernels(x)
        self._arrived[self.rank] = _Call(header, transfer, x, out)
        if len(self._arrived) < self.size:
            try:
                scheduler.wait(self.ranks[self.rank], header)
            except ShardError:
                self._arrived.pop(self.rank, None)
                raise
            return out

        calls = [self._arrived.pop(position) for position in range(self.size)]
        headers = [call.header for call in calls]
        if headers.count(header) < self.size:
            for rank in self.ranks:
                scheduler.wake(rank, mismatch(self.ranks, headers))
            raise mismatch(self.ranks, headers)
        if not header.endswith(NO_VALUES):
            with torch.inference_mode():  # the one mode that may write to any member's tensor
                _deliver(calls)
        for rank in self.ranks:
            scheduler.wake(rank)
        return out


def _deliver(calls: list[_Call]) -> None:
    transfer = calls[0].transfer
    sent = [transfer.outgoing(calls[sender].x, sender) for sender in transfer.senders]
    for receiver, call in enumerate(calls):
        if receiver and transfer.split is None:
            call.out.copy_(calls[0].out)
        else:
            call.transfer.combine([parts[receiver].to(call.out.device) for parts in sent], call.out)
        _finish_kernels(call.out)


def _finish_kernels(x: Tensor) -> None:
    if x.is_cuda:  # replicas may be on different streams
        torch.cuda.current_stream(x.device).synchronize()
