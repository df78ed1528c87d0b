"""NCCL's native collectives, on the tensor's device, with no host copy and no synchronisation.

Buffers live until the result is taken, which first orders the current stream after NCCL's. So the caching
allocator cannot reuse one while a transfer reads it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..cuts import Shape
from .distributed import DistributedChannel, Started
from .transfer import Transfer

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SUMMABLE = (*_FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64)


def _renamed(new: str, old: str) -> Any:
    return getattr(dist, new, None) or getattr(dist, old)


def _front(row: Tensor, shape: Shape) -> Tensor:
    return row[: math.prod(shape)].view(shape)


def _bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


class NcclChannel(DistributedChannel):
    """Uneven parts are padded. Maxima, which NCCL may strip of NaN, and other dtypes use the all-to-all."""

    name = "nccl"

    def _device(self, x: Tensor) -> torch.device:
        return x.device if x.is_cuda else torch.device("cuda", torch.cuda.current_device())

    def _start(self, transfer: Transfer, x: Tensor) -> Started:
        if x.device == self._device(x) and any(math.prod(shape) for shape in transfer.inputs):
            if transfer.op == "all_gather":
                return self._all_gather(transfer, x)
            if transfer.op == "broadcast":
                return self._broadcast(transfer, x)
            if transfer.reduce == "sum" and x.dtype in _SUMMABLE:
                return self._all_reduce(x) if transfer.split is None else self._reduce_scatter(transfer, x)
        return self._exchange(transfer, x)

    def _is_plain(self, dim: int | None, shapes: list[Shape]) -> bool:
        """Whether equal parts lie one after the other in NCCL's order, so that they need no packing."""
        return not dim and len(set(shapes)) == 1 and self._order == sorted(self._order)

    def _all_gather(self, transfer: Transfer, x: Tensor) -> Started:
        assert transfer.join is not None
        shapes, plain = transfer.inputs, self._is_plain(transfer.join.dim, transfer.inputs)
        sent = x.new_empty(max(map(math.prod, shapes)))
        _front(sent, shapes[self.rank]).copy_(x)
        received = x.new_empty(transfer.shape if plain else (self.size, len(sent)))
        gather = _renamed("all_gather_single", "all_gather_into_tensor")
        work = gather(_bytes(received), _bytes(sent), group=self.process_group, async_op=True)

        def result() -> Tensor:
            if plain:
                return received
            parts = [_front(received[self._order.index(peer)], shapes[peer]) for peer in transfer.senders]
            return transfer.combine(parts, sent.new_empty(transfer.shape))

        return work, result

    def _reduce_scatter(self, transfer: Transfer, x: Tensor) -> Started:
        assert transfer.split is not None
        width = max(map(math.prod, transfer.outputs))
        if self._is_plain(transfer.split.dim, transfer.outputs):
            sent = x.resolve_neg().contiguous()
        else:
            sent, parts = x.new_zeros(self.size, width), transfer.outgoing(x, self.rank)
            for row, peer in zip(sent, self._order):
                _front(row, transfer.outputs[peer]).copy_(parts[peer])
        received = x.new_empty(width)
        scatter = _renamed("reduce_scatter_single", "reduce_scatter_tensor")
        work = scatter(received, sent.view(-1), group=self.process_group, async_op=True)
        return work, lambda _alive=sent: _front(received, transfer.shape).detach()

    def _broadcast(self, transfer: Transfer, x: Tensor) -> Started:
        out, src = x.new_empty(x.shape).copy_(x), self.ranks[transfer.senders[0]]
        return dist.broadcast(_bytes(out), src, group=self.process_group, async_op=True), lambda: out
