"""accelerate's operations between processes, over the data axis. The members of a tensor group have equal values."""

from __future__ import annotations

import pickle
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..collectives.cuts import Cut, host_bytes
from ..collectives.errors import ShardValueError
from ..collectives.functions import apply
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE, MAXIMUM, Collective
from ..layout.mesh import Mesh


def on_tensors(function: Callable[[Tensor], Tensor], nested: Any, **options: Any) -> Any:
    """`nested` with `function` applied to each tensor in it."""
    from accelerate.utils import recursively_apply  # type: ignore[import-untyped, unused-ignore]

    return recursively_apply(function, nested, **options)


def has_only_tensors(nested: Any) -> bool:
    """Whether all its leaves are tensors."""
    try:
        on_tensors(lambda x: x, nested, error_on_other_type=True)
    except TypeError:
        return False
    return True


def exchange(value: Any, data: Mesh | None) -> list[Any]:
    """Every data replica's small JSON `value`."""
    return [value] if data is None else resolve(data).exchange(value)


def gather_rows(x: Tensor, data: Mesh | None) -> Tensor:
    """The data replicas' tensors, joined along dim 0, in which they may differ."""
    if data is None:
        return x
    x = torch.atleast_1d(x.detach())
    return apply(Collective("unshard", join=Cut(0, tuple(exchange(len(x), data)))), x, data)


def gather_items(items: Any, data: Mesh | None) -> Any:
    """The items of all data replicas' lists, as one list."""
    if data is None:
        return items
    own = torch.frombuffer(bytearray(pickle.dumps(items)), dtype=torch.uint8)
    parts = gather_rows(own, data).split(exchange(len(own), data))
    return [item for part in parts for item in pickle.loads(host_bytes(part))]


def reduce(x: Tensor, data: Mesh | None, reduction: str = "sum") -> Tensor:
    """The "sum", "mean" or "max" over the data replicas, as a new tensor. accelerate takes "none" for the sum too."""
    if reduction not in ("sum", "mean", "max", "none"):
        raise ShardValueError(f'reduction must be "sum", "mean", "max" or "none", got {reduction!r}')
    if data is None:
        return x.clone()
    total = apply(MAXIMUM if reduction == "max" else ALL_REDUCE, x.detach(), data)
    return total / data.size() if reduction == "mean" else total


def pad_to_longest(x: Tensor, data: Mesh | None, dim: int, value: int, at_start: bool) -> Tensor:
    """`x`, as long in `dim` as the longest among the data replicas. One that has no such dim stays as it is."""
    missing = max(exchange(x.shape[dim], data)) - x.shape[dim] if -x.ndim <= dim < x.ndim else 0
    if not missing:
        return x
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + ((missing, 0) if at_start else (0, missing)), value=value)
