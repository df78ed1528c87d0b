"""Keeps replicated weights equal along a tensor axis, where their gradients are equal only up to rounding.

Each replica computes those gradients for itself, and some of CUDA's kernels add in any order. All then take the first
one's. A gradient that differs by more than rounding is a fault of the model, and is left for the guard to report.
"""

from __future__ import annotations

import zlib
from typing import Iterator

import torch
from torch import Tensor, nn

from ..collectives.cuts import WIDER
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.pairs import MAXIMUM, Collective
from ..layout.mesh import is_running
from ..nn import fsdp
from ..nn.record import record_of
from .averaging import BUCKET_BYTES
from .guards import known_replicated

# What counts as rounding, in bfloat16 too: this much of a gradient's norm, plus this much of the largest one's.
# The second is for gradients that are nothing but rounding, such as a key bias's.
_OF_ITS_OWN, _OF_THE_LARGEST = 2e-2, 1e-4


@torch.no_grad()
def equalise_gradients(model: nn.Module) -> None:
    """Give all members of a tensor group the same bits, for the parameters that cannot be a user's own shards."""
    record = record_of(model)
    lines = [line for line in record.axes if line.size() > 1 and is_running(line)]
    if not lines:
        return
    known = known_replicated(model)
    found = {name: _values(p) for name, p in model.named_parameters() if p in known and p not in record.specs}
    grads = {name: grad for name, grad in found.items() if grad is not None}
    for line in lines:
        group = resolve(line)
        told = group.exchange({name: [grad.numel(), _checksum(grad)] for name, grad in grads.items()})
        unsure = [
            grad
            for name, grad in grads.items()
            if all(name in theirs and theirs[name][0] == grad.numel() for theirs in told)
            if not grad.is_cpu or any(theirs[name] != told[0][name] for theirs in told)
        ]
        if unsure:
            largest = torch.stack([_norm(grad).to(unsure[0].device) for grad in grads.values()]).max()
            for bucket in _buckets(unsure):
                _take_first(bucket, largest, group)


def _values(parameter: Tensor) -> Tensor | None:
    """The gradient's numbers, in its own memory."""
    if parameter.grad is None or parameter.grad.is_meta:
        return None
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        return parameter.grad.values()
    return fsdp.local_part(parameter.grad)


def _checksum(grad: Tensor) -> int:
    """It spares CPUs, whose gradients are nearly always equal, the transfer. A GPU would have to be waited for."""
    if not grad.is_cpu or not grad.numel():
        return 0
    flat = grad.detach().resolve_conj().contiguous().as_strided((grad.numel(),), (1,))
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def _norm(x: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dtype=WIDER.get(x.dtype))
    return norm.float()


def _buckets(grads: list[Tensor]) -> Iterator[list[Tensor]]:
    for kind in dict.fromkeys((grad.dtype, grad.device) for grad in grads):
        bucket, filled = [], 0
        for grad in (grad for grad in grads if (grad.dtype, grad.device) == kind):
            bucket.append(grad)
            filled += grad.numel() * grad.element_size()
            if filled >= BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
        if bucket:
            yield bucket


def _take_first(grads: list[Tensor], largest: Tensor, group: ActiveGroup) -> None:
    sizes = [grad.numel() for grad in grads]
    flat = torch.cat([grad.flatten() for grad in grads], out=grads[0].new_empty(sum(sizes)))
    flat = apply(Collective("broadcast", src=0), flat, group)
    firsts = [first.view(grad.shape) for first, grad in zip(flat.split_with_sizes(sizes), grads)]
    gaps = torch.stack([_norm(grad - first) for grad, first in zip(grads, firsts)])
    allowed = _OF_ITS_OWN * torch.stack(list(map(_norm, firsts))) + _OF_THE_LARGEST * largest.to(flat.device)
    are_faults = apply(MAXIMUM, (~(gaps <= allowed)).float(), group) > 0
    for grad, first, is_fault in zip(grads, firsts, are_faults):
        grad.copy_(torch.where(is_fault, grad, first))
