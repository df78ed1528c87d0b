"""Collectives through shared memory, for CPU tensors on one host.

In each round a member writes its slot, passes the barrier and reads its peers' slots.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import weakref
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from ...compat import count_dispatch_modes, tracer_of
from ...cuts import Cut, Shape
from ...errors import ShardError, mismatch
from ...pairs import Collective
from ..channel import NO_SHORTCUT, Channel, Shortcut, decode_header, encode_header
from ..departures import Departures
from ..transfer import Transfer, WindowTransfer, plan_transfer
from . import copies
from .arena import PHASES, SLOT_BYTES, libc
from .barrier import Barrier
from .shortcut import make_shortcut

# Up to this size, copying a whole input once is cheaper than picking out the parts that peers need.
_SMALL_BYTES = 128 << 10
_HUGE_PAGE_BYTES = 4 << 20
_CACHED_ROUTES = 512


class Route(NamedTuple):
    """What repeats between equal calls."""

    header: bytes
    blank: Tensor  # has the result's shape and dtype, since `empty_like` is the cheapest way to allocate
    rounds: list[copies.Round]  # if plain copies serve
    mine: list[Tensor]  # else, for a transfer of one round, by phase: where to write, and how to read
    read: list[Callable[..., Tensor]]


class ShmChannel(Channel):
    """Streams tensors of any size and strides through a fixed arena."""

    name = "shm"

    def __init__(self, barrier: Barrier, departures: Departures | None) -> None:
        super().__init__(barrier.ranks, barrier.rank)
        channel = weakref.proxy(self)  # a cycle would keep the arena's descriptors until a full collection
        arena, barrier.check_peers = barrier.arena, lambda ranks, header: channel._check_peers(ranks, header)
        self._arena, self._memory, self._barrier, self._departures = arena, arena.memory, barrier, departures
        self._headers = [[arena.header(phase, member) for member in range(self.size)] for phase in PHASES]
        self._addresses = [[arena.address(phase, member) for member in range(self.size)] for phase in PHASES]
        self._written = [b"" for _ in PHASES]  # the own header
        self._routes: dict[Transfer, Route] = {}
        self._shortcuts: dict[tuple[Collective, Shape, torch.dtype], Shortcut] = {}
        self._slots: dict[tuple[int, int, torch.dtype, int, Shape], Tensor] = {}

    def run_again(self, collective: Collective, x: Tensor, out: Tensor | None) -> Tensor | None:
        recognises, run = self.latest.get(collective, NO_SHORTCUT)
        if not recognises(x) or count_dispatch_modes():  # a quick way past these lines
            shortcut = None if tracer_of(x) else self._shortcuts.get((collective, x.shape, x.dtype))
            if shortcut is None or not _is_bytes(x):
                return None
            _, run = self.latest[collective] = shortcut
        return run(self, x, out)

    def abandon(self, error: ShardError) -> None:
        super().abandon(error)
        self._barrier.publish(error)

    def step_failed(self) -> None:
        super().step_failed()
        self._forget_routes()  # their headers are out of date

    def _next_phase(self) -> int:
        return self._barrier.round % len(PHASES)

    def _forget_routes(self) -> None:
        self._routes.clear()
        self._shortcuts.clear()
        self.latest.clear()

    def _check_peers(self, ranks: list[int], header: str) -> None:
        if self._departures is not None:
            self._departures.check(ranks, self.key, self.calls, header)

    def _run(self, transfer: Transfer, x: Tensor, out: Tensor | None) -> Tensor:
        route = self._routes.get(transfer)
        if route is None:
            route = self._route(transfer)
        elif _is_short(transfer, route) and transfer.call not in self._shortcuts and _is_bytes(x):  # it repeats
            self._shortcuts[transfer.call] = make_shortcut(transfer, route, self._barrier, x)
        header, blank, rounds, mine, read = route
        if rounds:
            return self._run_copies(transfer, x, out, header, blank, rounds)
        if not read:
            return self._run_large(transfer, x, _allocate(blank) if out is None else out, header)
        phase = self._next_phase()
        if mine:
            mine[phase].copy_(x)
        self._arrive(phase, header)
        self._wait(phase, transfer, header)
        return read[phase]() if out is None else read[phase](out=out)

    def _route(self, transfer: Transfer) -> Route:
        if len(self._routes) >= _CACHED_ROUTES:
            self._forget_routes()
        blank = torch.empty((), dtype=transfer.dtype, device="cpu").expand(transfer.shape)
        rounds = copies.rounds(transfer) if copies.is_plain(transfer) else []
        route = self._routes[transfer] = Route(encode_header(self._header(transfer)), blank, rounds, [], [])
        whole_is_needed = transfer.split is None and (transfer.reduce is None or self.size == 2)
        limit = SLOT_BYTES if whole_is_needed else _SMALL_BYTES
        if isinstance(transfer, WindowTransfer):
            return route  # it sends little of its input, however small that is
        if rounds or max(map(math.prod, transfer.inputs)) * transfer.itemsize > limit:
            return route
        with torch.inference_mode(False):
            for phase in PHASES:
                inputs = {i: self._slot(phase, i, transfer.dtype, 0, transfer.inputs[i]) for i in transfer.senders}
                route.read.append(transfer.combiner([transfer.outgoing(x, i)[self.rank] for i, x in inputs.items()]))
                if self.rank in inputs:
                    route.mine.append(inputs[self.rank])
        return route

    def _slot(self, phase: int, member: int, dtype: torch.dtype, start: int, shape: Shape) -> Tensor:
        key = (phase, member, dtype, start, shape)
        view = self._slots.get(key)
        if view is None:
            if len(self._slots) >= 8 * _CACHED_ROUTES:
                self._slots.clear()
            with torch.inference_mode(False):  # else the view could not be written outside that mode
                flat = self._arena.slot(phase, member, dtype)
                view = self._slots[key] = flat[start : start + math.prod(shape)].view(shape)
        return view

    def _arrive(self, phase: int, header: bytes | None) -> None:
        """End the writing of a round. A collective's first round has a `header`."""
        if header is not None and header is not self._written[phase]:  # else the peers keep their cached copy
            self._write_header(phase, header)
        self._barrier.arrive()

    def _write_header(self, phase: int, header: bytes) -> None:
        self._memory[self._headers[phase][self.rank]] = self._written[phase] = header

    def _wait(self, phase: int, transfer: Transfer, header: bytes | None) -> None:
        """Begin the reading of a round, if all members have written the same `header`."""
        self._barrier.wait(transfer.header)
        if header is not None and any(self._memory[place] != header for place in self._headers[phase]):
            raise self._mismatch(phase)

    def _mismatch(self, phase: int) -> ShardError:
        return mismatch(self.ranks, [decode_header(self._memory[place]) for place in self._headers[phase]])

    def _run_copies(
        self,
        transfer: Transfer,
        x: Tensor,
        out: Tensor | None,
        header: bytes | None,
        blank: Tensor,
        rounds: list[copies.Round],
    ) -> Tensor:
        source = x.data_ptr()
        if not source or not _is_bytes(x):
            x = x.new_empty(x.shape).copy_(x)
            source = x.data_ptr()
        for writes, (own_target, own_source, own_length), reads in rounds:
            phase = self._next_phase()
            slots = self._addresses[phase]
            for start, member, at, length in writes:
                _copy(slots[member] + at, source + start, length)
            self._arrive(phase, header)
            if header is not None:
                if out is None:
                    out = torch.empty_like(blank) if len(rounds) == 1 else _allocate(blank)
                target = out.data_ptr()
            _copy(target + own_target, source + own_source, own_length)
            self._wait(phase, transfer, header)
            header = None
            for start, member, at, length in reads:
                _copy(target + start, slots[member] + at, length)
        assert out is not None
        return out

    def _run_large(self, transfer: Transfer, x: Tensor, out: Tensor, header: bytes) -> Tensor:
        if isinstance(transfer, WindowTransfer):  # no part of it is one view of `out`
            outgoing = transfer.outgoing(x, self.rank)
            parts = [x.new_empty(transfer.part(sender, self.rank)) for sender in transfer.senders]
            self._stream_parts(transfer, outgoing, parts, header)
            parts[self.rank] = outgoing[self.rank]
            return transfer.combine(parts, out)
        if transfer.op != "all_reduce" or self.size == 2:
            self._stream(transfer, x, out, header)
            return out
        # Each member reduces one part and shares it: 2m elements to read, not (n - 1)m.
        count, members = x.numel(), self.size
        cut = Cut(0, tuple((count + member) // members for member in range(members)))
        scatter = Transfer(Collective("reduce_scatter", cut), (count,), x.dtype, members, self.rank)
        scatter.reduce, scatter.header = transfer.reduce, transfer.header
        gather = plan_transfer(Collective("all_gather", join=cut), scatter.shape, x.dtype, members, self.rank)
        own = cut.parts(out.view(-1))[self.rank]
        self._stream(scatter, x.reshape(-1), own, header)
        self._stream(gather, own, out.view(-1), None)
        return out

    def _stream(self, transfer: Transfer, x: Tensor, out: Tensor, header: bytes | None) -> None:
        incoming = [out] if transfer.reduce else transfer.incoming(out)
        self._stream_parts(transfer, transfer.outgoing(x, self.rank), incoming, header)

    def _stream_parts(
        self, transfer: Transfer, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], header: bytes | None
    ) -> None:
        """Move every part tile by tile. If parts differ by receiver, a slot has one cell for each peer."""
        me, members, dtype = self.rank, self.size, transfer.dtype
        split = transfer.split is not None
        cell = SLOT_BYTES // transfer.itemsize // (max(1, members - 1) if split else 1)
        readers = [peer for peer in range(members) if peer != me][: None if split else 1]
        sent = {peer: _tiles(outgoing[peer], cell) for peer in readers if me in transfer.senders}
        own = _tiles(outgoing[me], cell) if split or me not in transfer.senders else sent[readers[0]]
        targets = [_tiles(part, cell) for part in incoming]
        shapes = {transfer.part(i, j) for i in transfer.senders for j in range(members if split else 1)}

        def start(sender: int, reader: int) -> int:
            return cell * ((reader - sender - 1) % members) if split else 0

        def tile_from(sender: int, index: int, phase: int, like: Tensor) -> Tensor:
            if sender == me:
                return own[index]
            return self._slot(phase, sender, dtype, start(sender, me), like.shape)

        for index in range(max(1, *(_count_tiles(shape, cell) for shape in shapes))):
            phase = self._next_phase()
            for peer, tiles in sent.items():
                if index < len(tiles):
                    self._slot(phase, me, dtype, start(me, peer), tiles[index].shape).copy_(tiles[index])
            self._arrive(phase, None if index else header)
            self._wait(phase, transfer, None if index else header)
            for sender, tiles in zip(transfer.senders, targets):
                if index >= len(tiles):
                    continue
                tile = tiles[index]
                if transfer.reduce:
                    transfer.combine([tile_from(i, index, phase, tile) for i in transfer.senders], tile)
                else:
                    tile.copy_(tile_from(sender, index, phase, tile))


def _is_short(transfer: Transfer, route: Route) -> bool:
    return len(route.rounds) == 1 or (bool(route.mine) and not transfer.dtype.is_complex)


def _is_bytes(x: Tensor) -> bool:
    """Whether the bytes of `x`, if it has any, are its values in order."""
    return x.is_cpu and x.layout is torch.strided and x.is_contiguous() and not x.is_neg()


def _copy(target: int, source: int, length: int) -> None:
    copies.MEMORY[target : target + length] = copies.MEMORY[source : source + length]


def _tiles(x: Tensor, limit: int) -> Sequence[Tensor]:
    """Views that cover `x`, of at most `limit` elements each. They depend on its shape alone."""
    count = x.numel()
    if count <= limit:
        return [x] if count else []
    row = count // x.shape[0]
    if row <= limit:
        return torch.split(x, limit // row)
    return [tile for each in x.unbind(0) for tile in _tiles(each, limit)]


def _count_tiles(shape: Shape, limit: int) -> int:
    count = math.prod(shape)
    if count <= limit:
        return min(count, 1)
    row = count // shape[0]
    return -(-shape[0] // (limit // row)) if row <= limit else shape[0] * _count_tiles(shape[1:], limit)


def _allocate(blank: Tensor) -> Tensor:
    """A new tensor. A large one asks for huge pages, since faults on small ones cost more than the copy."""
    out = torch.empty_like(blank)
    length = out.numel() * out.element_size()
    if length >= _HUGE_PAGE_BYTES:
        skipped = -out.data_ptr() % mmap.PAGESIZE
        start, inside = out.data_ptr() + skipped, (length - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(inside), 14)  # MADV_HUGEPAGE; only advice
    return out
