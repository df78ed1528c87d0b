"""Collectives over a torch.distributed process group.

gloo lacks or gets wrong many dtypes, layouts and sizes, differently in each torch version. Its all-to-all of
flat bytes is right in all of them, so that carries the parts, and each member combines its own.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from datetime import timedelta
from typing import Any, Callable, Sequence, Tuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat import default_store
from ..cuts import Shape
from ..errors import ReplicaLostError, mismatch, name_replicas
from .channel import HEADER_BYTES, POLL_SECONDS, STACK, Channel, Pending, decode_header, encode_header, timed_out
from .departures import Departures
from .refusals import Refusals, StoreLostError
from .transfer import Transfer

Started = Tuple[Any, Callable[[], Tensor]]  # torch's Work, and what makes the result once that is done

_POLL = timedelta(seconds=POLL_SECONDS)
# From this size, gloo's own all-reduce and broadcast beat sending a copy of the tensor to each of several peers.
_RING_BYTES = 1 << 18
_RING_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


def as_bytes(contiguous: Tensor) -> Tensor:
    """A flat view of a tensor's memory."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def flat_buffer(
    transfer: Transfer, shapes: Sequence[Shape], device: torch.device
) -> tuple[Tensor, list[int], Callable[[Tensor], list[Tensor]]]:
    """Bytes for tensors of `shapes`, the length of each, and a function that views such bytes as them."""
    counts = [math.prod(shape) for shape in shapes]

    def views(data: Tensor) -> list[Tensor]:
        flat = data.view(transfer.dtype).split_with_sizes(counts)
        return [piece.view(shape) for piece, shape in zip(flat, shapes)]

    lengths = [count * transfer.itemsize for count in counts]
    return torch.empty(sum(lengths), dtype=torch.uint8, device=device), lengths, views


