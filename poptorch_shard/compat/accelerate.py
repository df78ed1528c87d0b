"""The private names of accelerate that the package uses. Checked on accelerate 1.16."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from .transformers import uncompiled


def isolate(accelerator: Any, device: torch.device) -> None:
    """Give `accelerator` the state of a lone process, and its own: all others in a process share theirs."""
    from accelerate.utils import DistributedType  # type: ignore[import-untyped, unused-ignore]

    for name in ("state", "gradient_state"):
        shared = getattr(accelerator, name)
        own = object.__new__(type(shared))
        vars(own).update({key: copy.copy(x) if isinstance(x, list) else x for key, x in vars(shared).items()})
        setattr(accelerator, name, own)
    vars(accelerator.state).update(distributed_type=DistributedType.NO, num_processes=1, process_index=0, device=device)


def forget_preparation(model: nn.Module) -> None:
    """Take away accelerate's mark, by which a second Trainer would pass over the model."""
    vars(uncompiled(model)).pop("_is_accelerate_prepared", None)


def plain_optimizer(optimizer: Any) -> Any:
    """torch's optimizer inside accelerate's."""
    from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped, unused-ignore]

    return plain_optimizer(optimizer.optimizer) if isinstance(optimizer, AcceleratedOptimizer) else optimizer
