"""Collectives through shared memory, for CPU tensors on one host.

A call takes the first of these ways that can serve it. If it has run before, `shortcut.py` gets it there sooner.

    copies.py   contiguous parts that only move
    one round   a small input, all of which goes into the slot
    stream.py   anything
"""

from __future__ import annotations

import ctypes
import math
import mmap
import weakref
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from ...compat import count_dispatch_modes, lacks_values, tracer_of
from ...cuts import Cut, Shape
from ...errors import ShardError
from ...pairs import Collective
from ..channel import NO_SHORTCUT, NO_VALUES, Channel, Shortcut, encode_header
from ..departures import Departures
from ..transfer import Transfer, WindowTransfer, plan_transfer
from . import copies
from .arena import PHASES, SLOT_BYTES, libc
from .barrier import Barrier
from .copies import Round, address_of_new, copy, is_bytes
from .rounds import Rounds
from .shortcut import make_shortcut
from .stream import Stream

# Up to this size, copying a whole input once is cheaper than picking out the parts that peers need.
_SMALL_BYTES = 256 << 10
_HUGE_PAGE_BYTES = 4 << 20
_CACHED_ROUTES = 512


class Route(NamedTuple):
    """What repeats between equal calls."""

    header: bytes
    blank: Tensor  # has the result's shape and dtype, since `empty_like` is the cheapest way to allocate
    copies: Sequence[Round] = ()  # if plain copies serve
    mine: Sequence[Tensor] = ()  # else, for a transfer of one round, by phase: where to write, and how to read
    read: Sequence[Callable[..., Tensor]] = ()
    streams: Sequence[Stream] = ()  # else; two for an all-reduce that goes in two steps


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
            route = self._routes[transfer] = self._route(transfer)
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

    def _route(self, transfer: Transfer) -> Route:
        blank = torch.empty((), dtype=transfer.dtype, device="cpu").expand(transfer.shape)
        route = Route(encode_header(self._header(transfer)), blank)
        if copies.is_plain(transfer):
            return route._replace(copies=copies.rounds(transfer))
        whole_is_needed = transfer.split is None and (transfer.reduce is None or self.size == 2)
        limit = SLOT_BYTES if whole_is_needed else _SMALL_BYTES
        # A window sends little of its input, however small that is.
        if isinstance(transfer, WindowTransfer) or max(map(math.prod, transfer.inputs)) * transfer.itemsize > limit:
            steps = _in_two_steps(transfer) if transfer.op == "all_reduce" and self.size > 2 else [transfer]
            return route._replace(streams=[Stream(step, self._rounds) for step in steps])
        inputs = {i: self._rounds.views(i, transfer.dtype, 0, transfer.inputs[i]) for i in transfer.senders}
        with torch.inference_mode(False):
            parts = [[transfer.outgoing(x[phase], i)[self.rank] for i, x in inputs.items()] for phase in PHASES]
        return route._replace(mine=inputs.get(self.rank, ()), read=list(map(transfer.combiner, parts)))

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


def _in_two_steps(all_reduce: Transfer) -> list[Transfer]:
    """Each member reduces one part and shares it: 2m elements to read, not (n - 1)m."""
    count, dtype, members, rank = math.prod(all_reduce.shape), all_reduce.dtype, all_reduce.members, all_reduce.rank
    cut = Cut(0, tuple((count + member) // members for member in range(members)))
    scatter = Transfer(Collective("reduce_scatter", cut), (count,), dtype, members, rank)
    scatter.reduce, scatter.header = all_reduce.reduce, all_reduce.header
    return [scatter, plan_transfer(Collective("all_gather", join=cut), scatter.shape, dtype, members, rank)]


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
