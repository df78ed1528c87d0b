"""NCCL's native collectives, on the tensor's device, with no host copy and no synchronisation.

Buffers live until the result is taken, which first orders the current stream after NCCL's. So the caching
allocator cannot reuse one while a transfer reads it. A call that overlaps nothing asks for no such second stream.
The members' hosts compare each call before they queue it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..cuts import Shape
from .distributed import DistributedChannel, Started, as_bytes
from .transfer import Transfer

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SUMMABLE = (*_FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64)


def _renamed(new: str, old: str) -> Any:
    return getattr(dist, new, None) or getattr(dist, old)


def _front(row: Tensor, shape: Shape) -> Tensor:
    return row[: math.prod(shape)].view(shape)


class NcclChannel(DistributedChannel):
    """Uneven parts are padded. Dtypes that NCCL cannot reduce use the all-to-all."""

    name = "nccl"

    def _device(self, x: Tensor) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if x.is_cpu else x.device

    def _start(self, transfer: Transfer, x: Tensor, out: Tensor | None, overlaps: bool) -> Started:
        if x.device != self._device(x):  # only where gloo cannot connect. One copy goes to the GPU, and one comes back.
            work, result = self._start(transfer, x.to(self._device(x)), None, overlaps)
            return work, lambda: result().to(x.device) if out is None else out.copy_(result())
        if any(math.prod(shape) for shape in transfer.inputs):
            if transfer.op == "all_gather":
                return self._all_gather(transfer, x, out, overlaps)
            if transfer.op == "broadcast":
                return self._broadcast(transfer, x, out, overlaps)
            if transfer.reduce is not None and x.dtype in _SUMMABLE:
                if transfer.split is not None:
                    return self._reduce_scatter(transfer, x, out, overlaps)
                return (self._all_reduce if transfer.reduce == "sum" else self._maximum)(x, out, overlaps)
        return self._exchange(transfer, x, out)

    def _is_plain(self, dim: int | None, shapes: list[Shape]) -> bool:
        """Whether equal parts lie one after the other in NCCL's order, so that they need no packing."""
        return not dim and len(set(shapes)) == 1 and self._order == sorted(self._order)

    def _all_gather(self, transfer: Transfer, x: Tensor, out: Tensor | None, overlaps: bool) -> Started:
        assert transfer.join is not None
        shapes, plain = transfer.inputs, self._is_plain(transfer.join.dim, transfer.inputs)
        width = max(map(math.prod, shapes))
        if x.numel() == width:
            sent = x.resolve_conj().resolve_neg().contiguous()
        else:
            _front(sent := x.new_empty(width), shapes[self.rank]).copy_(x)
        target = x.new_empty(transfer.shape) if out is None else out
        received = target if plain else x.new_empty(self.size, width)
        gather = _renamed("all_gather_single", "all_gather_into_tensor")
        work = gather(as_bytes(received), as_bytes(sent), group=self.process_group, async_op=overlaps)

        def result(_alive: Tensor = sent) -> Tensor:
            if plain:
                return target
            parts = [_front(received[self._order.index(peer)], shapes[peer]) for peer in transfer.senders]
            return transfer.combine(parts, target)

        return work, result

    def _reduce_scatter(self, transfer: Transfer, x: Tensor, out: Tensor | None, overlaps: bool) -> Started:
        assert transfer.split is not None
        shapes, width = transfer.outputs, max(map(math.prod, transfer.outputs))
        if self._is_plain(transfer.split.dim, shapes):
            sent = x.resolve_neg().contiguous()
        else:
            parts, is_even = transfer.outgoing(x, self.rank), len(set(shapes)) == 1
            sent = x.new_empty((self.size, *shapes[0]) if is_even else (self.size, width))
            if is_even:
                torch.stack([parts[peer] for peer in self._order], out=sent)
            else:  # what the padding adds up to is dropped
                for row, peer in zip(sent, self._order):
                    _front(row, shapes[peer]).copy_(parts[peer])
        received = out.view(-1) if out is not None and out.numel() == width else x.new_empty(width)
        scatter = _renamed("reduce_scatter_single", "reduce_scatter_tensor")
        work = scatter(received, sent.view(-1), group=self.process_group, async_op=overlaps)

        def result(_alive: Tensor = sent) -> Tensor:
            own = _front(received, transfer.shape).detach()
            return own if out is None else out if out.numel() == width else out.copy_(own)

        return work, result

    def _maximum(self, x: Tensor, out: Tensor | None, overlaps: bool) -> Started:
        if not x.is_floating_point():
            return self._all_reduce(x, out, overlaps, dist.ReduceOp.MAX)
        both = x.new_empty(2, *x.shape)  # NCCL may drop a NaN, so a second row says where there is one
        both[0], both[1] = x, x.isnan()
        work, _ = self._all_reduce(both, both, overlaps, dist.ReduceOp.MAX)
        target = x.new_empty(x.shape) if out is None else out
        return work, lambda: target.copy_(both[0]).masked_fill_(both[1].bool(), math.nan)
