"""Collectives through shared memory, for CPU tensors on one host.

A call goes by one of the routes of `routes.py`. If it has run before, `shortcut.py` gets it there sooner.
"""

from __future__ import annotations

import ctypes
import mmap
import weakref

import torch
from torch import Tensor

from ...compat import count_dispatch_modes, lacks_values, tracer_of
from ...cuts import Shape
from ...errors import ShardError
from ...pairs import Collective
from ..channel import NO_SHORTCUT, NO_VALUES, Channel, Shortcut, encode_header
from ..departures import Departures
from ..transfer import Transfer, WindowTransfer
from .arena import libc
from .barrier import Barrier
from .copies import address_of_new, copy, is_bytes
from .rounds import Rounds
from .routes import Route, choose_route
from .shortcut import make_shortcut

_HUGE_PAGE_BYTES = 4 << 20
_CACHED_ROUTES = 512


class ShmChannel(Channel):
    """Streams tensors of any size and strides through a fixed arena."""

    name = "shm"

    def __init__(self, barrier: Barrier, departures: Departures | None) -> None:
        super().__init__(barrier.ranks, barrier.rank)
        channel = weakref.proxy(self)  # a cycle would keep the arena's descriptors until a full collection
        barrier.check_peers = lambda ranks, header: channel._check_peers(ranks, header)
        self._barrier, self._departures, self._rounds = barrier, departures, Rounds(barrier)
        self._routes: dict[Transfer, Route] = {}
        self._shortcuts: dict[tuple[Collective, Shape, torch.dtype], Shortcut] = {}

    def run_again(self, collective: Collective, x: Tensor, out: Tensor | None) -> Tensor | None:
        if count_dispatch_modes():
            return None
        recognises, run = self.latest.get(collective, NO_SHORTCUT)
        if not recognises(x):  # a quick way past these lines
            shortcut = None if tracer_of(x) else self._shortcuts.get((collective, x.shape, x.dtype))
            if shortcut is None or not is_bytes(x):
                return None
            _, run = self.latest[collective] = shortcut
        return run(self, x, out)

    def abandon(self, error: ShardError) -> None:
        super().abandon(error)
        self._barrier.publish(error)

    def step_failed(self) -> None:
        super().step_failed()
        self._forget_routes()  # their headers are out of date

    def _forget_routes(self) -> None:
        self._routes.clear()
        self._shortcuts.clear()
        self.latest.clear()

    def _check_peers(self, ranks: list[int], header: str) -> None:
        if self._departures is not None:
            self._departures.check(ranks, self.key, self.calls, header)

    def _compare(self, transfer: Transfer, x: Tensor, out: None, remark: str = "") -> None:
        phase, header = self._rounds.next_phase(), encode_header(self._header(transfer) + remark)
        self._rounds.arrive(phase, header)
        self._rounds.wait(phase, transfer, header)

    def _run(self, transfer: Transfer, x: Tensor, out: Tensor | None) -> Tensor:
        if lacks_values(x):
            self._compare(transfer, x, None, NO_VALUES)
            return x.new_empty(transfer.shape) if out is None else out
        route = self._routes.get(transfer)
        if route is None:
            if len(self._routes) >= _CACHED_ROUTES:
                self._forget_routes()
            route = self._routes[transfer] = choose_route(transfer, encode_header(self._header(transfer)), self._rounds)
        elif transfer.call not in self._shortcuts and is_bytes(x) and not transfer.dtype.is_complex:  # it repeats
            self._shortcuts[transfer.call] = make_shortcut(transfer, route, self._rounds, x)
        if route.copies:
            return self._run_copies(transfer, route, x, out)
        if route.streams:
            return _run_streams(transfer, route, x, _allocate(route.blank) if out is None else out)
        phase = self._rounds.next_phase()
        if route.mine:
            route.mine[phase].copy_(x)
        self._rounds.arrive(phase, route.header)
        self._rounds.wait(phase, transfer, route.header)
        return route.read[phase]() if out is None else route.read[phase](out=out)

    def _run_copies(self, transfer: Transfer, route: Route, x: Tensor, out: Tensor | None) -> Tensor:
        rounds, source = self._rounds, x.data_ptr() if is_bytes(x) else 0
        if not source:
            plain = torch.empty(x.shape, dtype=x.dtype, device="cpu")
            source = address_of_new(plain)
            plain.copy_(x)
        header: bytes | None = route.header
        for writes, (own_target, own_source, own_length), reads in route.copies:
            phase = rounds.next_phase()
            slots = rounds.addresses[phase]
            for start, member, at, length in writes:
                copy(slots[member] + at, source + start, length)
            rounds.arrive(phase, header)
            if header is not None:
                if out is None:
                    out = torch.empty_like(route.blank) if len(route.copies) == 1 else _allocate(route.blank)
                target = address_of_new(out)
            copy(target + own_target, source + own_source, own_length)
            rounds.wait(phase, transfer, header)
            header = None
            for start, member, at, length in reads:
                copy(target + start, slots[member] + at, length)
        assert out is not None
        return out


def _run_streams(transfer: Transfer, route: Route, x: Tensor, out: Tensor) -> Tensor:
    first = route.streams[0]
    if isinstance(transfer, WindowTransfer):  # no part of it is one view of `out`
        outgoing = transfer.outgoing(x, transfer.rank)
        parts = [x.new_empty(transfer.part(sender, transfer.rank)) for sender in transfer.senders]
        first.move(outgoing, parts, route.header)
        parts[transfer.rank] = outgoing[transfer.rank]
        return transfer.combine(parts, out)
    if len(route.streams) == 1:
        first.run(x, out, route.header)
        return out
    gather = route.streams[1]
    shares = gather.transfer.incoming(out.view(-1))
    first.run(x.reshape(-1), shares[transfer.rank], route.header)
    gather.move([shares[transfer.rank]] * transfer.members, shares, None)
    return out


def _allocate(blank: Tensor) -> Tensor:
    """A new tensor. A large one asks for huge pages, since faults on small ones cost more than the copy."""
    out = torch.empty_like(blank)
    length = out.numel() * out.element_size()
    if length >= _HUGE_PAGE_BYTES:
        skipped = -out.data_ptr() % mmap.PAGESIZE
        start, inside = out.data_ptr() + skipped, (length - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(inside), 14)  # MADV_HUGEPAGE; only advice
    return out