class DistributedChannel(Channel):
    """A gloo group, and the parts that NCCL shares with it. Members may be in any order."""

    name, overlaps = "gloo", True

    def __init__(
        self, process_group: dist.ProcessGroup, ranks: tuple[int, ...], timeout: float, departures: Departures | None
    ) -> None:
        super().__init__(ranks, ranks.index(dist.get_rank()))
        self.process_group = process_group
        self.compares_headers = os.environ.get("POPTORCH_SHARD_CHECK", "0") not in ("", "0")
        # For each rank of the process group, its position here.
        self._order = [ranks.index(dist.get_global_rank(process_group, i)) for i in range(self.size)]
        self._timeout, self._departures = timeout, departures
        self._reported_call = 0
        self.header_carrier: DistributedChannel | None = None  # another channel of these members, to compare them on
        self.start_log("unconnected")
        self._left_out = False  # whether the others may have made a call that this member did not

    def start_log(self, token: str) -> None:
        """Begin to log refusals. `token` is equal on all members, and tells the channel from earlier ones."""
        self._refusals = Refusals(f"{token}/{self.key}", self.ranks[self.rank], self.size)

    def _run(self, transfer: Transfer, x: Tensor, out: Tensor | None) -> Tensor:
        return self._checked_start(transfer, x, out, overlaps=False)()

    def start(self, transfer: Transfer, x: Tensor, out: Tensor | None) -> Pending:
        pending: Pending = self.run(transfer, x, out, self._checked_start)
        return pending

    def _checked_start(self, transfer: Transfer, x: Tensor, out: Tensor | None, overlaps: bool = True) -> Pending:
        if self.compares_headers:
            self._compare_headers(self._header(transfer))
        elif self._left_out:
            self._wait_until_in_step(transfer.header)
        work, result = self._start(transfer, x, out, overlaps)
        call, on_gpu = self.calls, self._device(x).type != "cpu"

        def wait() -> Tensor:
            try:
                self._wait(work, on_gpu, call, transfer.header)
                return result()
            except BaseException as error:
                self._interrupted(error)
                raise

        return wait

    def _leave_out(self, transfer: Transfer, x: Tensor, out: None) -> None:
        if self.compares_headers:
            self._compare_headers(self._header(transfer))
        elif self.size > 1:
            self._left_out = True
            self._refusals.write(self.calls, transfer.header)

    def _meet_others(self, transfer: Transfer, x: Tensor, out: None) -> None:
        """No transfer uses gloo's all-gather, which so cannot pair with another call's bytes. Both would just wait."""
        header, call = self._header(transfer), self.calls
        if self.compares_headers:
            return self._compare_headers(header)
        if self._left_out:
            self._wait_until_in_step(header)

        def check_others() -> None:
            if any(self._arrivals(rank, 0) == call for rank in self.ranks):  # only those in a transfer report that
                self._refusals.write(call, header)
                raise ReplicaLostError(f"others wait in another call while this replica waits in {header}")

        with torch.inference_mode(False):
            mine = torch.frombuffer(bytearray(encode_header(header)), dtype=torch.uint8).to(self._device(x))
            rows = [torch.empty_like(mine) for _ in self.ranks]
            work = dist.all_gather(rows, mine, group=self.process_group, async_op=True)
        self._wait(work, not mine.is_cpu, call, header, check_others)
        if not all(torch.equal(row, mine) for row in rows):
            headers = dict(zip(self._order, (decode_header(bytes(row.tolist())) for row in rows)))
            raise mismatch(self.ranks, [headers[position] for position in range(self.size)])

    def _wait_until_in_step(self, header: str) -> None:
        """Return once all members have left out the calls that this one has."""
        start = time.monotonic()
        while True:
            self._refusals.check(self.calls - 1)
            agreed = self._refusals.unanswered()
            if not agreed:
                self._left_out = False
                return
            self._check_peers(self.calls, header, made=self.calls - 1)
            waited = time.monotonic() - start
            if waited > self._timeout:
                raise timed_out([rank for rank in self.ranks if rank not in agreed], self._timeout, header)
            time.sleep(min(waited, POLL_SECONDS))

    def _compare_headers(self, header: str) -> None:
        mine = torch.frombuffer(bytearray(encode_header(header)), dtype=torch.uint8)
        carrier = self.header_carrier or self
        work, result = carrier._exchange(Transfer(STACK, (HEADER_BYTES,), torch.uint8, self.size, self.rank), mine)
        self._wait(work, carrier._device(mine).type != "cpu", self.calls, header)
        headers = result()
        if not bool((headers == mine).all()):
            raise mismatch(self.ranks, [decode_header(bytes(row)) for row in headers.tolist()])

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

    def _exchange(self, transfer: Transfer, x: Tensor, out: Tensor | None = None) -> Started:
        me, order, device = self.rank, self._order, self._device(x)
        sending = [(0,) if peer == me else transfer.part(me, peer) for peer in order]
        sent, sent_lengths, sent_views = flat_buffer(transfer, sending, device)
        receiving = [(0,) if peer == me else transfer.part(peer, me) for peer in order]
        received, received_lengths, received_views = flat_buffer(transfer, receiving, device)
        outgoing = transfer.outgoing(x, me)
        for peer, view in zip(order, sent_views(sent)):
            if view.numel():
                view.copy_(outgoing[peer])
        work = self._send_parts(received, sent, received_lengths, sent_lengths)

        def result() -> Tensor:
            parts = {**dict(zip(order, received_views(received.to(x.device)))), me: outgoing[me]}
            target = x.new_empty(transfer.shape) if out is None else out
            return transfer.combine([parts[peer] for peer in transfer.senders], target)

        return work, result

    def _wait(self, work: Any, on_gpu: bool, call: int, header: str, while_waiting: Any = None) -> None:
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
            while_waiting() if while_waiting else self._report_arrival(call)
            self._check_peers(call, header, made=call)
            if time.monotonic() - start > self._timeout:
                raise timed_out(self._missing(call), self._timeout, header)
        try:
            work.wait()
        except RuntimeError as error:
            expired = time.monotonic() - start >= self._timeout - POLL_SECONDS
            self._report_arrival(call)
            time.sleep(3 * POLL_SECONDS)  # for the other survivors to report too
            self._check_peers(call, header, made=call)
            missing = self._missing(call)
            if expired:
                raise timed_out(missing, self._timeout, header) from error
            raise ReplicaLostError(
                f"lost the connection to {name_replicas(missing)} in {header}; see its own output for why"
            ) from error

    def _check_peers(self, call: int, header: str, made: int) -> None:
        """Raise if a peer has left before `call`, or if the members disagree on one of the first `made` calls."""
        try:
            if self._departures is not None:
                self._departures.check(self.ranks, self.key, call, header)
        finally:  # read last: a peer writes here before it leaves, and this names the cause
            with contextlib.suppress(StoreLostError):  # its host may have finished, which need not stop a transfer
                self._refusals.check(made)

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
