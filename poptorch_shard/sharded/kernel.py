"""The one place that multiplies local matrices, and chooses the kernel for it.

torch gives float32 products to MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN, in the same wheel, is up to
twice as fast there. The choice follows from the CPU, the dtype, the sizes and the strides, and never from a timing, so
runs repeat and replicas agree. Both kernels keep full float32 precision.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..collectives import compat
from ..collectives.compat import is_compiling
from ..collectives.graphs import in_graph, onednn_op

LEAST_WORK = 1 << 22  # multiplications. A call of oneDNN costs 15 to 50 µs more, and a new shape 1 ms once.
_FEWEST_ROWS = 8  # fewer count as this many, since reading the weight is then what takes the time
_USES_OF_A_COPY = 64  # how often each element must be used, to pay for copying an operand


def _mkl_is_slow() -> bool:
    cpu = Path("/proc/cpuinfo")
    if not (torch.backends.mkl.is_available() and compat.ONEDNN_LINEAR is not None and cpu.exists()):
        return False
    with cpu.open() as file:
        first_core = file.read(8192)
    return "AuthenticAMD" in first_core and " avx512bw" in first_core


PREFERS_ONEDNN = _mkl_is_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, on the faster kernel."""
    if is_compiling():
        return in_graph(linear, x, weight, bias)
    return _on_onednn(x, weight, bias) if _suits_onednn(x, weight, 0, bias) else F.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, on the faster kernel."""
    if is_compiling():
        return in_graph(matmul, a, b)
    return _on_onednn(a, b.T, None) if _suits_onednn(a, b, 1) else a @ b


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b` for matrices, with no temporary much larger than `b`."""
    if not _suits_onednn(a, b, 1):
        total.addmm_(a, b)
        return
    rows = max(len(b) // 2, _USES_OF_A_COPY)
    for start in range(0, len(a), rows):
        total[start : start + rows].add_(matmul(a[start : start + rows], b))


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """That of `linear`, in the weight's own layout, or autograd would copy it."""
    grad, x = (t.flatten(0, -2) if t.ndim > 1 else t[None] for t in (grad, x))  # [rows, out] and [rows, in]
    if weight.stride(0) < weight.stride(1):
        return matmul(x.mH, grad).T
    return matmul(grad.T, x.conj())


def _suits_onednn(x: Tensor, matrix: Tensor, outer_dim: int, bias: Tensor | None = None) -> bool:
    """Whether oneDNN is the faster one for `x` times `matrix`, whose `outer_dim` is the result's last."""
    if not PREFERS_ONEDNN or x.dtype is not torch.float32 or not x.is_cpu or matrix.ndim != 2 or not x.ndim:
        return False
    width, inner = matrix.shape[outer_dim], matrix.shape[1 - outer_dim]
    if x.numel() * width < LEAST_WORK and (_FEWEST_ROWS * inner * width < LEAST_WORK or not x.numel()):
        return False
    operands = (x, matrix) if bias is None else (x, matrix, bias)
    if min(inner, width) < 2:  # the strides of such a matrix can be anything
        return False
    if x.shape[-1] != inner or (bias is not None and bias.shape != (width,)):  # torch's errors are clearer
        return False
    for operand in operands:
        if operand.dtype is not torch.float32 or not operand.is_cpu or not compat.is_plain(operand):
            return False
    if width < _USES_OF_A_COPY and not x.is_contiguous():
        return False
    if x.numel() < _USES_OF_A_COPY * inner and not _is_dense(matrix):
        return False
    return bool(torch.backends.mkldnn.enabled) and not compat.is_any_autocast_enabled() and not compat.is_transformed()


def _on_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or getattr(bias, "requires_grad", False)):
        return _Linear.apply(x, weight, bias)  # type: ignore[no-any-return, no-untyped-call]
    return _onednn(x, weight, bias)


def _is_dense(matrix: Tensor) -> bool:
    return matrix.stride() in ((matrix.shape[1], 1), (1, matrix.shape[0]))


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _is_dense(weight):  # on a matrix with gaps, oneDNN is a thousand times slower
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    flat = x.reshape(-1, x.shape[-1]).contiguous() if x.ndim != 2 else x.contiguous()
    run = onednn_op if compat.is_in_graph(x) else compat.onednn_linear
    out = run(flat, weight, None if bias is None else bias.contiguous())
    return out if x.ndim == 2 else compat.view_of_new(out, (*x.shape[:-1], weight.shape[0]))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wanted = ctx.needs_input_grad
        ctx.save_for_backward(x if wanted[1] else None, weight)
        return _on_onednn(x, weight, bias)

    @staticmethod
    @compat.eager
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            matmul(grad, weight) if wanted[0] else None,
            weight_gradient(grad, x, weight) if wanted[1] else None,
            grad.sum_to_size(len(weight)) if wanted[2] else None,
        )
