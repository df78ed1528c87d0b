"""What takes the place of attention in a trial, so that values still follow their inputs."""

from __future__ import annotations

import math
from typing import Any, Callable

from torch import nn


def attend(check: Callable[..., None], module: nn.Module, _: object, __: object, *args: Any, **options: Any) -> Any:
    """Each position's result depends on its own query, key and value. `check` sees the call."""
    check(module, *args, **options)
    query, key, value = args[:3]
    out = query.sum(3, keepdim=True).expand(*query.shape[:3], value.shape[3]) / math.sqrt(query.shape[3])
    if key.shape[2] == query.shape[2]:
        own = value + key.sum(3, keepdim=True) / math.sqrt(key.shape[3])
        out = out + own.repeat(1, query.shape[1] // key.shape[1], 1, 1)
    return out.to(value.dtype).transpose(1, 2).contiguous(), None
