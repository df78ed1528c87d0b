"""Collectives over a torch.distributed process group.

gloo lacks or gets wrong many dtypes, layouts and sizes, differently in each torch version. Its all-to-all of
flat bytes is right in all of them, so that carries the parts, and each member combines its own.

Members compare their calls before any of them trusts a size, since gloo aborts the process at a message that is too
long. Every call starts with one all-to-all of headers, for each of which the receiver has `room` to spare. Parts that
fit there travel behind their header, so the comparison costs them no round trip. Larger ones follow once all agree.
"""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from datetime import timedelta
from itertools import accumulate
from typing import Any, Callable, Tuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat_distributed import default_store
from ..cuts import Shape
from ..errors import ReplicaLostError, ShardError, mismatch, name_replicas
from .channel import (
    HEADER_BYTES,
    NO_VALUES,
    NOTHING,
    POLL_SECONDS,
    Channel,
    Pending,
    decode_header,
    encode_header,
    timed_out,
    turn,
)
from .departures import Departures
from .transfer import Transfer

Started = Tuple[Any, Callable[[], Tensor]]  # torch's Work, and what makes the result once that is done

_POLL = timedelta(seconds=POLL_SECONDS)
# From this size, gloo's own all-reduce and broadcast beat sending a copy to each of several peers, in a second trip.
_RING_BYTES = 1 << 18
_ROOM_BYTES = 4 << 20  # for all peers together. Pages that no message fills are never touched.
_UNUSED_TAG = 2**31 - 1
_RING_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


_abandoned: weakref.WeakSet[DistributedChannel] = weakref.WeakSet()


def let_gloo_finish() -> None:
    """For the end of the program, when gloo's threads must be idle.

    They free a finished call's tensors a moment later, which takes the GIL. If the interpreter is exiting by then, the
    process aborts. A call that no peer will answer would hold it up until gloo's own timeout.
    """
    for channel in list(_abandoned):
        channel.hang_up()
    time.sleep(0.05)


