"""What a collective asks of the tensor that the user gives as `out=`."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from .compat import has_memory, has_tangent
from .cuts import dtype_name
from .errors import ShardValueError


def check_out(out: Tensor, x: Tensor, shape: Sequence[int]) -> None:
    """Raise unless `out` can take a result of `shape` that comes from `x`."""
    if out.shape != shape or out.dtype != x.dtype or (not (out.is_cpu and x.is_cpu) and out.device != x.device):
        raise ShardValueError(
            f"out is {dtype_name(out.dtype)} {tuple(out.shape)} on {out.device}, but the result is "
            f"{dtype_name(x.dtype)} {tuple(shape)} on {x.device}; pass such a tensor, or no out"
        )
    if ((x.requires_grad or out.requires_grad) and torch.is_grad_enabled()) or has_tangent(x):
        raise ShardValueError(
            "a call with out= has no gradient; detach the tensors, use torch.no_grad(), or pass no out"
        )


def check_writable(out: Tensor) -> None:
    """Raise where torch would, which it does only after the transfer, and on this member alone."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ShardValueError("out was made under torch.inference_mode(), and is read-only here; pass its clone()")
    if out.numel() and any(size > 1 and not stride for size, stride in zip(out.shape, out.stride())):
        raise ShardValueError(f"out is expanded, with strides {out.stride()}; pass its contiguous()")


def can_fill(out: Tensor, x: Tensor, in_place: bool) -> bool:
    """Whether a back end can write to `out` as it goes. If not, the result is copied there, with torch's own checks."""
    if not (has_memory(out) and has_memory(x)):
        return False
    if not out.is_contiguous() or out.is_neg() or out.is_conj() or not out.data_ptr():
        return False
    if in_place and out is x:
        return True
    first, second = sorted((t.untyped_storage() for t in (out, x)), key=lambda storage: storage.data_ptr())
    return first.data_ptr() + first.nbytes() <= second.data_ptr()  # NumPy's may overlap
