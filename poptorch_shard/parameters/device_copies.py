"""Copies of a model's weights that an IPU holds. Code that reads or writes the host's weights keeps them in step."""

from __future__ import annotations

import weakref
from typing import Protocol

from torch import nn

from .record import named_tensors


class DeviceCopy(Protocol):
    """An executor's weights."""

    model: nn.Module
    is_behind: bool  # whether it must take the host's weights before its next call

    def fetch(self) -> None:
        """Bring the host's weights up to date with this copy."""

    def step_aside(self) -> None:
        """Leave the weights and the devices to another executor."""


live: weakref.WeakSet[DeviceCopy] = weakref.WeakSet()


def device_copies_of(model: nn.Module) -> list[DeviceCopy]:
    """Those that hold any of the model's parameters or buffers."""
    own = set(map(id, named_tensors(model).values())) if live else set()
    return [c for c in live if c.model is model or not own.isdisjoint(map(id, named_tensors(c.model).values()))]


def fetch_weights(model: nn.Module) -> None:
    """Bring the host's weights up to date with any training on the IPU."""
    for copy in device_copies_of(model):
        copy.fetch()


def weights_changed(model: nn.Module) -> None:
    """Have the IPU take the host's weights before its next call."""
    for copy in device_copies_of(model):
        copy.is_behind = True
