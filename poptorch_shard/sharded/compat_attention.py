"""torch's private attention ops, which unlike the public function return each query's log-sum-exp.

The CPU's were checked on torch 2.13. CUDA's were written against its source, and have run only on meta tensors.
"""

from __future__ import annotations

from typing import Any

import torch

_aten = torch.ops.aten


def _op(name: str) -> Any:
    return getattr(_aten, name).default if hasattr(_aten, name) else None


# From torch 2.3. They need one width for keys and values, and die on empty tensors.
cpu_forward = _op("_scaled_dot_product_flash_attention_for_cpu")
cpu_backward = _op("_scaled_dot_product_flash_attention_for_cpu_backward")

# Before torch 2.1 they have other arguments, and no scale.
_HAS_SCALE = torch.__version__ >= "2.1"
cuda_forward: Any = _op("_scaled_dot_product_efficient_attention") if _HAS_SCALE else None
cuda_backward: Any = _op("_scaled_dot_product_efficient_attention_backward") if _HAS_SCALE else None
CUDA_WIDTH_MULTIPLE = 8
CUDA_QUERY_MULTIPLE = 1 if torch.version.hip else 32  # to which the log-sum-exp is padded
