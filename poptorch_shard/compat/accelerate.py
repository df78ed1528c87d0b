"""The private names of accelerate that the package uses. Checked on accelerate 1.16."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import nn

from .torch import uncompiled


class Prepared(NamedTuple):
    """An accelerator's own lists of what it has been given."""

    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]
    loaders: list[Any]
    registered: list[Any]  # by `register_for_checkpointing`


def prepared_by(accelerator: Any) -> Prepared:
    """What the accelerator saves and loads."""
    names = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
    return Prepared(*(getattr(accelerator, name) for name in names))


def save_hooks(accelerator: Any) -> list[Any]:
    """Those of `register_save_state_pre_hook`."""
    return list(accelerator._save_model_state_pre_hook.values())


def is_prepared(value: object) -> bool:
    """Whether `prepare` has returned `value`, and would now pass over it."""
    return bool(getattr(value, "_is_accelerate_prepared", False))


def forget_preparation(model: nn.Module) -> None:
    """Take away that mark, or a second Trainer would not add its own precision."""
    vars(uncompiled(model)).pop("_is_accelerate_prepared", None)


def own_copy(shared: Any) -> Any:
    """A copy of one of accelerate's states. All instances of their classes in a process share their attributes."""
    own = object.__new__(type(shared))
    vars(own).update({key: copy.copy(x) if isinstance(x, list) else x for key, x in vars(shared).items()})
    return own


def state_without_ddp(state: Any, rank: int, size: int, local_rank: int, device: torch.device) -> Any:
    """An `AcceleratorState` for one of `size` processes, with which accelerate neither wraps nor communicates."""
    from accelerate.utils import DistributedType  # type: ignore[import-untyped, unused-ignore]

    own = own_copy(state)
    vars(own).update(distributed_type=DistributedType.NO, device=device)
    vars(own).update(num_processes=size, process_index=rank, local_process_index=local_rank)
    return own


def plain_optimizer(optimizer: Any) -> Any:
    """torch's optimizer inside accelerate's."""
    from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped, unused-ignore]

    return plain_optimizer(optimizer.optimizer) if isinstance(optimizer, AcceleratedOptimizer) else optimizer
