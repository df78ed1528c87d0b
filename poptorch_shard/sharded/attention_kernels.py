"""Attention of some queries to one block of keys, in a form that can be added up over blocks.

Forward also gives each query's log-sum-exp. Backward takes the output and the log-sum-exp over *all* blocks, and gives
this block's terms of the gradients. Tensors are `(batch, heads, length, width)`, not empty, with equally many heads.
A causal block is square.
"""

from __future__ import annotations

import math
import sys
from typing import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..collectives.cuts import WIDER
from ..compat import torch as compat


class Kernel:
    """Plain products, for any device and dtype. They hold all scores, so a block must be small."""

    longest = 512

    def forward(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""
        q, k, v = _widened(q, k, v)
        scores = _scores(q, k, is_causal, scale)
        lse = scores.logsumexp(-1)
        return scores.sub_(lse.unsqueeze(-1)).exp_() @ v, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_causal: bool, scale: float
    ) -> Sequence[Tensor]:
        """The terms of the gradients of `q`, `k` and `v`."""
        grad, q, k, v, out = _widened(grad, q, k, v, out)
        weights = _scores(q, k, is_causal, scale).sub_(lse.unsqueeze(-1)).exp_()
        of_scores = (grad @ v.mT).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(scale)
        return of_scores @ k, of_scores.mT @ q, weights.mT @ grad


class FusedOnCpu(Kernel):
    """torch's flash attention. Zeros make keys and values equally wide."""

    longest = sys.maxsize

    def forward(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        width = max(k.shape[-1], v.shape[-1])
        out, lse = compat.cpu_attention(*(_padded(x, width) for x in (q, k, v)), 0.0, is_causal, scale=scale)
        return out[..., : v.shape[-1]], lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_causal: bool, scale: float
    ) -> Sequence[Tensor]:
        width = max(k.shape[-1], v.shape[-1])
        padded = (_padded(x, width) for x in (grad, q, k, v, out))
        return _cropped(compat.cpu_attention_backward(*padded, lse, 0.0, is_causal, scale=scale), q, k, v)


class FusedOnCuda(Kernel):
    """torch's memory-efficient attention, which unlike its flash attention takes float32 and any width."""

    longest = sys.maxsize

    def forward(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = compat.cuda_attention(*map(_aligned, (q, k, v)), None, True, 0.0, is_causal, scale=scale)
        return out[..., : v.shape[-1]], lse[..., : q.shape[2]]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_causal: bool, scale: float
    ) -> Sequence[Tensor]:
        lse = F.pad(lse, (0, -lse.shape[-1] % compat.CUDA_ATTENTION_QUERY_MULTIPLE), value=math.inf).contiguous()
        seed = torch.zeros((), dtype=torch.long, device="cpu")  # only dropout reads it
        inputs = (*map(_aligned, (grad, q, k, v)), None, _aligned(out), lse, seed, seed)
        return _cropped(
            compat.cuda_attention_backward(*inputs, 0.0, [True, True, True, False], is_causal, scale=scale), q, k, v
        )


def kernel_for(x: Tensor, scale: float) -> Kernel:
    """The fastest one for this device and dtype."""
    if scale <= 0:  # the fused ones scale the -inf of a causal mask too
        return Kernel()
    if x.is_cpu and compat.cpu_attention is not None:
        return FusedOnCpu()
    if x.is_cuda and compat.cuda_attention is not None and x.dtype != torch.float64:
        has_dtype = x.dtype != torch.bfloat16 or torch.cuda.get_device_capability(x.device) >= (8, 0)
        if has_dtype and torch.backends.cuda.mem_efficient_sdp_enabled():
            return FusedOnCuda()
    return Kernel()


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [x.to(WIDER.get(x.dtype, x.dtype)) for x in tensors]


def _scores(q: Tensor, k: Tensor, is_causal: bool, scale: float) -> Tensor:
    scores = (q @ k.mT).mul_(scale)
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu_(1), -math.inf)
    return scores


def _padded(x: Tensor, width: int) -> Tensor:
    """The fused kernels take rows to be dense, without looking at their stride."""
    return (x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))).contiguous()


def _aligned(x: Tensor) -> Tensor:
    """With the heads of a position side by side, which CUDA's backward assumes of the output."""
    return _padded(x.transpose(1, 2), x.shape[-1] + -x.shape[-1] % compat.CUDA_ATTENTION_WIDTH_MULTIPLE).transpose(1, 2)


def _cropped(gradients: Sequence[Tensor], *inputs: Tensor) -> list[Tensor]:
    return [gradient[..., : x.shape[-1]] for gradient, x in zip(gradients, inputs)]