def as_bytes(contiguous: Tensor) -> Tensor:
    """A flat view of a tensor's memory."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def _view(data: Tensor, start: int, shape: Shape, transfer: Transfer) -> Tensor:
    """The tensor that lies `start` bytes into `data`."""
    return data[start : start + math.prod(shape) * transfer.itemsize].view(transfer.dtype).view(shape)


class DistributedChannel(Channel):
    """A gloo group, and the parts that NCCL shares with it. Members may be in any order.

    Attributes:
        host: the members' channel for CPU tensors, if this one carries the others. Calls are then compared there.
        room: how many bytes may follow a header.
    """

    name, overlaps = "gloo", True

    def __init__(
        self, process_group: dist.ProcessGroup, ranks: tuple[int, ...], timeout: float, departures: Departures | None
    ) -> None:
        super().__init__(ranks, ranks.index(dist.get_rank()))
        self.process_group = process_group
        self._gloo: Any = process_group
        # For each rank of the process group, its position here.
        self._order = [ranks.index(dist.get_global_rank(process_group, i)) for i in range(self.size)]
        self._timeout, self._departures = timeout, departures
        self._reported_call = 0
        self.host: Channel | None = None
        self.room = 0

    def make_room(self) -> None:
        """Send parts with their headers. The process group must accept a message that is shorter than expected."""
        self.room = _ROOM_BYTES // max(1, self.size - 1) // HEADER_BYTES * HEADER_BYTES

    def abandon(self, error: ShardError) -> None:
        super().abandon(error)
        if self.name == "gloo":
            _abandoned.add(self)

    def hang_up(self) -> None:
        """Fail the calls that still wait. gloo closes all of a group's connections when a receive times out."""
        for peer, position in enumerate(self._order):
            if position != self.rank:
                with contextlib.suppress(RuntimeError):
                    self._gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _run(self, transfer: Transfer, x: Tensor, out: Tensor | None) -> Tensor:
        return self._checked_start(transfer, x, out, overlaps=False)()

    def start(self, transfer: Transfer, x: Tensor, out: Tensor | None) -> Pending:
        pending: Pending = self.run(transfer, x, out, self._checked_start)
        return pending

    def _checked_start(self, transfer: Transfer, x: Tensor, out: Tensor | None, overlaps: bool = True) -> Pending:
        if self.host is not None:
            self.host.meet(f"{transfer.header}, on the GPU")
        elif x.is_meta:
            self._compare_headers(self._header(transfer) + NO_VALUES)
            return lambda: x.new_empty(transfer.shape) if out is None else out
        elif self._fits(transfer):
            return self._pending(self._exchange(transfer, x, out, self._header(transfer)), transfer, x)
        else:
            self._compare_headers(self._header(transfer))
        return self._pending(self._start(transfer, x, out, overlaps), transfer, x)

    def _fits(self, transfer: Transfer) -> bool:
        """Whether the parts can go with the headers. Members that agree give the same answer."""
        shapes = transfer.inputs if transfer.split is None else (*transfer.inputs, *transfer.outputs)
        return max(map(math.prod, shapes)) * transfer.itemsize <= self.room

    def _compare_headers(self, header: str) -> None:
        transfer = turn(header, self.size, self.rank)
        self._pending(self._exchange(transfer, NOTHING, None, header), transfer, NOTHING)()

    def _pending(self, started: Started, transfer: Transfer, x: Tensor) -> Pending:
        work, result = started
        call, on_gpu = self.calls, self._device(x).type != "cpu"

        def wait() -> Tensor:
            try:
                self._wait(work, on_gpu, call, transfer.header)
                return result()
            except BaseException as error:
                self._interrupted(error)
                raise

        return wait

    def _device(self, x: Tensor) -> torch.device:
        """Where `x`'s data must be for the process group to move it."""
        return torch.device("cpu")

    def _start(self, transfer: Transfer, x: Tensor, out: Tensor | None, overlaps: bool) -> Started:
        large = self.size > 2 and x.numel() * transfer.itemsize >= _RING_BYTES
        if large and (transfer.op, transfer.reduce) == ("all_reduce", "sum") and x.dtype in _RING_DTYPES:
            return self._all_reduce(x, out, overlaps=True)  # so that the wait is ours
        if large and transfer.op == "broadcast":
            return self._broadcast(transfer, x, out, overlaps=True)
        return self._exchange(transfer, x, out)

    def _buffer(self, x: Tensor, out: Tensor | None) -> tuple[Tensor, Callable[[], Tensor]]:
        """Memory like `x` for the process group to work in, and what makes the result of it."""
        device = x.device
        own = out if out is not None and device == self._device(x) else x.new_empty(x.shape, device=self._device(x))
        return own, lambda: own.to(device) if out is None else out if out is own else out.copy_(own)

    def _all_reduce(self, x: Tensor, out: Tensor | None, overlaps: bool, op: Any = None) -> Started:
        total, result = self._buffer(x, out)
        if total is not x:
            total.copy_(x)
        return self._reduce_in_place(total, dist.ReduceOp.SUM if op is None else op, overlaps), result

    def _broadcast(self, transfer: Transfer, x: Tensor, out: Tensor | None, overlaps: bool) -> Started:
        (target, result), src = self._buffer(x, out), transfer.senders[0]
        if src == self.rank:
            target.copy_(x)
        return self._broadcast_in_place(as_bytes(target), src, overlaps), result

    def _reduce_in_place(self, total: Tensor, op: Any, overlaps: bool) -> Any:
        return dist.all_reduce(total, op, group=self.process_group, async_op=overlaps)

    def _broadcast_in_place(self, data: Tensor, src: int, overlaps: bool) -> Any:
        return dist.broadcast(data, self.ranks[src], group=self.process_group, async_op=overlaps)

    def _send_parts(self, received: Tensor, sent: Tensor, received_lengths: list[int], sent_lengths: list[int]) -> Any:
        group = self.process_group
        return dist.all_to_all_single(received, sent, received_lengths, sent_lengths, group=group, async_op=True)

    def _exchange(self, transfer: Transfer, x: Tensor, out: Tensor | None, header: str | None = None) -> Started:
        """Send each peer its part, behind any `header`."""
        me, device, lead = self.rank, self._device(x), 0 if header is None else HEADER_BYTES
        code = b"" if header is None else encode_header(header)

        def length(sender: int, receiver: int) -> int:
            return lead + math.prod(transfer.part(sender, receiver)) * transfer.itemsize

        sent_lengths = [0 if peer == me else length(me, peer) for peer in self._order]
        received_lengths = [0 if peer == me else lead + self.room if lead else length(peer, me) for peer in self._order]
        sent, received = (
            torch.empty(sum(n), dtype=torch.uint8, device=device) for n in (sent_lengths, received_lengths)
        )
        outgoing = transfer.outgoing(x, me)
        for peer, start in self._places(sent_lengths):
            if lead:
                sent[start : start + lead].copy_(torch.frombuffer(bytearray(code), dtype=torch.uint8))
            if length(me, peer) > lead:
                _view(sent, start + lead, transfer.part(me, peer), transfer).copy_(outgoing[peer])
        work = self._send_parts(received, sent, received_lengths, sent_lengths)

        def result() -> Tensor:
            starts = dict(self._places(received_lengths))
            if lead:
                codes = {peer: received[at : at + lead].cpu().numpy().tobytes() for peer, at in starts.items()}
                if any(theirs != code for theirs in codes.values()):
                    raise mismatch(self.ranks, [decode_header(codes.get(peer, code)) for peer in range(self.size)])
            parts = [
                outgoing[me] if peer == me else _view(received, starts[peer] + lead, transfer.part(peer, me), transfer)
                for peer in transfer.senders
            ]
            target = x.new_empty(transfer.shape) if out is None else out
            return transfer.combine([part.to(x.device) for part in parts], target)

        return work, result

    def _places(self, lengths: list[int]) -> list[tuple[int, int]]:
        """Each peer, and where its message starts in a buffer of these `lengths`."""
        return [(peer, at) for peer, at in zip(self._order, accumulate([0, *lengths])) if peer != self.rank]

    def _wait(self, work: Any, on_gpu: bool, call: int, header: str) -> None:
        if work is None:  # it ran on the current stream
            return
        if on_gpu:  # orders the current stream after the transfer; the host goes on
            work.wait()
            return
        # Short waits, because gloo's own ignores Ctrl-C and cannot tell that a peer has returned.
        start = time.monotonic()
        while True:
            try:
                work.wait(_POLL)
                return
            except RuntimeError:
                if work.is_completed():
                    break
            self._report_arrival(call)
            self._check_peers(call, header)
            if time.monotonic() - start > self._timeout:
                raise timed_out(self._missing(call), self._timeout, header)
        try:
            work.wait()
        except RuntimeError as error:
            expired = time.monotonic() - start >= self._timeout - POLL_SECONDS
            self._report_arrival(call)
            time.sleep(3 * POLL_SECONDS)  # for the other survivors to report too
            self._check_peers(call, header)
            missing = self._missing(call)
            if expired:
                raise timed_out(missing, self._timeout, header) from error
            raise ReplicaLostError(
                f"lost the connection to {name_replicas(missing)} in {header}; see its own output for why"
            ) from error

    def _check_peers(self, call: int, header: str) -> None:
        if self._departures is not None:
            self._departures.check(self.ranks, self.key, call, header)

    def _arrivals(self, rank: int, added: int) -> int:
        """Add to the store's count of how far `rank` has come. 0 if the store's host is gone."""
        with contextlib.suppress(RuntimeError):
            return int(default_store().add(f"poptorch_shard/{self.key}/{rank}", added))
        return 0

    def _report_arrival(self, call: int) -> None:
        if call > self._reported_call:
            self._arrivals(self.ranks[self.rank], call - self._reported_call)
            self._reported_call = call

    def _missing(self, call: int) -> list[int]:
        """The peers that have not reported waiting in `call`; all peers if that singles out none."""
        peers = [rank for rank in self.ranks if rank != self.ranks[self.rank]]
        return [rank for rank in peers if self._arrivals(rank, 0) < call] or peers
