"""What a step was asked to do, once its arguments are checked."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from ..layout.mesh import Mesh


class Setting(NamedTuple):
    """Where a model runs, and how a batch is shared out."""

    model: nn.Module
    mesh: Mesh
    data: Mesh | None  # the line over which the batch is split
    local: bool  # whether each data replica passes only its own samples
    loss_weight: Callable[..., Any] | None
    options: Any  # PopTorch's
    context: Mesh | None = None  # the line over which the sequence is split


class Update(NamedTuple):
    """How training gets from the model's output to new weights."""

    optimizer: torch.optim.Optimizer
    loss_fn: Callable[[Any], Tensor] | None
    max_grad_norm: float | None
    accumulation_steps: int
