"""The one place that multiplies local matrices, and chooses the kernel for it.

torch gives float32 products to MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN, in the same wheel, is up to
twice as fast there. The choice follows from the CPU, the dtype, the sizes and the strides, and never from a timing, so
runs repeat and replicas agree. Both kernels keep full float32 precision.

In bfloat16 torch takes oneDNN by itself, which rearranges the weight at every call. For one row, as in generation,
torch's own loop takes 0.6 of that time.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..collectives import compat
from ..collectives.compat import is_compiling
from ..collectives.compile.graphs import in_graph, onednn_op
from ..compat.torch import (
    is_any_autocast_enabled,
    is_in_graph,
    is_onednn_enabled,
    is_ordinary_tensor,
    is_transformed,
    set_onednn_enabled,
    unsafe_view,
)

LEAST_WORK = 1 << 21  # multiplications. A call of oneDNN costs 15 to 50 µs more, and a new shape 1 ms once.
LARGE_WEIGHT = 1 << 19  # elements. oneDNN reads such a weight faster, which is what takes the time of a few rows.
_USES_OF_A_COPY = 64  # how often each element must be used, to pay for copying an operand
_LARGEST_SHUFFLE = 1 << 22  # elements. Beyond the caches, all ways to transpose are as slow.


def _mkl_is_slow() -> bool:
    cpu = Path("/proc/cpuinfo")
    if not (torch.backends.mkl.is_available() and compat.ONEDNN_LINEAR is not None and cpu.exists()):
        return False
    with cpu.open() as file:
        first_core = file.read(8192)
    return "AuthenticAMD" in first_core and " avx512bw" in first_core


PREFERS_ONEDNN = _mkl_is_slow()
HAS_FAST_ROWS = PREFERS_ONEDNN and torch.__version__ >= "2.13"  # where that loop has been measured


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, on the faster kernel."""
    if is_compiling():
        return in_graph(linear, x, weight, bias)
    if x.dtype is torch.bfloat16 and _suits_own_loop(x, weight):
        return _without_onednn(x, weight, bias)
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


def may_need_function(multiplications: int) -> bool:
    """Whether such a product may go to oneDNN, whose gradients take an autograd Function in Python."""
    return PREFERS_ONEDNN and multiplications >= LEAST_WORK


def _suits_onednn(x: Tensor, matrix: Tensor, outer_dim: int, bias: Tensor | None = None) -> bool:
    """Whether oneDNN is the faster one for `x` times `matrix`, whose `outer_dim` is the result's last."""
    if not PREFERS_ONEDNN or x.dtype is not torch.float32 or not x.is_cpu or len(shape := matrix.shape) != 2:
        return False
    width, inner, elements = shape[outer_dim], shape[1 - outer_dim], x.numel()
    is_small = elements * width < LEAST_WORK and (inner * width < LARGE_WEIGHT or not elements)
    # For one row inductor writes a loop in the op's place, so there is no call to pay for. See `lower_linear`.
    if is_small and not (is_in_graph(x) and elements == inner and matrix.stride(1 - outer_dim) == 1):
        return False
    if inner < 2 or width < 2:  # the strides of such a matrix can be anything
        return False
    if not is_ordinary_tensor(x) or not x.ndim or x.shape[-1] != inner or (bias is not None and bias.shape != (width,)):
        return False  # torch's errors are clearer
    for operand in (matrix,) if bias is None else (matrix, bias):
        if operand.dtype is not torch.float32 or not operand.is_cpu or not is_ordinary_tensor(operand):
            return False
    if width < _USES_OF_A_COPY and not x.is_contiguous():
        return False
    if elements < _USES_OF_A_COPY * inner and not _is_dense(matrix):
        return False
    return is_onednn_enabled() and not is_any_autocast_enabled() and not is_transformed()


def _suits_own_loop(x: Tensor, weight: Tensor) -> bool:
    if not HAS_FAST_ROWS or not x.is_cpu or is_in_graph(x) or x.shape[-1:] != (x.numel(),):
        return False
    return x.is_contiguous() and weight.is_contiguous() and is_onednn_enabled()


def _without_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch has only a switch for the whole process. A thread that finds it off leaves it alone, so it ends up on."""
    try:
        set_onednn_enabled(False)
        return F.linear(x, weight, bias)
    finally:
        set_onednn_enabled(True)


def _on_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or getattr(bias, "requires_grad", False)):
        return _Linear.apply(x, weight, bias)  # type: ignore[no-any-return, no-untyped-call]
    return _onednn(x, weight, bias)


def _is_dense(matrix: Tensor) -> bool:
    rows, columns = matrix.shape
    return matrix.stride() in ((columns, 1), (1, rows))


def _contiguous(x: Tensor) -> Tensor:
    """That of a matrix. Shuffling one pixel's channels transposes with vector units, in a third of `copy_`'s time."""
    if x.is_contiguous():
        return x
    if is_in_graph(x) or not _is_dense(x) or x.is_neg() or (count := x.numel()) > _LARGEST_SHUFFLE:
        return x.contiguous()
    return F.channel_shuffle(x.as_strided((1, count, 1, 1), (count, 1, count, count)), x.shape[1]).view(x.shape)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _is_dense(weight):  # on a matrix with gaps, oneDNN is a thousand times slower
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    flat = _contiguous(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))
    run = onednn_op if is_in_graph(x) else compat.onednn_linear
    out = run(flat, weight, None if bias is None else bias.contiguous())
    return out if x.ndim == 2 else unsafe_view(out, (*x.shape[:-1], weight.shape[0]))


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
