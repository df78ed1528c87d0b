"""What a `SplitTensor` is made of: a tensor of the dense shape that has no memory, around this replica's shard.

A view of one is such a wrapper too. It keeps its base's shard, and its own sizes, strides and offset say where it lies
in the dense tensor.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..compat.torch import NO_TORCH_FUNCTION, tensor_without_memory
from ..layout.parameter_spec import ParameterSpec
from .holding import Holding

W = TypeVar("W", bound="ShardWrapper")


class View(NamedTuple):
    """Where a view lies in the contiguous dense tensor, counted in elements of its own dtype."""

    shape: Any
    strides: Any
    offset: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> View:
        """Where `x` lies in its memory."""
        return cls(tuple(x.shape), x.stride(), x.storage_offset(), x.dtype)


class ShardWrapper(Tensor):
    """The base of `SplitTensor`, with all that its operators need of it."""

    _local: Tensor
    _holding: Holding
    _is_a_view = False
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls: type[W], local: Tensor, holding: Holding, view: View | None = None) -> W:
        if view is None:
            self: W = tensor_without_memory(cls, local.device, local.dtype, holding.spec.shape)
        else:
            self = tensor_without_memory(cls, local.device, view.dtype, view.shape, view.strides, view.offset)
            self._is_a_view = True
        self._local, self._holding = local, holding
        return self

    @property
    def spec(self) -> ParameterSpec:
        """How the dense tensor is split: its `mesh`, `placements` and `shape`."""
        return self._holding.spec


def view_of(x: ShardWrapper) -> View | None:
    """Where `x` lies in the dense tensor, or None if it is all of that."""
    return View.of(x) if x._is_a_view else None


def wrapped_like(like: W, local: Tensor, view: View | None = None) -> W:
    """The tensor whose shard is `local`, and that is split as `like` is; or a view of it."""
    return type(like)(local, like._holding, view)


def is_split_as(x: object, holding: Holding) -> bool:
    """Whether `x` has that layout, and is no view."""
    return isinstance(x, ShardWrapper) and not x._is_a_view and x._holding == holding
