"""The values that a rehearsal runs on: copies of a model's state and inputs, and made-up weights."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import random
import zlib
from collections import deque
from types import SimpleNamespace
from typing import Any, Callable, Sequence

import numpy
import torch
from torch import Tensor, nn

LARGE = 1 << 16  # elements. A larger weight gets no values.
_PERIOD = 65521  # of the made-up values. It is a prime, so that no two heads get the same.
_DEPTH = 5  # to which objects inside objects are copied, which reaches the tensors of a cache


@functools.lru_cache(maxsize=None)
def _normal_values() -> Tensor:
    """Two periods."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_PERIOD, generator=generator, dtype=torch.float32, device="cpu").repeat(2)


def made_up(name: object, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Normal values that depend only on the name and the shape, and use no generator. Integers are zeros."""
    if not dtype.is_floating_point and not dtype.is_complex:
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    start, count = zlib.crc32(repr(name).encode()) % _PERIOD, math.prod(shape)
    values = _normal_values()[start : start + min(count, _PERIOD)].to(device, dtype)
    return values.repeat(-(-count // _PERIOD))[:count].view(tuple(shape))


def made_up_weight(name: object, like: Tensor, device: torch.device) -> Tensor:
    """Values that keep activations in range. None is zero, behind which a fault could hide."""
    values = made_up(name, like.shape, like.dtype, device)
    if not like.is_floating_point():
        return values
    return values / math.sqrt(math.prod(like.shape[1:]) or 1) if like.ndim > 1 else 0.5 + values.abs() / 2


class Copier:
    """Copies tensors, containers, generators and plain objects, so that a rehearsal changes none.

    Modules stay themselves, and are passed to `on_module`.
    """

    def __init__(self, device: torch.device, on_module: Callable[[nn.Module], None] = lambda _: None) -> None:
        self._device, self._on_module = device, on_module
        self._copies: dict[int, tuple[object, Any]] = {}  # with the original, so that its id is not used again
        self._weights = itertools.count()  # their values depend on no other attribute of a model

    def __call__(self, value: Any, depth: int = _DEPTH) -> Any:
        if isinstance(value, nn.Module):
            self._on_module(value)
        if isinstance(value, (int, float, str, type(None), nn.Module)):
            return value
        if id(value) not in self._copies:
            new = self._tensor(value) if isinstance(value, Tensor) else self._other(value, depth) if depth else value
            self._copies[id(value)] = value, new
        return self._copies[id(value)][1]

    def give(self, value: object, copy: Any) -> None:
        """Say what the copy of `value` is."""
        self._copies[id(value)] = value, copy

    def _tensor(self, x: Tensor) -> Tensor:
        is_weight = isinstance(x, nn.Parameter)
        is_freed = type(x) is Tensor and x.layout is torch.strided and not x.untyped_storage().nbytes()  # as FSDP does
        if not is_weight and not x.is_meta and not is_freed and type(x) is Tensor:
            return x.detach().to(self._device, copy=True).requires_grad_(x.requires_grad)
        if x.numel() > LARGE:
            new = torch.empty(x.shape, dtype=x.dtype, device="meta")
        else:
            new = made_up_weight(next(self._weights), x, self._device)
        return nn.Parameter(new, requires_grad=False) if is_weight else new

    def _other(self, value: Any, depth: int) -> Any:
        inner = functools.partial(self, depth=depth - 1)
        kind: Any = type(value)
        if isinstance(value, tuple) and (kind is tuple or hasattr(kind, "_make")):
            return getattr(kind, "_make", tuple)(map(inner, value))
        if kind is list:
            return list(map(inner, value))
        if isinstance(value, dict):
            new = copy.copy(value)
            for key in value:
                new[key] = inner(value[key])
            return new
        if kind in (set, deque, numpy.ndarray):
            return copy.copy(value)
        if kind in (random.Random, numpy.random.Generator, numpy.random.RandomState):
            return copy.deepcopy(value)
        if kind is torch.Generator:
            return torch.Generator(value.device).set_state(value.get_state())
        is_plain = (
            kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__ and hasattr(value, "__dict__")
        )
        if not (is_plain or kind is SimpleNamespace) or hasattr(kind, "__del__") or getattr(kind, "__slots__", None):
            return value
        new = kind.__new__(kind)
        vars(new).update({name: inner(each) for name, each in vars(value).items()})
        return new
