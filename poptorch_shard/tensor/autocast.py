"""Where autocast runs an operator in float32, a rule that is made of other operators must do the same."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from ..collectives.cuts import WIDER
from ..compat.torch import autocast_dtype, has_autocast_rule

T = TypeVar("T")
_SAME_NAME = """prod cumsum cumprod logsumexp softmax log_softmax layer_norm rms_norm group_norm cdist
    cosine_similarity adaptive_max_pool3d adaptive_avg_pool3d avg_pool3d"""
# By a rule's name, its operator. On each kind of device, autocast either leaves that alone or gives it float32.
OPERATORS = {
    **{name: name for name in _SAME_NAME.split()},
    **dict.fromkeys(("norm", "linalg.norm", "linalg.vector_norm"), "linalg_vector_norm"),
    "adaptive_max_pool3d_with_indices": "adaptive_max_pool3d",
}


def promoted(value: T, operator: str) -> T:
    """An argument of `operator`, as autocast would pass it."""
    x: Any = value
    is_cast = getattr(x, "dtype", None) in WIDER and autocast_dtype(x.device.type) is not None
    return x.to(torch.float32) if is_cast and has_autocast_rule(operator, x.device.type) else value
